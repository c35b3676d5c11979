// Reading the CPU's records, whose bytes backend/cpu/weights/packing.h gives. A lane reads one output, as a vector's
// lane does there. Loading is apart from unpacking, so that a kernel can have its loads in flight for long.
#pragma once

#include "backend/cuda/int8/job.h"
#include "backend/cuda/warp.cuh"

#include <cuda_fp16.h>

constexpr __host__ __device__ bool is_nested(Scales scales) {
    return scales == SCALES_NESTED_32 || scales == SCALES_NESTED_16;
}

constexpr __host__ __device__ bool has_two_groups(Scales scales) { // in a unit
    return scales == SCALES_NESTED_16 || scales == SCALES_EACH_16;
}

// One output of a matrix.
struct Reader {
    const Panels &panels;
    const uint8_t *panel;
    unsigned width, index; // of the panel, and in it

    __device__ __forceinline__ Reader(const Panels &panels, ptrdiff_t shift, int output) : panels(panels) {
        int spilled = panels.spilled_tiles * INT8_TILE;
        panel = (output < spilled ? panels.spilled : panels.resident) + shift +
                (size_t)((output < spilled ? output : output - spilled) >> panels.panel_shift) * panels.panel_bytes;
        width = 1U << panels.panel_shift;
        index = output & (width - 1);
    }

    // An address takes one instruction. Without this, the compiler would keep all of a loop's in registers.
    __device__ __forceinline__ void forget_addresses() {
        asm volatile("" : "+r"(width), "+r"(index));
    }

    // Its element of a plane, counted from `place` in the panel.
    template <typename T> __device__ __forceinline__ uint32_t load(unsigned place, unsigned plane = 0) const {
        const T *first = (const T *)(panel + (place + index * (unsigned)sizeof(T)));
        return __ldcg((const T *)((const uint8_t *)first + (size_t)width * (unsigned)(plane * sizeof(T))));
    }

    // The word that holds a float of any size.
    __device__ __forceinline__ uint32_t load_float(unsigned place) const {
        return __ldcg((const uint32_t *)(panel + (place + (index * panels.float_bytes & ~3U))));
    }

    __device__ __forceinline__ float float_of(uint32_t word) const {
        uint32_t top = word >> index * panels.float_bytes % 4 * 8 << (32 - 8 * panels.float_bytes);
        if (panels.floats == FLOAT_F16) return __half2float(__ushort_as_half(top >> 16));
        return __uint_as_float(panels.floats == FLOAT_E8M0 ? max(top >> 1, 1U << 22) : top);
    }

    // What a sum of SCALES_EACH_16 is multiplied by last.
    __device__ __forceinline__ float factor() const {
        return __uint_as_float(load<uint32_t>(panels.panel_bytes - (sizeof(float) << panels.panel_shift)));
    }
};

// What the units of a record share, with two levels of scales.
struct Header {
    uint32_t subfactors[4];
    uint32_t scale, offset; // f16

    __device__ __forceinline__ float2 floats() const {
        return {__half2float(__ushort_as_half(scale)), __half2float(__ushort_as_half(offset))};
    }
};

struct PackedUnit {
    uint32_t words[8], signs, tops, floats[2];
};

struct Unit {
    uint32_t codes[8]; // i8 [column]
    // With two levels, each group's subscale. With one, the bits of the scale and of the offset or the second scale.
    uint32_t factors[2];
    uint32_t suboffsets[2]; // of each 16 columns
};

// Moves bit `from` to bit `to`.
__device__ __forceinline__ uint32_t moved(uint32_t word, int from, int to) {
    return from > to ? word >> (from - to) : word << (to - from);
}

