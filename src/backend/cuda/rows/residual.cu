// Filling the residual stream from the embedding table, and staging it as a matmul's input.
#include "backend/cuda/matmul/staging.cuh"
#include "backend/cuda/rows/row_sum.h"

namespace {

constexpr int EMBED_THREADS = RECORD_COLUMNS / QUARTER_COLUMNS * 32, STAGE_THREADS = 256, SHARE_THREADS = 512;

// A warp unpacks one quarter of the token's tile, and four of its lanes hold the token's weights.
__global__ void embed_kernel(DeviceStep step, Matrix table, Rows residual) {
    let_next_kernel_start();
    int row = blockIdx.x, quarter = threadIdx.x / 32, lane = threadIdx.x % 32, token = step.rows[row].token;
    const uint8_t *record = table.tiles + token / TILE_OUTPUTS * table.tile_bytes + blockIdx.y * table.record_bytes;
    float scale = table.output_scales[token];
    uint32_t fragments[4][4];
    with_packing(table.packing, [&](auto weights) {
        weights.load(record, quarter, lane);
        weights.expand(quarter, fragments);
    });
    wait_for_earlier_kernels();
    if (lane / 4 != token % TILE_OUTPUTS / 2) return;
    float *values = (float *)residual.data + (size_t)row * residual.width;
#pragma unroll
    for (int i = 0; i < QUARTER_COLUMNS / 8; i++) {
        int column = blockIdx.y * RECORD_COLUMNS + quarter * QUARTER_COLUMNS + 8 * i + lane % 4 * 2;
        __half2 pair = as_halves(token % 2 ? fragments[i / 2][i % 2 * 2 + 1] : fragments[i / 2][i % 2 * 2]);
        if (column < table.columns)
            *(float2 *)(values + column) = {__low2float(pair) * scale, __high2float(pair) * scale};
    }
}

__global__ void stage_kernel(DeviceStep step, Rows residual, Staging staging, bool samples_only) {
    let_next_kernel_start();
    int row = samples_only ? step.rows[blockIdx.x].sample : blockIdx.x;
    wait_for_earlier_kernels();
    if (row < 0) return;
    const float *values = (const float *)residual.data + (size_t)blockIdx.x * residual.width;
    stage_row(staging, row, residual.width, [&](int column, float (&x)[8]) { load_eight(x, values + column); });
}

// It is spread thinly, so that its blocks fit beside those of the matmuls before and after it.
__global__ void __maxnreg__(40) shares_kernel(const __grid_constant__ Matmul matmul) {
    let_next_kernel_start();
    const Staging &staging = matmul.staging;
    int width = matmul.parts[0].matrix.outputs, count = matmul.row_count * width;
#pragma unroll 1
    for (int index = 4 * (blockIdx.x * blockDim.x + threadIdx.x); index < count; index += 4 * gridDim.x * blockDim.x) {
        int row = (unsigned)index / width, column = index - row * width;
        float4 weight = staging.weight ? __ldg((const float4 *)(staging.weight + column)) : float4{1, 1, 1, 1};
        float4 *place = (float4 *)(matmul.parts[0].output + index), shares[SLICES_MAX];
        wait_for_earlier_kernels();
        float4 x = __ldcg(place);
#pragma unroll
        for (int slice = 1; slice < SLICES_MAX; slice++)
            if (slice < matmul.slice_count)
                shares[slice] = __ldcg((const float4 *)(matmul.shares + (slice - 1) * count + index));
#pragma unroll
        for (int slice = 1; slice < SLICES_MAX; slice++)
            if (slice < matmul.slice_count)
                x = {add_to_residual(x.x, shares[slice].x), add_to_residual(x.y, shares[slice].y),
                     add_to_residual(x.z, shares[slice].z), add_to_residual(x.w, shares[slice].w)};
        *place = x;
        if (!staging.operand.data) continue;
        float square = pair_square(x.x, x.y) + pair_square(x.z, x.w);
        unsigned lanes = ~0U >> (32 - min(32, (count - index) / 4 + (int)threadIdx.x % 32));
        square += __shfl_xor_sync(lanes, square, 1);
        square += __shfl_xor_sync(lanes, square, 2);
        if (column % TILE_OUTPUTS == 0) staging.squares[row * staging.square_stride + column / TILE_OUTPUTS] = square;
        if (column == 0) staging.row_scales[row] = PENDING_ROW_SCALE;
        operand_store<4>(staging.operand, row, column,
                         {x.x * weight.x, x.y * weight.y, x.z * weight.z, x.w * weight.w});
    }
}

} // namespace

LAUNCHER add_shares(const Launch *launch, const Matmul *matmul) {
    int runs = matmul->row_count * matmul->parts[0].matrix.outputs / 4;
    int blocks = MIN(launch->multiprocessors * (matmul->row_count > 64 ? 4 : 1), CEIL_DIV(runs, 128)),
        turns = CEIL_DIV(runs, blocks * SHARE_THREADS);
    Grid grid = {(unsigned)blocks, (unsigned)ROUND_UP(CEIL_DIV(runs, blocks * turns), 32)};
    return launch_kernel<shares_kernel>(launch, grid, *matmul);
}

LAUNCHER embed_tokens(const Launch *launch, const DeviceStep *step, const Matrix *table, const Rows *residual) {
    dim3 blocks(step->shape.row_count, CEIL_DIV(table->columns, RECORD_COLUMNS));
    return launch_kernel<embed_kernel>(launch, {blocks, EMBED_THREADS}, *step, *table, *residual);
}

LAUNCHER stage_residual(const Launch *launch, const DeviceStep *step, const Rows *residual, const Staging *staging,
                        bool samples_only) {
    if (residual->is_summed) return row_sum_stage(launch, step, residual, staging, samples_only);
    Grid grid = {(unsigned)step->shape.row_count, STAGE_THREADS};
    return launch_kernel<stage_kernel>(launch, grid, *step, *residual, *staging, samples_only);
}

LAUNCHER probe_kernels(bool *hopper) {
    cudaFuncAttributes attributes = {};
    cudaError_t status = cudaFuncGetAttributes(&attributes, stage_kernel);
    *hopper = attributes.ptxVersion == 90;
    return status;
}
