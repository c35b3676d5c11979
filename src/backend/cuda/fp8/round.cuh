// Rounding a row's block to E4M3.
#pragma once

#include "backend/cuda/fp8/job.h"
#include "backend/cuda/matmul/operand.cuh"

#include <cuda_fp8.h>

struct BlockRounding {
    static constexpr float CODE_MAX = 448, PEAK_MIN = 0x1p-100F;
    float factor, scale;

    // `peak` is the largest size in the block.
    __device__ __forceinline__ explicit BlockRounding(float peak) {
        factor = CODE_MAX / fmaxf(peak, PEAK_MIN);
        scale = peak * (1 / CODE_MAX);
    }

    __device__ __forceinline__ uint32_t codes(float2 first, float2 second) const {
        auto pair = [&](float2 x) -> uint32_t {
            return __nv_cvt_float2_to_fp8x2({x.x * factor, x.y * factor}, __NV_SATFINITE, __NV_E4M3);
        };
        return pair(first) | pair(second) << 16;
    }

    // The same for values that an f16 operand holds.
    __device__ __forceinline__ uint32_t codes(__half2 first, __half2 second) const {
        return codes(__half22float2(first), __half22float2(second));
    }

    __device__ __forceinline__ float operand_scale() const {
        return scale / OPERAND_SCALE;
    }
};

// The largest size among the pairs of LANES neighbouring lanes. The whole warp calls it.
template <int LANES, int COUNT> __device__ __forceinline__ float peak_of(const __half2 (&pairs)[COUNT]) {
    __half2 peaks = {};
#pragma unroll
    for (__half2 pair : pairs) peaks = __hmax2(peaks, __habs2(pair));
    float peak = fmaxf(__low2float(peaks), __high2float(peaks));
#pragma unroll
    for (int distance = 1; distance < LANES; distance *= 2) peak = fmaxf(peak, __shfl_xor_sync(~0U, peak, distance));
    return peak;
}

__device__ __forceinline__ size_t line_index(const Fp8Rows &rows, int block, int row) {
    return (size_t)block * rows.capacity + row;
}

// `column` counts from the block's first. Columns stay adjacent within aligned runs of 16.
__device__ __forceinline__ uint8_t *code_address(const Fp8Rows &rows, int block, int row, int column) {
    return rows.codes + line_index(rows, block, row) * FP8_BLOCK + (column ^ row % 8 * 16);
}
