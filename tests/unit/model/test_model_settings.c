// What is read from a model's settings, and how faults in its files are named before any weight is loaded.
#include "gguf_edit.h"
#include "model/families/families.h"
#include "model/model.h"
#include "support/temporary.h"
#include "synthetic.h"

static Temporary folder;
static Arena arena;
static char gguf_path[128], json_path[128];

static void write_gguf(const char *shape) {
    synthetic_write(gguf_path, synthetic_shape(shape), WEIGHT_Q4_0, true);
}

static bool describe(ModelInfo *info, Error *error) {
    Checkpoint *checkpoint = checkpoint_open(gguf_path, error);
    assert_ok(checkpoint, *error);
    bool ok = model_describe(checkpoint, info, error);
    checkpoint_close(checkpoint);
    return ok;
}

static ModelInfo described(void) {
    ModelInfo info;
    Error error;
    assert_ok(describe(&info, &error), error);
    return info;
}

TEST(experts_windows_and_shared_layers_are_counted) {
    write_gguf("small-moe");
    ModelInfo info = described();
    size_t expert_bytes = (size_t)3 * 256 * 256 / 32 * 18;
    assert_int_equal(info.experts.layers, 4);
    assert_int_equal(info.experts.largest_bytes, expert_bytes);
    assert_int_equal(info.experts.bytes, expert_bytes * 4 * 16);
    assert_int_equal(info.window.size, 0);

    write_gguf("small-gemma-shared");
    info = described();
    assert_int_equal(info.shared_kv_layers, 3);
    assert_int_equal(info.kv_bytes_per_token, 1 * 2 * 128 * sizeof(uint16_t));
    assert_int_equal(info.window.bytes_per_token, 2 * 2 * 64 * sizeof(uint16_t));
    assert_int_equal(info.experts.layers, 0);
}

TEST(the_load_order_goes_by_layer_and_leaves_out_the_drafter) {
    Error error;
    Buffer order = {0};
    Checkpoint *checkpoint = checkpoint_open(KINDLING "/kindling-Q4_K_M.gguf", &error);
    assert_ok(checkpoint, error);
    ModelInfo info;
    assert_ok(model_describe(checkpoint, &info, &error) && model_load_order(checkpoint, &order, &error), error);
    size_t bytes = 0;
    long last_layer = 0;
    for (size_t i = 0; i < BUFFER_COUNT(&order, const Tensor *); i++) {
        const Tensor *tensor = BUFFER_ITEMS(&order, const Tensor *)[i];
        bytes += tensor->stored_bytes;
        if (strncmp(tensor->name, "blk.", 4) != 0) continue;
        long layer = strtol(tensor->name + 4, NULL, 10);
        assert_in_range(layer, last_layer, last_layer + 1);
        last_layer = layer;
    }
    assert_true(info.has_mtp); // whose layer has the next number
    assert_int_equal(last_layer, info.layers - 1);
    assert_int_equal(bytes, info.weight_bytes);
    buffer_free(&order);
    checkpoint_close(checkpoint);
}

TEST(faults_in_gguf_files_are_named) {
    enum { HIDDEN = -1 };
    static const struct {
        const char *shape, *name;
        int value;
        const char *message;
    } faults[] = {
        {"small-moe", "blk.3.ffn_up_exps.weight", HIDDEN, "blk.3.ffn_up_exps.weight is missing"},
        {"small-moe", "blk.1.ffn_gate_inp_shexp.weight", HIDDEN, "blk.1.ffn_gate_inp_shexp.weight is missing"},
        {"small-moe", "expert_count", HIDDEN, "the expert count is missing"},
        {"small-moe", "expert_count", 15, "blk.0.ffn_gate_inp.weight is 16 x 256, but the settings need 15 x 256"},
        {"small-moe", "expert_count", EXPERTS_MAX + 1, "the expert count is missing, or not between 1 and 512"},
        {"small-moe", "expert_used_count", CHOSEN_EXPERTS_MAX + 1, "the number of experts a token"},
        {"small-moe", "expert_feed_forward_length", 128, "blk.0.ffn_gate_exps.weight is 4096 x 256"},
        {"small-gemma", "blk.1.attn_k.weight", HIDDEN, "blk.1.attn_k.weight is missing"},
        {"small-gemma", "rope_freqs.weight", HIDDEN, "rope_freqs.weight is missing"},
        {"small-gemma", "sliding_window_pattern", HIDDEN, "does not list every layer"},
        {"small-gemma", "key_length_swa", 1024, "the sliding layers' head size"},
        {"small-gemma-shared", "shared_kv_layers", 4, "layer 2 shares KV, but no layer of its kind stores any"},
        {"small-gemma-shared", "shared_kv_layers", 6, "the number of layers that share KV"},
        {"small-gemma-shared", "blk.5.layer_output_scale.weight", HIDDEN, "blk.5.layer_output_scale.weight is missing"},
        {"small-gemma-moe", "expert_count", HIDDEN, "the expert count is missing"},
        {"small-gemma-moe", "blk.1.ffn_down_exps.scale", HIDDEN, "blk.1.ffn_down_exps.scale is missing"},
    };
    for (size_t i = 0; i < COUNT_OF(faults); i++) {
        write_gguf(faults[i].shape);
        if (faults[i].value == HIDDEN)
            gguf_hide(gguf_path, str_from(faults[i].name));
        else
            gguf_change_setting(gguf_path, str_from(faults[i].name), (uint32_t)faults[i].value);
        ModelInfo info;
        Error error;
        assert_false(describe(&info, &error));
        assert_contains(error.message, faults[i].message);
        assert_null(strstr(error.message + 1, gguf_path)); // it is named once
    }
}

