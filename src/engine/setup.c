#include "engine/setup.h"

#include "base/host.h"
#include "cache/digest.h"
#include "engine/batch.h"
#include "engine/draft_setup.h"

#include <stdlib.h>

enum {
    DEFAULT_PARALLEL = 8,
    READER_THREADS = 6,
    CPU_DRAWS_WITH_DRAFTS = 24, // past this many rows a CPU is bound by arithmetic, and drafts gain nothing
};

static bool choose_limits(EngineInfo *info, const EngineOptions *options, DeviceFacts device, Error *error) {
    info->context = options->context ? options->context : info->model.context;
    info->parallel = options->parallel ? options->parallel : DEFAULT_PARALLEL;
    info->prefill_chunk = options->prefill_chunk ? options->prefill_chunk : device.preferred_rows;
    if (info->context < 2 || info->context > info->model.context)
        return FAIL(error, STATUS_INVALID, "--context must be from 2 to this model's %d", info->model.context);
    if (info->parallel < 1 || info->parallel > ENGINE_PARALLEL_MAX)
        return FAIL(error, STATUS_INVALID, "--parallel must be from 1 to %d", ENGINE_PARALLEL_MAX);
    if (info->prefill_chunk < 1 || info->prefill_chunk > ENGINE_CHUNK_MAX)
        return FAIL(error, STATUS_INVALID, "--prefill-chunk must be from 1 to %d", ENGINE_CHUNK_MAX);
    return true;
}

static bool has_drafts(const DraftSetup *drafts) {
    return drafts->uses_repeats || draft_setup_source(drafts);
}

// Drafts have rows of their own, beside the chunk. Every job has a row, however small the chunk.
static ModelLimits step_limits(const EngineInfo *info, const DraftSetup *drafts, DeviceFacts device) {
    int with_drafts = device.is_device ? BATCH_DRAWS_MAX : CPU_DRAWS_WITH_DRAFTS;
    int draws = has_drafts(drafts) ? MAX(info->parallel, with_drafts) : info->parallel;
    return (ModelLimits){.max_rows = MAX(info->prefill_chunk, info->parallel) + (has_drafts(drafts) ? draws : 0),
                         .max_spans = info->parallel,
                         .max_draws = draws,
                         .max_positions = info->context};
}

static ModelSizes estimate(const EngineInfo *info, const DraftSetup *drafts, DeviceFacts device) {
    ModelLimits limits = step_limits(info, drafts, device);
    return plan_estimate(&info->model, device, limits.max_rows, limits.max_draws);
}

bool engine_estimate(const Checkpoint *checkpoint, const EngineOptions *options, DeviceFacts device, ModelInfo *info,
                     ModelSizes *sizes, Error *error) {
    EngineInfo described = {0};
    DraftSetup drafts;
    bool ok = draft_setup_open(&drafts, checkpoint, &options->draft, &described.model, error) &&
              choose_limits(&described, options, device, error);
    *info = described.model;
    if (ok) *sizes = estimate(&described, &drafts, device);
    draft_setup_close(&drafts);
    return ok;
}

// Names all that decides the bits of the model's part of a cached record, or of the drafter's.
static bool name_records(const Backend *backend, Store *store, const Checkpoint *checkpoint, const char *signature,
                         bool of_drafter, Key *key, Error *error) {
    Key weights = {0};
    if (store && !weights_digest(checkpoint, store, &weights, error)) return false;
    uint64_t layout[] = {PAGE_TOKENS, 0, 0};
    for (SlabKind kind = SLAB_PAGE; kind <= SLAB_STATE; kind++) {
        size_t drafters = backend->table->slab_drafter_bytes(backend, kind);
        layout[1 + kind] = of_drafter ? drafters : backend->table->slab_bytes(backend, kind) - drafters;
    }
    Str parts[] = {
        {(const char *)weights.bytes, sizeof weights.bytes},
        str_from(signature),
        str_from(backend->arithmetic_id),
        {(const char *)layout, sizeof layout},
    };
    *key = key_of(parts, COUNT_OF(parts));
    return true;
}

