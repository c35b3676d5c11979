// Gemma 4's tower is a stack like its text model's, with a norm on each side of each sublayer, whose patches are then
// averaged into tokens. The small variants clamp each matmul's input and output. The 12B has no stack: it embeds the
// pixels of each token directly.
#include "formats/tensor_view.h"
#include "model/vision/network.h"

#include <math.h>
#include <stdlib.h>

#define UNUSED __attribute__((unused))
#define EMBEDDER_EPSILON 1e-5F // PyTorch's default

typedef struct {
    const Matrix *matrix;
    RowClamp input, output;
} Linear;

typedef struct {
    Norm attention_norm, ffn_norm;
    Linear queries, keys, values, attention_output, gate, up, down;
    Attention attention;
    RowSum join_attention, join_ffn;
} GemmaLayer;

typedef struct {
    Projection patches;
    Rows *branch, *hidden;
    bool clamps;
    Rows *normed, *gates, *ups;                      // only if it clamps
    LayerNorm pixel_norm, patch_norm, position_norm; // of the embedder

    const float *center, *spread; // that standardize the pooled rows; may be NULL
    float *pooled;                // [token][hidden size]
    Rows *tokens;
    Projection projection;
    GemmaLayer layers[];
} GemmaTower;

static void run_layer(const GemmaTower *gemma, const GemmaLayer *layer, const Rows *residual, Pass *pass) {
    const Attention *attention = &layer->attention;
    op_project(pass, residual,
               &(Projection){layer->attention_norm, 3,
                             .parts = {{layer->queries.matrix, .output = attention->queries},
                                       {layer->keys.matrix, .output = attention->keys},
                                       {layer->values.matrix, .output = attention->values}}});
    op_attend_spans(pass, attention);
    op_project_set(pass, attention->output, layer->attention_output.matrix, gemma->branch);
    op_sum(pass, &layer->join_attention);

    op_project_gated(pass, residual,
                     &(GatedProjection){layer->ffn_norm, layer->gate.matrix, layer->up.matrix, gemma->hidden,
                                        .activation = ACTIVATION_GELU_TANH});
    op_project_set(pass, gemma->hidden, layer->down.matrix, gemma->branch);
    op_sum(pass, &layer->join_ffn);
}

// Of `normed`. The branch is free meanwhile, and holds the clamped input.
static void project_clamped(const GemmaTower *gemma, const Linear *linear, Rows *output, Pass *pass) {
    op_clamp(pass, gemma->normed, linear->input, gemma->branch);
    op_project(pass, gemma->branch, &(Projection){.part_count = 1, .parts = {{linear->matrix, .output = output}}});
    op_clamp(pass, output, linear->output, output);
}

static void run_clamped_layer(const GemmaTower *gemma, const GemmaLayer *layer, const Rows *residual, Pass *pass) {
    const Attention *attention = &layer->attention;
    op_sum(pass, &(RowSum){{{.input = residual, .norm = layer->attention_norm, .scale = 1}}, gemma->normed});
    project_clamped(gemma, &layer->queries, attention->queries, pass);
    project_clamped(gemma, &layer->keys, attention->keys, pass);
    project_clamped(gemma, &layer->values, attention->values, pass);
    op_attend_spans(pass, attention);
    op_clamp(pass, attention->output, layer->attention_output.input, attention->output);
    op_project_set(pass, attention->output, layer->attention_output.matrix, gemma->branch);
    op_clamp(pass, gemma->branch, layer->attention_output.output, gemma->branch);
    op_sum(pass, &layer->join_attention);

    op_sum(pass, &(RowSum){{{.input = residual, .norm = layer->ffn_norm, .scale = 1}}, gemma->normed});
    project_clamped(gemma, &layer->gate, gemma->gates, pass);
    project_clamped(gemma, &layer->up, gemma->ups, pass);
    op_clamp(pass, gemma->ups, (RowClamp){layer->down.input.low, layer->down.input.high, gemma->gates}, gemma->hidden);
    op_project_set(pass, gemma->hidden, layer->down.matrix, gemma->branch);
    op_clamp(pass, gemma->branch, layer->down.output, gemma->branch);
    op_sum(pass, &layer->join_ffn);
}

// The host pools, since the sums can overflow f16 before they are standardized and normed.
static bool pool(void *context, float *values, UNUSED Error *error) { // NOLINT(readability-non-const-parameter)
    const Tower *tower = context;
    const GemmaTower *gemma = tower->network;
    int width = tower->settings.stack.hidden_size, patches = tower_token_patches(tower);
    float scale = sqrtf((float)width) / (float)patches, *pooled = gemma->pooled;
    for (int left = tower_patch_count(tower); left > 0; left -= patches, pooled += width) {
        memset(pooled, 0, (size_t)width * sizeof *pooled);
        for (int patch = 0; patch < patches; patch++, values += width)
            for (int i = 0; i < width; i++) pooled[i] += values[i];
        for (int i = 0; i < width; i++)
            pooled[i] = gemma->center ? (pooled[i] * scale - gemma->center[i]) * gemma->spread[i] : pooled[i] * scale;
    }
    return true;
}

