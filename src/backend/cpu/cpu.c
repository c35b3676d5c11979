#include "backend/cpu/cpu.h"

#include "backend/cpu/experts/experts.h"
#include "backend/cpu/ops/attention.h"
#include "backend/cpu/ops/head.h"
#include "backend/cpu/ops/recurrent.h"
#include "backend/cpu/ops/rows.h"
#include "backend/cpu/prepare.h"
#include "backend/cpu/run.h"
#include "backend/cpu/weights/matrix.h"
#include "backend/program/side_state.h"
#include "base/os/host.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

// Changes with anything that changes a result's bits or a slab's layout.
#define ARITHMETIC_ID "cpu-1"

#define UNUSED __attribute__((unused))

enum { THREADS_MAX = 1024 };

static Matrix *matrix_create(Backend *backend, const Tensor *tensor, Error *error) {
    Cpu *cpu = (Cpu *)backend;
    return matrix_repack(tensor, cpu->kernels->panel_outputs, &cpu->weights, cpu->pool, error);
}

static Vector *vector_create(Backend *backend, const float *values, size_t count, Error *error) {
    Cpu *cpu = (Cpu *)backend;
    Vector *vector = region_alloc(&cpu->weights, sizeof *vector, error);
    if (!vector) return NULL;
    vector->count = count;
    vector->values = region_alloc(&cpu->weights, ROUND_UP(count, PANEL_OUTPUTS_MAX) * sizeof *values, error);
    if (!vector->values) return NULL;
    if (count) memcpy(vector->values, values, count * sizeof *values);
    return vector;
}

static Rows *rows_create(Backend *backend, RowsRole role, int width, Error *error) {
    Cpu *cpu = (Cpu *)backend;
    Rows *rows = region_alloc(&cpu->sparse, sizeof *rows, error);
    if (!rows) return NULL;
    *rows = (Rows){.role = role, .width = width, .stride = row_stride(width), .older = cpu->newest_rows};
    cpu->newest_rows = rows;
    return rows;
}

static Experts *experts_create(Backend *backend, const ExpertWeights *weights, Error *error) {
    return cpu_experts_create((Cpu *)backend, weights, error);
}

static bool prepare(Backend *backend, const Workload *workload, Error *error) {
    return cpu_prepare((Cpu *)backend, workload, error);
}

static bool run(Backend *backend, const Step *step, Error *error) {
    Cpu *cpu = (Cpu *)backend;
    const Workload *workload = &cpu->workload;
    if (step->row_count > workload->max_rows || step->span_count > workload->max_spans ||
        step->sample_count > workload->max_samples)
        return FAIL(error, STATUS_TOO_LARGE,
                    "a step of %d rows, %d spans and %d samples is over the limit of %d, %d and %d", step->row_count,
                    step->span_count, step->sample_count, workload->max_rows, workload->max_spans,
                    workload->max_samples);
    for (int span = 0, row = 0; span < step->span_count; span++) {
        cpu->span_first_rows[span] = row;
        for (int i = 0; i < step->spans[span].row_count; i++) cpu->row_spans[row++] = span;
    }
    return cpu_run_program(cpu, step, error);
}

static bool resample(Backend *backend, const Step *step, int index, UNUSED Error *error) {
    cpu_resample((Cpu *)backend, step, index);
    return true;
}

static size_t slab_drafter_bytes(const Backend *backend, SlabKind kind) {
    const Workload *workload = &((const Cpu *)backend)->workload;
    if (kind == SLAB_JOURNAL || kind == SLAB_WINDOW) return 0;
    return (kind == SLAB_PAGE ? cpu_drafter_page_bytes(workload) : cpu_ring_bytes(workload)) +
           side_state_bytes(workload, kind, true);
}

static size_t slab_bytes(const Backend *backend, SlabKind kind) {
    const Workload *workload = &((const Cpu *)backend)->workload;
    if (kind == SLAB_JOURNAL) return cpu_journal_bytes(workload);
    if (kind == SLAB_WINDOW) return cpu_window_page_bytes(workload);
    return (kind == SLAB_PAGE ? cpu_page_bytes((const Cpu *)backend) : cpu_state_bytes(workload)) +
           side_state_bytes(workload, kind, false) + slab_drafter_bytes(backend, kind);
}

static Slab *slab_create(Backend *backend, SlabKind kind, Error *error) {
    Slab *slab = malloc(sizeof *slab);
    if (!slab) return FAIL_NULL(error, STATUS_NO_MEMORY, "out of memory");
    slab->size = slab_bytes(backend, kind);
    slab->bytes = pages_map(slab->size, true, error);
    if (!slab->bytes) {
        free(slab);
        return NULL;
    }
    ((Cpu *)backend)->slab_bytes += slab->size;
    return slab;
}

