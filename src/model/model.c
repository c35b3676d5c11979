#include "model/model.h"

#include "backend/program/side_state.h"
#include "model/blocks/blocks.h"
#include "model/config/family.h"
#include "model/drafters/mtp.h"
#include "model/drafters/published.h"
#include "model/families/families.h"
#include "model/ngram/ngram_table.h"

#include <assert.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

struct Model {
    Config config;
    ModelInfo info;
    Arena arena;
    Trunk *trunk;
    Workload workload;
    ModelLimits limits;
    Buffer *load_order;
};

// The drafter's program once more, with the other head.
static bool record_common_drafts(Model *model, const Matrix *head, Error *error) {
    Program whole = model->workload.programs[PROGRAM_DRAFT];
    Op *ops = arena_copy(&model->arena, whole.ops, (size_t)whole.count * sizeof *ops);
    if (!ops) return FAIL_NO_MEMORY(error);
    assert(ops[whole.count - 1].kind == OP_SAMPLE && ops[whole.count - 1].head.matrix == model->trunk->head.matrix);
    ops[whole.count - 1].head.matrix = head;
    return workload_add(&model->workload, PROGRAM_DRAFT_COMMON, ops, whole.count, error);
}

static bool record_programs(Model *model, Error *error) {
    const ModelLimits *limits = &model->limits;
    const Drafter *drafter = model->trunk->drafter;
    Workload *workload = &model->workload;
    *workload = (Workload){
        .max_rows = limits->max_rows,
        .max_spans = limits->max_spans,
        .max_samples = limits->max_samples,
        .max_positions = limits->max_positions,
        .weighs_keys = limits->weighs_keys,
        .expert_cache_bytes = limits->placement.expert_cache_bytes,
    };
    if (!workload_record(workload, PROGRAM_MAIN, model->config.family->forward, model->trunk, &model->arena, error))
        return false;
    return !drafter || (workload_record(workload, PROGRAM_DRAFT, drafter->forward, drafter, &model->arena, error) &&
                        (!drafter->common_head || record_common_drafts(model, drafter->common_head, error)));
}

static void describe_state(const Workload *workload, ModelInfo *info) {
    info->attention_layers = workload->attention_layers;
    info->kv_heads = workload->kv_heads;
    info->head_size = workload->head_size;
    info->window.layers = workload->window.layers;
    info->window.kv_heads = workload->window.kv_heads;
    info->window.head_size = workload->window.head_size;
    info->window.size = workload->window.size;
    info->delta_layers = workload->delta_layers;
    info->mamba = workload->mamba;
    info->drafter.ring_bytes = workload->state_bytes[STATE_DRAFTER_RING];
    info->delta_key_heads = workload->delta_key_heads;
    info->delta_value_heads = workload->delta_value_heads;
    info->index.bytes_per_token = workload->state_bytes[STATE_INDEXED];
    info->kv_bytes_per_token = workload->state_bytes[STATE_PAGED] + info->index.bytes_per_token;
    info->window.bytes_per_token = workload->state_bytes[STATE_WINDOWED];
    info->state_bytes = workload->state_bytes[STATE_RECURRENT] + side_state_bytes(workload, SLAB_STATE, false);
    info->drafter.kv_bytes_per_token =
        workload->state_bytes[STATE_DRAFTER_PAGED] + workload->state_bytes[STATE_DRAFTER_INDEXED];
}

// Each layer that keeps state has one op with state of the model's. A layer that shares KV reads the last one of its
// kind that keeps any, so no cut may fall between the two.
static void describe_layers(const Config *config, const Program *program, ModelInfo *info) {
    int index = 0, last_keeper[STATE_KIND_COUNT] = {0};
    info->last_cut = info->layers - 1;
    for (int i = 0; i < program->count; i++) {
        OpState state = op_state(&program->ops[i]);
        if (state.kind == STATE_NONE || state_is_drafters(state.kind) || state_is_side(state.kind)) continue;
        while (index < info->layers && config->keeps_no_state[index]) index++;
        assert(index < info->layers);
        info->each_layer[index].slab_kind = state_slab_kind(state.kind);
        info->each_layer[index].keeps_slab = !state.is_borrowed;
        info->shared_kv_layers += state.is_borrowed;
        if (state.is_borrowed)
            info->last_cut = MIN(info->last_cut, last_keeper[state.kind]);
        else
            last_keeper[state.kind] = index;
        index++;
    }
    if (info->drafter.reads_models_kv)
        info->last_cut =
            MIN(info->last_cut, MIN(last_keeper[STATE_PAGED], info->window.size ? last_keeper[STATE_WINDOWED] : index));
    for (; index < info->layers; index++) assert(config->keeps_no_state[index]);
}

// The state that the ops declare is signed here, so that a family cannot forget its windows or its kinds of layer.
static bool write_signature(const Config *config, const Workload *workload, ModelInfo *info, Error *error) {
    char *out = info->signature;
    size_t used = 0, size = sizeof info->signature;
    if (info->quantization) used = (size_t)snprintf(out, size, "quantized %d ", (int)info->quantization);
    if (!config->family->signs_own_state)
        used += (size_t)snprintf(out + used, size - used, "state %016" PRIx64 " ", workload_state_digest(workload));
    // A signature that was cut short could give two models one cache.
    return config_write_signature(config, out + used, size - used) < size - used ||
           FAIL(error, STATUS_TOO_LARGE, "the model's settings do not fit a signature of %zu bytes", size);
}

