// Nemotron-H, from Nemotron-H 4B to Nemotron 3 Nano. Each layer is one block: Mamba-2, attention without positions, a
// dense network or experts.
#include "backend/program/mamba_shape.h"
#include "model/blocks/delta_block.h"
#include "model/blocks/experts.h"
#include "model/config/config_gguf.h"
#include "model/config/config_json.h"
#include "model/config/family.h"

#include <math.h>
#include <stdio.h>

typedef enum { BLOCK_MAMBA, BLOCK_ATTENTION, BLOCK_DENSE, BLOCK_EXPERTS, BLOCK_KINDS } BlockKind;

typedef struct {
    BlockKind kinds[LAYERS_MAX];
    MambaShape mamba;
    float expert_scale;
} NemotronConfig;

typedef struct {
    Projection input;
    Mamba scan;
    const Matrix *output;
} MambaBlock;

typedef struct {
    BlockKind kind;
    union {
        MambaBlock mamba;
        AttentionBlock attention;
        FeedForwardBlock ffn;
    };
} NemotronLayer;

typedef struct {
    Trunk trunk;
    int layer_count;
    NemotronLayer layers[];
} Nemotron;

static void forward(const void *model, Pass *pass) {
    const Nemotron *nemotron = model;
    Rows *residual = nemotron->trunk.residual;

    op_embed(pass, nemotron->trunk.embedding, residual);
    for (int i = 0; i < nemotron->layer_count; i++) {
        const NemotronLayer *layer = &nemotron->layers[i];
        if (layer->kind == BLOCK_MAMBA) {
            op_project(pass, residual, &layer->mamba.input);
            op_mamba(pass, &layer->mamba.scan);
            op_project_add(pass, layer->mamba.scan.output, layer->mamba.output, residual);
        } else if (layer->kind == BLOCK_ATTENTION) {
            op_project(pass, residual, &layer->attention.input);
            op_attend(pass, &layer->attention.attention);
            op_project_add(pass, layer->attention.attention.output, layer->attention.output, residual);
        } else {
            feed_forward(pass, &layer->ffn, residual);
        }
        drafter_observe(nemotron->trunk.drafter, pass, i);
    }
    op_sample(pass, residual, &nemotron->trunk.head);
}

// Loading.

// What safetensors files call the tensors that the shared blocks ask for.
static const Renaming renamings[] = {
    {"embed_tokens.", "embeddings."},
    {"norm.", "norm_f."},
    {"input_layernorm.", "norm."},
    {"self_attn.", "mixer."},
    {"mixer.switch_mlp.up_proj.", "mixer.switch_mlp.fc1."},
    {"mixer.switch_mlp.down_proj.", "mixer.switch_mlp.fc2."},
    {NULL, NULL},
};

static MambaBlock load_mamba_block(Loader *loader, Mamba scan) {
    int heads = scan.shape.heads, width = mamba_width(scan.shape), channels = mamba_channels(scan.shape);
    Projection input = {.norm = load_input_norm(loader)};
    load_projection_part(loader, &input, (TensorName){"ssm_in.weight", "mixer.in_proj.weight"},
                         mamba_input_width(scan.shape), scan.input);
    scan.convolution =
        load_vector(loader, (TensorName){"ssm_conv1d.weight", "mixer.conv1d.weight"}, channels * DELTA_CONV_WIDTH);
    scan.convolution_bias = load_vector(loader, (TensorName){"ssm_conv1d.bias", "mixer.conv1d.bias"}, channels);
    scan.decay_rate = load_decay_rates(loader, "mixer.A_log", heads);
    scan.step_bias = load_vector(loader, (TensorName){"ssm_dt.bias", "mixer.dt_bias"}, heads);
    scan.skip = load_vector(loader, (TensorName){"ssm_d", "mixer.D"}, heads);
    scan.output_norm = load_norm(loader, (TensorName){"ssm_norm.weight", "mixer.norm.weight"}, width);
    loader_refuse(loader, (TensorName){"ssm_in.bias", "mixer.in_proj.bias"});
    TensorName output = {"ssm_out.weight", "mixer.out_proj.weight"};
    return (MambaBlock){input, scan, load_matrix(loader, output, loader->config->hidden_size, width)};
}

