// Gemma 4's text model: sliding-window layers with a full attention layer after every few, and a norm on each side of
// each sublayer. The small variants share KV between layers and give each layer an embedding of its own, and 26B-A4B
// has experts beside its feed-forward blocks.
#include "model/families/gemma4.h"

#include "model/blocks/experts.h"
#include "model/config/config_gguf.h"
#include "model/config/config_json.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

typedef struct {
    int shared_kv_ffn_size; // of the layers that share KV
    int per_layer_width;    // of each layer's own embedding; 0 for none
    bool keys_are_values;   // one matmul gives both, in the layers without a window
} Gemma4Config;

static Gemma4Config *own(const Config *config) {
    return config->own;
}

// Each sublayer writes `branch`, and its `join` adds that to the residual through a norm.
typedef struct {
    AttentionBlock attention;
    RowSum join_attention;
    FeedForwardBlock ffn;
    RowSum add_experts; // to the branch
    RowSum join_ffn;
    GatedProjection input_gate; // of the layer's own embedding
    const Matrix *input_output;
    RowSum join_input;
} Gemma4Layer;

typedef struct {
    const Matrix *table;
    Projection projection; // of the token's embedding
    RowSum combine;        // its output is [layer][per_layer_width]
    Rows *gated;
} PerLayerInputs;

typedef struct {
    Trunk trunk;
    Rows *branch, *routed;
    bool has_per_layer_inputs;
    PerLayerInputs inputs;
    int layer_count;
    Gemma4Layer layers[];
} Gemma4;

void gemma4_layer(const Trunk *trunk, Pass *pass, int index) {
    const Gemma4 *gemma = (const Gemma4 *)trunk;
    const Gemma4Layer *layer = &gemma->layers[index];
    Rows *residual = trunk->residual, *branch = gemma->branch;

    op_project(pass, residual, &layer->attention.input);
    op_attend(pass, &layer->attention.attention);
    op_project_set(pass, layer->attention.attention.output, layer->attention.output, branch);
    op_sum(pass, &layer->join_attention);

    op_project_gated(pass, residual, &layer->ffn.input);
    op_project_set(pass, layer->ffn.input.output, layer->ffn.output, branch);
    if (layer->ffn.has_experts) {
        op_mix_experts(pass, residual, &layer->ffn.moe);
        op_sum(pass, &layer->add_experts);
    }
    op_sum(pass, &layer->join_ffn);

    if (gemma->has_per_layer_inputs) {
        op_project_gated(pass, residual, &layer->input_gate);
        op_project_set(pass, layer->input_gate.output, layer->input_output, branch);
        op_sum(pass, &layer->join_input);
    }
}

static void forward(const void *model, Pass *pass) {
    const Gemma4 *gemma = model;
    Rows *residual = gemma->trunk.residual;

    op_embed(pass, gemma->trunk.embedding, residual);
    trunk_place_images(&gemma->trunk, pass);
    if (gemma->has_per_layer_inputs) {
        op_project(pass, residual, &gemma->inputs.projection); // before the scale, which it would only divide out
        op_embed(pass, gemma->inputs.table, gemma->inputs.combine.output);
        op_sum(pass, &gemma->inputs.combine);
    }
    op_sum(pass, &gemma->trunk.scale_embedding);

    for (int i = 0; i < gemma->layer_count; i++) {
        gemma4_layer(&gemma->trunk, pass, i);
        drafter_observe(gemma->trunk.drafter, pass, i);
    }
    op_sample(pass, residual, &gemma->trunk.head);
}

static Norm load_hidden_norm(Loader *loader, const char *gguf_name, const char *safetensors_name) {
    return load_norm(loader, (TensorName){gguf_name, safetensors_name}, loader->config->hidden_size);
}

// residual = scale * (residual + norm(branch))
static RowSum join(const Gemma4 *gemma, Norm norm, float scale) {
    Rows *residual = gemma->trunk.residual;
    return (RowSum){{{.input = residual, .scale = scale}, {.input = gemma->branch, .norm = norm, .scale = scale}},
                    residual};
}

