// Towers, and models that take their rows, on the back end under test: close to the reference, and with one set of
// bits.
#include "backend/cpu/cpu.h"
#include "model/vision/tower.h"
#include "reference_backend.h"
#include "rig.h"
#include "support/temporary.h"
#include "synthetic.h"

enum { OUTPUT_WIDTH = 128 };

typedef struct {
    const char *name;
    TowerKind kind;
    SyntheticTower shape;
    WeightType type;
    int few_tokens;  // whose patches the reference has room for
    int many_tokens; // whose patches fill several pages and tiles
    double relative_error;
} Case;

// Heads of 72 and rows of 272 fit no usual block, as in the large towers.
static const Case cases[] = {
    {"smolvlm", TOWER_SMOLVLM, {"idefics3", 2, 128, 192, 2, 128, 4, OUTPUT_WIDTH, false}, WEIGHT_BF16, 20, 20, 0.005},
    {"qwen", TOWER_QWEN, {"qwen3vl_merger", 2, 288, 272, 4, 80, 2, OUTPUT_WIDTH, false}, WEIGHT_F16, 15, 80, 0.005},
    {"qwen-q8", TOWER_QWEN, {"qwen3vl_merger", 1, 64, 96, 1, 80, 2, OUTPUT_WIDTH, false}, WEIGHT_Q8_0, 15, 80, 0.03},
    {"gemma", TOWER_GEMMA4, {"gemma4v", 2, 288, 272, 4, 224, 3, OUTPUT_WIDTH, false}, WEIGHT_F16, 7, 36, 0.005},
    {"gemma-clamped", TOWER_GEMMA4, {"gemma4v", 2, 64, 96, 1, 224, 3, OUTPUT_WIDTH, true}, WEIGHT_Q8_0, 7, 36, 0.03},
    {"gemma-embedder", TOWER_GEMMA4, {"gemma4uv", 0, 64, 0, 0, 224, 3, OUTPUT_WIDTH, false}, WEIGHT_BF16, 7, 36, 0.005},
};

static Temporary folder;

typedef struct {
    Backend *backend;
    Tower *tower;
    TowerInfo info;
} Loaded;

static Checkpoint *open_case(const Case *test) {
    char path[128];
    snprintf(path, sizeof path, "%s/%s.gguf", folder.path, test->name);
    if (!file_exists(path)) synthetic_write_tower(path, &test->shape, test->type);
    Error error;
    Checkpoint *files = checkpoint_open(path, &error);
    assert_ok(files, error);
    return files;
}

static Loaded load(const Case *test, Backend *backend, int most_tokens) {
    Error error;
    Checkpoint *files = open_case(test);
    const ModelInfo model = {.family = "test", .hidden_size = OUTPUT_WIDTH, .tower = test->kind};
    TowerOptions options = {.most_tokens = most_tokens};
    Loaded loaded = {.backend = backend, .tower = tower_load(files, &model, options, backend, &error)};
    assert_ok(loaded.tower && tower_describe(files, &model, options, &loaded.info, &error), error);
    checkpoint_close(files);
    return loaded;
}

static void unload(Loaded *loaded) {
    loaded->backend->table->destroy(loaded->backend);
    tower_destroy(loaded->tower);
}

// A tower lives on one device.
static Backend *backend_under_test(void) {
    BackendOptions options = rig_test_options();
    char first[32];
    snprintf(first, sizeof first, "%.*s", (int)strcspn(options.device, "=,"), options.device);
    options.device = first;
    return rig_backend(options);
}

static Buffer encode(const Loaded *loaded, ImageSize size) {
    Error error;
    ImageLayout layout;
    assert_ok(image_layout(&loaded->info.vision, size, &layout, &error), error);
    size_t pixel_bytes = image_pixel_bytes(&layout), rows = (size_t)layout.piece_count * layout.piece_tokens;
    assert_true(pixel_bytes <= loaded->info.pixel_bytes && rows <= (size_t)loaded->info.image_rows);
    uint8_t *pixels = malloc(pixel_bytes);
    if (!pixels) abort();
    for (size_t i = 0; i < pixel_bytes; i++) pixels[i] = (uint8_t)mix64(i);
    Buffer result = {0};
    float *values = buffer_extend(&result, rows * OUTPUT_WIDTH * sizeof *values);
    assert_ok(tower_encode(loaded->tower, &layout, pixels, values, NULL, &error), error);
    free(pixels);
    return result;
}

