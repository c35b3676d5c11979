#include "model/drafters/dflash_config.h"

#include "model/config/config_gguf.h"
#include "model/config/config_json.h"
#include "model/config/family.h"

enum { DEFAULT_BLOCK_SIZE = 16, MIX_TAPS = 2 };

// The stack is a Qwen3's, and is signed as one.
static const Family stack_family = {.name = "qwen3", .gguf_architecture = "dflash"};

typedef struct {
    const Gguf *gguf;
    const Json *json;
} DflashSettings;

bool dflash_is_in(const Checkpoint *checkpoint) {
    const Gguf *gguf = checkpoint_gguf(checkpoint);
    if (gguf) return str_is(gguf_string_or(gguf_find(gguf, "general.architecture"), STR("")), "dflash");
    Str architecture = json_string_or(json_at(json_get(checkpoint_config(checkpoint), "architectures"), 0), STR(""));
    return str_starts_with(architecture, STR("DFlash")) || str_find(architecture, STR("DSpark")) != STR_NOT_FOUND;
}

static const GgufValue *in_gguf(DflashSettings settings, const char *key) {
    return section_find((GgufSection){settings.gguf, "dflash"}, key);
}

static const Json *in_json(DflashSettings settings, const char *key) {
    const Json *value = json_get(json_get(settings.json, "dflash_config"), key);
    return value ? value : json_get(settings.json, key);
}

// For the keys that both formats spell alike.
static int count_or(DflashSettings settings, const char *key, int fallback) {
    return config_count(settings.gguf ? gguf_integer_or(in_gguf(settings, key), fallback)
                                      : json_integer_or(in_json(settings, key), fallback));
}

// `causal` is -1 where the settings do not say: sliding layers are then causal, and the others are not.
static void set_layer(DflashConfig *config, int layer, int window, int causal) {
    config->windows[layer] = MAX(window, 0);
    config->sees_ahead[layer] = causal < 0 ? window <= 0 : !causal;
}

static bool read_gguf(const Checkpoint *checkpoint, DflashSettings settings, DflashConfig *config, Error *error) {
    if (!config_stack_from_gguf(checkpoint, &config->stack, error)) return false;
    config->stack.logit_cap = (float)gguf_number_or(in_gguf(settings, "final_logit_softcapping"), 0);
    config->mask_token = config_count(gguf_integer_or(gguf_find(settings.gguf, "tokenizer.ggml.mask_token_id"), -1));
    const GgufValue *taps = in_gguf(settings, "target_layers"),
                    *slides = in_gguf(settings, "attention.sliding_window_pattern");
    config->tap_count = config_count((int64_t)gguf_array_count(taps));
    for (int i = 0; i < MIN(config->tap_count, DFLASH_TAPS_MAX); i++)
        config->taps[i] = config_count(gguf_integer_at(taps, (size_t)i, 0)) - 1;
    int window = count_or(settings, "attention.sliding_window", 0), causal = count_or(settings, "attention.causal", -1);
    for (int i = 0; i < DFLASH_LAYERS_MAX; i++)
        set_layer(config, i, gguf_integer_at(slides, (size_t)i, 0) ? window : 0, causal);
    return true;
}

// The "speculators" form nests the stack, and counts its taps from 1.
static bool read_json(DflashSettings settings, DflashConfig *config, Error *error) {
    const Json *nested = json_get(settings.json, "transformer_layer_config"), *stack = nested ? nested : settings.json;
    if (!config_stack_from_json(stack, &config->stack, error)) return false;
    config->stack.logit_cap = (float)json_number_or(in_json(settings, "final_logit_softcapping"), 0);
    config->mask_token = count_or(settings, "mask_token_id", -1);
    const Json *taps = in_json(settings, nested ? "aux_hidden_state_layer_ids" : "target_layer_ids");
    config->tap_count = config_count((int64_t)json_count(taps));
    for (int i = 0; i < MIN(config->tap_count, DFLASH_TAPS_MAX); i++)
        config->taps[i] = config_count(json_integer_or(json_at(taps, (size_t)i), -1)) - (nested != NULL);
    const Json *is_causal = in_json(settings, "is_causal");
    int causal = is_causal ? json_bool_or(is_causal, true) : -1;
    if (json_bool_or(in_json(settings, "sliding_window_non_causal"), false)) causal = 0;
    int window = config_count(json_integer_or(json_get(stack, "sliding_window"), 0));
    for (int i = 0; i < DFLASH_LAYERS_MAX; i++)
        set_layer(config, i,
                  json_is_text(json_at(json_get(stack, "layer_types"), (size_t)i), "sliding_attention") ? window : 0,
                  causal);
    config->stack.rope.adjacent_pairs = !json_bool_or(in_json(settings, "rope_is_neox_style"), true);
    return true;
}

