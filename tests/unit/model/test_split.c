// A back end whose parts are all of one kind gives the bits of one back end of that kind.
#include "rig.h"
#include "support/temporary.h"
#include "synthetic.h"

enum { ROWS_MAX = 160, LENGTH = 256, ROUNDS = 3, DRAFTS = 3, BLOCK = 8 };

typedef struct {
    SyntheticShape model;
    SyntheticDrafter drafter;
    int first_layers[2]; // of the first two parts of three
} Case;

static const Case cases[] = {
    // The middle part has no attention, and the first has no state but the drafter's ring.
    {{"mtp-moe", "qwen35moe", 4, 64, 0, 300, 2, 1, 256, 64, 1, 2, .experts = {8, 3, 32}},
     {.stack.architecture = "qwen35moe"},
     {3, 1}},
    // Each part has a layer that the drafter taps.
    {{"dflash2", "qwen35", 8, 64, 96, 300, 2, 2, 64, 16, 1, 2, .tied_head = true},
     {{"", "dflash", 2, 64, 96, 300, 4, 1, 128, 128, 0, 0, .tied_head = false}, BLOCK, 70, 16, 4},
     {6, 3}},
    // Windows, per-layer inputs, and two last layers that share the KV of layers 4 and 5.
    {{"gemma", "gemma4", 8, 64, 96, 300, 2, 1, 128, 128, .tied_head = true, .experts = {4, 2, 32},
      .gemma = {2, 30, 2, 64, 2, 32, .keys_are_values = true}},
     {{"", "dflash", 2, 64, 96, 300, 4, 2, 64, 64, 0, 0, .tied_head = false}, BLOCK, 20, 0, 2},
     {4, 1}},
    // The drafter reads the KV of the last two layers.
    {{"assistant", "gemma4", 4, 64, 96, 300, 2, 1, 128, 128, .tied_head = true,
      .gemma = {2, 30, 2, 64, .shared_kv_layers = 0}},
     {.stack = {"", "gemma4-assistant", 2, 32, 32, 300, 2, 1, 128, 128, .tied_head = true,
                .gemma = {2, 30, 2, 64, .shared_kv_layers = 2}}},
     {2, 1}},
    // Parts begin with a layer that is only experts, and the first part has nothing else.
    {{"nemotron", "nemotron_h_moe", 6, 64, 0, 300, 2, 1, 64, .experts = {4, 2, 32},
      .nemotron = {"ME*EME", 8, 16, 2, 128}},
     {{"", "dflash", 1, 64, 96, 300, 2, 2, 64, 64, .tied_head = false}, BLOCK, 20, 0, 2},
     {5, 3}},
    // The n-grams are on the last part, and the first has only an attention layer.
    {{"flash-mtp", "qwen4exp", 4, 64, 0, 300, 2, 1, 64, 16, 1, 1, .experts = {4, 2, 32}, .flash = {32, 24, 2, 32}},
     {.stack.architecture = "qwen4exp"},
     {3, 2}},
    {{"flash-dflash", "qwen4exp", 4, 64, 0, 300, 2, 1, 64, 16, 1, 1, .experts = {4, 2, 32}, .flash = {32, 24, 2, 32}},
     {{"", "dflash", 1, 64, 96, 300, 2, 1, 64, 64, 0, 0, .tied_head = false}, BLOCK, 20, 0, 4},
     {3, 1}},
};
static const Case *const gemma = &cases[2];

static Temporary folder;

typedef struct {
    char model[128], drafter[128];
} Paths;

static Paths write_case(const Case *test) {
    Paths paths;
    snprintf(paths.model, sizeof paths.model, "%s/%s.gguf", folder.path, test->model.name);
    snprintf(paths.drafter, sizeof paths.drafter, "%s/%s-drafter.gguf", folder.path, test->model.name);
    if (file_exists(paths.model)) return paths;
    synthetic_write(paths.model, &test->model, WEIGHT_F16, false);
    synthetic_write_drafter(paths.drafter, &test->model, &test->drafter, WEIGHT_F16, false);
    return paths;
}

// Of the first device under test.
static Backend *open_parts(int count) {
    BackendOptions options = rig_test_options();
    char list[128] = "";
    for (int i = 0; i < count; i++)
        snprintf(list + strlen(list), sizeof list - strlen(list), "%s%.*s", i ? "," : "",
                 (int)strcspn(options.device, "=,"), options.device);
    options.device = list;
    options.threads = 1;
    return rig_backend(options);
}

