// Making an operand of a row, with the very operations of the CPU's make_operand and vec_activate. A warp takes a
// record, and a lane eight columns.
#pragma once

#include "backend/cuda/int8/job.h"
#include "backend/cuda/matmul/operand.cuh"

constexpr int ROUND_THREADS = 256, ROUND_WARPS = ROUND_THREADS / 32;

// Adding it rounds to an integer, and leaves that in the low bits.
constexpr float ROUNDER = 0x1.8p23F;

// A NaN stays one, as it does in the CPU's vec_min and vec_max.
__device__ __forceinline__ float exp_as_cpu(float x) {
    x = x < -88 ? -88 : x > 88 ? 88 : x;
    float rounded = fmaf(x, (float)M_LOG2E, ROUNDER), twos = rounded - ROUNDER;
    x = fmaf(twos, 0x1.05c61p-29F, fmaf(twos, -0x1.62e43p-1F, x));
    float sum = fmaf(fmaf(fmaf(x, 1.F / 720, 1.F / 120), x, 1.F / 24), x, 1.F / 6);
    sum = fmaf(fmaf(fmaf(sum, x, 1.F / 2), x, 1), x, 1);
    return sum * __uint_as_float((__float_as_uint(rounded) + 127) << 23);
}

__device__ __forceinline__ float activate_as_cpu(Activation activation, float x) {
    if (activation == ACTIVATION_RELU_SQUARED) return (x > 0 ? x : 0) * x;
    constexpr float SLOPE = (float)(M_2_SQRTPI * M_SQRT2);
    float gate = activation == ACTIVATION_SILU ? x : x * fmaf(x * x, SLOPE * 0.044715F, SLOPE);
    return x / (exp_as_cpu(-gate) + 1);
}

// Zeros past the row's end.
__device__ __forceinline__ void load_eight(float (&to)[8], const float *row, int column, int width) {
    if ((uintptr_t)row % 16 == 0 && column + 8 <= width) {
        *(float4 *)to = __ldcg((const float4 *)(row + column));
        *(float4 *)(to + 4) = __ldcg((const float4 *)(row + column) + 1);
        return;
    }
#pragma unroll
    for (int i = 0; i < 8; i++) to[i] = column + i < width ? __ldcg(row + column + i) : 0;
}

// The mean of a ROWS_RESIDUAL row's squares, by a whole block.
__device__ __forceinline__ float mean_square(const float *row, int width) {
    __shared__ float warp_sums[ROUND_WARPS];
    float sum = 0;
#pragma unroll 6
    for (int quad = threadIdx.x; quad < width / 4; quad += ROUND_THREADS) {
        float4 x = __ldcg((const float4 *)row + quad);
        sum = fmaf(x.w, x.w, fmaf(x.z, x.z, fmaf(x.y, x.y, fmaf(x.x, x.x, sum))));
    }
#pragma unroll
    for (int distance = 16; distance > 0; distance /= 2) sum += __shfl_xor_sync(~0U, sum, distance);
    if (threadIdx.x % 32 == 0) warp_sums[threadIdx.x / 32] = sum;
    __syncthreads();
    sum = 0;
#pragma unroll
    for (float part : warp_sums) sum += part;
    return sum / (float)width;
}

__device__ __forceinline__ void round_record(Rounding rounding, const float (&x)[8], uint8_t *record) {
    int lane = threadIdx.x % 32, block_lanes = rounding.block / 8;
    uint32_t most = 0; // as integers, magnitudes keep their order, and infinity and NaN come last
#pragma unroll
    for (int i = 0; i < 8; i++) {
        most = max(most, __float_as_uint(x[i]) & 0x7fffffff);
        if (i % 2 && rounding.bounds_neighbours) most = max(most, __float_as_uint(x[i - 1] + x[i]) & 0x7fffffff);
    }
    if (rounding.is_nested) most = __reduce_max_sync(~0U, most);
    for (int distance = 1; distance < block_lanes && !rounding.is_nested; distance *= 2)
        most = max(most, __shfl_xor_sync(~0U, most, distance));
    float range = __uint_as_float(most), scale = range * (1.F / 127) * rounding.unit, factor = 127 / range;
    uint32_t words[2] = {};
#pragma unroll
    for (int i = 0; i < 8; i++) words[i / 4] |= (__float_as_uint(fmaf(x[i], factor, ROUNDER)) & 255) << i % 4 * 8;
    if (!(range > 0x1p-100F && range < INFINITY)) words[0] = words[1] = 0;
    uint8_t *half = record + lane / 16 * HALF_BYTES;
    ((uint2 *)half)[lane % 16] = {words[0], words[1]};

    int sum = __dp4a((int)words[0], 0x01010101, __dp4a((int)words[1], 0x01010101, 0));
    for (int distance = 1; distance < (rounding.is_nested ? 2 : block_lanes); distance *= 2)
        sum += __shfl_xor_sync(~0U, sum, distance);
    if (rounding.is_nested) {
        uint16_t *sums = (uint16_t *)(record + lane % 2 * HALF_BYTES + HALF_CODE_BYTES);
        sums[lane / 2] = lane % 2 ? __half_as_ushort(__int2half_rn(sum)) : (uint16_t)sum;
        if (lane % 16 == 0) *(float *)(half + HALF_SCALE_PLACE) = scale;
    } else if (lane % 2 == 0) {
        ((float *)(half + HALF_CODE_BYTES))[lane % 16 / 2] = lane % 4 && block_lanes > 2 ? (float)sum : scale;
    }
}

// By a whole block, which takes every `step`th of the records from `first` on. `scale` is the norm's.
__device__ __forceinline__ void round_row(const Int8Rows &rows, int from_row, int to_row, float scale, int first,
                                          int step) {
    for (int record = first + threadIdx.x / 32; record < int8_records(rows.width); record += step) {
        int column = record * INT8_RECORD + threadIdx.x % 32 * 8;
        alignas(16) float x[8], other[8];
        if (rows.values) {
            load_eight(x, rows.values + (size_t)from_row * rows.width, column, rows.width);
        } else {
            uint4 halves = __ldcg((const uint4 *)operand_address(rows.halves, from_row, column));
#pragma unroll
            for (int i = 0; i < 8; i++) x[i] = __half2float(((const __half *)&halves)[i]) / OPERAND_SCALE;
        }
        if (rows.norm || rows.factors)
            load_eight(other, rows.norm ? rows.norm : rows.factors + (size_t)from_row * rows.factor_stride, column,
                       rows.width);
#pragma unroll
        for (int i = 0; i < 8; i++) x[i] = rows.norm ? x[i] * scale * other[i] : x[i];
        if (rows.activates)
#pragma unroll
            for (int i = 0; i < 8; i++) x[i] = activate_as_cpu(rows.activation, x[i]) * (rows.factors ? other[i] : 1);
        if (rows.values && rows.halves.data) operand_store(rows.halves, to_row, column, x);
        if (rows.copy && column < rows.width) {
            float4 *copy = (float4 *)(rows.copy + (size_t)to_row * rows.width + column);
            copy[0] = *(float4 *)x, copy[1] = *(float4 *)(x + 4);
        }
#pragma unroll 1
        for (int i = 0; i < rows.target_count; i++)
            round_record(rows.targets[i].rounding, x,
                         rows.targets[i].operand + to_row * int8_operand_stride(rows.width) + record * 2 * HALF_BYTES);
    }
}

__device__ __forceinline__ float norm_scale(float mean_square, float epsilon) {
    return 1 / sqrtf(mean_square + epsilon);
}
