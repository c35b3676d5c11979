// The ops of images on the test's device, against the reference: those of a tower, and an image's rows among a model's
// tokens. With the argument "long", the images are of a size that only a real GPU takes in good time.
#include "layer_rig.h"

enum { WIDTH = 48, ROWS_MAX = 2560, GRID_WIDTH = 6 };

static int scale = 1; // of the counts of rows

static float *random_rows(int count) {
    float *values = rig_floats((size_t)count * WIDTH);
    Random random = {2};
    for (int i = 0; i < count * WIDTH; i++) values[i] = 2 * random_signed(&random);
    return values;
}

// A tower.

enum { TOWER_HEADS = 3, TOWER_HEAD_SIZE = 72, FFN = 272, ENTRIES = 9, TAPS_WIDTH = 16, FOLDED = 4 };

static bool give_patches(void *context, float *values, __attribute__((unused)) Error *error) {
    const Layer *layer = context;
    float *patches = random_rows(layer->row_count);
    memcpy(values, patches, (size_t)layer->row_count * WIDTH * sizeof *values);
    free(patches);
    return true;
}

static bool give_taps(void *context, float *values, __attribute__((unused)) Error *error) {
    const Layer *layer = context;
    Random random = {3};
    for (int i = 0; i < layer->row_count * TAPS_WIDTH; i++)
        values[i] = i % 2 ? random_signed(&random) : (float)random_below(&random, ENTRIES);
    return true;
}

// NOLINTNEXTLINE(readability-non-const-parameter)
static bool go_on(void *context, float *values, Error *error) {
    (void)context, (void)values, (void)error;
    return true;
}

static void record_attention(Layer *layer, Pass *pass, Rows *residual, Rows *normed) {
    Norm norm = {layer_vector(layer, TOWER_HEAD_SIZE, 1, 0.5F), 1e-6F};
    Attention attention = {.query_heads = TOWER_HEADS,
                           .kv_heads = TOWER_HEADS,
                           .head_size = TOWER_HEAD_SIZE,
                           .scale = 0.2F,
                           .key_norm = norm,
                           .value_norm = norm,
                           .rope = {layer_vector(layer, TOWER_HEAD_SIZE / 2, 0.5F, 0.5F), TOWER_HEAD_SIZE / 2,
                                    .magnitude = 1, .axes = ROPE_HALVES},
                           .sees_ahead = true};
    layer_project_heads(layer, pass, normed, &attention);
    op_clamp(pass, attention.queries, (RowClamp){-2, .high = INFINITY}, attention.queries);
    op_attend_spans(pass, &attention);
    op_clamp(pass, attention.output, (RowClamp){-1, .high = 0.5F}, attention.output);
    op_project_add(pass, attention.output, layer_matrix(layer, WIDTH, TOWER_HEADS * TOWER_HEAD_SIZE, 2), residual);
}

static void record_tower(Layer *layer, Pass *pass, Rows *residual) {
    Rows *normed = layer_rows(layer, ROWS_RESIDUAL, WIDTH), *taps = layer_rows(layer, ROWS_RESIDUAL, TAPS_WIDTH);
    LayerNorm norm = {layer_vector(layer, WIDTH, 0, 1), .epsilon = 1e-6F, .normed = normed};
    norm.weight = layer_vector(layer, WIDTH, 1, 0.5F);
    norm.bias = layer_vector(layer, WIDTH, 0, 0.5F);
    Projection patches = {0}, up = {.gelu_by_tanh = true};
    patches.parts[patches.part_count++].output = residual;
    patches.parts[0].matrix = layer_matrix(layer, WIDTH, WIDTH, 1);
    Rows *hidden = layer_add_part(layer, &up, ROWS_OPERAND, FFN, WIDTH),
         *gated = layer_rows(layer, ROWS_OPERAND, WIDTH);

    op_call_host(pass, &(HostCall){normed, .writes = true, .function = give_patches, .context = layer});
    op_project(pass, normed, &patches);
    op_call_host(pass, &(HostCall){taps, .writes = true, .function = give_taps, .context = layer});
    op_look_up(pass, &(RowLookup){layer_vector(layer, ENTRIES * WIDTH, 0, 1), taps}, residual);
    op_layer_norm(pass, residual, &norm);
    record_attention(layer, pass, residual, normed);
    op_call_host(pass, &(HostCall){residual, .function = go_on});
    op_layer_norm(pass, residual, &norm);
    op_project_gelu(pass, normed, &up);
    op_project_add(pass, hidden, layer_matrix(layer, WIDTH, FFN, 1), residual);
    op_clamp(pass, residual, (RowClamp){-3, 3, .gates = normed}, gated);
    op_project_add(pass, gated, layer_matrix(layer, WIDTH, WIDTH, 1), residual);
}

