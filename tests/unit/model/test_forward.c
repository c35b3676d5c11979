// Whole forward passes on the back end under test: close to the reference, and the same bits however they are run.
#include "backend/open.h"
#include "reference_backend.h"
#include "rig.h"
#include "support/temporary.h"
#include "synthetic.h"

enum { SHORT = 80, SEQUENCES = 3, ROWS_MAX = 320 };

typedef struct {
    const char *path;     // NULL for a synthetic model
    SyntheticShape shape; // with no architecture, it is only the name of one
    WeightType type;
    int length;            // of the sequences in the exactness test
    double relative_error; // allowed against the reference
} Case;

static const Case cases[] = {
    {.path = KINDLING "/kindling-Q4_K_M.gguf", .shape.name = "kindling-gguf", .length = 150, .relative_error = 0.08},
    {.path = KINDLING "/mlx-4bit", .shape.name = "kindling-mlx", .length = 100, .relative_error = 0.08},
    {NULL,
     {"hybrid-mixed", "qwen35", 4, 256, 512, 1003, 6, 1, 256, 64, 1, 3, .tied_head = false},
     MIXED_TYPES,
     300,
     0.08},
    {NULL, {"hybrid-bf16", "qwen35", 4, 64, 96, 300, 2, 2, 64, 16, 2, 4, .tied_head = true}, WEIGHT_BF16, 150, 0.01},
    {NULL, {"llama-long", "llama", 1, 96, 160, 515, 3, 1, 64, 64, 0, 0, .tied_head = true}, WEIGHT_Q8_0, 4500, 0.04},
    {NULL, {"qwen2-f16", "qwen2", 2, 128, 192, 256, 7, 1, 128, 128, 0, 0, .tied_head = false}, WEIGHT_F16, 200, 0.01},
    {NULL, {"qwen3-wide", "qwen3", 2, 256, 256, 256, 4, 2, 512, 512, 0, 0, .tied_head = false}, MIXED_TYPES, 200, 0.05},
    {NULL, {.name = "small-moe"}, WEIGHT_F16, 150, 0.03},
    {NULL, {.name = "small-flash"}, WEIGHT_F16, 150, 0.03},
    // Its rows see several segments, and choose among more blocks than one pass of a kernel takes.
    {NULL,
     {"deep-flash", "qwen4exp", 4, 32, 0, 64, 12, 1, 256, 64, 1, 1, .experts = {2, 1, 32}, .flash = {32, 520, 2, 32}},
     WEIGHT_F16,
     700,
     0.03},
    {NULL, {.name = "small-qwen3-moe"}, MIXED_TYPES, 150, 0.15},
    {NULL, {.name = "small-gemma"}, WEIGHT_Q4_K, 330, 0.08},
    {NULL, {.name = "small-gemma-shared"}, WEIGHT_BF16, 600, 0.01},
    {NULL, {.name = "small-gemma-moe"}, WEIGHT_F16, 300, 0.03},
    {NULL, {.name = "small-gemma3"}, WEIGHT_Q8_0, 300, 0.04},
    {NULL, {.name = "small-next"}, PUBLISHED_MIX, SHORT, 0.1},
    {NULL, {.name = "small-nemotron"}, WEIGHT_F16, 150, 0.01},
    {NULL, {.name = "small-nemotron-moe"}, WEIGHT_F16, 150, 0.03},
    // Every heavy op, at a size that a GPU in software can run. On CUDA one row takes another expert, on a near tie.
    {NULL, {"tiny", "qwen35moe", 4, 64, 0, 100, 1, 1, 64, 16, 1, 1, .experts = {4, 2, 32}}, WEIGHT_F16, SHORT, 0.04},
};

static Temporary folder;

static Rig open_case(const Case *test, Backend *backend) {
    char path[128];
    snprintf(path, sizeof path, "%s/%s.gguf", folder.path, test->shape.name);
    const SyntheticShape *shape = test->shape.architecture ? &test->shape : synthetic_shape(test->shape.name);
    if (!test->path && !file_exists(path)) synthetic_write(path, shape, test->type, false);
    return rig_open(test->path ? test->path : path, backend, ROWS_MAX, test->length);
}

static void matches_the_reference(void **state) {
    const Case *test = *state;
    Rig rig = open_case(test, rig_backend(rig_test_options())), reference = open_case(test, reference_backend_open());
    int length = SHORT + model_info(rig.model)->window.size + model_info(rig.model)->index.seen_tokens;
    float *actual = rig_decode_alone(&rig, 1, length), *expected = rig_decode_alone(&reference, 1, length);
    double error = rig_relative_error(actual, expected, (size_t)length * rig.vocabulary);
    print_message("%s: relative error %.5f\n", test->shape.name, error);
    assert_true(error < test->relative_error);
    free(actual);
    free(expected);
    rig_close(&rig);
    rig_close(&reference);
}

