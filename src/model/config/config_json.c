#include "model/config/config_json.h"

#include "model/config/family.h"

#include <math.h>

int setting_count(const Json *object, const char *key, int64_t fallback) {
    const Json *value = json_get(object, key);
    return config_count(value ? json_integer_or(value, -1) : fallback);
}

double setting_number(const Json *object, const char *key, double fallback) {
    return json_number_or(json_get(object, key), fallback);
}

bool config_rope_scaling_from_json(const Json *scaling, int context, RopeConfig *rope, Error *error) {
    rope->factor = setting_number(scaling, "factor", 0);
    rope->original_context = setting_number(scaling, "original_max_position_embeddings", context);
    rope->low_frequency_factor = setting_number(scaling, "low_freq_factor", 1);
    rope->high_frequency_factor = setting_number(scaling, "high_freq_factor", 4);
    rope->beta_fast = setting_number(scaling, "beta_fast", 32);
    rope->beta_slow = setting_number(scaling, "beta_slow", 1);
    rope->magnitude = setting_number(scaling, "attention_factor", 0);
    rope->truncate = json_bool_or(json_get(scaling, "truncate"), true);
    double above = setting_number(scaling, "mscale", 0), below = setting_number(scaling, "mscale_all_dim", 0);
    if (rope->magnitude == 0 && above != 0 && below != 0 && rope->factor > 1)
        rope->magnitude = (0.1 * above * log(rope->factor) + 1) / (0.1 * below * log(rope->factor) + 1);
    Str old_name = json_string_or(json_get(scaling, "type"), STR("default"));
    return config_set_rope_scaling(rope, json_string_or(json_get(scaling, "rope_type"), old_name), error);
}

static bool read_rope(const Json *text, Config *config, Error *error) {
    const JsonDefaults *defaults = &config->family->defaults;
    const Json *scaling = json_get(text, "rope_scaling");
    if (!scaling) scaling = json_get(text, "rope_parameters");
    const Json *parameters = json_get(text, "rope_parameters") ? json_get(text, "rope_parameters") : scaling;
    double share =
        setting_number(text, "partial_rotary_factor", defaults->rotated_share > 0 ? defaults->rotated_share : 1);
    double base = setting_number(text, "rope_theta", defaults->rope_base > 0 ? defaults->rope_base : 10000);
    share = setting_number(parameters, "partial_rotary_factor", share);
    config->rope = (RopeConfig){
        .dimensions = share > 0 && share <= 1 ? (int)(config->head_size * share) : -1,
        .base = setting_number(parameters, "rope_theta", base),
    };
    return config_rope_scaling_from_json(scaling, config->context, &config->rope, error);
}

bool config_layer_types_from_json(const Json *text, int count, const char *kind, bool *flags, Error *error) {
    const Json *types = json_get(text, "layer_types");
    for (int i = 0; types && i < MIN(count, LAYERS_MAX); i++) {
        Str type = json_string_or(json_at(types, (size_t)i), STR(""));
        bool is_of_kind = kind && str_is(type, kind);
        if (!is_of_kind && !str_is(type, "full_attention") && !str_is(type, "qwen_sparse_attention"))
            return FAIL(error, STATUS_UNSUPPORTED, "layer %d has the unsupported type \"%.*s\"", i, STR_ARGS(type));
        if (kind) flags[i] = is_of_kind;
    }
    return true;
}

void config_sparse_layers_from_json(const Json *text, Config *config) {
    config_flag_layers(config->experts.skips_layer, MAX(setting_count(text, "decoder_sparse_step", 1), 1));
    const Json *dense = json_get(text, "mlp_only_layers");
    for (size_t i = 0; i < json_count(dense); i++) {
        int64_t layer = json_integer_or(json_at(dense, i), -1);
        if (layer >= 0 && layer < LAYERS_MAX) config->experts.skips_layer[layer] = true;
    }
}

