#include "backend/portable/rows.h"

#include "backend/operations.h"

_Static_assert(RING_POSITIONS == 32 && MIX_GROUP == 16, "as the kernels have them");

static void launch_rows(GpuCommands *commands, const char *name, uint32_t row_count, const RowArguments *arguments) {
    launch(commands, &(Kernel){.name = name, .threads = KERNEL_THREADS_MAX},
           &(Dispatch){{row_count, arguments->width / arguments->run},
                       arguments,
                       sizeof *arguments,
                       256.0 * row_count * arguments->width});
}

static RowArguments arguments_of(const SpanTables *tables, const NormedRows *from, Address to, uint32_t to_width) {
    return (RowArguments){.first = {from->rows, from->weight, from->epsilon, 1},
                          .results = to,
                          .step_rows = tables->rows,
                          .spans = tables->spans,
                          .width = from->width,
                          .run = from->width,
                          .results_stride = to_width};
}

void launch_row_sum(GpuCommands *commands, uint32_t row_count, const RowTerm terms[2], uint32_t width, uint32_t run,
                    Address results) {
    RowArguments arguments = {
        .first = terms[0], .second = terms[1], .results = results, .width = width, .run = run, .results_stride = width};
    launch_rows(commands, "rows_sum", row_count, &arguments);
}

void launch_row_copy(GpuCommands *commands, uint32_t row_count, const NormedRows *from, Address to, uint32_t to_width) {
    RowArguments arguments = arguments_of(&(SpanTables){0}, from, to, to_width);
    launch_rows(commands, "rows_sum", row_count, &arguments);
}

void launch_row_recall(GpuCommands *commands, const SpanTables *tables, const NormedRows *from, size_t ring_offset,
                       uint32_t distance, Address to, uint32_t to_width) {
    RowArguments arguments = arguments_of(tables, from, to, to_width);
    arguments.ring_offset = ring_offset;
    arguments.distance = distance;
    launch_rows(commands, "rows_recall", tables->row_count, &arguments);
}

void launch_row_remember(GpuCommands *commands, const SpanTables *tables, Address rows, uint32_t width,
                         size_t ring_offset) {
    RowArguments arguments = arguments_of(tables, &(NormedRows){.rows = rows, .width = width}, 0, 0);
    arguments.ring_offset = ring_offset;
    launch_rows(commands, "rows_remember", tables->row_count, &arguments);
}

void launch_row_mix(GpuCommands *commands, const SpanTables *tables, const PortableRowMix *mix) {
    RowArguments arguments = arguments_of(tables, &mix->input, mix->results, mix->input.width);
    size_t side_offset = sizeof(float) * mix->side * 2 * mix->input.width;
    arguments.kernels = mix->kernels + side_offset / MIX_GROUP;
    arguments.kernels_stride = mix->kernels_width;
    arguments.base = mix->base + side_offset;
    arguments.side = mix->side;
    launch_rows(commands, "rows_mix", tables->row_count, &arguments);
}
