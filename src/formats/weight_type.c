#include "formats/weight_type.h"

#include "formats/gguf_blocks.h"

#include <string.h>

typedef struct {
    const char *name;
    int gguf_id; // -1 for none
    WeightLayout layout;
} WeightDescription;

// A layout reads: code_bits, code_zero, group, block, subscale_bits, has_offset, floats, codebook.
static const WeightDescription descriptions[WEIGHT_TYPE_COUNT] = {
    [WEIGHT_F32] = {"F32", 0, {.floats = FLOAT_F32}},
    [WEIGHT_F16] = {"F16", 1, {.floats = FLOAT_F16}},
    [WEIGHT_BF16] = {"BF16", 30, {.floats = FLOAT_BF16}},
    [WEIGHT_Q4_0] = {"Q4_0", 2, {4, 8, 32, 32, 0, false, FLOAT_F16, CODEBOOK_NONE}},
    [WEIGHT_Q5_0] = {"Q5_0", 6, {5, 16, 32, 32, 0, false, FLOAT_F16, CODEBOOK_NONE}},
    [WEIGHT_Q8_0] = {"Q8_0", 8, {8, 128, 32, 32, 0, false, FLOAT_F16, CODEBOOK_NONE}},
    [WEIGHT_Q4_K] = {"Q4_K", 12, {4, 0, 32, 256, 6, true, FLOAT_F16, CODEBOOK_NONE}},
    [WEIGHT_Q5_K] = {"Q5_K", 13, {5, 0, 32, 256, 6, true, FLOAT_F16, CODEBOOK_NONE}},
    [WEIGHT_Q6_K] = {"Q6_K", 14, {6, 32, 16, 256, 8, false, FLOAT_F16, CODEBOOK_NONE}},
    [WEIGHT_Q2_0] = {"Q2_0", 42, {2, 1, 64, 64, 0, false, FLOAT_F16, CODEBOOK_NONE}},
    [WEIGHT_Q4_1] = {"Q4_1", 3, {4, 0, 32, 32, 0, true, FLOAT_F16, CODEBOOK_NONE}},
    [WEIGHT_Q5_1] = {"Q5_1", 7, {5, 0, 32, 32, 0, true, FLOAT_F16, CODEBOOK_NONE}},
    [WEIGHT_Q2_K] = {"Q2_K", 10, {2, 0, 16, 256, 4, true, FLOAT_F16, CODEBOOK_NONE}},
    [WEIGHT_Q3_K] = {"Q3_K", 11, {3, 4, 16, 256, 6, false, FLOAT_F16, CODEBOOK_NONE}},
    [WEIGHT_IQ4_NL] = {"IQ4_NL", 20, {4, 0, 32, 32, 0, false, FLOAT_F16, CODEBOOK_IQ4}},
    [WEIGHT_IQ4_XS] = {"IQ4_XS", 23, {4, 0, 32, 256, 6, false, FLOAT_F16, CODEBOOK_IQ4}},
    [WEIGHT_MXFP4] = {"MXFP4", 39, {4, 0, 32, 32, 0, false, FLOAT_E8M0, CODEBOOK_E2M1}},
    [WEIGHT_NVFP4] = {"NVFP4", 40, {4, 0, 16, 16, 0, false, FLOAT_E4M3, CODEBOOK_E2M1}},
    [WEIGHT_IQ3_S] = {"IQ3_S", 21, {4, 0, 32, 256, 4, false, FLOAT_F16, CODEBOOK_IQ3_S}},
    [WEIGHT_IQ3_XXS] = {"IQ3_XXS", 18, {4, 0, 32, 256, 4, false, FLOAT_F16, CODEBOOK_IQ3_XXS}},
    [WEIGHT_IQ2_S] = {"IQ2_S", 22, {4, 0, 16, 256, 4, false, FLOAT_F16, CODEBOOK_IQ2_S}},
    [WEIGHT_IQ2_XS] = {"IQ2_XS", 17, {4, 0, 16, 256, 4, false, FLOAT_F16, CODEBOOK_IQ2_XS}},
    [WEIGHT_IQ2_XXS] = {"IQ2_XXS", 16, {4, 0, 32, 256, 4, false, FLOAT_F16, CODEBOOK_IQ2_XXS}},
    [WEIGHT_IQ1_M] = {"IQ1_M", 29, {4, 0, 16, 256, 3, false, FLOAT_F16, CODEBOOK_IQ1_M}},
    [WEIGHT_IQ1_S] = {"IQ1_S", 19, {4, 0, 32, 256, 3, false, FLOAT_F16, CODEBOOK_IQ1_S}},
    [WEIGHT_MLX_AFFINE] = {"MLX affine", -1, {4, 0, 64, 64, 0, true, FLOAT_BF16, CODEBOOK_NONE}},
    [WEIGHT_MLX_MXFP4] = {"MLX mxfp4", -1, {4, 0, 32, 32, 0, false, FLOAT_E8M0, CODEBOOK_E2M1}},
    [WEIGHT_MLX_NVFP4] = {"MLX nvfp4", -1, {4, 0, 16, 16, 0, false, FLOAT_E4M3, CODEBOOK_E2M1}},
    [WEIGHT_MLX_MXFP8] = {"MLX mxfp8", -1, {8, 0, 32, 32, 0, false, FLOAT_E8M0, CODEBOOK_E4M3}},
    [WEIGHT_FP8] = {"FP8", -1, {8, 0, 64, 64, 0, false, FLOAT_F32, CODEBOOK_E4M3}},
    [WEIGHT_FP4] = {"FP4", -1, {4, 0, 16, 16, 0, false, FLOAT_E4M3, CODEBOOK_E2M1}},
    [WEIGHT_INT] = {"INT", -1, {4, 8, 32, 32, 0, false, FLOAT_BF16, CODEBOOK_NONE}},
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

int weight_type_gguf_id(WeightType type) {
    return descriptions[type].gguf_id;
}

WeightLayout weight_type_layout(WeightType type) {
    return descriptions[type].layout;
}

WeightLayout weight_mlx_layout(int code_bits, int group, FloatFormat floats) {
    return (WeightLayout){.code_bits = code_bits, .group = group, .block = group, .has_offset = true, .floats = floats};
}

float weight_level(WeightLayout layout, uint8_t code) {
    if (layout.codebook == CODEBOOK_NONE) return (float)(code - layout.code_zero);
    if (layout.codebook == CODEBOOK_E4M3) return float_from_e4m3(code);
    const CodebookTable *table = codebook_table(layout.codebook);
    return (float)table->levels[code % COUNT_OF(table->levels)] * table->unit;
}

int weight_column_multiple(WeightType type, WeightLayout layout) {
    if (!layout.code_bits) return 1;
    return weight_type_is_mlx(type) ? MAX(layout.block, 32) : gguf_block(type)->weights;
}

size_t weight_packed_bytes(WeightType type, WeightLayout layout, size_t count) {
    if (!layout.code_bits) return count * float_format_size(layout.floats);
    if (weight_type_is_mlx(type)) return count / 8 * (size_t)layout.code_bits;
    return count / (size_t)gguf_block(type)->weights * (size_t)gguf_block(type)->bytes;
}

// Eight codes from each `bits` bytes, by halving their run three times.
static inline void spread_bit_stream(const uint8_t *restrict in, int bits, size_t count, uint8_t *restrict codes) {
    uint64_t fours = (UINT64_C(1) << 4 * bits) - 1, twos = ((UINT64_C(1) << 2 * bits) - 1) * 0x100000001;
    uint64_t ones = ((UINT64_C(1) << bits) - 1) * 0x1000100010001;
    for (size_t first = 0; first < count; first += 8, in += bits) {
        uint64_t run = 0;
        for (int i = 0; i < bits; i++) run |= (uint64_t)in[i] << 8 * i;
        run = (run & fours) | run >> 4 * bits << 32;
        run = (run & twos) | (run >> 2 * bits & twos) << 16;
        run = (run & ones) | (run >> bits & ones) << 8;
        memcpy(codes + first, &run, sizeof run);
    }
}

// MLX's codes are one little-endian stream of bits.
static void unpack_mlx(const uint8_t *restrict in, int code_bits, size_t count, uint8_t *restrict codes) {
    switch (code_bits) { // a constant width folds the masks
    case 2: spread_bit_stream(in, 2, count, codes); break;
    case 3: spread_bit_stream(in, 3, count, codes); break;
    case 5: spread_bit_stream(in, 5, count, codes); break;
    case 6: spread_bit_stream(in, 6, count, codes); break;
    case 8: memcpy(codes, in, count); break;
    default:
        for (size_t i = 0; i < count / 2; i++) {
            codes[2 * i] = in[i] & 15;
            codes[2 * i + 1] = in[i] >> 4;
        }
    }
}

void weight_unpack(WeightType type, WeightLayout layout, const void *packed, size_t count, const WeightArrays *out) {
    if (weight_type_is_mlx(type)) {
        unpack_mlx(packed, layout.code_bits, count, out->codes);
        return;
    }
    const GgufBlock *block = gguf_block(type);
    for (size_t index = 0, blocks = count / (size_t)block->weights; index < blocks; index++)
        block->unpack((const uint8_t *)packed + index * (size_t)block->bytes, index, out);
}
