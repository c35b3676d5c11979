// Holds each family's logits and cache signature to the values in golden.txt. Users' caches on disk were computed with
// those bits, so a change to one needs a new arithmetic id, or a new MODEL_ARITHMETIC_VERSION.
//
// A line of that file is "CASE signature: TEXT" or "CASE ARITHMETIC_ID: DIGESTS". A back end that has no line for a
// case prints the one to add. A GPU then skips the case, and the CPU, which has one arithmetic everywhere, fails it.
#include "rig.h"
#include "support/temporary.h"
#include "synthetic.h"

#include <inttypes.h>

#define GOLDEN_PATH "tests/unit/model/golden.txt"

enum { LONG_CHUNK = 131, SHORT_CHUNK = 9, DECODED = 4, VERIFIED = 5, BLOCK = 8, RANK = 64, LINE_BYTES = 2048 };
enum { POSITIONS = LONG_CHUNK + SHORT_CHUNK + DECODED + VERIFIED + RIG_SAMPLES_MAX };

typedef struct {
    const char *name;
    const char *path, *drafter_path; // of trained models; the others are synthetic
    SyntheticShape shape;            // with no architecture, it is only the name of one
    SyntheticDrafter drafter;
    WeightType type;
    KvType kv_type;
} Case;

static const Case cases[] = {
    {"kindling-gguf", .path = KINDLING "/kindling-Q4_K_M.gguf"},
    {"kindling-mlx-dflash2", .path = KINDLING "/mlx-4bit", .drafter_path = KINDLING "/dflash2"},
    {"qwen35-mixed", .shape = {"", "qwen35", 4, 256, 512, 1003, 6, 1, 256, 64, 1, 3, .tied_head = false},
     .type = MIXED_TYPES},
    {"qwen35-q8-kv", .shape = {"", "qwen35", 4, 256, 256, 300, 4, 2, 256, 64, 1, 2, .tied_head = false},
     .type = WEIGHT_Q4_K, .kv_type = KV_Q8},
    {"qwen35-turbo4-kv", .shape = {"", "qwen35", 4, 256, 256, 300, 4, 2, 256, 64, 1, 2, .tied_head = false},
     .type = WEIGHT_Q4_K, .kv_type = KV_TURBO4},
    {"qwen35-mtp", .shape = {"", "qwen35", 4, 64, 96, 300, 2, 1, 256, 64, 2, 4, .tied_head = true},
     .drafter.stack.architecture = "qwen35", .type = WEIGHT_F16},
    {"qwen35-dflash2", .shape = {"", "qwen35", 4, 128, 128, 300, 2, 2, 64, 16, 1, 3, .tied_head = false},
     .drafter = {{"", "dflash", 2, 128, 192, 300, 4, 1, 128, 128, .tied_head = false}, BLOCK, 70, RANK, 3},
     .type = WEIGHT_BF16},
    {"qwen35-moe", .shape.name = "small-moe", .type = PUBLISHED_MIX},
    {"qwen35-moe-mtp", .shape = {"", "qwen35moe", 4, 64, 0, 300, 2, 1, 256, 64, 1, 2, .experts = {8, 3, 32}},
     .drafter.stack.architecture = "qwen35moe", .type = WEIGHT_F16},
    {"llama", .shape = {"", "llama", 2, 96, 160, 515, 3, 1, 64, 64, .tied_head = true}, .type = WEIGHT_Q8_0},
    {"qwen2", .shape = {"", "qwen2", 2, 128, 192, 256, 7, 1, 128, 128, .tied_head = false}, .type = WEIGHT_F16},
    {"qwen3-dflash", .shape = {"", "qwen3", 3, 96, 96, 257, 2, 1, 64, 64, .tied_head = true},
     .drafter = {{"", "dflash", 2, 96, 96, 257, 4, 2, 64, 64, .tied_head = false}, BLOCK, 20, 0, 2},
     .type = WEIGHT_Q8_0},
    {"qwen3-moe", .shape.name = "small-qwen3-moe", .type = MIXED_TYPES},
    {"gemma4", .shape.name = "small-gemma", .type = WEIGHT_Q4_K},
    {"gemma4-q8-kv", .shape.name = "small-gemma", .type = WEIGHT_Q4_K, .kv_type = KV_Q8},
    {"gemma4-shared-kv", .shape.name = "small-gemma-shared", .type = WEIGHT_BF16},
    {"gemma4-moe-dflash", .shape.name = "small-gemma-moe",
     .drafter = {{"", "dflash", 2, 128, 96, 300, 4, 2, 64, 64, .tied_head = false}, BLOCK, 20, 0, 2},
     .type = WEIGHT_F16},
    {"qwen3-next-mtp", .shape.name = "small-next", .drafter.stack.architecture = "qwen3next", .type = PUBLISHED_MIX},
    {"nemotron-h", .shape.name = "small-nemotron", .type = WEIGHT_Q8_0},
    {"nemotron-h-moe", .shape.name = "small-nemotron-moe", .type = MIXED_TYPES},
    {"gemma3", .shape.name = "small-gemma3", .type = PUBLISHED_MIX},
    {"flash-next-mtp", .shape.name = "small-flash", .drafter.stack.architecture = "qwen4exp", .type = WEIGHT_Q8_0},
    {"flash-next-turbo4-kv", .shape.name = "small-flash", .type = WEIGHT_F16, .kv_type = KV_TURBO4},
};