#define STACK                                                                                                          \
    "\"num_hidden_layers\": 12, \"hidden_size\": 64, \"intermediate_size\": 96, \"vocab_size\": 100, "                 \
    "\"max_position_embeddings\": 999, \"num_attention_heads\": 8, \"num_key_value_heads\": 4, "
#define GEMMA "{\"model_type\": \"gemma4_text\", " STACK
#define GEMMA3 "{\"model_type\": \"gemma3_text\", " STACK
#define NEMOTRON "{\"model_type\": \"nemotron_h\", \"mamba_num_heads\": 8, \"mamba_head_dim\": 32, " STACK
#define MAMBA NEMOTRON "\"hybrid_override_pattern\": \"M*-\", "
#define QWEN3_MOE "{\"model_type\": \"qwen3_moe\", \"moe_intermediate_size\": 32, \"num_experts\": 8, " STACK

static bool read_json(const char *text, Config *config, Error *error) {
    temporary_write(&folder, "json/config.json", str_from(text));
    Checkpoint *checkpoint = checkpoint_open(json_path, error);
    assert_ok(checkpoint, *error);
    bool ok = families_read_config(checkpoint, &arena, config, error);
    checkpoint_close(checkpoint);
    return ok;
}

typedef struct {
    char text[sizeof((ModelInfo *)NULL)->signature];
} SignatureText;

static SignatureText signature_of(const char *text) {
    Config config;
    Error error;
    assert_ok(read_json(text, &config, &error), error);
    SignatureText signature;
    assert_true(config_write_signature(&config, signature.text, sizeof signature.text) < sizeof signature.text);
    return signature;
}

TEST(both_forms_of_gemmas_settings_agree) {
    SignatureText older =
        signature_of(GEMMA "\"attention_k_eq_v\": true, \"global_head_dim\": 128, \"num_global_key_value_heads\": 2}");
    SignatureText newer = signature_of(GEMMA "\"attention_k_eq_v\": true, \"per_layer_config\": {"
                                             "\"05\": {\"head_dim\": 128, \"num_key_value_heads\": 2},"
                                             "\"11\": {\"head_dim\": 128, \"num_key_value_heads\": 2}}}");
    assert_string_equal(older.text, newer.text);
}

// As the 4B is published, with only the keys that differ from transformers' defaults.
TEST(gemma3s_published_settings_take_their_defaults) {
    Config config;
    Error error;
    assert_ok(read_json("{\"model_type\": \"gemma3\", \"text_config\": {\"hidden_size\": 2560, "
                        "\"intermediate_size\": 10240, \"num_hidden_layers\": 34, \"sliding_window\": 1024, "
                        "\"rope_scaling\": {\"factor\": 8.0, \"rope_type\": \"linear\"}}}",
                        &config, &error),
              error);
    assert_int_equal(config.vocabulary, 262208);
    assert_int_equal(config.context, 131072);
    assert_true(config.query_heads == 8 && config.kv_heads == 4 && config.head_size == 256 && config.tied_head);
    assert_true(config.rope.base == 1e6 && config.rope.scaling == ROPE_LINEAR && config.rope.factor == 8);
    assert_true(config.window.rope.base == 1e4 && config.window.rope.scaling == ROPE_PLAIN);
    for (int i = 0; i < config.layers; i++) assert_int_equal(config.has_window[i], i % 6 != 5);
}

// The disk cache tells models of the same tensors apart by this alone.
TEST(each_setting_that_changes_the_numbers_changes_the_signature) {
    static const char *const variants[] = {
        GEMMA "\"sliding_window\": 512}",
        GEMMA "\"sliding_window\": 513}",
        GEMMA "\"final_logit_softcapping\": 30}",
        GEMMA "\"num_kv_shared_layers\": 2}",
        GEMMA "\"attention_k_eq_v\": true}",
        GEMMA "\"hidden_size_per_layer_input\": 0}",
        GEMMA "\"rope_parameters\": {\"sliding_attention\": {\"rope_theta\": 500}}}",
        GEMMA "\"rope_parameters\": {\"full_attention\": {\"rope_type\": \"default\"}}}",
        GEMMA3 "\"sliding_window\": 512}",
        GEMMA3 "\"sliding_window\": 513}",
        GEMMA3 "\"sliding_window_pattern\": 4}",
        GEMMA3 "\"query_pre_attn_scalar\": 168}",
        GEMMA3 "\"rope_local_base_freq\": 500}",
        GEMMA3 "\"rope_scaling\": {\"rope_type\": \"linear\", \"factor\": 8}}",
        QWEN3_MOE "\"num_experts_per_tok\": 2}",
        QWEN3_MOE "\"num_experts_per_tok\": 3}",
        QWEN3_MOE "\"num_experts_per_tok\": 2, \"norm_topk_prob\": true}",
        QWEN3_MOE "\"num_experts_per_tok\": 2, \"mlp_only_layers\": [7]}",
    };
    SignatureText signatures[COUNT_OF(variants)];
    for (size_t i = 0; i < COUNT_OF(variants); i++) {
        signatures[i] = signature_of(variants[i]);
        for (size_t j = 0; j < i; j++) assert_string_not_equal(signatures[i].text, signatures[j].text);
    }
}

