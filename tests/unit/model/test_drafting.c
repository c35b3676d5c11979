// What drafts ask of the back end under test: the journal, the drafters' passes and resampling.
#include "reference_backend.h"
#include "rig.h"
#include "support/temporary.h"
#include "synthetic.h"

enum { LENGTH = 220, DEPTH = 150, BLOCK = 8, FEATURES_MAX = 64, ROWS_MAX = 128 };

typedef struct {
    SyntheticShape model;
    SyntheticDrafter drafter;
    WeightType type;
    double relative_error; // allowed against the reference
} Case;

static const Case cases[] = {
    {{"mtp", "qwen35", 4, 64, 96, 300, 2, 1, 256, 64, 2, 4, .tied_head = true},
     {.stack.architecture = "qwen35"},
     WEIGHT_F16,
     0.01},
    {{"dflash2", "qwen35", 4, 128, 128, 300, 2, 2, 64, 16, 1, 3, .tied_head = false},
     {{"", "dflash", 2, 128, 192, 300, 4, 1, 128, 128, 0, 0, .tied_head = false}, BLOCK, 70, FEATURES_MAX, 3},
     WEIGHT_BF16,
     0.02},
    {{"dflash", "qwen3", 3, 96, 96, 257, 2, 1, 64, 64, 0, 0, .tied_head = true},
     {{"", "dflash", 2, 96, 96, 257, 4, 2, 64, 64, 0, 0, .tied_head = false}, BLOCK, 20, 0, 2},
     WEIGHT_Q8_0,
     0.06},
    {{"mtp-moe", "qwen35moe", 4, 64, 0, 300, 2, 1, 256, 64, 1, 2, .experts = {8, 3, 32}},
     {.stack.architecture = "qwen35moe"},
     WEIGHT_F16,
     0.02},
    {{"mtp-flash", "qwen4exp", 4, 64, 0, 300, 2, 1, 64, 16, 1, 1, .experts = {4, 2, 32}, .flash = {32, 24, 2, 32}},
     {.stack.architecture = "qwen4exp"},
     WEIGHT_F16,
     0.02},
    {{"dflash-flash", "qwen4exp", 4, 64, 0, 300, 2, 1, 64, 16, 1, 1, .experts = {4, 2, 32}, .flash = {32, 24, 2, 32}},
     {{"", "dflash", 1, 64, 96, 300, 2, 1, 64, 64, 0, 0, .tied_head = false}, BLOCK, 20, FEATURES_MAX, 4},
     WEIGHT_F16,
     0.02},
    {{"dflash-gemma", "gemma4", 4, 64, 96, 300, 2, 1, 128, 128, .tied_head = true, .experts = {4, 2, 32},
      .gemma = {2, 30, 2, 64, 2, 32, .keys_are_values = true}},
     {{"", "dflash", 2, 64, 96, 300, 4, 2, 64, 64, 0, 0, .tied_head = false}, BLOCK, 20, 0, 2},
     WEIGHT_F16,
     0.02},
    {{"assistant", "gemma4", 4, 96, 96, 300, 4, 1, 128, 128, .tied_head = true,
      .gemma = {2, 30, 2, 64, .keys_are_values = true}},
     {.stack = {"", "gemma4-assistant", 2, 64, 96, 300, 2, 1, 128, 128, .tied_head = true,
                .gemma = {2, 30, 2, 64, .shared_kv_layers = 2}}},
     WEIGHT_F16,
     0.02},
    {{"dflash-nemotron", "nemotron_h_moe", 4, 64, 0, 300, 2, 1, 64, .experts = {4, 2, 32},
      .nemotron = {"ME*M", 8, 16, 2, 128}},
     {{"", "dflash", 1, 64, 96, 300, 2, 2, 64, 64, .tied_head = false}, BLOCK, 20, 0, 2},
     WEIGHT_F16,
     0.02},
};

static Temporary folder;

static Rig open_case(const Case *test, Backend *backend, bool with_drafter) {
    char path[128], drafter_path[128];
    snprintf(path, sizeof path, "%s/%s.gguf", folder.path, test->model.name);
    snprintf(drafter_path, sizeof drafter_path, "%s/%s-drafter.gguf", folder.path, test->model.name);
    if (!file_exists(path)) {
        synthetic_write(path, &test->model, test->type, false);
        synthetic_write_drafter(drafter_path, &test->model, &test->drafter, test->type, false);
    }
    return rig_open_with_drafter(path, with_drafter ? drafter_path : NULL, backend, ROWS_MAX, LENGTH + RIG_SAMPLES_MAX);
}

typedef struct {
    float logits[BLOCK * 300], features[BLOCK][FEATURES_MAX];
} Drafts;

