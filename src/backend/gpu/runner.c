#include "backend/gpu/runner.h"

#include "backend/gpu/device_lock.h"

#include <assert.h>
#include <string.h>

static void release_tables(Runner *runner) {
    gpu_release(runner->gpu, &runner->host_tables);
    gpu_release(runner->gpu, &runner->device_tables);
}

// A failure leaves the old tables, which still serve ordinary steps.
static bool allocate_tables(Runner *runner, size_t size, Error *error) {
    GpuMemory host, device;
    if (!gpu_allocate(runner->gpu, GPU_MEMORY_HOST, size, "a step's tables", &host, error)) return false;
    if (!gpu_allocate(runner->gpu, GPU_MEMORY_DEVICE, size, "a step's tables", &device, error)) {
        gpu_release(runner->gpu, &host);
        return false;
    }
    replays_forget_all(&runner->replays);
    release_tables(runner);
    runner->host_tables = host;
    runner->device_tables = device;
    return true;
}

static size_t feature_bytes(const ProgramFacts *facts) {
    return facts->features ? (size_t)rows_width(facts->features) * sizeof(float) : 0;
}

static size_t logit_bytes(const ProgramFacts *facts) {
    return (size_t)facts->vocabulary * sizeof(float);
}

static bool keep_on_device(Runner *runner, size_t size, GpuMemory *memory, Error *error) {
    return gpu_keep(runner->gpu, GPU_MEMORY_DEVICE, size, "a step's activations", &runner->kept_bytes, memory, error);
}

static bool keep_pinned(Runner *runner, size_t size, GpuMemory *memory, Error *error) {
    return gpu_keep(runner->gpu, GPU_MEMORY_HOST, size, "a step's results", NULL, memory, error);
}

bool runner_prepare(Runner *runner, const Workload *workload, Error *error) {
    runner->workload = workload;
    runner->encoder.gpu = runner->gpu;
    size_t logits = 0, features = 0, host_rows = 0, image_row = 0, samples = (size_t)workload->max_samples;
    int cuts = 0;
    for (int i = 0; i < PROGRAM_COUNT; i++) {
        const ProgramFacts *facts = &runner->facts[i];
        runner->facts[i] = step_program_facts(workload, &workload->programs[i]);
        logits = MAX(logits, logit_bytes(facts));
        features = MAX(features, feature_bytes(facts));
        host_rows = MAX(host_rows, facts->host_bytes);
        image_row = MAX(image_row, (size_t)facts->image_width * sizeof(float));
        cuts = MAX(cuts, facts->cut_count);
    }
    size_t key_weights = (size_t)(1 + workload->weighed_heads) * (size_t)workload->max_positions * sizeof(float);
    return replays_create(&runner->replays, 1 + cuts, error) &&
           keep_on_device(runner, samples * logits, &runner->logits, error) &&
           (!workload->weighed_heads || keep_on_device(runner, key_weights, &runner->key_weights, error)) &&
           keep_pinned(runner, samples * sizeof(Sampled), &runner->sampled, error) &&
           keep_pinned(runner, samples * features, &runner->features, error) &&
           keep_pinned(runner, host_rows, &runner->host_rows, error) &&
           keep_pinned(runner, (size_t)workload->max_rows * image_row, &runner->image_rows, error) &&
           allocate_tables(runner, step_tables_usual_bytes(workload, &runner->facts[PROGRAM_MAIN]), error);
}

void runner_destroy(Runner *runner) {
    assert(!runner->step && !runner->encoder.commands);
    replays_destroy(&runner->replays);
    release_tables(runner);
}

// Makes way for commands that come after all so far.
static bool continue_commands(Runner *runner, Error *error) {
    GpuCommands **commands = &runner->encoder.commands;
    if (*commands)
        runner->gpu->device->table->barrier(*commands);
    else
        *commands = gpu_begin(runner->gpu, GPU_QUEUE_COMPUTE, error);
    return *commands != NULL;
}

static bool submit_commands(Runner *runner, Error *error) {
    GpuCommands *commands = runner->encoder.commands;
    runner->encoder.commands = NULL;
    return !commands || gpu_submit(runner->gpu, commands, error);
}

static bool encode_copy(Runner *runner, GpuMemory to, GpuMemory from, Error *error) {
    if (!continue_commands(runner, error)) return false;
    runner->gpu->device->table->copy(runner->encoder.commands, to, from);
    return true;
}