bool config_require_activation(const Json *text, const char *key, const char *name, const char *alias, Error *error) {
    Str found = json_string_or(json_get(text, key), str_from(name));
    return str_is(found, name) || (alias && str_is(found, alias)) ||
           FAIL(error, STATUS_UNSUPPORTED, "%s \"%.*s\" is not supported", key, STR_ARGS(found));
}

bool config_require_hidden_silu(const Json *text, Error *error) {
    return config_require_activation(text, "hidden_act", "silu", "swish", error);
}

bool config_require_silu(const Json *text, Error *error) {
    return config_require_hidden_silu(text, error) &&
           config_require_activation(text, "output_gate_type", "silu", "swish", error);
}

bool config_require_gelu_tanh(const Json *text, Error *error) {
    return config_require_activation(text, "hidden_activation", "gelu_pytorch_tanh", NULL, error);
}

bool config_refuse_flag(const Json *text, const char *key, Error *error) {
    return !json_bool_or(json_get(text, key), false) || FAIL(error, STATUS_UNSUPPORTED, "%s is not supported", key);
}

static void read_experts(const Json *text, Config *config) {
    config->experts.count = setting_count(text, "num_experts", setting_count(text, "num_local_experts", -1));
    config->experts.chosen = setting_count(text, "num_experts_per_tok", -1);
    config->experts.width = setting_count(text, "moe_intermediate_size", -1);
    config->experts.renormalizes = true;
}

static ModelSampling read_sampling(const Json *generation) {
    bool samples = json_bool_or(json_get(generation, "do_sample"), true);
    return (ModelSampling){
        .temperature = samples ? (float)setting_number(generation, "temperature", NAN) : 0,
        .top_p = (float)setting_number(generation, "top_p", NAN),
        .min_p = (float)setting_number(generation, "min_p", 0),
        .repeat_penalty = (float)setting_number(generation, "repetition_penalty", 1),
        .top_k = setting_number(generation, "top_k", 0) == -1
                     ? 0
                     : setting_count(generation, "top_k", -1), // -1 there keeps all
    };
}

static int default_or(int family_default, int fallback) {
    return family_default ? family_default : fallback;
}

bool config_stack_from_json(const Json *text, Config *config, Error *error) {
    const JsonDefaults *defaults = &config->family->defaults;
    config->layers = setting_count(text, "num_hidden_layers", -1);
    config->hidden_size = setting_count(text, "hidden_size", -1);
    config->ffn_size = setting_count(text, "intermediate_size", -1);
    config->vocabulary = setting_count(text, "vocab_size", default_or(defaults->vocabulary, -1));
    config->context = setting_count(text, "max_position_embeddings", default_or(defaults->context, -1));
    config->query_heads = setting_count(text, "num_attention_heads", default_or(defaults->query_heads, -1));
    config->kv_heads = setting_count(text, "num_key_value_heads", default_or(defaults->kv_heads, config->query_heads));
    config->head_size = setting_count(
        text, "head_dim", default_or(defaults->head_size, config->hidden_size / MAX(config->query_heads, 1)));
    config->epsilon = (float)setting_number(text, "rms_norm_eps", 1e-6);
    return read_rope(text, config, error);
}

bool config_from_json(const Checkpoint *checkpoint, Config *config, Error *error) {
    const Json *whole = checkpoint_config(checkpoint);
    const Json *text = json_get(whole, "text_config") ? json_get(whole, "text_config") : whole;
    config->tied_head =
        json_bool_or(json_get(whole, "tie_word_embeddings"),
                     json_bool_or(json_get(text, "tie_word_embeddings"), config->family->defaults.tied_head));
    config->sampling = read_sampling(checkpoint_generation_config(checkpoint));
    if (config->family->experts == EXPERTS_REPLACE_FFN) read_experts(text, config);
    return config_stack_from_json(text, config, error) &&
           (!config->family->read_json || config->family->read_json(checkpoint, text, config, error));
}
