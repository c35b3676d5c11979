#include "engine/encode/encoder_setup.h"

#include "base/log.h"
#include "base/os/host.h"

enum {
    STEP_ROWS_MIN = 1024,
    STEP_ROWS_MAX = 4096,
    THREAD_ROWS = 256,        // with so many, a thread multiplies the rows that it has itself prepared
    USUAL_CONTEXT_MAX = 8192, // a step holds a whole input's activations, so a longer one has to be asked for
};

static int step_rows(const EngineOptions *options, const DeviceFacts *device) {
    if (options->prefill_chunk > 0) return MIN(options->prefill_chunk, ENGINE_CHUNK_MAX);
    int rows = device->is_device ? device->preferred_rows : THREAD_ROWS * device->threads;
    return MIN(MAX(rows, STEP_ROWS_MIN), STEP_ROWS_MAX);
}

// The CPU is the last of `devices`. One --context serves all of a server's models, so here it is only an upper limit.
static bool estimate(const Checkpoint *checkpoint, const EngineOptions *options, Devices *devices, ModelInfo *info,
                     ModelSizes *sizes, Error *error) {
    if (!encoder_describe(checkpoint, options->quantization, info, error) ||
        !devices_probe(&options->backend, false, devices, error))
        return false;
    if (devices->items[devices->count - 1].is_device && !devices_add_cpu(&options->backend, devices, error))
        return false;
    info->context = MIN(info->context, options->context ? options->context : USUAL_CONTEXT_MAX);
    *sizes = sizes_estimate_encoder(info, devices, MAX(info->context, step_rows(options, devices->items)));
    return true;
}

bool encoder_setup_estimate(const Checkpoint *checkpoint, const EngineOptions *options, ModelInfo *info,
                            ModelSizes *sizes, Error *error) {
    Devices devices;
    return estimate(checkpoint, options, &devices, info, sizes, error);
}

bool encoder_setup_load(LoadedEncoder *loaded, const Checkpoint *checkpoint, const EngineOptions *options,
                        EngineInfo *info, Error *error) {
    Devices devices;
    ModelSizes sizes;
    if (!estimate(checkpoint, options, &devices, &info->model, &sizes, error) ||
        !plan_memory(&sizes, false, options->memory, plan_least_context(0, &info->model), &info->plan, error))
        return false;
    const DeviceFacts *device = &info->plan.sizes.parts->device;
    if (devices.items[0].is_device && !device->is_device)
        log_info("the encoder will run on the CPU, since %s has %s", devices.items[0].name,
                 sizes.on_device ? "too little room for it" : "no kernels for heads of its size");
    loaded->backend = devices_open(&options->backend, &devices, device->is_device ? 0 : devices.count - 1, error);
    if (!loaded->backend) return false;

    host_trim_heap(); // reading a tokenizer leaves much behind
    EncoderLimits limits = {info->plan.sizes.encoder.rows, options->quantization, options->loaded_bytes};
    loaded->encoder = encoder_load(checkpoint, loaded->backend, &limits, error);
    if (!loaded->encoder || !checkpoint_check_unchanged(checkpoint, error)) return false;
    sizes_measure_encoder(&info->plan.sizes, loaded->backend);
    info->context = info->plan.longest_context;
    info->prefill_chunk = MIN(step_rows(options, device), limits.max_rows);
    info->parallel = ENCODER_INPUTS_MAX;
    info->backend_description = loaded->backend->description;
    info->arithmetic_id = loaded->backend->arithmetic_id;
    return true;
}

void encoder_setup_unload(LoadedEncoder *loaded) {
    if (loaded->backend) loaded->backend->table->destroy(loaded->backend);
    encoder_destroy(loaded->encoder);
}
