#include "formats/gguf_blocks.h"

#include <string.h>

static uint16_t load_u16(const uint8_t *in) {
    return (uint16_t)(in[0] | in[1] << 8);
}

static uint32_t load_u32(const uint8_t *in) {
    return load_u16(in) | (uint32_t)load_u16(in + 2) << 16;
}

static void copy_half(void *halves, size_t index, const uint8_t *in) {
    memcpy((uint16_t *)halves + index, in, 2);
}

// The K types subtract their offset.
static void copy_negated_half(void *halves, size_t index, const uint8_t *in) {
    ((uint16_t *)halves)[index] = load_u16(in) ^ 0x8000;
}

// The low nibbles of `count` bytes, then the high ones.
static inline void split_nibbles(const uint8_t *restrict in, int count, uint8_t *restrict codes) {
#pragma GCC unroll 1 // unrolled first, so short a loop is not vectorised
    for (int i = 0; i < count; i++) {
        codes[i] = in[i] & 15;
        codes[count + i] = in[i] >> 4;
    }
}

// scale, 16 bytes of nibbles
static void unpack_q4_0(const uint8_t *in, size_t index, const WeightArrays *out) {
    copy_half(out->scales, index, in);
    split_nibbles(in + 2, 16, out->codes + index * 32);
}

static void join_q5_0(const uint8_t *restrict high, const uint8_t *restrict low, uint8_t *restrict codes) {
    // A table of masks, because the baseline vector instructions cannot shift each lane by another amount.
    static const uint16_t bits[16] = {1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096, 8192, 16384, 32768};
    uint16_t first = load_u16(high), second = load_u16(high + 2);
#pragma GCC unroll 1
    for (int i = 0; i < 16; i++) {
        codes[i] = (uint8_t)((low[i] & 15) | (first & bits[i] ? 16 : 0));
        codes[16 + i] = (uint8_t)(low[i] >> 4 | (second & bits[i] ? 16 : 0));
    }
}

// scale, 32 fifth bits, 16 bytes of nibbles
static void unpack_q5_0(const uint8_t *in, size_t index, const WeightArrays *out) {
    copy_half(out->scales, index, in);
    join_q5_0(in + 2, in + 6, out->codes + index * 32);
}

static void unsign_bytes(const uint8_t *restrict in, uint8_t *restrict codes) {
    for (int i = 0; i < 32; i++) codes[i] = in[i] ^ 128;
}

// scale, 32 signed bytes
static void unpack_q8_0(const uint8_t *in, size_t index, const WeightArrays *out) {
    copy_half(out->scales, index, in);
    unsign_bytes(in + 2, out->codes + index * 32);
}

// The first 16 bytes of Q4_K and Q5_K: scale, negated offset, and eight 6-bit subscales and suboffsets. The first four
// of each have a byte's low bits; the last four have a nibble, and the top two bits of those bytes.
static void unpack_k_scales(const uint8_t *in, size_t index, const WeightArrays *out) {
    uint32_t words[3];
    memcpy(words, in + 4, sizeof words);
    uint32_t subscales[] = {words[0] & 0x3f3f3f3f, (words[2] & 0x0f0f0f0f) | (words[0] >> 2 & 0x30303030)};
    uint32_t suboffsets[] = {words[1] & 0x3f3f3f3f, (words[2] >> 4 & 0x0f0f0f0f) | (words[1] >> 2 & 0x30303030)};
    copy_half(out->scales, index, in);
    copy_negated_half(out->offsets, index, in + 2);
    memcpy(out->subscales + index * 8, subscales, sizeof subscales);
    memcpy(out->suboffsets + index * 8, suboffsets, sizeof suboffsets);
}

// scales, 4 runs of 32 bytes of nibbles
static void unpack_q4_k(const uint8_t *in, size_t index, const WeightArrays *out) {
    uint8_t *codes = out->codes + index * 256;
    unpack_k_scales(in, index, out);
    for (size_t run = 0; run < 4; run++) split_nibbles(in + 16 + run * 32, 32, codes + run * 64);
}

static void join_q5_k(const uint8_t *restrict high, const uint8_t *restrict low, uint8_t *restrict codes) {
#pragma GCC unroll 4
    for (int run = 0; run < 4; run++) {
        for (int i = 0; i < 32; i++) {
            uint8_t nibbles = low[run * 32 + i], bits = high[i] >> 2 * run;
            codes[run * 64 + i] = (uint8_t)((nibbles & 15) | (bits & 1) << 4);
            codes[run * 64 + 32 + i] = (uint8_t)(nibbles >> 4 | (bits & 2) << 3);
        }
    }
}

