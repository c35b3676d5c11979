// A lane's share of 16 outputs by 64 columns: its codes, times their scales, plus their offsets.
#pragma once

#include "backend/cuda/weights/unpack_grid.cuh"

#include <type_traits>

// It stays in registers if `quarter` is known at compile time.
template <int INDEX> struct Quarter {
    static constexpr int GROUP = packing_at(INDEX).group, SUBSCALE_BITS = packing_at(INDEX).subscale_bits;
    static constexpr Scaling SCALING = packing_at(INDEX).scaling;
    static constexpr bool HAS_GRID = packing_has_grid(packing_at(INDEX));
    static constexpr bool HAS_OFFSETS = packing_has_offsets(packing_at(INDEX));
    static constexpr int UNIT_QUARTERS = packing_unit_columns(packing_at(INDEX)) / QUARTER_COLUMNS;
    static constexpr int HEADER_WORDS = packing_header_words(packing_at(INDEX));
    static constexpr int UNIT_BYTES = packing_unit_bytes(packing_at(INDEX));
    static constexpr int RECORD_BYTES = packing_record_bytes(packing_at(INDEX));
    static constexpr uint32_t ZERO = packing_zero(packing_at(INDEX));

    std::conditional_t<HAS_GRID, GridCodes<INDEX>, Codes<INDEX>> codes;
    uint32_t header[MAX(HEADER_WORDS, 1)];

    // Quarters from 4 on are in the next record.
    LANE_INLINE void load(const uint8_t *record, int quarter, unsigned lane) {
        constexpr int TOGETHER = HEADER_WORDS & ~1;
        const uint8_t *unit = record + quarter / UNIT_QUARTERS * UNIT_BYTES;
        auto own = (const uint32_t *)unit + lane / 4 * TOGETHER;
#pragma unroll
        for (int i = 0; i < TOGETHER; i += 2) // in pairs, so that those of other quarters are left out
            load_words<2>(header + i, (const uint8_t *)(own + i));
        load_words<HEADER_WORDS - TOGETHER>(header + TOGETHER, unit + 8 * TOGETHER * 4 + lane / 4 * 4);
        codes.load(unit, quarter % UNIT_QUARTERS, lane);
    }

    // The four registers of an A fragment for each 16 columns. The whole warp calls it.
    LANE_INLINE void expand(int quarter, uint32_t (&fragments)[4][4]) const {
        constexpr int GROUP_STEPS = MIN(GROUP / STEP_COLUMNS, 4);
        codes.isolate(quarter % UNIT_QUARTERS, fragments);
        if constexpr (SCALING != SCALING_NONE) {
#pragma unroll
            for (int first = 0; first < 4; first += GROUP_STEPS) {
                int group = (quarter % UNIT_QUARTERS * QUARTER_COLUMNS + first * STEP_COLUMNS) / GROUP;
                uint32_t scale = scale_of(group), offset = offset_of(group, scale);
#pragma unroll
                for (int i = 0; i < 4 * GROUP_STEPS; i++) {
                    uint32_t &pair = fragments[first + i / 4][i % 4];
                    if constexpr (HAS_OFFSETS || ZERO != 0)
                        pair = halves_fma(pair, half_twice(scale, i % 2), half_twice(offset, i % 2));
                    else
                        pair = halves_product(pair, half_twice(scale, i % 2));
                }
            }
        }
    }

  private:
    // Field `index` of the halves' streams, from bit `to` on, among other bits.
    LANE_INLINE uint32_t field(int index, int to) const {
        int word = index * SUBSCALE_BITS / 16, bit = index * SUBSCALE_BITS % 16;
        uint32_t bits = shift(header[word], to - bit);
        if (bit + SUBSCALE_BITS <= 16) return bits;
        return select_bits(((1 << (16 - bit + to)) - 1) * 0x10001, bits, header[word + 1] << (16 - bit + to));
    }

    // A group's subscale or suboffset from bit 4 on, among other bits.
    LANE_INLINE uint32_t affine_field(int group, bool is_offset) const {
        if constexpr (SUBSCALE_BITS != 6) return field(2 * group + is_offset, 4);
        if (group < 6) return header[group] >> 6 * is_offset;
        const uint32_t *pieces = header + 3 * (group - 6);
        return select_bits(0x00f000f0, pieces[is_offset] << 4, pieces[2] << (is_offset ? 6 : 8));
    }

    // Of the even output in the low half, and of the odd one in the high half. A number n in bits 4-9 under the
    // exponent of 64 reads as 64 + n.
    LANE_INLINE uint32_t scale_of(int group) const {
        constexpr uint32_t FIELD = ((1 << SUBSCALE_BITS) - 1) * 0x100010, SIXTY_FOUR = 0x54005400;
        if constexpr (SCALING == SCALING_HALF) {
            return header[group];
        } else if constexpr (SCALING == SCALING_BYTE) {
            return shift(header[group / 2], group % 2 ? -1 : 7) & 0x7f807f80;
        } else if constexpr (SCALING == SCALING_AFFINE) {
            return header[2 * group];
        } else if constexpr (HAS_OFFSETS || Codes<INDEX>::CODEBOOK >= CODEBOOK_IQ3_S) {
            uint32_t unit = header[HEADER_WORDS - 1 - HAS_OFFSETS];
            uint32_t above_64 = HAS_OFFSETS ? select_bits(FIELD, affine_field(group, false), SIXTY_FOUR)
                                            : select_bits(FIELD << 1, field(group, 5), SIXTY_FOUR | 0x100010);
            return halves_fma(above_64, unit, halves_product(unit, SIXTY_FOUR | 0x80008000));
        } else if constexpr (SUBSCALE_BITS == 6) {
            uint32_t above_96 = select_bits(FIELD, field(group, 4), SIXTY_FOUR);
            return halves_product(halves_difference(above_96, 0x56005600), header[HEADER_WORDS - 1]);
        } else {
            uint32_t above_1152 = pick_bytes(header[group / 2], 0x64, group % 2 ? 0x4341 : 0x4240);
            return halves_product(halves_difference(above_1152, 0x64806480), header[HEADER_WORDS - 1]);
        }
    }

    LANE_INLINE uint32_t offset_of(int group, uint32_t scale) const {
        constexpr uint32_t FIELD = ((1 << SUBSCALE_BITS) - 1) * 0x100010;
        if constexpr (SCALING == SCALING_AFFINE)
            return header[2 * group + 1];
        else if constexpr (SCALING == SCALING_NESTED_AFFINE)
            return halves_product(affine_field(group, true) & FIELD, header[HEADER_WORDS - 1]);
        else if constexpr (ZERO != 0)
            return halves_product(scale, 0x80008000 | ZERO | ZERO * Codes<INDEX>::ODD_FACTOR << 16);
        else
            return 0;
    }
};

// Calls `body` with an empty Quarter of the packing's type, which is one from FIRST and before END.
template <int FIRST = 0, int END = PACKING_COUNT, typename Body> LANE_INLINE void with_packing(int packing, Body body) {
    switch (packing) {
#define CASE(index, ...)                                                                                               \
    case index:                                                                                                        \
        if constexpr (FIRST <= index && index < END) return body(Quarter<index>());                                    \
        break;
        PACKINGS(CASE)
#undef CASE
    }
    __builtin_unreachable();
}