template <Scales SCALES, int BITS, Codebook CODEBOOK, int SUBSCALE_BITS, bool HAS_SUBOFFSETS> struct Coding {
    static constexpr int ENTRIES = grid_shape(CODEBOOK).entries, TOP_BITS = grid_shape(CODEBOOK).top_bits;
    static constexpr Signs SIGNS = grid_shape(CODEBOOK).signs;
    static constexpr int TOP_BYTES = top_bytes(grid_shape(CODEBOOK)), WORDS = ENTRIES ? ENTRIES / 4 : BITS;
    static constexpr bool HAS_SIGN_WORDS = has_sign_words(grid_shape(CODEBOOK));
    static constexpr bool UNITS_HOLD_SUBSCALES = units_hold_subscales(grid_shape(CODEBOOK));
    static constexpr int UNIT_GROUPS = has_two_groups(SCALES) ? 2 : 1, GROUPS = RECORD_UNITS * UNIT_GROUPS;
    static constexpr int STREAM_BYTES = UNITS_HOLD_SUBSCALES ? 0 : GROUPS * (1 + HAS_SUBOFFSETS) * SUBSCALE_BITS / 16;

    __device__ __forceinline__ static void load_header(const Reader &reader, unsigned record, Header &header) {
        if constexpr (is_nested(SCALES)) {
            const auto &map = reader.panels.map;
            unsigned place = record * map.size;
            header.scale = reader.load<uint16_t>(place);
            header.offset = HAS_SUBOFFSETS ? reader.load<uint16_t>(place + map.offsets) : 0;
#pragma unroll
            for (int word = 0; word < STREAM_BYTES / 2; word++)
                header.subfactors[word] = reader.load<uint32_t>(place + map.subfactors, word);
            if constexpr (STREAM_BYTES % 2)
                header.subfactors[STREAM_BYTES / 2] = reader.load<uint16_t>(place + map.subfactors, STREAM_BYTES - 1);
        }
    }

    // Past the last column it loads the last unit again.
    __device__ __forceinline__ static void load(const Reader &reader, unsigned record, unsigned unit, PackedUnit &to) {
        const Panels &panels = reader.panels;
        const auto &map = panels.map;
        unsigned block = record;
        if constexpr (!is_nested(SCALES)) {
            unit = min(record * RECORD_UNITS + unit, (unsigned)panels.columns / INT8_UNIT - 1);
            block = SCALES == SCALES_ANY ? unit >> panels.unit_shift : unit * UNIT_GROUPS;
            unit = SCALES == SCALES_ANY ? unit - (block << panels.unit_shift) : 0;
        }
        unsigned place = block * map.size;
        if constexpr (SCALES == SCALES_EACH_16) {
#pragma unroll
            for (int i = 0; i < 2; i++, place += map.size) {
                to.floats[i] = reader.load<uint8_t>(place);
                to.words[2 * i] = reader.load<uint32_t>(place + map.codes);
                to.words[2 * i + 1] = reader.load<uint32_t>(place + map.codes, 1);
            }
        } else {
#pragma unroll
            for (int word = 0; word < WORDS; word++)
                to.words[word] = reader.load<uint32_t>(place + map.codes, unit * WORDS + word);
            if constexpr (HAS_SIGN_WORDS) to.signs = reader.load<uint32_t>(place + map.signs, unit);
            if constexpr (TOP_BYTES == 1) to.tops = reader.load<uint8_t>(place + map.tops, unit);
            if constexpr (TOP_BYTES == 2) to.tops = reader.load<uint16_t>(place + map.tops, unit);
            if constexpr (!is_nested(SCALES)) to.floats[0] = reader.load_float(place);
            if constexpr (SCALES == SCALES_ANY)
                to.floats[1] = panels.has_offset ? reader.load_float(place + map.offsets) : 0;
        }
    }

    // The even and the odd subfactors each have a stream of bits, in one half of each word.
    __device__ __forceinline__ static uint32_t subfactor(const Header &header, unsigned index) {
        uint32_t words[4], halves = index % 2 ? 0x7632 : 0x5410;
#pragma unroll
        for (int i = 0; i < 4; i++)
            words[i] = 2 * i + 1 < STREAM_BYTES ? header.subfactors[i]
                       : 2 * i < STREAM_BYTES   ? __byte_perm(header.subfactors[i], 0, 0x4140)
                                                : 0;
        uint64_t stream =
            (uint64_t)__byte_perm(words[2], words[3], halves) << 32 | __byte_perm(words[0], words[1], halves);
        return (uint32_t)(stream >> index / 2 * SUBSCALE_BITS) & ((1U << SUBSCALE_BITS) - 1);
    }

    __device__ __forceinline__ static int subscale(const Header &header, const PackedUnit &from, unsigned group) {
        if constexpr (SIGNS == SIGNS_PER_GROUP) return (from.tops >> GROUP_SIGN_BIT & 14) | 1;
        int stored = UNITS_HOLD_SUBSCALES ? from.signs & 15 : subfactor(header, group);
        return ENTRIES ? 2 * stored + 1 : HAS_SUBOFFSETS ? stored : stored - (1 << SUBSCALE_BITS >> 1);
    }

    __device__ __forceinline__ static uint32_t entry(const Panels &panels, const PackedUnit &from, int index) {
        uint32_t tops = TOP_BYTES ? from.tops : from.signs, number = from.words[index / 4] >> index % 4 * 8 & 255;
        if constexpr (TOP_BITS > 0) number |= moved(tops, index * TOP_BITS, 8) & ((1U << TOP_BITS) - 1) << 8;
        if constexpr (SIGNS == SIGNS_PER_GROUP)
            number |= moved(tops, GROUP_SIGN_BIT, ENTRY_SIGN_BIT) & 1U << ENTRY_SIGN_BIT;
        return __ldg(panels.grid + number);
    }

    // The 4-bit codes of eight columns. Byte i has column i's in its low half, and column 4 + i's in its high one.
    __device__ __forceinline__ static uint32_t nibbles(const Panels &panels, const PackedUnit &from, int index) {
        if constexpr (!ENTRIES) return from.words[index];
        uint32_t codes = ENTRIES == 4 ? entry(panels, from, index)
                                      : entry(panels, from, 2 * index) | entry(panels, from, 2 * index + 1) << 4;
        if constexpr (!HAS_SIGN_WORDS) return codes;
        uint32_t signs = SIGNS == SIGNS_EVEN ? from.signs ^ __funnelshift_l(from.signs, from.signs, 4) : from.signs;
        return codes | (moved(signs, index, 3) & 0x88888888);
    }

    __device__ __forceinline__ static uint32_t four_levels(const uint32_t (&levels)[4], uint32_t codes) {
        return __byte_perm(__byte_perm(levels[0], levels[1], codes), __byte_perm(levels[2], levels[3], codes),
                           0x3210 | (codes >> 1 & 0x4444));
    }

    __device__ __forceinline__ static uint32_t step_codes(const Panels &panels, const PackedUnit &from, int step) {
        constexpr uint32_t BYTES = 0x01010101, SIGN_BITS = 0x80 * BYTES;
        uint32_t codes = 0;
#pragma unroll
        for (int word = 0; word < WORDS; word++) {
            CodePiece piece = code_piece(BITS, step, word);
            if (piece.mask) codes |= from.words[word] >> piece.shift & piece.mask;
        }
        if constexpr (SCALES == SCALES_ANY && BITS == 2) return (codes + panels.add) ^ panels.flip;
        if constexpr (BITS == 8) return codes ^ SIGN_BITS;
        if constexpr (SCALES == SCALES_ANY || HAS_SUBOFFSETS) return codes;
        return (codes + (128 - (1 << BITS >> 1)) * BYTES) ^ SIGN_BITS;
    }

    // `unit` is its place in the record.
    __device__ __forceinline__ static Unit unpack(const Reader &reader, const Header &header, const PackedUnit &from,
                                                  unsigned unit) {
        const Panels &panels = reader.panels;
        Unit to = {};
#pragma unroll
        for (int i = 0; i < 4; i++) {
            if constexpr (CODEBOOK == CODEBOOK_NONE) {
                to.codes[2 * i] = step_codes(panels, from, 2 * i);
                to.codes[2 * i + 1] = step_codes(panels, from, 2 * i + 1);
            } else {
                uint32_t codes = nibbles(panels, from, i);
                uint32_t first = four_levels(panels.levels, codes), second = four_levels(panels.levels, codes >> 16);
                to.codes[2 * i] = __byte_perm(first, second, 0x6420);
                to.codes[2 * i + 1] = __byte_perm(first, second, 0x7531);
            }
        }
#pragma unroll
        for (int i = 0; i < 2; i++) {
            unsigned group = unit * UNIT_GROUPS + i % UNIT_GROUPS;
            if constexpr (HAS_SUBOFFSETS) to.suboffsets[i] = subfactor(header, GROUPS + group);
            if constexpr (is_nested(SCALES))
                to.factors[i] = subscale(header, from, group);
            else if constexpr (SCALES == SCALES_EACH_16)
                to.factors[i] =
                    __float_as_uint(__half2float(__ushort_as_half((int8_t)from.floats[i] * 128 & 0xbf80)) * 256);
            else if (i == 0 || SCALES == SCALES_ANY)
                to.factors[i] = __float_as_uint(reader.float_of(from.floats[i]));
        }
        return to;
    }
};

// Calls `body` with a Coding, which must be one of those with these scales.
template <Scales SCALES, typename Body> __device__ __forceinline__ void with_coding(int coding, Body body) {
#define CASE(index, scales, ...)                                                                                       \
    if constexpr (scales == SCALES)                                                                                    \
        if (coding == index) return body(Coding<scales, __VA_ARGS__>{});
    CODINGS(CASE)
#undef CASE
    __builtin_unreachable();
}

template <Scales SCALES> struct ScalesConstant {
    static constexpr Scales VALUE = SCALES;
};

template <typename Body> __device__ __forceinline__ void with_scales(Scales scales, Body body) {
    switch (scales) {
    case SCALES_NESTED_32: return body(ScalesConstant<SCALES_NESTED_32>{});
    case SCALES_NESTED_16: return body(ScalesConstant<SCALES_NESTED_16>{});
    case SCALES_EACH_32: return body(ScalesConstant<SCALES_EACH_32>{});
    case SCALES_EACH_16: return body(ScalesConstant<SCALES_EACH_16>{});
    default: return body(ScalesConstant<SCALES_ANY>{});
    }
}