// Unwritten memory must not matter, so it is made NaN.
static void poison(const Rig *rig, Slab *slab, SlabKind kind) {
    const BackendTable *table = rig->backend->table;
    Error error;
    size_t size = table->slab_bytes(rig->backend, kind);
    void *host = table->host_create(rig->backend, size, &error);
    assert_ok(host, error);
    memset(host, 0xff, size);
    assert_ok(table->slab_load(rig->backend, slab, host, &error) && table->transfers_wait(rig->backend, &error), error);
    table->host_destroy(rig->backend, host, size);
}

// Moves a slab's content to a new one, directly or by way of the host.
static void relocate(const Rig *rig, Slab **slab, SlabKind kind, bool through_host) {
    Backend *backend = rig->backend;
    const BackendTable *table = backend->table;
    Error error;
    Slab *moved = table->slab_create(backend, kind, &error);
    assert_ok(moved, error);
    if (through_host) {
        void *host = table->host_create(backend, table->slab_bytes(backend, kind), &error);
        assert_ok(host && table->slab_save(backend, *slab, host, &error) && table->transfers_wait(backend, &error) &&
                      table->slab_load(backend, moved, host, &error) && table->transfers_wait(backend, &error),
                  error);
        table->host_destroy(backend, host, table->slab_bytes(backend, kind));
    } else {
        assert_ok(table->slab_copy(backend, moved, *slab, &error), error);
    }
    table->slab_destroy(backend, *slab);
    *slab = moved;
}

// Runs copies of one sequence in ragged steps, each at its own pace, and compares every sampled row.
static void check_ragged_run(const Rig *rig, int length, const float *expected, Random *random) {
    static const int chunk_limits[] = {1, 4, 20, 70, ROWS_MAX};
    size_t vocabulary = (size_t)rig->vocabulary;
    float *logits = rig_floats(RIG_SAMPLES_MAX * vocabulary);
    Sequence sequences[SEQUENCES];
    for (int i = 0; i < SEQUENCES; i++) {
        sequences[i] = rig_sequence(rig, 1, length);
        for (int p = 0; p < sequences[i].page_count; p++) poison(rig, sequences[i].pages[p], SLAB_PAGE);
        for (int p = 0; p < sequences[i].ring_size; p++) poison(rig, sequences[i].window_ring[p], SLAB_WINDOW);
        if (sequences[i].state) poison(rig, sequences[i].state, SLAB_STATE);
    }
    for (int left = SEQUENCES * length; left;) {
        Piece pieces[SEQUENCES];
        int count = 0, room = ROWS_MAX, first = random_below(random, SEQUENCES);
        for (int i = 0; i < SEQUENCES; i++) {
            Sequence *sequence = &sequences[(first + i) % SEQUENCES];
            int rows = 1 + random_below(random, chunk_limits[random_below(random, COUNT_OF(chunk_limits))]);
            rows = MIN(rows, MIN(room, length - sequence->position));
            if (rows == 0 || random_below(random, 4) == 0) continue;
            relocate(rig, &sequence->pages[sequence->position / PAGE_TOKENS], SLAB_PAGE, random_below(random, 2));
            if (sequence->ring_size)
                relocate(rig, &sequence->window_ring[sequence->position / PAGE_TOKENS % sequence->ring_size],
                         SLAB_WINDOW, random_below(random, 2));
            if (sequence->state) relocate(rig, &sequence->state, SLAB_STATE, random_below(random, 2));
            pieces[count++] = (Piece){sequence, rows, random_below(random, MIN(rows, 5) + 1)};
            room -= rows;
            left -= rows;
        }
        if (count) rig_logits(rig, pieces, count, logits);
        const float *row = logits;
        for (int i = 0; i < count; i++) {
            int end = pieces[i].sequence->position;
            for (int p = end - pieces[i].sample_count; p < end; p++, row += vocabulary)
                if (memcmp((const void *)row, (const void *)(expected + p * vocabulary), vocabulary * sizeof *row) != 0)
                    fail_msg("position %d differs on %s, in a span of %d of %d rows", p, rig->backend->description,
                             pieces[i].row_count, ROWS_MAX - room);
        }
    }
    for (int i = 0; i < SEQUENCES; i++) rig_sequence_free(rig, &sequences[i]);
    free(logits);
}

static void has_the_same_bits_however_it_runs(void **state) {
    const Case *test = *state;
    Random random = {(uint64_t)(test - cases)};
    BackendOptions options = rig_test_options();
    options.threads = 1;
    Rig rig = open_case(test, rig_backend(options));
    float *expected = rig_decode_alone(&rig, 1, test->length);
    check_ragged_run(&rig, test->length, expected, &random);
    rig_close(&rig);

    options.threads = 3;
    rig = open_case(test, rig_backend(options));
    check_ragged_run(&rig, test->length, expected, &random);
    rig_close(&rig);

    static const char *const instruction_sets[] = {"scalar", "avx2", "avx512", "amx", "neon"};
    for (size_t i = 0; strcmp(options.device, "cpu") == 0 && i < COUNT_OF(instruction_sets); i++) {
        Error error;
        Backend *backend =
            backend_open(&(BackendOptions){.device = "cpu", .kernels = instruction_sets[i], .threads = 2}, &error);
        if (!backend) continue; // not this host's
        rig = open_case(test, backend);
        check_ragged_run(&rig, i == 0 ? 12 : MIN(test->length, SHORT), expected, &random); // scalar code is slow
        rig_close(&rig);
    }
    free(expected);
}