// Optionally beside another sequence, which goes first in each step.
static Drafts draft(const Rig *rig, Sequence *sequence, Sequence *other) {
    const DrafterInfo *info = &model_info(rig->model)->drafter;
    bool is_mtp = info->kind == DRAFTER_MTP;
    int rows = is_mtp ? 1 : BLOCK, sample_count = is_mtp ? 1 : BLOCK - 1, skipped = other ? sample_count : 0;
    Drafts drafts = {0};
    for (int offset = 0; offset < (is_mtp ? 3 : 1); offset++) {
        Sample samples[RIG_SAMPLES_MAX];
        for (int i = 0; i < skipped; i++) samples[i] = (Sample){.top_p = 1};
        for (int i = 0; i < sample_count; i++)
            samples[skipped + i] = (Sample){.top_p = 1,
                                            .raw_logits = drafts.logits + (size_t)(offset + i) * rig->vocabulary,
                                            .features = info->feature_count ? drafts.features[i] : NULL};
        Piece pieces[] = {{other, rows, sample_count}, {sequence, rows, sample_count}};
        rig_draft(rig, other ? pieces : pieces + 1, other ? 2 : 1, offset, samples);
    }
    return drafts;
}

static Drafts draft_after_prefill(const Rig *rig, int chunk) {
    Sequence sequence = rig_sequence(rig, 1, LENGTH);
    while (sequence.position < DEPTH)
        rig_logits(rig, &(Piece){&sequence, MIN(chunk, DEPTH - sequence.position), 0}, 1, NULL);
    Drafts drafts = draft(rig, &sequence, NULL);
    rig_sequence_free(rig, &sequence);
    return drafts;
}

static void drafts_match_the_reference(void **state) {
    const Case *test = *state;
    Rig rig = open_case(test, rig_backend(rig_test_options()), true),
        reference = open_case(test, reference_backend_open(), true);
    Drafts actual = draft_after_prefill(&rig, ROWS_MAX), expected = draft_after_prefill(&reference, 50);
    double error = rig_relative_error(actual.logits, expected.logits, COUNT_OF(actual.logits));
    print_message("%s: relative error %.5f\n", test->model.name, error);
    assert_true(error < test->relative_error);
    if (test->drafter.selector_rank)
        assert_true(rig_relative_error(actual.features[0], expected.features[0], FEATURES_MAX) < test->relative_error);
    rig_close(&rig);
    rig_close(&reference);
}

static void assert_rows(const Rig *rig, const float *actual, const float *expected, int position, int count) {
    size_t vocabulary = (size_t)rig->vocabulary;
    if (memcmp((const void *)actual, (const void *)(expected + position * vocabulary),
               count * vocabulary * sizeof *actual) != 0)
        fail_msg("the %d rows from position %d differ", count, position);
}

// Two copies of a sequence go through rounds of drafting and checking, and now and then a plain span.
static void run_rounds(const Rig *rig, const float *expected, const Drafts *expected_drafts, Random *random) {
    float *logits = rig_floats((size_t)RIG_SAMPLES_MAX * rig->vocabulary);
    Sequence a = rig_sequence(rig, 1, LENGTH + RIG_SAMPLES_MAX), b = rig_sequence(rig, 1, LENGTH + RIG_SAMPLES_MAX);
    while (a.position < DEPTH) {
        int from[] = {a.position, b.position}, rows = 1 + random_below(random, RIG_SAMPLES_MAX);
        if (random_below(random, 6) == 0) {
            rows = MIN(3 * rows, DEPTH - a.position);
            rig_logits(rig, &(Piece){&a, rows, 1}, 1, logits);
            assert_rows(rig, logits, expected, a.position - 1, 1);
            continue;
        }
        int other_rows = random_below(random, RIG_SAMPLES_MAX - rows + 1), most = MIN(rows, DEPTH - a.position);
        int kept[] = {random_below(random, 3) ? random_below(random, most) : most - 1,
                      random_below(random, MAX(other_rows, 1))};
        if (expected_drafts && a.position) draft(rig, &a, NULL);
        rig_verify(rig, (Piece[]){{&a, rows, rows}, {&b, other_rows, other_rows}}, kept, other_rows ? 2 : 1, logits);
        assert_rows(rig, logits, expected, from[0], kept[0] + 1);
        if (other_rows) assert_rows(rig, logits + (size_t)rows * rig->vocabulary, expected, from[1], kept[1] + 1);
    }
    if (expected_drafts) {
        Drafts drafts = draft(rig, &a, &b);
        assert_memory_equal(&drafts, expected_drafts, sizeof drafts);
    }
    rig_sequence_free(rig, &a);
    rig_sequence_free(rig, &b);
    free(logits);
}

static void drafts_change_no_bit(void **state) {
    const Case *test = *state;
    Random random = {(uint64_t)(test - cases)};
    Rig rig = open_case(test, rig_backend(rig_test_options()), false);
    float *expected = rig_decode_alone(&rig, 1, LENGTH);
    run_rounds(&rig, expected, NULL, &random);
    rig_close(&rig);

    rig = open_case(test, rig_backend(rig_test_options()), true);
    Drafts drafts = draft_after_prefill(&rig, ROWS_MAX);
    for (int i = 0; i < 2; i++) run_rounds(&rig, expected, &drafts, &random);
    rig_close(&rig);
    free(expected);
}

