// The FP8 arithmetic: each op against a reference in double that rounds its inputs alike, and equal bits for any
// number of rows.
#include "backend/cuda/cuda_backend.h"
#include "backend/fp8_scaling.h"
#include "support/backend_parts.h"
#include "support/random_tensor.h"
#include "support/testing.h"

#include <cuda_runtime_api.h>

enum { ROWS_MAX = 2400, CHECKED_ROWS = 6, VOCABULARY = 16, FIRST_FACTOR = 16 };

static const float EPSILON = 1e-6F;

typedef struct {
    int rows, hidden, wide;
    int block_rows, block_columns; // of the weights' scales; 0 for all
    Activation activation;
    bool has_factors;       // in place of an up
    bool reads_gated_twice; // so the gated rows must exist as an f16 operand too
} Shape;

typedef struct {
    const Matrix *matrix;
    float *values; // [output][column]
    int outputs, columns;
    Fp8Scaling scaling;
} Weights;

// The host gives the inputs, and takes each op's results.
typedef enum { INPUT, WIDE, SMALL, FLOATS, IN_BF16, OF_OPERAND, ADDED, SET, TAP_COUNT } TapKind;

typedef struct {
    Rows *rows;
    int width, row_count;
    float *values; // of this step's first row
} Tap;

typedef struct {
    Shape shape;
    Backend *backend;
    Random random;
    Arena arena;
    Tap taps[TAP_COUNT];
    Weights wide, small, floats, narrow, gate, up, down, head;
    float *norm, *bias, *inputs;
    Rows *operand;
    Projection projection;
    GatedProjection gated;
} Net;

static bool give_rows(void *context, float *values, Error *error) {
    (void)error;
    const Tap *tap = context;
    memcpy(values, tap->values, (size_t)tap->row_count * (size_t)tap->width * sizeof *values);
    return true;
}

static bool take_rows(void *context, float *values, Error *error) {
    (void)error;
    const Tap *tap = context;
    memcpy(tap->values, values, (size_t)tap->row_count * (size_t)tap->width * sizeof *values);
    return true;
}

static void forward(const void *model, Pass *pass) {
    Net *net = (Net *)model;
    Rows *residual = net->taps[INPUT].rows;
    op_call_host(pass,
                 &(HostCall){.function = give_rows, .context = &net->taps[INPUT], .rows = residual, .writes = true});
    op_project(pass, residual, &net->projection);
    op_silu(pass, residual, net->operand);
    op_project_set(pass, net->operand, net->small.matrix, net->taps[OF_OPERAND].rows);
    op_project_gated(pass, residual, &net->gated);
    op_project_add(pass, net->gated.output, net->down.matrix, residual);
    if (net->shape.reads_gated_twice) op_project_set(pass, net->gated.output, net->down.matrix, net->taps[SET].rows);
    for (Tap *tap = &net->taps[WIDE]; tap < &net->taps[net->shape.reads_gated_twice ? TAP_COUNT : SET]; tap++)
        op_call_host(pass, &(HostCall){.function = take_rows, .context = tap, .rows = tap->rows, .reads = true});
    op_sample(pass, residual, &(Head){.matrix = net->head.matrix});
}

static float *random_floats(Net *net, size_t count, float middle, float reach) {
    float *values = ARENA_NEW(&net->arena, float, count);
    if (!values) abort();
    for (size_t i = 0; i < count; i++) values[i] = middle + reach * random_signed(&net->random);
    return values;
}

static Weights hand_over(Net *net, const Tensor *tensor) {
    Error error;
    Weights weights = {add_matrix(net->backend, tensor),
                       ARENA_NEW(&net->arena, float, (size_t)(tensor->rows * tensor->columns)), (int)tensor->rows,
                       (int)tensor->columns, fp8_scaling(tensor)};
    assert_ok(tensor_read_floats(tensor, 0, tensor->rows, weights.values, &error), error);
    return weights;
}