static PerLayerInputs load_per_layer_inputs(Loader *loader) {
    const Config *config = loader->config;
    int width = own(config)->per_layer_width, whole = config->layers * width;
    Rows *projected = loader_rows(loader, ROWS_RESIDUAL, whole), *combined = loader_rows(loader, ROWS_RESIDUAL, whole);
    PerLayerInputs inputs = {.gated = loader_rows(loader, ROWS_OPERAND, width)};
    loader_enter_trunk(loader);
    Tensor table = loader_matrix(loader, (TensorName){"per_layer_token_embd.weight", "embed_tokens_per_layer.weight"},
                                 config->vocabulary, whole);
    inputs.table = loader_hand_over_table(loader, &table);
    load_projection_part(loader, &inputs.projection,
                         (TensorName){"per_layer_model_proj.weight", "per_layer_model_projection.weight"}, whole,
                         projected);
    Norm norm =
        load_norm(loader, (TensorName){"per_layer_proj_norm.weight", "per_layer_projection_norm.weight"}, width);
    inputs.combine = (RowSum){{{.input = combined, .scale = sqrtf((float)width / 2)},
                               {.input = projected, .norm = norm, .norm_width = width, .scale = sqrtf(0.5F)}},
                              combined};
    return inputs;
}

// The queries' norm stands in for a scale, and values are normed without weights.
static Attention complete_attention(Loader *loader, Attention attention) {
    float ones[HEAD_SIZE_MAX];
    for (int i = 0; i < attention.head_size; i++) ones[i] = 1;
    attention.scale = 1;
    attention.value_norm = (Norm){loader_vector(loader, ones, attention.head_size), loader->config->epsilon};
    return attention;
}

// The layers that share KV come last, and read the last layer of their kind that stores it.
static AttentionBlock load_attention(Loader *loader, const Attention *shared, bool shares_kv) {
    bool keys_are_values = own(loader->config)->keys_are_values && !shared->window;
    AttentionInputs own = keys_are_values ? PROJECTS_QUERIES_AND_KEYS : PROJECTS_ALL;
    return load_attention_weights(loader, shared, shares_kv ? PROJECTS_QUERIES : own, true);
}

static Norm load_router_norm(Loader *loader) {
    int width = loader->config->hidden_size;
    float *weights = loader->backend ? loader_borrow(loader, (size_t)width * sizeof *weights) : NULL;
    if (loader_read_floats(loader, (TensorName){"ffn_gate_inp.scale", "router.scale"}, width, weights))
        for (int i = 0; weights && i < width; i++) weights[i] /= sqrtf((float)width);
    Norm norm = {loader_vector(loader, weights, width), loader->config->epsilon};
    free(weights);
    return norm;
}

// In an NVFP4 GGUF file the same tensor holds the matrices' factors, which include the scales.
static const Vector *load_expert_scales(Loader *loader) {
    const Tensor *down = loader->is_gguf ? loader_find(loader, (TensorName){"ffn_down_exps.weight", NULL}) : NULL;
    if (down && down->factors) return NULL;
    TensorName scales = {"ffn_down_exps.scale", "router.per_expert_scale"};
    TensorName ollamas = {"ffn_gate_inp.per_expert_scale", NULL};
    return load_vector(loader, down && loader_find(loader, ollamas) ? ollamas : scales, loader->config->experts.count);
}

static void load_experts(Loader *loader, const Gemma4 *gemma, Gemma4Layer *layer) {
    static const ExpertNames names = {"router.proj.weight", "experts", "experts.switch_glu", .shared_gate = NULL};
    Moe moe = load_moe(loader, &names);
    moe.norm = load_hidden_norm(loader, "pre_ffw_norm_2.weight", "pre_feedforward_layernorm_2.weight");
    moe.router_norm = load_router_norm(loader);
    moe.expert_scales = load_expert_scales(loader);
    moe.activation = ACTIVATION_GELU_TANH;
    moe.output = gemma->routed;
    layer->ffn.has_experts = true;
    layer->ffn.moe = moe;

    Norm dense_norm = load_hidden_norm(loader, "post_ffw_norm_1.weight", "post_feedforward_layernorm_1.weight");
    Norm routed_norm = load_hidden_norm(loader, "post_ffw_norm_2.weight", "post_feedforward_layernorm_2.weight");
    layer->add_experts = (RowSum){{{.input = gemma->branch, .norm = dense_norm, .scale = 1},
                                   {.input = gemma->routed, .norm = routed_norm, .scale = 1}},
                                  gemma->branch};
}

