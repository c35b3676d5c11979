// A block takes one row.
#include "backend/cuda/matmul/activation.cuh"
#include "backend/cuda/rows/encoder_rows.h"
#include "backend/cuda/rows/row_block.cuh"

namespace {

constexpr int THREADS = 256; // of the kernels that take four columns at a time

struct NormJob {
    float *values, *normed; // may be the same
    const float *input_bias, *weight, *bias;
    float epsilon;
    int width;
    Staging staging; // if `operand.data` is set
};

__global__ void __launch_bounds__(1024) layer_norm_kernel(const __grid_constant__ NormJob job) {
    __shared__ float of_warps[2][1][32];
    let_next_kernel_start();
    int column = threadIdx.x * COLUMNS;
    bool present = column < job.width;
    size_t offset = (size_t)blockIdx.x * job.width + column;
    Eight input_bias = load_or(present && job.input_bias, job.input_bias + column, 0);
    Eight weight = load_or(present && job.weight, job.weight + column, 1);
    Eight bias = load_or(present && job.bias, job.bias + column, 0);
    wait_for_earlier_kernels();
    Eight x = load_or(present, job.values + offset, 0);
    float sum[1] = {};
#pragma unroll
    for (int i = 0; i < COLUMNS; i++) sum[0] += x.at[i] += input_bias.at[i];
    if (present && job.input_bias && job.normed != job.values) *(Eight *)(job.values + offset) = x;
    sum_over_block(sum, of_warps[0]);
    float mean = present ? sum[0] / job.width : 0;
#pragma unroll
    for (float &value : x.at) value -= mean;
    float squares[1] = {x.squares()};
    sum_over_block(squares, of_warps[1]);
    float scale = inverse_rms(squares[0], job.width, job.epsilon);
#pragma unroll
    for (int i = 0; i < COLUMNS; i++) x.at[i] = fmaf(x.at[i] * scale, weight.at[i], bias.at[i]);
    if (present) *(Eight *)(job.normed + offset) = x;
    if (job.staging.operand.data)
        stage(job.staging, blockIdx.x, x, load_or(present && job.staging.weight, job.staging.weight + column, 1));
}

__global__ void __launch_bounds__(THREADS) look_up_kernel(const float4 *table, int entries, Rows taps, Rows rows) {
    let_next_kernel_start();
    wait_for_earlier_kernels();
    const float *own = (const float *)taps.data + (size_t)blockIdx.x * taps.width;
    int quads = rows.width / 4;
    float4 *row = (float4 *)rows.data + (size_t)blockIdx.x * quads;
    for (int quad = threadIdx.x; quad < quads; quad += THREADS) {
        float4 x = row[quad];
#pragma unroll
        for (int k = 0; k < LOOKUP_TAPS; k++) {
            float4 entry = table[(size_t)min(max((int)own[2 * k], 0), entries - 1) * quads + quad];
            float weight = own[2 * k + 1];
            x = {fmaf(entry.x, weight, x.x), fmaf(entry.y, weight, x.y), fmaf(entry.z, weight, x.z),
                 fmaf(entry.w, weight, x.w)};
        }
        row[quad] = x;
    }
}

__device__ __forceinline__ float4 *quad_at(const Rows &rows, int column) {
    return (float4 *)((float *)rows.data + (size_t)blockIdx.x * rows.width + column);
}

__device__ __forceinline__ void load_four(float (&x)[4], const Rows &rows, int column) {
    if (rows.role != ROWS_OPERAND) {
        *(float4 *)x = *quad_at(rows, column);
        return;
    }
    const __half *halves = operand_address(rows, blockIdx.x, column);
#pragma unroll
    for (int i = 0; i < 4; i++) x[i] = __half2float(halves[i]) / OPERAND_SCALE;
}

// There are gates if their `data` is set.
__global__ void __launch_bounds__(THREADS) clamp_kernel(Rows input, Rows gates, Rows output, float low, float high) {
    let_next_kernel_start();
    wait_for_earlier_kernels();
    for (int column = 4 * threadIdx.x; column < output.width; column += 4 * THREADS) {
        alignas(16) float x[4], gate[4] = {};
        load_four(x, input, column);
        if (gates.data) load_four(gate, gates, column);
#pragma unroll
        for (int i = 0; i < 4; i++)
            x[i] = fminf(fmaxf(gates.data ? activate(ACTIVATION_GELU_TANH, gate[i]) * x[i] : x[i], low), high);
        if (output.role == ROWS_OPERAND)
            operand_store(output, blockIdx.x, column, x);
        else
            *quad_at(output, column) = *(float4 *)x;
    }
}

const float *values_of(const Vector *vector) {
    return vector ? vector->values : nullptr;
}

} // namespace

LAUNCHER rows_layer_norm(const Launch *launch, const DeviceStep *step, const LayerNorm *norm, const Rows *rows,
                         const Staging *staging) {
    NormJob job = {(float *)rows->data,
                   (float *)(norm->normed ? norm->normed : rows)->data,
                   values_of(norm->input_bias),
                   values_of(norm->weight),
                   values_of(norm->bias),
                   norm->epsilon,
                   rows->width,
                   staging ? *staging : Staging{}};
    Grid grid = {(unsigned)step->shape.row_count, (unsigned)ROUND_UP(rows->width / COLUMNS, 32)};
    return launch_kernel<layer_norm_kernel>(launch, grid, job);
}

LAUNCHER rows_look_up(const Launch *launch, const DeviceStep *step, const RowLookup *lookup, const Rows *rows) {
    return launch_kernel<look_up_kernel>(launch, {(unsigned)step->shape.row_count, THREADS},
                                         (const float4 *)lookup->table->values,
                                         (int)(lookup->table->count / rows->width), *lookup->taps, *rows);
}

LAUNCHER rows_clamp(const Launch *launch, const DeviceStep *step, const RowClamp *clamp, const Rows *input,
                    const Rows *output) {
    return launch_kernel<clamp_kernel>(launch, {(unsigned)step->shape.row_count, THREADS}, *input,
                                       clamp->gates ? *clamp->gates : Rows{}, *output, clamp->low, clamp->high);
}
