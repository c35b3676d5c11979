// Making an operand of a row, with the very operations of the CPU's make_operand and vec_activate. A warp takes a
// record, and a lane eight columns.
#pragma once

#include "backend/cuda/int8/job.h"
#include "backend/cuda/matmul/operand.cuh"
#include "backend/cuda/warp.cuh"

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

// What SiLU or GELU divides by.
__device__ __forceinline__ float divisor_as_cpu(Activation activation, float x) {
    constexpr float SLOPE = (float)(M_2_SQRTPI * M_SQRT2);
    return exp_as_cpu(-(activation == ACTIVATION_SILU ? x : x * fmaf(x * x, SLOPE * 0.044715F, SLOPE))) + 1;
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

// What a row's values are multiplied by: the norm's weights, or the factors. May be NULL.
__device__ __forceinline__ const float *multipliers(const Int8Rows &rows, unsigned row) {
    return rows.factors ? rows.factors + (size_t)row * (unsigned)rows.factor_stride : rows.norm;
}

// A row's squares are summed by record, then into SQUARE_PARTS by the record's number, and last over those.
constexpr int SQUARE_PARTS = 32;

__device__ __forceinline__ float record_squares(const float (&x)[8]) {
    float sum = 0;
#pragma unroll
    for (float value : x) sum = fmaf(value, value, sum);
    return sum_over_warp(sum);
}

// By a whole block, whose warps have written the parts.
__device__ __forceinline__ float mean_of_parts(const float *parts, int width) {
    __syncthreads();
    int lane = threadIdx.x % 32;
    return sum_over_warp(lane * INT8_RECORD < width ? parts[lane] : 0) / (float)width;
}

// The mean of a ROWS_RESIDUAL row's squares, by a block of ROUND_THREADS.
__device__ __forceinline__ float mean_square(const float *row, int width) {
    constexpr int OWN_PARTS = SQUARE_PARTS / ROUND_WARPS;
    __shared__ float parts[SQUARE_PARTS];
    float sums[OWN_PARTS] = {};
#pragma unroll 1
    for (int first = 0; first < width; first += SQUARE_PARTS * INT8_RECORD) {
        alignas(16) float x[OWN_PARTS][8] = {};
#pragma unroll
        for (int i = 0; i < 2 * OWN_PARTS; i++) {
            int column = first + (i / 2 * ROUND_THREADS + threadIdx.x) * 8 + i % 2 * 4;
            if (column < width) ((float4 *)x[i / 2])[i % 2] = __ldcg((const float4 *)(row + column));
        }
#pragma unroll
        for (int i = 0; i < OWN_PARTS; i++) sums[i] += record_squares(x[i]);
    }
#pragma unroll
    for (int i = 0; i < OWN_PARTS; i++) parts[i * ROUND_WARPS + threadIdx.x / 32] = sums[i];
    return mean_of_parts(parts, width);
}

__device__ __forceinline__ float norm_scale(float mean_square, float epsilon) {
    return 1 / sqrtf(mean_square + epsilon);
}

// A NaN wins, and as an integer it then comes after infinity.
__device__ __forceinline__ float larger_magnitude(float most, float x) {
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(most) : "f"(fabsf(x)));
    return most;
}

