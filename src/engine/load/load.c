#include "engine/load/load.h"

#include "backend/open.h"
#include "base/log.h"
#include "base/os/host.h"
#include "cache/store/digest.h"
#include "engine/load/choices.h"
#include "engine/load/hot_experts.h"
#include "formats/read_ahead.h"

#include <stdio.h>
#include <stdlib.h>

enum { READER_THREADS = 6, SPARSE_THRESHOLD = 8192 };

#define SPARSE_SHARE 0.2F

// The files that a load reads, and the digests of those that name records on disk. The model's covers the weights of a
// drafter or a tower in its own files.
typedef struct {
    const Checkpoint *model, *drafter, *scorer, *mmproj; // all but the first may be NULL
    WeightsDigest model_digest, drafter_digest, mmproj_digest;
} Sources;

static bool begin_digests(Sources *sources, const Store *store, Error *error) {
    return !store || (weights_digest_begin(sources->model, &sources->model_digest, error) &&
                      (!sources->drafter || weights_digest_begin(sources->drafter, &sources->drafter_digest, error)) &&
                      (!sources->mmproj || weights_digest_begin(sources->mmproj, &sources->mmproj_digest, error)));
}

static bool finish_digests(Sources *sources, Store *store, Error *error) {
    return !store ||
           (weights_digest_finish(sources->model, store, &sources->model_digest, error) &&
            (!sources->drafter || weights_digest_finish(sources->drafter, store, &sources->drafter_digest, error)) &&
            (!sources->mmproj || weights_digest_finish(sources->mmproj, store, &sources->mmproj_digest, error)));
}

static bool check_unchanged(const Sources *sources, Error *error) {
    return checkpoint_check_unchanged(sources->model, error) && checkpoint_check_unchanged(sources->drafter, error) &&
           checkpoint_check_unchanged(sources->scorer, error);
}

// Names all that decides the bits of the model's part of a cached record, or of the drafter's.
static Key name_records(const Backend *backend, Key weights, const char *signature, bool of_drafter) {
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
    return key_of(parts, COUNT_OF(parts));
}

static bool create_cache(Scheduler *scheduler, const EngineInfo *info, const Sources *sources, const DraftSetup *drafts,
                         CacheOptions cache, Error *error) {
    const ModelInfo *model = &info->model;
    cache.backend = scheduler->backend;
    cache.has_state = model->delta_layers > 0;
    cache.has_lone_ring = !cache.has_state && model->drafter.ring_bytes;
    cache.window = model->window.size;
    cache.step_rows = MAX(info->prefill_chunk, info->vision.sees_whole_images ? info->vision.most_tokens : 0);
    cache.has_drafts = draft_setup_has_drafts(drafts);
    cache.drafter_name = model->drafter.name;
    cache.slab_budget = info->plan.slabs;
    cache.ram_budget = info->plan.ram_cache;
    cache.staging_budget = info->plan.staging;
    cache.entry_limit = info->plan.cache_index / CACHE_ENTRY_BYTES;
    cache.reader_threads = READER_THREADS;
    cache.root = name_records(cache.backend, sources->model_digest.key, model->signature, false);
    if (draft_setup_source(drafts))
        cache.drafter = name_records(cache.backend, sources->drafter_digest.key,
                                     model_info(scheduler->model)->drafter.signature, true);
    scheduler->cache = cache_create(&cache, error);
    return scheduler->cache != NULL;
}

static Backend *open_backend(const BackendOptions *options, const LoadChoices *choices, Error *error) {
    const ModelSizes *sizes = &choices->placed.sizes;
    BackendOptions own = *options;
    if (sizes->on_device == sizes->parts[sizes->part_count - 1].device.is_device)
        own = devices_options(options, &choices->devices, sizes->on_device ? 0 : choices->devices.count - 1);
    own.is_int8 = sizes->placement.is_int8;
    own.is_fp8 = sizes->placement.is_fp8;
    own.helper.is_on = sizes->placement.cpu_helps;
    own.helper.kernels = devices_options(options, &choices->devices, choices->devices.count - 1).kernels;
    char list[PARTS_MAX * DEVICE_NAME_SIZE];
    for (int i = 0, used = 0; i < sizes->part_count; i++)
        used += snprintf(list + used, sizeof list - (size_t)used, "%s%s", i ? "," : "", sizes->parts[i].device.name);
    own.device = list;
    return backend_open(&own, error);
}

// The scorer and the tower live on the model's first device.
static BackendOptions first_device_options(const EngineOptions *options, const LoadChoices *choices) {
    const DeviceFacts *first = &choices->placed.sizes.parts->device;
    BackendOptions own =
        devices_options(&options->backend, &choices->devices, first->is_device ? 0 : choices->devices.count - 1);
    own.device = first->name;
    return own;
}