// Ends a step's use of the device. What a failed step has started must end first, on every queue, since the next step
// reuses its memory. A loss of the device that shows only now is the error that matters.
static bool release_device(Runner *runner, bool ok, Error *error) {
    Error later;
    if (!ok) (void)submit_commands(runner, &later);
    if (!ok && !gpu_wait_all(runner->gpu, &later) && later.status == STATUS_DEVICE_LOST &&
        error->status != STATUS_DEVICE_LOST)
        *error = later;
    device_unlock(runner->device_index);
    return ok;
}

static bool send_tables(Runner *runner, const Step *step, DeviceStep *tables, Error *error) {
    const ProgramFacts *facts = &runner->facts[step->program];
    StepShape shape;
    if (!step_check(runner->workload, facts, step, &shape, error)) return false;
    TableWriter writer = {0};
    step_tables_write(&writer, runner->workload, facts, step, shape);
    if (writer.size > runner->device_tables.size && !allocate_tables(runner, 2 * writer.size, error)) return false;
    writer = (TableWriter){runner->host_tables.host, runner->device_tables.address, 0};
    *tables = step_tables_write(&writer, runner->workload, facts, step, shape);
    tables->sampled = (Sampled *)(uintptr_t)runner->sampled.address;
    tables->key_weights = (float *)(uintptr_t)runner->key_weights.address;
    return encode_copy(runner, gpu_memory_slice(runner->device_tables, 0, writer.size),
                       gpu_memory_slice(runner->host_tables, 0, writer.size), error);
}

// The ops between two that the runner makes itself.
typedef struct {
    const DeviceStep *step;
    int first_op, end_op;
} Section;

static GpuCommands *record_section(const Runner *runner, const Section *section, Error *error) {
    GpuDevice *device = runner->gpu->device;
    GpuEncoder encoder = {runner->gpu, device->table->begin(device, GPU_QUEUE_COMPUTE, true, error)};
    if (encoder.commands)
        runner->encoding->ops(runner->context, &encoder, section->step, section->first_op, section->end_op);
    return encoder.commands;
}

static void forget_section(GpuCommands **recorded) {
    (*recorded)->device->table->discard(*recorded);
    *recorded = NULL;
}

// Records the section, unless `*recorded` has it, and submits it.
static bool replay_section(Runner *runner, const Section *section, GpuCommands **recorded, Error *error) {
    if (!*recorded) *recorded = record_section(runner, section, error);
    if (!*recorded) return false;
    if (gpu_submit(runner->gpu, *recorded, error)) return true;
    forget_section(recorded);
    return false;
}

// A failure only leaves the shape without a recording. If the device is lost, the step's wait finds that out.
static void record_for_later(const Runner *runner, const DeviceStep *step, GpuCommands **recorded) {
    Error ignored;
    *recorded =
        record_section(runner, &(Section){step, 0, runner->workload->programs[step->shape.program].count}, &ignored);
    if (*recorded && !runner->gpu->device->table->end(*recorded, &ignored)) forget_section(recorded);
}

// `recorded` is where the section's commands are kept, or NULL if it is not to be replayed.
static bool run_section(Runner *runner, const Section *section, GpuCommands **recorded, Error *error) {
    if (section->first_op == section->end_op) return true;
    if (recorded) {
        if (!submit_commands(runner, error)) return false;
        uint64_t before = runner->gpu->latest[GPU_QUEUE_COMPUTE].serial;
        if (replay_section(runner, section, recorded, error)) return true;
        // A recording takes memory that the plan does not cover. Without it, plain commands give the same result,
        // provided that none of the section has run.
        if (runner->gpu->latest[GPU_QUEUE_COMPUTE].serial != before) return false;
    }
    if (!continue_commands(runner, error)) return false;
    runner->encoding->ops(runner->context, &runner->encoder, section->step, section->first_op, section->end_op);
    return true;
}

static bool call_host(Runner *runner, const Op *op, const Step *step, int row_count, Error *error) {
    const HostCall *call = &op->host;
    GpuMemory rows =
        call->reads || call->writes ? runner->encoding->rows_memory(call->rows, row_count) : (GpuMemory){0};
    GpuMemory pinned = gpu_memory_slice(runner->host_rows, 0, rows.size);
    if ((call->reads && !encode_copy(runner, pinned, rows, error)) || !submit_commands(runner, error) ||
        !gpu_wait(runner->gpu, GPU_QUEUE_COMPUTE, error))
        return false;
    // The function may run a step of another back end on this GPU.
    device_unlock(runner->device_index);
    bool ok = host_call_run(op, step, pinned.host, error);
    device_lock(runner->device_index);
    return ok && (!call->writes || encode_copy(runner, rows, pinned, error));
}