static void assert_close(const Case *test, Buffer actual, Buffer expected) {
    double error =
        rig_relative_error(BUFFER_ITEMS(&actual, float), BUFFER_ITEMS(&expected, float), BUFFER_COUNT(&actual, float));
    print_message("%s: relative error %.5f over %zu rows\n", test->name, error,
                  BUFFER_COUNT(&actual, float) / OUTPUT_WIDTH);
    assert_true(error < test->relative_error);
    buffer_free(&actual);
    buffer_free(&expected);
}

static void assert_same(Buffer actual, const Buffer *expected) {
    assert_int_equal(actual.size, expected->size);
    assert_memory_equal(actual.data, expected->data, actual.size);
    buffer_free(&actual);
}

TEST(each_tower_follows_the_reference) {
    for (const Case *test = cases; test < cases + COUNT_OF(cases); test++) {
        Loaded tested = load(test, backend_under_test(), test->few_tokens);
        Loaded reference = load(test, reference_backend_open(), test->few_tokens);
        assert_close(test, encode(&tested, (ImageSize){500, 300}), encode(&reference, (ImageSize){500, 300}));
        unload(&tested);
        unload(&reference);
    }
}

// The CPU stands in for the reference, which has too few rows.
TEST(an_image_has_one_set_of_bits_whatever_came_before) {
    const ImageSize wide = {900, 500}, tall = {100, 700};
    for (const Case *test = cases; test < cases + COUNT_OF(cases); test++) {
        Loaded tested = load(test, backend_under_test(), test->many_tokens);
        Buffer small = encode(&tested, tall), large = encode(&tested, wide);
        assert_same(encode(&tested, tall), &small);
        const char *kernels = test->shape.width > 64 ? NULL : "scalar";
        Loaded other = load(test, cpu_backend_open(&(BackendOptions){.kernels = kernels, .threads = 3}, &(Error){0}),
                            test->many_tokens);
        if (tested.backend->is_device) {
            assert_close(test, large, encode(&other, wide));
        } else {
            assert_same(encode(&other, wide), &large);
            buffer_free(&large);
        }
        buffer_free(&small);
        unload(&tested);
        unload(&other);
    }
}

TEST(an_unwanted_image_ends_early_and_spoils_no_other) {
    Loaded loaded = load(&cases[2], backend_under_test(), 4);
    Buffer expected = encode(&loaded, (ImageSize){64, 64});
    static const uint8_t pixels[3 * 64 * 64];
    float rows[4 * OUTPUT_WIDTH];
    ImageLayout layout;
    Error error;
    assert_ok(image_layout(&loaded.info.vision, (ImageSize){64, 64}, &layout, &error), error);
    atomic_bool is_unwanted = true;
    assert_false(tower_encode(loaded.tower, &layout, pixels, rows, &is_unwanted, &error));
    assert_int_equal(error.status, STATUS_BUSY);
    assert_same(encode(&loaded, (ImageSize){64, 64}), &expected);
    buffer_free(&expected);
    unload(&loaded);
}

TEST(another_models_tower_is_refused) {
    Checkpoint *files = open_case(&cases[2]);
    const ModelInfo models[] = {{.family = "test", .hidden_size = OUTPUT_WIDTH, .tower = TOWER_GEMMA4},
                                {.family = "test", .hidden_size = 2 * OUTPUT_WIDTH, .tower = TOWER_QWEN}};
    for (size_t i = 0; i < COUNT_OF(models); i++) {
        Error error;
        assert_false(tower_describe(files, &models[i], (TowerOptions){0}, &(TowerInfo){0}, &error));
        assert_int_equal(error.status, STATUS_INVALID);
        assert_non_null(strstr(error.message, "another model's tower"));
    }
    checkpoint_close(files);
}

