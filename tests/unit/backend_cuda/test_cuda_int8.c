// The GPU's int8 arithmetic: the CPU's very bits for every integer layout and any number of rows, and the same bits
// wherever the weights are and whoever multiplies them.
#include "backend/cpu/cpu.h"
#include "backend/cpu/weights/panels.h"
#include "backend/cuda/cuda_backend.h"
#include "support/backend_parts.h"
#include "support/random_tensor.h"
#include "support/testing.h"

#include <cuda_runtime_api.h>
#include <math.h>
#include <stdio.h>

enum { ROWS = 300, TOKENS = 333, FEATURES = 77, WIDTH = TOKENS + FEATURES, LAYERS = 3 };
enum { ANY_INTEGERS = -1, ANY_KIND = -2 };

// embed, LAYERS blocks with the same weights, a projection in two parts, and the head.
typedef struct {
    int kind, hidden, wide;
    int experts, chosen, shared_kind; // without experts, the blocks are dense; 0 for no shared expert
    bool has_norms;                   // and all else that the two back ends round differently
    bool lacks_ups;
} Shape;

typedef struct {
    const char *name;
    int spilled_share;
    size_t cache_bytes; // the experts stream unless it is SIZE_MAX
    BackendOptions options;
} Where;

typedef struct {
    Shape shape;
    Backend *backend;
    Random random;
    const Matrix *table, *down;
    Rows *residual, *last;
    GatedProjection gated;
    Moe moes[LAYERS];
    Projection projection;
    Head head;
} Net;

static void forward(const void *model, Pass *pass) {
    const Net *net = model;
    op_embed(pass, net->table, net->residual);
    for (int i = 0; i < LAYERS; i++) {
        if (net->shape.experts) {
            op_mix_experts(pass, net->residual, &net->moes[i]);
            continue;
        }
        op_project_gated(pass, net->residual, &net->gated);
        op_project_add(pass, net->gated.output, net->down, net->residual);
    }
    op_project(pass, net->residual, &net->projection);
    op_sample(pass, net->last, &net->head);
}

static WeightKind choose_kind(Net *net, int kind) {
    while (kind < 0) {
        int drawn = random_below(&net->random, WEIGHT_KIND_COUNT);
        if (kind == ANY_KIND || panels_are_integers(weight_kind(drawn).layout)) kind = drawn;
    }
    return weight_kind(kind);
}

static Tensor make_tensor(Net *net, WeightKind kind, int outputs, int columns, float deviation) {
    static const float factors[] = {0.7F, -1.3F};
    Tensor tensor = random_tensor_with_layout(&net->random, kind.type, kind.layout, outputs, columns, deviation);
    tensor.factors = weight_has_factors(kind.layout) ? factors : NULL;
    tensor.factor_rows = CEIL_DIV(outputs, 2);
    return tensor;
}

static const Matrix *add_random_matrix(Net *net, int kind, int outputs, int columns, float size) {
    Tensor tensor = make_tensor(net, choose_kind(net, kind), outputs, columns, size / sqrtf((float)columns));
    const Matrix *matrix = add_matrix(net->backend, &tensor);
    random_tensor_free(&tensor);
    return matrix;
}

static float *random_floats(Net *net, int count, float middle, float reach) {
    float *values = calloc((size_t)count, sizeof *values);
    if (!values) abort();
    for (int i = 0; i < count; i++) values[i] = middle + reach * random_signed(&net->random);
    return values;
}

static const Vector *random_vector(Net *net, int count) {
    float *values = random_floats(net, count, 1, 0.5F);
    const Vector *vector = add_vector(net->backend, values, count);
    free(values);
    return vector;
}