static bool take_pooled(void *context, float *values, UNUSED Error *error) {
    const Tower *tower = context;
    size_t tokens = (size_t)(tower_patch_count(tower) / tower_token_patches(tower));
    memcpy(values, ((const GemmaTower *)tower->network)->pooled,
           tokens * (size_t)tower->settings.stack.hidden_size * sizeof *values);
    return true;
}

static void vision(const void *model, Pass *pass) {
    const Tower *tower = model;
    const GemmaTower *gemma = tower->network;

    tower_take_pixels(tower, pass);
    op_project(pass, tower->pixels, &gemma->patches);
    tower_add_positions(tower, pass);
    for (const GemmaLayer *layer = gemma->layers; layer < gemma->layers + tower->settings.stack.layers; layer++) {
        (gemma->clamps ? run_clamped_layer : run_layer)(gemma, layer, tower->residual, pass);
        tower_pause(tower, pass);
    }
    op_call_host(pass, &(HostCall){tower->residual, true, false, pool, (void *)tower});
}

static void embed(const void *model, Pass *pass) {
    const Tower *tower = model;
    const GemmaTower *gemma = tower->network;

    tower_take_pixels(tower, pass);
    op_layer_norm(pass, tower->pixels, &gemma->pixel_norm);
    op_project(pass, tower->pixels, &gemma->patches);
    op_layer_norm(pass, tower->residual, &gemma->patch_norm);
    tower_add_positions(tower, pass);
    op_layer_norm(pass, tower->residual, &gemma->position_norm);
}

static void projector(const void *model, Pass *pass) {
    const Tower *tower = model;
    const GemmaTower *gemma = tower->network;

    if (tower->settings.is_embedder)
        op_fold(pass, tower->residual, gemma->tokens);
    else
        op_call_host(pass, &(HostCall){gemma->tokens, false, true, take_pooled, (void *)tower});
    op_project(pass, gemma->tokens, &gemma->projection);
    tower_give_output(tower, pass);
}

static void find_taps(const Tower *tower, int down, int across, float *taps) {
    taps[0] = (float)across;
    taps[2] = (float)(tower->settings.table_side + down);
    taps[1] = taps[3] = 1;
}

// Loading.

// Keeps the entries that an image can reach, as [across, down][entry]. The embedder's safetensors have them as
// [entry][across, down].
static void load_positions(Tower *tower, Loader *loader, TensorName name) {
    int width = loader->config->hidden_size, side = tower->settings.vision.most_tokens * tower->settings.merged_side;
    const Tensor *stored = loader_find(loader, name);
    int entries = (int)MAX(stored ? MIN(stored->rows / 2, CONFIG_WIDTH_MAX) : 0, side);
    tower->settings.table_side = side;
    size_t counted = loader->info->weight_bytes, count = 2 * (size_t)side * (size_t)width;
    float *table = loader->backend ? loader_borrow(loader, count * sizeof *table) : NULL;
    loader_read_matrix(loader, name, 2 * entries, width, NULL);
    bool alternates = tower->settings.is_embedder && !loader->is_gguf;
    for (int i = 0; table && !loader->failed && i < 2 * side; i++) {
        int axis = i / side, entry = i % side, row = alternates ? 2 * entry + axis : axis * entries + entry;
        loader->failed = !tensor_read_floats(stored, row, 1, table + (size_t)i * width, loader->error);
    }
    loader->info->weight_bytes = counted;
    tower->positions.table = loader_vector(loader, table, (int)count);
    free(table);
}

static Norm load_unweighted_norm(Loader *loader, int count, float scale) {
    float *weights = loader_borrow(loader, (size_t)count * sizeof *weights);
    for (int i = 0; weights && i < count; i++) weights[i] = scale;
    Norm norm = {loader_vector(loader, weights, count), loader->config->epsilon};
    free(weights);
    return norm;
}

// The model scales its embeddings after images have been placed among them, so their rows are scaled down here.
static void load_projector(Tower *tower, Loader *loader, GemmaTower *gemma) {
    int width = loader->config->hidden_size, outputs = tower->settings.output_width;
    tower_enter_projector(loader);
    gemma->tokens = loader_rows(loader, ROWS_RESIDUAL, width);
    gemma->projection = (Projection){load_unweighted_norm(loader, width, 1 / sqrtf((float)outputs)), .part_count = 1};
    gemma->projection.parts->matrix = load_matrix(
        loader, (TensorName){"mm.input_projection.weight", "embed_vision.embedding_projection.weight"}, outputs, width);
    gemma->projection.parts->output = tower->output;
}

