// Mamba-2. Its channels are x, B and C, and its one gate is dt. The norm spans several heads, so it comes after all.
#include "backend/cpu/ops/mamba.h"

#include "backend/cpu/ops/elementary.h"
#include "backend/cpu/ops/recurrent.h"
#include "backend/program/mamba_shape.h"

Needs cpu_mamba_needs(const Cpu *cpu, const Mamba *mamba) {
    MambaShape shape = mamba->shape;
    return cpu_recurrent_needs(cpu, mamba_channels(shape), (size_t)shape.head_size * (size_t)shape.state_size);
}

static void advance(const Recurrent *layer, int head, float *matrix, const Rows *channels, int first_row, int row_count,
                    const float *gates, float *scratch) {
    const Mamba *mamba = layer->op;
    MambaShape shape = mamba->shape;
    ptrdiff_t first_value = (ptrdiff_t)head * shape.head_size, group = head / (shape.heads / shape.groups);
    const float *x = row_at(channels, first_row), *b = x + mamba_width(shape) + group * shape.state_size;
    Scan scan = {
        .state = matrix,
        .head_size = shape.head_size,
        .state_size = shape.state_size,
        .x = x + first_value,
        .b = b,
        .c = b + (ptrdiff_t)shape.groups * shape.state_size,
        .output = scratch ? scratch : row_at(mamba->output, first_row) + first_value,
        .input_stride = channels->stride,
        .output_stride = scratch ? 0 : mamba->output->stride,
        .row_count = row_count,
        .skip = mamba->skip->values[head],
    };
    for (int i = 0; i < row_count; i++) {
        double step = elementary_softplus((double)gates[i] + mamba->step_bias->values[head]);
        scan.steps[i] = (float)step;
        scan.decays[i] = (float)elementary_exp(mamba->decay_rate->values[head] * step);
    }
    layer->pass->cpu->kernels->scan(&scan);
}

static void gate_and_norm(void *context, __attribute__((unused)) int thread, int begin, int end) {
    const RowWork *work = context;
    const Mamba *mamba = work->operation;
    const Kernels *kernels = work->pass->cpu->kernels;
    int width = mamba_width(mamba->shape), group_width = width / mamba->shape.groups;
    for (int row = begin; row < end; row++) {
        float *y = row_at(mamba->output, row);
        kernels->gate_by_silu(y, row_at(mamba->input, row), width);
        for (int first = 0; first < width; first += group_width)
            kernels->normalize(y + first, mamba->output_norm.weight->values + first, mamba->output_norm.epsilon,
                               group_width, y + first);
    }
}

void cpu_mamba(CpuPass *pass, const Mamba *mamba) {
    MambaShape shape = mamba->shape;
    float *channels = mamba->input->values + mamba_width(shape);
    cpu_recur(&(Recurrent){
        .pass = pass,
        .layer = mamba->layer,
        .channels = {.width = mamba_channels(shape), .stride = mamba->input->stride, .values = channels},
        .taps = mamba->convolution,
        .bias = mamba->convolution_bias,
        .heads = shape.heads,
        .matrix_floats = (ptrdiff_t)shape.head_size * shape.state_size,
        .gate_count = 1,
        .gates = {{.stride = mamba->input->stride, .values = channels + mamba_channels(shape)}},
        .advance = advance,
        .op = mamba,
    });
    for_each_row(pass, gate_and_norm, mamba);
}