// A smaller image goes first, so that the tower's memory holds what it left.
static void run_tower(Backend *backend, int patch_count, float *results) {
    Layer layer = {.backend = backend, .random = {1}};
    Rows *residual = layer_rows(&layer, ROWS_RESIDUAL, WIDTH),
         *tokens = layer_rows(&layer, ROWS_RESIDUAL, FOLDED * WIDTH);
    record_tower(&layer, &layer.passes[PROGRAM_VISION], residual);
    op_fold(&layer.passes[PROGRAM_PROJECTOR], residual, tokens);
    layer_prepare(&layer, &layer.passes[PROGRAM_PROJECTOR], tokens,
                  (Workload){patch_count, 1, .max_positions = patch_count, .max_projector_rows = patch_count / FOLDED});
    static const int32_t rotations[ROWS_MAX];
    static ImageRow places[ROWS_MAX];
    for (int i = 0; i < patch_count; i++) places[i] = (ImageRow){.down = i / GRID_WIDTH, .across = i % GRID_WIDTH};
    const int counts[] = {FOLDED, patch_count};
    for (size_t i = 0; i < COUNT_OF(counts); i++) {
        layer.results = results;
        layer_step(&layer, PROGRAM_VISION,
                   &(Span){.row_count = counts[i], .rotations = rotations, .image_rows = places}, 1);
        layer_step(&layer, PROGRAM_PROJECTOR, &(Span){.row_count = counts[i] / FOLDED}, 1);
    }
    layer_close(&layer);
}

TEST(a_tower_follows_the_reference) {
    static float expected[ROWS_MAX * WIDTH], actual[ROWS_MAX * WIDTH];
    int patch_count = 76 * scale;
    run_tower(reference_backend_open_for(ROWS_MAX), patch_count, expected);
    run_tower(layer_test_backend(), patch_count, actual);
    assert_rows_close(actual, expected, patch_count, WIDTH, 5e-3);
}

// Images among tokens.

enum { VOCABULARY = 50, HEAD_SIZE = 64, PAGES = ROWS_MAX / PAGE_TOKENS };

// Runs of tokens and of images' rows in turn, with two images side by side. The last image lies across the start of a
// segment of keys, and is longer than the window.
static const int runs[] = {5, 12, 0, 6, 201, 48, 3}, WINDOW = 40;

typedef struct {
    int count;
    int32_t tokens[ROWS_MAX], rotations[ROWS_MAX];
    ImageRow rows[ROWS_MAX];
    float *values;
} Prompt;

static int run_length(size_t run) {
    return runs[run] * (run == 5 ? scale : 1);
}

static void make_prompt(Prompt *prompt) {
    *prompt = (Prompt){.values = random_rows(ROWS_MAX)};
    for (size_t run = 0, position = 0; run < COUNT_OF(runs); run++) {
        bool is_image = run % 2;
        for (int i = 0; i < run_length(run); i++, prompt->count++) {
            prompt->tokens[prompt->count] = prompt->count * 7 % VOCABULARY;
            prompt->rotations[prompt->count] = (int32_t)(is_image ? position : position++);
            if (is_image)
                prompt->rows[prompt->count] = (ImageRow){prompt->values + (size_t)prompt->count * WIDTH, i / GRID_WIDTH,
                                                         i % GRID_WIDTH, run_length(run) - 1 - i};
        }
        if (is_image) position += GRID_WIDTH;
    }
}

