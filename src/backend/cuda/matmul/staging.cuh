// Staging a residual row for the next matmul, by those who have just computed it: a tile by a warp, or all by a block.
#pragma once

#include "backend/cuda/matmul/matmul.cuh"

// The whole warp calls it. Lanes 4g + t hold the tile's outputs 2g and 2g + 1, each t of a row of its own.
__device__ __forceinline__ float tile_square(float2 x) {
    float square = pair_square(x.x, x.y);
#pragma unroll
    for (int distance = 4; distance < 32; distance *= 2) square += __shfl_xor_sync(~0U, square, distance);
    return square;
}

__device__ __forceinline__ void stage_pair(const Staging &staging, int row, int output, float2 x, float2 weight,
                                           float square) {
    if (!staging.operand.data) return;
    if (staging.applies_silu)
        return operand_store<2>(staging.operand, row, output,
                                {activate(ACTIVATION_SILU, x.x), activate(ACTIVATION_SILU, x.y)});
    operand_store<2>(staging.operand, row, output, {x.x * weight.x, x.y * weight.y});
    if (output % TILE_OUTPUTS == 0) staging.squares[row * staging.square_stride + output / TILE_OUTPUTS] = square;
}

__device__ __forceinline__ void load_eight(float (&values)[8], const float *from) {
    *(float4 *)values = __ldcg((const float4 *)from);
    *(float4 *)(values + 4) = __ldcg((const float4 *)from + 1);
}

// A block stages a whole row, which values_at(column, x) gives eight columns at a time.
template <typename Values>
__device__ __forceinline__ void stage_row(const Staging &staging, int row, int width, Values values_at) {
    for (int column = threadIdx.x * 8; column < width; column += blockDim.x * 8) {
        alignas(16) float x[8], weight[8] = {1, 1, 1, 1, 1, 1, 1, 1};
        if (staging.weight) load_eight(weight, staging.weight + column);
        values_at(column, x);
        if (!staging.operand.data) continue;
        float square =
            (pair_square(x[0], x[1]) + pair_square(x[2], x[3])) + (pair_square(x[4], x[5]) + pair_square(x[6], x[7]));
        int lanes = min(32, (width - column) / 8 + (int)threadIdx.x % 32);
        square += __shfl_xor_sync(~0U >> (32 - lanes), square, 1);
        if (column % TILE_OUTPUTS == 0)
            staging.squares[(size_t)row * staging.square_stride + column / TILE_OUTPUTS] = square;
#pragma unroll
        for (int i = 0; i < 8; i++) x[i] *= weight[i];
        operand_store(staging.operand, row, column, x);
    }
    if (!staging.operand.data) return;
    __syncthreads();
    if (threadIdx.x >= 32) return;
    float scale = staged_row_scale(staging, row, threadIdx.x);
    if (threadIdx.x == 0) staging.row_scales[row] = scale;
}