// scales, 32 bytes in which bit g is group g's fifth bit, 4 runs of 32 bytes of nibbles
static void unpack_q5_k(const uint8_t *in, size_t index, const WeightArrays *out) {
    unpack_k_scales(in, index, out);
    join_q5_k(in + 16, in + 48, out->codes + index * 256);
}

static void join_q6_k_half(const uint8_t *restrict low, const uint8_t *restrict high, uint8_t *restrict codes) {
    for (int i = 0; i < 32; i++) {
        codes[i] = (uint8_t)((low[i] & 15) | (high[i] & 3) << 4);
        codes[32 + i] = (uint8_t)((low[32 + i] & 15) | (high[i] & 12) << 2);
        codes[64 + i] = (uint8_t)(low[i] >> 4 | (high[i] & 48));
        codes[96 + i] = (uint8_t)(low[32 + i] >> 4 | (high[i] >> 2 & 48));
    }
}

// 2 runs of 64 bytes of nibbles, 2 runs of 32 bytes of bit pairs, 16 signed subscales, scale
static void unpack_q6_k(const uint8_t *in, size_t index, const WeightArrays *out) {
    uint8_t *codes = out->codes + index * 256;
    copy_half(out->scales, index, in + 208);
    memcpy(out->subscales + index * 16, in + 192, 16);
    for (size_t half = 0; half < 2; half++) join_q6_k_half(in + half * 64, in + 128 + half * 32, codes + half * 128);
}

// scale, offset, 16 bytes of nibbles
static void unpack_q4_1(const uint8_t *in, size_t index, const WeightArrays *out) {
    copy_half(out->scales, index, in);
    copy_half(out->offsets, index, in + 2);
    split_nibbles(in + 4, 16, out->codes + index * 32);
}

// scale, offset, 32 fifth bits, 16 bytes of nibbles
static void unpack_q5_1(const uint8_t *in, size_t index, const WeightArrays *out) {
    copy_half(out->scales, index, in);
    copy_half(out->offsets, index, in + 2);
    join_q5_0(in + 4, in + 8, out->codes + index * 32);
}

static void spread_bit_pairs(const uint8_t *restrict in, uint8_t *restrict codes) {
#pragma GCC unroll 1
    for (size_t i = 0; i < 16; i++) {
        uint32_t byte = in[i], four = (byte | byte << 6 | byte << 12 | byte << 18) & 0x03030303;
        memcpy(codes + 4 * i, &four, sizeof four);
    }
}

// scale, 16 bytes of four codes
static void unpack_q2_0(const uint8_t *in, size_t index, const WeightArrays *out) {
    copy_half(out->scales, index, in);
    spread_bit_pairs(in + 2, out->codes + index * 64);
}

// The lowest bit pairs of 32 bytes, then the next, and so on.
static void split_bit_pairs(const uint8_t *restrict in, uint8_t *restrict codes) {
    for (int i = 0; i < 32; i++) {
        codes[i] = in[i] & 3;
        codes[32 + i] = in[i] >> 2 & 3;
        codes[64 + i] = in[i] >> 4 & 3;
        codes[96 + i] = in[i] >> 6;
    }
}

static void split_subfactors(const uint8_t *restrict in, int8_t *restrict subscales, uint8_t *restrict suboffsets) {
#pragma GCC unroll 1
    for (int i = 0; i < 16; i++) {
        subscales[i] = (int8_t)(in[i] & 15);
        suboffsets[i] = in[i] >> 4;
    }
}

// 16 bytes of a subscale and a suboffset, 2 runs of 32 bytes of bit pairs, scale, negated offset
static void unpack_q2_k(const uint8_t *in, size_t index, const WeightArrays *out) {
    split_subfactors(in, out->subscales + index * 16, out->suboffsets + index * 16);
    for (size_t run = 0; run < 2; run++) split_bit_pairs(in + 16 + run * 32, out->codes + index * 256 + run * 128);
    copy_half(out->scales, index, in + 80);
    copy_negated_half(out->offsets, index, in + 82);
}

static void join_q3_k(const uint8_t *restrict high, const uint8_t *restrict low, uint8_t *restrict codes) {
#pragma GCC unroll 8
    for (int run = 0; run < 8; run++)
        for (int i = 0; i < 32; i++)
            codes[run * 32 + i] = (uint8_t)((low[run / 4 * 32 + i] >> run % 4 * 2 & 3) | (high[i] & 1 << run ? 4 : 0));
}

// 32 bytes in which bit r is the third bit of run r, 2 runs of 32 bytes of bit pairs, the subscales + 32 as 8 bytes of
// nibbles and 4 of bit pairs, scale
static void unpack_q3_k(const uint8_t *in, size_t index, const WeightArrays *out) {
    uint32_t words[3], subscales[4];
    memcpy(words, in + 96, sizeof words);
    for (int i = 0; i < 4; i++) {
        uint32_t biased = (words[i % 2] >> i / 2 * 4 & 0x0f0f0f0f) | (words[2] >> 2 * i & 0x03030303) << 4;
        subscales[i] = (biased + 0x60606060) ^ 0x80808080; // each byte - 32, without a borrow
    }
    memcpy(out->subscales + index * 16, subscales, sizeof subscales);
    join_q3_k(in, in + 32, out->codes + index * 256);
    copy_half(out->scales, index, in + 108);
}