static void load_layer_input(Loader *loader, const Gemma4 *gemma, Gemma4Layer *layer, float scale) {
    int width = own(loader->config)->per_layer_width, hidden = loader->config->hidden_size;
    layer->input_gate = (GatedProjection){
        .gate = load_matrix(loader, (TensorName){"inp_gate.weight", "per_layer_input_gate.weight"}, width, hidden),
        .output = gemma->inputs.gated,
        .activation = ACTIVATION_GELU_TANH,
        .factors = gemma->inputs.combine.output,
        .first_factor = (int)(layer - gemma->layers) * width,
    };
    layer->input_output =
        load_matrix(loader, (TensorName){"proj.weight", "per_layer_projection.weight"}, hidden, width);
    layer->join_input =
        join(gemma, load_hidden_norm(loader, "post_norm.weight", "post_per_layer_input_norm.weight"), scale);
}

// The layer's scalar multiplies its last sum.
static void load_after_attention(Loader *loader, const Gemma4 *gemma, Gemma4Layer *layer, int ffn_size,
                                 Rows *ffn_hidden) {
    float scalar = 1;
    loader_read_floats(loader, (TensorName){"layer_output_scale.weight", "layer_scalar"}, 1,
                       loader->backend ? &scalar : NULL);
    layer->join_attention =
        join(gemma, load_hidden_norm(loader, "post_attention_norm.weight", "post_attention_layernorm.weight"), 1);
    Norm norm = load_hidden_norm(loader, "ffn_norm.weight", "pre_feedforward_layernorm.weight");
    layer->ffn = load_dense_block(loader, norm, ffn_size, ffn_hidden);
    layer->ffn.input.activation = ACTIVATION_GELU_TANH;
    if (loader->config->experts.count) load_experts(loader, gemma, layer);
    layer->join_ffn = join(gemma, load_hidden_norm(loader, "post_ffw_norm.weight", "post_feedforward_layernorm.weight"),
                           gemma->has_per_layer_inputs ? 1 : scalar);
    if (gemma->has_per_layer_inputs) load_layer_input(loader, gemma, layer, scalar);
}

static Trunk *load(Loader *loader) {
    const Config *config = loader->config;
    Gemma4 *gemma = loader_allocate(loader, sizeof *gemma + (size_t)config->layers * sizeof(Gemma4Layer));
    if (!gemma) return NULL;
    Trunk *trunk = &gemma->trunk;
    *trunk = load_trunk(loader, false);
    trunk_scale_embedding(trunk, sqrtf((float)config->hidden_size));
    gemma->branch = loader_rows(loader, ROWS_RESIDUAL, config->hidden_size);
    if (config->experts.count) gemma->routed = loader_rows(loader, ROWS_RESIDUAL, config->hidden_size);
    gemma->has_per_layer_inputs = own(config)->per_layer_width > 0;
    if (gemma->has_per_layer_inputs) gemma->inputs = load_per_layer_inputs(loader);
    gemma->layer_count = config->layers;

    Attention full = complete_attention(loader, trunk->attention), sliding = {0};
    if (config->window.size) sliding = complete_attention(loader, load_window_attention(loader));
    Rows *shared_kv_hidden = own(config)->shared_kv_ffn_size == config->ffn_size
                                 ? trunk->ffn_hidden
                                 : loader_rows(loader, ROWS_OPERAND, own(config)->shared_kv_ffn_size);
    for (int i = 0; i < config->layers; i++) {
        bool shares_kv = i >= config->layers - config->shared_kv_layers;
        loader_enter_layer(loader, i);
        gemma->layers[i].attention = load_attention(loader, config->has_window[i] ? &sliding : &full, shares_kv);
        load_after_attention(loader, gemma, &gemma->layers[i],
                             shares_kv ? own(config)->shared_kv_ffn_size : config->ffn_size,
                             shares_kv ? shared_kv_hidden : trunk->ffn_hidden);
    }
    return trunk;
}

void gemma4_borrow_kv(Trunk *trunk) {
    Gemma4 *gemma = (Gemma4 *)trunk;
    for (int i = 0; i < gemma->layer_count; i++) gemma->layers[i].attention.attention.is_lent = true;
}

// Layers of one kind have one shape. If they do not, their tensors will not fit it.
static bool read_layer_overrides(const Json *layers, Config *config, Error *error) {
    for (size_t i = 0; i < layers->count; i++) {
        long layer = strtol(layers->keys[i].data, NULL, 10);
        const Json *entry = &layers->items[i];
        if (layer < 0 || layer >= MIN(config->layers, LAYERS_MAX) || !json_is(entry, JSON_OBJECT))
            return FAIL(error, STATUS_INVALID, "per_layer_config has a bad entry, \"%.40s\"", layers->keys[i].data);
        for (size_t j = 0; j < entry->count; j++)
            if (!str_is(entry->keys[j], "head_dim") && !str_is(entry->keys[j], "num_key_value_heads"))
                return FAIL(error, STATUS_UNSUPPORTED, "%.40s in per_layer_config is not supported",
                            entry->keys[j].data);
        int *head_size = config->has_window[layer] ? &config->window.head_size : &config->head_size;
        int *kv_heads = config->has_window[layer] ? &config->window.kv_heads : &config->kv_heads;
        *head_size = setting_count(entry, "head_dim", *head_size);
        *kv_heads = setting_count(entry, "num_key_value_heads", *kv_heads);
    }
    return true;
}

