// Llama, and the Qwen models that differ from it only by biases (Qwen2) or by norms on the heads (Qwen3), and
// perhaps by experts.
#include "model/blocks/blocks.h"
#include "model/config/config_gguf.h"
#include "model/config/config_json.h"
#include "model/config/family.h"

extern const Family family_qwen3, family_qwen3_moe;

typedef struct {
    AttentionBlock attention;
    FeedForwardBlock ffn;
} LlamaLayer;

typedef struct {
    Trunk trunk;
    int layer_count;
    LlamaLayer layers[];
} Llama;

static void forward(const void *model, Pass *pass) {
    const Llama *llama = model;
    Rows *residual = llama->trunk.residual;

    op_embed(pass, llama->trunk.embedding, residual);
    trunk_place_images(&llama->trunk, pass);
    for (const LlamaLayer *layer = llama->layers; layer < llama->layers + llama->layer_count; layer++) {
        op_project(pass, residual, &layer->attention.input);
        op_attend(pass, &layer->attention.attention);
        op_project_add(pass, layer->attention.attention.output, layer->attention.output, residual);
        feed_forward(pass, &layer->ffn, residual);
        drafter_observe(llama->trunk.drafter, pass, (int)(layer - llama->layers));
    }
    op_sample(pass, residual, &llama->trunk.head);
}

static Trunk *load(Loader *loader) {
    const Config *config = loader->config;
    Llama *llama = loader_allocate(loader, sizeof *llama + (size_t)config->layers * sizeof(LlamaLayer));
    if (!llama) return NULL;
    llama->trunk = load_trunk(loader, false);
    llama->layer_count = config->layers;

    for (int i = 0; i < config->layers; i++) {
        loader_enter_layer(loader, i);
        llama->layers[i].attention = load_attention_block(
            loader, &llama->trunk.attention, config->family == &family_qwen3 || config->family == &family_qwen3_moe);
        llama->layers[i].ffn =
            load_feed_forward_block(loader, "ffn_norm.weight", config_has_experts(config, i), llama->trunk.ffn_hidden);
    }
    return &llama->trunk;
}

static bool read_json(const Checkpoint *checkpoint, const Json *text, Config *config, Error *error) {
    (void)checkpoint;
    return config_require_silu(text, error) && config_refuse_flag(text, "use_sliding_window", error) &&
           config_layer_types_from_json(text, config->layers, NULL, NULL, error);
}

static bool read_qwen3_moe_json(const Checkpoint *checkpoint, const Json *text, Config *config, Error *error) {
    config->experts.renormalizes = json_bool_or(json_get(text, "norm_topk_prob"), false);
    config_sparse_layers_from_json(text, config);
    return read_json(checkpoint, text, config, error);
}

// The converter reorders the rows of Llama's queries and keys, so that RoPE's pairs lie side by side.
static bool read_llama_gguf(const Checkpoint *checkpoint, Config *config, Error *error) {
    (void)checkpoint;
    (void)error;
    config->rope.adjacent_pairs = true;
    return true;
}

// From Qwen3's model cards. They also offer a presence penalty against endless repetition, but not for code.
const ModelSampling qwen_sampling = {
    .temperature = 0.6F, .top_p = 0.95F, .top_k = 20, .without_thinking = {0.7F, 0.8F}};

const Family family_llama = {
    .name = "llama",
    .model_types = {"idefics3", "smolvlm"},
    .gguf_architecture = "llama",
    .tower = TOWER_SMOLVLM,
    .read_json = read_json,
    .read_gguf = read_llama_gguf,
    .signs_own_state = true,
    .load = load,
    .forward = forward,
};
const Family family_qwen2 = {
    .name = "qwen2",
    .gguf_architecture = "qwen2",
    .sampling = &qwen_sampling,
    .read_json = read_json,
    .signs_own_state = true,
    .load = load,
    .forward = forward,
};
const Family family_qwen3 = {
    .name = "qwen3",
    .gguf_architecture = "qwen3",
    .sampling = &qwen_sampling,
    .read_json = read_json,
    .signs_own_state = true,
    .load = load,
    .forward = forward,
};
const Family family_qwen3_moe = {
    .name = "qwen3-moe",
    .model_types = {"qwen3_moe"},
    .gguf_architecture = "qwen3moe",
    .experts = EXPERTS_REPLACE_FFN,
    .sampling = &qwen_sampling,
    .read_json = read_qwen3_moe_json,
    .signs_own_state = true,
    .load = load,
    .forward = forward,
};
