#include "model/model.h"

#include "model/family.h"

#include <stdio.h>
#include <stdlib.h>

// Raise it with any change to a forward pass, or to how settings or constants are read, that could change a bit:
// it keeps older numbers in the disk cache from being served.
enum { MODEL_ARITHMETIC_VERSION = 1 };

struct Model {
    Config config;
    ModelInfo info;
    Arena arena;
    const void *weights; // the family's own type
};

static void describe_sequence_memory(ModelInfo *info) {
    size_t head = DELTA_HEAD_SIZE, value_heads = (size_t)info->delta_value_heads;
    size_t channels = (2 * (size_t)info->delta_key_heads + value_heads) * head;
    info->kv_bytes_per_token = (size_t)info->attention_layers * 2 * info->kv_heads * info->head_size * sizeof(uint16_t);
    info->state_bytes =
        (size_t)info->delta_layers * (value_heads * head * head + channels * (DELTA_CONV_WIDTH - 1)) * sizeof(float);
}

static void write_signature(const Config *config, ModelInfo *info) {
    const RopeConfig *rope = &config->rope;
    snprintf(info->signature, sizeof info->signature,
             "%d %s %d %d %d %d %d %d %a rope %d %a %d %d %a %a %a %a %a %a %a %d", MODEL_ARITHMETIC_VERSION,
             info->family, config->layers, config->query_heads, config->kv_heads, config->head_size,
             config->delta_key_heads, config->tied_head, config->epsilon, rope->dimensions, rope->base,
             rope->adjacent_pairs, (int)rope->scaling, rope->factor,
             rope->scaling == ROPE_PLAIN ? 0 : rope->original_context, rope->low_frequency_factor,
             rope->high_frequency_factor, rope->beta_fast, rope->beta_slow, rope->magnitude, rope->truncate);
}

// With no back end, only checks and counts.
static bool read_model(Model *model, const Checkpoint *checkpoint, Backend *backend, Error *error) {
    const Config *config = &model->config;
    if (!config_read(checkpoint, &model->config, error)) return false;
    model->info = (ModelInfo){
        .family = config->family->name,
        .vocabulary = config->vocabulary,
        .hidden_size = config->hidden_size,
        .context = config->context,
        .query_heads = config->query_heads,
        .kv_heads = config->kv_heads,
        .head_size = config->head_size,
        .delta_key_heads = config->delta_key_heads,
        .delta_value_heads = config->delta_value_heads,
        .sampling = config->sampling,
    };
    Loader loader = {.checkpoint = checkpoint,
                     .config = config,
                     .backend = backend,
                     .arena = &model->arena,
                     .info = &model->info,
                     .error = error};
    loader_begin(&loader);
    model->weights = config->family->load(&loader);
    if (loader.failed) return false;
    describe_sequence_memory(&model->info);
    write_signature(config, &model->info);
    return model->info.attention_layers > 0 || FAIL(error, STATUS_UNSUPPORTED, "the model has no attention layer");
}

bool model_describe(const Checkpoint *checkpoint, ModelInfo *info, Error *error) {
    Model model = {0};
    bool ok = read_model(&model, checkpoint, NULL, error);
    if (!ok) error_prefix(error, "%s", checkpoint_path(checkpoint));
    *info = model.info;
    arena_free(&model.arena);
    return ok;
}

static bool prepare(const Model *model, Backend *backend, const ModelLimits *limits, Error *error) {
    const ModelInfo *info = &model->info;
    Workload workload = {
        .attention_layers = info->attention_layers,
        .kv_heads = info->kv_heads,
        .head_size = info->head_size,
        .delta_layers = info->delta_layers,
        .delta_key_heads = info->delta_key_heads,
        .delta_value_heads = info->delta_value_heads,
        .max_rows = limits->max_rows,
        .max_spans = limits->max_spans,
        .max_draws = limits->max_draws,
        .max_positions = limits->max_positions,
        .forward = model->config.family->forward,
        .model = model->weights,
    };
    return backend->table->prepare(backend, &workload, error);
}

Model *model_load(const Checkpoint *checkpoint, Backend *backend, const ModelLimits *limits, Error *error) {
    // A fault in the last layer should not cost the time to load the others.
    ModelInfo checked;
    if (!model_describe(checkpoint, &checked, error)) return NULL;
    Model *model = calloc(1, sizeof *model);
    if (!model) return FAIL_NULL(error, STATUS_NO_MEMORY, "out of memory");
    if (read_model(model, checkpoint, backend, error) && prepare(model, backend, limits, error)) return model;
    model_destroy(model);
    return NULL;
}

void model_destroy(Model *model) {
    if (!model) return;
    arena_free(&model->arena);
    free(model);
}

const ModelInfo *model_info(const Model *model) {
    return &model->info;
}
