// Seeded tensors of any type, held in memory. Every code and subscale occurs, and scales take both signs.
#pragma once

#include "base/half.h"
#include "formats/tensor.h"
#include "support/random.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

// The 8-bit formats round to a nearby value, and drop the sign.
static inline void store_float(uint8_t *out, FloatFormat format, float value) {
    uint16_t half = format == FLOAT_F16 ? f16_from_float(value) : (uint16_t)(float_bits(value) >> 16);
    if (format == FLOAT_E8M0)
        *out = (uint8_t)(float_bits(value * 1.414F) >> 23);
    else if (format == FLOAT_E4M3)
        *out = (uint8_t)MAX((f16_from_float(fabsf(value) / 256) + 64) >> 7, 1);
    else
        memcpy(out, format == FLOAT_F32 ? (const void *)&value : (const void *)&half, float_format_size(format));
}

// The deviation of random weights whose scales are 1.
static inline float random_spread(WeightLayout layout) {
    const CodebookTable *table = codebook_table(layout.codebook);
    float spread = (float)(1 << layout.code_bits) * (layout.code_bits == 2 ? 0.3F : 0.29F);
    if (layout.codebook) {
        int count = table->grid ? 1 << table->entry_bits : 1 << layout.code_bits;
        float squares = 0;
        for (int i = 0; i < count; i++) {
            float level = weight_level(layout, table->grid ? codebook_entry_code(table, i, 0) : (uint8_t)i);
            squares += level * level;
        }
        spread = sqrtf(squares / (float)count);
    }
    if (!layout.subscale_bits) return spread;
    float subscales = (float)(1 << layout.subscale_bits);
    return spread * subscales * (table->grid ? 1.155F : layout.has_offset ? 58.F / 64 : 74.F / 256);
}

static inline uint8_t *random_scale_place(const Tensor *tensor, uint8_t *bytes, size_t index) {
    WeightLayout layout = tensor->layout;
    if (weight_type_is_mlx(tensor->type))
        return bytes + tensor->scales.offset + index * float_format_size(layout.floats);
    if (tensor->type == WEIGHT_NVFP4) return bytes + index / 4 * 36 + index % 4;
    size_t block_bytes = weight_packed_bytes(tensor->type, layout, (size_t)layout.block);
    if (tensor->type == WEIGHT_Q6_K || tensor->type == WEIGHT_Q3_K) return bytes + (index + 1) * block_bytes - 2;
    return bytes + index * block_bytes + (tensor->type == WEIGHT_Q2_K ? 80 : 0);
}

// Gives block `index` of random bytes a scale of about `size`, and an offset that centres its weights.
static inline void store_random_scale(Random *random, const Tensor *tensor, uint8_t *bytes, size_t index, float size) {
    WeightLayout layout = tensor->layout;
    uint8_t *scale_at = random_scale_place(tensor, bytes, index), *offset_at = scale_at + 2;
    if (tensor->type == WEIGHT_MLX_AFFINE) offset_at = scale_at + (tensor->offsets.offset - tensor->scales.offset);
    float centre = ((float)(1 << layout.code_bits) - 1) / 2;
    if (!layout.subscale_bits) centre = -centre; // the K types store their offset negated
    float scale = size * (1 + random_signed(random) / 4);
    if (random_below(random, 2)) scale = -scale;
    if (tensor->type == WEIGHT_IQ1_M) {
        for (int i = 0; i < 4; i++)
            scale_at[49 + 2 * i] = (uint8_t)((scale_at[49 + 2 * i] & 15) | f16_from_float(scale) >> 4 * i << 4);
        return;
    }
    store_float(scale_at, layout.floats, scale);
    if (layout.has_offset) store_float(offset_at, layout.floats, scale * centre * (1 + random_signed(random) / 16));
}

// The weights have a mean of about 0 and about the given deviation. Free it with random_tensor_free.
static inline Tensor random_tensor_with_layout(Random *random, WeightType type, WeightLayout layout, int64_t rows,
                                               int64_t columns, float deviation) {
    size_t count = (size_t)(rows * columns), size = tensor_stored_bytes(type, layout, count);
    uint64_t *words = calloc(CEIL_DIV(size, sizeof *words), sizeof *words);
    if (!words) abort();
    uint8_t *bytes = (uint8_t *)words;
    Tensor tensor = tensor_in_memory("random", type, layout, rows, columns, bytes);
    if (layout.code_bits) {
        for (size_t i = 0; i < CEIL_DIV(size, sizeof *words); i++) words[i] = random_bits(random);
        float scale = deviation / random_spread(layout);
        for (size_t i = 0; i < count / (size_t)layout.block; i++) store_random_scale(random, &tensor, bytes, i, scale);
    } else {
        for (size_t i = 0; i < size; i += float_format_size(layout.floats))
            store_float(bytes + i, layout.floats, random_signed(random) * deviation * 1.732F);
    }
    return tensor; // NOLINT(clang-analyzer-unix.Malloc): it holds the bytes
}

static inline Tensor random_tensor(Random *random, WeightType type, int64_t rows, int64_t columns, float deviation) {
    return random_tensor_with_layout(random, type, weight_type_layout(type), rows, columns, deviation);
}

typedef struct {
    WeightType type;
    WeightLayout layout;
    char name[32];
} WeightKind;

// Every type, and then every width, group and format of scales that MLX affine has.
enum { WEIGHT_KIND_COUNT = WEIGHT_TYPE_COUNT + 6 * 3 * 3 };

static inline WeightKind weight_kind(int index) {
    static const int widths[] = {2, 3, 4, 5, 6, 8};
    int mlx = index - WEIGHT_TYPE_COUNT;
    WeightKind kind = {.type = mlx < 0 ? (WeightType)index : WEIGHT_MLX_AFFINE};
    if (mlx < 0) {
        kind.layout = weight_type_layout(kind.type);
        snprintf(kind.name, sizeof kind.name, "%s", weight_type_name(kind.type));
    } else {
        kind.layout = weight_mlx_layout(widths[mlx / 9], 32 << mlx / 3 % 3, (FloatFormat)(mlx % 3));
        snprintf(kind.name, sizeof kind.name, "MLX %d/%d %s", kind.layout.code_bits, kind.layout.group,
                 weight_type_name((WeightType)(mlx % 3)));
    }
    return kind;
}

static inline void random_tensor_free(Tensor *tensor) {
    free((void *)tensor->data.memory);
    *tensor = (Tensor){0};
}