static bool load_scorer(Sparse *sparse, const EngineOptions *options, const LoadChoices *choices, PartSizes *part,
                        Error *error) {
    if (!choices->scorer.checkpoint) return true;
    BackendOptions own = first_device_options(options, choices);
    sparse->threshold = options->sparse.threshold ? options->sparse.threshold : SPARSE_THRESHOLD;
    sparse->share = options->sparse.share > 0 ? options->sparse.share : SPARSE_SHARE;
    sparse->scorer =
        scorer_load(&choices->scorer, &own, MIN(part->device.preferred_rows, choices->limits.max_rows), error);
    if (sparse->scorer) part->scorer = sizes_measure_scorer(scorer_backend(sparse->scorer));
    return sparse->scorer != NULL;
}

static bool start_image_encoder(Scheduler *scheduler, EngineInfo *info, const EngineOptions *options,
                                const Sources *sources, LoadChoices *choices, const CacheOptions *cache, Error *error) {
    if (!info->vision.kind) return true;
    const Backend *backend = scheduler->backend;
    const char *arithmetic_id = (backend->part_count ? backend->parts[0] : backend)->arithmetic_id;
    Key weights = (sources->mmproj ? sources->mmproj_digest : sources->model_digest).key;
    Str parts[] = {{(const char *)weights.bytes, sizeof weights.bytes},
                   str_from(choices->vision.info.signature),
                   str_from(arithmetic_id),
                   str_from(cache->store ? cache->name : "")};
    info->tower_key = key_of(parts, COUNT_OF(parts) - 1);
    ImageEncoderOptions own = {.backend = first_device_options(options, choices),
                               .tower_bytes = choices->limits.tower_bytes,
                               .keeps_nothing = cache->is_off,
                               .store = cache->store,
                               .arithmetic_id = arithmetic_id,
                               .name = cache->name,
                               .root = key_of(parts, COUNT_OF(parts)),
                               .wake = cache->wake,
                               .context = cache->context};
    own.backend.kv_type = KV_F16;
    scheduler->image_rows = malloc((size_t)choices->limits.max_rows * sizeof *scheduler->image_rows);
    if (!scheduler->image_rows) return FAIL_NO_MEMORY(error);
    scheduler->image_encoder = image_encoder_start(&choices->vision, &info->model, &own, error);
    return scheduler->image_encoder != NULL;
}

// These are warnings and not errors, since a setting for all models may suit only some.
static void name_idle_options(const EngineOptions *options, const ModelInfo *model, const Devices *devices) {
    if (options->place.gpu_layers && !devices->items[0].is_device)
        log_warning("--gpu-layers can do nothing without a GPU");
    if (options->place.arithmetic != ARITHMETIC_AUTO && !devices->items[0].has_int8)
        log_warning("--arithmetic can do nothing without CUDA");
    if (options->yarn.original_context && options->yarn.factor <= 1)
        log_warning("--yarn-original-context can do nothing without --yarn");
    if (!options->sparse.scorer && (options->sparse.threshold || options->sparse.share > 0))
        log_warning("--sparse-keep and --sparse-threshold do nothing without --sparse-prefill");
    if (!model->experts.layers && (options->place.cpu_experts || options->place.experts != EXPERTS_AUTO))
        log_warning("--experts and --cpu-experts do nothing, since this model has no experts");
}

