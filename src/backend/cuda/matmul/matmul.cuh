// The arithmetic and the instructions that all matmul kernels share.
//
// Of a tile's sums for 8 rows, lane 4g + t holds [0] and [1] for output 2g, [2] and [3] for output 2g + 1; [0] and [2]
// are of row 2t, and [1] and [3] of row 2t + 1.
#pragma once

#include "backend/cuda/barrier.cuh"
#include "backend/cuda/matmul/activation.cuh"
#include "backend/cuda/matmul/matmul.h"
#include "backend/cuda/matmul/operand.cuh"
#include "backend/cuda/weights/unpack.cuh"

constexpr int OPERAND_LINE_BYTES = OPERAND_TILE_COLUMNS * sizeof(__half);

// Where in a quarter's lines this lane points for `row`, to load steps 0 and 1. Steps 2 and 3 are at this XOR 64.
__device__ __forceinline__ uint32_t input_fragment_offset(unsigned row, unsigned lane) {
    return row * OPERAND_LINE_BYTES + (lane / 8 ^ row % 8) * 16;
}

__device__ __forceinline__ void load_two_steps(uint32_t (&b)[4], uint32_t inputs) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(b[0]), "=r"(b[1]), "=r"(b[2]), "=r"(b[3])
                 : "r"(inputs));
}

// sums += weights * inputs, for two steps of 16 columns and 8 rows.
__device__ __forceinline__ void multiply_loaded_steps(float (&sums)[4], const uint32_t (*weights)[4],
                                                      const uint32_t (&b)[4]) {
#pragma unroll
    for (int i = 0; i < 2; i++)
        asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
            "{%0, %1, %2, %3};"
            : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
            : "r"(weights[i][0]), "r"(weights[i][1]), "r"(weights[i][2]), "r"(weights[i][3]), "r"(b[2 * i]),
              "r"(b[2 * i + 1]));
}

__device__ __forceinline__ void multiply_two_steps(float (&sums)[4], const uint32_t (*weights)[4], uint32_t inputs) {
    uint32_t b[4];
    load_two_steps(b, inputs);
    multiply_loaded_steps(sums, weights, b);
}

// `scales` are the two outputs' output_scales.
__device__ __forceinline__ float2 pair_values(const float (&sums)[4], int odd_row, float2 scales) {
    return {sums[odd_row] * (scales.x / OPERAND_SCALE), sums[2 + odd_row] * (scales.y / OPERAND_SCALE)};
}

__device__ __forceinline__ float2 bias_pair(const MatmulPart &part, int output) {
    auto at = [&](int i) { return part.bias && i < part.matrix.outputs ? __ldg(part.bias + i) : 0.0F; };
    return {at(output), at(output + 1)};
}

__device__ __forceinline__ float2 plain_pair(float2 values, float row_scale, float2 bias) {
    return {fmaf(values.x, row_scale, bias.x), fmaf(values.y, row_scale, bias.y)};
}

__device__ __forceinline__ void store_plain(const MatmulPart &part, int row, int output, float2 values, float row_scale,
                                            float2 bias) {
    int outputs = part.matrix.outputs;
    float *to = part.output + (size_t)row * outputs + output;
    float2 result = plain_pair(values, row_scale, bias);
    if (outputs % 2 == 0) {
        if (output < outputs) *(float2 *)to = result;
    } else {
        if (output < outputs) to[0] = result.x;
        if (output + 1 < outputs) to[1] = result.y;
    }
}

// The gate is rounded to an operand, so that it can wait for its factor in the output's own place.
__device__ __forceinline__ uint32_t gate_pair(Activation activation, float2 values, float row_scale) {
    return operand_pair(activate(activation, values.x * row_scale), activate(activation, values.y * row_scale));
}

__device__ __forceinline__ uint32_t gelu_pair(Activation activation, float2 values, float row_scale, float2 bias) {
    float2 x = plain_pair(values, row_scale, bias);
    return activation == ACTIVATION_GELU_TANH ? gate_pair(ACTIVATION_GELU_TANH, x, 1)
                                              : operand_pair(gelu_by_erf(x.x), gelu_by_erf(x.y));
}

__device__ __forceinline__ float2 factor_pair(const Matmul &matmul, int row, int output) {
    const float *factors = matmul.factors + (size_t)row * matmul.factor_stride;
    auto at = [&](int i) { return i < matmul.parts[0].matrix.outputs ? __ldcg(factors + i) : 0.0F; };
    return {at(output), at(output + 1)};
}

__device__ __forceinline__ uint32_t gated_pair(uint32_t gate, float2 values, float row_scale) {
    float2 factor = __half22float2(as_halves(gate));
    return as_bits(__floats2half2_rn(factor.x * (values.x * row_scale), factor.y * (values.y * row_scale)));
}

// The same bits as an atomic add.
__device__ __forceinline__ float add_to_residual(float residual, float value) {
    asm("add.rn.ftz.f32 %0, %0, %1;" : "+f"(residual) : "f"(value));
    return residual;
}

// A tile's sum of squares is a balanced tree over these.
__device__ __forceinline__ float pair_square(float first, float second) {
    return fmaf(second, second, first * first);
}

// 1 / rms of a staged row, by a whole warp.
__device__ __forceinline__ float staged_row_scale(const Staging &staging, int row, int lane) {
    if (!staging.weight) return 1;
    const float4 *squares = (const float4 *)(staging.squares + (size_t)row * staging.square_stride);
    int count = staging.square_stride / 4;
    float sum = 0;
#pragma unroll 1
    for (int first = lane; first < count; first += 4 * 32) {
        float4 loaded[4];
#pragma unroll
        for (int i = 0; i < 4; i++) loaded[i] = first + 32 * i < count ? __ldcg(squares + first + 32 * i) : float4{};
#pragma unroll
        for (float4 four : loaded) sum += (four.x + four.y) + (four.z + four.w);
    }
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) sum += __shfl_xor_sync(~0U, sum, distance);
    return rsqrtf(__fdividef(sum, (float)staging.operand.width) + staging.epsilon);
}
