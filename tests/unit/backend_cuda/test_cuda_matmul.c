// The GPU's matmuls, for every layout: near a reference in double, and the same bits for any number of rows.
#include "backend/cuda/cuda_backend.h"
#include "backend/cuda/launch.h"
#include "layouts.h"
#include "support/backend_parts.h"
#include "support/random_tensor.h"
#include "support/testing.h"

#include <math.h>
#include <stdio.h>

enum { ROWS = 150, ROWS_MAX = 2200, TOKENS = 333, PART_COUNT = 4, MIXED = -1 };
enum { SIDE = 256, FIRST_FACTOR = 21, FACTOR_COUNT = SIDE + 32 };
enum { TABLE, GATE, UP, DOWN, FACTORS, SIDE_GATE, SIDE_DOWN, HEAD, FIRST_PART, MATRIX_COUNT = FIRST_PART + PART_COUNT };

static const float EPSILON = 1e-6F;
static const int part_outputs[PART_COUNT] = {4, 48, 1100, 77};

// embed, a feed-forward block, a narrow one whose factors the first has set, a projection, and the head.
typedef struct {
    Backend *backend;
    int layout, hidden, wide, rows;
    int outputs[MATRIX_COUNT], columns[MATRIX_COUNT];
    float *weights[MATRIX_COUNT], *norm, *bias;
    const Matrix *matrices[MATRIX_COUNT];
    Rows *residual, *factors;
    GatedProjection gated, side;
    Projection projection;
    Head head;
    int32_t tokens[ROWS_MAX];
} Net;

static void forward(const void *model, Pass *pass) {
    const Net *net = model;
    op_embed(pass, net->matrices[TABLE], net->residual);
    op_project_gated(pass, net->residual, &net->gated);
    op_project_add(pass, net->gated.output, net->matrices[DOWN], net->residual);
    op_project_set(pass, net->gated.output, net->matrices[FACTORS], net->factors);
    op_project_gated(pass, net->residual, &net->side);
    op_project_add(pass, net->side.output, net->matrices[SIDE_DOWN], net->residual);
    op_project(pass, net->residual, &net->projection);
    op_sample(pass, net->residual, &net->head);
}

static float *floats(int rows, int columns) {
    float *values = calloc((size_t)rows * (size_t)columns, sizeof *values);
    if (!values) abort();
    return values;
}

static void add_random_matrix(Net *net, Random *random, int index, int layout, int outputs, int columns) {
    if (layout == MIXED) layout = random_below(random, LAYOUT_COUNT);
    float deviation = index == TABLE ? 0.3F : 1 / sqrtf((float)columns);
    Tensor tensor =
        random_tensor_with_layout(random, layout_type(layout), layout_at(layout), outputs, columns, deviation);
    Error error;
    net->outputs[index] = outputs;
    net->columns[index] = columns;
    net->weights[index] = floats(outputs, columns);
    assert_ok(tensor_read_floats(&tensor, 0, outputs, net->weights[index], &error), error);
    net->matrices[index] = add_matrix(net->backend, &tensor);
    random_tensor_free(&tensor);
}

static const Vector *random_vector(const Net *net, Random *random, int count, float **values) {
    *values = floats(1, count);
    for (int i = 0; i < count; i++) (*values)[i] = 1 + random_signed(random) / 2;
    return add_vector(net->backend, *values, count);
}