// Each setting is a 32-bit count that follows its key and its type.
TEST(any_settings_are_described_or_refused_with_a_cause) {
    static const char *const keys[] = {"block_count", "embedding_length", "feed_forward_length", "head_count",
                                       "patch_size",  "image_size",       "spatial_merge_size"};
    static const uint32_t counts[] = {0, 1, 3, 8, 64, 512, 16384, 1 << 20, INT32_MAX, UINT32_MAX};
    Random random = {3};
    int refused = 0;
    for (const Case *test = cases; test < cases + COUNT_OF(cases); test++) {
        char path[128], head[1024];
        snprintf(path, sizeof path, "%s/edited.gguf", folder.path);
        synthetic_write_tower(path, &test->shape, WEIGHT_F16);
        FILE *file = fopen(path, "r+b");
        if (!file || fread(head, sizeof head, 1, file) != 1) abort();
        for (int round = 0; round < 100; round++) {
            char edited[sizeof head];
            memcpy(edited, head, sizeof head);
            for (int edits = 1 + round % 3; edits; edits--) {
                Str key = str_from(keys[random_below(&random, COUNT_OF(keys))]);
                size_t at = str_find((Str){head, sizeof head}, key) + key.size + sizeof(uint32_t);
                memcpy(edited + at, &counts[random_below(&random, COUNT_OF(counts))], sizeof(uint32_t));
            }
            assert_int_equal(pwrite(fileno(file), edited, sizeof edited, 0), sizeof edited);
            Error error = {0};
            Checkpoint *files = checkpoint_open(path, &error);
            assert_ok(files, error);
            const ModelInfo model = {.family = "test", .hidden_size = OUTPUT_WIDTH, .tower = test->kind};
            TowerInfo info;
            bool is_described = tower_describe(files, &model, (TowerOptions){0}, &info, &error);
            assert_true(is_described ? info.image_rows > 0 : strlen(error.message) > strlen(path));
            refused += !is_described;
            checkpoint_close(files);
        }
        fclose(file);
    }
    assert_true(refused > 400);
}

TEST(no_size_of_image_has_more_tokens_than_the_limit) {
    Random random = {1};
    for (int i = 0; i < 20000; i++) {
        int most = 1 + random_below(&random, i % 2 ? 100 : 5000);
        VisionInfo vision = {i % 4 < 2 ? TOWER_QWEN : TOWER_GEMMA4, "", 32, MIN(64, most), .most_tokens = most};
        ImageSize size = {1 + random_below(&random, 1 << random_below(&random, 16)),
                          1 + random_below(&random, 1 << random_below(&random, 16))};
        ImageLayout layout;
        if (image_layout(&vision, size, &layout, &(Error){0}))
            assert_in_range(layout.piece_tokens, 1, most);
        else
            assert_true(MAX(size.width, size.height) > 200 * MIN(size.width, size.height));
    }
}

// A model's rows, of which the middle ones are an image's.

enum { ROWS = 60, IMAGE_BEGIN = 5, IMAGE_COLUMNS = 8, IMAGE_ROWS = 5 * IMAGE_COLUMNS, VOCABULARY = 100 };

static const SyntheticShape models[] = {
    {"hybrid", "qwen35", 4, OUTPUT_WIDTH, 64, VOCABULARY, 2, 1, 64, 32, 1, 1, .tied_head = false},
    {"flash", "qwen4exp", 4, OUTPUT_WIDTH, 0, VOCABULARY, 2, 1, 64, 32, 1, 1, .experts = {2, 2, 32},
     .flash = {32, 16, 2, 32}},
    {"gemma", "gemma4", 2, OUTPUT_WIDTH, 64, VOCABULARY, 2, 1, 64, 64, .gemma = {2, 24, 2, 64, .shared_kv_layers = 0}},
};

