#include "backend/portable/encoder/encoder_rows.h"

#include "backend/operations.h"

// A thread has a few quads of a row, so that narrow rows leave few idle.
static void launch_rows(GpuCommands *commands, Kernel kernel, uint32_t width, Dispatch dispatch) {
    kernel.threads = width <= 1536 ? 64 : KERNEL_THREADS_MAX;
    dispatch.work = 192.0 * dispatch.groups[0] * width;
    launch(commands, &kernel, &dispatch);
}

void launch_layer_norm(GpuCommands *commands, uint32_t row_count, const LayerNormArguments *arguments) {
    launch_rows(commands, (Kernel){.name = "layer_norm"}, arguments->width,
                (Dispatch){{row_count}, arguments, .argument_bytes = sizeof *arguments});
}

void launch_look_up(GpuCommands *commands, uint32_t row_count, const LookUpArguments *arguments) {
    launch_rows(commands, (Kernel){.name = "look_up", .constants = {LOOKUP_TAPS}}, arguments->width,
                (Dispatch){{row_count}, arguments, .argument_bytes = sizeof *arguments});
}

void launch_clamp(GpuCommands *commands, uint32_t row_count, const ClampArguments *arguments) {
    launch_rows(commands, (Kernel){.name = "clamp_rows"}, arguments->width,
                (Dispatch){{row_count}, arguments, .argument_bytes = sizeof *arguments});
}
