// The stored types of weights, each described as one of a few layouts, so that kernels know layouts and not types.
#pragma once

#include "formats/codebook.h"
#include "formats/float_format.h"

// A quantized weight in column k of a row is exactly
//
//     scale[k / block] * subscale[k / group] * level(code[k]) + offset[k / block] * suboffset[k / group]
//
// where a level is code - code_zero, or the codebook's. With one level of scales, block == group and both sub-factors
// are 1. Without offsets the second term is absent. With E4M3 scales, the row also has an f32 factor, applied last.
//
//                  code_bits  code_zero  codebook  group      block  subscale_bits  has_offset  floats
//     Q2_0         2          1                    64         64                                f16
//     Q4_0, Q5_0   4, 5       8, 16                32         32                                f16
//     Q8_0         8          128                  32         32                                f16
//     Q4_1, Q5_1   4, 5                            32         32                    yes         f16
//     MLX affine   2-6, 8                          32 to 128  group                 yes         f16, bf16, f32
//     Q2_K         2                               16         256    4              yes         f16
//     Q4_K, Q5_K   4, 5                            32         256    6              yes         f16
//     Q3_K, Q6_K   3, 6       4, 32                16         256    6, 8                       f16
//     IQ4_NL       4                     IQ4       32         32                                f16
//     IQ4_XS       4                     IQ4       32         256    6                          f16
//     MXFP4        4                     E2M1      32         32                                E8M0
//     NVFP4        4                     E2M1      16         16                                E4M3
//     MXFP8        8                     E4M3      32         32                                E8M0
//     FP8          8                     E4M3      32, 64     group                             f32
//     INT          4          8                    32         32                                f16, bf16
//     IQ3_S, _XXS  4                     a grid    32         256    4                          f16
//     IQ2_S, _XS   4                     a grid    16         256    4                          f16
//     IQ2_XXS      4                     a grid    32         256    4                          f16
//     IQ1_M, _S    4                     a grid    16, 32     256    3                          f16
//
// FP8 may also have MXFP8's layout, FP4 has NVFP4's or MXFP4's, and INT mostly has one of MLX affine's.
//
// The bits of a subscale hold an unsigned number where there are offsets, and so do a suboffset's. With a grid they
// hold n, and the subscale is 2n + 1. Otherwise they hold a signed number.
typedef struct {
    int code_bits; // 0: the weights are plain floats of `floats`, and no other field counts
    int code_zero;
    int group, block;
    int subscale_bits; // 0: one level
    bool has_offset;
    FloatFormat floats; // of scales and offsets; either may be negative
    Codebook codebook;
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
    WEIGHT_MLX_MXFP4,
    WEIGHT_MLX_NVFP4,
    WEIGHT_MLX_MXFP8,
    WEIGHT_Q2_0,
    WEIGHT_Q4_1,
    WEIGHT_Q5_1,
    WEIGHT_Q2_K,
    WEIGHT_Q3_K,
    WEIGHT_IQ4_NL,
    WEIGHT_IQ4_XS,
    WEIGHT_MXFP4,
    WEIGHT_NVFP4,
    WEIGHT_IQ3_S,
    WEIGHT_IQ3_XXS,
    WEIGHT_IQ2_S,
    WEIGHT_IQ2_XS,
    WEIGHT_IQ2_XXS,
    WEIGHT_IQ1_M,
    WEIGHT_IQ1_S,
    WEIGHT_FP8, // these three are of the schemes in schemes/scheme.h
    WEIGHT_FP4,
    WEIGHT_INT,
    WEIGHT_TYPE_COUNT,
} WeightType;

// Where a type's unpack function writes: one plain array for each term of its layout.
typedef struct {
    uint8_t *codes;
    void *scales, *offsets;
    int8_t *subscales;
    uint8_t *suboffsets;
    uint16_t *entries; // with a grid, these two take the place of the codes
    uint8_t *signs;
} WeightArrays;

enum {
    WEIGHT_BLOCK_MAX = 256, // every layout's block divides it
    WEIGHT_GROUP_MIN = 16,
};

const char *weight_type_name(WeightType type);
bool weight_type_from_gguf(uint32_t id, WeightType *type);
int weight_type_gguf_id(WeightType type); // -1 for those of safetensors

// MLX keeps codes, scales and offsets in separate tensors, and so do the other schemes of safetensors.
static inline bool weight_type_is_mlx(WeightType type) {
    return (type >= WEIGHT_MLX_AFFINE && type <= WEIGHT_MLX_MXFP8) || (type >= WEIGHT_FP8 && type <= WEIGHT_INT);
}

// For a type whose layout varies by tensor, this is its usual one: for MLX affine 4 bits, groups of 64, bf16.
WeightLayout weight_type_layout(WeightType type);
WeightLayout weight_mlx_layout(int code_bits, int group, FloatFormat floats);

static inline bool weight_has_factors(WeightLayout layout) {
    return layout.floats == FLOAT_E4M3;
}

float weight_level(WeightLayout layout, uint8_t code);

// A row's columns are a multiple of this: whole stored blocks, and whole runs of 32 if they are quantized.
int weight_column_multiple(WeightType type, WeightLayout layout);

// The stored size of `count` weights, a whole number of blocks. MLX's scales and offsets, kept apart, do not count.
size_t weight_packed_bytes(WeightType type, WeightLayout layout, size_t count);

// Spreads `count` stored weights of a quantized type over the arrays. For MLX it writes only the codes.
void weight_unpack(WeightType type, WeightLayout layout, const void *packed, size_t count, const WeightArrays *out);