static Weights add_floats(Net *net, WeightType type, int outputs, int columns) {
    Tensor tensor = random_tensor(&net->random, type, outputs, columns, 1 / sqrtf((float)columns));
    tensor.is_layer_projection = tensor.is_projection_part = true;
    Weights weights = hand_over(net, &tensor);
    random_tensor_free(&tensor);
    return weights;
}

// Every code but the NaNs occurs, and neighbouring scales differ.
static Weights add_fp8(Net *net, int outputs, int columns) {
    size_t count = (size_t)outputs * (size_t)columns;
    uint8_t *codes = ARENA_NEW(&net->arena, uint8_t, count);
    if (!codes) abort();
    for (size_t i = 0; i < count; i++) {
        int drawn = random_below(&net->random, 2 * 127);
        codes[i] = (uint8_t)(drawn / 2 | drawn % 2 << 7);
    }
    Tensor tensor = tensor_in_memory("random", WEIGHT_FP8, weight_type_layout(WEIGHT_FP8), outputs, columns, codes);
    Storage storage = {.kind = STORAGE_PACKED,
                       .floats = FLOAT_F32,
                       .block_rows = net->shape.block_rows ? net->shape.block_rows : outputs,
                       .block_columns = net->shape.block_columns ? net->shape.block_columns : columns};
    size_t scale_count = (size_t)(CEIL_DIV(outputs, storage.block_rows) * CEIL_DIV(columns, storage.block_columns));
    float scale = 0.01F / sqrtf((float)columns);
    tensor.scales = (TensorBytes){.memory = random_floats(net, scale_count, scale, scale / 2)};
    tensor.storage = storage;
    tensor.is_layer_projection = true;
    return hand_over(net, &tensor);
}

// Rows differ in size and have outliers. The second is all zeros, and the third begins with a block of them.
static void make_inputs(Net *net) {
    size_t hidden = (size_t)net->shape.hidden;
    net->inputs = random_floats(net, (size_t)net->shape.rows * hidden, 0, 1);
    for (size_t i = 0; i < (size_t)net->shape.rows * hidden; i++)
        net->inputs[i] *= (i % 331 ? 1.F : 40.F) / (float)(1 + i / hidden % 4 * 9);
    memset(net->inputs + hidden, 0, (hidden + FP8_BLOCK) * sizeof(float));
}

static void net_open(Net *net, Shape shape) {
    Error error;
    *net =
        (Net){shape, cuda_backend_open(0, &(BackendOptions){.is_fp8 = true}, &error), .random = {(uint64_t)shape.wide}};
    assert_ok(net->backend, error);
    int hidden = shape.hidden, wide = shape.wide;
    int widths[TAP_COUNT] = {hidden, wide + FIRST_FACTOR, 48, 48, 80, 48, hidden, hidden};
    for (int i = 0; i < TAP_COUNT; i++)
        net->taps[i] =
            (Tap){.rows = i == ADDED ? net->taps[INPUT].rows : add_rows(net->backend, ROWS_RESIDUAL, widths[i]),
                  .width = widths[i]};
    make_inputs(net);
    net->norm = random_floats(net, (size_t)hidden, 1, 0.5F);
    net->bias = random_floats(net, (size_t)widths[SMALL], 0, 1);
    Norm norm = {add_vector(net->backend, net->norm, hidden), EPSILON};
    net->wide = add_fp8(net, widths[WIDE], hidden);
    net->small = add_fp8(net, widths[SMALL], hidden);
    net->floats = add_floats(net, WEIGHT_F16, widths[FLOATS], hidden);
    net->narrow = add_floats(net, WEIGHT_BF16, widths[IN_BF16], hidden);
    assert_int_equal(net->narrow.scaling, FP8_BESIDE_AS_BF16);
    net->projection = (Projection){
        norm, 4,
        .parts = {{net->wide.matrix, NULL, net->taps[WIDE].rows},
                  {net->narrow.matrix, NULL, net->taps[IN_BF16].rows},
                  {net->floats.matrix, NULL, net->taps[FLOATS].rows},
                  {net->small.matrix, add_vector(net->backend, net->bias, widths[SMALL]), net->taps[SMALL].rows}}};
    net->operand = add_rows(net->backend, ROWS_OPERAND, hidden);
    net->gate = add_fp8(net, wide, hidden);
    if (!shape.has_factors && shape.activation != ACTIVATION_RELU_SQUARED) net->up = add_fp8(net, wide, hidden);
    net->gated = (GatedProjection){norm,
                                   net->gate.matrix,
                                   net->up.matrix,
                                   add_rows(net->backend, ROWS_OPERAND, wide),
                                   shape.activation,
                                   shape.has_factors ? net->taps[WIDE].rows : NULL,
                                   shape.has_factors ? FIRST_FACTOR : 0};
    net->down = add_fp8(net, hidden, wide);
    net->head = add_floats(net, WEIGHT_F16, VOCABULARY, hidden);
    Workload workload = {.max_rows = shape.rows, .max_spans = 1, .max_samples = 1, .max_positions = shape.rows};
    assert_ok(workload_record(&workload, PROGRAM_MAIN, forward, net, &net->arena, &error) &&
                  net->backend->table->prepare(net->backend, &workload, &error),
              error);
}