// The matrix that the files call "up" is the one that is activated, which the ops call the gate.
static FeedForwardBlock load_dense(Loader *loader, Rows *hidden) {
    int narrow = loader->config->hidden_size, width = loader->config->ffn_size;
    FeedForwardBlock block = {
        .input = {.norm = load_input_norm(loader), .output = hidden, .activation = ACTIVATION_RELU_SQUARED}};
    block.input.gate = load_matrix(loader, (TensorName){"ffn_up.weight", "mixer.up_proj.weight"}, width, narrow);
    block.output = load_matrix(loader, (TensorName){"ffn_down.weight", "mixer.down_proj.weight"}, narrow, width);
    loader_refuse(loader, (TensorName){"ffn_down.bias", "mixer.down_proj.bias"});
    return block;
}

static FeedForwardBlock load_experts(Loader *loader, const Vector *scales) {
    const Config *config = loader->config;
    int narrow = config->hidden_size, width = config->experts.shared_width;
    Norm norm = load_input_norm(loader);
    Moe moe =
        load_moe(loader, &(ExpertNames){"mixer.gate.weight", "mixer.experts", "mixer.switch_mlp", .lacks_up = true});
    moe.norm = moe.router_norm = norm;
    moe.activation = ACTIVATION_RELU_SQUARED;
    moe.expert_scales = scales;
    moe.choice_bias = load_vector(loader, (TensorName){"exp_probs_b.bias", "mixer.gate.e_score_correction_bias"},
                                  config->experts.count);
    loader->in_moe = true;
    moe.shared.gate =
        load_matrix(loader, (TensorName){"ffn_up_shexp.weight", "mixer.shared_experts.up_proj.weight"}, width, narrow);
    moe.shared.down = load_matrix(
        loader, (TensorName){"ffn_down_shexp.weight", "mixer.shared_experts.down_proj.weight"}, narrow, width);
    loader->in_moe = false;
    loader_refuse(loader, (TensorName){"ffn_down_shexp.bias", "mixer.shared_experts.down_proj.bias"});
    loader_refuse(loader, (TensorName){"ffn_down_exps.scale", "mixer.experts.0.down_proj.bias"});
    return (FeedForwardBlock){.has_experts = true, .moe = moe};
}

static const Vector *load_expert_scales(Loader *loader, float scale) {
    float scales[EXPERTS_MAX];
    for (int i = 0; i < EXPERTS_MAX; i++) scales[i] = scale;
    return loader->config->experts.count ? loader_vector(loader, scales, loader->config->experts.count) : NULL;
}

static Trunk *load(Loader *loader) {
    const Config *config = loader->config;
    const NemotronConfig *own = config->own;
    Nemotron *nemotron = loader_allocate(loader, sizeof *nemotron + (size_t)config->layers * sizeof(NemotronLayer));
    if (!nemotron) return NULL;
    loader->renamings = renamings;
    if (!loader->is_gguf)
        loader->trunk_prefix =
            checkpoint_tensor(loader->checkpoint, "model.embeddings.weight") ? "model." : "backbone.";
    nemotron->trunk = load_trunk(loader, false);
    nemotron->layer_count = config->layers;

    Mamba scan = {.shape = own->mamba};
    scan.input = loader_rows(loader, ROWS_PROJECTED, mamba_input_width(own->mamba));
    scan.output = loader_rows(loader, ROWS_OPERAND, mamba_width(own->mamba));
    const Vector *expert_scales = load_expert_scales(loader, own->expert_scale);
    for (int i = 0; i < config->layers; i++) {
        NemotronLayer *layer = &nemotron->layers[i];
        loader_enter_layer(loader, i);
        layer->kind = own->kinds[i];
        if (layer->kind == BLOCK_MAMBA)
            layer->mamba = load_mamba_block(loader, scan);
        else if (layer->kind == BLOCK_ATTENTION)
            layer->attention = load_attention_block(loader, &nemotron->trunk.attention, false);
        else if (layer->kind == BLOCK_DENSE)
            layer->ffn = load_dense(loader, nemotron->trunk.ffn_hidden);
        else
            layer->ffn = load_experts(loader, expert_scales);
    }
    return &nemotron->trunk;
}

// Settings.

// Sets what follows from the kinds of the layers, and drops the settings of those that the model lacks.
static void complete(Config *config) {
    const NemotronConfig *own = config->own;
    int counts[BLOCK_KINDS] = {0};
    for (int i = 0; i < MIN(config->layers, LAYERS_MAX); i++) {
        counts[own->kinds[i]]++;
        config->is_delta_layer[i] = own->kinds[i] == BLOCK_MAMBA;
        config->keeps_no_state[i] = own->kinds[i] == BLOCK_DENSE || own->kinds[i] == BLOCK_EXPERTS;
        config->experts.skips_layer[i] = own->kinds[i] != BLOCK_EXPERTS;
    }
    if (!counts[BLOCK_EXPERTS]) memset(&config->experts, 0, sizeof config->experts);
    if (!counts[BLOCK_DENSE]) config->ffn_size = MAX(config->experts.width, 1);
    // The files name a RoPE, but no position is rotated.
    config->rope = (RopeConfig){.dimensions = 2, .still_pairs = 1, .base = 2};
}