// A head's first half turns with `across` and its second with `down`, each within itself. So its quarters are put in
// the order that ROPE_HALVES needs, in the queries and the keys alike.
static int stored_dimension(const Loader *loader, int dimension) {
    static const int order[] = {2, 0, 3, 1};
    int size = loader->config->head_size / 4, quarter = dimension / size % 4;
    return dimension + (order[quarter] - quarter) * size;
}

static const Matrix *load_rotated_matrix(Loader *loader, TensorName name, int outputs, int inputs) {
    Tensor whole = loader_matrix(loader, name, outputs, inputs);
    void *held = loader_hold(loader, &whole);
    int32_t *order = loader_borrow(loader, (size_t)outputs * sizeof *order);
    for (int i = 0; order && i < outputs; i++) order[i] = stored_dimension(loader, i);
    Tensor view = loader->failed ? whole : tensor_view_chosen_rows(&whole, order, outputs);
    const Matrix *matrix = loader_hand_over(loader, &view);
    free(order);
    free(held);
    return matrix;
}

static Norm load_rotated_norm(Loader *loader, TensorName name) {
    int size = loader->config->head_size;
    float stored[HEAD_SIZE_MAX] = {0}, weights[HEAD_SIZE_MAX];
    loader_read_floats(loader, name, size, loader->backend ? stored : NULL);
    for (int i = 0; i < size; i++) weights[i] = stored[stored_dimension(loader, i)];
    return (Norm){loader_vector(loader, weights, size), loader->config->epsilon};
}

static RowClamp load_bounds(Loader *loader, TensorName module, const char *low, const char *high) {
    RowClamp bounds = {0};
    loader_read_floats(loader, TENSOR_OF(module, low), 1, loader->backend ? &bounds.low : NULL);
    loader_read_floats(loader, TENSOR_OF(module, high), 1, loader->backend ? &bounds.high : NULL);
    return bounds;
}

static Linear load_linear(Loader *loader, const GemmaTower *gemma, TensorName module, int outputs, int inputs,
                          bool is_rotated) {
    NameText text;
    TensorName name = module_tensor(&text, module, loader->is_gguf ? "weight" : "linear.weight");
    Linear linear = {.matrix = (is_rotated ? load_rotated_matrix : load_matrix)(loader, name, outputs, inputs)};
    if (!gemma->clamps) return linear;
    linear.input = load_bounds(loader, module, "input_min", "input_max");
    linear.output = load_bounds(loader, module, "output_min", "output_max");
    return linear;
}

static RowSum load_join(const Tower *tower, Loader *loader, const GemmaTower *gemma, TensorName name) {
    Norm norm = load_norm(loader, name, loader->config->hidden_size);
    return (RowSum){{{.input = tower->residual, .scale = 1}, {.input = gemma->branch, .norm = norm, .scale = 1}},
                    tower->residual};
}

static void load_layer(const Tower *tower, Loader *loader, const GemmaTower *gemma, GemmaLayer *layer) {
    const Config *config = loader->config;
    int width = config->hidden_size, heads = config->query_heads * config->head_size, ffn = config->ffn_size;
    layer->attention_norm = load_norm(loader, (TensorName){"ln1.weight", "input_layernorm.weight"}, width);
    layer->queries = load_linear(loader, gemma, (TensorName){"attn_q", "self_attn.q_proj"}, heads, width, true);
    layer->keys = load_linear(loader, gemma, (TensorName){"attn_k", "self_attn.k_proj"}, heads, width, true);
    layer->values = load_linear(loader, gemma, (TensorName){"attn_v", "self_attn.v_proj"}, heads, width, false);
    layer->attention.query_norm =
        load_rotated_norm(loader, (TensorName){"attn_q_norm.weight", "self_attn.q_norm.weight"});
    layer->attention.key_norm =
        load_rotated_norm(loader, (TensorName){"attn_k_norm.weight", "self_attn.k_norm.weight"});
    layer->attention_output =
        load_linear(loader, gemma, (TensorName){"attn_out", "self_attn.o_proj"}, width, heads, false);
    layer->join_attention =
        load_join(tower, loader, gemma, (TensorName){"attn_post_norm.weight", "post_attention_layernorm.weight"});

    layer->ffn_norm = load_norm(loader, (TensorName){"ln2.weight", "pre_feedforward_layernorm.weight"}, width);
    layer->gate = load_linear(loader, gemma, (TensorName){"ffn_gate", "mlp.gate_proj"}, ffn, width, false);
    layer->up = load_linear(loader, gemma, (TensorName){"ffn_up", "mlp.up_proj"}, ffn, width, false);
    layer->down = load_linear(loader, gemma, (TensorName){"ffn_down", "mlp.down_proj"}, width, ffn, false);
    layer->join_ffn =
        load_join(tower, loader, gemma, (TensorName){"ffn_post_norm.weight", "post_feedforward_layernorm.weight"});
}

