// What the delta rule and Mamba-2 share.
#pragma once

#include "backend/cuda/matmul/operand.cuh"
#include "backend/cuda/warp.cuh"

constexpr int HISTORY = DELTA_CONV_WIDTH - 1; // the rows before its own that a row's convolution reads

__device__ __forceinline__ float silu(float x) {
    return x * logistic(x);
}

__device__ __forceinline__ float squares_over_warp(float4 x) {
    return sum_over_warp(fmaf(x.x, x.x, fmaf(x.y, x.y, fmaf(x.z, x.z, x.w * x.w))));
}

// A span's stops are its snapshots, and then the end of its firm rows, where its own state is stored. No row reaches
// those after that.
__device__ __forceinline__ InlineSnapshot stop_of(const DeviceSpan &span, int index) {
    if (index < span.snapshot_count) return span.snapshots[index];
    return {index == span.snapshot_count ? span.row_count - span.tentative_count : INT_MAX, (Slab *)span.state};
}