static bool create_cache(Scheduler *scheduler, const EngineInfo *info, const Checkpoint *checkpoint,
                         const DraftSetup *drafts, CacheOptions cache, Error *error) {
    const ModelInfo *model = &info->model;
    const DrafterSource *drafter = draft_setup_source(drafts);
    cache.backend = scheduler->backend;
    cache.has_state = model->delta_layers > 0;
    cache.window = model->window.size;
    cache.step_rows = info->prefill_chunk;
    cache.has_drafts = has_drafts(drafts);
    cache.drafter_name = model->drafter.name;
    cache.slab_budget = info->plan.slabs;
    cache.ram_budget = info->plan.ram_cache;
    cache.staging_budget = info->plan.staging;
    cache.entry_limit = info->plan.cache_index / CACHE_ENTRY_BYTES;
    cache.reader_threads = READER_THREADS;
    if (!name_records(cache.backend, cache.store, checkpoint, model->signature, false, &cache.root, error))
        return false;
    // The root covers the weights of a drafter in the model's own file.
    Store *drafter_store = drafts->opened ? cache.store : NULL;
    if (drafter && !name_records(cache.backend, drafter_store, drafter->checkpoint, model->drafter.signature, true,
                                 &cache.drafter, error))
        return false;
    scheduler->cache = cache_create(&cache, error);
    return scheduler->cache != NULL;
}

static bool load_model(Scheduler *scheduler, EngineInfo *info, const Checkpoint *checkpoint,
                       const EngineOptions *options, const DraftSetup *drafts, Error *error) {
    Backend *backend = scheduler->backend = backend_open(&options->backend, error);
    if (!backend) return false;
    DeviceFacts device = plan_device_facts(backend);
    if (!choose_limits(info, options, device, error)) return false;
    bool has_disk = options->store && !options->no_cache;
    int least_context = engine_least_context(options, &info->model);
    ModelSizes sizes = estimate(info, drafts, device);
    if (!plan_may_fit(&sizes, has_disk, options->memory, least_context, error)) return false;

    host_trim_heap(); // reading a tokenizer leaves much behind
    ModelLimits limits = step_limits(info, drafts, device);
    limits.loaded_bytes = options->loaded_bytes;
    scheduler->model = model_load(checkpoint, draft_setup_source(drafts), backend, &limits, error);
    if (!scheduler->model) return false;
    sizes = plan_measure(&info->model, backend);
    if (!plan_memory(&sizes, has_disk, options->memory, least_context, &info->plan, error)) return false;
    info->context = MIN(info->context, info->plan.longest_context);
    info->backend_description = backend->description;
    info->arithmetic_id = backend->arithmetic_id;
    info->drafts_by_lookup = drafts->uses_repeats;

    scheduler->planner.chunk_rows = info->prefill_chunk;
    scheduler->speculation = (Speculation){
        .backend = backend,
        .model = scheduler->model,
        .uses_repeats = drafts->uses_repeats,
        .fixed_width = options->draft.width,
        .max_draws = has_drafts(drafts) ? limits.max_draws : 0,
        .costs = draft_costs_guess(backend->is_device),
        .features = calloc((size_t)limits.max_draws * info->model.drafter.feature_count + 1, sizeof(float)),
    };
    return scheduler->speculation.features || FAIL_NO_MEMORY(error);
}

bool setup_load(Scheduler *scheduler, EngineInfo *info, const Checkpoint *checkpoint, const EngineOptions *options,
                void (*wake)(void *context), void *context, Error *error) {
    CacheOptions cache = {.is_off = options->no_cache,
                          .store = options->no_cache ? NULL : options->store,
                          .name = options->name,
                          .wake = wake,
                          .context = context};
    DraftSetup drafts;
    bool ok = draft_setup_open(&drafts, checkpoint, &options->draft, &info->model, error) &&
              load_model(scheduler, info, checkpoint, options, &drafts, error) &&
              create_cache(scheduler, info, checkpoint, &drafts, cache, error);
    draft_setup_close(&drafts);
    return ok;
}

void setup_free(Scheduler *scheduler) {
    cache_destroy(scheduler->cache);
    if (scheduler->backend) scheduler->backend->table->destroy(scheduler->backend);
    model_destroy(scheduler->model);
    free(scheduler->speculation.features);
}
