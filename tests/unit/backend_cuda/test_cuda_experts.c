// The GPU's mixtures of experts: near a reference in double, and the same bits for any number of rows, with either set
// of kernels, and through a cache of any size.
#include "backend/cuda/cuda_backend.h"
#include "backend/cuda/launch.h"
#include "support/backend_parts.h"
#include "support/random_tensor.h"
#include "support/testing.h"

#include <math.h>
#include <stdio.h>

enum { ROWS = 800, LAYERS_MAX = 4, PROBE_OUTPUTS = 48, GATE = 0, UP, DOWN, PARTS };

static const float EPSILON = 1e-6F;

typedef enum { ROUTER_RANDOM, ROUTER_TIED, ROUTER_NAN } RouterKind;

typedef struct {
    int hidden, width, count, chosen, shared_width;
    WeightType types[2][PARTS]; // of the routed experts, and of the shared one
    bool has_shared_gate;
    bool is_gemmas;    // GELU, scales, a norm for the router, weights among all, a huge input, and an output of its own
    bool is_nemotrons; // a squared ReLU and no ups, and sigmoids that a bias joins for the choice
    RouterKind router;
    int layers; // 0 for one. They have the same weights
} Shape;

// What every back end is given.
typedef struct {
    Shape shape;
    Tensor table, probe;
    Tensor experts[PARTS][EXPERTS_MAX + 1]; // the shared one is last
    float *router, *norm, *router_norm, *scales, *bias;
} Source;

// embed, the MoE blocks, and a projection that reads what the last of them has staged.
typedef struct {
    const Source *source;
    Backend *backend;
    const Matrix *table;
    Rows *residual, *result;
    Moe moes[LAYERS_MAX];
    Projection probe;
} Net;

static float *floats(size_t count) {
    float *values = calloc(count, sizeof *values);
    if (!values) abort();
    return values;
}

static float *random_floats(Random *random, int count, float middle, float reach) {
    float *values = floats((size_t)count);
    for (int i = 0; i < count; i++) values[i] = middle + reach * random_signed(random);
    return values;
}

static Source *source_create(Shape shape) {
    Random random = {(uint64_t)(shape.hidden + shape.count)};
    Source *source = calloc(1, sizeof *source);
    if (!source) abort();
    int hidden = shape.hidden;
    source->shape = shape;
    source->table = random_tensor(&random, WEIGHT_BF16, ROWS, hidden, shape.is_gemmas ? 1e7F : 0.3F);
    source->probe = random_tensor(&random, WEIGHT_F16, PROBE_OUTPUTS, hidden, 0.05F);
    for (int i = 0; i < shape.count + (shape.shared_width > 0); i++) {
        int width = i < shape.count ? shape.width : shape.shared_width;
        for (int part = 0; part < PARTS; part++) {
            int outputs = part == DOWN ? hidden : width, columns = part == DOWN ? width : hidden;
            source->experts[part][i] = random_tensor(&random, shape.types[i == shape.count][part], outputs, columns,
                                                     1 / sqrtf((float)columns));
        }
    }
    source->router = random_floats(&random, (shape.count + 1) * hidden, 0, 2 / sqrtf((float)hidden));
    for (int i = 3 * hidden; i < shape.count * hidden && shape.router != ROUTER_RANDOM; i++)
        source->router[i] = shape.router == ROUTER_TIED ? source->router[i % (3 * hidden)] : NAN;
    source->norm = random_floats(&random, hidden, 1, 0.5F);
    source->router_norm = random_floats(&random, hidden, 1, 0.5F);
    source->scales = random_floats(&random, shape.count, 2, 1);
    source->bias = random_floats(&random, shape.count, 4, 0.2F);
    return source;
}

static void source_free(Source *source) {
    random_tensor_free(&source->table);
    random_tensor_free(&source->probe);
    for (int part = 0; part < PARTS; part++)
        for (int i = 0; i <= source->shape.count; i++) random_tensor_free(&source->experts[part][i]);
    free(source->router);
    free(source->norm);
    free(source->router_norm);
    free(source->scales);
    free(source->bias);
    free(source);
}

static void forward(const void *model, Pass *pass) {
    const Net *net = model;
    op_embed(pass, net->table, net->residual);
    for (int i = 0; i < LAYERS_MAX && net->moes[i].experts; i++) op_mix_experts(pass, net->residual, &net->moes[i]);
    op_project(pass, net->result, &net->probe);
}

