// Reading the CPU's records, whose bytes backend/cpu/weights/packing.h gives. A lane reads one output, as a vector's
// lane does there. Loading is apart from unpacking, so that a kernel can have its loads in flight for long.
#pragma once

#include "backend/cuda/int8/job.h"
#include "backend/cuda/warp.cuh"

#include <cuda_fp16.h>
#include <type_traits>

constexpr __host__ __device__ bool is_nested(Scales scales) {
    return scales == SCALES_NESTED_32 || scales == SCALES_NESTED_16;
}

constexpr __host__ __device__ bool has_two_groups(Scales scales) { // in a unit
    return scales == SCALES_NESTED_16 || scales == SCALES_EACH_16;
}

__device__ __forceinline__ const uint8_t *panel_of(const Panels &panels, int output) {
    int spilled = panels.spilled_tiles * INT8_TILE;
    return (output < spilled ? panels.spilled : panels.resident) +
           (size_t)((unsigned)(output < spilled ? output : output - spilled) >> panels.panel_shift) *
               panels.panel_bytes;
}

// One output of a matrix.
struct Reader {
    const Panels &panels;
    const uint8_t *panel;
    unsigned width, index; // of the panel, and in it

    __device__ __forceinline__ Reader(const Panels &panels, ptrdiff_t shift, int output)
        : panels(panels), panel(panel_of(panels, output) + shift), width(1U << panels.panel_shift),
          index(output & (width - 1)) {
    }

    // An address takes one instruction. Without this, the compiler would keep all of a loop's in registers.
    __device__ __forceinline__ void forget_addresses() {
        asm volatile("" : "+r"(width), "+r"(index));
    }

    // Past the last column it gives the last unit again.
    __device__ __forceinline__ unsigned readable(unsigned unit) const {
        return min(unit, (unsigned)panels.columns / INT8_UNIT - 1);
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

    // What a sum of SCALES_EACH_16 is multiplied by last.
    __device__ __forceinline__ float factor() const {
        return __uint_as_float(load<uint32_t>(panels.panel_bytes - (sizeof(float) << panels.panel_shift)));
    }
};

// The same for a slot: a copy of one record of a tile in shared memory. Two narrow panels take turns there by half
// lines, so planes of words are a line apart at either width. If it IS_SHUFFLED, a line's quarters trade places by its
// number, so that the same outputs of four planes lie in different banks.
template <bool IS_SHUFFLED> struct SlotReader {
    static constexpr unsigned LINE_BYTES = 128, HALF_LINE_BYTES = LINE_BYTES / 2;
    const Panels &panels;
    const uint8_t *slot;
    unsigned width, index, half, doubled;

    __device__ __forceinline__ SlotReader(const Panels &panels, const uint8_t *slot, unsigned output)
        : panels(panels), slot(slot), width(1U << panels.panel_shift), index(output & (width - 1)),
          half((output >> panels.panel_shift) * HALF_LINE_BYTES), doubled(width < INT8_TILE ? -HALF_LINE_BYTES : 0) {
    }

    __device__ __forceinline__ void forget_addresses() {
        asm volatile("" : "+r"(index));
    }

    __device__ __forceinline__ unsigned readable(unsigned unit) const {
        return unit;
    }

    __device__ __forceinline__ const uint8_t *at(unsigned place, int lines = 0) const {
        place += (place & doubled) + half;
        if (!IS_SHUFFLED) return slot + place + lines * (int)LINE_BYTES;
        place += (lines & 3) * LINE_BYTES;
        return slot + (place ^ (place >> 2 & 3 * LINE_BYTES / 4)) + (lines & ~3) * (int)LINE_BYTES;
    }

    template <typename T> __device__ __forceinline__ const uint8_t *address(unsigned place, int plane) const {
        constexpr int SIZE = sizeof(T), LINE_PLANES = 4 / SIZE;
        return at(place + (index + (plane & (LINE_PLANES - 1)) * width) * SIZE, plane >> LINE_PLANES / 2);
    }

    template <typename T> __device__ __forceinline__ uint32_t load(unsigned place, int plane = 0) const {
        return *(const T *)address<T>(place, plane);
    }

    __device__ __forceinline__ uint32_t load_float(unsigned place) const {
        return *(const uint32_t *)at(place + (index * panels.float_bytes & ~3U));
    }
};

// From the word that load_float gave.
template <typename Reader> __device__ __forceinline__ float float_of(const Reader &reader, uint32_t word) {
    const Panels &panels = reader.panels;
    uint32_t top = word >> reader.index * panels.float_bytes % 4 * 8 << (32 - 8 * panels.float_bytes);
    float half = __half2float(__ushort_as_half(top >> 16));
    return panels.floats == FLOAT_F16 ? half
                                      : __uint_as_float(panels.floats == FLOAT_E8M0 ? max(top >> 1, 1U << 22) : top);
}

// What the units of a record share, with two levels of scales.
struct Header {
    uint32_t subfactors[4];
    uint32_t scale, offset; // f16

