// Seeded tensors of any type, held in memory. Every code and subscale occurs, and scales take both signs.
#pragma once

#include "base/half.h"
#include "formats/tensor.h"
#include "support/random.h"

#include <stdlib.h>

static inline void store_float(uint8_t *out, FloatFormat format, float value) {
    uint16_t half = format == FLOAT_F16 ? f16_from_float(value) : (uint16_t)(float_bits(value) >> 16);
    memcpy(out, format == FLOAT_F32 ? (const void *)&value : (const void *)&half, float_format_size(format));
}

// Gives block `index` of random bytes a scale, and an offset that centres its weights.
static inline void store_random_scale(Random *random, const Tensor *tensor, uint8_t *bytes, size_t index,
                                      float deviation) {
    WeightLayout layout = tensor->layout;
    size_t block_bytes = weight_packed_bytes(tensor->type, layout, (size_t)layout.block);
    uint8_t *scale_at = bytes + index * block_bytes, *offset_at = scale_at + 2;
    float levels = (float)(1 << layout.code_bits), spread = levels * 0.29F, centre = (levels - 1) / 2;
    if (layout.subscale_bits) spread *= layout.has_offset ? 58 : 74;
    if (tensor->type == WEIGHT_Q6_K) scale_at += block_bytes - 2;
    if (tensor->type == WEIGHT_MLX_AFFINE) {
        scale_at = bytes + tensor->scales.offset + 2 * index;
        offset_at = bytes + tensor->offsets.offset + 2 * index;
        centre = -centre; // the K types store their offset negated
    }
    float scale = deviation / spread * (1 + random_signed(random) / 4);
    if (random_below(random, 2)) scale = -scale;
    store_float(scale_at, layout.floats, scale);
    if (layout.has_offset) store_float(offset_at, layout.floats, scale * centre * (1 + random_signed(random) / 16));
}

// The weights have a mean of about 0 and about the given deviation. Free it with random_tensor_free.
static inline Tensor random_tensor_with_layout(Random *random, WeightType type, WeightLayout layout, int64_t rows,
                                               int64_t columns, float deviation) {
    size_t count = (size_t)(rows * columns), size = tensor_stored_bytes(type, layout, count);
    uint64_t *words = malloc(ROUND_UP(size, sizeof *words));
    if (!words) abort();
    uint8_t *bytes = (uint8_t *)words;
    Tensor tensor = tensor_in_memory("random", type, layout, rows, columns, bytes);
    if (layout.code_bits) {
        for (size_t i = 0; i < CEIL_DIV(size, sizeof *words); i++) words[i] = random_bits(random);
        for (size_t i = 0; i < count / (size_t)layout.block; i++)
            store_random_scale(random, &tensor, bytes, i, deviation);
    } else {
        for (size_t i = 0; i < size; i += float_format_size(layout.floats))
            store_float(bytes + i, layout.floats, random_signed(random) * deviation * 1.732F);
    }
    return tensor; // NOLINT(clang-analyzer-unix.Malloc): it holds the bytes
}

static inline Tensor random_tensor(Random *random, WeightType type, int64_t rows, int64_t columns, float deviation) {
    return random_tensor_with_layout(random, type, weight_type_layout(type), rows, columns, deviation);
}

static inline void random_tensor_free(Tensor *tensor) {
    free((void *)tensor->data.memory);
    *tensor = (Tensor){0};
}
