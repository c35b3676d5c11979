// A lane's codes of a quarter, and how they become f16 that lack only their scale and offset.
#pragma once

#include "backend/cuda/weights/packing.h"
#include "formats/codebook_grids.h"

constexpr __host__ __device__ Packing packing_at(int index) {
#define ENTRY(index, ...) {__VA_ARGS__},
    constexpr Packing packings[] = {PACKINGS(ENTRY)};
#undef ENTRY
    return packings[index];
}

template <int COUNT> LANE_INLINE void load_words(uint32_t *words, const uint8_t *from) {
    if constexpr (COUNT == 1) {
        words[0] = *(const uint32_t *)from;
    } else if constexpr (COUNT == 2) {
        uint2 two = *(const uint2 *)from;
        words[0] = two.x, words[1] = two.y;
    } else if constexpr (COUNT == 4) {
        uint4 four = *(const uint4 *)from;
        words[0] = four.x, words[1] = four.y, words[2] = four.z, words[3] = four.w;
    }
}

// Left, or for a negative count right.
LANE_INLINE uint32_t shift(uint32_t word, int bits) {
    return bits < 0 ? word >> -bits : word << bits;
}

// Four of a codebook's levels from `first` on, as the bytes zero + factor * level.
constexpr __host__ __device__ uint32_t level_bytes(Codebook codebook, int first, int factor, int zero) {
    constexpr int8_t levels[][16] = {IQ4_LEVELS, IQ3_S_LEVELS, IQ3_XXS_LEVELS, IQ2_LEVELS,
                                     IQ2_LEVELS, IQ2_LEVELS,   IQ1_LEVELS,     IQ1_LEVELS};
    static_assert(COUNT_OF(levels) == CODEBOOK_COUNT - CODEBOOK_IQ4);
    uint32_t bytes = 0;
    for (int i = 0; i < 4; i++)
        bytes |= (uint32_t)(zero + factor * levels[codebook - CODEBOOK_IQ4][first + i]) << 8 * i;
    return bytes;
}

