// Qwen3-Next and Qwen3.5 to 3.8, dense or with experts: Gated DeltaNet layers, with a gated attention layer after every
// few.
#include "model/blocks/delta_block.h"
#include "model/config/config_json.h"
#include "model/config/family.h"

typedef struct {
    bool is_delta;
    union {
        DeltaBlock delta;
        AttentionBlock attention;
    };
    FeedForwardBlock ffn;
} QwenLayer;

typedef struct {
    Trunk trunk;
    int layer_count;
    QwenLayer layers[];
} Qwen;

static void forward(const void *model, Pass *pass) {
    const Qwen *qwen = model;
    Rows *residual = qwen->trunk.residual;

    op_embed(pass, qwen->trunk.embedding, residual);
    trunk_place_images(&qwen->trunk, pass);
    for (const QwenLayer *layer = qwen->layers; layer < qwen->layers + qwen->layer_count; layer++) {
        if (layer->is_delta) {
            op_project(pass, residual, &layer->delta.input);
            op_delta_rule(pass, &layer->delta.rule);
            op_project_add(pass, layer->delta.rule.output, layer->delta.output, residual);
        } else {
            op_project(pass, residual, &layer->attention.input);
            op_attend(pass, &layer->attention.attention);
            op_project_add(pass, layer->attention.attention.output, layer->attention.output, residual);
        }
        feed_forward(pass, &layer->ffn, residual);
        drafter_observe(qwen->trunk.drafter, pass, (int)(layer - qwen->layers));
    }
    op_sample(pass, residual, &qwen->trunk.head);
}

static Trunk *load(Loader *loader) {
    const Config *config = loader->config;
    Qwen *qwen = loader_allocate(loader, sizeof *qwen + (size_t)config->layers * sizeof(QwenLayer));
    if (!qwen) return NULL;
    loader->norms_lack_one = hybrid_is_unconverted(loader);
    qwen->trunk = load_trunk(loader, true);
    qwen->layer_count = config->layers;

    DeltaRule rule = load_shared_delta_rule(loader);
    for (int i = 0; i < config->layers; i++) {
        QwenLayer *layer = &qwen->layers[i];
        loader_enter_layer(loader, i);
        layer->is_delta = config->is_delta_layer[i];
        if (layer->is_delta)
            layer->delta = load_delta_block(loader, rule);
        else
            layer->attention = load_attention_block(loader, &qwen->trunk.attention, true);
        layer->ffn = load_feed_forward_block(loader, "post_attention_norm.weight", config_has_experts(config, i),
                                             qwen->trunk.ffn_hidden);
    }
    return &qwen->trunk;
}

static bool read_json(const Checkpoint *checkpoint, const Json *text, Config *config, Error *error) {
    (void)checkpoint;
    return config_require_silu(text, error) && hybrid_read_json(text, config, error);
}

static bool read_next_json(const Checkpoint *checkpoint, const Json *text, Config *config, Error *error) {
    config->groups_delta_inputs = true;
    config->experts.renormalizes = json_bool_or(json_get(text, "norm_topk_prob"), true);
    config_sparse_layers_from_json(text, config);
    return read_json(checkpoint, text, config, error);
}

static bool read_next_gguf(const Checkpoint *checkpoint, Config *config, Error *error) {
    config->groups_delta_inputs = true;
    return hybrid_read_gguf(checkpoint, config, error);
}

extern const ModelSampling qwen_sampling;

const Family family_qwen3_next = {
    .name = "qwen3-next",
    .model_types = {"qwen3_next"},
    .gguf_architecture = "qwen3next",
    .experts = EXPERTS_REPLACE_FFN,
    .may_have_mtp = true,
    .sampling = &qwen_sampling,
    .defaults = {.head_size = 256, .rotated_share = 0.25},
    .read_json = read_next_json,
    .read_gguf = read_next_gguf,
    .check = hybrid_check,
    .load = load,
    .forward = forward,
};
const Family family_qwen35 = {
    .name = "qwen3.5",
    .model_types = {"qwen3_5", "qwen3_5_text"},
    .gguf_architecture = "qwen35",
    .tower = TOWER_QWEN,
    .may_have_mtp = true,
    .sampling = &hybrid_sampling,
    .defaults.rotated_share = 0.25,
    .read_json = read_json,
    .read_gguf = hybrid_read_gguf,
    .check = hybrid_check,
    .signs_own_state = true,
    .load = load,
    .forward = forward,
};
const Family family_qwen35_moe = {
    .name = "qwen3.5-moe",
    .model_types = {"qwen3_5_moe", "qwen3_5_moe_text"},
    .gguf_architecture = "qwen35moe",
    .tower = TOWER_QWEN,
    .experts = EXPERTS_REPLACE_FFN,
    .may_have_mtp = true,
    .sampling = &hybrid_sampling,
    .defaults.rotated_share = 0.25,
    .read_json = read_json,
    .read_gguf = hybrid_read_gguf,
    .check = hybrid_check,
    .signs_own_state = true,
    .load = load,
    .forward = forward,
};
