// Work on one row of activations: norms, gates, and turning it into an operand.
#include "backend/cpu/simd/kernels/set.h"
#include "base/half.h"

void KERNEL(normalize)(const float *input, const float *weight, float epsilon, int count, float *output) {
    float factor = 1 / sqrtf(sum_of_squares(input, count) / (float)count + epsilon);
    for (int i = 0; i < count; i += LANES) vec_store(output + i, vec_load(input + i) * factor * vec_load(weight + i));
}

void KERNEL(layer_norm)(float *values, const float *weight, const float *bias, float epsilon, int count) {
    StripSum sum = {0};
    for (int i = 0; i < count; i += STRIP) {
        UNROLLED for (ptrdiff_t v = 0; v < STRIP_VECTORS; v++) sum.parts[v] += vec_load(values + i + v * LANES);
    }
    float mean = strip_total(sum) / (float)count;
    for (int i = 0; i < count; i += LANES) vec_store(values + i, vec_load(values + i) - mean);
    KERNEL(normalize)(values, weight, epsilon, count, values);
    KERNEL(add_scaled)(values, bias, 1, count);
}

// Replaces `count` vectors of values by their SiLU, or multiplies them by that of the gates if there are any.
ALWAYS_INLINE void apply_silu_abreast(float *values, const float *gates, int count) {
    const float *inputs = gates ? gates : values;
    Vec powers[ABREAST];
    EACH_ABREAST(i) powers[i] = -vec_load(inputs + i * LANES);
    vec_exps(powers, count);
    EACH_ABREAST(i) {
        Vec silu = vec_load(inputs + i * LANES) / (powers[i] + 1.F);
        vec_store(values + i * LANES, gates ? vec_load(values + i * LANES) * silu : silu);
    }
}

ALWAYS_INLINE void apply_silu(float *values, const float *gates, int count) {
    int i = 0;
    for (; i + ABREAST * LANES <= count; i += ABREAST * LANES)
        apply_silu_abreast(values + i, gates ? gates + i : NULL, ABREAST);
    for (; i < count; i += LANES) apply_silu_abreast(values + i, gates ? gates + i : NULL, 1);
}

void KERNEL(silu)(float *values, int count) {
    apply_silu(values, NULL, count);
}

void KERNEL(gate_by_silu)(float *values, const float *gates, int count) {
    apply_silu(values, gates, count);
}

void KERNEL(clamp)(const float *input, const float *gates, RowClamp bounds, int count, float *output) {
    for (int i = 0; i < count; i += LANES) {
        Vec x = vec_load(input + i);
        if (gates) x *= vec_activate(ACTIVATION_GELU_TANH, vec_load(gates + i));
        vec_store(output + i, vec_min(vec_all(bounds.high), vec_max(vec_all(bounds.low), x)));
    }
}

void KERNEL(gate_by_sigmoid)(float *values, const float *gates, int count) {
    for (int i = 0; i < count; i += LANES)
        vec_store(values + i, vec_times_sigmoid(vec_load(values + i), vec_load(gates + i)));
}

float KERNEL(dot)(const float *a, const float *b, int count) {
    return sum_of_products(a, b, count);
}

void KERNEL(add_scaled)(float *total, const float *values, float scale, int count) {
    int i = 0;
    for (; i + LANES <= count; i += LANES)
        vec_store(total + i, vec_fma(vec_load(values + i), vec_all(scale), vec_load(total + i)));
    for (; i < count; i++) total[i] = fmaf(values[i], scale, total[i]);
}

// The magnitude that becomes code 127. For wide weights it covers the sum of each two neighbours too, so that their
// two matmuls fit in 16 bits together, which is what AVX2 multiplies fastest.
ALWAYS_INLINE float block_range(WeightLayout layout, const float *values) {
    Ints range = ints_all(0);
    for (int i = 0; i < layout.block; i += LANES) {
        Vec x = vec_load(values + i);
        range = ints_max(range, vec_magnitude_bits(x));
        if (bounds_neighbours(layout)) range = ints_max(range, vec_magnitude_bits(x + vec_load_partners(values, i)));
    }
    return float_from_bits(ints_greatest(range));
}

// Returns the sum of the codes.
ALWAYS_INLINE int32_t quantize_group(const float *values, int count, float factor, uint8_t *codes) {
    Ints sum = ints_all(0);
    for (int i = 0; i < count; i += LANES) {
        Ints rounded = vec_bits(vec_fma(vec_load(values + i), vec_all(factor), vec_all(ROUNDER))) - float_bits(ROUNDER);
        ints_store_bytes(codes + i, rounded);
        sum += rounded;
    }
    return (int32_t)ints_sum(sum);
}

ALWAYS_INLINE void quantize_block(WeightLayout layout, float unit, const float *values, uint8_t *codes,
                                  uint8_t *summary) {
    float range = block_range(layout, values), scale = range * (1.F / 127) * unit;
    uint8_t *sums = summary + sizeof scale;
    // Too small to invert, or not finite; then the scale carries that on to the outputs.
    bool is_degenerate = !(range > 0x1p-100F && range < INFINITY);
    memcpy(summary, &scale, sizeof scale);
    if (is_degenerate) {
        memset(codes, 0, (size_t)layout.block);
        memset(sums, 0, (size_t)summary_bytes(layout) - sizeof scale);
        return;
    }

    float factor = 127 / range;
    if (layout.subscale_bits) {
        for (int i = 0; i < layout.block; i += layout.group, sums += sizeof(int16_t)) {
            int16_t sum = (int16_t)quantize_group(values + i, layout.group, factor, codes + i);
            memcpy(sums, &sum, sizeof sum);
        }
    } else {
        int32_t sum = quantize_group(values, layout.block, factor, codes);
        int32_t start = (code_bias(layout) - layout.code_zero) * sum;
        memcpy(sums, &start, sizeof start);
        memcpy(sums + sizeof start, &(float){(float)sum}, sizeof(float));
    }
}

void KERNEL(make_operand)(const Matrix *matrix, const float *values, int row, uint8_t *operand) {
    WeightLayout layout = matrix->layout;
    OperandPlace place = operand_place(layout, operand_row_bytes(matrix), row, 0);
    ptrdiff_t record_bytes = operand_record_bytes(layout);
    const float *end = values + matrix->columns;
    float unit = matrix->lookup ? matrix->lookup->unit : 1;
    if (is_integer(layout))
        for (; values < end; values += layout.block, operand += BUNDLE_ROWS * record_bytes)
            quantize_block(layout, unit, values, operand + place.codes, operand + place.summary);
    else
        for (; values < end; values++, operand += TILE_ROWS * record_bytes)
            memcpy(operand + place.codes, values, sizeof *values);
}
