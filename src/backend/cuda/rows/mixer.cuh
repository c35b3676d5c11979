// The end of a mixer, from the up's sums to the output, for a lane's two columns of one row.
#pragma once

#include "backend/cuda/matmul/matmul.cuh"
#include "backend/cuda/rows/mixer.h"
#include "backend/cuda/rows/streams.cuh"

using Floats = Quarter<0>;

struct MixerOutput {
    float *values;
    int width;
    float scales[STREAM_COUNT];
    Staging staging;

    MixerOutput(const StreamRead *read, const Staging *next)
        : values(floats_of(read->output)), width(read->output->width), staging(next ? *next : Staging{}) {
        memcpy(scales, read->scales, sizeof scales);
    }

    __device__ __forceinline__ void store(int row, int column, const float2 (&gated)[STREAM_COUNT]) const {
        float sum[2] = {};
#pragma unroll
        for (int s = 0; s < STREAM_COUNT; s++)
            sum[0] = fmaf(gated[s].x, scales[s], sum[0]), sum[1] = fmaf(gated[s].y, scales[s], sum[1]);
        *(float2 *)(values + (size_t)row * width + column) = {sum[0], sum[1]};
        if (!staging.operand.data) return;
        operand_store(staging.operand, row, column, sum);
        if (column == 0) staging.row_scales[row] = 1;
    }
};

__device__ __forceinline__ float2 gate_normed(uint32_t normed, float2 gates) {
    float2 x = __half22float2(as_halves(normed));
    return {x.x * (1 / OPERAND_SCALE) * logistic(gates.x), x.y * (1 / OPERAND_SCALE) * logistic(gates.y)};
}

// Of one tile of a matrix in f16.
__host__ __device__ constexpr int tile_bytes(int columns) {
    return columns / QUARTER_COLUMNS * Floats::UNIT_BYTES;
}

inline bool is_one_float_chain(const Matmul *up) {
    const Matrix &matrix = up->parts[0].matrix;
    return matrix.packing == 0 && matrix.columns % QUARTER_COLUMNS == 0 && up->slice_count == 1;
}