typedef struct {
    float *of[TAP_COUNT]; // [the shape's row][the tap's width]
} Results;

static Results new_results(Net *net) {
    Results results = {{net->inputs}};
    for (int i = WIDE; i < TAP_COUNT; i++)
        results.of[i] = ARENA_NEW(&net->arena, float, (size_t)net->shape.rows *(size_t)net->taps[i].width);
    if (net->arena.failed) abort();
    return results;
}

static void run_rows(Net *net, int first, int count, Results results) {
    static const int32_t tokens[ROWS_MAX];
    static Slab *pages[CEIL_DIV(ROWS_MAX, PAGE_TOKENS)];
    for (int i = 0; i < TAP_COUNT; i++) {
        net->taps[i].values = results.of[i] + (ptrdiff_t)first * net->taps[i].width;
        net->taps[i].row_count = count;
    }
    Span span = {.tokens = tokens, .row_count = count, .pages = pages};
    Error error;
    assert_ok(backend_run(net->backend, &(Step){.spans = &span, .span_count = 1, .row_count = count}, &error), error);
}

static double nearest_code(double x) {
    double step = ldexp(1, MAX(ilogb(fmax(fabs(x), 1e-9)), -6) - 3);
    return nearbyint(x / step) * step;
}

// outputs = weights * inputs, with the inputs rounded if the weights are FP8.
static void multiply(const Weights *weights, const double *inputs, double *outputs) {
    memset(outputs, 0, (size_t)weights->outputs * sizeof *outputs);
    for (int first = 0; first < weights->columns; first += FP8_BLOCK) {
        int count = MIN(FP8_BLOCK, weights->columns - first);
        double peak = 1e-30, block[FP8_BLOCK];
        for (int i = 0; i < count; i++) peak = fmax(peak, fabs(block[i] = inputs[first + i]));
        bool is_fp8 = weights->scaling == FP8_BY_BLOCK || weights->scaling == FP8_BY_OUTPUT;
        for (int i = 0; is_fp8 && i < count; i++) block[i] = nearest_code(block[i] * 448 / peak) * peak / 448;
        for (ptrdiff_t output = 0; output < weights->outputs; output++)
            for (int i = 0; i < count; i++)
                outputs[output] += weights->values[output * weights->columns + first + i] * block[i];
    }
}

static double activated(Activation activation, double x) {
    if (activation == ACTIVATION_RELU_SQUARED) return fmax(x, 0) * x;
    return activation == ACTIVATION_SILU ? x / (1 + exp(-x))
                                         : x * (1 + tanh(sqrt(2 / M_PI) * (x + 0.044715 * x * x * x))) / 2;
}

static double as_operand(double x) {
    return 16.0 * float_from_f16(f16_from_float((float)x / 16));
}