static bool read_heads(const Json *text, Config *config, Error *error) {
    config->window.head_size = config->head_size = setting_count(text, "head_dim", 256);
    config->window.kv_heads = config->kv_heads = setting_count(text, "num_key_value_heads", 4);
    own(config)->keys_are_values = json_bool_or(json_get(text, "attention_k_eq_v"), false);
    const Json *layers = json_get(text, "per_layer_config");
    if (json_is(layers, JSON_OBJECT)) return read_layer_overrides(layers, config, error);
    config->head_size = setting_count(text, "global_head_dim", 512);
    if (own(config)->keys_are_values)
        config->kv_heads = setting_count(text, "num_global_key_value_heads", config->kv_heads);
    return true;
}

// "Proportional" RoPE has the frequencies of a whole head, and turns only a share of its pairs.
static bool read_rope(const Json *text, bool slides, int head_size, RopeConfig *rope, Error *error) {
    const Json *entry = json_get(json_get(text, "rope_parameters"), slides ? "sliding_attention" : "full_attention");
    Str kind = json_string_or(json_get(entry, "rope_type"), entry || slides ? STR("default") : STR("proportional"));
    *rope = (RopeConfig){.dimensions = head_size, .base = setting_number(entry, "rope_theta", slides ? 1e4 : 1e6)};
    if (str_is(kind, "default")) return true;
    if (!str_is(kind, "proportional"))
        return FAIL(error, STATUS_UNSUPPORTED, "position scaling \"%.*s\" is not supported for Gemma 4",
                    STR_ARGS(kind));
    double share = setting_number(entry, "partial_rotary_factor", entry ? 1 : 0.25);
    if (!(share >= 0 && share <= 1)) return FAIL(error, STATUS_INVALID, "partial_rotary_factor is not between 0 and 1");
    rope->still_pairs = head_size / 2 - (int)(share * head_size / 2);
    rope->factor = setting_number(entry, "factor", 1);
    rope->original_context = 1;
    rope->scaling = rope->factor == 1 ? ROPE_PLAIN : ROPE_LINEAR;
    return true;
}

static void read_experts(const Json *text, Config *config) {
    config->experts.count = setting_count(text, "num_experts", -1);
    config->experts.chosen = setting_count(text, "top_k_experts", -1);
    config->experts.width =
        setting_count(text, "moe_intermediate_size", setting_count(text, "expert_intermediate_size", -1));
    config->experts.renormalizes = true;
}

// The last layer never has a window, whatever the list says.
static bool read_layer_types(const Json *text, Config *config, Error *error) {
    config_flag_layers(config->has_window, 6);
    if (config->layers >= 1 && config->layers <= LAYERS_MAX) config->has_window[config->layers - 1] = false;
    return config_layer_types_from_json(text, config->layers - 1, "sliding_attention", config->has_window, error);
}

static bool read_json(const Checkpoint *checkpoint, const Json *text, Config *config, Error *error) {
    if (json_is_text(json_get(text, "use_bidirectional_attention"), "all"))
        return FAIL(error, STATUS_UNSUPPORTED, "use_bidirectional_attention \"all\" is not supported");
    Str model_type = json_string_or(json_get(checkpoint_config(checkpoint), "model_type"), STR(""));
    bool is_unified = str_starts_with(model_type, STR("gemma4_unified")); // the same text model, with other defaults
    config->window.size = setting_count(text, "sliding_window", is_unified ? 1024 : 512);
    const Json *two_way = json_get(text, "use_bidirectional_attention");
    config->sees_whole_images = two_way ? json_is_text(two_way, "vision") : is_unified;
    config->logit_cap = (float)setting_number(text, "final_logit_softcapping", 0);
    own(config)->per_layer_width = setting_count(text, "hidden_size_per_layer_input", is_unified ? 0 : 256);
    config->shared_kv_layers = setting_count(text, "num_kv_shared_layers", 0);
    bool doubles = config->shared_kv_layers > 0 && json_bool_or(json_get(text, "use_double_wide_mlp"), false);
    own(config)->shared_kv_ffn_size = config_count((int64_t)config->ffn_size * (doubles ? 2 : 1));
    if (json_bool_or(json_get(text, "enable_moe_block"), false)) read_experts(text, config);
    return config_require_gelu_tanh(text, error) && read_layer_types(text, config, error) &&
           read_heads(text, config, error) && read_rope(text, false, config->head_size, &config->rope, error) &&
           read_rope(text, true, config->window.head_size, &config->window.rope, error);
}

