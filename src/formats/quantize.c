#include "formats/quantize.h"

#include "base/half.h"
#include "base/parallel.h"

#include <stdlib.h>

enum { CODE_BITS = 4, CODE_MAX = 15, ROWS_AT_ONCE = 16 };

typedef struct {
    const Tensor *tensor;
    uint8_t *codes;
    uint16_t *scales, *offsets;
} Work;

bool quantize_applies(const Tensor *tensor) {
    return tensor->layout.code_bits == 0 && tensor->columns % QUANTIZE_GROUP == 0;
}

static Tensor describe(const Tensor *tensor, const void *bytes) {
    return tensor_in_memory(tensor->name, WEIGHT_MLX_AFFINE, weight_mlx_layout(CODE_BITS, QUANTIZE_GROUP, FLOAT_F16),
                            tensor->rows, tensor->columns, bytes);
}

Tensor quantize_describe(const Tensor *tensor) {
    return describe(tensor, NULL);
}

static uint8_t code_of(float weight, float offset, float inverse_scale) {
    float code = (weight - offset) * inverse_scale + 0.5F;
    return code >= 1 ? (uint8_t)MIN(code, CODE_MAX) : 0; // NaN too
}

static void quantize_group(const Work *work, size_t group, const float *weights) {
    float low = weights[0], high = weights[0];
    for (int i = 1; i < QUANTIZE_GROUP; i++) {
        low = MIN(low, weights[i]);
        high = MAX(high, weights[i]);
    }
    work->scales[group] = f16_from_float((high - low) / CODE_MAX);
    work->offsets[group] = f16_from_float(low);
    float scale = float_from_f16(work->scales[group]), offset = float_from_f16(work->offsets[group]);
    float inverse = scale > 0 ? 1 / scale : 0;
    uint8_t *codes = work->codes + group * QUANTIZE_GROUP / 2;
    for (size_t i = 0; i < QUANTIZE_GROUP / 2; i++)
        codes[i] = code_of(weights[2 * i], offset, inverse) |
                   (uint8_t)(code_of(weights[2 * i + 1], offset, inverse) << CODE_BITS);
}

static bool quantize_rows(void *context, size_t index, Error *error) {
    const Work *work = context;
    int64_t first = (int64_t)index * ROWS_AT_ONCE, count = MIN(ROWS_AT_ONCE, work->tensor->rows - first);
    size_t row_groups = (size_t)work->tensor->columns / QUANTIZE_GROUP, groups = (size_t)count * row_groups;
    float *weights = malloc(groups * QUANTIZE_GROUP * sizeof *weights);
    bool ok = weights ? tensor_read_floats(work->tensor, first, count, weights, error) : FAIL_NO_MEMORY(error);
    for (size_t i = 0; ok && i < groups; i++)
        quantize_group(work, (size_t)first * row_groups + i, weights + i * QUANTIZE_GROUP);
    free(weights);
    return ok;
}

bool quantize_tensor(const Tensor *tensor, void *bytes, Tensor *quantized, Error *error) {
    *quantized = describe(tensor, bytes);
    uint8_t *start = bytes;
    Work work = {tensor, start, (void *)(start + quantized->scales.offset),
                 (void *)(start + quantized->offsets.offset)};
    return parallel_for((size_t)CEIL_DIV(tensor->rows, ROWS_AT_ONCE), quantize_rows, &work, error);
}