// scale, the subscales + 32 as 8 bit pairs above 8 nibbles, 8 runs of 16 bytes of nibbles
static void unpack_iq4_xs(const uint8_t *in, size_t index, const WeightArrays *out) {
    uint32_t high = load_u16(in + 2), low = load_u32(in + 4);
    copy_half(out->scales, index, in);
    for (size_t group = 0; group < 8; group++) {
        out->subscales[index * 8 + group] = (int8_t)(((low >> 4 * group & 15) | (high >> 2 * group & 3) << 4) - 32);
        split_nibbles(in + 8 + group * 16, 16, out->codes + index * 256 + group * 32);
    }
}

// scale, 16 bytes of nibbles
static void unpack_mxfp4(const uint8_t *in, size_t index, const WeightArrays *out) {
    ((uint8_t *)out->scales)[index] = in[0];
    split_nibbles(in + 1, 16, out->codes + index * 32);
}

// 4 scales, whose sign does not count and whose NaN means 0, and 4 runs of 8 bytes of nibbles
static void unpack_nvfp4(const uint8_t *in, size_t index, const WeightArrays *out) {
    for (size_t group = 0; group < 4; group++) {
        ((uint8_t *)out->scales)[index * 4 + group] = in[group] == 0x7f ? 0 : in[group] & 0x7f;
        uint64_t bytes;
        memcpy(&bytes, in + 4 + group * 8, sizeof bytes);
        uint64_t codes[2] = {bytes & 0x0f0f0f0f0f0f0f0f, bytes >> 4 & 0x0f0f0f0f0f0f0f0f};
        memcpy(out->codes + index * 64 + group * 16, codes, sizeof codes);
    }
}

static int8_t odd_subscale(uint32_t n) {
    return (int8_t)(2 * n + 1);
}

static void unpack_odd_nibbles(const uint8_t *in, int count, int8_t *subscales) {
    for (int i = 0; i < count; i++) subscales[i] = odd_subscale(in[i / 2] >> i % 2 * 4 & 15U);
}

// Seven signs, and an eighth that makes their number even.
static uint8_t even_signs(uint32_t bits) {
    bits &= 127;
    return (uint8_t)(bits | (uint32_t)__builtin_parity(bits) << 7);
}

// A group's word: four times seven signs, and the subscale.
static void unpack_signs_word(const uint8_t *in, size_t group, const WeightArrays *out) {
    uint32_t word = load_u32(in);
    for (size_t i = 0; i < 4; i++) out->signs[group * 4 + i] = even_signs(word >> 7 * i);
    out->subscales[group] = odd_subscale(word >> 28);
}

// scale, 64 entries, their ninth bits, 32 bytes of signs, 8 nibbles of subscales
static void unpack_iq3_s(const uint8_t *in, size_t index, const WeightArrays *out) {
    uint16_t *entries = out->entries + index * 64;
    copy_half(out->scales, index, in);
    for (size_t i = 0; i < 64; i++) entries[i] = (uint16_t)(in[2 + i] | (in[66 + i / 8] >> i % 8 & 1) << 8);
    memcpy(out->signs + index * 32, in + 74, 32);
    unpack_odd_nibbles(in + 106, 8, out->subscales + index * 8);
}

// scale, 64 entries, 8 words of signs
static void unpack_iq3_xxs(const uint8_t *in, size_t index, const WeightArrays *out) {
    uint16_t *entries = out->entries + index * 64;
    copy_half(out->scales, index, in);
    for (size_t i = 0; i < 64; i++) entries[i] = in[2 + i];
    for (size_t group = 0; group < 8; group++) unpack_signs_word(in + 66 + group * 4, index * 8 + group, out);
}

// scale, 32 entries, 32 bytes of signs, the entries' top bit pairs, 16 nibbles of subscales
static void unpack_iq2_s(const uint8_t *in, size_t index, const WeightArrays *out) {
    uint16_t *entries = out->entries + index * 32;
    copy_half(out->scales, index, in);
    for (size_t i = 0; i < 32; i++) entries[i] = (uint16_t)(in[2 + i] | (in[66 + i / 4] >> i % 4 * 2 & 3) << 8);
    memcpy(out->signs + index * 32, in + 34, 32);
    unpack_odd_nibbles(in + 74, 16, out->subscales + index * 16);
}

