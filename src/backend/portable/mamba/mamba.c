#include "backend/portable/mamba/mamba.h"

#include "backend/portable/kernels/mamba/arguments.h"

_Static_assert(MAMBA_HISTORY + 1 == DELTA_CONV_WIDTH && MAMBA_RING == RING_POSITIONS &&
                   MAMBA_UNFOLDED_MAX == TENTATIVE_ROWS_MAX && MAMBA_VALUES == MAMBA_GROUP_WIDTH_UNIT,
               "the kernels agree with the operation");

size_t mamba_layer_journal_bytes(MambaShape shape) {
    return sizeof(float) * RING_POSITIONS * mamba_record_floats(shape);
}

void launch_mamba(GpuCommands *commands, const SpanTables *step, const MambaLayer *layer, Address scratch) {
    MambaShape shape = layer->shape;
    MambaArguments arguments = {
        .step_rows = step->rows,
        .spans = step->spans,
        .convolution = layer->convolution,
        .convolution_bias = layer->convolution_bias,
        .decay_rate = layer->decay_rate,
        .step_bias = layer->step_bias,
        .skip = layer->skip,
        .norm_weight = layer->norm_weight,
        .rows = layer->input,
        .mixed = scratch,
        .results = layer->output,
        .state_offset = layer->layer * (uint32_t)(sizeof(float) * mamba_state_floats(shape)),
        .journal_offset = layer->layer * (uint32_t)mamba_layer_journal_bytes(shape),
        .epsilon = layer->epsilon,
    };
    Kernel kernel = {
        "mamba_convolve",
        MAMBA_THREADS,
        {(uint32_t)shape.heads, (uint32_t)shape.head_size, (uint32_t)shape.groups, (uint32_t)shape.state_size}};
    uint32_t spans = step->span_count, rows = step->row_count + (step->uses_journal ? spans * TENTATIVE_ROWS_MAX : 0);
    uint32_t columns = (uint32_t)(mamba_channels(shape) + shape.heads);
    double traffic = 16.0 * sizeof(float[2]) * rows * columns;
    launch(commands, &kernel,
           &(Dispatch){{CEIL_DIV(columns, MAMBA_THREADS), CEIL_DIV(step->longest_span, MAMBA_MIX_ROWS), spans},
                       &arguments,
                       sizeof arguments,
                       traffic});
    launch_barrier(commands);
    kernel.name = "mamba_scan";
    launch(commands, &kernel,
           &(Dispatch){{(uint32_t)mamba_width(shape) / MAMBA_VALUES, spans},
                       &arguments,
                       sizeof arguments,
                       traffic + (double)mamba_matrix_floats(shape) * (3.0 * rows + 16.0 * sizeof(float[2]) * spans)});
    launch_barrier(commands);
    kernel.name = "mamba_finish";
    launch(commands, &kernel,
           &(Dispatch){{step->row_count, (uint32_t)shape.groups}, &arguments, sizeof arguments, traffic});
}