static const float *load_standard(Tower *tower, Loader *loader, const char *name) {
    int width = loader->config->hidden_size;
    float *values = tower_keep(tower, loader, (size_t)width * sizeof *values);
    return loader_read_floats(loader, (TensorName){name, name}, width, values) ? values : NULL;
}

static void load(Tower *tower, Loader *loader) {
    const Config *config = loader->config;
    int width = config->hidden_size;
    GemmaTower *gemma = loader_allocate(loader, sizeof *gemma + (size_t)config->layers * sizeof(GemmaLayer));
    if (!gemma) return;
    tower->network = gemma;
    gemma->patches = tower_load_patches(tower, loader, false);
    load_positions(tower, loader, (TensorName){"position_embd.weight", "patch_embedder.position_embedding_table"});
    if (loader_find(loader, (TensorName){"std_bias", "std_bias"})) {
        gemma->center = load_standard(tower, loader, "std_bias");
        gemma->spread = load_standard(tower, loader, "std_scale");
    }
    gemma->pooled = tower_keep(tower, loader, (size_t)tower->settings.vision.most_tokens * width * sizeof(float));
    gemma->branch = loader_rows(loader, ROWS_RESIDUAL, width);
    gemma->hidden = loader_rows(loader, ROWS_OPERAND, config->ffn_size);
    gemma->clamps =
        loader_find(loader, (TensorName){"blk.0.attn_q.input_max", "encoder.layers.0.self_attn.q_proj.input_max"});
    if (gemma->clamps) {
        gemma->normed = loader_rows(loader, ROWS_RESIDUAL, width);
        gemma->gates = loader_rows(loader, ROWS_RESIDUAL, config->ffn_size);
        gemma->ups = loader_rows(loader, ROWS_RESIDUAL, config->ffn_size);
    }

    // The queries' norm stands in for a scale, and values are normed without weights.
    Attention attention = tower_load_attention(loader, true);
    attention.scale = 1;
    attention.value_norm = load_unweighted_norm(loader, config->head_size, 1);
    for (int i = 0; i < config->layers; i++) {
        tower_enter_layer(loader, "encoder.layers", i);
        gemma->layers[i].attention = attention;
        load_layer(tower, loader, gemma, &gemma->layers[i]);
    }
    load_projector(tower, loader, gemma);
}

static const Vector *load_pixel_vector(const Tower *tower, Loader *loader, TensorName name) {
    float *values = tower_read_patch_weights(tower, loader, name, 1);
    const Vector *vector = loader_vector(loader, values, tower_patch_width(&tower->settings));
    free(values);
    return vector;
}

static void load_embedder(Tower *tower, Loader *loader) {
    GemmaTower *gemma = loader_allocate(loader, sizeof *gemma);
    if (!gemma) return;
    tower->network = gemma;
    int side = tower->settings.patch_side;
    if (!loader->failed && tower_patch_width(&tower->settings) != 3 * side * side) { // a norm would count the padding
        error_set(loader->error, STATUS_UNSUPPORTED, "an embedder of patches of %d pixels is not supported", side);
        loader->failed = true;
    }
    TensorName pixel_norm = {"patch_norm.1", "patch_ln1"};
    gemma->pixel_norm.weight = load_pixel_vector(tower, loader, WEIGHT_OF(pixel_norm));
    gemma->pixel_norm.bias = load_pixel_vector(tower, loader, BIAS_OF(pixel_norm));
    gemma->patches = tower_load_patches(tower, loader, true);
    gemma->patch_norm = load_layer_norm(loader, (TensorName){"patch_norm.2", "patch_ln2"}, NULL);
    load_positions(tower, loader, (TensorName){"position_embd.weight", "pos_embedding"});
    gemma->position_norm = load_layer_norm(loader, (TensorName){"patch_norm.3", "pos_norm"}, NULL);
    gemma->pixel_norm.epsilon = gemma->patch_norm.epsilon = gemma->position_norm.epsilon = EMBEDDER_EPSILON;
    load_projector(tower, loader, gemma);
}

const TowerFamily tower_gemma4 = {
    .prefixes = {"model.vision_tower.", "vision_tower."},
    .patches = {"patch_embd", "patch_embedder.input_proj"},
    .load = load,
    .find_taps = find_taps,
    .vision = vision,
    .projector = projector,
};
const TowerFamily tower_gemma4_embedder = {
    .prefixes = {"model.vision_embedder.", "vision_embedder."},
    .patches = {"patch_embd", "patch_dense"},
    .keeps_pixel_range = true,
    .load = load_embedder,
    .find_taps = find_taps,
    .vision = embed,
    .projector = projector,
};