// scale, 32 times an entry of 9 bits below seven signs, 16 nibbles of subscales
static void unpack_iq2_xs(const uint8_t *in, size_t index, const WeightArrays *out) {
    copy_half(out->scales, index, in);
    for (size_t i = 0; i < 32; i++) {
        uint16_t both = load_u16(in + 2 + 2 * i);
        out->entries[index * 32 + i] = both & 511;
        out->signs[index * 32 + i] = even_signs(both >> 9);
    }
    unpack_odd_nibbles(in + 66, 16, out->subscales + index * 16);
}

// scale, 8 times 4 entries and a word of signs
static void unpack_iq2_xxs(const uint8_t *in, size_t index, const WeightArrays *out) {
    copy_half(out->scales, index, in);
    for (size_t group = 0; group < 8; group++) {
        for (size_t i = 0; i < 4; i++) out->entries[index * 32 + group * 4 + i] = in[2 + group * 8 + i];
        unpack_signs_word(in + 6 + group * 8, index * 8 + group, out);
    }
}

// 32 entries, a nibble for each with its top three bits and its sign, 4 times four subscales below a nibble of the
// scale
static void unpack_iq1_m(const uint8_t *in, size_t index, const WeightArrays *out) {
    for (size_t i = 0; i < 32; i++) {
        int nibble = in[32 + i / 2] >> i % 2 * 4;
        out->entries[index * 32 + i] = (uint16_t)(in[i] | (nibble & 7) << 8);
        out->signs[index * 32 + i] = nibble & 8 ? 255 : 0;
    }
    uint32_t scale = 0;
    for (size_t quarter = 0; quarter < 4; quarter++) {
        uint32_t bits = load_u16(in + 48 + 2 * quarter);
        for (size_t i = 0; i < 4; i++) out->subscales[index * 16 + quarter * 4 + i] = odd_subscale(bits >> 3 * i & 7);
        scale |= bits >> 12 << 4 * quarter;
    }
    ((uint16_t *)out->scales)[index] = (uint16_t)scale;
}

// scale, 32 entries, and 16 bits for each group: its entries' top three bits, its subscale and its sign
static void unpack_iq1_s(const uint8_t *in, size_t index, const WeightArrays *out) {
    copy_half(out->scales, index, in);
    for (size_t group = 0; group < 8; group++) {
        uint32_t bits = load_u16(in + 34 + 2 * group);
        for (size_t i = 0; i < 4; i++)
            out->entries[index * 32 + group * 4 + i] = (uint16_t)(in[2 + group * 4 + i] | (bits >> 3 * i & 7) << 8);
        out->subscales[index * 8 + group] = odd_subscale(bits >> 12 & 7);
        memset(out->signs + index * 32 + group * 4, bits >> 15 ? 255 : 0, 4);
    }
}

const GgufBlock *gguf_block(WeightType type) {
    static const GgufBlock blocks[WEIGHT_TYPE_COUNT] = {
        [WEIGHT_Q4_0] = {32, 18, unpack_q4_0},        [WEIGHT_Q5_0] = {32, 22, unpack_q5_0},
        [WEIGHT_Q8_0] = {32, 34, unpack_q8_0},        [WEIGHT_Q4_K] = {256, 144, unpack_q4_k},
        [WEIGHT_Q5_K] = {256, 176, unpack_q5_k},      [WEIGHT_Q6_K] = {256, 210, unpack_q6_k},
        [WEIGHT_Q2_0] = {64, 18, unpack_q2_0},        [WEIGHT_Q4_1] = {32, 20, unpack_q4_1},
        [WEIGHT_Q5_1] = {32, 24, unpack_q5_1},        [WEIGHT_Q2_K] = {256, 84, unpack_q2_k},
        [WEIGHT_Q3_K] = {256, 110, unpack_q3_k},      [WEIGHT_IQ4_NL] = {32, 18, unpack_q4_0},
        [WEIGHT_IQ4_XS] = {256, 136, unpack_iq4_xs},  [WEIGHT_MXFP4] = {32, 17, unpack_mxfp4},
        [WEIGHT_NVFP4] = {64, 36, unpack_nvfp4},      [WEIGHT_IQ3_S] = {256, 110, unpack_iq3_s},
        [WEIGHT_IQ3_XXS] = {256, 98, unpack_iq3_xxs}, [WEIGHT_IQ2_S] = {256, 82, unpack_iq2_s},
        [WEIGHT_IQ2_XS] = {256, 74, unpack_iq2_xs},   [WEIGHT_IQ2_XXS] = {256, 66, unpack_iq2_xxs},
        [WEIGHT_IQ1_M] = {256, 56, unpack_iq1_m},     [WEIGHT_IQ1_S] = {256, 50, unpack_iq1_s},
    };
    return &blocks[type];
}
