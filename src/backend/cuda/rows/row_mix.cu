// A block takes one row and the one before it, eight columns to a thread.
#include "backend/cuda/rows/row_mix.h"

#include "backend/cuda/rows/row_block.cuh"

namespace {

struct MixJob {
    const float *input, *weight; // the latter may be NULL
    const float *taps, *base;    // of this side
    float *output;
    float epsilon;
    int width, tap_stride;
    bool adds;
    Staging staging; // if `operand.data` is set
};

// With so few registers, a block fits beside a matmul's.
__global__ void __maxnreg__(40) mix_kernel(DeviceStep step, const __grid_constant__ MixJob job) {
    __shared__ float of_warps[2][32];
    let_next_kernel_start();
    int row = blockIdx.x, column = threadIdx.x * COLUMNS;
    bool present = column<job.width, has_before = row> step.spans[step.rows[row].span].first_row;
    bool has_staging_weight = present && job.staging.weight;
    for (int tap = 0; tap < 2 && present; tap++) prefetch(job.base + tap * job.width + column);
    if (present && job.weight) prefetch(job.weight + column);
    if (has_staging_weight) prefetch(job.staging.weight + column);

    wait_for_earlier_kernels();
    size_t offset = (size_t)row * job.width + column;
    Eight x[2] = {load_or(present, job.input + offset, 0),
                  load_or(present && has_before, job.input + offset - job.width, 0)};
    if (job.weight) {
        float squares[2] = {x[0].squares(), x[1].squares()};
        Eight weight = load_or(present, job.weight + column, 0);
        sum_over_block(squares, of_warps);
#pragma unroll
        for (int tap = 0; tap < 2; tap++) {
            float scale = inverse_rms(squares[tap], job.width, job.epsilon);
#pragma unroll
            for (int i = 0; i < COLUMNS; i++) x[tap].at[i] = x[tap].at[i] * scale * weight.at[i];
        }
    }
    Eight sum = load_or(present && job.adds, job.output + offset, 0);
#pragma unroll
    for (int tap = 0; tap < 2; tap++) {
        int at = tap * job.width + column;
        Eight base = load_or(present, job.base + at, 0);
        float own = present ? job.taps[(size_t)row * job.tap_stride + at / MIX_GROUP] : 0;
#pragma unroll
        for (int i = 0; i < COLUMNS; i++) sum.at[i] = fmaf(base.at[i] + own, x[tap].at[i], sum.at[i]);
    }
    if (present) *(Eight *)(job.output + offset) = sum;
    if (job.staging.operand.data)
        stage(job.staging, row, sum, load_or(has_staging_weight, job.staging.weight + column, 1));
}

} // namespace

LAUNCHER row_mix_launch(const Launch *launch, const DeviceStep *step, const RowMix *mix, const Staging *staging) {
    int width = mix->input->width, first = mix->side * 2 * width;
    MixJob job = {.input = (const float *)mix->input->data,
                  .weight = mix->norm.weight ? mix->norm.weight->values : nullptr,
                  .taps = (const float *)mix->kernels->data + first / MIX_GROUP,
                  .base = mix->base->values + first,
                  .output = (float *)mix->output->data,
                  .epsilon = mix->norm.epsilon,
                  .width = width,
                  .tap_stride = mix->kernels->width,
                  .adds = mix->side != 0,
                  .staging = staging ? *staging : Staging{}};
    Grid grid = {(unsigned)step->shape.row_count, (unsigned)ROUND_UP(width / COLUMNS, 32)};
    return launch_kernel<mix_kernel>(launch, grid, *step, job);
}
