// The codes of types with a grid. Each lane looks up whole entries, and the four lanes of a pair of outputs then trade
// pieces of them. The grids are a few KiB, and stay in L1.
#pragma once

#include "backend/cuda/weights/unpack_codes.cuh"

template <int INDEX> struct GridCodes {
    static constexpr int BITS = packing_at(INDEX).bits, SIGN_PLANES = packing_at(INDEX).sign_planes;
    static constexpr int HIGH_BITS = packing_at(INDEX).high_bits;
    static constexpr int NARROW_BITS = HIGH_BITS * BITS % 2, WIDE_BITS = HIGH_BITS - NARROW_BITS;
    static constexpr int SIGNS_START = packing_signs_start(packing_at(INDEX));
    static constexpr int HIGH_START = packing_high_start(packing_at(INDEX));
    static constexpr Codebook CODEBOOK = packing_at(INDEX).codebook;

    Codes<INDEX> low;
    uint32_t signs[3];
    uint32_t t;       // the lane's place among the four
    uint32_t high[2]; // the wide bits, then the narrow ones

    LANE_INLINE void load(const uint8_t *unit, int quarter, unsigned lane) {
        t = lane % 4;
        low.load(unit, quarter, lane);
        if constexpr (WIDE_BITS) load_words<1>(high, unit + HIGH_START + lane * 4);
        if constexpr (NARROW_BITS)
            load_words<1>(high + !!WIDE_BITS, unit + HIGH_START + (WIDE_BITS ? 128 : 0) + lane / 2 * 4);
        const uint8_t *planes = unit + SIGNS_START + quarter / 2 * SIGN_PLANES * 32;
        if constexpr (SIGN_PLANES == 8) {
            load_words<2>(signs, planes + lane * 8);
        } else if constexpr (SIGN_PLANES == 7) {
#pragma unroll
            for (int i = 0; i < 3; i++) load_words<1>(signs + i, planes + (2 * lane - lane / 4) * 4 + (i - 1) * 4);
        } else {
            load_words<1>(signs, SIGN_PLANES ? planes + lane / 4 * 4 : unit + lane / 4 * 8 + 4);
        }
    }

    LANE_INLINE void isolate(int quarter, uint32_t (&fragments)[4][4]) const {
        uint32_t first = signs[0], second = signs[SIGN_PLANES >= 7]; // the signs of columns 2t and 2t + 1
        if constexpr (SIGN_PLANES == 7) {
            first = (signs[0] & (t > 0 ? ~0U : 0)) ^ signs[1];
            second = (signs[2] & (t < 3 ? ~0U : 0)) ^ signs[1];
        }
#pragma unroll
        for (int i = 0; i < 2; i++) {
            if constexpr (BITS == 2) {
                isolate_fours(quarter, 2 * i, first, second, fragments[2 * i]);
                isolate_fours(quarter, 2 * i + 1, first, second, fragments[2 * i + 1]);
            } else {
                isolate_eights(quarter, i, first, second, fragments + 2 * i);
            }
        }
    }

  private:
    LANE_INLINE static const uint16_t *grid() {
        switch (CODEBOOK) {
        case CODEBOOK_IQ3_S: return iq3_s_grid;
        case CODEBOOK_IQ3_XXS: return iq3_xxs_grid;
        case CODEBOOK_IQ2_S: return iq2_s_grid;
        case CODEBOOK_IQ2_XS: return iq2_xs_grid;
        case CODEBOOK_IQ2_XXS: return iq2_xxs_grid;
        default: return iq1_grid;
        }
    }

    // An entry of each output, from a half of the words of low bytes. The lane gets byte t / distance % 2 of these
    // entries and of those of lane XOR distance, the lower lane's first.
    LANE_INLINE uint32_t traded_entries(int quarter, int half, int distance) const {
        int word = quarter * BITS + half / 2;
        uint32_t tops = 0, entries[2];
        if constexpr (WIDE_BITS) tops = high[0] >> word * WIDE_BITS & ((1 << WIDE_BITS) - 1) * 0x01010101;
        if constexpr (NARROW_BITS)
            tops |= rotate_right(high[!!WIDE_BITS], t % 2 * 4 + word - WIDE_BITS) & 0x01010101 << WIDE_BITS;
#pragma unroll
        for (int odd = 0; odd < 2; odd++)
            entries[odd] =
                load_entry(grid() + pick_bytes(low.words[half / 2], tops, 0xcc40 + (half % 2 * 2 + odd) * 0x11));
        uint32_t own = entries[0] + entries[1] * 0x10000;
        return pick_bytes(own, swap_with_lane(own, distance), t & distance ? 0x3715 : 0x6240);
    }

    // Of a step, where an entry has 4 codes. The lane's are at column 8 * (t % 2) + 4 * (t / 2).
    LANE_INLINE void isolate_fours(int quarter, int step, uint32_t first, uint32_t second,
                                   uint32_t (&fragment)[4]) const {
        uint32_t codes = traded_entries(quarter, step, 1);
#pragma unroll
        for (int odd = 0; odd < 2; odd++) {
            uint32_t sizes = low.pick_sizes(codes >> 16 * odd);
            uint32_t bits = pick_bytes(first, second, odd ? 0x7632 : 0x5410);
            uint32_t negative = bits << (7 - packing_sign_bit(quarter % 2 * 8 + 2 * step)) & 0x80808080;
            fragment[odd] = pick_bytes(sizes, negative, 0x6140);
            fragment[2 + odd] = pick_bytes(sizes, negative, 0x7352);
        }
    }

    // Of two steps, where an entry has 8 codes. The lane's are at column 16 * (t % 2) + 8 * (t / 2). After two trades,
    // nibble j of an output's half holds this lane's two codes of lane j's entry.
    LANE_INLINE void isolate_eights(int quarter, int half, uint32_t first, uint32_t second,
                                    uint32_t (*fragments)[4]) const {
        uint32_t bytes = traded_entries(quarter, half, 2);
        uint32_t other = rotate_right(swap_with_lane(bytes, 1), t % 2 ? 4 : 28);
        uint32_t codes = select_bits(t % 2 ? 0xf0f0f0f0 : 0x0f0f0f0f, bytes, other), choices[2];
#pragma unroll
        for (int i = 0; i < 2; i++) {
            uint32_t sign = SIGN_PLANES ? shift(i ? second : first, 2 - quarter % 2 * 2 - half) & 0x44444444
                                        : (first >> (8 + 2 * quarter + half) & 0x10001) * 0x4444;
            choices[i] = select_bits(0x33333333, codes >> 2 * i, sign);
        }
#pragma unroll
        for (int odd = 0; odd < 2; odd++) {
            uint32_t firsts = low.pick_few_levels(choices[0] >> 16 * odd);
            uint32_t seconds = low.pick_few_levels(choices[1] >> 16 * odd);
#pragma unroll
            for (int j = 0; j < 4; j++) // levels are under 128, so their top bit makes a byte of zeros
                fragments[j % 2][j / 2 * 2 + odd] = pick_bytes(firsts, seconds, 0x8480 + j * 0x101);
        }
    }
};
