#include "backend/gpu/gpu_backend.h"

#include "backend/bandwidth.h"
#include "backend/gpu/op_limits.h"
#include "base/os/clock.h"
#include "base/os/host.h"

#include <stdlib.h>

enum { BANDWIDTH_COPIES = 16 }; // in a trial, so that the wait for the last one counts for little

static GpuBackend *own(Backend *backend) {
    return (GpuBackend *)backend;
}

static void choose_spill(Backend *backend, int share) {
    own(backend)->spill.share = share;
}

static Matrix *matrix_create(Backend *backend, const Tensor *tensor, Error *error) {
    return own(backend)->kernels->matrix_create(own(backend), tensor, error);
}

static Vector *vector_create(Backend *backend, const float *values, size_t count, Error *error) {
    return own(backend)->kernels->vector_create(own(backend), values, count, error);
}

static Rows *rows_create(Backend *backend, RowsRole role, int width, Error *error) {
    return own(backend)->kernels->rows_create(own(backend), role, width, error);
}

static Experts *experts_create(Backend *backend, const ExpertWeights *weights, Error *error) {
    return own(backend)->kernels->experts_create(own(backend), weights, error);
}

bool gpu_backend_scratch(GpuBackend *backend, size_t size, GpuMemory *memory, Error *error) {
    return gpu_keep(&backend->gpu, GPU_MEMORY_DEVICE, size, "a step's activations", &backend->scratch_bytes, memory,
                    error);
}

static bool prepare(Backend *base, const Workload *workload, Error *error) {
    GpuBackend *backend = own(base);
    backend->workload = *workload;
    backend->runner.brings_weights = backend->experts.layers || backend->spill.host_bytes;
    upload_release_buffers(&backend->uploader);
    return gpu_check_ops(workload, error) && runner_prepare(&backend->runner, &backend->workload, error) &&
           expert_stream_prepare(&backend->experts, workload->expert_cache_bytes, &backend->scratch_bytes, error) &&
           backend->kernels->prepare(backend, &backend->slabs.sizes, error) &&
           spill_prepare(&backend->spill, &backend->scratch_bytes, error) &&
           gpu_wait(&backend->gpu, GPU_QUEUE_COMPUTE, error);
}

static bool submit(Backend *backend, const Step *step, Error *error) {
    if (step->key_weights && own(backend)->kv_type != KV_F16)
        return FAIL(error, STATUS_INVALID, "key weights need f16 KV");
    mail_server_open(&own(backend)->mail);
    bool ok = runner_submit(&own(backend)->runner, step, error);
    if (!ok) mail_server_close(&own(backend)->mail);
    return ok;
}

static bool wait_for_step(Backend *backend, Error *error) {
    bool ok = runner_wait(&own(backend)->runner, error);
    mail_server_close(&own(backend)->mail);
    return ok;
}

static bool resample(Backend *backend, const Step *step, int index, Error *error) {
    return runner_resample(&own(backend)->runner, step, index, error);
}

static size_t slab_bytes(const Backend *backend, SlabKind kind) {
    return ((const GpuBackend *)backend)->slabs.sizes.bytes[kind];
}

static size_t slab_drafter_bytes(const Backend *backend, SlabKind kind) {
    return ((const GpuBackend *)backend)->slabs.sizes.drafter_bytes[kind];
}

static Slab *slab_create(Backend *backend, SlabKind kind, Error *error) {
    return slabs_create(&own(backend)->slabs, kind, error);
}

static void slab_destroy(Backend *backend, Slab *slab) {
    slabs_destroy(&own(backend)->slabs, slab);
}

static bool slab_copy(Backend *backend, Slab *to, const Slab *from, Error *error) {
    return slabs_copy(&own(backend)->slabs, to, from, error);
}

static void *host_create(Backend *backend, size_t size, Error *error) {
    return slabs_host_create(&own(backend)->slabs, size, error);
}

static void host_destroy(Backend *backend, void *host, size_t size) {
    (void)size;
    slabs_host_destroy(&own(backend)->slabs, host);
}

static bool slab_save(Backend *backend, const Slab *slab, void *host, Error *error) {
    return slabs_save(&own(backend)->slabs, slab, host, error);
}

static bool slab_load(Backend *backend, Slab *slab, const void *host, Error *error) {
    return slabs_load(&own(backend)->slabs, slab, host, error);
}

static bool transfers_wait(Backend *backend, Error *error) {
    return gpu_wait_all(&own(backend)->gpu, error);
}

static bool slab_exchange(Backend *backend, Slab *slab, void *host, bool to_host, Error *error) {
    return slabs_exchange(&own(backend)->slabs, slab, host, to_host, error);
}

// Where the device shares the host's memory, only the host knows what other programs have left of it, and a tenth of
// that stays theirs. A driver's own figure, such as Metal's recommended working set, has its margin already.
static size_t available_bytes(GpuDevice *device) {
    size_t bytes = device->table->available_bytes(device);
    size_t on_host = device->shares_host_memory ? host_available_bytes() / 10 * 9 : SIZE_MAX;
    return MIN(bytes, on_host);
}

