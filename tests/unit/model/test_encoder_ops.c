// One encoder layer on the CPU: against the reference, and for equal bits in any batch and with any kernels.
#include "backend/cpu/cpu.h"
#include "reference_backend.h"
#include "support/random_tensor.h"
#include "support/testing.h"

enum { VOCABULARY = 50, WIDTH = 64, HEAD_SIZE = 32, FFN = 80, INPUTS = 5, ROWS = 3 + 64 + 1 + 63 + 20 };

static const int lengths[INPUTS] = {3, 64, 1, 63, 20};

typedef struct {
    Backend *backend;
    Random random;
    Arena arena;
    const Matrix *embedding, *attention_output, *down;
    Rows *residual;
    Projection qkv, up;
    Attention attention;
    LayerNorm norms[2];
    float *results;
    int row_count;
} Layer;

static Rows *rows(Layer *layer, RowsRole role, int width) {
    return layer->backend->table->rows_create(layer->backend, role, width, &(Error){0});
}

static const Matrix *matrix(Layer *layer, int outputs, int columns, float deviation) {
    Tensor tensor = random_tensor(&layer->random, WEIGHT_F32, outputs, columns, deviation);
    const Matrix *made = layer->backend->table->matrix_create(layer->backend, &tensor, &(Error){0});
    random_tensor_free(&tensor);
    return made;
}

static const Vector *vector(Layer *layer, int count) {
    float values[FFN];
    for (int i = 0; i < count; i++) values[i] = random_signed(&layer->random);
    return layer->backend->table->vector_create(layer->backend, values, (size_t)count, &(Error){0});
}

static Rows *add_part(Layer *layer, Projection *projection, RowsRole role, int outputs) {
    projection->parts[projection->part_count].matrix = matrix(layer, outputs, WIDTH, 0.2F);
    projection->parts[projection->part_count].bias = vector(layer, outputs);
    return projection->parts[projection->part_count++].output = rows(layer, role, outputs);
}

static bool keep_results(void *context, float *values, Error *error) { // NOLINT(readability-non-const-parameter)
    (void)error;
    Layer *layer = context;
    memcpy(layer->results, values, (size_t)layer->row_count * WIDTH * sizeof *values);
    return true;
}

static void forward(const void *model, Pass *pass) {
    const Layer *layer = model;
    op_embed(pass, layer->embedding, layer->residual);
    op_project(pass, layer->residual, &layer->qkv);
    op_attend_spans(pass, &layer->attention);
    op_project_add(pass, layer->attention.output, layer->attention_output, layer->residual);
    op_layer_norm(pass, layer->residual, &layer->norms[0]);
    op_project_gelu(pass, layer->residual, &layer->up);
    op_project_add(pass, layer->up.parts[0].output, layer->down, layer->residual);
    op_layer_norm(pass, layer->residual, &layer->norms[1]);
    op_call_host(pass, &(HostCall){layer->residual, .reads = true, .function = keep_results, .context = (void *)model});
}

static void prepare(Layer *layer, bool sees_ahead) {
    layer->embedding = matrix(layer, VOCABULARY, WIDTH, 1);
    layer->residual = rows(layer, ROWS_RESIDUAL, WIDTH);
    Attention *attention = &layer->attention;
    *attention =
        (Attention){.query_heads = 2, .kv_heads = 1, .head_size = HEAD_SIZE, .scale = 0.1F, .sees_ahead = sees_ahead};
    if (!sees_ahead) attention->rope = (Rope){vector(layer, HEAD_SIZE / 2), HEAD_SIZE / 2, .magnitude = 1};
    attention->queries = add_part(layer, &layer->qkv, ROWS_PROJECTED, WIDTH);
    attention->keys = add_part(layer, &layer->qkv, ROWS_PROJECTED, HEAD_SIZE);
    attention->values = add_part(layer, &layer->qkv, ROWS_PROJECTED, HEAD_SIZE);
    attention->output = rows(layer, ROWS_OPERAND, WIDTH);
    layer->attention_output = matrix(layer, WIDTH, WIDTH, 0.1F);
    add_part(layer, &layer->up, ROWS_OPERAND, FFN);
    layer->down = matrix(layer, WIDTH, FFN, 0.1F);
    for (int i = 0; i < 2; i++) {
        layer->norms[i].input_bias = i ? NULL : vector(layer, WIDTH);
        layer->norms[i].weight = vector(layer, WIDTH);
        layer->norms[i].bias = vector(layer, WIDTH);
        layer->norms[i].epsilon = 1e-12F;
    }
    Workload *workload = arena_alloc(&layer->arena, sizeof *workload);
    *workload = (Workload){.max_rows = ROWS, .max_spans = INPUTS, .max_positions = ROWS};
    Error error;
    assert_true(workload_record(workload, PROGRAM_ENCODE, forward, layer, &layer->arena, &error));
    assert_int_equal(workload->attention_layers, 0);
    assert_true(layer->backend->table->prepare(layer->backend, workload, &error));
}

// Runs the inputs in steps of `together`, and destroys the back end.
static void encode(Backend *backend, bool sees_ahead, int together, float *results) {
    Layer layer = {.backend = backend, .random = {1}};
    layer.results = results;
    prepare(&layer, sees_ahead);
    int32_t tokens[ROWS];
    for (int i = 0; i < ROWS; i++) tokens[i] = (int32_t)random_below(&layer.random, VOCABULARY);
    for (int input = 0, row = 0; input < INPUTS; layer.results += layer.row_count * WIDTH) {
        Span spans[INPUTS];
        Step step = {.spans = spans, .program = PROGRAM_ENCODE};
        for (; step.span_count < together && input < INPUTS; row += lengths[input++]) {
            spans[step.span_count++] = (Span){.tokens = tokens + row, .row_count = lengths[input]};
            step.row_count += lengths[input];
        }
        layer.row_count = step.row_count;
        assert_true(backend_run(backend, &step, &(Error){0}));
    }
    backend->table->destroy(backend);
    arena_free(&layer.arena);
}

TEST(an_encoder_layer_follows_the_reference_with_one_set_of_bits) {
    static const char *const sets[] = {"scalar", "avx2", "avx512", "neon"};
    static float expected[ROWS * WIDTH], alone[ROWS * WIDTH], packed[ROWS * WIDTH];
    Error error;
    for (int sees_ahead = 0; sees_ahead < 2; sees_ahead++) {
        encode(reference_backend_open(), sees_ahead, 1, expected);
        encode(cpu_backend_open(&(BackendOptions){.threads = 1}, &error), sees_ahead, 1, alone);
        for (size_t i = 0; i < COUNT_OF(alone); i++) assert_true(fabsf(alone[i] - expected[i]) < 2e-3F);
        for (size_t set = 0; set < COUNT_OF(sets); set++) {
            Backend *backend = cpu_backend_open(&(BackendOptions){.kernels = sets[set], .threads = 3}, &error);
            if (!backend) continue; // this processor lacks the set
            encode(backend, sees_ahead, INPUTS - (int)set, packed);
            assert_memory_equal(packed, alone, sizeof alone);
        }
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(an_encoder_layer_follows_the_reference_with_one_set_of_bits)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