// Runs the rows in two steps, and returns the logits of the last.
static float *see(const char *path, Backend *backend, int cut, bool has_places) {
    static float values[IMAGE_ROWS][OUTPUT_WIDTH];
    int32_t tokens[ROWS], rotations[ROWS];
    ImageRow image_rows[ROWS] = {0};
    Random random = {2};
    for (int i = 0, at = -IMAGE_BEGIN; i < ROWS; i++, at++) {
        tokens[i] = random_below(&random, VOCABULARY);
        rotations[i] = at < IMAGE_ROWS ? MIN(i, IMAGE_BEGIN) : i - IMAGE_ROWS + IMAGE_COLUMNS;
        if (at < 0 || at >= IMAGE_ROWS) continue;
        for (int k = 0; k < OUTPUT_WIDTH; k++) values[at][k] = random_signed(&random) / 4;
        image_rows[i].values = values[at];
        if (has_places)
            image_rows[i] = (ImageRow){values[at], at / IMAGE_COLUMNS, at % IMAGE_COLUMNS, IMAGE_ROWS - 1 - at};
    }
    Error error;
    Checkpoint *checkpoint = checkpoint_open(path, &error);
    assert_ok(checkpoint, error);
    ModelLimits limits = {.max_rows = ROWS, .max_spans = 1, .max_samples = 1, .max_positions = ROWS, .sees = true};
    Rig rig = {backend, model_load(checkpoint, NULL, backend, &limits, &error), VOCABULARY, ROWS};
    assert_ok(rig.model, error);
    checkpoint_close(checkpoint);
    Sequence sequence = rig_sequence(&rig, 0, ROWS);
    Sample sample = {.top_p = 1, .raw_logits = rig_floats(VOCABULARY)};
    Sampled sampled;
    for (int first = 0, end = cut; first < ROWS; first = end, end = ROWS) {
        Span span = {tokens + first,
                     end - first,
                     first,
                     sequence.pages,
                     sequence.window_ring,
                     .rotations = rotations + first,
                     .image_rows = image_rows + first,
                     .state = sequence.state,
                     .sample_count = 1,
                     .previous_tokens = {tokens[MAX(first - 1, 0)], tokens[MAX(first - 2, 0)]}};
        Step step = {&span, 1, span.row_count, &sample, &sampled, .sample_count = 1};
        assert_ok(backend_run(backend, &step, &error), error);
    }
    rig_sequence_free(&rig, &sequence);
    rig_close(&rig);
    return sample.raw_logits;
}

TEST(a_model_takes_an_images_rows_at_their_places) {
    for (const SyntheticShape *shape = models; shape < models + COUNT_OF(models); shape++) {
        char path[128];
        snprintf(path, sizeof path, "%s/model-%s.gguf", folder.path, shape->name);
        synthetic_write(path, shape, WEIGHT_F16, false);
        float *expected = see(path, reference_backend_open(), 2, true);
        float *placeless = see(path, reference_backend_open(), 2, false);
        float *actual = see(path, backend_under_test(), 2, true);
        float *recut = see(path, backend_under_test(), shape->gemma.period ? IMAGE_BEGIN + IMAGE_ROWS : 19, true);
        double error = rig_relative_error(actual, expected, VOCABULARY);
        double fault = rig_relative_error(placeless, expected, VOCABULARY);
        print_message("%s: relative error %.5f, and %.5f without places\n", shape->name, error, fault);
        assert_true(error < 0.005 && fault > 0.005 && fault > 2 * error);
        assert_memory_equal(recut, actual, VOCABULARY * sizeof *actual);
        free(expected);
        free(placeless);
        free(actual);
        free(recut);
    }
}

int main(int argc, char **argv) {
    if (argc > 1) cmocka_set_test_filter(argv[1]);
    folder = temporary_create();
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(each_tower_follows_the_reference),
        cmocka_unit_test(an_image_has_one_set_of_bits_whatever_came_before),
        cmocka_unit_test(an_unwanted_image_ends_early_and_spoils_no_other),
        cmocka_unit_test(another_models_tower_is_refused),
        cmocka_unit_test(any_settings_are_described_or_refused_with_a_cause),
        cmocka_unit_test(no_size_of_image_has_more_tokens_than_the_limit),
        cmocka_unit_test(a_model_takes_an_images_rows_at_their_places),
    };
    int failures = cmocka_run_group_tests(tests, NULL, NULL);
    temporary_destroy(&folder);
    return failures;
}