static Rig open_case(const Case *test, int part_count, Placement placement, bool with_drafter) {
    Paths paths = write_case(test);
    return rig_open_placed(paths.model, with_drafter ? paths.drafter : NULL, open_parts(part_count), &placement,
                           ROWS_MAX, LENGTH);
}

static Placement thirds(const Case *test) {
    return (Placement){.first_layers = {test->first_layers[0], test->first_layers[1]}};
}

static void pass_through_host(const Rig *rig, Slab **slab, SlabKind kind) {
    Backend *backend = rig->backend;
    const BackendTable *table = backend->table;
    Error error;
    Slab *moved = table->slab_create(backend, kind, &error);
    void *host = table->host_create(backend, table->slab_bytes(backend, kind), &error);
    assert_ok(moved && host && table->slab_save(backend, *slab, host, &error) &&
                  table->transfers_wait(backend, &error) && table->slab_load(backend, moved, host, &error) &&
                  table->transfers_wait(backend, &error),
              error);
    table->host_destroy(backend, host, table->slab_bytes(backend, kind));
    table->slab_destroy(backend, *slab);
    *slab = moved;
}

static uint64_t digest_of(uint64_t digest, const float *logits, size_t count) {
    for (size_t i = 0; i < count; i++) {
        uint32_t bits;
        memcpy(&bits, &logits[i], sizeof bits);
        digest = mix64(digest + bits);
    }
    return digest;
}

static uint64_t run_drafter(const Rig *rig, Sequence *sequence, float *logits, uint64_t digest) {
    bool is_mtp = model_info(rig->model)->drafter.kind == DRAFTER_MTP;
    Sample sample = {.top_p = 1, .raw_logits = logits};
    rig_draft(rig, &(Piece){sequence, is_mtp ? 1 : BLOCK, 1}, 1, 0, &sample);
    return digest_of(digest, logits, (size_t)rig->vocabulary);
}

// Two sequences prefill together, and one goes back to a mark. Then both draft and verify, while their slabs move.
static uint64_t converse(Rig rig) {
    size_t vocabulary = (size_t)rig.vocabulary;
    float *logits = rig_floats(RIG_SAMPLES_MAX * vocabulary);
    Sequence first = rig_sequence(&rig, 1, LENGTH), second = rig_sequence(&rig, 2, LENGTH);
    Error error;
    InlineSnapshot snapshot = {40,
                               first.state ? rig.backend->table->slab_create(rig.backend, SLAB_STATE, &error) : NULL};
    first.snapshots = &snapshot;
    first.snapshot_count = snapshot.state != NULL;
    rig_logits(&rig, (Piece[]){{&second, 100, 2}, {&first, 60, 1}}, 2, logits);
    uint64_t digest = digest_of(0, logits, 3 * vocabulary);
    if (snapshot.state) {
        assert_ok(rig.backend->table->slab_copy(rig.backend, first.state, snapshot.state, &error), error);
        rig.backend->table->slab_destroy(rig.backend, snapshot.state);
        first.position = snapshot.row_count;
        first.snapshot_count = 0;
    }
    for (int round = 0; round < ROUNDS; round++) {
        pass_through_host(&rig, &second.pages[round % 2], SLAB_PAGE);
        if (second.state) pass_through_host(&rig, &second.state, SLAB_STATE);
        if (second.ring_size) pass_through_host(&rig, &second.window_ring[1], SLAB_WINDOW);
        digest = run_drafter(&rig, round % 2 ? &first : &second, logits, digest);
        Piece pieces[] = {{&first, 1 + DRAFTS, 1 + DRAFTS}, {&second, 1 + DRAFTS, 1 + DRAFTS}};
        rig_verify(&rig, pieces, (int[]){round, DRAFTS - round}, 2, logits);
        digest = digest_of(digest, logits, 2 * (1 + DRAFTS) * vocabulary);
    }
    rig_sequence_free(&rig, &first);
    rig_sequence_free(&rig, &second);
    assert_int_equal(rig.backend->table->memory(rig.backend).slabs, 0);
    free(logits);
    rig_close(&rig);
    return digest;
}

