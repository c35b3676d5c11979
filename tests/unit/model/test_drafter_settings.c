// Drafters whose settings would overrun what the engine gives them are refused.
#include "gguf_edit.h"
#include "model/drafter_internal.h"
#include "support/temporary.h"
#include "support/testing.h"
#include "synthetic.h"

static const SyntheticShape hybrid = {"hybrid", "qwen35", 4, 32, 32, 24, 1, 1, 64, 16, 1, 1, .tied_head = true};
static const SyntheticDrafter dflash2 = {
    {"", "dflash", 1, 32, 32, 24, 2, 1, 64, 64, 0, 0, .tied_head = false}, 8, 100, 32, 2};

static Temporary folder;
static char model_path[128], drafter_path[128];

static Checkpoint *open_checkpoint(const char *path) {
    Error error;
    Checkpoint *checkpoint = checkpoint_open(path, &error);
    assert_ok(checkpoint, error);
    return checkpoint;
}

TEST(the_candidate_count_is_checked_without_a_selector_too) {
    const uint32_t counts[] = {0, 1, TOP_TOKENS_MAX, TOP_TOKENS_MAX + 1};
    synthetic_write_drafter(drafter_path, &hybrid, &dflash2, WEIGHT_F16, false);
    gguf_change_setting(drafter_path, STR("selector_rank"), 0);
    for (size_t i = 0; i < COUNT_OF(counts); i++) {
        gguf_change_setting(drafter_path, STR("selector_top_k"), counts[i]);
        Checkpoint *model = open_checkpoint(model_path), *drafter = open_checkpoint(drafter_path);
        ModelInfo info;
        Error error;
        assert_int_equal(
            model_describe_with(model, QUANTIZE_NONE, &(DrafterSource){.checkpoint = drafter}, &info, &error),
            counts[i] >= 1 && counts[i] <= TOP_TOKENS_MAX);
        checkpoint_close(model);
        checkpoint_close(drafter);
    }
}

TEST(mtp_needs_a_model_with_state) {
    synthetic_write_drafter(drafter_path, &hybrid, &(SyntheticDrafter){.stack = hybrid}, WEIGHT_Q8_0, false);
    Checkpoint *model = open_checkpoint(model_path), *drafter = open_checkpoint(drafter_path);
    Config config;
    Error error;
    assert_ok(config_read(model, &config, &error), error);
    assert_true(mtp_is_in(drafter, &config));
    config_set_attention_interval(&config, 1);
    assert_false(mtp_is_in(drafter, &config));
    checkpoint_close(model);
    checkpoint_close(drafter);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_candidate_count_is_checked_without_a_selector_too),
        cmocka_unit_test(mtp_needs_a_model_with_state),
    };
    folder = temporary_create();
    snprintf(model_path, sizeof model_path, "%s/model.gguf", folder.path);
    snprintf(drafter_path, sizeof drafter_path, "%s/drafter.gguf", folder.path);
    synthetic_write(model_path, &hybrid, WEIGHT_Q8_0, false);
    int failures = cmocka_run_group_tests(tests, NULL, NULL);
    temporary_destroy(&folder);
    return failures;
}
