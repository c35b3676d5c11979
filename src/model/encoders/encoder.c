#include "model/encoders/encoder.h"

#include "model/encoders/recipe.h"
#include "model/families/families.h"

#include <assert.h>
#include <stdlib.h>

enum { ROW_PADDING_FLOATS = 7 * 64 }; // a back end may pad each of the seven sets of rows

ModelPurpose encoder_purpose(const Checkpoint *checkpoint) {
    return recipe_purpose(checkpoint);
}

bool encoder_check_purpose(const char *name, ModelPurpose purpose, ModelPurpose wanted, Error *error) {
    static const struct {
        const char *model, *work, *route;
    } words[] = {[PURPOSE_CHAT] = {"a chat model", "generate text", "/v1/chat/completions"},
                 [PURPOSE_EMBEDDING] = {"an embedding model", "make embeddings", "/v1/embeddings"},
                 [PURPOSE_RERANKING] = {"a reranker", "rank documents", "/v1/rerank"}};
    return purpose == wanted || FAIL(error, STATUS_INVALID, "%s is %s, which cannot %s; it is served at %s", name,
                                     words[purpose].model, words[wanted].work, words[purpose].route);
}

// A row has its residual and the host's copy of that, its queries, keys and values, and the two operands that blocks
// write. The room in which a matmul's input is staged also holds attention's keys and values, as f16 in whole pages.
static void describe_activations(const Config *config, ModelInfo *info) {
    int queries = config->query_heads * config->head_size, keys = config->kv_heads * config->head_size;
    int staged = MAX(MAX(config->ffn_size, config->hidden_size), queries);
    int floats = 2 * (config->hidden_size + queries + keys) + config->ffn_size + staged + ROW_PADDING_FLOATS;
    info->encoder.row_bytes = (size_t)floats * sizeof(float);
    info->encoder.span_bytes = (size_t)keys * PAGE_TOKENS * 2 * sizeof(uint16_t);
    // A GPU may keep the queries in such pages too, and pads the heads.
    int padded_head = config->head_size <= 32 ? 32 : ROUND_UP(config->head_size, 64);
    info->encoder.device_span_bytes =
        (size_t)(config->query_heads + 2 * config->kv_heads) * (size_t)padded_head * PAGE_TOKENS * sizeof(uint16_t);
}

// With no back end, checks, counts and records the program, but reads no weights.
static bool read_encoder(Encoder *encoder, const Checkpoint *checkpoint, const EncoderLimits *limits, Error *error) {
    static const char *const pooling_names[] = {
        [POOLING_MEAN] = "mean", [POOLING_FIRST] = "first", [POOLING_LAST] = "last"};
    const Config *config = &encoder->config;
    encoder->family = recipe_family(checkpoint);
    if (!family_read_config(encoder->family->settings, checkpoint, &encoder->arena, &encoder->config, error))
        return false;
    encoder->info = (ModelInfo){
        .family = config->family->name,
        .purpose = recipe_purpose(checkpoint),
        .vocabulary = config->vocabulary,
        .hidden_size = config->hidden_size,
        .context = config->context,
        .layers = config->layers,
        .query_heads = config->query_heads,
        .kv_heads = config->kv_heads,
        .head_size = config->head_size,
    };
    if (!recipe_read(checkpoint, encoder, error)) return false;
    encoder->info.encoder.pooling = pooling_names[encoder->pooling];
    describe_activations(config, &encoder->info);

    const Placement whole = {0};
    Loader loader = {.checkpoint = checkpoint,
                     .config = config,
                     .backend = encoder->backend,
                     .arena = &encoder->arena,
                     .info = &encoder->info,
                     .error = error,
                     .loaded_bytes = limits->loaded_bytes,
                     .placement = &whole,
                     .quantization = limits->quantization};
    loader_begin(&loader);
    encoder->residual = loader_rows(&loader, ROWS_RESIDUAL, config->hidden_size);
    encoder->family->load(encoder, &loader);
    encoder->workload =
        (Workload){.max_rows = limits->max_rows, .max_spans = ENCODER_INPUTS_MAX, .max_positions = limits->max_rows};
    return !loader.failed && workload_record(&encoder->workload, PROGRAM_ENCODE, encoder->family->forward, encoder,
                                             &encoder->arena, error);
}

bool encoder_describe(const Checkpoint *checkpoint, Quantization quantization, ModelInfo *info, Error *error) {
    Encoder encoder = {0};
    bool ok = read_encoder(&encoder, checkpoint, &(EncoderLimits){.quantization = quantization}, error);
    if (!ok) error_prefix(error, "%s", checkpoint_path(checkpoint));
    *info = encoder.info;
    arena_free(&encoder.arena);
    return ok;
}

Encoder *encoder_load(const Checkpoint *checkpoint, Backend *backend, const EncoderLimits *limits, Error *error) {
    Encoder *encoder = calloc(1, sizeof *encoder);
    if (!encoder) return FAIL_NULL(error, STATUS_NO_MEMORY, "out of memory");
    encoder->backend = backend;
    if (read_encoder(encoder, checkpoint, limits, error) && backend->table->prepare(backend, &encoder->workload, error))
        return encoder;
    encoder_destroy(encoder);
    return NULL;
}

void encoder_destroy(Encoder *encoder) {
    if (!encoder) return;
    arena_free(&encoder->arena);
    free(encoder);
}

bool encoder_run(Encoder *encoder, const EncoderInput *inputs, int count, Error *error) {
    assert(count <= ENCODER_INPUTS_MAX);
    Span spans[ENCODER_INPUTS_MAX];
    Step step = {.spans = spans, .span_count = count, .program = PROGRAM_ENCODE};
    for (int i = 0; i < count; i++) {
        assert(inputs[i].count > 0 && inputs[i].count <= encoder->info.context);
        spans[i] = (Span){.tokens = inputs[i].tokens, .row_count = inputs[i].count};
        step.row_count += inputs[i].count;
    }
    encoder->inputs = inputs;
    encoder->input_count = count;
    return backend_run(encoder->backend, &step, error);
}
