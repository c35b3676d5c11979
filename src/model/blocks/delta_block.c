#include "model/blocks/delta_block.h"

#include "formats/tensor_view.h"
#include "model/config/config_gguf.h"
#include "model/config/config_json.h"

#include <math.h>
#include <stdlib.h>

static const TensorName convolution_name = {"ssm_conv1d.weight", "linear_attn.conv1d.weight"};

static int value_width(const Config *config) {
    return config->delta_value_heads * DELTA_HEAD_SIZE;
}

static int channel_count(const Config *config) {
    return 2 * config->delta_key_heads * DELTA_HEAD_SIZE + value_width(config);
}

DeltaRule load_shared_delta_rule(Loader *loader) {
    const Config *config = loader->config;
    DeltaRule rule = {
        .key_heads = config->delta_key_heads,
        .value_heads = config->delta_value_heads,
        .tiled_heads = loader->is_gguf && !config->groups_delta_inputs,
        .output_norm.epsilon = config->epsilon,
    };
    rule.qkv = loader_rows(loader, ROWS_PROJECTED, channel_count(config));
    rule.z = loader_rows(loader, ROWS_PROJECTED, value_width(config));
    rule.a = loader_rows(loader, ROWS_PROJECTED, rule.value_heads);
    rule.b = loader_rows(loader, ROWS_PROJECTED, rule.value_heads);
    rule.output = loader_rows(loader, ROWS_OPERAND, value_width(config));
    return rule;
}

static float rate_from_logarithm(float logarithm) {
    return (float)-exp((double)logarithm);
}

// GGUF stores the rates, and other files their logarithms.
const Vector *load_decay_rates(Loader *loader, const char *safetensors_name, int heads) {
    return load_mapped_vector(loader, (TensorName){"ssm_a", safetensors_name}, heads,
                              loader->is_gguf ? NULL : rate_from_logarithm);
}

// Some rows of each key head's group, which go to one part of a projection.
typedef struct {
    int count;
    Rows *output; // NULL if the next run goes on in the same part
} GroupRun;

// Sorts a matrix whose rows are grouped by key head into the parts of a projection.
static void load_grouped_parts(Loader *loader, Projection *input, TensorName name, const GroupRun *runs,
                               int run_count) {
    int groups = loader->config->delta_key_heads, group_rows = 0;
    for (int i = 0; i < run_count; i++) group_rows += runs[i].count;
    Tensor whole = loader_matrix(loader, name, groups * group_rows, loader->config->hidden_size);
    void *held = loader_hold(loader, &whole);
    int32_t *order = loader_borrow(loader, (size_t)groups * (size_t)group_rows * sizeof *order);
    for (int i = 0, first = 0, taken = 0; i < run_count && !loader->failed; first += runs[i++].count) {
        for (int row = 0; row < groups * runs[i].count; row++)
            order[taken++] = row / runs[i].count * group_rows + first + row % runs[i].count;
        if (!runs[i].output) continue;
        Tensor view = tensor_view_chosen_rows(&whole, order, taken);
        view.is_projection_part = true;
        input->parts[input->part_count].matrix = loader_hand_over(loader, &view);
        input->parts[input->part_count++].output = runs[i].output;
        taken = 0;
    }
    free(order);
    free(held);
}

// Newer GGUF files of a model with grouped inputs have qkv and z sorted already.
static Projection load_delta_input(Loader *loader, const DeltaRule *rule) {
    const Config *config = loader->config;
    int members = rule->value_heads / rule->key_heads, values = members * DELTA_HEAD_SIZE;
    Projection input = {.norm = load_input_norm(loader)};
    TensorName qkvz = {"ssm_in.weight", "linear_attn.in_proj_qkvz.weight"};
    if (config->groups_delta_inputs && (!loader->is_gguf || loader_find(loader, qkvz))) {
        GroupRun runs[] = {{DELTA_HEAD_SIZE, NULL}, {DELTA_HEAD_SIZE, NULL}, {values, rule->qkv}, {values, rule->z}};
        load_grouped_parts(loader, &input, qkvz, runs, COUNT_OF(runs));
    } else {
        load_projection_part(loader, &input, (TensorName){"attn_qkv.weight", "linear_attn.in_proj_qkv.weight"},
                             channel_count(config), rule->qkv);
        load_projection_part(loader, &input, (TensorName){"attn_gate.weight", "linear_attn.in_proj_z.weight"},
                             value_width(config), rule->z);
    }
    if (config->groups_delta_inputs) {
        GroupRun runs[] = {{members, rule->b}, {members, rule->a}};
        load_grouped_parts(loader, &input, (TensorName){"ssm_ba.weight", "linear_attn.in_proj_ba.weight"}, runs,
                           COUNT_OF(runs));
    } else {
        load_projection_part(loader, &input, (TensorName){"ssm_alpha.weight", "linear_attn.in_proj_a.weight"},
                             rule->value_heads, rule->a);
        load_projection_part(loader, &input, (TensorName){"ssm_beta.weight", "linear_attn.in_proj_b.weight"},
                             rule->value_heads, rule->b);
    }
    return input;
}