// `before` is what the op added to, or NULL.
static void check_near(const Net *net, TapKind tap, Results results, int row, const double *expected,
                       const float *before, double tolerance) {
    int width = net->taps[tap].width;
    const float *actual = results.of[tap] + (ptrdiff_t)row * width;
    double error = 0, size = 1e-30;
    for (int i = 0; i < width; i++)
        error += pow((double)actual[i] - (before ? before[i] : 0) - expected[i], 2), size += pow(expected[i], 2);
    if (!(sqrt(error / size) < tolerance))
        fail_msg("%d by %d, tap %d, row %d: off by %g", net->shape.hidden, net->shape.wide, tap, row,
                 sqrt(error / size));
}

// Unrounded inputs would be off by 0.025. The down's are themselves computed, so some fall on the other side of a tie,
// and OF_OPERAND is the close check of its kind of op.
static void check_row(Net *net, Results results, int row) {
    const double near = 3e-3, near_in_bf16 = 6e-3, near_after_ties = 0.04;
    Shape shape = net->shape;
    size_t room = (size_t)MAX(shape.hidden, shape.wide + FIRST_FACTOR);
    double *normed = ARENA_NEW(&net->arena, double, 4 * room), squares = 0;
    if (!normed) abort();
    double *outputs = normed + room, *gates = outputs + room, *ups = gates + room;
    const float *input = net->inputs + (ptrdiff_t)row * shape.hidden;
    for (int i = 0; i < shape.hidden; i++) squares += pow(input[i], 2);
    for (int i = 0; i < shape.hidden; i++) normed[i] = input[i] / sqrt(squares / shape.hidden + EPSILON) * net->norm[i];
    for (int i = 0; i < shape.hidden; i++) gates[i] = as_operand(activated(ACTIVATION_SILU, input[i]));
    multiply(&net->small, gates, outputs);
    check_near(net, OF_OPERAND, results, row, outputs, NULL, near);
    multiply(&net->narrow, normed, outputs);
    check_near(net, IN_BF16, results, row, outputs, NULL, near_in_bf16);
    multiply(&net->floats, normed, outputs);
    check_near(net, FLOATS, results, row, outputs, NULL, near);
    multiply(&net->small, normed, outputs);
    for (int i = 0; i < net->small.outputs; i++) outputs[i] += net->bias[i];
    check_near(net, SMALL, results, row, outputs, NULL, near);
    multiply(&net->wide, normed, outputs);
    check_near(net, WIDE, results, row, outputs, NULL, near);

    multiply(&net->gate, normed, gates);
    multiply(&net->up, normed, ups);
    for (int i = 0; i < shape.wide; i++)
        gates[i] = activated(shape.activation, gates[i]) * (net->up.matrix      ? ups[i]
                                                            : shape.has_factors ? outputs[FIRST_FACTOR + i]
                                                                                : 1);
    multiply(&net->down, gates, outputs);
    check_near(net, ADDED, results, row, outputs, input, near_after_ties);
    if (shape.reads_gated_twice) check_near(net, SET, results, row, outputs, NULL, near_after_ties);
}

static void check_same_bits(const Net *net, Results actual, Results expected, int first, int count) {
    for (int tap = WIDE; tap < TAP_COUNT; tap++) {
        int width = net->taps[tap].width;
        for (int i = first * width; i < (first + count) * width; i++)
            if (float_bits(actual.of[tap][i]) != float_bits(expected.of[tap][i]) || !isfinite(actual.of[tap][i]))
                fail_msg("%d by %d, %d rows, tap %d, row %d, output %d: %a, not %a", net->shape.hidden, net->shape.wide,
                         count, tap, i / width - first, i % width, actual.of[tap][i], expected.of[tap][i]);
    }
}

