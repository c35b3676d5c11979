// One encoder layer on the test's device: against the reference, and for equal bits in any batch and with any of the
// CPU's kernels. With the argument "long", two of the inputs are of a size that only a real GPU takes in good time.
#include "backend/cpu/cpu.h"
#include "layer_rig.h"

enum { VOCABULARY = 50, WIDTH = 64, FFN = 80, INPUTS = 7, ROWS_MAX = 2048 };

static int lengths[INPUTS] = {3, 64, 1, 65, 3, 20, 3}; // a shape that comes again is replayed

static LayerNorm layer_norm(Layer *layer, bool has_input_bias) {
    LayerNorm norm = {has_input_bias ? layer_vector(layer, WIDTH, 0, 1) : NULL, .epsilon = 1e-12F};
    norm.weight = layer_vector(layer, WIDTH, 1, 0.5F);
    norm.bias = layer_vector(layer, WIDTH, 0, 0.5F);
    return norm;
}

// BERT's attention sees ahead. Qwen3's does not, and has norms and RoPE. Scores are far enough apart to move a
// softmax's reference.
static void prepare(Layer *layer, int head_size, bool sees_ahead) {
    Pass *pass = &layer->passes[PROGRAM_ENCODE];
    Rows *residual = layer_rows(layer, ROWS_RESIDUAL, WIDTH);
    Attention attention = {.query_heads = 2,
                           .kv_heads = sees_ahead ? 2 : 1,
                           .head_size = head_size,
                           .scale = 3 / sqrtf((float)head_size),
                           .sees_ahead = sees_ahead};
    if (!sees_ahead) {
        attention.query_norm = (Norm){layer_vector(layer, head_size, 1, 0.5F), 1e-6F};
        attention.key_norm = (Norm){layer_vector(layer, head_size, 1, 0.5F), 1e-6F};
        attention.rope = (Rope){layer_vector(layer, head_size / 2, 0.5F, 0.5F), head_size / 2, .magnitude = 1};
    }
    LayerNorm first = layer_norm(layer, true), second = layer_norm(layer, false);
    Projection up = {0};
    Rows *hidden = layer_add_part(layer, &up, ROWS_OPERAND, FFN, WIDTH);

    op_embed(pass, layer_matrix(layer, VOCABULARY, WIDTH, sqrtf(WIDTH)), residual);
    layer_project_heads(layer, pass, residual, &attention);
    op_attend_spans(pass, &attention);
    op_project_add(pass, attention.output, layer_matrix(layer, WIDTH, 2 * head_size, 1), residual);
    op_layer_norm(pass, residual, &first);
    op_project_gelu(pass, residual, &up);
    op_project_add(pass, hidden, layer_matrix(layer, WIDTH, FFN, 1), residual);
    op_layer_norm(pass, residual, &second);
    layer_prepare(layer, pass, residual,
                  (Workload){.max_rows = ROWS_MAX, .max_spans = INPUTS, .max_positions = ROWS_MAX});
    assert_int_equal(layer->workload.attention_layers, 0);
}

// Runs the inputs in steps of `together`, destroys the back end, and returns the count of rows.
static int encode(Backend *backend, int head_size, bool sees_ahead, int together, float *results) {
    Layer layer = {.backend = backend, .random = {1}};
    layer.results = results;
    prepare(&layer, head_size, sees_ahead);
    int32_t tokens[ROWS_MAX];
    for (int i = 0; i < ROWS_MAX; i++) tokens[i] = (int32_t)random_below(&layer.random, VOCABULARY);
    Span spans[INPUTS];
    int rows = 0;
    for (int i = 0; i < INPUTS; rows += lengths[i++])
        spans[i] = (Span){.tokens = tokens + rows, .row_count = lengths[i]};
    for (int i = 0; i < INPUTS; i += together) layer_step(&layer, PROGRAM_ENCODE, spans + i, MIN(together, INPUTS - i));
    layer_close(&layer);
    return rows;
}

static void check_layer(int head_size, bool sees_ahead) {
    static const char *const sets[] = {"scalar", "avx2", "avx512", "amx", "neon"};
    static float expected[ROWS_MAX * WIDTH], alone[ROWS_MAX * WIDTH], packed[ROWS_MAX * WIDTH];
    int rows = encode(reference_backend_open_for(ROWS_MAX), head_size, sees_ahead, 1, expected);
    Backend *backend = layer_test_backend();
    bool is_device = backend->is_device;
    encode(backend, head_size, sees_ahead, 1, alone);
    assert_rows_close(alone, expected, rows, WIDTH, is_device ? 5e-3 : 3e-3);
    for (size_t set = 0; set < (is_device ? 1 : COUNT_OF(sets)); set++) {
        backend = is_device ? layer_test_backend()
                            : cpu_backend_open(&(BackendOptions){.kernels = sets[set], .threads = 3}, &(Error){0});
        if (!backend) continue; // this processor lacks the set
        encode(backend, head_size, sees_ahead, INPUTS - (int)set, packed);
        assert_memory_equal(packed, alone, (size_t)rows * WIDTH * sizeof *alone);
    }
}

TEST(a_layer_that_sees_ahead_follows_the_reference_with_one_set_of_bits) {
    check_layer(32, true);
    if (lengths[1] > PAGE_TOKENS) check_layer(64, true);
}

TEST(a_causal_layer_follows_the_reference_with_one_set_of_bits) {
    check_layer(128, false);
}

int main(int argc, char **argv) {
    if (argc > 1 && strcmp(argv[1], "long") == 0) lengths[1] = 1333, lengths[5] = 512;
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_layer_that_sees_ahead_follows_the_reference_with_one_set_of_bits),
        cmocka_unit_test(a_causal_layer_follows_the_reference_with_one_set_of_bits)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