// The drafts show that the drafter's ring is in a mark too.
static void an_inline_snapshot_is_the_state_of_a_shorter_span(void **state) {
    enum { FIRST = DEPTH - 101, MARKS = 4 };
    static const int rows[MARKS] = {INLINE_SNAPSHOT_ROWS_MIN, 100, 101, ROWS_MAX - 1};
    Rig rig = open_case(*state, rig_backend(rig_test_options()), true);
    float *expected = rig_decode_alone(&rig, 1, LENGTH), *logits = rig_floats((size_t)rig.vocabulary);
    Drafts expected_drafts = draft_after_prefill(&rig, ROWS_MAX);
    Sequence sequence = rig_sequence(&rig, 1, LENGTH), owners[MARKS];
    InlineSnapshot snapshots[MARKS];
    for (int i = 0; i < MARKS; i++) {
        owners[i] = rig_sequence(&rig, 0, 1);
        snapshots[i] = (InlineSnapshot){rows[i], owners[i].state};
    }
    rig_logits(&rig, &(Piece){&sequence, FIRST, 0}, 1, NULL);
    Sequence marked = sequence;
    marked.snapshots = snapshots;
    marked.snapshot_count = MARKS;
    rig_logits(&rig, &(Piece){&marked, ROWS_MAX, 0}, 1, NULL);

    for (int i = MARKS; i >= 0; i--) { // deepest first, since drafts write ahead in the pages
        Sequence resumed = sequence;
        if (i < MARKS) resumed.state = snapshots[i].state;
        resumed.position = FIRST + (i < MARKS ? rows[i] : ROWS_MAX);
        if (resumed.position == DEPTH) {
            Drafts drafts = draft(&rig, &resumed, NULL);
            assert_memory_equal(&drafts, &expected_drafts, sizeof drafts);
        }
        rig_logits(&rig, &(Piece){&resumed, 1, 1}, 1, logits);
        assert_rows(&rig, logits, expected, resumed.position - 1, 1);
    }
    for (int i = 0; i < MARKS; i++) rig_sequence_free(&rig, &owners[i]);
    rig_sequence_free(&rig, &sequence);
    rig_close(&rig);
    free(expected);
    free(logits);
}

TEST(a_resample_equals_a_first_sample) {
    Rig rig = open_case(&cases[0], rig_backend(rig_test_options()), false);
    Backend *backend = rig.backend;
    Sequence sequence = rig_sequence(&rig, 1, LENGTH);
    const int32_t tokens[] = {5, 6, 7, 8};
    uint32_t allowed[10] = {0, 0xf0f0f0f0, 0, 0xffff};
    LogitEdit edit = {100, 1.5F, 0.5F};
    Sample wanted = {.edits = &edit,
                     .edit_count = 1,
                     .allowed = allowed,
                     .temperature = 2,
                     .top_k = 20,
                     .top_p = 0.9F,
                     .seed = 3,
                     .wants_logprobs = true};
    Span span = {.tokens = tokens, .row_count = 4, .pages = sequence.pages, .state = sequence.state, .sample_count = 3};
    Sample samples[] = {wanted, wanted, wanted};
    Sampled expected[3], sampled[3];
    Step step = {
        .spans = &span, .span_count = 1, .row_count = 4, .samples = samples, .sampled = expected, .sample_count = 3};
    Error error;
    assert_ok(backend_run(backend, &step, &error), error);

    for (int i = 0; i < 3; i++) samples[i] = (Sample){.edits = &edit, .edit_count = i == 1, .top_p = 1};
    step.sampled = sampled;
    assert_ok(backend_run(backend, &step, &error), error);
    for (int i = 1; i < 3; i++) {
        samples[i] = wanted;
        assert_ok(backend->table->resample(backend, &step, i, &error), error);
        assert_memory_equal(&sampled[i].chosen, &expected[i].chosen, sizeof sampled[i].chosen);
    }
    rig_sequence_free(&rig, &sequence);
    rig_close(&rig);
}

// An argument picks the cases whose names contain it.
int main(int argc, char **argv) {
    struct CMUnitTest tests[3 * COUNT_OF(cases) + 1] = {cmocka_unit_test(a_resample_equals_a_first_sample)};
    size_t count = 1;
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        void *test = (void *)&cases[i];
        if (argc > 1 && !strstr(cases[i].model.name, argv[1])) continue;
        tests[count++] = (struct CMUnitTest)cmocka_unit_test_prestate(drafts_match_the_reference, test);
        tests[count++] = (struct CMUnitTest)cmocka_unit_test_prestate(drafts_change_no_bit, test);
        if (i == 0 || strcmp(cases[i].model.name, "mtp-flash") == 0)
            tests[count++] =
                (struct CMUnitTest)cmocka_unit_test_prestate(an_inline_snapshot_is_the_state_of_a_shorter_span, test);
    }
    folder = temporary_create();
    int failures = _cmocka_run_group_tests("tests", tests, count, NULL, NULL);
    temporary_destroy(&folder);
    return failures;
}