static ExpertWeights weights_of(const Source *source, bool streams) {
    return (ExpertWeights){.count = source->shape.count,
                           .gate = source->experts[GATE],
                           .up = source->shape.is_nemotrons ? NULL : source->experts[UP],
                           .down = source->experts[DOWN],
                           .router = source->router,
                           .has_shared_gate = source->shape.has_shared_gate,
                           .streams = streams};
}

static Moe add_moe(const Net *net, bool streams) {
    const Source *source = net->source;
    const Shape *shape = &source->shape;
    Backend *backend = net->backend;
    Error error;
    ExpertWeights weights = weights_of(source, streams);
    Moe moe = {.experts = backend->table->experts_create(backend, &weights, &error),
               .norm = net->probe.norm,
               .router_norm = net->probe.norm,
               .chosen = shape->chosen,
               .renormalizes = !shape->is_gemmas};
    assert_ok(moe.experts, error);
    if (shape->is_gemmas) {
        moe.router_norm.weight = add_vector(backend, source->router_norm, shape->hidden);
        moe.expert_scales = add_vector(backend, source->scales, shape->count);
        moe.activation = ACTIVATION_GELU_TANH;
        moe.output = net->result;
    }
    if (shape->is_nemotrons) {
        moe.choice_bias = add_vector(backend, source->bias, shape->count);
        moe.activation = ACTIVATION_RELU_SQUARED;
    }
    if (shape->shared_width) {
        moe.shared.gate = add_matrix(backend, &source->experts[GATE][shape->count]);
        if (!shape->is_nemotrons) moe.shared.up = add_matrix(backend, &source->experts[UP][shape->count]);
        moe.shared.down = add_matrix(backend, &source->experts[DOWN][shape->count]);
    }
    return moe;
}

// The experts stream unless `cache_bytes` is SIZE_MAX.
static bool net_open(Net *net, const Source *source, const char *kernels, size_t cache_bytes, Error *error) {
    const Shape *shape = &source->shape;
    Backend *backend = cuda_backend_open(0, &(BackendOptions){.kernels = kernels}, error);
    assert_ok(backend, (*error));
    *net = (Net){.source = source, .backend = backend, .table = add_matrix(backend, &source->table)};
    net->residual = add_rows(backend, ROWS_RESIDUAL, shape->hidden);
    net->result = shape->is_gemmas ? add_rows(backend, ROWS_RESIDUAL, shape->hidden) : net->residual;
    net->probe = (Projection){.norm = {add_vector(backend, source->norm, shape->hidden), EPSILON}, .part_count = 1};
    net->probe.parts[0].matrix = add_matrix(backend, &source->probe);
    net->probe.parts[0].output = add_rows(backend, ROWS_PROJECTED, PROBE_OUTPUTS);
    for (int i = 0; i < MAX(shape->layers, 1); i++) net->moes[i] = add_moe(net, cache_bytes != SIZE_MAX);
    static Arena arena;
    Workload workload = {.max_rows = ROWS, .max_spans = 1, .max_positions = ROWS, .expert_cache_bytes = cache_bytes};
    return workload_record(&workload, PROGRAM_MAIN, forward, net, &arena, error) &&
           backend->table->prepare(backend, &workload, error);
}

static size_t result_width(const Source *source) {
    return (size_t)source->shape.hidden + PROBE_OUTPUTS;
}

// Row i has token i. Returns [row][result_width]: the MoE blocks' output, and then the probe's.
static float *run_rows(const Net *net, int first, int count) {
    int32_t tokens[ROWS];
    for (int i = 0; i < count; i++) tokens[i] = first + i;
    Span span = {.tokens = tokens, .row_count = count};
    Error error;
    assert_ok(backend_run(net->backend, &(Step){.spans = &span, .span_count = 1, .row_count = count}, &error), error);
    size_t width = result_width(net->source);
    float *results = floats((size_t)count * width), *to = results;
    const Rows *parts[] = {net->result, net->probe.parts[0].output};
    for (int i = 0; i < 2; to += parts[i++]->width) {
        size_t size = (size_t)parts[i]->width * sizeof(float);
        assert_int_equal(
            cudaMemcpy2D(to, width * sizeof(float), parts[i]->data, size, size, (size_t)count, cudaMemcpyDeviceToHost),
            0);
    }
    return results;
}

static double dot(const float *a, const float *b, int count) {
    double sum = 0;
    for (int i = 0; i < count; i++) sum += (double)a[i] * b[i];
    return sum;
}