static BackendMemory memory(const Backend *base) {
    const GpuBackend *backend = (const GpuBackend *)base;
    const Runner *runner = &backend->runner;
    return (BackendMemory){.weights = backend->uploader.bytes,
                           .expert_cache = backend->experts.cache_bytes,
                           .scratch = backend->scratch_bytes + runner->kept_bytes + runner->device_tables.size,
                           .slabs = backend->slabs.bytes,
                           .host = runner->host_rows.size + runner->image_rows.size + backend->experts.host_bytes +
                                   backend->spill.host_bytes + backend->host_bytes,
                           .available = available_bytes(backend->gpu.device)};
}

static ExpertTraffic expert_traffic(const Backend *backend) {
    return expert_stream_traffic(&((const GpuBackend *)backend)->experts);
}

static bool hot_experts_save(Backend *backend, Buffer *bytes, Error *error) {
    return expert_stream_save_ages(&own(backend)->experts, bytes, error);
}

static bool hot_experts_load(Backend *backend, Str bytes, Error *error) {
    return expert_stream_load_ages(&own(backend)->experts, bytes, error);
}

static bool time_copies(Gpu *gpu, GpuMemory memory, double *rate, Error *error) {
    size_t half = memory.size / 2;
    double start = clock_seconds();
    GpuCommands *commands = gpu_begin(gpu, GPU_QUEUE_COMPUTE, error);
    if (!commands) return false;
    for (int i = 0; i < BANDWIDTH_COPIES; i++) {
        gpu->device->table->copy(commands, gpu_memory_slice(memory, half, half), gpu_memory_slice(memory, 0, half));
        gpu->device->table->barrier(commands);
    }
    if (!gpu_submit(gpu, commands, error) || !gpu_wait(gpu, GPU_QUEUE_COMPUTE, error)) return false;
    *rate = (double)(BANDWIDTH_COPIES * memory.size) / (clock_seconds() - start);
    return true;
}

static bool measure_bandwidth(Backend *backend, double *bandwidth, Error *error) {
    Gpu *gpu = &own(backend)->gpu;
    GpuMemory memory;
    bool ok = gpu_allocate(gpu, GPU_MEMORY_DEVICE, BANDWIDTH_BYTES, "the test of bandwidth", &memory, error);
    *bandwidth = 0;
    for (int trial = 0; ok && trial < BANDWIDTH_TRIALS; trial++) {
        double rate = 0;
        ok = time_copies(gpu, memory, &rate, error);
        *bandwidth = MAX(*bandwidth, rate);
    }
    gpu_release(gpu, &memory);
    return ok;
}

// Pinned memory may be released only once no queue uses it.
static void destroy(Backend *base) {
    GpuBackend *backend = own(base);
    Error ignored; // whoever needed that work has heard of its failure
    (void)gpu_wait_all(&backend->gpu, &ignored);
    mail_server_stop(&backend->mail);
    runner_destroy(&backend->runner);
    if (backend->kernels->destroy) backend->kernels->destroy(backend);
    slabs_close(&backend->slabs);
    upload_release_buffers(&backend->uploader);
    gpu_close(&backend->gpu);
    free(backend);
}

static const BackendTable table = {
    .choose_spill = choose_spill,
    .matrix_create = matrix_create,
    .vector_create = vector_create,
    .rows_create = rows_create,
    .experts_create = experts_create,
    .prepare = prepare,
    .submit = submit,
    .wait = wait_for_step,
    .resample = resample,
    .slab_bytes = slab_bytes,
    .slab_drafter_bytes = slab_drafter_bytes,
    .slab_create = slab_create,
    .slab_destroy = slab_destroy,
    .slab_copy = slab_copy,
    .host_create = host_create,
    .host_destroy = host_destroy,
    .slab_save = slab_save,
    .slab_load = slab_load,
    .transfers_wait = transfers_wait,
    .slab_exchange = slab_exchange,
    .memory = memory,
    .expert_traffic = expert_traffic,
    .hot_experts_save = hot_experts_save,
    .hot_experts_load = hot_experts_load,
    .measure_bandwidth = measure_bandwidth,
    .destroy = destroy,
};

GpuBackend *gpu_backend_create(size_t size, GpuDevice *device, int device_index, const GpuKernels *kernels,
                               const BackendOptions *options, Error *error) {
    GpuBackend *backend = calloc(1, size);
    if (!backend) {
        device->table->close(device);
        return FAIL_NULL(error, STATUS_NO_MEMORY, "out of memory");
    }
    Gpu *gpu = &backend->gpu;
    int threads = options->threads > 0 ? options->threads : host_core_count();
    *backend = (GpuBackend){
        .base = {.table = &table, .is_device = true, .shares_host_memory = device->shares_host_memory},
        .kernels = kernels,
        .kv_type = options->kv_type,
        .gpu = {.device = device},
        .uploader = {.gpu = gpu, .thread_count = MIN(threads, UPLOAD_THREADS_MAX)},
        .slabs = {.gpu = gpu},
        .experts = {.gpu = gpu},
        .spill = {.gpu = gpu},
        .runner = {.gpu = gpu, .device_index = device_index, .encoding = &kernels->encoding, .context = backend},
    };
    return backend;
}