// A lane's eight columns of COUNT records in a row.
template <int COUNT> struct Columns {
    alignas(16) float x[COUNT][8], other[COUNT][8]; // the latter are the multipliers

    template <typename Change> __device__ __forceinline__ void change_each(Change change) {
#pragma unroll
        for (int i = COUNT * 8 - 1; i >= 0; i--) x[i / 8][i % 8] = change(x[i / 8], i % 8, other[i / 8][i % 8]);
    }

    __device__ __forceinline__ void load_halves(int index, const Int8Rows &rows, int row, int column) {
        __builtin_assume(row >= 0 && column >= 0);
        *(float4 *)x[index] = __ldcg((const float4 *)operand_address(rows.halves, row, column));
    }

    __device__ __forceinline__ void widen_halves() {
        change_each([](const float *own, int i, float) {
            return __half2float(__ushort_as_half(__float_as_uint(own[i / 2]) >> i % 2 * 16)) / OPERAND_SCALE;
        });
    }

    __device__ __forceinline__ void norm(float scale) {
        change_each([&](const float *own, int i, float weight) { return own[i] * scale * weight; });
    }

    // A division has a branch, so all that can overlap comes before the first.
    __device__ __forceinline__ void activate(Activation activation) {
        if (activation == ACTIVATION_RELU_SQUARED)
            return change_each([](const float *own, int i, float) { return (own[i] > 0 ? own[i] : 0) * own[i]; });
        float divisors[COUNT * 8];
#pragma unroll
        for (int i = 0; i < COUNT * 8; i++) divisors[i] = divisor_as_cpu(activation, x[i / 8][i % 8]);
#pragma unroll
        for (int i = 0; i < COUNT * 8; i++) x[i / 8][i % 8] /= divisors[i];
    }

    __device__ __forceinline__ void multiply() {
        change_each([](const float *own, int i, float factor) { return own[i] * factor; });
    }

    template <bool IS_NESTED> __device__ __forceinline__ void round(Rounding rounding, uint8_t *records) const {
        unsigned lane = threadIdx.x % 32, block_lanes = (unsigned)rounding.block / 8;
        float most[COUNT] = {};
#pragma unroll
        for (int i = 0; i < COUNT * 8; i++) most[i / 8] = larger_magnitude(most[i / 8], x[i / 8][i % 8]);
        if (rounding.bounds_neighbours) {
#pragma unroll
            for (int i = 0; i < COUNT * 8; i += 2)
                most[i / 8] = larger_magnitude(most[i / 8], x[i / 8][i % 8] + x[i / 8][i % 8 + 1]);
        }
#pragma unroll
        for (float &own : most) {
            if (IS_NESTED) own = __uint_as_float(__reduce_max_sync(ALL_LANES, __float_as_uint(own)));
            for (unsigned distance = 1; distance < block_lanes && !IS_NESTED; distance *= 2)
                own = larger_magnitude(own, __shfl_xor_sync(ALL_LANES, own, distance));
        }
        bool has_codes[COUNT];
        float factors[COUNT];
#pragma unroll
        for (int i = 0; i < COUNT; i++) {
            has_codes[i] = most[i] > 0x1p-100F && most[i] < INFINITY;
            factors[i] = 127 / (has_codes[i] ? most[i] : 1);
        }
#pragma unroll
        for (int i = 0; i < COUNT; i++) {
            uint8_t *record = records + i * 2 * HALF_BYTES, *half = record + lane / 16 * HALF_BYTES;
            auto code = [&](int column) { return __float_as_uint(fmaf(x[i][column], factors[i], ROUNDER)); };
            auto four = [&](int first) {
                uint32_t codes = __byte_perm(__byte_perm(code(first), code(first + 1), 0x40),
                                             __byte_perm(code(first + 2), code(first + 3), 0x40), 0x5410);
                return has_codes[i] ? codes : 0;
            };
            uint2 words = {four(0), four(4)};
            ((uint2 *)half)[lane % 16] = words;
            int sum = __dp4a((int)words.x, 0x01010101, __dp4a((int)words.y, 0x01010101, 0));
            for (unsigned distance = 1; distance < (IS_NESTED ? 2 : block_lanes); distance *= 2)
                sum += __shfl_xor_sync(ALL_LANES, sum, distance);
            float scale = most[i] * (1.F / 127) * rounding.unit;
            if (IS_NESTED) {
                uint16_t *sums = (uint16_t *)(record + lane % 2 * HALF_BYTES + HALF_CODE_BYTES);
                sums[lane / 2] = lane % 2 ? __half_as_ushort(__float2half_rn((float)sum)) : (uint16_t)sum;
                if (lane % 16 == 0) *(float *)(half + HALF_SCALE_PLACE) = scale;
            } else if (lane % 2 == 0) {
                ((float *)(half + HALF_CODE_BYTES))[lane % 16 / 2] = lane % 4 && block_lanes > 2 ? (float)sum : scale;
            }
        }
    }

    __device__ __forceinline__ void round(Rounding rounding, uint8_t *records) const {
        rounding.is_nested ? round<true>(rounding, records) : round<false>(rounding, records);
    }
};

// By a whole block, which takes every `step`th of the records from `first` on. `find_scale` gives the norm's, and is
// called once, by all threads, while the first loads are in flight.
template <typename FindScale>
__device__ __forceinline__ void round_row(const Int8Rows &rows, int from_row, int to_row, int first, int step,
                                          FindScale find_scale) {
    Columns<1> columns;
    const auto &x = columns.x[0];
    int record = first + threadIdx.x / 32, records = int8_records(rows.width);
    auto column = [&] { return record * INT8_RECORD + (int)threadIdx.x % 32 * 8; };
    auto load = [&] {
        if (record >= records) return;
        if (rows.values)
            load_eight(*columns.x, rows.values + (size_t)from_row * rows.width, column(), rows.width);
        else
            columns.load_halves(0, rows, from_row, column());
        if (multipliers(rows, from_row)) load_eight(*columns.other, multipliers(rows, from_row), column(), rows.width);
    };
    load();
    float scale = find_scale();
    for (; record < records; record += step, load()) {
        if (!rows.values) columns.widen_halves();
        if (rows.norm) columns.norm(scale);
        if (rows.activates) columns.activate(rows.activation);
        if (rows.factors) columns.multiply();
        if (rows.values && rows.halves.data) operand_store(rows.halves, to_row, column(), x);
        if (rows.copy && column() < rows.width) {
            float4 *copy = (float4 *)(rows.copy + (size_t)to_row * rows.width + column());
            copy[0] = *(const float4 *)x, copy[1] = *(const float4 *)(x + 4);
        }
#pragma unroll 1
        for (int i = 0; i < rows.target_count; i++)
            columns.round(rows.targets[i].rounding,
                          rows.targets[i].operand + to_row * int8_operand_stride(rows.width) + record * 2 * HALF_BYTES);
    }
}