static float *matmul(const Tensor *tensor, const float *input) {
    float *weights = floats((size_t)(tensor->rows * tensor->columns)), *output = floats((size_t)tensor->rows);
    Error error;
    assert_ok(tensor_read_floats(tensor, 0, tensor->rows, weights, &error), error);
    for (int i = 0; i < tensor->rows; i++)
        output[i] = (float)dot(weights + i * tensor->columns, input, (int)tensor->columns);
    free(weights);
    return output;
}

static float *normed(const float *x, const float *weight, int count) {
    float *result = floats((size_t)count);
    double size = sqrt(dot(x, x, count) / count + EPSILON);
    for (int i = 0; i < count; i++) result[i] = (float)(x[i] / size * weight[i]);
    return result;
}

static void add_expert(const Source *source, int expert, double weight, const float *input, float *sum) {
    float *gate = matmul(&source->experts[GATE][expert], input), *up = matmul(&source->experts[UP][expert], input);
    for (int i = 0; i < source->experts[UP][expert].rows; i++) {
        double x = gate[i], gelu = x / 2 * (1 + tanh(sqrt(2 / M_PI) * (x + 0.044715 * x * x * x)));
        up[i] *= (float)(source->shape.is_gemmas ? gelu : x / (1 + exp(-x)));
        if (source->shape.is_nemotrons) up[i] = (float)(fmax(x, 0) * x);
    }
    float *result = matmul(&source->experts[DOWN][expert], up);
    for (int i = 0; i < source->shape.hidden; i++) sum[i] += (float)(weight * result[i]);
    free(gate);
    free(up);
    free(result);
}

static void add_moe_reference(const Source *source, const float *x, float *sum) {
    const Shape *shape = &source->shape;
    float *input = normed(x, source->norm, shape->hidden);
    float *routed = normed(x, shape->is_gemmas ? source->router_norm : source->norm, shape->hidden);
    double odds[EXPERTS_MAX + 1] = {0}, total = 0;
    for (int i = 0; i <= shape->count; i++)
        odds[i] = exp(dot(source->router + (size_t)i * (size_t)shape->hidden, routed, shape->hidden));
    double keys[EXPERTS_MAX];
    for (int i = 0; i < shape->count; i++) {
        if (shape->is_nemotrons) odds[i] /= 1 + odds[i];
        keys[i] = odds[i] + (shape->is_nemotrons ? source->bias[i] : 0);
    }
    bool is_chosen[EXPERTS_MAX] = {0};
    for (int i = 0; i < shape->count; i++) {
        int rank = 0;
        for (int other = 0; other < shape->count; other++)
            rank += keys[other] > keys[i] || (keys[other] == keys[i] && other < i);
        is_chosen[i] = rank < shape->chosen;
        if (is_chosen[i] || shape->is_gemmas) total += odds[i];
    }
    for (int i = 0; i < shape->count; i++)
        if (is_chosen[i])
            add_expert(source, i, odds[i] / total * (shape->is_gemmas ? source->scales[i] : 1), input, sum);
    double gate = odds[shape->count] / (1 + odds[shape->count]);
    if (shape->shared_width) add_expert(source, shape->count, shape->has_shared_gate ? gate : 1, input, sum);
    free(input);
    free(routed);
}

static void check_against_reference(const Source *source, const float *results, int row) {
    int hidden = source->shape.hidden;
    float *x = floats((size_t)hidden), *sum = floats((size_t)hidden);
    Error error;
    assert_ok(tensor_read_floats(&source->table, row, 1, x, &error), error);
    add_moe_reference(source, x, sum);
    double size = sqrt(dot(sum, sum, hidden) / hidden);
    for (int i = 0; i < hidden; i++) {
        float actual = results[(size_t)row * result_width(source) + (size_t)i] - (source->shape.is_gemmas ? 0 : x[i]);
        if (!(fabsf(actual - sum[i]) < 0.02 * size)) fail_msg("row %d, output %d: %g, not %g", row, i, actual, sum[i]);
    }
    free(x);
    free(sum);
}

static void check_same_bits(const Net *net, const float *all, int first, int count) {
    size_t width = result_width(net->source);
    float *some = run_rows(net, first, count);
    const float *expected = all + (size_t)first * width;
    for (size_t i = 0; i < (size_t)count * width; i++)
        if (float_bits(some[i]) != float_bits(expected[i]))
            fail_msg("%s, %d rows, row %zu, output %zu: %a, not %a", net->backend->arithmetic_id, count, i / width,
                     i % width, some[i], expected[i]);
    free(some);
}