template <int INDEX> struct Codes {
    static constexpr int BITS = packing_at(INDEX).bits, ODD_FACTOR = packing_odd_factor(packing_at(INDEX));
    static constexpr int START = packing_codes_start(packing_at(INDEX));
    static constexpr int QUARTER_BYTES = packing_quarter_bytes(packing_at(INDEX));
    static constexpr Codebook CODEBOOK = packing_at(INDEX).codebook;

    uint32_t words[ROUND_UP(BITS, 2)]; // so that what follows can be loaded in pairs

    LANE_INLINE void load(const uint8_t *unit, int quarter, unsigned lane) {
        constexpr int FOURS = BITS & ~3, TWOS = BITS & ~1;
        const uint8_t *planes = unit + START + quarter * QUARTER_BYTES;
#pragma unroll
        for (int i = 0; i < FOURS; i += 4) load_words<4>(words + i, planes + i * 128 + lane * 16);
        load_words<BITS & 2>(words + FOURS, planes + FOURS * 128 + lane * 8);
        load_words<BITS & 1>(words + TWOS, planes + TWOS * 128 + lane * 4);
    }

    LANE_INLINE void isolate(int, uint32_t (&fragments)[4][4]) const {
#pragma unroll
        for (int step = 0; step < 4; step++) {
            uint32_t (&fragment)[4] = fragments[step];
            if constexpr (BITS == 16) {
#pragma unroll
                for (int i = 0; i < 4; i++) fragment[i] = words[4 * step + i];
            } else if constexpr (CODEBOOK == CODEBOOK_E4M3) {
                isolate_e4m3(words[2 * step], fragment[0], fragment[2]);
                isolate_e4m3(words[2 * step + 1], fragment[1], fragment[3]);
            } else if constexpr (CODEBOOK == CODEBOOK_E2M1) {
                isolate_e2m1(words[step], fragment);
            } else if constexpr (CODEBOOK == CODEBOOK_IQ4) {
                look_up_levels(words[step], fragment[0], fragment[1]);
                look_up_levels(words[step] >> 16, fragment[2], fragment[3]);
            } else if constexpr (CODEBOOK == CODEBOOK_IQ3_S) {
                isolate_odd_numbers(words[step], fragment);
            } else if constexpr (CODEBOOK == CODEBOOK_IQ3_XXS) {
                look_up_sizes(words[step], fragment);
            } else if constexpr (CODEBOOK >= CODEBOOK_IQ2_S) {
                spread_bytes(pick_few_levels(words[step]), fragment[0], fragment[1]);
                spread_bytes(pick_few_levels(words[step] >> 16), fragment[2], fragment[3]);
            } else if constexpr (BITS == 8) {
                spread_bytes(words[2 * step], fragment[0], fragment[2]);
                spread_bytes(words[2 * step + 1], fragment[1], fragment[3]);
            } else {
                isolate_fields(step, fragment);
            }
        }
    }

    // Four levels of IQ2 or IQ1, as bytes above the packing's zero. A nibble has its sign in bit 2.
    LANE_INLINE static uint32_t pick_few_levels(uint32_t choices) {
        constexpr int ZERO = packing_zero(packing_at(INDEX));
        constexpr uint32_t LEVELS[2] = {level_bytes(CODEBOOK, 0, 1, ZERO), level_bytes(CODEBOOK, CODE_SIGN, 1, ZERO)};
        return pick_bytes(in_register(LEVELS[0]), LEVELS[1], choices);
    }

    // Four levels of IQ3 without their signs, as bytes.
    LANE_INLINE static uint32_t pick_sizes(uint32_t choices) {
        constexpr uint32_t SIZES[2] = {level_bytes(CODEBOOK, 0, 1, 0), level_bytes(CODEBOOK, 4, 1, 0)};
        return pick_bytes(in_register(SIZES[0]), SIZES[1], choices);
    }

  private:
    LANE_INLINE static void spread_bytes(uint32_t bytes, uint32_t &first, uint32_t &second) {
        first = pick_bytes(bytes, 0, 0x4240), second = pick_bytes(bytes, 0, 0x4341);
    }

    // A byte holds a code of each output. With 2 bits it holds two steps'. With 3, the last step's lie in the top bits
    // of the others'. With 5 or 6, the last words have the even output's top bits and the odd one's bottom bits.
    LANE_INLINE void isolate_fields(int step, uint32_t (&fragment)[4]) const {
        constexpr uint32_t EVEN = ((1 << BITS) - 1) * 0x10001, ODD = EVEN * ODD_FACTOR;
        uint32_t even;
        if constexpr (BITS == 2)
            even = words[step / 2] >> step % 2 * 4;
        else if (BITS == 3 && step == 3)
            even = select_bits(0x03030303, words[0] >> 6, select_bits(0x0c0c0c0c, words[1] >> 4, words[2] >> 2));
        else
            even = words[step];
        uint32_t odd = even;
        if constexpr (BITS > 4) {
            uint32_t extra = rotate_right(words[4 + step * (BITS - 4) / 4], step * (BITS - 4) * 2 % 8);
            even = select_bits(0x0f0f0f0f, even, extra);
            odd = select_bits(0xf0f0f0f0, odd, extra);
        }
        fragment[0] = even & EVEN, fragment[1] = odd & ODD;
        fragment[2] = even >> 8 & EVEN, fragment[3] = odd >> 8 & ODD;
    }

    // A small float's bits, put where an f16 has them, read as its value times a power of two. In each half the signs
    // are on top, and the second code's other bits at the bottom.
    LANE_INLINE static void isolate_e4m3(uint32_t word, uint32_t &first, uint32_t &second) {
        first = word & 0xbf80bf80;
        second = select_bits(0x80008000, word << 1, word << 7) & 0xbf80bf80;
    }

    // A half has the signs of codes 0, 2, 3 and 1 on top, and then the other bits of codes 0, 1, 2 and 3.
    LANE_INLINE static void isolate_e2m1(uint32_t word, uint32_t (&fragment)[4]) {
        constexpr uint32_t SIGNS = 0x80008000, CODES = 0x8e008e00;
        fragment[0] = word & CODES, fragment[1] = word << 3 & CODES;
        fragment[2] = select_bits(SIGNS, word << 1, word << 6) & CODES;
        fragment[3] = select_bits(SIGNS, word << 2, word << 9) & CODES;
    }

    // Rotating by a nibble at a time brings a code's sign to the top of each half, and its other bits to bits 4-6.
    LANE_INLINE static void isolate_odd_numbers(uint32_t word, uint32_t (&fragment)[4]) {
#pragma unroll
        for (int i = 0; i < 4; i++) fragment[i] = select_bits(0x80708070, rotate_right(word, 4 * i), 0x00080008);
    }

    LANE_INLINE static void look_up_sizes(uint32_t word, uint32_t (&fragment)[4]) {
        uint32_t choices = word & 0x77777777, sizes[2] = {pick_sizes(choices), pick_sizes(choices >> 16)};
        uint32_t signs[2] = {word << 4 & 0x80808080, word & 0x80808080};
#pragma unroll
        for (int i = 0; i < 4; i++)
            fragment[i] = pick_bytes(sizes[i / 2], signs[i % 2], 0x5240 + i % 2 * 0x101 + i / 2 * 0x2020);
    }

    // Of four nibbles. Each half of the table is a set of bytes under 128, and so yields zeros for the other's codes.
    LANE_INLINE static void look_up_levels(uint32_t codes, uint32_t &first, uint32_t &second) {
        constexpr uint32_t BELOW[2] = {level_bytes(CODEBOOK, 0, -1, 0), level_bytes(CODEBOOK, 4, -1, 0)};
        constexpr uint32_t ABOVE[2] = {level_bytes(CODEBOOK, 8, 1, 0), level_bytes(CODEBOOK, 12, 1, 0)};
        uint32_t above = pick_bytes(in_register(ABOVE[0]), ABOVE[1], codes ^ 0x88888888);
        spread_bytes(0x80808080 + above - pick_bytes(in_register(BELOW[0]), BELOW[1], codes), first, second);
    }
};