static void net_open(Net *net, BackendOptions options, int layout, int hidden, int wide, int rows) {
    Random random = {(uint64_t)(layout + hidden + wide)};
    Error error;
    *net =
        (Net){cuda_backend_open(0, &options, &error), .layout = layout, .hidden = hidden, .wide = wide, .rows = rows};
    assert_ok(net->backend, error);
    add_random_matrix(net, &random, TABLE, layout, TOKENS, hidden);
    add_random_matrix(net, &random, GATE, layout, wide, hidden);
    add_random_matrix(net, &random, UP, layout, wide, hidden);
    add_random_matrix(net, &random, DOWN, layout, hidden, wide);
    add_random_matrix(net, &random, FACTORS, layout, FACTOR_COUNT, wide);
    add_random_matrix(net, &random, SIDE_GATE, layout, SIDE, hidden);
    add_random_matrix(net, &random, SIDE_DOWN, layout, hidden, SIDE);
    add_random_matrix(net, &random, HEAD, layout, TOKENS, hidden);
    Norm norm = {random_vector(net, &random, hidden, &net->norm), EPSILON};
    net->residual = add_rows(net->backend, ROWS_RESIDUAL, hidden);
    net->factors = add_rows(net->backend, ROWS_RESIDUAL, FACTOR_COUNT);
    net->gated = (GatedProjection){.norm = norm,
                                   .gate = net->matrices[GATE],
                                   .up = net->matrices[UP],
                                   .output = add_rows(net->backend, ROWS_OPERAND, wide),
                                   .activation = layout % 2 ? ACTIVATION_GELU_TANH : ACTIVATION_SILU};
    net->side = (GatedProjection){.norm = norm,
                                  .gate = net->matrices[SIDE_GATE],
                                  .output = add_rows(net->backend, ROWS_OPERAND, SIDE),
                                  .activation = layout % 2 ? ACTIVATION_SILU : ACTIVATION_GELU_TANH,
                                  .factors = net->factors,
                                  .first_factor = FIRST_FACTOR};
    net->head = (Head){.norm = norm, .matrix = net->matrices[HEAD]};
    net->projection = (Projection){.part_count = PART_COUNT}; // with no norm
    for (int i = 0; i < PART_COUNT; i++) {
        add_random_matrix(net, &random, FIRST_PART + i, layout, part_outputs[i], hidden);
        net->projection.parts[i].matrix = net->matrices[FIRST_PART + i];
        net->projection.parts[i].output = add_rows(net->backend, ROWS_PROJECTED, part_outputs[i]);
    }
    net->projection.parts[PART_COUNT - 1].bias = random_vector(net, &random, part_outputs[PART_COUNT - 1], &net->bias);
    for (int i = 0; i < rows; i++) net->tokens[i] = i ? random_below(&random, TOKENS) : TOKENS - 1;
    static Arena arena;
    Workload workload = {.max_rows = rows, .max_spans = 1, .max_samples = rows, .max_positions = rows};
    assert_ok(workload_record(&workload, PROGRAM_MAIN, forward, net, &arena, &error) &&
                  net->backend->table->prepare(net->backend, &workload, &error),
              error);
}

static void net_close(Net *net) {
    net->backend->table->destroy(net->backend);
    for (int i = 0; i < MATRIX_COUNT; i++) free(net->weights[i]);
    free(net->norm);
    free(net->bias);
}

// [row][output] of the head and the projection's parts. Only the last `sample_count` rows get logits.
typedef struct {
    float *of[MATRIX_COUNT];
} Results;

static Results run_rows(const Net *net, int first, int count, int sample_count) {
    Results results = {0};
    for (int i = HEAD; i < MATRIX_COUNT; i++) results.of[i] = floats(count, net->outputs[i]);
    static Sample samples[ROWS_MAX];
    static Sampled sampled[ROWS_MAX];
    for (int i = 0; i < sample_count; i++)
        samples[i] = (Sample){.top_p = 1, .raw_logits = results.of[HEAD] + (size_t)(count - sample_count + i) * TOKENS};
    Slab *pages[CEIL_DIV(ROWS_MAX, PAGE_TOKENS)] = {0};
    Span span = {.tokens = net->tokens + first, .row_count = count, .pages = pages, .sample_count = sample_count};
    Step step = {&span, 1, count, .samples = samples, .sampled = sampled, .sample_count = sample_count};
    Error error;
    assert_ok(backend_run(net->backend, &step, &error), error);
    for (int i = 0; i < PART_COUNT; i++) {
        const Rows *rows = net->projection.parts[i].output;
        size_t size = (size_t)count * (size_t)rows->width * sizeof(float);
        assert_int_equal(cudaMemcpy(results.of[FIRST_PART + i], rows->data, size, cudaMemcpyDeviceToHost), 0);
    }
    return results;
}