static void add_moes(Net *net, Norm norm, Activation activation, bool streams) {
    static Tensor tensors[3][EXPERTS_MAX];
    Shape shape = net->shape;
    for (int part = 0; part < 3; part++) {
        WeightKind kind = choose_kind(net, shape.kind);
        int outputs = part == 2 ? shape.hidden : shape.wide, columns = shape.hidden + shape.wide - outputs;
        for (int i = 0; i < shape.experts; i++)
            tensors[part][i] = make_tensor(net, kind, outputs, columns, 0.7F / sqrtf((float)columns));
    }
    float *router = random_floats(net, (shape.experts + 1) * shape.hidden, 0, 3 / sqrtf((float)shape.hidden));
    ExpertWeights weights = {shape.experts,     tensors[0], tensors[1],
                             tensors[2],        router,     .has_shared_gate = shape.has_norms && shape.shared_kind,
                             .streams = streams};
    Moe moe = {
        .norm = norm, .router_norm = norm, .chosen = shape.chosen, .renormalizes = true, .activation = activation};
    if (shape.lacks_ups) weights.up = NULL;
    if (shape.shared_kind) {
        moe.shared.gate = add_random_matrix(net, shape.shared_kind, 512, shape.hidden, 0.7F);
        if (!shape.lacks_ups) moe.shared.up = add_random_matrix(net, shape.shared_kind, 512, shape.hidden, 0.7F);
        moe.shared.down = add_random_matrix(net, shape.shared_kind, shape.hidden, 512, 0.7F);
    }
    for (int i = 0; i < LAYERS; i++) {
        Error error;
        moe.experts = net->backend->table->experts_create(net->backend, &weights, &error);
        assert_ok(moe.experts, error);
        net->moes[i] = moe;
    }
    free(router);
    for (int i = 0; i < 3 * shape.experts; i++) random_tensor_free(&tensors[i % 3][i / 3]);
}

// With no `where`, it is on the CPU.
static void net_open(Net *net, Shape shape, const Where *where) {
    Error error;
    BackendOptions options = where ? where->options : (BackendOptions){0};
    options.is_int8 = true;
    options.threads = 3;
    *net = (Net){shape, where ? cuda_backend_open(0, &options, &error) : cpu_backend_open(&options, &error),
                 .random = {(uint64_t)(shape.kind + shape.hidden + shape.wide)}};
    assert_ok(net->backend, error);
    if (where) net->backend->table->choose_spill(net->backend, where->spilled_share);
    int kind = shape.kind, hidden = shape.hidden;
    Norm norm = {shape.has_norms ? random_vector(net, hidden) : NULL, 1e-6F};
    Activation activation = shape.lacks_ups ? ACTIVATION_RELU_SQUARED
                            : kind % 2      ? ACTIVATION_GELU_TANH
                                            : ACTIVATION_SILU;
    net->table = add_random_matrix(net, kind, TOKENS, hidden, sqrtf((float)hidden));
    net->residual = add_rows(net->backend, ROWS_RESIDUAL, hidden);
    net->last = add_rows(net->backend, ROWS_RESIDUAL, hidden);
    if (shape.experts) {
        add_moes(net, norm, activation, where && where->cache_bytes != SIZE_MAX);
    } else {
        net->gated = (GatedProjection){norm, .output = add_rows(net->backend, ROWS_OPERAND, shape.wide),
                                       .activation = activation};
        net->gated.gate = add_random_matrix(net, kind, shape.wide, hidden, 0.7F);
        if (!shape.lacks_ups) net->gated.up = add_random_matrix(net, kind, shape.wide, hidden, 0.7F);
        net->down = add_random_matrix(net, kind, hidden, shape.wide, 0.7F);
    }
    Rows *features = add_rows(net->backend, ROWS_PROJECTED, FEATURES);
    net->projection = (Projection){norm, 2, .parts = {{.output = net->last}, {.output = features}}};
    net->projection.parts[0].matrix = add_random_matrix(net, kind, hidden, hidden, 1);
    net->projection.parts[1].matrix = add_random_matrix(net, kind, FEATURES, hidden, 1);
    net->projection.parts[1].bias = random_vector(net, FEATURES);
    net->head = (Head){norm, add_random_matrix(net, kind, TOKENS, hidden, 1), .features = features};
    static Arena arena;
    Workload workload = {.max_rows = ROWS, .max_spans = 1, .max_samples = ROWS, .max_positions = ROWS};
    if (where && where->cache_bytes != SIZE_MAX) workload.expert_cache_bytes = where->cache_bytes;
    assert_ok(workload_record(&workload, PROGRAM_MAIN, forward, net, &arena, &error) &&
                  net->backend->table->prepare(net->backend, &workload, &error),
              error);
}

typedef float Results[ROWS][WIDTH]; // the logits, and then the features

