#include "backend/split/split.h"

#include "backend/split/partition.h"
#include "backend/split/slabs.h"

#include <stdio.h>
#include <stdlib.h>

static void *allocate(Backend *backend, size_t size, Error *error) {
    void *memory = arena_alloc(&((Split *)backend)->arena, size);
    return memory ? memory : FAIL_NULL(error, STATUS_NO_MEMORY, "out of memory");
}

static void choose_part(Backend *backend, int part) {
    ((Split *)backend)->chosen_part = part;
}

static SplitPart *chosen_part(Backend *backend) {
    Split *split = (Split *)backend;
    return &split->parts[split->chosen_part];
}

static SplitWeights *stand_for(Backend *backend, const void *real, Error *error) {
    SplitWeights *weights = real ? allocate(backend, sizeof *weights, error) : NULL;
    if (weights) *weights = (SplitWeights){.real = real, .part = chosen_part(backend)->index};
    return weights;
}

static Matrix *matrix_create(Backend *backend, const Tensor *tensor, Error *error) {
    Backend *part = chosen_part(backend)->backend;
    SplitWeights *matrix = stand_for(backend, part->table->matrix_create(part, tensor, error), error);
    if (matrix) matrix->shape.matrix = matrix_shape(matrix->real);
    return (Matrix *)matrix;
}

static Experts *experts_create(Backend *backend, const ExpertWeights *weights, Error *error) {
    SplitPart *part = chosen_part(backend);
    part->streams |= weights->streams;
    SplitWeights *experts =
        stand_for(backend, part->backend->table->experts_create(part->backend, weights, error), error);
    if (experts) experts->shape.experts = experts_shape(experts->real);
    return (Experts *)experts;
}

static Vector *vector_create(Backend *backend, const float *values, size_t count, Error *error) {
    SplitVector *vector = allocate(backend, sizeof *vector, error);
    if (!vector) return NULL;
    vector->values = arena_copy(&((Split *)backend)->vector_values, values, count * sizeof *values);
    vector->count = count;
    return vector->values ? (Vector *)vector : FAIL_NULL(error, STATUS_NO_MEMORY, "out of memory");
}

static Rows *rows_create(Backend *backend, RowsRole role, int width, Error *error) {
    Split *split = (Split *)backend;
    SplitRows *rows = allocate(backend, sizeof *rows, error);
    if (!rows) return NULL;
    *rows = (SplitRows){.split = split, .role = role, .width = width};
    return (Rows *)rows;
}

// Only the main part samples.
static Workload part_limits(const Workload *whole, const SplitPart *part) {
    return (Workload){
        .max_rows = whole->max_rows,
        .max_spans = whole->max_spans,
        .max_samples = part->index == MAIN_PART ? whole->max_samples : 1,
        .max_positions = whole->max_positions,
        .expert_cache_bytes = part->streams ? whole->expert_cache_bytes : 0,
    };
}

static bool prepare(Backend *backend, const Workload *workload, Error *error) {
    Split *split = (Split *)backend;
    SplitPart *end = split->parts + backend->part_count;
    split->workload = *workload;
    for (SplitPart *part = split->parts; part < end; part++) part->workload = part_limits(workload, part);
    if (!split_partition(split, error)) return false;
    arena_free(&split->vector_values);
    for (SplitPart *part = split->parts; part < end; part++) {
        if (!part->backend->table->prepare(part->backend, &part->workload, error) ||
            !split_prepare_slabs(split, part, error))
            return false;
    }
    return true;
}

// The parts check each step themselves. This checks only the limits that the split's own tables are sized by, since
// those are written first.
static bool check_step(const Workload *workload, const Step *step, Error *error) {
    if (step->span_count > workload->max_spans || step->row_count > workload->max_rows)
        return FAIL(error, STATUS_TOO_LARGE, "a step of %d rows and %d spans is over the limit of %d and %d",
                    step->row_count, step->span_count, workload->max_rows, workload->max_spans);
    for (const Span *span = step->spans; span < step->spans + step->span_count; span++)
        if (span->first_position > ROUND_UP(workload->max_positions, PAGE_TOKENS) - span->row_count)
            return FAIL(error, STATUS_INVALID, "%d rows at position %d do not fit in a context of %d", span->row_count,
                        span->first_position, workload->max_positions);
    return true;
}