static void results_free(Results *results) {
    for (int i = 0; i < MATRIX_COUNT; i++) free(results->of[i]);
}

static double dot(const Net *net, int matrix, int output, const float *input) {
    const float *weights = net->weights[matrix] + (size_t)output * (size_t)net->columns[matrix];
    double sum = 0;
    for (int i = 0; i < net->columns[matrix]; i++) sum += (double)weights[i] * input[i];
    return sum;
}

// Returns the root mean square of x.
static double normalise(const Net *net, const float *x, float *normed) {
    double squares = 0;
    for (int i = 0; i < net->hidden; i++) squares += (double)x[i] * x[i];
    double size = sqrt(squares / net->hidden + EPSILON);
    for (int i = 0; i < net->hidden; i++) normed[i] = (float)(x[i] / size) * net->norm[i];
    return size;
}

static double activate(Activation activation, double x) {
    if (activation == ACTIVATION_SILU) return x / (1 + exp(-x));
    return x * (1 + tanh(sqrt(2 / M_PI) * (x + 0.044715 * x * x * x))) / 2;
}

static void check_against_reference(const Net *net, const Results *results, int row) {
    float *x = floats(1, net->hidden), *normed = floats(1, net->hidden), *gated = floats(1, net->wide);
    memcpy(x, net->weights[TABLE] + (size_t)net->tokens[row] * (size_t)net->hidden, (size_t)net->hidden * sizeof *x);
    normalise(net, x, normed);
    for (int i = 0; i < net->wide; i++)
        gated[i] = (float)(activate(net->gated.activation, dot(net, GATE, i, normed)) * dot(net, UP, i, normed));
    for (int i = 0; i < net->hidden; i++) x[i] += (float)dot(net, DOWN, i, gated);
    normalise(net, x, normed);
    float side[SIDE];
    for (int i = 0; i < SIDE; i++)
        side[i] = (float)(activate(net->side.activation, dot(net, SIDE_GATE, i, normed)) *
                          dot(net, FACTORS, FIRST_FACTOR + i, gated));
    for (int i = 0; i < net->hidden; i++) x[i] += (float)dot(net, SIDE_DOWN, i, side);
    double size = normalise(net, x, normed);
    for (int matrix = HEAD; matrix < MATRIX_COUNT; matrix++) {
        for (int i = 0; i < net->outputs[matrix]; i++) {
            double expected = dot(net, matrix, i, matrix == HEAD ? normed : x);
            if (matrix == MATRIX_COUNT - 1) expected += net->bias[i];
            double actual = results->of[matrix][row * net->outputs[matrix] + i];
            if (!(fabs(actual - expected) < 0.01 * (matrix == HEAD ? 1 : size)))
                fail_msg("layout %d, matrix %d, row %d, output %d: %g, not %g", net->layout, matrix, row, i, actual,
                         expected);
        }
    }
    free(x);
    free(normed);
    free(gated);
}

static void check_same_bits(const Net *net, const Results *all, int first, int count, int sample_count) {
    Results some = run_rows(net, first, count, sample_count);
    for (int matrix = MATRIX_COUNT - 1; matrix >= HEAD; matrix--) {
        int outputs = net->outputs[matrix];
        for (int i = matrix == HEAD ? (count - sample_count) * outputs : 0; i < count * outputs; i++) {
            float actual = some.of[matrix][i], expected = all->of[matrix][first * outputs + i];
            if (float_bits(actual) != float_bits(expected))
                fail_msg("layout %d, %d rows, matrix %d, row %d, output %d: %a, not %a", net->layout, count, matrix,
                         i / outputs, i % outputs, actual, expected);
        }
    }
    results_free(&some);
}

