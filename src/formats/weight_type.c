#include "formats/weight_type.h"

#include <string.h>

// Unpacks the stored block `in`, which is block number `index` of the arrays.
typedef void UnpackBlock(const uint8_t *in, size_t index, const WeightArrays *out);

typedef struct {
    const char *name;
    int gguf_id; // -1 for none
    size_t block_bytes;
    UnpackBlock *unpack;
    WeightLayout layout;
} WeightDescription;

static uint16_t load_u16(const uint8_t *in) {
    return (uint16_t)(in[0] | in[1] << 8);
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
    out->scales[index] = load_u16(in);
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
    out->scales[index] = load_u16(in);
    join_q5_0(in + 2, in + 6, out->codes + index * 32);
}

static void unsign_bytes(const uint8_t *restrict in, uint8_t *restrict codes) {
    for (int i = 0; i < 32; i++) codes[i] = in[i] ^ 128;
}

// scale, 32 signed bytes
static void unpack_q8_0(const uint8_t *in, size_t index, const WeightArrays *out) {
    out->scales[index] = load_u16(in);
    unsign_bytes(in + 2, out->codes + index * 32);
}

// The first 16 bytes of Q4_K and Q5_K: scale, negated offset, and eight 6-bit subscales and suboffsets. The first four
// of each have a byte's low bits; the last four have a nibble, and the top two bits of those bytes.
static void unpack_k_scales(const uint8_t *in, size_t index, const WeightArrays *out) {
    uint32_t words[3];
    memcpy(words, in + 4, sizeof words);
    uint32_t subscales[] = {words[0] & 0x3f3f3f3f, (words[2] & 0x0f0f0f0f) | (words[0] >> 2 & 0x30303030)};
    uint32_t suboffsets[] = {words[1] & 0x3f3f3f3f, (words[2] >> 4 & 0x0f0f0f0f) | (words[1] >> 2 & 0x30303030)};
    out->scales[index] = load_u16(in);
    out->offsets[index] = load_u16(in + 2) ^ 0x8000;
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
    out->scales[index] = load_u16(in + 208);
    memcpy(out->subscales + index * 16, in + 192, 16);
    for (size_t half = 0; half < 2; half++) join_q6_k_half(in + half * 64, in + 128 + half * 32, codes + half * 128);
}

// A layout reads: code_bits, code_zero, group, block, subscale_bits, has_offset, floats.
static const WeightDescription descriptions[WEIGHT_TYPE_COUNT] = {
    [WEIGHT_F32] = {"F32", 0, 0, NULL, {.floats = FLOAT_F32}},
    [WEIGHT_F16] = {"F16", 1, 0, NULL, {.floats = FLOAT_F16}},
    [WEIGHT_BF16] = {"BF16", 30, 0, NULL, {.floats = FLOAT_BF16}},
    [WEIGHT_Q4_0] = {"Q4_0", 2, 18, unpack_q4_0, {4, 8, 32, 32, 0, false, FLOAT_F16}},
    [WEIGHT_Q5_0] = {"Q5_0", 6, 22, unpack_q5_0, {5, 16, 32, 32, 0, false, FLOAT_F16}},
    [WEIGHT_Q8_0] = {"Q8_0", 8, 34, unpack_q8_0, {8, 128, 32, 32, 0, false, FLOAT_F16}},
    [WEIGHT_Q4_K] = {"Q4_K", 12, 144, unpack_q4_k, {4, 0, 32, 256, 6, true, FLOAT_F16}},
    [WEIGHT_Q5_K] = {"Q5_K", 13, 176, unpack_q5_k, {5, 0, 32, 256, 6, true, FLOAT_F16}},
    [WEIGHT_Q6_K] = {"Q6_K", 14, 210, unpack_q6_k, {6, 32, 16, 256, 8, false, FLOAT_F16}},
    [WEIGHT_MLX_AFFINE] = {"MLX affine", -1, 0, NULL, {4, 0, 64, 64, 0, true, FLOAT_BF16}},
};

const char *weight_type_name(WeightType type) {
    return descriptions[type].name;
}

bool weight_type_from_gguf(uint32_t id, WeightType *type) {
    for (int i = 0; i < WEIGHT_TYPE_COUNT; i++) {
        if (descriptions[i].gguf_id != (int64_t)id) continue;
        *type = (WeightType)i;
        return true;
    }
    return false;
}

WeightLayout weight_type_layout(WeightType type) {
    return descriptions[type].layout;
}

WeightLayout weight_mlx_layout(int code_bits, int group, FloatFormat floats) {
    return (WeightLayout){.code_bits = code_bits, .group = group, .block = group, .has_offset = true, .floats = floats};
}

size_t weight_packed_bytes(WeightType type, WeightLayout layout, size_t count) {
    if (!layout.code_bits) return count * float_format_size(layout.floats);
    if (type == WEIGHT_MLX_AFFINE) return count / 8 * (size_t)layout.code_bits;
    return count / (size_t)layout.block * descriptions[type].block_bytes;
}

// MLX's codes are one little-endian stream of bits.
static void unpack_mlx(const uint8_t *restrict in, int code_bits, size_t count, uint8_t *restrict codes) {
    if (code_bits == 8) {
        memcpy(codes, in, count);
        return;
    }
    for (size_t i = 0; i < count / 2; i++) {
        codes[2 * i] = in[i] & 15;
        codes[2 * i + 1] = in[i] >> 4;
    }
}

void weight_unpack(WeightType type, WeightLayout layout, const void *packed, size_t count, const WeightArrays *out) {
    if (type == WEIGHT_MLX_AFFINE) {
        unpack_mlx(packed, layout.code_bits, count, out->codes);
        return;
    }
    const WeightDescription *description = &descriptions[type];
    for (size_t index = 0, blocks = count / (size_t)layout.block; index < blocks; index++)
        description->unpack((const uint8_t *)packed + index * description->block_bytes, index, out);
}