static bool load_model(Scheduler *scheduler, EngineInfo *info, const Checkpoint *checkpoint,
                       const EngineOptions *options, const DraftSetup *drafts, const LoadChoices *choices,
                       Error *error) {
    bool has_disk = options->store && !options->no_cache;
    int least_context = plan_least_context(options->context, &info->model);
    ModelSizes sizes = choices_sizes_now(choices);
    if (!plan_may_fit(&sizes, has_disk, options->memory, least_context, error)) return false;
    if (choices->scorer.checkpoint && !scorer_source_check(&choices->scorer, checkpoint, error)) return false;
    if (choices->dropped_drafter) log_warning("drafting by lookup alone: there is no room for the MTP layer");
    if (choices->tower_note.is_warning)
        log_warning("%s", choices->tower_note.text);
    else if (choices->tower_note.text[0])
        log_info("%s", choices->tower_note.text);
    name_idle_options(options, &info->model, &choices->devices);
    BackendOptions wanted = options->backend;
    wanted.may_widen = place_is_whole(&sizes) &&
                       plan_can_spare(&sizes, has_disk, options->memory, info->context, sizes_widening(&info->model));
    Backend *backend = scheduler->backend = open_backend(&wanted, choices, error);
    if (!backend) return false;

    host_trim_heap(); // reading a tokenizer leaves much behind
    ModelLimits limits = choices->limits;
    limits.loaded_bytes = options->loaded_bytes;
    scheduler->model = model_load(checkpoint, draft_setup_source(drafts), backend, &limits, error);
    if (!scheduler->model || !load_scorer(&scheduler->sparse, options, choices, sizes.parts, error)) return false;
    sizes = sizes_measure(&sizes, &info->model, backend);
    if (!plan_memory(&sizes, has_disk, options->memory, least_context, &info->plan, error)) return false;
    info->context = MIN(info->context, info->plan.longest_context);
    info->backend_description = backend->description;
    info->arithmetic_id = backend->arithmetic_id;
    info->is_fp8 = sizes.placement.is_fp8;
    info->drafts_by_lookup = drafts->uses_repeats;

    scheduler->max_samples = limits.max_samples;
    scheduler->row_budget.chunk_rows = info->prefill_chunk;
    scheduler->speculation = (Speculation){
        .backend = backend,
        .model = scheduler->model,
        .uses_repeats = drafts->uses_repeats,
        .fixed_width = options->draft.width,
        .max_samples = draft_setup_has_drafts(drafts) ? limits.max_samples : 0,
        .costs = draft_costs_guess(backend->is_device && !sizes.placement.cpu_helps &&
                                   sizes.parts[sizes.part_count - 1].device.is_device),
        .logits =
            calloc(info->model.drafter.candidates > TOP_TOKENS_MAX ? (size_t)info->model.vocabulary : 1, sizeof(float)),
        .features = calloc((size_t)limits.max_samples * info->model.drafter.feature_count + 1, sizeof(float)),
    };
    bool keeps_replies = drafts->uses_repeats && !options->no_cache;
    if (keeps_replies) scheduler->speculation.earlier = calloc(1, sizeof(EarlierReplies));
    return (scheduler->speculation.features && scheduler->speculation.logits &&
            (!keeps_replies || scheduler->speculation.earlier)) ||
           FAIL_NO_MEMORY(error);
}

// Reads ahead only as much as the page cache can hold beside the weights that are made from those files.
static ReadAhead *start_reading(const Checkpoint *checkpoint, MemoryLimits limits) {
    size_t bytes_max = MIN(plan_host_share(limits) / 3 * 2, host_memory_bytes() / 2);
    Buffer order = {0};
    Error ignored; // loading reports it
    ReadAhead *ahead = NULL;
    if (model_load_order(checkpoint, &order, &ignored))
        ahead = read_ahead_start(BUFFER_ITEMS(&order, const Tensor *), BUFFER_COUNT(&order, const Tensor *), bytes_max);
    buffer_free(&order);
    return ahead;
}

bool load_engine(Scheduler *scheduler, EngineInfo *info, const Checkpoint *checkpoint, const EngineOptions *options,
                 void (*wake)(void *context), void *context, Error *error) {
    CacheOptions cache = {.is_off = options->no_cache,
                          .store = options->no_cache ? NULL : options->store,
                          .name = options->name,
                          .wake = wake,
                          .context = context};
    DraftSetup drafts;
    LoadChoices choices;
    ReadAhead *ahead = start_reading(checkpoint, options->memory); // first, since a GPU takes a second to answer
    bool ok = choose_load(checkpoint, options, cache.store != NULL, info, &drafts, &choices, error);
    if (ok) choose_long_chunks(options, cache.store != NULL, info, &drafts, &choices);
    if (ok && place_streams_from_disk(&choices.placed.sizes)) {
        read_ahead_stop(ahead);
        ahead = NULL;
    }
    Sources sources = {.model = checkpoint, .scorer = choices.scorer.checkpoint, .mmproj = choices.vision.files};
    if (ok && draft_setup_source(&drafts)) sources.drafter = drafts.opened;
    ok = ok && vision_setup_keep_files(&choices.vision, error) && begin_digests(&sources, cache.store, error) &&
         load_model(scheduler, info, checkpoint, options, &drafts, &choices, error);
    read_ahead_stop(ahead);
    ok = ok && check_unchanged(&sources, error) && finish_digests(&sources, cache.store, error) &&
         create_cache(scheduler, info, &sources, &drafts, cache, error) &&
         start_image_encoder(scheduler, info, options, &sources, &choices, &cache, error);
    if (ok) scheduler->hot_experts = hot_experts_recall(scheduler->backend, cache.store, options->name);
    draft_setup_close(&drafts);
    choices_close(&choices);
    return ok;
}

void unload_engine(Scheduler *scheduler) {
    if (scheduler->failure.status == STATUS_OK) hot_experts_remember(&scheduler->hot_experts, scheduler->backend);
    image_encoder_stop(scheduler->image_encoder);
    free(scheduler->image_rows);
    sparse_free(&scheduler->sparse);
    cache_destroy(scheduler->cache);
    if (scheduler->backend) scheduler->backend->table->destroy(scheduler->backend);
    model_destroy(scheduler->model);
    free(scheduler->speculation.features);
    free(scheduler->speculation.logits);
    free(scheduler->speculation.earlier);
    buffer_free(&scheduler->speculation.step_edits);
}