// Row r has token r. Only the last `sample_count` rows get results.
static void run_rows(const Net *net, int first, int count, int sample_count, Results results) {
    static int32_t tokens[ROWS];
    static Sample samples[ROWS];
    static Sampled sampled[ROWS];
    for (int i = 0; i < count; i++) tokens[i] = TOKENS - 1 - first - i;
    for (int i = 0; i < sample_count; i++) {
        float *row = memset(results[first + count - sample_count + i], 0xff, sizeof *results);
        samples[i] = (Sample){.top_p = 1, .raw_logits = row, .features = row + TOKENS};
    }
    Slab *pages[CEIL_DIV(ROWS, PAGE_TOKENS)] = {0};
    Span span = {.tokens = tokens, .row_count = count, .pages = pages, .sample_count = sample_count};
    Step step = {&span, 1, count, .samples = samples, .sampled = sampled, .sample_count = sample_count};
    Error error;
    assert_ok(backend_run(net->backend, &step, &error), error);
}

static void run_all(Shape shape, const Where *where, Results results) {
    Net net;
    net_open(&net, shape, where);
    run_rows(&net, 0, ROWS, ROWS, results);
    net.backend->table->destroy(net.backend);
}

static void check_same_bits(Shape shape, const Where *where, Results expected) {
    // Repeats replay a graph.
    static const int steps[][2] = {{1, 1},   {1, 1},   {1, 1},   {2, 2},   {5, 2},   {8, 8},   {9, 9},       {16, 16},
                                   {17, 17}, {41, 41}, {64, 64}, {64, 64}, {65, 65}, {129, 3}, {ROWS, ROWS}, {1, 1}};
    static Results actual;
    Net net;
    net_open(&net, shape, where);
    for (int i = 0; i < (int)COUNT_OF(steps); i++) {
        int count = steps[i][0], first = MIN(7 * i, ROWS - count);
        run_rows(&net, first, count, steps[i][1], actual);
        for (int row = first + count - steps[i][1]; row < first + count; row++)
            for (int k = WIDTH - 1; k >= 0; k--)
                if (float_bits(actual[row][k]) != float_bits(expected[row][k]) || !isfinite(actual[row][k]))
                    fail_msg("%s, %d by %d, %s: %d rows, row %d, output %d: %a, not %a",
                             shape.kind < 0 ? "mixed" : weight_kind(shape.kind).name, shape.hidden, shape.wide,
                             where->name, count, row - first, k, actual[row][k], expected[row][k]);
    }
    net.backend->table->destroy(net.backend);
}

static const Where places[] = {
    {"resident", 0, SIZE_MAX, {0}},
    {"a part in RAM, by measured shares", WHOLE_SHARE * 2 / 5, 8 * MIB, {.helper.is_on = true}},
    {"resident, portable", 0, SIZE_MAX, {.kernels = "portable"}},
    {"all over the link", WHOLE_SHARE, 0, {0}},
    {"all by the CPU", WHOLE_SHARE, 0, {.helper = {true, .fixed_share = WHOLE_SHARE}}},
    {"narrow panels", WHOLE_SHARE / 2, MIB, {.kernels = "portable", .helper = {true, "avx2", WHOLE_SHARE / 3}}},
    {"only experts in RAM", 0, 2 * MIB, {.helper = {true, .fixed_share = WHOLE_SHARE * 3 / 4}}},
};

static void check_places(Shape shape, size_t place_count, Results expected) {
    Error ignored;
    for (const Where *where = places; where < places + place_count; where++) {
        Backend *helper = cpu_backend_open(&(BackendOptions){.kernels = where->options.helper.kernels}, &ignored);
        if (!helper) continue;
        helper->table->destroy(helper);
        check_same_bits(shape, where, expected);
    }
}

static void check_against_cpu(Shape shape, size_t place_count) {
    static Results expected;
    run_all(shape, NULL, expected);
    check_places(shape, place_count, expected);
}

// A row may choose another expert where two scores nearly tie, so a few rows may be far off.
static void check_near_cpu(Shape shape) {
    static Results on_cpu, on_gpu;
    run_all(shape, NULL, on_cpu);
    run_all(shape, places, on_gpu);
    int near = 0;
    for (int row = 0; row < ROWS; row++) {
        double error = 0, size = 0;
        for (int k = 0; k < WIDTH; k++)
            error += pow(on_gpu[row][k] - on_cpu[row][k], 2), size += pow(on_cpu[row][k], 2);
        near += sqrt(error / size) < 0.05;
    }
    assert_in_range(near, shape.experts ? ROWS * 3 / 4 : ROWS, ROWS);
    check_places(shape, COUNT_OF(places), on_gpu);
}