static void prepare_model(Layer *layer) {
    Pass *pass = &layer->passes[PROGRAM_MAIN];
    Rows *residual = layer_rows(layer, ROWS_RESIDUAL, WIDTH);
    op_embed(pass, layer_matrix(layer, VOCABULARY, WIDTH, sqrtf(WIDTH)), residual);
    op_place_images(pass, residual);
    for (int has_window = 0; has_window < 2; has_window++) {
        Attention attention = {.query_heads = 3,
                               .kv_heads = 1,
                               .head_size = HEAD_SIZE,
                               .scale = 0.1F,
                               .rope = {layer_vector(layer, HEAD_SIZE / 4, 0.5F, 0.5F), HEAD_SIZE / 4, .magnitude = 1,
                                        .axes = has_window ? ROPE_ONE_AXIS : ROPE_INTERLEAVED},
                               .window = has_window ? WINDOW : 0,
                               .sees_whole_images = has_window};
        layer_project_heads(layer, pass, residual, &attention);
        op_attend(pass, &attention);
        op_project_add(pass, attention.output, layer_matrix(layer, WIDTH, 3 * HEAD_SIZE, 2), residual);
    }
    layer_prepare(layer, pass, residual, (Workload){ROWS_MAX, 1, .max_positions = ROWS_MAX});
}

// In steps of up to `chunk` rows, but for the rest of an image.
static void read_prompt(Backend *backend, const Prompt *prompt, int chunk, float *results) {
    Layer layer = {.backend = backend, .random = {1}};
    layer.results = results;
    prepare_model(&layer);
    Slab *pages[2][PAGES];
    for (int i = 0; i < 2 * PAGES; i++)
        pages[i % 2][i / 2] = backend->table->slab_create(backend, i % 2 ? SLAB_WINDOW : SLAB_PAGE, &(Error){0});
    for (int first = 0, count; first < prompt->count; first += count) {
        count = MIN(chunk, prompt->count - first);
        count += prompt->rows[first + count - 1].rows_after;
        Span span = {prompt->tokens + first,
                     count,
                     first,
                     pages[0],
                     pages[1],
                     prompt->rotations + first,
                     .image_rows = prompt->rows + first};
        layer_step(&layer, PROGRAM_MAIN, &span, 1);
    }
    // A GPU's kernels would read past a span that ends within an image.
    Span cut = {prompt->tokens, runs[0] + 1, 0, pages[0], pages[1], .image_rows = prompt->rows};
    if (backend->is_device)
        assert_false(backend_run(backend, &(Step){&cut, 1, .row_count = cut.row_count}, &(Error){0}));
    for (int i = 0; i < 2 * PAGES; i++) backend->table->slab_destroy(backend, pages[i % 2][i / 2]);
    layer_close(&layer);
}

TEST(images_among_tokens_follow_the_reference_with_one_set_of_bits) {
    static Prompt prompt;
    static float expected[ROWS_MAX * WIDTH], whole[ROWS_MAX * WIDTH], in_chunks[ROWS_MAX * WIDTH];
    make_prompt(&prompt);
    read_prompt(reference_backend_open_for(ROWS_MAX), &prompt, ROWS_MAX, expected);
    read_prompt(layer_test_backend(), &prompt, ROWS_MAX, whole);
    assert_rows_close(whole, expected, prompt.count, WIDTH, 5e-3);
    read_prompt(layer_test_backend(), &prompt, 17, in_chunks);
    assert_memory_equal(in_chunks, whole, (size_t)prompt.count * WIDTH * sizeof *whole);
    free(prompt.values);
}

int main(int argc, char **argv) {
    if (argc > 1 && strcmp(argv[1], "long") == 0) scale = 23;
    const struct CMUnitTest tests[] = {cmocka_unit_test(a_tower_follows_the_reference),
                                       cmocka_unit_test(images_among_tokens_follow_the_reference_with_one_set_of_bits)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
