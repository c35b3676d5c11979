#include "backend/portable/matmul/plan.h"

_Static_assert(MATMUL_GELU_TANH == ACTIVATION_GELU_TANH && MATMUL_RELU_SQUARED == ACTIVATION_RELU_SQUARED,
               "as the kernels have them");

uint32_t norm_threads(uint32_t width) {
    return MIN(portable_records(width) * 64, KERNEL_THREADS_MAX);
}

void launch_norm(GpuCommands *commands, Address rows, uint32_t width, Address weight, float epsilon, Address step_rows,
                 uint32_t row_count, Address operand) {
    NormArguments arguments = {rows, weight, step_rows, operand, epsilon, 0};
    launch(commands, &(Kernel){"matmul_norm", norm_threads(width), {width, step_rows != 0}},
           &(Dispatch){{row_count}, &arguments, sizeof arguments, 96.0 * row_count * width});
}

// Rows come first in the grid, so that workgroups that run together share their weights in the cache.
void launch_planned(GpuCommands *commands, const MatmulPlan *plan, MatmulArguments arguments) {
    bool is_gated = arguments.kind != MATMUL_PLAIN, has_tiles = portable_device_of(commands)->traits.tile_m;
    double weights =
        (double)arguments.outputs * arguments.records * RECORD_COLUMNS * (arguments.kind == MATMUL_PAIRED ? 2 : 1);
    double row_work = weights / (has_tiles ? 4 : 1);
    uint32_t unit = MAX(plan->group_rows, OPERAND_ROWS), left = arguments.rows;
    uint32_t most = (uint32_t)MAX(MIN(DISPATCH_WORK_MAX / row_work, KERNEL_GROUPS_MAX) / unit, 1) * unit;
    while (left) {
        uint32_t rows = arguments.rows = MIN(left, most);
        launch(commands, &plan->kernel,
               &(Dispatch){
                   {CEIL_DIV(rows, plan->group_rows), CEIL_DIV(arguments.outputs, plan->group_panels * PANEL_OUTPUTS)},
                   &arguments,
                   sizeof arguments,
                   MAX(row_work * rows, 16 * weights)});
        left -= rows;
        arguments.operand += portable_operand_bytes(rows, arguments.records * RECORD_COLUMNS);
        arguments.results += is_gated ? portable_operand_bytes(rows, arguments.outputs)
                                      : (size_t)rows * arguments.outputs * sizeof(float);
        arguments.other += (size_t)rows * arguments.other_stride * sizeof(float);
    }
}

// `arguments` has the kind and what the epilogue needs.
static void launch_kind(GpuCommands *commands, const MatmulInput *input, const PortableMatrix *matrix,
                        MatmulArguments arguments) {
    arguments.matrix = matrix->address;
    if (!arguments.second) arguments.second = matrix->address;
    arguments.codebooks = input->codebooks;
    arguments.operand = input->operand;
    arguments.rows = input->rows;
    arguments.outputs = MAX(matrix->outputs, input->all_outputs);
    arguments.records = portable_records(matrix->columns);
    matmul_cut(&arguments, matmul_slices(input->method, &arguments));
    MatmulPlan plan = matmul_plan(portable_device_of(commands), input->method, matrix->format, &arguments);
    arguments.outputs = matrix->outputs;
    launch_planned(commands, &plan, arguments);
}

void launch_matmul(GpuCommands *commands, const MatmulInput *input, const PortableMatrix *matrix, Address bias,
                   Address results) {
    launch_kind(commands, input, matrix, (MatmulArguments){.kind = MATMUL_PLAIN, .other = bias, .results = results});
}

void launch_matmul_add(GpuCommands *commands, const MatmulInput *input, const PortableMatrix *matrix, Address results) {
    launch_kind(
        commands, input, matrix,
        (MatmulArguments){.kind = MATMUL_PLAIN, .other = results, .other_stride = matrix->outputs, .results = results});
}

void launch_matmul_gelu(GpuCommands *commands, const MatmulInput *input, const PortableMatrix *matrix, Address bias,
                        bool by_tanh, Address results) {
    launch_kind(
        commands, input, matrix,
        (MatmulArguments){
            .kind = MATMUL_GELU, .activation = by_tanh ? MATMUL_GELU_TANH : 0, .other = bias, .results = results});
}

void launch_matmul_gated(GpuCommands *commands, const MatmulInput *input, const GatedMatmul *gated) {
    MatmulArguments arguments = {.kind = MATMUL_FACTORS,
                                 .activation = gated->activation,
                                 .other = gated->factors,
                                 .other_stride = gated->factor_stride,
                                 .results = gated->results};
    if (gated->up && gated->up->format == gated->gate->format) {
        arguments.kind = MATMUL_PAIRED;
        arguments.second = gated->up->address;
    } else if (gated->up) {
        launch_matmul(commands, input, gated->up, 0, gated->factors);
        launch_barrier(commands);
        arguments.other_stride = gated->up->outputs;
    }
    launch_kind(commands, input, gated->gate, arguments);
}
