#include "backend/portable/streams/streams.h"

#include "backend/operations.h"
#include "backend/portable/rows.h"

_Static_assert(STREAMS == STREAM_COUNT && NGRAM_TAPS == 4 && NGRAM_DILATION == 3, "as the kernels have them");

enum { QUAD_THREADS = 64 }; // where a thread takes four columns, so that a single row is spread wide

static double work_of(uint32_t row_count, uint32_t width) {
    return 256.0 * row_count * STREAMS * width;
}

static void launch_quads(GpuCommands *commands, Kernel kernel, uint32_t row_count, const StreamArguments *arguments) {
    kernel.threads = QUAD_THREADS;
    launch(commands, &kernel,
           &(Dispatch){{row_count, CEIL_DIV(arguments->width / 4, QUAD_THREADS)},
                       arguments,
                       sizeof *arguments,
                       work_of(row_count, arguments->width)});
}

void launch_streams_norm(GpuCommands *commands, uint32_t row_count, const StreamArguments *arguments) {
    launch(commands, &(Kernel){"streams_norm", KERNEL_THREADS_MAX, {arguments->inject != 0}},
           &(Dispatch){{row_count, STREAMS}, arguments, sizeof *arguments, work_of(row_count, arguments->width)});
}

void launch_streams_read(GpuCommands *commands, uint32_t row_count, const StreamArguments *arguments,
                         bool reads_operand) {
    launch_quads(commands, (Kernel){"streams_read", .constants = {reads_operand, arguments->gates != 0}}, row_count,
                 arguments);
}

void launch_streams_write(GpuCommands *commands, uint32_t row_count, const StreamArguments *arguments) {
    launch_quads(commands, (Kernel){"streams_write", .constants = {arguments->shares != 0}}, row_count, arguments);
}

void launch_silu(GpuCommands *commands, uint32_t row_count, Address rows, uint32_t width, Address operand) {
    launch_quads(commands, (Kernel){.name = "silu_rows"}, row_count,
                 &(StreamArguments){.branch = rows, .results = operand, .width = width});
}

void launch_ngram_mix(GpuCommands *commands, const SpanTables *step, NgramArguments arguments) {
    arguments.rows = step->rows;
    arguments.spans = step->spans;
    Dispatch dispatch = {
        {step->row_count, STREAMS}, &arguments, sizeof arguments, work_of(step->row_count, 2 * arguments.width)};
    launch(commands, &(Kernel){.name = "ngram_gate", .threads = KERNEL_THREADS_MAX}, &dispatch);
    launch_barrier(commands);
    dispatch.groups[1] = CEIL_DIV(STREAMS * arguments.width / 4, QUAD_THREADS);
    launch(commands, &(Kernel){.name = "ngram_convolve", .threads = QUAD_THREADS}, &dispatch);
    launch_barrier(commands);
    launch_row_remember(commands, step, arguments.keys, STREAMS * arguments.width, arguments.ring_offset);
}