// Both sets of kernels must give the bits that the first gives for all rows at once, and so must widened grids.
static void check_net(int layout, int hidden, int wide) {
    static const int counts[] = {1,  1,  1,  2,  7,  8,  9,   16,  17,
                                 32, 33, 64, 64, 65, 96, 100, 128, 129}; // repeats replay a graph
    Results all = {0};
    static const BackendOptions sets[] = {{.kernels = "auto"}, {.kernels = "portable"}, {.may_widen = true}};
    bool has_grid = layout != MIXED && codebook_has_grid(layout_at(layout).codebook);
    for (int set = 0; set < 2 + has_grid; set++) {
        Net net;
        net_open(&net, sets[set], layout, hidden, wide, ROWS);
        if (set == 0) all = run_rows(&net, 0, ROWS, ROWS);
        for (int row = 0; set == 0 && row < ROWS; row += 149) check_against_reference(&net, &all, row);
        for (int i = 0; i < (int)COUNT_OF(counts); i++) check_same_bits(&net, &all, i, counts[i], counts[i]);
        check_same_bits(&net, &all, 3, 5, 2);
        check_same_bits(&net, &all, 3, 40, 3);
        net_close(&net);
    }
    results_free(&all);
}

static void check_layouts(bool with_grid) {
    for (int layout = 0; layout < LAYOUT_COUNT; layout++)
        if (codebook_has_grid(layout_at(layout).codebook) == with_grid) check_net(layout, 512, 1280);
}

TEST(every_layout_without_a_grid) {
    check_layouts(false);
}

TEST(grids_narrow_and_wide) {
    check_layouts(true);
}

TEST(columns_that_end_inside_a_record) {
    check_net(WEIGHT_BF16, 80, 101);
    check_net(WEIGHT_Q8_0, 576, 960);
    check_net(WEIGHT_Q5_0, 96, 2080);
    check_net(WEIGHT_TYPE_COUNT + 5, 384, 640);
    check_net(WEIGHT_Q2_0, 192, 704);
    check_net(WEIGHT_MXFP4, 96, 2080);
    check_net(WEIGHT_IQ4_NL, 2816, 2112);
}

TEST(mixed_layouts_and_several_rounds) {
    check_net(MIXED, 256, 256);
    check_net(MIXED, 768, 2816);
    check_net(MIXED, 256, 35072);
    check_net(MIXED, 5376, 2304);
    check_net(MIXED, 1536, 21504);
}

// On Hopper these row counts choose between shares and whole chains, cut chains between blocks inside and between
// slices, and end in a short group of row tiles. The portable kernel does none of that.
TEST(many_rows) {
    static const int counts[] = {24, 48, 120, 200, 256, 300, 512, 700, 1100, 2048, ROWS_MAX};
    Net net;
    net_open(&net, (BackendOptions){.kernels = "portable"}, WEIGHT_Q4_K, 4608, 3328, ROWS_MAX);
    Results all = run_rows(&net, 0, ROWS_MAX, ROWS_MAX);
    check_against_reference(&net, &all, ROWS_MAX - 1);
    net_close(&net);
    net_open(&net, (BackendOptions){.kernels = "auto"}, WEIGHT_Q4_K, 4608, 3328, ROWS_MAX);
    for (int i = 0; i < (int)COUNT_OF(counts); i++)
        check_same_bits(&net, &all, ROWS_MAX - counts[i], counts[i], counts[i]);
    net_close(&net);
    results_free(&all);
}

int main(int argc, char **argv) {
    int count = 0;
    if (cudaGetDeviceCount(&count) != cudaSuccess || count == 0) return puts("skipped: no GPU"), EXIT_SKIPPED;
    if (argc > 1) cmocka_set_test_filter(argv[1]);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_layout_without_a_grid),
        cmocka_unit_test(grids_narrow_and_wide),
        cmocka_unit_test(columns_that_end_inside_a_record),
        cmocka_unit_test(mixed_layouts_and_several_rounds),
        cmocka_unit_test(many_rows),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
