// For kernels in which a block holds a row in its registers, eight columns to a thread.
#pragma once

#include "backend/cuda/matmul/matmul.h"
#include "backend/cuda/matmul/operand.cuh"
#include "backend/cuda/warp.cuh"

constexpr int COLUMNS = 8; // of a thread

// A staged row is scaled down until its mean square is under four times this. Epsilon then still counts for nothing.
constexpr int STAGED_MEAN_SQUARE_EXPONENT = 4;

struct alignas(16) Eight {
    float at[COLUMNS];

    __device__ __forceinline__ float squares() const {
        float sum = 0;
#pragma unroll
        for (float value : at) sum = fmaf(value, value, sum);
        return sum;
    }

    __device__ __forceinline__ void multiply(const Eight &factors) {
#pragma unroll
        for (int i = 0; i < COLUMNS; i++) at[i] *= factors.at[i];
    }
};

__device__ __forceinline__ Eight load_or(bool present, const float *from, float otherwise) {
    float4 low = {otherwise, otherwise, otherwise, otherwise}, high = low;
    if (present) low = __ldcg((const float4 *)from), high = __ldcg((const float4 *)from + 1);
    return {{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}};
}

// `of_warps` serves one call.
template <int N> __device__ __forceinline__ void sum_over_block(float (&values)[N], float (&of_warps)[N][32]) {
    unsigned lane = threadIdx.x % 32;
#pragma unroll
    for (int i = 0; i < N; i++) {
        float sum = sum_over_warp(values[i]);
        if (lane == 0) of_warps[i][threadIdx.x / 32] = sum;
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < N; i++) values[i] = sum_over_warp(lane < blockDim.x / 32 ? of_warps[i][lane] : 0);
}

__device__ __forceinline__ float inverse_rms(float squares, int count, float epsilon) {
    return rsqrtf(__fdividef(squares, (float)count) + epsilon);
}

// The row's whole sum of squares stands in the first tile's place. A staging without squares gets the row fully normed.
__device__ __forceinline__ void stage(const Staging &staging, int row, Eight x, const Eight &weight) {
    __shared__ float of_warps[1][32];
    int column = threadIdx.x * COLUMNS, width = staging.operand.width;
    float squares[1] = {x.squares()};
    sum_over_block(squares, of_warps);
    int exponent = (__float_as_int(__fdividef(squares[0], (float)width)) >> 23 & 0xff) - 127;
    int halvings = staging.weight ? max(exponent - STAGED_MEAN_SQUARE_EXPONENT, 0) / 2 : 0;
    float factor = __int_as_float((127 - halvings) << 23), total = squares[0] * factor * factor;
    if (!staging.squares && staging.weight) factor = inverse_rms(squares[0], width, staging.epsilon);
    if (column >= width) return;
#pragma unroll
    for (int i = 0; i < COLUMNS; i++) x.at[i] = x.at[i] * factor * weight.at[i];
    operand_store(staging.operand, row, column, x.at);
    if (!staging.squares) return;
    if (column % TILE_OUTPUTS == 0)
        staging.squares[(size_t)row * staging.square_stride + column / TILE_OUTPUTS] = column == 0 ? total : 0;
    if (column == 0) staging.row_scales[row] = staging.weight ? inverse_rms(total, width, staging.epsilon) : 1;
}
