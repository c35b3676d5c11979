#include "formats/quantize.h"

#include <string.h>

bool quantize_applies(const Tensor *tensor) {
    return tensor->layout.code_bits == 0 && tensor->columns % (QUANTIZE_GROUP / 2) == 0;
}

Tensor quantize_on_read(const Tensor *tensor, int code_bits) {
    Tensor quantized = *tensor;
    quantized.type = WEIGHT_MLX_AFFINE;
    quantized.layout =
        weight_mlx_layout(code_bits, QUANTIZE_GROUP / (tensor->columns % QUANTIZE_GROUP ? 2 : 1), FLOAT_F16);
    quantized.stored_bytes =
        tensor_stored_bytes(quantized.type, quantized.layout, (size_t)(tensor->rows * tensor->columns));
    quantized.is_converted = true;
    quantized.source_floats = tensor->layout.floats;
    return quantized;
}

// The floats need not be aligned.
static void read_group(FloatFormat format, const uint8_t *floats, size_t count, float *weights) {
    uint16_t halves[QUANTIZE_GROUP];
    memcpy(format == FLOAT_F32 ? (void *)weights : halves, floats, count * float_format_size(format));
    for (size_t i = 0; format == FLOAT_BF16 && i < count; i++) weights[i] = float_from_bf16(halves[i]);
    for (size_t i = 0; format == FLOAT_F16 && i < count; i++) weights[i] = float_from_f16(halves[i]);
}

// In several parts, so that the compiler can use vectors.
static void find_extremes(const float *weights, size_t count, float *low, float *high) {
    enum { PARTS = 8 };
    float lows[PARTS], highs[PARTS];
    memcpy(lows, weights, sizeof lows);
    memcpy(highs, weights, sizeof highs);
    for (size_t first = PARTS; first < count; first += PARTS) {
#pragma GCC unroll 1
        for (size_t i = 0; i < PARTS; i++) {
            lows[i] = MIN(lows[i], weights[first + i]);
            highs[i] = MAX(highs[i], weights[first + i]);
        }
    }
    *low = lows[0];
    *high = highs[0];
    for (size_t i = 1; i < PARTS; i++) {
        *low = MIN(*low, lows[i]);
        *high = MAX(*high, highs[i]);
    }
}

void quantize_floats(FloatFormat format, const void *floats, size_t count, WeightLayout layout,
                     const WeightArrays *out) {
    size_t size = (size_t)layout.group;
    float weights[QUANTIZE_GROUP] = {0}, low, high, code_max = (float)((1 << layout.code_bits) - 1);
    uint16_t *scales = out->scales, *offsets = out->offsets;
    for (size_t group = 0; group < count / size; group++) {
        read_group(format, (const uint8_t *)floats + group * size * float_format_size(format), size, weights);
        find_extremes(weights, size, &low, &high);
        scales[group] = f16_from_float((high - low) / code_max);
        offsets[group] = f16_from_float(low);
        float scale = float_from_f16(scales[group]), offset = float_from_f16(offsets[group]);
        float inverse = scale > 0 ? 1 / scale : 0;
        for (size_t i = 0; i < size; i++) {
            float code = (weights[i] - offset) * inverse + 0.5F;
            weights[i] = MAX(code, 0.F); // NaN becomes 0
        }
        for (size_t i = 0; i < size; i++) weights[i] = MIN(weights[i], code_max);
        uint8_t *codes = out->codes + group * size;
        for (size_t i = 0; i < size; i++) codes[i] = (uint8_t)weights[i];
    }
}

bool quantize_store(const Tensor *tensor, void *bytes, Error *error) {
    Tensor stored = tensor_in_memory("", tensor->type, tensor->layout, tensor->rows, tensor->columns, bytes);
    uint8_t *codes = bytes, *scales = codes + stored.scales.offset, *offsets = codes + stored.offsets.offset;
    size_t bits = (size_t)tensor->layout.code_bits, end = (size_t)(tensor->rows * tensor->columns);
    TensorChunk chunk;
    for (size_t first = 0, count; first < end; first += count) {
        count = tensor_read_chunk(tensor, first, end, &chunk, error);
        if (!count) return false;
        for (size_t i = 0; i < count; i += 8, codes += bits) {
            uint64_t run = 0;
            for (size_t j = 0; j < 8; j++) run |= (uint64_t)chunk.codes[i + j] << bits * j;
            memcpy(codes, &run, bits);
        }
        size_t size = count / (size_t)tensor->layout.group * sizeof(uint16_t);
        scales = (uint8_t *)memcpy(scales, chunk.scales, size) + size;
        offsets = (uint8_t *)memcpy(offsets, chunk.offsets, size) + size;
    }
    return true;
}
