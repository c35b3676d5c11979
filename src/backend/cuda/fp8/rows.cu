// The kernels that round a matmul's input.
#include "backend/cuda/fp8/round.cuh"
#include "backend/cuda/warp.cuh"

#include <cuda_bf16.h>

namespace {

constexpr int THREADS = 256, WARPS = THREADS / 32;
constexpr int BATCH = 5; // loads that a thread has in flight

__device__ __forceinline__ float4 weighted(const Fp8Norm &norm, int column, float4 x) {
    if (!norm.weight || column >= norm.residual.width) return x;
    float4 weight = __ldg((const float4 *)(norm.weight + column));
    return {x.x * weight.x, x.y * weight.y, x.z * weight.z, x.w * weight.w};
}

// A block of threads takes a row, and a warp a block of its columns at a time. The norm's 1 / rms goes into the scales,
// so the codes need not wait for it.
__global__ void __launch_bounds__(THREADS) residual_kernel(const __grid_constant__ Fp8Norm norm) {
    extern __shared__ float scales[];
    __shared__ float squares[WARPS];
    let_next_kernel_start();
    int row = blockIdx.x, width = norm.residual.width, blocks = CEIL_DIV(width, FP8_BLOCK);
    int warp = warp_index(), lane = threadIdx.x % 32;
    const float *values = (const float *)norm.residual.data + (size_t)row * width;
    if (norm.weight && (int)threadIdx.x * 32 < width) prefetch(norm.weight + threadIdx.x * 32);
    wait_for_earlier_kernels();
    float square = 0;
    for (int first = warp; first < blocks; first += BATCH * WARPS) {
        float4 loaded[BATCH], products[BATCH];
#pragma unroll
        for (int i = 0; i < BATCH; i++) {
            int column = (first + i * WARPS) * FP8_BLOCK + 4 * lane;
            loaded[i] = column < width ? __ldcg((const float4 *)(values + column)) : float4{};
        }
#pragma unroll
        for (int i = 0; i < BATCH; i++)
            products[i] = weighted(norm, (first + i * WARPS) * FP8_BLOCK + 4 * lane, loaded[i]);
#pragma unroll
        for (int i = 0; i < BATCH; i++) {
            int block = first + i * WARPS;
            if (block >= blocks) break;
            float4 x = loaded[i], y = products[i];
            square = fmaf(x.w, x.w, fmaf(x.z, x.z, fmaf(x.y, x.y, fmaf(x.x, x.x, square))));
            float peak = fmaxf(fmaxf(fabsf(y.x), fabsf(y.y)), fmaxf(fabsf(y.z), fabsf(y.w)));
            BlockRounding rounding(__uint_as_float(__reduce_max_sync(ALL_LANES, __float_as_uint(peak))));
            *(uint32_t *)code_address(norm.rounded, block, row, 4 * lane) =
                rounding.codes(float2{y.x, y.y}, float2{y.z, y.w});
            __nv_bfloat162 pairs[2] = {__floats2bfloat162_rn(y.x, y.y), __floats2bfloat162_rn(y.z, y.w)};
            if (norm.bf16.codes)
                *(uint2 *)code_address(norm.bf16, 2 * block + lane / 16, row, lane % 16 * 8) = {*(uint32_t *)&pairs[0],
                                                                                                *(uint32_t *)&pairs[1]};
            if (lane == 0) scales[block] = rounding.scale;
        }
    }
    square = sum_over_warp(square);
    if (lane == 0) squares[warp] = square;
    __syncthreads();
    float sum = 0;
#pragma unroll
    for (float share : squares) sum += share;
    float row_scale = norm.weight ? rsqrtf(sum / (float)width + norm.epsilon) : 1;
    for (int block = threadIdx.x; block < blocks; block += THREADS)
        norm.rounded.scales[line_index(norm.rounded, block, row)] = scales[block] * row_scale;
    for (int block = threadIdx.x; norm.bf16.codes && block < 2 * blocks; block += THREADS)
        norm.bf16.scales[line_index(norm.bf16, block, row)] = row_scale;
}

constexpr int LINE_LANES = FP8_BLOCK / 8, PASS_ROWS = THREADS / LINE_LANES, PASSES = 4;

// An operand has zeros past its width, and room for whole tiles of rows.
__global__ void __launch_bounds__(THREADS) operand_kernel(Rows operand, Fp8Rows rounded, int row_count) {
    let_next_kernel_start();
    int block = blockIdx.y, column = threadIdx.x % LINE_LANES * 8;
    int first_row = blockIdx.x * PASSES * PASS_ROWS + threadIdx.x / LINE_LANES;
    wait_for_earlier_kernels();
    alignas(16) __half2 pairs[PASSES][4] = {};
#pragma unroll
    for (int i = 0; i < PASSES; i++) {
        int row = first_row + i * PASS_ROWS;
        if (row < row_count)
            *(uint4 *)pairs[i] = __ldcg((const uint4 *)operand_address(operand, row, block * FP8_BLOCK + column));
    }
#pragma unroll
    for (int i = 0; i < PASSES; i++) {
        int row = first_row + i * PASS_ROWS;
        BlockRounding rounding(peak_of<LINE_LANES>(pairs[i]));
        if (row >= row_count) continue;
        *(uint2 *)code_address(rounded, block, row, column) = {rounding.codes(pairs[i][0], pairs[i][1]),
                                                               rounding.codes(pairs[i][2], pairs[i][3])};
        if (column == 0) rounded.scales[line_index(rounded, block, row)] = rounding.operand_scale();
    }
}

} // namespace

LAUNCHER fp8_round_residual(const Launch *launch, const Fp8Norm *norm, int row_count) {
    Grid grid = {(unsigned)row_count, THREADS, CEIL_DIV(norm->residual.width, FP8_BLOCK) * sizeof(float)};
    return launch_kernel<residual_kernel>(launch, grid, *norm);
}

LAUNCHER fp8_round_operand(const Launch *launch, const Rows *operand, const Fp8Rows *rounded, int row_count) {
    dim3 blocks(CEIL_DIV(row_count, PASSES * PASS_ROWS), CEIL_DIV(operand->width, FP8_BLOCK));
    return launch_kernel<operand_kernel>(launch, {blocks, THREADS}, *operand, *rounded, row_count);
}