    __device__ __forceinline__ float2 floats() const {
        return {__half2float(__ushort_as_half(scale)), __half2float(__ushort_as_half(offset))};
    }
};

// A unit's bytes, once they are loaded.
struct PackedUnit {
    uint32_t words[8], sign_word, top_word, float_words[2];

    __device__ __forceinline__ uint32_t word(unsigned index) const {
        return words[index];
    }

    __device__ __forceinline__ uint32_t signs() const {
        return sign_word;
    }

    __device__ __forceinline__ uint32_t tops() const {
        return top_word;
    }

    __device__ __forceinline__ uint32_t floats(unsigned index) const {
        return float_words[index];
    }
};

struct Unit {
    uint32_t codes[8]; // i8 [column]
    // With two levels, each group's subscale. With one, the bits of the scale and of the offset or the second scale.
    uint32_t factors[2];
    uint32_t suboffsets[2]; // of each 16 columns
};

template <Scales ITS_SCALES, int BITS, Codebook CODEBOOK, int SUBSCALE_BITS, bool SUBOFFSETS> struct Coding {
    static constexpr Scales SCALES = ITS_SCALES;
    static constexpr bool HAS_SUBOFFSETS = SUBOFFSETS;
    static constexpr int ENTRIES = grid_shape(CODEBOOK).entries, TOP_BITS = grid_shape(CODEBOOK).top_bits;
    static constexpr Signs SIGNS = grid_shape(CODEBOOK).signs;
    static constexpr int TOP_BYTES = top_bytes(grid_shape(CODEBOOK)), WORDS = ENTRIES ? ENTRIES / 4 : BITS;
    static constexpr bool HAS_SIGN_WORDS = has_sign_words(grid_shape(CODEBOOK));
    static constexpr bool UNITS_HOLD_SUBSCALES = units_hold_subscales(grid_shape(CODEBOOK));
    static constexpr int UNIT_GROUPS = has_two_groups(SCALES) ? 2 : 1, GROUPS = RECORD_UNITS * UNIT_GROUPS;
    static constexpr int STREAM_BYTES = UNITS_HOLD_SUBSCALES ? 0 : GROUPS * (1 + HAS_SUBOFFSETS) * SUBSCALE_BITS / 16;

    template <typename Reader>
    __device__ __forceinline__ static void load_header(const Reader &reader, unsigned record, Header &header) {
        if constexpr (is_nested(SCALES)) {
            const auto &map = reader.panels.map;
            unsigned place = record * map.size;
            header.scale = reader.template load<uint16_t>(place);
            header.offset = HAS_SUBOFFSETS ? reader.template load<uint16_t>(place + map.offsets) : 0;
#pragma unroll
            for (int word = 0; word < STREAM_BYTES / 2; word++)
                header.subfactors[word] = reader.template load<uint32_t>(place + map.subfactors, word);
            if constexpr (STREAM_BYTES % 2)
                header.subfactors[STREAM_BYTES / 2] =
                    reader.template load<uint16_t>(place + map.subfactors, STREAM_BYTES - 1);
        }
    }

    // Stands for a PackedUnit, and loads only what is asked of it. So a lane can ask for words by its own number.
    template <typename Reader> struct StoredUnit {
        const Reader &reader;
        unsigned place; // of its block
        int unit;       // in that

        __device__ __forceinline__ uint32_t word(int index) const {
            const auto &map = reader.panels.map;
            if constexpr (SCALES == SCALES_EACH_16)
                return reader.template load<uint32_t>(place + index / 2 * map.size + map.codes, index % 2);
            return reader.template load<uint32_t>(place + map.codes, unit * WORDS + index);
        }

        __device__ __forceinline__ uint32_t signs() const {
            return HAS_SIGN_WORDS ? reader.template load<uint32_t>(place + reader.panels.map.signs, unit) : 0;
        }

        __device__ __forceinline__ uint32_t tops() const {
            using Tops = std::conditional_t<TOP_BYTES == 1, uint8_t, uint16_t>;
            return TOP_BYTES ? reader.template load<Tops>(place + reader.panels.map.tops, unit) : 0;
        }

        __device__ __forceinline__ uint32_t floats(unsigned index) const {
            const Panels &panels = reader.panels;
            if constexpr (SCALES == SCALES_EACH_16)
                return reader.template load<uint8_t>(place + index * panels.map.size);
            bool exists = index ? SCALES == SCALES_ANY && panels.has_offset : !is_nested(SCALES);
            return exists ? reader.load_float(place + index * panels.map.offsets) : 0;
        }
    };

    template <typename Reader>
    __device__ __forceinline__ static StoredUnit<Reader> find(const Reader &reader, unsigned record, unsigned unit) {
        const Panels &panels = reader.panels;
        if constexpr (is_nested(SCALES)) return {reader, record * panels.map.size, (int)unit};
        unit = reader.readable(record * RECORD_UNITS + unit);
        unsigned block = SCALES == SCALES_ANY ? unit >> panels.unit_shift : unit * UNIT_GROUPS;
        return {reader, block * panels.map.size, SCALES == SCALES_ANY ? (int)(unit - (block << panels.unit_shift)) : 0};
    }

    template <typename Reader>
    __device__ __forceinline__ static void load(const Reader &reader, unsigned record, unsigned unit, PackedUnit &to) {
        StoredUnit<Reader> from = find(reader, record, unit);
#pragma unroll
        for (int word = 0; word < WORDS; word++) to.words[word] = from.word(word);
        to.sign_word = from.signs(), to.top_word = from.tops();
        to.float_words[0] = from.floats(0), to.float_words[1] = from.floats(1);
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

    template <typename From>
    __device__ __forceinline__ static int subscale(const Header &header, const From &from, unsigned group) {
        if constexpr (SIGNS == SIGNS_PER_GROUP) return (from.tops() >> GROUP_SIGN_BIT & 14) | 1;
        int stored = UNITS_HOLD_SUBSCALES ? from.signs() & 15 : subfactor(header, group);
        return ENTRIES ? 2 * stored + 1 : HAS_SUBOFFSETS ? stored : stored - (1 << SUBSCALE_BITS >> 1);
    }

    template <typename From>
    __device__ __forceinline__ static uint32_t entry(const Panels &panels, const From &from, unsigned index) {
        uint32_t tops = TOP_BYTES ? from.tops() : from.signs(), number = from.word(index / 4) >> index % 4 * 8 & 255;
        if constexpr (TOP_BITS > 0) number |= (tops >> index * TOP_BITS & ((1U << TOP_BITS) - 1)) << 8;
        if constexpr (SIGNS == SIGNS_PER_GROUP)
            number |= tops >> (GROUP_SIGN_BIT - ENTRY_SIGN_BIT) & 1U << ENTRY_SIGN_BIT;
        return __ldg(panels.grid + number);
    }

    // The 4-bit codes of eight columns. Byte i has column i's in its low half, and column 4 + i's in its high one.
    template <typename From>
    __device__ __forceinline__ static uint32_t nibbles(const Panels &panels, const From &from, unsigned index) {
        if constexpr (!ENTRIES) return from.word(index);
        uint32_t codes = ENTRIES == 4 ? entry(panels, from, index)
                                      : entry(panels, from, 2 * index) | entry(panels, from, 2 * index + 1) << 4;
        if constexpr (!HAS_SIGN_WORDS) return codes;
        uint32_t signs = from.signs();
        if (SIGNS == SIGNS_EVEN) signs ^= __funnelshift_l(signs, signs, 4);
        return codes | (signs << (3 - index) & 0x88888888);
    }

    __device__ __forceinline__ static uint32_t four_levels(const uint32_t (&levels)[4], uint32_t codes) {
        return __byte_perm(__byte_perm(levels[0], levels[1], codes), __byte_perm(levels[2], levels[3], codes),
                           0x3210 | (codes >> 1 & 0x4444));
    }

    // One of a unit's four runs of eight columns, and where the bits of its two steps are.
    struct Eight {
        static constexpr int PIECES = 8 % BITS == 0 ? 1 : BITS == 3 ? 2 : 3; // the most that a step has
        int index, words[2][PIECES];
        CodePiece pieces[2][PIECES];

        __device__ __forceinline__ static int first_word(int step) {
            constexpr int WHOLE = 8 / BITS, SPARE = 8 % BITS;
            return !SPARE || step < WHOLE * BITS ? step / WHOLE : (step - WHOLE * BITS) * BITS / MAX(SPARE, 1);
        }

        __device__ __forceinline__ explicit Eight(int index) : index(index) {
#pragma unroll
            for (int i = 0; i < 2 * PIECES; i++) {
                int step = 2 * index + i / PIECES, word = first_word(step) + i % PIECES;
                words[i / PIECES][i % PIECES] = BITS == 4 ? index : min(word, WORDS - 1);
                pieces[i / PIECES][i % PIECES] = code_piece(BITS, BITS == 4 ? i : step, BITS == 4 ? 0 : word);
            }
        }
    };

    template <typename From>
    __device__ __forceinline__ static uint32_t step_codes(const Panels &panels, const From &from, const Eight &eight,
                                                          int step) {
        constexpr uint32_t BYTES = 0x01010101, SIGN_BITS = 0x80 * BYTES;
        uint32_t codes = 0;
#pragma unroll
        for (int i = 0; i < Eight::PIECES; i++)
            codes |= from.word(eight.words[step][i]) >> eight.pieces[step][i].shift & eight.pieces[step][i].mask;
        if constexpr (SCALES == SCALES_ANY && BITS == 2) return (codes + panels.add) ^ panels.flip;
        if constexpr (BITS == 8) return codes ^ SIGN_BITS;
        if constexpr (SCALES == SCALES_ANY || HAS_SUBOFFSETS) return codes;
        return (codes + (128 - (1 << BITS >> 1)) * BYTES) ^ SIGN_BITS;
    }

    // As signed bytes.
    template <typename From>
    __device__ __forceinline__ static uint2 eight_codes(const Panels &panels, const From &from, const Eight &eight) {
        if constexpr (CODEBOOK == CODEBOOK_NONE)
            return {step_codes(panels, from, eight, 0), step_codes(panels, from, eight, 1)};
        uint32_t codes = nibbles(panels, from, eight.index);
        uint32_t first = four_levels(panels.levels, codes), second = four_levels(panels.levels, codes >> 16);
        return {__byte_perm(first, second, 0x6420), __byte_perm(first, second, 0x7531)};
    }

    // These give a Unit's members. `unit` is its place in the record.
    template <typename Reader, typename From>
    __device__ __forceinline__ static uint32_t factor(const Reader &reader, const Header &header, const From &from,
                                                      unsigned unit, unsigned index) {
        if constexpr (is_nested(SCALES)) return subscale(header, from, unit * UNIT_GROUPS + index % UNIT_GROUPS);
        if constexpr (SCALES == SCALES_EACH_16)
            return __float_as_uint(__half2float(__ushort_as_half((int8_t)from.floats(index) * 128 & 0xbf80)) * 256);
        return index == 0 || SCALES == SCALES_ANY ? __float_as_uint(float_of(reader, from.floats(index))) : 0;
    }

    __device__ __forceinline__ static uint32_t suboffset(const Header &header, unsigned unit, unsigned index) {
        return HAS_SUBOFFSETS ? subfactor(header, GROUPS + unit * UNIT_GROUPS + index % UNIT_GROUPS) : 0;
    }

    template <typename Reader>
    __device__ __forceinline__ static Unit unpack(const Reader &reader, const Header &header, const PackedUnit &from,
                                                  unsigned unit) {
        Unit to;
#pragma unroll
        for (int i = 0; i < 4; i++) {
            uint2 codes = eight_codes(reader.panels, from, Eight(i));
            to.codes[2 * i] = codes.x, to.codes[2 * i + 1] = codes.y;
        }
#pragma unroll
        for (int i = 0; i < 2; i++)
            to.factors[i] = factor(reader, header, from, unit, i), to.suboffsets[i] = suboffset(header, unit, i);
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

template <typename Body> __device__ __forceinline__ void with_any_coding(const Panels &panels, Body body) {
    switch (panels.coding) {
#define CASE(index, ...)                                                                                               \
    case index: return body(Coding<__VA_ARGS__>{});
        CODINGS(CASE)
#undef CASE
    default: __builtin_unreachable();
    }
}
