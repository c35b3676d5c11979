// A block takes one run of a row's columns, eight to a thread, and keeps them in registers.
extern "C" {
#include "base/error.h"
}

#include "backend/cuda/rows/row_block.cuh"
#include "backend/cuda/rows/row_sum.h"

namespace {

struct Term {
    const float *values, *weight; // either may be NULL
    float epsilon, scale;
};

struct SumJob {
    Term terms[2];
    float *output; // NULL only stages the first term
    int width, run;
    Staging staging; // if `operand.data` is set
    bool samples_only;
};

// With so few registers, a block fits beside a matmul's.
__global__ void __maxnreg__(40) sum_kernel(const DeviceRow *rows, const __grid_constant__ SumJob job) {
    __shared__ float of_warps[2][32];
    let_next_kernel_start();
    int in_run = threadIdx.x * COLUMNS, column = blockIdx.y * job.run + in_run;
    bool present = in_run < job.run && column < job.width;
    int staged_row = !job.staging.operand.data ? -1 : job.samples_only ? rows[blockIdx.x].sample : (int)blockIdx.x;
    bool has_staging_weight = present && staged_row >= 0 && job.staging.weight;
    if (has_staging_weight) prefetch(job.staging.weight + column);
    Eight weights[2], x[2];
#pragma unroll
    for (int i = 0; i < 2; i++) weights[i] = load_or(present && job.terms[i].weight, job.terms[i].weight + in_run, 1);

    wait_for_earlier_kernels();
    if (!job.output && staged_row < 0) return;
    size_t offset = (size_t)blockIdx.x * job.width + column;
    float squares[2], scales[2];
#pragma unroll
    for (int i = 0; i < 2; i++) x[i] = load_or(present && job.terms[i].values, job.terms[i].values + offset, 0);
#pragma unroll
    for (int i = 0; i < 2; i++) {
        squares[i] = x[i].squares();
        x[i].multiply(weights[i]);
    }
    Eight staging_weight = load_or(has_staging_weight, job.staging.weight + column, 1);
    sum_over_block(squares, of_warps);
#pragma unroll
    for (int i = 0; i < 2; i++) {
        const Term &term = job.terms[i];
        scales[i] = term.scale * (term.weight ? inverse_rms(squares[i], job.run, term.epsilon) : 1);
    }
    Eight sum = x[0];
    if (job.output) {
#pragma unroll
        for (int i = 0; i < COLUMNS; i++) sum.at[i] = fmaf(x[1].at[i], scales[1], x[0].at[i] * scales[0]);
        if (present) *(Eight *)(job.output + offset) = sum;
    }
    if (staged_row >= 0) stage(job.staging, staged_row, sum, staging_weight);
}

// The columns that a term norms together, or 0.
int normed_run(const RowSum *sum, int term) {
    if (!sum->terms[term].input || !sum->terms[term].norm.weight) return 0;
    return sum->terms[term].norm_width ? sum->terms[term].norm_width : sum->output->width;
}

int run_of(const RowSum *sum) {
    int run = MAX(normed_run(sum, 0), normed_run(sum, 1));
    return run ? run : MIN(sum->output->width, ROW_SUM_RUN_MAX);
}

cudaError_t launch_job(const Launch *launch, const DeviceStep *step, const SumJob &job) {
    Grid grid = {dim3(step->shape.row_count, CEIL_DIV(job.width, job.run)), (unsigned)ROUND_UP(job.run / COLUMNS, 32)};
    return launch_kernel<sum_kernel>(launch, grid, step->rows, job);
}

} // namespace

bool row_sum_check(const RowSum *sum, Error *error) {
    int run = run_of(sum), other = MIN(normed_run(sum, 0), normed_run(sum, 1));
    if (run > ROW_SUM_RUN_MAX || run % COLUMNS != 0)
        return FAIL(error, STATUS_UNSUPPORTED,
                    "on the GPU a sum can norm up to %d columns together, in multiples of %d, not %d", ROW_SUM_RUN_MAX,
                    COLUMNS, run);
    if (other && other != run)
        return FAIL(error, STATUS_UNSUPPORTED, "on the GPU a sum cannot norm runs of both %d and %d columns", other,
                    run);
    return true;
}

bool row_sum_can_stage(const RowSum *sum) {
    return run_of(sum) == sum->output->width;
}

cudaError_t row_sum_launch(const Launch *launch, const DeviceStep *step, const RowSum *sum, const Staging *staging,
                           bool samples_only) {
    SumJob job = {{},          (float *)sum->output->data,     sum->output->width,
                  run_of(sum), staging ? *staging : Staging{}, samples_only};
    for (int i = 0; i < 2 && sum->terms[i].input; i++) {
        const Norm &norm = sum->terms[i].norm;
        job.terms[i] = {(const float *)sum->terms[i].input->data, norm.weight ? norm.weight->values : nullptr,
                        norm.epsilon, sum->terms[i].scale};
    }
    return launch_job(launch, step, job);
}

cudaError_t row_sum_stage(const Launch *launch, const DeviceStep *step, const Rows *rows, const Staging *staging,
                          bool samples_only) {
    return launch_job(launch, step,
                      {{{(const float *)rows->data}}, nullptr, rows->width, rows->width, *staging, samples_only});
}