static Temporary folder;

static Rig open_case(const Case *test) {
    char path[128], drafter_path[128];
    snprintf(path, sizeof path, "%s/model.gguf", folder.path);
    snprintf(drafter_path, sizeof drafter_path, "%s/drafter.gguf", folder.path);
    bool writes_drafter = test->drafter.stack.architecture != NULL;
    if (!test->path) {
        const SyntheticShape *shape = test->shape.architecture ? &test->shape : synthetic_shape(test->shape.name);
        synthetic_write(path, shape, test->type, false);
        if (writes_drafter) synthetic_write_drafter(drafter_path, shape, &test->drafter, test->type, false);
    }
    BackendOptions options = rig_test_options();
    options.kv_type = test->kv_type;
    options.threads = 2;
    return rig_open_with_drafter(test->path ? test->path : path, writes_drafter ? drafter_path : test->drafter_path,
                                 rig_backend(options), 2 * LONG_CHUNK, POSITIONS);
}

static uint64_t digest_floats(uint64_t digest, const float *values, size_t count) {
    for (size_t i = 0; i < count; i++) {
        uint32_t bits;
        memcpy(&bits, &values[i], sizeof bits);
        digest = mix64(digest + 1 + bits);
    }
    return digest;
}

// Two sequences share the long chunk's step. One goes on past every window here, and ends with a rejected draft.
static uint64_t digest_logits(const Rig *rig, Sequence *sequence, float *logits) {
    size_t vocabulary = (size_t)rig->vocabulary;
    Sequence other = rig_sequence(rig, 2, POSITIONS);
    rig_logits(rig, (Piece[]){{sequence, LONG_CHUNK, 4}, {&other, 20, 2}}, 2, logits);
    uint64_t digest = digest_floats(0, logits, 6 * vocabulary);
    rig_sequence_free(rig, &other);

    rig_logits(rig, &(Piece){sequence, SHORT_CHUNK, SHORT_CHUNK}, 1, logits);
    digest = digest_floats(digest, logits, SHORT_CHUNK * vocabulary);
    rig_verify(rig, &(Piece){sequence, VERIFIED, VERIFIED}, (int[]){2}, 1, logits);
    digest = digest_floats(digest, logits, VERIFIED * vocabulary);
    for (int i = 0; i < DECODED; i++) {
        rig_logits(rig, &(Piece){sequence, 1, 1}, 1, logits);
        digest = digest_floats(digest, logits, vocabulary);
    }
    return digest;
}