// Another spelling would orphan every disk cache.
TEST(a_dense_models_signature_is_stable) {
    SignatureText signature = signature_of("{\"model_type\": \"llama\", " STACK "\"rms_norm_eps\": 0.25}");
    assert_string_equal(signature.text, "1 llama 12 8 4 8 0 0 0x1p-2 rope 8 0x1.388p+13 0 0 0x0p+0 0x0p+0 0x1p+0 "
                                        "0x1p+2 0x1p+5 0x1p+0 0x0p+0 1");
}

TEST(settings_that_cannot_be_followed_are_named) {
    static const char *const faults[][2] = {
        {GEMMA "\"hidden_activation\": \"relu\"}", "hidden_activation \"relu\""},
        {GEMMA "\"use_bidirectional_attention\": \"all\"}", "use_bidirectional_attention"},
        {GEMMA "\"layer_types\": [\"sliding_attention\", \"chunked\"]}", "layer 1 has the unsupported type"},
        {GEMMA "\"per_layer_config\": {\"3\": {\"sliding_window\": 9}}}", "sliding_window in per_layer_config"},
        {GEMMA "\"per_layer_config\": {\"12\": {}}}", "per_layer_config has a bad entry"},
        {GEMMA "\"rope_parameters\": {\"full_attention\": {\"rope_type\": \"yarn\"}}}", "\"yarn\" is not supported"},
        {GEMMA "\"sliding_window\": 0}", "the sliding window"},
        {GEMMA "\"final_logit_softcapping\": -1}", "the logit cap"},
        {GEMMA "\"enable_moe_block\": true}", "the expert count"},
        {GEMMA3 "\"attn_logit_softcapping\": 50}", "attn_logit_softcapping is not supported"},
        {GEMMA3 "\"use_bidirectional_attention\": true}", "use_bidirectional_attention is not supported"},
        {GEMMA3 "\"query_pre_attn_scalar\": 0}", "query scalar"},
        {QWEN3_MOE "\"num_experts_per_tok\": 9}", "the number of experts a token"},
        {NEMOTRON "\"hybrid_override_pattern\": \"M*X\"}", "layer 2 has the unsupported type \"X\""},
        {NEMOTRON "\"layers_block_type\": []}", "the layer count"},
        {NEMOTRON "\"layers_block_type\": [\"mamba\", \"attention\", \"moe\"]}", "the expert count"},
        {MAMBA "\"moe_latent_size\": 16}", "latent experts"},
        {MAMBA "\"n_group\": 2}", "chosen by group"},
        {MAMBA "\"time_step_limit\": [0.01, Infinity]}", "time_step_limit"},
        {MAMBA "\"mlp_hidden_act\": \"silu\"}", "mlp_hidden_act \"silu\""},
        {MAMBA "\"layer_norm_epsilon\": NaN}", "the norm epsilon"},
        {MAMBA "\"n_groups\": 0}", "Mamba head count"},
    };
    for (size_t i = 0; i < COUNT_OF(faults); i++) {
        Config config;
        Error error;
        assert_false(read_json(faults[i][0], &config, &error));
        assert_contains(error.message, faults[i][1]);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(experts_windows_and_shared_layers_are_counted),
        cmocka_unit_test(the_load_order_goes_by_layer_and_leaves_out_the_drafter),
        cmocka_unit_test(faults_in_gguf_files_are_named),
        cmocka_unit_test(both_forms_of_gemmas_settings_agree),
        cmocka_unit_test(gemma3s_published_settings_take_their_defaults),
        cmocka_unit_test(each_setting_that_changes_the_numbers_changes_the_signature),
        cmocka_unit_test(a_dense_models_signature_is_stable),
        cmocka_unit_test(settings_that_cannot_be_followed_are_named),
    };
    folder = temporary_create();
    snprintf(gguf_path, sizeof gguf_path, "%s/model.gguf", folder.path);
    snprintf(json_path, sizeof json_path, "%s/json", folder.path);
    temporary_write(&folder, "json/model.safetensors", STR("\2\0\0\0\0\0\0\0{}"));
    int failures = cmocka_run_group_tests(tests, NULL, NULL);
    temporary_destroy(&folder);
    arena_free(&arena);
    return failures;
}