DeltaBlock load_delta_block(Loader *loader, DeltaRule rule) {
    int heads = rule.value_heads, width = value_width(loader->config), channels = channel_count(loader->config);
    Projection input = load_delta_input(loader, &rule);

    rule.convolution = load_vector(loader, convolution_name, channels * DELTA_CONV_WIDTH);
    rule.decay_rate = load_decay_rates(loader, "linear_attn.A_log", heads);
    TensorName bias = {"ssm_dt.bias", "linear_attn.dt_bias"}, ollamas_bias = {"ssm_dt", NULL};
    rule.decay_bias =
        load_vector(loader, loader->is_gguf && loader_find(loader, ollamas_bias) ? ollamas_bias : bias, heads);
    // Unlike the other norms, this one is stored whole in every format.
    rule.output_norm.weight =
        load_vector(loader, (TensorName){"ssm_norm.weight", "linear_attn.norm.weight"}, DELTA_HEAD_SIZE);

    TensorName output = {"ssm_out.weight", "linear_attn.out_proj.weight"};
    return (DeltaBlock){input, rule, load_matrix(loader, output, loader->config->hidden_size, width)};
}

// Converters add 1 to the norms. MLX's also moves the convolution's taps off the last axis, which gives it away.
bool hybrid_is_unconverted(Loader *loader) {
    for (int i = 0; !loader->is_gguf && i < loader->config->layers; i++) {
        loader_enter_layer(loader, i);
        const Tensor *convolution = loader_find(loader, convolution_name);
        if (convolution) return convolution->columns != 1;
    }
    return !loader->is_gguf;
}

static bool check_delta_shape(int64_t key_size, int64_t value_size, int64_t convolution_width, Error *error) {
    if (key_size == DELTA_HEAD_SIZE && value_size == DELTA_HEAD_SIZE && convolution_width == DELTA_CONV_WIDTH)
        return true;
    return FAIL(error, STATUS_UNSUPPORTED,
                "delta-rule layers need heads of %d and a convolution of %d, not heads of %d and %d and one of %d",
                DELTA_HEAD_SIZE, DELTA_CONV_WIDTH, config_count(key_size), config_count(value_size),
                config_count(convolution_width));
}

bool hybrid_read_json(const Json *text, Config *config, Error *error) {
    if (config->experts.count)
        config->experts.shared_width = setting_count(text, "shared_expert_intermediate_size", -1);
    config_flag_layers(config->is_delta_layer, setting_count(text, "full_attention_interval", 4));
    config->delta_key_heads = setting_count(text, "linear_num_key_heads", -1);
    config->delta_value_heads = setting_count(text, "linear_num_value_heads", -1);
    return config_refuse_flag(text, "use_sliding_window", error) &&
           config_layer_types_from_json(text, config->layers, "linear_attention", config->is_delta_layer, error) &&
           check_delta_shape(setting_count(text, "linear_key_head_dim", DELTA_HEAD_SIZE),
                             setting_count(text, "linear_value_head_dim", DELTA_HEAD_SIZE),
                             setting_count(text, "linear_conv_kernel_dim", DELTA_CONV_WIDTH), error);
}

bool hybrid_read_gguf(const Checkpoint *checkpoint, Config *config, Error *error) {
    GgufSection model = config_section(checkpoint, config);
    if (config->experts.count)
        config->experts.shared_width = section_count(model, "expert_shared_feed_forward_length", -1);
    config_flag_layers(config->is_delta_layer, section_count(model, "full_attention_interval", 4));
    const GgufValue *recurrent = section_find(model, "attention.recurrent_layers");
    for (size_t i = 0; i < MIN(gguf_array_count(recurrent), LAYERS_MAX); i++)
        config->is_delta_layer[i] = gguf_integer_at(recurrent, i, 0) != 0;
    // Ollama's files give each layer's KV heads, which are 0 in a delta layer.
    const GgufValue *kv_heads = section_find(model, "attention.head_count_kv");
    for (int i = 0; i < (int)MIN(gguf_array_count(kv_heads), LAYERS_MAX); i++) {
        int heads = section_count_at(model, "attention.head_count_kv", i);
        if (heads == 0) config->is_delta_layer[i] = true;
        config->kv_heads = MAX(config->kv_heads, heads);
    }
    config->delta_key_heads = section_count(model, "ssm.group_count", -1);
    config->delta_value_heads = section_count(model, "ssm.time_step_rank", -1);
    return check_delta_shape(section_count(model, "ssm.state_size", -1),
                             section_count(model, "ssm.inner_size", -1) / MAX(config->delta_value_heads, 1),
                             section_count(model, "ssm.conv_kernel", -1), error);
}

bool hybrid_check(const Config *config, Error *error) {
    return (!config->experts.count ||
            config_check_range("shared expert size", config->experts.shared_width, 1, CONFIG_WIDTH_MAX, error)) &&
           config_check_grouping("delta value head count", config->delta_value_heads, config->delta_key_heads, error);
}

// From the model cards. They also offer a presence penalty against endless repetition, but not for code.
const ModelSampling hybrid_sampling = {.temperature = 1, .top_p = 0.95F, .top_k = 20, .without_thinking = {0.7F, 0.8F}};
