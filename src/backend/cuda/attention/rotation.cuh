// The norms and the rotation that a head passes before attention.
#pragma once

#include "backend/cuda/launch.cuh"

struct HeadInput {
    const float *rows, *norm_weight;
    int row_width, head_stride;
    float epsilon;
};

struct Inputs {
    HeadInput queries, keys, values;
    const float *frequencies;
    int pair_count;
    bool adjacent_pairs;
    float magnitude;
    RopeAxes axes;
};

inline HeadInput head_input(const Rows *rows, int head_stride, Norm norm) {
    if (!rows) return {};
    return {(const float *)rows->data, norm.weight ? norm.weight->values : nullptr, rows->width, head_stride,
            norm.epsilon};
}

inline Inputs inputs_of(const Attention *attention) {
    const Rope &rope = attention->rope;
    int size = attention->head_size, query_stride = size * (attention->gated ? 2 : 1);
    return {attention->only_stores ? HeadInput{} : head_input(attention->queries, query_stride, attention->query_norm),
            head_input(attention->keys, size, attention->key_norm),
            head_input(attention->values, size, attention->value_norm),
            rope.pair_count ? rope.frequencies->values : nullptr,
            rope.pair_count,
            rope.adjacent_pairs,
            rope.magnitude,
            rope.axes};
}

__device__ __forceinline__ int rotated_position(const Inputs &inputs, const DeviceRow &row, int pair) {
    int axis = inputs.axes == ROPE_INTERLEAVED ? pair % 3
               : inputs.axes == ROPE_HALVES    ? 1 + (pair >= inputs.pair_count / 2)
                                               : 0;
    return row.position + row.rotation_offset + (axis == 1 ? row.down : axis == 2 ? row.across : 0);
}

// A value after the norm's weight and the rotation is own * x[dimension] + other * x[partner].
struct Rotation {
    float own, other;
    int partner;
};

__device__ __forceinline__ Rotation rotation_of(const Inputs &inputs, const float *weight, int pair_count,
                                                const DeviceRow &row, int dimension) {
    float own_weight = weight ? weight[dimension] : 1;
    if (dimension >= 2 * pair_count) return {own_weight, 0, dimension};

    bool second = inputs.adjacent_pairs ? dimension % 2 : dimension >= pair_count;
    int pair = inputs.adjacent_pairs ? dimension / 2 : dimension - second * pair_count;
    int partner = dimension + (second ? -1 : 1) * (inputs.adjacent_pairs ? 1 : pair_count);
    // Whole revolutions come off in double: at position 262,144 there are 40,000 of them.
    double revolutions = (double)((float)rotated_position(inputs, row, pair) * inputs.frequencies[pair]) * (0.5 / M_PI);
    float sine, cosine;
    sincospif(2 * (float)(revolutions - rint(revolutions)), &sine, &cosine);
    return {cosine * inputs.magnitude * own_weight,
            (second ? sine : -sine) * inputs.magnitude * (weight ? weight[partner] : 1), partner};
}