// The one attention layer is the last, so its indexer chooses the same blocks whatever the type of the KV.
TEST(sparse_attention_reads_lossy_kv) {
    static const Case test = {.shape = {"lossy-flash", "qwen4exp", 4, 64, 0, 100, 3, 1, 128, 32, 1, 1,
                                        .experts = {2, 2, 32}, .flash = {32, 100, 2, 32}},
                              .type = WEIGHT_F16,
                              .length = 140};
    static const double allowed[] = {[KV_Q8] = 0.004, [KV_TURBO4] = 0.05};
    float *exact = NULL;
    for (KvType type = KV_F16; type <= KV_TURBO4; type++) {
        BackendOptions options = rig_test_options();
        options.kv_type = type;
        Rig rig = open_case(&test, rig_backend(options));
        float *logits = rig_decode_alone(&rig, 1, test.length);
        if (exact) {
            double error = rig_relative_error(logits, exact, (size_t)test.length * rig.vocabulary);
            print_message("%s: relative error %.5f\n", kv_type_name(type), error);
            assert_true(error > 0 && error < allowed[type]);
            check_ragged_run(&rig, test.length, logits, &(Random){type});
            free(logits);
        } else {
            exact = logits;
        }
        rig_close(&rig);
    }
    free(exact);
}

// In the whole step only the middle span samples, so a back end may have left the other rows unfinished.
TEST(the_head_alone_samples_rows_that_did_not) {
    enum { LENGTH = 5 };
    Rig rig = open_case(&cases[0], rig_backend(rig_test_options()));
    size_t vocabulary = (size_t)rig.vocabulary;
    float *expected = rig_decode_alone(&rig, 1, LENGTH), *actual = rig_floats(vocabulary * SEQUENCES * LENGTH);
    Sequence sequences[SEQUENCES];
    Piece pieces[SEQUENCES];
    Span spans[SEQUENCES];
    const int32_t unread[LENGTH] = {0};
    for (int i = 0; i < SEQUENCES; i++) {
        sequences[i] = rig_sequence(&rig, 1, LENGTH);
        pieces[i] = (Piece){&sequences[i], LENGTH, i == 1};
        spans[i] = (Span){.tokens = unread, .row_count = LENGTH, .sample_count = LENGTH};
    }
    rig_logits(&rig, pieces, SEQUENCES, NULL);
    Sample samples[SEQUENCES * LENGTH];
    Sampled sampled[SEQUENCES * LENGTH];
    for (size_t i = 0; i < COUNT_OF(samples); i++)
        samples[i] = (Sample){.top_p = 1, .raw_logits = actual + i * vocabulary};
    Step head = {.spans = spans,
                 .span_count = SEQUENCES,
                 .row_count = SEQUENCES * LENGTH,
                 .sample_count = SEQUENCES * LENGTH,
                 .samples = samples,
                 .sampled = sampled,
                 .is_head_only = true};
    for (int again = 0; again < 2; again++) {
        Error error;
        assert_ok(backend_run(rig.backend, &head, &error), error);
        for (size_t i = 0; i < SEQUENCES; i++)
            assert_memory_equal(actual + i * LENGTH * vocabulary, expected, LENGTH * vocabulary * sizeof *actual);
    }
    for (int i = 0; i < SEQUENCES; i++) rig_sequence_free(&rig, &sequences[i]);
    free(expected);
    free(actual);
    rig_close(&rig);
}

// An argument picks the cases whose names contain it.
int main(int argc, char **argv) {
    struct CMUnitTest tests[2 * COUNT_OF(cases) + 2];
    size_t count = 0;
    if (argc == 1 || strstr("lossy-flash", argv[1]))
        tests[count++] = (struct CMUnitTest)cmocka_unit_test(sparse_attention_reads_lossy_kv);
    if (argc == 1 || strstr("head-alone", argv[1]))
        tests[count++] = (struct CMUnitTest)cmocka_unit_test(the_head_alone_samples_rows_that_did_not);
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        if (argc > 1 && !strstr(cases[i].shape.name, argv[1])) continue;
        tests[count++] = (struct CMUnitTest)cmocka_unit_test_prestate(matches_the_reference, (void *)&cases[i]);
        tests[count++] =
            (struct CMUnitTest)cmocka_unit_test_prestate(has_the_same_bits_however_it_runs, (void *)&cases[i]);
    }
    folder = temporary_create();
    int failures = _cmocka_run_group_tests("tests", tests, count, NULL, NULL);
    temporary_destroy(&folder);
    return failures;
}