// DSpark is DFlash with a Markov head. Its confidence head is left out, since drafts are weighed by what was kept.
static bool read_markov_head(const Checkpoint *checkpoint, DflashSettings settings, DflashConfig *config,
                             Error *error) {
    const Tensor *before =
        checkpoint_tensor(checkpoint, settings.gguf ? "markov_w1.weight" : "markov_head.markov_w1.weight");
    const Tensor *after =
        checkpoint_tensor(checkpoint, settings.gguf ? "markov_w2.weight" : "markov_head.markov_w2.weight");
    Str architecture = json_string_or(json_at(json_get(settings.json, "architectures"), 0), STR(""));
    bool is_dspark = before || str_find(architecture, STR("DSpark")) != STR_NOT_FOUND;
    bool is_usual = is_dspark && !json_get(settings.json, "transformer_layer_config"); // not the "speculators" form
    config->drafts_from_anchor = settings.gguf ? count_or(settings, "sample_from_anchor", is_usual) > 0
                                               : json_bool_or(in_json(settings, "sample_from_anchor"), is_usual);
    config->markov_rank = before ? config_count(before->columns) : count_or(settings, "markov_rank", 0);
    config->block_size = MIN(config->block_size, TENTATIVE_ROWS_MAX + !config->drafts_from_anchor);
    if (checkpoint_tensor(checkpoint,
                          settings.gguf ? "blk.0.post_ffw_norm.weight" : "layers.0.post_feedforward_layernorm.weight"))
        return FAIL(error, STATUS_UNSUPPORTED,
                    "its layers are Gemma's, and only Qwen3's are supported in such a drafter");
    if (!config->markov_rank) return true;
    Str type = json_string_or(in_json(settings, "markov_head_type"), STR("vanilla"));
    if (!str_is(type, "vanilla"))
        return FAIL(error, STATUS_UNSUPPORTED, "the Markov head \"%.*s\" is not supported (vanilla is)",
                    STR_ARGS(type));
    if (before && after && after->rows < before->rows)
        return FAIL(error, STATUS_UNSUPPORTED,
                    "a Markov head over part of the vocabulary (draft_vocab_size) is not supported");
    config->candidates = DRAFT_CANDIDATES_MAX;
    return (config->markov_rank > 0 && config->markov_rank <= SELECTOR_RANK_MAX && !config->selector_rank) ||
           FAIL(error, STATUS_UNSUPPORTED, "its Markov head may have a rank up to %d, and no selector beside it",
                SELECTOR_RANK_MAX);
}

static bool refuse_scalings(DflashSettings settings, Error *error) {
    static const struct {
        const char *gguf, *json;
    } scalings[] = {{"embedding_scale", "input_embedding_scale"}, {"logit_scale", "output_multiplier"}};
    for (size_t i = 0; i < COUNT_OF(scalings); i++) {
        double value = settings.gguf ? gguf_number_or(in_gguf(settings, scalings[i].gguf), 1)
                                     : json_number_or(in_json(settings, scalings[i].json), 1);
        if (value != 1) return FAIL(error, STATUS_UNSUPPORTED, "%s is not supported", scalings[i].json);
    }
    return true;
}

static bool check_fit(DflashSettings settings, const DflashConfig *config, const Config *model, Error *error) {
    int made_for = count_or(settings, "num_target_layers", model->layers);
    if (config->stack.hidden_size != model->hidden_size || made_for != model->layers ||
        config->stack.vocabulary != model->vocabulary)
        return FAIL(
            error, STATUS_INVALID,
            "it was made for a model of %d layers, hidden size %d and %d tokens, and this one has %d, %d and %d",
            made_for, config->stack.hidden_size, config->stack.vocabulary, model->layers, model->hidden_size,
            model->vocabulary);
    if (config->tap_count < 1 || config->tap_count > DFLASH_TAPS_MAX)
        return FAIL(error, STATUS_INVALID, "it must name 1 to %d of the model's layers to read", DFLASH_TAPS_MAX);
    for (int i = 0; i < config->tap_count; i++)
        if (config->taps[i] < 0 || config->taps[i] >= model->layers)
            return FAIL(error, STATUS_INVALID, "it reads layer %d, and this model has %d layers", config->taps[i],
                        model->layers);
    return (config->mask_token >= 0 && config->mask_token < model->vocabulary) ||
           FAIL(error, STATUS_INVALID, "its mask token is missing, or not one of this model's");
}

static bool check_shape(DflashSettings settings, const DflashConfig *config, Error *error) {
    if (config->stack.layers > DFLASH_LAYERS_MAX || config->block_size < 2)
        return FAIL(error, STATUS_UNSUPPORTED, "it may have up to %d layers, and needs a block of 2 or more",
                    DFLASH_LAYERS_MAX);
    if (config->selector_rank < 0 || config->selector_rank > SELECTOR_RANK_MAX || config->candidates < 1 ||
        (config->candidates > TOP_TOKENS_MAX && !config->markov_rank))
        return FAIL(error, STATUS_UNSUPPORTED, "its selector may have a rank up to %d and up to %d candidates",
                    SELECTOR_RANK_MAX, TOP_TOKENS_MAX);
    if (config->selector_rank == 0) return true;
    return (count_or(settings, "conv_kernel_size", 0) == MIX_TAPS &&
            count_or(settings, "conv_group_size", 0) == MIX_GROUP) ||
           FAIL(error, STATUS_UNSUPPORTED, "its convolution must have %d taps and groups of %d", MIX_TAPS, MIX_GROUP);
}

bool dflash_config_read(const Checkpoint *checkpoint, const Config *model, DflashConfig *config, Error *error) {
    DflashSettings settings = {checkpoint_gguf(checkpoint), checkpoint_config(checkpoint)};
    *config = (DflashConfig){
        .stack = {.family = &stack_family, .vocabulary = model->vocabulary},
        .block_size = count_or(settings, "block_size", DEFAULT_BLOCK_SIZE),
        .selector_rank = count_or(settings, "selector_rank", 0),
        .candidates = count_or(settings, "selector_top_k", TOP_TOKENS_MAX),
    };
    return read_markov_head(checkpoint, settings, config, error) &&
           (settings.gguf ? read_gguf(checkpoint, settings, config, error) : read_json(settings, config, error)) &&
           config_check(&config->stack, error) && refuse_scalings(settings, error) &&
           check_fit(settings, config, model, error) && check_shape(settings, config, error);
}