// With no back end, checks, counts and records the programs, but reads no weights.
static bool read_model(Model *model, const Checkpoint *checkpoint, const DrafterSource *drafter, Backend *backend,
                       Error *error) {
    const Config *config = &model->config;
    if (drafter_stands_alone(checkpoint))
        return FAIL(error, STATUS_UNSUPPORTED,
                    "this is a drafter; give it to --draft, beside the model that it is for");
    if (!families_read_config(checkpoint, &model->arena, &model->config, error) ||
        !config_stretch(&model->config, checkpoint, model->limits.yarn, error))
        return false;
    model->info = (ModelInfo){
        .family = config->family->name,
        .vocabulary = config->vocabulary,
        .hidden_size = config->hidden_size,
        .context = config->context,
        .layers = config->layers,
        .query_heads = config->query_heads,
        .experts = {.count = config->experts.count, .chosen = config->experts.chosen},
        .streams = config->stream_rank ? STREAM_COUNT : 0,
        .index.seen_tokens = config->chosen_blocks * INDEX_BLOCK,
        .sampling = config->sampling,
        .tower = config->family->tower == TOWER_QWEN && !config->rope.axes ? TOWER_NONE : config->family->tower,
        .sees_whole_images = config->sees_whole_images && config->window.size,
    };
    Loader loader = {.checkpoint = checkpoint,
                     .config = config,
                     .backend = backend,
                     .arena = &model->arena,
                     .info = &model->info,
                     .error = error,
                     .loaded_bytes = model->limits.loaded_bytes,
                     .load_order = model->load_order,
                     .placement = &model->limits.placement,
                     .sees = model->limits.sees,
                     .quantization = model->limits.quantization};
    loader_begin(&loader);
    model->trunk = config->family->load(&loader);
    if (loader.failed) return false;
    if (drafter) model->trunk->drafter = drafter_load(&loader, model->trunk, drafter, &model->info.drafter);
    if ((drafter && !model->trunk->drafter) || !record_programs(model, error)) return false;
    describe_state(&model->workload, &model->info);
    describe_layers(config, &model->workload.programs[PROGRAM_MAIN], &model->info);
    if (!write_signature(config, &model->workload, &model->info, error)) return false;
    model->info.has_mtp = mtp_is_in(checkpoint, config);
    model->info.published_drafter = drafter_published_for(checkpoint, &model->info);
    return model->info.attention_layers > 0 || FAIL(error, STATUS_UNSUPPORTED, "the model has no attention layer");
}

bool model_describe(const Checkpoint *checkpoint, ModelInfo *info, Error *error) {
    return model_describe_with(checkpoint, QUANTIZE_NONE, (Yarn){0}, NULL, info, error);
}

bool model_describe_with(const Checkpoint *checkpoint, Quantization quantization, Yarn yarn,
                         const DrafterSource *drafter, ModelInfo *info, Error *error) {
    Model model = {.limits = {.quantization = quantization, .yarn = yarn}};
    bool ok = read_model(&model, checkpoint, drafter, NULL, error);
    if (!ok) error_prefix(error, "%s", checkpoint_path(checkpoint));
    *info = model.info;
    arena_free(&model.arena);
    return ok;
}

bool model_load_order(const Checkpoint *checkpoint, Buffer *order, Error *error) {
    Model model = {.load_order = order};
    bool ok = read_model(&model, checkpoint, NULL, NULL, error) && (!order->failed || FAIL_NO_MEMORY(error));
    arena_free(&model.arena);
    return ok;
}

Model *model_load(const Checkpoint *checkpoint, const DrafterSource *drafter, Backend *backend,
                  const ModelLimits *limits, Error *error) {
    // A fault in the last layer should not cost the time to load the others.
    ModelInfo checked;
    if (!model_describe_with(checkpoint, limits->quantization, limits->yarn, drafter, &checked, error)) return NULL;
    Model *model = calloc(1, sizeof *model);
    if (!model) return FAIL_NULL(error, STATUS_NO_MEMORY, "out of memory");
    model->limits = *limits;
    if (read_model(model, checkpoint, drafter, backend, error) &&
        backend->table->prepare(backend, &model->workload, error))
        return model;
    model_destroy(model);
    return NULL;
}

void model_destroy(Model *model) {
    if (!model) return;
    if (model->trunk) ngram_table_close(model->trunk->ngrams);
    arena_free(&model->arena);
    free(model);
}

const ModelInfo *model_info(const Model *model) {
    return &model->info;
}

void model_rescore_drafts(const Model *model, int32_t previous, const float *features, ScoredToken *candidates,
                          int count) {
    const Drafter *drafter = model->trunk->drafter;
    enum { LINE_BYTES = 64 };
    enum { LANES = 8 }; // sums of their own, so that the compiler can use vectors
    int rank = (int)drafter->predecessors.columns;
    float before[SELECTOR_RANK_MAX] = {0}, after[SELECTOR_RANK_MAX] = {0};
    // The tables are far larger than the processor's caches.
    size_t row_bytes = tensor_data_bytes(&drafter->successors, (size_t)rank);
    for (int i = 0; i < count; i++)
        for (size_t at = 0; at < row_bytes; at += LINE_BYTES)
            __builtin_prefetch((const char *)drafter->successors.data.memory + candidates[i].token * row_bytes + at);
    Error unused; // reading memory does not fail
    tensor_read_floats(&drafter->predecessors, previous, 1, before, &unused);
    for (int i = 0; features && i < rank; i++) before[i] *= features[i];
    for (ScoredToken *candidate = candidates; candidate < candidates + count; candidate++) {
        float sums[LANES] = {0};
        tensor_read_floats(&drafter->successors, candidate->token, 1, after, &unused);
        for (int first = 0; first < rank; first += LANES)
            for (int i = 0; i < LANES; i++) sums[i] += before[first + i] * after[first + i];
        for (int i = 0; i < LANES; i++) candidate->logprob += sums[i];
    }
}
