// The stored types of weights, each described as one of a few layouts, so that kernels know layouts and not types.
#pragma once

#include "base/common.h"

typedef enum { FLOAT_F32, FLOAT_F16, FLOAT_BF16 } FloatFormat;

// A quantized weight in column k of a row is exactly
//
//     scale[k / block] * subscale[k / group] * (code[k] - code_zero) + offset[k / block] * suboffset[k / group]
//
// With one level, block == group and both sub-factors are 1. Without offsets the second term is absent.
//
//            code_bits  code_zero  group     block  subscale_bits  has_offset
//     Q4_0   4          8          32        32     0              no
//     Q5_0   5          16         32        32     0              no
//     Q8_0   8          128        32        32     0              no
//     Q4_K   4          0          32        256    6              yes
//     Q5_K   5          0          32        256    6              yes
//     Q6_K   6          32         16        256    8 (signed)     no
//     MLX    4 or 8     0          32 to 128 group  0              yes
typedef struct {
    int code_bits; // 0: the weights are plain floats of `floats`, and no other field counts
    int code_zero;
    int group, block;
    int subscale_bits; // 0: one level. Under 8 they are unsigned; suboffsets have the same width
    bool has_offset;
    FloatFormat floats; // of scales and offsets, where it is f16 or bf16; either may be negative
} WeightLayout;

typedef enum {
    WEIGHT_F32,
    WEIGHT_F16,
    WEIGHT_BF16,
    WEIGHT_Q4_0,
    WEIGHT_Q5_0,
    WEIGHT_Q8_0,
    WEIGHT_Q4_K,
    WEIGHT_Q5_K,
    WEIGHT_Q6_K,
    WEIGHT_MLX_AFFINE,
    WEIGHT_TYPE_COUNT,
} WeightType;

// Where a type's unpack function writes: one plain array for each term of its layout.
typedef struct {
    uint8_t *codes;
    uint16_t *scales, *offsets;
    int8_t *subscales;
    uint8_t *suboffsets;
} WeightArrays;

enum { WEIGHT_BLOCK_MAX = 256 }; // every layout's block divides it

const char *weight_type_name(WeightType type);
bool weight_type_from_gguf(uint32_t id, WeightType *type);

// For MLX, whose layout varies by tensor, this is its usual one: 4 bits, groups of 64, bf16.
WeightLayout weight_type_layout(WeightType type);
WeightLayout weight_mlx_layout(int code_bits, int group, FloatFormat floats);

static inline size_t float_format_size(FloatFormat format) {
    return format == FLOAT_F32 ? 4 : 2;
}

// The stored size of `count` weights, a whole number of blocks. MLX's scales and offsets, kept apart, do not count.
size_t weight_packed_bytes(WeightType type, WeightLayout layout, size_t count);

// Spreads `count` stored weights of a quantized type over the arrays. For MLX it writes only the codes.
void weight_unpack(WeightType type, WeightLayout layout, const void *packed, size_t count, const WeightArrays *out);
