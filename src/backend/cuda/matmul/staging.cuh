// Staging a tile of a residual row for the next matmul, by the warp that has just computed it.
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