TEST(parts_give_the_bits_of_one_back_end) {
    for (const Case *test = cases; test < cases + COUNT_OF(cases); test++) {
        Rig plain = open_case(test, 1, (Placement){.offloaded_layers = 0}, true);
        bool is_device = plain.backend->is_device;
        uint64_t expected = converse(plain);
        assert_int_equal(converse(open_case(test, 3, thirds(test), true)), expected);
        assert_int_equal(converse(open_case(test, 2, (Placement){.first_layers = {1}}, true)), expected);
        if (is_device || !test->model.experts.count) continue;

        // The last part has a layer of its own, and computes experts for both others.
        Placement offloaded = thirds(test);
        offloaded.offloaded_layers = offloaded.first_layers[0] + 1;
        offloaded.offload_part = 2;
        assert_int_equal(converse(open_case(test, 3, offloaded, true)), expected);
    }
}

TEST(the_arithmetic_id_names_the_placement_but_not_the_drafter) {
    Rig rigs[] = {
        open_case(gemma, 2, (Placement){.first_layers = {1}}, true),
        open_case(gemma, 2, (Placement){.first_layers = {1}}, false),
        open_case(gemma, 2, (Placement){.first_layers = {2}}, false),
        open_case(gemma, 2, (Placement){.offloaded_layers = 1, .offload_part = 1}, false),
        open_case(gemma, 1, (Placement){.offloaded_layers = 0}, false),
    };
    assert_string_equal(rigs[0].backend->arithmetic_id, rigs[1].backend->arithmetic_id);
    for (size_t i = 1; i < COUNT_OF(rigs); i++)
        for (size_t j = 1; j < i; j++)
            assert_string_not_equal(rigs[i].backend->arithmetic_id, rigs[j].backend->arithmetic_id);
    for (size_t i = 0; i < COUNT_OF(rigs); i++) rig_close(&rigs[i]);
}

// Stored caches are found by the id, and hold whole slabs.
TEST(ids_and_slab_sizes_are_those_of_released_caches) {
    static const struct {
        const char *id;
        size_t bytes[SLAB_JOURNAL + 1];
    } released[] = {
        {"split-1-296bcabe83187b7e-cpu-1", {131072, 419840, 0, 202752}},
        {"split-1-4bda04054beddcd1-cpu-1", {131072, 823296, 0, 405504}},
        {"split-1-9ac0358ca63bccff-cpu-1", {163840, 0, 98304, 0}},
    };
    if (strcmp(rig_test_options().device, "cpu") != 0 || rig_test_options().kv_type != KV_F16) skip();
    for (size_t i = 0; i < COUNT_OF(released); i++) {
        Placement placement = thirds(&cases[i]);
        placement.offloaded_layers = cases[i].model.experts.count ? placement.first_layers[0] + 1 : 0;
        placement.offload_part = 2;
        Rig rig = open_case(&cases[i], 3, placement, true);
        assert_string_equal(rig.backend->arithmetic_id, released[i].id);
        for (SlabKind kind = SLAB_PAGE; kind <= SLAB_JOURNAL; kind++)
            assert_int_equal(rig.backend->table->slab_bytes(rig.backend, kind), released[i].bytes[kind]);
        rig_close(&rig);
    }
}

TEST(layers_that_share_kv_cannot_be_parted) {
    Error error;
    ModelInfo info;
    Checkpoint *checkpoint = checkpoint_open(write_case(gemma).model, &error);
    assert_ok(checkpoint && model_describe(checkpoint, &info, &error), error);
    assert_int_equal(info.last_cut, gemma->first_layers[0]);
    ModelLimits limits = {8, 1, 1, LENGTH, .placement.first_layers = {info.last_cut + 1}};
    Backend *backend = open_parts(2);
    assert_null(model_load(checkpoint, NULL, backend, &limits, &error));
    assert_contains(error.message, "share keys and values");
    backend->table->destroy(backend);
    checkpoint_close(checkpoint);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(parts_give_the_bits_of_one_back_end),
        cmocka_unit_test(the_arithmetic_id_names_the_placement_but_not_the_drafter),
        cmocka_unit_test(ids_and_slab_sizes_are_those_of_released_caches),
        cmocka_unit_test(layers_that_share_kv_cannot_be_parted),
    };
    folder = temporary_create();
    int failures = cmocka_run_group_tests(tests, NULL, NULL);
    temporary_destroy(&folder);
    return failures;
}