static bool has_image_values(const Span *span, int row) {
    return row < span->row_count && span->image_rows && span->image_rows[row].values;
}

// Copies the images' rows to their places in pinned memory, and returns whether there are any.
static bool gather_images(const Runner *runner, const Step *step) {
    size_t bytes = (size_t)runner->facts[step->program].image_width * sizeof(float), offset = 0;
    bool has_any = false;
    for (const Span *span = step->spans; bytes && span < step->spans + step->span_count; span++) {
        for (int row = 0; row < span->row_count; row++, offset += bytes) {
            if (!has_image_values(span, row)) continue;
            memcpy((char *)runner->image_rows.host + offset, span->image_rows[row].values, bytes);
            has_any = true;
        }
    }
    return has_any;
}

// Each run of images' rows is one copy.
static bool place_images(Runner *runner, const Step *step, const Rows *rows, Error *error) {
    size_t bytes = (size_t)runner->facts[step->program].image_width * sizeof(float);
    for (int i = 0, first_row = 0; i < step->span_count; first_row += step->spans[i++].row_count) {
        const Span *span = &step->spans[i];
        for (int first = 0, end = 0; first < span->row_count; first = ++end) {
            while (has_image_values(span, end)) end++;
            size_t offset = (size_t)(first_row + first) * bytes, size = (size_t)(end - first) * bytes;
            if (!size) continue;
            GpuMemory to = gpu_memory_slice(runner->encoding->rows_memory(rows, first_row + end), offset, size);
            if (!encode_copy(runner, to, gpu_memory_slice(runner->image_rows, offset, size), error)) return false;
        }
    }
    return true;
}

static bool fold(Runner *runner, const Op *op, int row_count, Error *error) {
    int patches = row_count * (rows_width(op->output) / rows_width(op->input));
    if (patches > runner->workload->max_rows)
        return FAIL(error, STATUS_INVALID, "%d rows cannot be folded from a step of at most %d", patches,
                    runner->workload->max_rows);
    return encode_copy(runner, runner->encoding->rows_memory(op->output, row_count),
                       runner->encoding->rows_memory(op->input, patches), error);
}

static bool ends_section(const Op *op, bool has_images) {
    return op->kind == OP_CALL_HOST || op->kind == OP_FOLD || (op->kind == OP_PLACE_IMAGES && has_images);
}

static bool run_between_sections(Runner *runner, const Step *step, const Op *op, int row_count, Error *error) {
    if (op->kind == OP_PLACE_IMAGES) return place_images(runner, step, op->output, error);
    return op->kind == OP_FOLD ? fold(runner, op, row_count, error) : call_host(runner, op, step, row_count, error);
}

// A step that runs only the head, or that places images, has the shape of an ordinary one, so it is never replayed. One
// that weighs keys has a new shape at each position.
static GpuCommands **find_replay(Runner *runner, const Step *step, StepShape shape, bool has_images) {
    bool only_decodes = shape.sample_count == shape.row_count || program_drafts(step->program);
    if (step->is_head_only || has_images || shape.weighed_keys || runner->forbids_replays ||
        shape.row_count > (only_decodes && !runner->brings_weights ? REPLAY_DECODE_ROWS_MAX : REPLAY_ROWS_MAX))
        return NULL;
    return replays_find(&runner->replays, shape);
}

static bool run_program(Runner *runner, const Step *asked, const DeviceStep *step, bool has_images,
                        GpuCommands **recorded, Error *error) {
    const Program *program = &runner->workload->programs[step->shape.program];
    Section section = {step, step_first_op(asked, program), step_first_op(asked, program)};
    for (int i = 0;; i++, section.first_op = ++section.end_op) {
        if (!runner->facts[step->shape.program].cut_count && !has_images) section.end_op = program->count;
        while (section.end_op < program->count && !ends_section(&program->ops[section.end_op], has_images))
            section.end_op++;
        if (!run_section(runner, &section, recorded ? recorded + i : NULL, error)) return false;
        if (section.end_op == program->count) return true;
        if (!run_between_sections(runner, asked, &program->ops[section.end_op], step->shape.row_count, error))
            return false;
    }
}