// No setting says so: the layers without a window just lack the matrix.
static bool keys_are_values(const Checkpoint *checkpoint, const Config *config) {
    for (int i = 0; i < MIN(config->layers, LAYERS_MAX); i++) {
        if (config->has_window[i]) continue;
        char own[48], fused[48];
        snprintf(own, sizeof own, "blk.%d.attn_v.weight", i);
        snprintf(fused, sizeof fused, "blk.%d.attn_qkv.weight", i);
        if (checkpoint_tensor(checkpoint, own) || checkpoint_tensor(checkpoint, fused)) return false;
    }
    return true;
}

// Layers of one kind have one shape. If they do not, their tensors will not fit it.
static bool read_gguf(const Checkpoint *checkpoint, Config *config, Error *error) {
    GgufSection model = config_section(checkpoint, config);
    const GgufValue *slides = section_find(model, "attention.sliding_window_pattern");
    if (gguf_array_count(slides) < (size_t)MAX(config->layers, 0))
        return FAIL(error, STATUS_INVALID, "gemma4.attention.sliding_window_pattern does not list every layer");
    for (int i = 0; i < MIN(config->layers, LAYERS_MAX); i++) {
        config->has_window[i] = gguf_integer_at(slides, (size_t)i, 0) != 0;
        *(config->has_window[i] ? &config->window.kv_heads : &config->kv_heads) =
            section_count_at(model, "attention.head_count_kv", i);
    }
    config->rope.needs_divisors = true; // only they tell which pairs do not turn
    config->window.size = section_count(model, "attention.sliding_window", -1);
    config->window.head_size = section_count(model, "attention.key_length_swa", -1);
    config->window.rope = (RopeConfig){
        .dimensions = section_count(model, "rope.dimension_count_swa", config->window.head_size),
        .base = section_number(model, "rope.freq_base_swa", 10000),
    };
    config->ffn_size = section_count_at(model, "feed_forward_length", 0);
    own(config)->shared_kv_ffn_size = section_count_at(model, "feed_forward_length", MAX(config->layers - 1, 0));
    config->shared_kv_layers = section_count(model, "attention.shared_kv_layers", 0);
    own(config)->per_layer_width = section_count(model, "embedding_length_per_layer_input", 0);
    config->logit_cap = (float)section_number(model, "final_logit_softcapping", 0);
    own(config)->keys_are_values = keys_are_values(checkpoint, config);
    config->sees_whole_images = !own(config)->per_layer_width; // no setting says so, but only E2B and E4B are causal
    return true;
}

static bool check(const Config *config, Error *error) {
    int widest = CONFIG_WIDTH_MAX / config->layers;
    return config_check_range("feed-forward size", own(config)->shared_kv_ffn_size, 1, CONFIG_WIDTH_MAX, error) &&
           config_check_range("per-layer embedding size", own(config)->per_layer_width, 0, widest, error);
}

static void sign(const Config *config, Signature *signature) {
    config_sign(signature, " gemma %d %d %d", config->shared_kv_layers, own(config)->per_layer_width,
                own(config)->keys_are_values);
    // Stored caches have this part in their keys even for a model with no window.
    if (!config->window.size) config_sign_window(config, signature);
}

static const ModelSampling sampling = {.temperature = 1, .top_p = 0.95F, .top_k = 64, .without_thinking = {1, 0.95F}};

const Family family_gemma4 = {
    .name = "gemma4",
    .model_types = {"gemma4_text", "gemma4_unified", "gemma4_unified_text"},
    .gguf_architecture = "gemma4",
    .tower = TOWER_GEMMA4,
    .experts = EXPERTS_MAY_JOIN_FFN,
    .sampling = &sampling,
    .defaults.tied_head = true,
    .own_config_size = sizeof(Gemma4Config),
    .read_json = read_json,
    .read_gguf = read_gguf,
    .check = check,
    .sign = sign,
    .signs_own_state = true,
    .load = load,
    .forward = forward,
};