static void check(Shape shape, bool is_fp8) {
    // Repeats replay a graph.
    static const int counts[] = {1, 1, 1, 2, 8, 9, 16, 17, 32, 33, 64, 64, 65, 128, 129, 256, 257, 1000, 1};
    Net net;
    net_open(&net, shape);
    assert_int_equal(net.down.scaling != FP8_UNFIT, is_fp8);
    Results expected = new_results(&net), actual = new_results(&net);
    run_rows(&net, 0, shape.rows, expected);
    for (int i = 0; i < CHECKED_ROWS; i++) check_row(&net, expected, i < CHECKED_ROWS - 1 ? i : shape.rows - 1);
    for (int i = 0; i < (int)COUNT_OF(counts); i++) {
        int count = MIN(counts[i], shape.rows), first = i % 2 ? shape.rows - count : MIN(7 * i, shape.rows - count);
        run_rows(&net, first, count, actual);
        check_same_bits(&net, actual, expected, first, count);
    }
    net.backend->table->destroy(net.backend);
    arena_free(&net.arena);
}

TEST(scales_may_be_by_block_by_output_or_by_matrix) {
    check((Shape){300, 512, 1280, .block_rows = 128, .block_columns = 128}, true);
    check((Shape){300, 768, 512, .block_rows = 256, .block_columns = 256}, true);
    check((Shape){300, 512, 1152, .block_rows = 1}, true);
    check((Shape){300, 256, 640, .activation = ACTIVATION_GELU_TANH}, true);
}

TEST(other_scales_keep_the_f16_arithmetic) {
    check((Shape){300, 256, 512, .block_rows = 32, .block_columns = 64}, false);
}

TEST(a_matrix_may_end_inside_a_block) {
    check((Shape){300, 320, 704, .block_rows = 128, .block_columns = 128}, true);
    check((Shape){300, 192, 64, .block_rows = 1, .reads_gated_twice = true}, true);
}

TEST(a_gate_needs_no_up) {
    check((Shape){300, 256, 832, 128, 128, .activation = ACTIVATION_RELU_SQUARED}, true);
    check((Shape){300, 384, 320, 128, 128, ACTIVATION_GELU_TANH, .has_factors = true, .reads_gated_twice = true}, true);
}

TEST(rows_may_be_many_and_long) {
    check((Shape){ROWS_MAX, 1920, 2560, .block_rows = 128, .block_columns = 128}, true);
    check((Shape){300, 256, 35072, .block_rows = 128, .block_columns = 128}, true);
    check((Shape){300, 7168, 256, .block_rows = 128, .block_columns = 128}, true);
}

TEST(it_has_its_own_id_and_needs_hoppers_kernels) {
    Error error;
    Backend *backend = cuda_backend_open(0, &(BackendOptions){.is_fp8 = true, .kv_type = KV_Q8}, &error);
    assert_ok(backend, error);
    assert_contains(backend->arithmetic_id, "-hopper-fp8-q8");
    backend->table->destroy(backend);
    assert_null(cuda_backend_open(0, &(BackendOptions){.kernels = "portable", .is_fp8 = true}, &error));
    assert_contains(error.message, "FP8 needs Hopper's own kernels");
}

static bool has_fp8(void) {
    Error error;
    Backend *backend = cuda_backend_open(0, &(BackendOptions){0}, &error);
    bool has = backend && backend->has_fp8;
    if (backend) backend->table->destroy(backend);
    return has;
}

int main(int argc, char **argv) {
    int count = 0;
    if (cudaGetDeviceCount(&count) != cudaSuccess || count == 0 || !has_fp8())
        return puts("skipped: no Hopper GPU"), EXIT_SKIPPED;
    if (argc > 1) cmocka_set_test_filter(argv[1]);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(scales_may_be_by_block_by_output_or_by_matrix),
        cmocka_unit_test(other_scales_keep_the_f16_arithmetic),
        cmocka_unit_test(a_matrix_may_end_inside_a_block),
        cmocka_unit_test(a_gate_needs_no_up),
        cmocka_unit_test(rows_may_be_many_and_long),
        cmocka_unit_test(it_has_its_own_id_and_needs_hoppers_kernels),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