static bool check_variant(int convolution_width, int latent_size, int expert_groups, Error *error) {
    if (convolution_width != DELTA_CONV_WIDTH)
        return FAIL(error, STATUS_UNSUPPORTED, "Mamba-2 layers need a convolution of %d, not %d", DELTA_CONV_WIDTH,
                    convolution_width);
    if (latent_size)
        return FAIL(error, STATUS_UNSUPPORTED,
                    "latent experts (moe_latent_size), as in Nemotron 3 Super, are not supported");
    return expert_groups <= 1 ||
           FAIL(error, STATUS_UNSUPPORTED, "experts that are chosen by group (n_group) are not supported");
}

// A file spells the layers as one letter each, or lists them under the names of either version of transformers.
static bool read_kinds(const Json *text, Config *config, Error *error) {
    static const char *const names[BLOCK_KINDS][3] = {{"M", "mamba", "linear_attention"},
                                                      {"*", "attention", "full_attention"},
                                                      {"-", "mlp", "mlp"},
                                                      {"E", "moe", "moe"}};
    NemotronConfig *own = config->own;
    const Json *list = json_get(text, "layers_block_type");
    Str pattern = json_string_or(json_get(text, "hybrid_override_pattern"), STR(""));
    config->layers = config_count((int64_t)(list ? json_count(list) : pattern.size));
    for (size_t i = 0; (int)i < MIN(config->layers, LAYERS_MAX); i++) {
        Str name = list ? json_string_or(json_at(list, i), STR("")) : str_slice(pattern, i, i + 1);
        BlockKind kind = 0;
        while (kind < BLOCK_KINDS && !str_is(name, names[kind][0]) && !str_is(name, names[kind][1]) &&
               !str_is(name, names[kind][2]))
            kind++;
        if (kind == BLOCK_KINDS)
            return FAIL(error, STATUS_UNSUPPORTED, "layer %zu has the unsupported type \"%.*s\"", i, STR_ARGS(name));
        own->kinds[i] = kind;
    }
    return true;
}

// NVIDIA's code and vLLM limit the step by this key alone, which published models leave at [0, infinity].
static bool refuse_step_limit(const Json *text, Error *error) {
    const Json *limits = json_get(text, "time_step_limit");
    return (json_number_or(json_at(limits, 0), 0) <= 0 && json_number_or(json_at(limits, 1), INFINITY) > 1e30) ||
           FAIL(error, STATUS_UNSUPPORTED, "a time_step_limit is not supported");
}

static bool read_json(const Checkpoint *checkpoint, const Json *text, Config *config, Error *error) {
    (void)checkpoint;
    NemotronConfig *own = config->own;
    if (!read_kinds(text, config, error)) return false;
    config->epsilon = (float)setting_number(text, "layer_norm_epsilon", 1e-5);
    config->head_size = setting_count(text, "head_dim", setting_count(text, "attention_head_dim", config->head_size));
    own->mamba = (MambaShape){setting_count(text, "mamba_num_heads", -1), setting_count(text, "mamba_head_dim", -1),
                              setting_count(text, "n_groups", setting_count(text, "mamba_n_groups", 8)),
                              setting_count(text, "ssm_state_size", 128)};
    config->experts.count = setting_count(text, "n_routed_experts", -1);
    config->experts.chosen = setting_count(text, "num_experts_per_tok", -1);
    config->experts.width = setting_count(text, "moe_intermediate_size", -1);
    config->experts.shared_width = setting_count(text, "moe_shared_expert_intermediate_size", -1);
    config->experts.renormalizes = json_bool_or(json_get(text, "norm_topk_prob"), true);
    own->expert_scale = (float)setting_number(text, "routed_scaling_factor", 1);
    complete(config);
    return config_require_activation(text, "mlp_hidden_act", "relu2", NULL, error) &&
           config_require_activation(text, "mamba_hidden_act", "silu", "swish", error) &&
           refuse_step_limit(text, error) &&
           (!json_get(text, "sliding_window") || FAIL(error, STATUS_UNSUPPORTED, "sliding_window is not supported")) &&
           check_variant(setting_count(text, "conv_kernel", setting_count(text, "mamba_d_conv", DELTA_CONV_WIDTH)),
                         setting_count(text, "moe_latent_size", 0), setting_count(text, "n_group", 1), error);
}