static uint64_t digest_drafts(const Rig *rig, Sequence *sequence, float *logits) {
    const DrafterInfo *info = &model_info(rig->model)->drafter;
    if (info->kind == DRAFTER_NONE) return 0;
    bool is_mtp = info->kind == DRAFTER_MTP;
    int rows = is_mtp ? 1 : info->width + 1, count = is_mtp ? 1 : info->width;
    float *features = rig_floats((size_t)count * info->feature_count);
    Sample samples[RIG_SAMPLES_MAX];
    for (size_t i = 0; i < (size_t)count; i++)
        samples[i] = (Sample){.top_p = 1,
                              .raw_logits = logits + i * rig->vocabulary,
                              .features = info->feature_count ? features + i * info->feature_count : NULL};
    uint64_t digest = 0;
    for (int offset = 0; offset < (is_mtp ? 3 : 1); offset++) {
        rig_draft(rig, &(Piece){sequence, rows, count}, 1, offset, samples);
        digest = digest_floats(digest, logits, (size_t)count * rig->vocabulary);
        digest = digest_floats(digest, features, (size_t)count * info->feature_count);
    }
    free(features);
    return digest;
}

typedef enum { LINE_EQUAL, LINE_MISSING, LINE_DIFFERENT } Comparison;

// Prints the line unless the file has it.
static Comparison compare_line(const char *name, const char *key, const char *value) {
    char actual[LINE_BYTES], line[LINE_BYTES];
    size_t key_length = (size_t)snprintf(actual, sizeof actual, "%s %s: ", name, key);
    snprintf(actual + key_length, sizeof actual - key_length, "%s\n", value);
    FILE *file = fopen(GOLDEN_PATH, "r");
    assert_ok(file, (Error){.message = "cannot open " GOLDEN_PATH});
    Comparison result = LINE_MISSING;
    while (result == LINE_MISSING && fgets(line, sizeof line, file))
        if (strncmp(line, actual, key_length) == 0) result = strcmp(line, actual) == 0 ? LINE_EQUAL : LINE_DIFFERENT;
    fclose(file);
    if (result == LINE_DIFFERENT) printf("was: %s", line);
    if (result != LINE_EQUAL) printf("now: %s", actual);
    return result;
}

static void has_its_golden_values(void **state) {
    const Case *test = *state;
    Rig rig = open_case(test);
    const ModelInfo *info = model_info(rig.model);
    char text[LINE_BYTES / 2 + 256];
    snprintf(text, sizeof text, "[%s] [%s]", info->signature, info->drafter.signature);
    Comparison signature = compare_line(test->name, "signature", text);

    float *logits = rig_floats((size_t)RIG_SAMPLES_MAX * rig.vocabulary);
    Sequence sequence = rig_sequence(&rig, 1, POSITIONS);
    uint64_t model = digest_logits(&rig, &sequence, logits), drafts = digest_drafts(&rig, &sequence, logits);
    const BackendTable *table = rig.backend->table;
    snprintf(text, sizeof text, "logits %016" PRIx64 " drafts %016" PRIx64 " slabs %zu %zu %zu", model, drafts,
             table->slab_bytes(rig.backend, SLAB_PAGE), table->slab_bytes(rig.backend, SLAB_WINDOW),
             table->slab_bytes(rig.backend, SLAB_STATE));
    Comparison digests = compare_line(test->name, rig.backend->arithmetic_id, text);
    bool is_cpu = strcmp(rig_test_options().device, "cpu") == 0;
    free(logits);
    rig_sequence_free(&rig, &sequence);
    rig_close(&rig);

    assert_int_equal(signature, LINE_EQUAL);
    if (digests == LINE_MISSING && !is_cpu) skip();
    assert_int_equal(digests, LINE_EQUAL);
}

// An argument picks the cases whose names contain it.
int main(int argc, char **argv) {
    struct CMUnitTest tests[COUNT_OF(cases)];
    size_t count = 0;
    for (const Case *test = cases; test < cases + COUNT_OF(cases); test++)
        if (argc == 1 || strstr(test->name, argv[1]))
            tests[count++] = (struct CMUnitTest){test->name, has_its_golden_values, .initial_state = (void *)test};
    folder = temporary_create();
    int failures = _cmocka_run_group_tests("tests", tests, count, NULL, NULL);
    temporary_destroy(&folder);
    return failures;
}