// Features come with every step of a drafter, so they go through pinned memory, and need no wait of their own.
static bool fetch_features(Runner *runner, const Step *step, Error *error) {
    const ProgramFacts *facts = &runner->facts[step->program];
    size_t fetched = 0;
    for (int i = 0, end_row = 0; facts->features && i < step->span_count; i++) {
        end_row += step->spans[i].row_count;
        GpuMemory rows = runner->encoding->rows_memory(facts->features, end_row);
        size_t size = (size_t)step->spans[i].sample_count * feature_bytes(facts);
        if (size && !encode_copy(runner, gpu_memory_slice(runner->features, fetched, size),
                                 gpu_memory_slice(rows, rows.size - size, size), error))
            return false;
        fetched += size;
    }
    return true;
}

// A recording can take longer than its step. So where the driver allows, that step is encoded as usual, and recorded
// while it runs.
bool runner_submit(Runner *runner, const Step *step, Error *error) {
    assert(!runner->step && !step->stage);
    device_lock(runner->device_index);
    DeviceStep tables;
    if (!send_tables(runner, step, &tables, error)) return release_device(runner, false, error);
    bool has_images = !step->is_head_only && gather_images(runner, step);
    GpuCommands **recorded = find_replay(runner, step, tables.shape, has_images);
    bool records_later =
        recorded && !*recorded && runner->gpu->device->table->end && !runner->facts[step->program].cut_count;
    if (!run_program(runner, step, &tables, has_images, records_later ? NULL : recorded, error) ||
        !fetch_features(runner, step, error) || !submit_commands(runner, error))
        return release_device(runner, false, error);
    if (records_later) record_for_later(runner, &tables, recorded);
    runner->step = step;
    return true;
}

static GpuMemory logits_of(const Runner *runner, const Step *step, int index) {
    size_t size = logit_bytes(&runner->facts[step->program]);
    return gpu_memory_slice(runner->logits, (size_t)index * size, size);
}

static bool read_if_wanted(const Runner *runner, GpuMemory from, float *to, Error *error) {
    return !to || runner->gpu->device->table->read(runner->gpu->device, from, to, error);
}

bool runner_wait(Runner *runner, Error *error) {
    const Step *step = runner->step;
    assert(step);
    runner->step = NULL;
    if (!release_device(runner, gpu_wait(runner->gpu, GPU_QUEUE_COMPUTE, error), error)) return false;
    size_t features = feature_bytes(&runner->facts[step->program]);
    for (int i = 0; i < step->sample_count; i++) {
        const Sample *sample = &step->samples[i];
        step->sampled[i] = ((const Sampled *)runner->sampled.host)[i];
        if (sample->features) memcpy(sample->features, (const char *)runner->features.host + i * features, features);
        if (!read_if_wanted(runner, logits_of(runner, step, i), sample->raw_logits, error)) return false;
    }
    size_t weight_bytes = (size_t)(step->spans->first_position + 1) * sizeof(float);
    return read_if_wanted(runner, gpu_memory_slice(runner->key_weights, 0, weight_bytes), step->key_weights, error);
}

static int position_of_sample(const Step *step, int index) {
    const Span *span = step->spans;
    for (; index >= span->sample_count; span++) index -= span->sample_count;
    return span->first_position + span->row_count - span->sample_count + index;
}

// The sample gets the tables of a step of its own, with one row at its position.
bool runner_resample(Runner *runner, const Step *step, int index, Error *error) {
    assert(!runner->step);
    int32_t token = 0;
    Span span = {
        .tokens = &token, .row_count = 1, .first_position = position_of_sample(step, index), .sample_count = 1};
    Step single = {
        .spans = &span, .span_count = 1, .samples = step->samples + index, .sample_count = 1, .program = step->program};
    GpuMemory logits = logits_of(runner, step, index);
    DeviceStep tables;
    device_lock(runner->device_index);
    bool ok = send_tables(runner, &single, &tables, error) && continue_commands(runner, error);
    if (ok) runner->encoding->resample(runner->context, &runner->encoder, &tables, logits);
    ok = ok && submit_commands(runner, error) && gpu_wait(runner->gpu, GPU_QUEUE_COMPUTE, error);
    if (!release_device(runner, ok, error)) return false;
    step->sampled[index] = *(const Sampled *)runner->sampled.host;
    return read_if_wanted(runner, logits, step->samples[index].raw_logits, error);
}
