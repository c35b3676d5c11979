#include "backend/portable/backend/compile_ahead.h"

#include "backend/portable/backend/encoding.h"
#include "base/log.h"
#include "base/os/clock.h"
#include "base/os/host.h"
#include "base/os/parallel.h"

#include <stdatomic.h>

#define PROGRESS_SECONDS 2.0

enum {
    COMPILERS_MAX = 8, // each may take a hundred MiB meanwhile
    SHORT_SPAN_ROWS = TENTATIVE_ROWS_MAX + 1,
};

// Stands in for the device while steps are encoded, and only lists the kernels that they launch.
typedef struct {
    PortableDevice device;
    Buffer kernels; // Kernel items, all different
    Arena names;
} Survey;

static const Pipeline *list_kernel(PortableDevice *device, const Kernel *kernel, Error *error) {
    (void)error;
    Buffer *kernels = &((Survey *)device)->kernels;
    for (size_t i = 0; i < BUFFER_COUNT(kernels, Kernel); i++)
        if (kernel_equal(&BUFFER_ITEMS(kernels, Kernel)[i], kernel)) return NULL;
    Kernel copy = *kernel;
    copy.name = arena_str(&((Survey *)device)->names, str_from(kernel->name)).data;
    if (copy.name) buffer_append(kernels, &copy, sizeof copy);
    return NULL; // so nothing is dispatched
}

static void skip_copy(GpuCommands *commands, GpuMemory to, GpuMemory from) {
    (void)commands, (void)to, (void)from;
}

static void skip_fill(GpuCommands *commands, GpuMemory memory, uint8_t byte) {
    (void)commands, (void)memory, (void)byte;
}

static void skip_barrier(GpuCommands *commands) {
    (void)commands;
}

static void survey_step(Portable *portable, Survey *survey, StepShape shape) {
    const Workload *workload = &portable->backend.workload;
    if (!workload->max_samples) shape.sample_count = 0;
    if (shape.span_count > workload->max_spans || shape.sample_count > workload->max_samples ||
        shape.longest_span > workload->max_positions ||
        (program_drafts((ProgramKind)shape.program) && shape.longest_span > SHORT_SPAN_ROWS))
        return;
    // The encoders ask of the table of rows only whether there is one.
    static const DeviceRow row;
    GpuCommands commands = {.device = &survey->device.gpu};
    portable_encode_ops(portable, &(GpuEncoder){.commands = &commands},
                        &(DeviceStep){shape, .rows = &row, .position_limit = shape.longest_span}, 0,
                        workload->programs[shape.program].count);
}

// A prefill, replies side by side, and a reply with drafts.
static void survey_rows(Portable *portable, Survey *survey, int program, int rows) {
    survey_step(portable, survey, (StepShape){rows, 1, 1, rows, rows, .program = program});
    survey_step(portable, survey, (StepShape){rows, rows, rows, 1, 1, .program = program});
    int longest = MIN(rows, SHORT_SPAN_ROWS);
    survey_step(portable, survey,
                (StepShape){rows, CEIL_DIV(rows, longest), rows, longest, longest, program, .uses_journal = true});
}

typedef struct {
    PortableDevice *device;
    const Kernel *kernels;
    size_t count;
    atomic_size_t next;
    _Atomic double progress_time;
} Compilation;

static bool compile_some(void *context, size_t thread, Error *error) {
    (void)thread;
    Compilation *work = context;
    for (size_t i; (i = work->next++) < work->count;) {
        double now = clock_seconds(), due = work->progress_time;
        if (now >= due && atomic_compare_exchange_strong(&work->progress_time, &due, now + PROGRESS_SECONDS))
            log_progress("compiling the model's kernels for %s: %zu of %zu", work->device->gpu.name, i, work->count);
        if (!work->device->table->pipeline(work->device, &work->kernels[i], error)) return false;
    }
    return true;
}

void portable_compile_ahead(Portable *portable) {
    static const GpuDeviceTable gpu_table = {.copy = skip_copy, .fill = skip_fill, .barrier = skip_barrier};
    static const PortableTable table = {.pipeline = list_kernel};
    PortableDevice *device = (PortableDevice *)portable->backend.gpu.device;
    Survey survey = {.device = *device};
    survey.device.gpu.table = &gpu_table;
    survey.device.table = &table;
    for (int program = 0; program < PROGRAM_COUNT; program++) {
        int max_rows = workload_step_rows(&portable->backend.workload, (ProgramKind)program);
        if (!portable->backend.workload.programs[program].count) continue;
        for (int rows = 1; rows < max_rows; rows += MAX(rows / 4, 1)) survey_rows(portable, &survey, program, rows);
        survey_rows(portable, &survey, program, max_rows);
    }

    Compilation work = {device, BUFFER_ITEMS(&survey.kernels, Kernel), BUFFER_COUNT(&survey.kernels, Kernel), 0,
                        clock_seconds() + PROGRESS_SECONDS};
    Error error;
    if (!parallel_for(COMPILERS_MAX, compile_some, &work, &error))
        log_warning("some steps will fail on %s, unless --kernels names another set: %s", device->gpu.name,
                    error.message);
    buffer_free(&survey.kernels);
    arena_free(&survey.names);
    host_trim_heap(); // compilers leave much behind
}