static void check_row_counts(const Net *net, const float *all) {
    // Each kernel has counts on both sides of its limits, and repeats replay a graph.
    static const int counts[] = {1, 1, 1, 2, 3, 5, 7, 16, 17, 17, 17, 25, 64, 1, 97, 129, 300, ROWS, 1, 1, 4};
    for (int i = 0; i < (int)COUNT_OF(counts); i++) check_same_bits(net, all, MIN(11 * i, ROWS - counts[i]), counts[i]);
}

static void check_shape(Shape shape) {
    Source *source = source_create(shape);
    float *all = NULL;
    for (int portable = 0; portable < 2; portable++) {
        Net net;
        Error error;
        assert_ok(net_open(&net, source, portable ? "portable" : "auto", SIZE_MAX, &error), error);
        if (!all) all = run_rows(&net, 0, ROWS);
        for (int row = 0; row < ROWS && !portable && shape.router != ROUTER_NAN; row += ROWS - 1)
            check_against_reference(source, all, row);
        check_row_counts(&net, all);
        net.backend->table->destroy(net.backend);
    }
    free(all);
    source_free(source);
}

#define ALL_OF(type)                                                                                                   \
    {                                                                                                                  \
        {type, type, type}, {                                                                                          \
            type, type, type                                                                                           \
        }                                                                                                              \
    }

static void published_shapes(void **state) {
    (void)state;
    check_shape((Shape){2048,
                        512,
                        256,
                        8,
                        512,
                        {{WEIGHT_Q4_K, WEIGHT_Q4_K, WEIGHT_Q5_K}, {WEIGHT_Q8_0, WEIGHT_Q8_0, WEIGHT_Q8_0}},
                        .has_shared_gate = true});
    check_shape((Shape){3072, 1024, 16, 8, 1024, ALL_OF(WEIGHT_Q6_K), .has_shared_gate = true});
    check_shape((Shape){2048, 768, 20, 8, .types = ALL_OF(WEIGHT_Q4_K)});
    check_shape((Shape){2816, 704, 32, 8, .types = {{WEIGHT_Q4_K, WEIGHT_Q4_K, WEIGHT_Q5_0}}, .is_gemmas = true});
    check_shape((Shape){2688, 1856, 12, 6, 3712, ALL_OF(WEIGHT_Q8_0), .is_nemotrons = true});
    check_shape((Shape){2560,
                        640,
                        24,
                        10,
                        640,
                        {{WEIGHT_Q2_0, WEIGHT_Q2_0, WEIGHT_Q2_0}, {WEIGHT_Q4_K, WEIGHT_Q4_K, WEIGHT_Q8_0}},
                        .has_shared_gate = true});
}

static void extreme_shapes(void **state) {
    (void)state;
    check_shape((Shape){80, 21, 1, 1, .types = ALL_OF(WEIGHT_F32)});
    check_shape((Shape){80, 21, 8, 1, .types = ALL_OF(WEIGHT_F32)});
    check_shape((Shape){96, 32, EXPERTS_MAX, CHOSEN_EXPERTS_MAX, 608, ALL_OF(WEIGHT_BF16), .has_shared_gate = true});
    check_shape((Shape){576,
                        288,
                        5,
                        5,
                        32,
                        {{WEIGHT_Q8_0, WEIGHT_BF16, WEIGHT_Q4_0}, {WEIGHT_F16, WEIGHT_Q5_0, WEIGHT_Q8_0}},
                        .is_gemmas = true});
    check_shape((Shape){8192, 64, 3, 2, .types = ALL_OF(WEIGHT_Q8_0)});
}

static void every_gguf_type(void **state) {
    (void)state;
    Shape shape = {512, 256, 4, 2, 256, .has_shared_gate = true};
    for (int type = 0, filled = 0; filled > 0 || type < WEIGHT_TYPE_COUNT; type++) {
        if (weight_type_is_mlx(type % WEIGHT_TYPE_COUNT)) continue;
        shape.types[filled / PARTS][filled % PARTS] = type % WEIGHT_TYPE_COUNT;
        if ((filled = (filled + 1) % (2 * PARTS)) == 0) check_shape(shape);
    }
}

static void ties_go_to_the_lower_id(void **state) {
    (void)state;
    check_shape((Shape){128, 64, 40, 5, .types = ALL_OF(WEIGHT_Q8_0), .router = ROUTER_TIED});
}

static void scores_that_are_not_numbers_choose_real_experts(void **state) {
    (void)state;
    check_shape((Shape){128, 64, 12, 6, .types = ALL_OF(WEIGHT_Q8_0), .router = ROUTER_NAN});
}