static void slab_destroy(Backend *backend, Slab *slab) {
    if (!slab) return;
    ((Cpu *)backend)->slab_bytes -= slab->size;
    pages_unmap(slab->bytes, slab->size);
    free(slab);
}

static bool slab_copy(UNUSED Backend *backend, Slab *to, const Slab *from, UNUSED Error *error) {
    memcpy(to->bytes, from->bytes, from->size);
    return true;
}

static void *host_create(UNUSED Backend *backend, size_t size, Error *error) {
    return pages_map(size, true, error);
}

static void host_destroy(UNUSED Backend *backend, void *host, size_t size) {
    pages_unmap(host, size);
}

static bool slab_save(UNUSED Backend *backend, const Slab *slab, void *host, UNUSED Error *error) {
    memcpy(host, slab->bytes, slab->size);
    return true;
}

static bool slab_load(UNUSED Backend *backend, Slab *slab, const void *host, UNUSED Error *error) {
    memcpy(slab->bytes, host, slab->size);
    return true;
}

static bool slab_exchange(Backend *backend, Slab *slab, void *host, bool to_host, Error *error) {
    return to_host ? slab_save(backend, slab, host, error) : slab_load(backend, slab, host, error);
}

// A transfer is done by the time that its call returns.
static bool transfers_wait(UNUSED Backend *backend, UNUSED Error *error) {
    return true;
}

static BackendMemory memory(const Backend *backend) {
    const Cpu *cpu = (const Cpu *)backend;
    BackendMemory use = {
        .weights = cpu->weights.used + cpu->expert_files.arena.reserved,
        .expert_cache = cpu->stream ? stream_bytes(cpu->stream) : 0,
        .scratch = cpu->activations.used + cpu->sparse.used,
        .slabs = cpu->slab_bytes,
    };
    use.available =
        cpu->memory_limit - MIN(use.weights + use.expert_cache + use.scratch + use.slabs, cpu->memory_limit);
    return use;
}

static ExpertTraffic expert_traffic(const Backend *backend) {
    const Stream *stream = ((const Cpu *)backend)->stream;
    return stream ? stream_traffic(stream) : (ExpertTraffic){0};
}

static void destroy(Backend *backend) {
    Cpu *cpu = (Cpu *)backend;
    stream_destroy(cpu->stream);
    expert_files_close(&cpu->expert_files);
    pool_destroy(cpu->pool);
    region_free(&cpu->weights);
    region_free(&cpu->activations);
    region_free(&cpu->sparse);
    free(cpu);
}

static const BackendTable table = {
    .matrix_create = matrix_create,
    .vector_create = vector_create,
    .rows_create = rows_create,
    .experts_create = experts_create,
    .prepare = prepare,
    .submit = run,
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
    .destroy = destroy,
};

Backend *cpu_backend_open(const BackendOptions *options, Error *error) {
    const Kernels *kernels = kernels_choose(options->kernels, error);
    if (!kernels) return NULL;
    if (options->threads < 0 || options->threads > THREADS_MAX)
        return FAIL_NULL(error, STATUS_INVALID, "cannot use %d threads: the limit is %d", options->threads,
                         THREADS_MAX);
    Cpu *cpu = malloc(sizeof *cpu);
    if (!cpu) return FAIL_NULL(error, STATUS_NO_MEMORY, "out of memory");
    *cpu = (Cpu){
        .backend = {.table = &table, .preferred_rows = MATMUL_ROWS_MAX},
        .kernels = kernels,
        .thread_count = options->threads ? options->threads : host_core_count(),
        .reads = kernels_read_pattern(),
        .kv_type = options->kv_type,
        .memory_limit = host_memory_bytes(),
        .weights = {.huge = true},
        .activations = {.huge = true},
    };
    snprintf(cpu->backend.arithmetic_id, sizeof cpu->backend.arithmetic_id,
             cpu->kv_type == KV_F16 ? ARITHMETIC_ID : ARITHMETIC_ID "-%s", kv_type_name(cpu->kv_type));
    snprintf(cpu->backend.description, sizeof cpu->backend.description, "CPU, %s, %d thread%s", kernels->title,
             cpu->thread_count, cpu->thread_count == 1 ? "" : "s");
    cpu->backend.threads = cpu->thread_count;
    cpu->pool = pool_create(cpu->thread_count, error);
    if (!cpu->pool) {
        free(cpu);
        return NULL;
    }
    return &cpu->backend;
}