static int kind_of(WeightType type) {
    int kind = 0;
    while (weight_kind(kind).type != type) kind++;
    return kind;
}

TEST(every_integer_layout_has_the_cpus_bits) {
    for (int kind = 0; kind < WEIGHT_KIND_COUNT; kind++)
        if (panels_are_integers(weight_kind(kind).layout)) check_against_cpu((Shape){kind, 512, .wide = 1280}, 2);
}

TEST(columns_may_end_inside_a_record) {
    check_against_cpu((Shape){kind_of(WEIGHT_Q8_0), 576, .wide = 960}, COUNT_OF(places));
    check_against_cpu((Shape){kind_of(WEIGHT_Q5_1), 96, .wide = 2080}, COUNT_OF(places));
    check_against_cpu((Shape){kind_of(WEIGHT_Q2_0), 192, 704, .lacks_ups = true}, COUNT_OF(places));
    check_against_cpu((Shape){kind_of(WEIGHT_MLX_NVFP4), 96, .wide = 2080}, COUNT_OF(places));
}

TEST(layouts_may_be_mixed_and_rows_long) {
    for (int hidden = 256; hidden <= 1280; hidden += 256)
        check_against_cpu((Shape){ANY_INTEGERS, hidden, .wide = 2816}, COUNT_OF(places));
    check_against_cpu((Shape){ANY_INTEGERS, 256, .wide = 35072}, COUNT_OF(places));
    check_against_cpu((Shape){kind_of(WEIGHT_Q4_K), 2304, .wide = 17408}, COUNT_OF(places));
}

TEST(norms_and_float_matrices_keep_their_bits_anywhere) {
    for (int hidden = 256; hidden <= 1536; hidden += 256)
        check_near_cpu((Shape){ANY_KIND, hidden, 768, .has_norms = true});
    check_near_cpu((Shape){kind_of(WEIGHT_BF16), 256, 768, .has_norms = true});
}

// The one chosen expert has a weight of exactly 1 on both back ends.
TEST(an_expert_has_the_cpus_bits) {
    int q5 = kind_of(WEIGHT_Q5_0);
    check_against_cpu((Shape){q5, 352, 160, 8, 1, q5, .lacks_ups = true}, COUNT_OF(places));
    check_against_cpu((Shape){kind_of(WEIGHT_Q4_K), 512, 256, 16, 1, .shared_kind = kind_of(WEIGHT_Q6_K)},
                      COUNT_OF(places));
    check_against_cpu((Shape){kind_of(WEIGHT_Q8_0), 320, 96, 3, .chosen = 1}, COUNT_OF(places));
    check_against_cpu((Shape){ANY_INTEGERS, 256, 512, 40, 1, .shared_kind = ANY_INTEGERS}, COUNT_OF(places));
}

TEST(mixtures_keep_their_bits_through_any_cache) {
    int q4 = kind_of(WEIGHT_Q4_K), floats = kind_of(WEIGHT_BF16);
    check_near_cpu((Shape){q4, 512, 256, 64, 8, q4, .has_norms = true});
    check_near_cpu((Shape){q4, 256, 256, EXPERTS_MAX, 10, .has_norms = true});
    check_near_cpu((Shape){q4, 256, 256, 16, 4, floats, .has_norms = true});
    check_near_cpu((Shape){floats, 256, 256, 16, 4, q4, .has_norms = true});
}

int main(int argc, char **argv) {
    int count = 0;
    if (cudaGetDeviceCount(&count) != cudaSuccess || count == 0) return puts("skipped: no GPU"), EXIT_SKIPPED;
    if (argc > 1) cmocka_set_test_filter(argv[1]);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_integer_layout_has_the_cpus_bits),
        cmocka_unit_test(columns_may_end_inside_a_record),
        cmocka_unit_test(layouts_may_be_mixed_and_rows_long),
        cmocka_unit_test(norms_and_float_matrices_keep_their_bits_anywhere),
        cmocka_unit_test(an_expert_has_the_cpus_bits),
        cmocka_unit_test(mixtures_keep_their_bits_through_any_cache),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