static ExpertTraffic traffic_of_rows(const Net *net, const float *all, int first, int count) {
    ExpertTraffic before = net->backend->table->expert_traffic(net->backend);
    check_same_bits(net, all, first, count);
    ExpertTraffic after = net->backend->table->expert_traffic(net->backend);
    return (ExpertTraffic){after.used_bytes - before.used_bytes, after.missed_bytes - before.missed_bytes,
                           after.read_bytes - before.read_bytes};
}

static void check_streaming(const Source *source, const char *kernels, const float *all, size_t stored, size_t cap) {
    Net net;
    Error error;
    assert_ok(net_open(&net, source, kernels, cap, &error), error);
    BackendMemory memory = net.backend->table->memory(net.backend);
    assert_true(memory.expert_cache <= cap && memory.weights < stored / 4);
    assert_in_range(memory.host, stored, stored + stored / 25);
    check_row_counts(&net, all);

    ExpertTraffic chunk = traffic_of_rows(&net, all, 0, ROWS);
    assert_true(chunk.missed_bytes <= chunk.read_bytes && chunk.read_bytes <= memory.host);
    assert_true(chunk.used_bytes - chunk.missed_bytes <= cap);
    ExpertTraffic once = traffic_of_rows(&net, all, 7, 1), again = traffic_of_rows(&net, all, 7, 1);
    assert_true(once.read_bytes == once.missed_bytes && once.used_bytes == again.used_bytes);
    if (cap == 0) assert_true(again.missed_bytes == again.used_bytes && again.used_bytes > 0);
    if (cap >= stored / 2) assert_int_equal(again.missed_bytes, 0);
    if (cap >= 2 * stored) assert_int_equal(chunk.read_bytes, 0);
    net.backend->table->destroy(net.backend);
}

static void streaming_changes_no_bits(void **kernels) {
    Shape shape = {512,
                   320,
                   48,
                   4,
                   64,
                   {{WEIGHT_Q4_K, WEIGHT_Q6_K, WEIGHT_Q8_0}, {WEIGHT_Q8_0, WEIGHT_Q8_0, WEIGHT_Q8_0}},
                   .layers = LAYERS_MAX};
    Source *source = source_create(shape);
    size_t stored = 0;
    for (int part = 0; part < PARTS; part++)
        stored += source->experts[part]->stored_bytes * (size_t)shape.count * LAYERS_MAX;
    Net net;
    Error error;
    assert_ok(net_open(&net, source, *kernels, SIZE_MAX, &error), error);
    float *all = run_rows(&net, 0, ROWS);
    net.backend->table->destroy(net.backend);
    const size_t caps[] = {2 * stored, stored * 9 / 10, stored / 2, stored / 12, 0};
    for (size_t i = 0; i < COUNT_OF(caps); i++) check_streaming(source, *kernels, all, stored, caps[i]);
    free(all);
    source_free(source);
}

static void check_refusal(const Source *source, const char *words) {
    Error error;
    Backend *backend = cuda_backend_open(0, &(BackendOptions){0}, &error);
    assert_ok(backend, error);
    ExpertWeights weights = weights_of(source, true);
    assert_null(backend->table->experts_create(backend, &weights, &error));
    assert_non_null(strstr(error.message, words));
    backend->table->destroy(backend);
}

static void limits_are_named(void **state) {
    (void)state;
    Source *source = source_create((Shape){8208, 16, 2, 1, .types = ALL_OF(WEIGHT_F16)});
    check_refusal(source, "up to 8192");
    source->experts[UP][1].rows--;
    check_refusal(source, "differs in type or shape");
    source_free(source);

    source = source_create((Shape){64, 32, 2, 3, .types = ALL_OF(WEIGHT_F16)});
    Net net;
    Error error;
    assert_false(net_open(&net, source, "auto", 0, &error));
    assert_non_null(strstr(error.message, "chooses 3 of 2 experts"));
    net.backend->table->destroy(net.backend);
    source_free(source);
}

int main(int argc, char **argv) {
    int count = 0;
    if (cudaGetDeviceCount(&count) != cudaSuccess || count == 0) return puts("skipped: no GPU"), EXIT_SKIPPED;
    if (argc > 1) cmocka_set_test_filter(argv[1]);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(published_shapes),
        cmocka_unit_test(extreme_shapes),
        cmocka_unit_test(every_gguf_type),
        cmocka_unit_test(ties_go_to_the_lower_id),
        cmocka_unit_test(scores_that_are_not_numbers_choose_real_experts),
        cmocka_unit_test_prestate(streaming_changes_no_bits, "auto"),
        cmocka_unit_test_prestate(streaming_changes_no_bits, "portable"),
        cmocka_unit_test(limits_are_named),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