static const Tensor *layer_tensor(const Checkpoint *checkpoint, int layer, const char *name) {
    char full_name[NAME_MAX_BYTES];
    snprintf(full_name, sizeof full_name, "blk.%d.%s", layer, name);
    return checkpoint_tensor(checkpoint, full_name);
}

// The tensors tell a layer's kind. The metadata cannot tell dense layers from those with experts.
static bool read_gguf(const Checkpoint *checkpoint, Config *config, Error *error) {
    GgufSection model = config_section(checkpoint, config);
    NemotronConfig *own = config->own;
    for (int i = 0; i < MIN(config->layers, LAYERS_MAX); i++) {
        const Tensor *up = layer_tensor(checkpoint, i, "ffn_up.weight");
        int kv_heads = section_count_at(model, "attention.head_count_kv", i);
        own->kinds[i] = up                                                   ? BLOCK_DENSE
                        : layer_tensor(checkpoint, i, "ffn_gate_inp.weight") ? BLOCK_EXPERTS
                        : kv_heads > 0                                       ? BLOCK_ATTENTION
                                                                             : BLOCK_MAMBA;
        if (up) config->ffn_size = config_count(up->rows);
        config->kv_heads = MAX(config->kv_heads, kv_heads);
    }
    if (config->epsilon == 0) config->epsilon = (float)section_number(model, "attention.layer_norm_epsilon", 0);
    int heads = section_count(model, "ssm.time_step_rank", -1);
    own->mamba = (MambaShape){heads, section_count(model, "ssm.inner_size", -1) / MAX(heads, 1),
                              section_count(model, "ssm.group_count", -1), section_count(model, "ssm.state_size", -1)};
    config->experts.shared_width = section_count(model, "expert_shared_feed_forward_length", -1);
    config->experts.renormalizes = section_count(model, "expert_weights_norm", 0) > 0;
    own->expert_scale = (float)section_number(model, "expert_weights_scale", 1);
    complete(config);
    return check_variant(section_count(model, "ssm.conv_kernel", -1), section_count(model, "moe_latent_size", 0),
                         section_count(model, "expert_group_count", 1), error);
}

static bool check(const Config *config, Error *error) {
    const NemotronConfig *own = config->own;
    return config_check_grouping("Mamba head count", own->mamba.heads, own->mamba.groups, error) &&
           config_check_range("Mamba head size", own->mamba.head_size, 1, HEAD_SIZE_MAX, error) &&
           config_check_range("Mamba state size", own->mamba.state_size, 1, MAMBA_STATE_SIZE_MAX, error) &&
           (!config->experts.count ||
            (config_check_range("shared expert size", config->experts.shared_width, 1, CONFIG_WIDTH_MAX, error) &&
             config_check_range("experts' scaling factor", own->expert_scale, 1e-3, 1e3, error)));
}

static void sign(const Config *config, Signature *signature) {
    const NemotronConfig *own = config->own;
    config_sign(signature, " cells %d", own->mamba.state_size);
    if (config->experts.count) config_sign(signature, " scale %a", own->expert_scale);
}

// What the model cards advise for reasoning and for calling tools.
static const ModelSampling sampling = {.temperature = 0.6F, .top_p = 0.95F, .without_thinking = {0.6F, 0.95F}};

// Safetensors have one name for both, and GGUF has two.
#define NEMOTRON_H(architecture)                                                                                       \
    {.name = "nemotron-h",                                                                                             \
     .gguf_architecture = (architecture),                                                                              \
     .experts = EXPERTS_MAY_JOIN_FFN,                                                                                  \
     .sampling = &sampling,                                                                                            \
     .defaults = {.kv_heads = 8, .head_size = 128},                                                                    \
     .own_config_size = sizeof(NemotronConfig),                                                                        \
     .read_json = read_json,                                                                                           \
     .read_gguf = read_gguf,                                                                                           \
     .check = check,                                                                                                   \
     .sign = sign,                                                                                                     \
     .load = load,                                                                                                     \
     .forward = forward}

const Family family_nemotron_h = NEMOTRON_H("nemotron_h");
const Family family_nemotron_h_moe = NEMOTRON_H("nemotron_h_moe");