static bool submit(Backend *backend, const Step *step, Error *error) {
    Split *split = (Split *)backend;
    if (!check_step(&split->workload, step, error)) return false;
    split->row_count = step->row_count;
    for (int i = 0; i < (program_drafts(step->program) ? 1 : backend->part_count); i++)
        split_translate_step(split, step, &split->parts[i]);
    SplitPart *part = &split->parts[MAIN_PART];
    return part->backend->table->submit(part->backend, &part->step, error);
}

// The other parts have run within the main part's host calls.
static bool wait_for_step(Backend *backend, Error *error) {
    return backend_wait(backend->parts[MAIN_PART], error);
}

// A sample reads no slab.
static bool resample(Backend *backend, const Step *step, int index, Error *error) {
    return backend->parts[MAIN_PART]->table->resample(backend->parts[MAIN_PART], step, index, error);
}

static size_t slab_drafter_bytes(const Backend *backend, SlabKind kind) {
    return backend->parts[MAIN_PART]->table->slab_drafter_bytes(backend->parts[MAIN_PART], kind);
}

// What one GPU has pinned serves them all.
static void *host_create(Backend *backend, size_t size, Error *error) {
    return backend->parts[MAIN_PART]->table->host_create(backend->parts[MAIN_PART], size, error);
}

static void host_destroy(Backend *backend, void *host, size_t size) {
    backend->parts[MAIN_PART]->table->host_destroy(backend->parts[MAIN_PART], host, size);
}

static BackendMemory memory(const Backend *backend) {
    BackendMemory all = {.host = ((const Split *)backend)->arena.reserved};
    for (int i = 0; i < backend->part_count; i++) {
        BackendMemory own = backend->parts[i]->table->memory(backend->parts[i]);
        all.weights += own.weights;
        all.expert_cache += own.expert_cache;
        all.scratch += own.scratch;
        all.slabs += own.slabs;
        all.host += own.host;
        all.available += own.available;
    }
    return all;
}

static ExpertTraffic expert_traffic(const Backend *backend) {
    ExpertTraffic all = {0};
    for (int i = 0; i < backend->part_count; i++) {
        const Backend *part = backend->parts[i];
        if (!part->table->expert_traffic) continue;
        ExpertTraffic own = part->table->expert_traffic(part);
        all.used_bytes += own.used_bytes;
        all.missed_bytes += own.missed_bytes;
        all.read_bytes += own.read_bytes;
    }
    return all;
}

static void destroy_parts(Backend *const *parts, int count) {
    for (int i = 0; i < count; i++) parts[i]->table->destroy(parts[i]);
}

static void destroy(Backend *backend) {
    Split *split = (Split *)backend;
    destroy_parts(backend->parts, backend->part_count);
    arena_free(&split->vector_values);
    arena_free(&split->arena);
    free(split);
}

static const BackendTable table = {
    .choose_part = choose_part,
    .matrix_create = matrix_create,
    .vector_create = vector_create,
    .rows_create = rows_create,
    .experts_create = experts_create,
    .prepare = prepare,
    .submit = submit,
    .wait = wait_for_step,
    .resample = resample,
    .slab_bytes = split_slab_bytes,
    .slab_drafter_bytes = slab_drafter_bytes,
    .slab_create = split_slab_create,
    .slab_destroy = split_slab_destroy,
    .slab_copy = split_slab_copy,
    .host_create = host_create,
    .host_destroy = host_destroy,
    .slab_save = split_slab_save,
    .slab_load = split_slab_load,
    .transfers_wait = split_transfers_wait,
    .slab_exchange = split_slab_exchange,
    .memory = memory,
    .expert_traffic = expert_traffic,
    .destroy = destroy,
};

Backend *split_backend_open(Backend *const *parts, int count, Error *error) {
    Split *split = calloc(1, sizeof *split);
    if (!split) {
        destroy_parts(parts, count);
        return FAIL_NULL(error, STATUS_NO_MEMORY, "out of memory");
    }
    Backend *backend = &split->base;
    *backend = (Backend){.table = &table,
                         .is_device = parts[MAIN_PART]->is_device,
                         .shares_host_memory = parts[MAIN_PART]->shares_host_memory,
                         .preferred_rows = parts[MAIN_PART]->preferred_rows,
                         .parts = split->backends,
                         .part_count = count};
    for (int i = 0; i < count; i++) {
        split->backends[i] = parts[i];
        split->parts[i] = (SplitPart){.backend = parts[i], .index = i};
        size_t used = strlen(backend->description);
        snprintf(backend->description + used, sizeof backend->description - used, "%s%s", i ? " + " : "",
                 parts[i]->description);
    }
    return backend;
}
