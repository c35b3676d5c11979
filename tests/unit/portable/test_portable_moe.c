// With an argument, on a real GPU: every type, and the limits of the shapes.
#include "span_rig.h"

#include "backend/operations.h"
#include "backend/portable/moe/moe.h"
#include "support/random_tensor.h"

enum { GATE, UP, DOWN, PARTS };

typedef struct {
    uint32_t count, chosen, width, inner, shared_inner;
    int kinds[PARTS]; // the shared expert's too
    bool is_gemma;    // GELU, scales, the router's own norm, and a result that is set
    bool sums_all;    // it does not renormalize
    uint32_t rows[8]; // the first is compared with the reference, and the others with it; 0 ends them
} Case;

typedef struct {
    const Case *spec;
    Tensor tensors[EXPERTS_MAX + 1][PARTS]; // the shared expert follows the others
    float *router, *inputs, *weights[2], *scales;
    PortableMatrix shared[PARTS];
    PortableMoe moe;
    GpuMemory home;
} Layer;

static const float epsilon = 1e-3F;
static bool is_thorough;
static MatmulMethod method;

static float *upload_random(Random *random, size_t count, float centre, float spread, Address *address) {
    float *values = rig_random_floats(random, count, centre, spread);
    *address = rig_copy(values, count * sizeof *values).address;
    return values;
}

static void make_experts(Layer *layer, Random *random) {
    const Case *spec = layer->spec;
    PortableMoe *moe = &layer->moe;
    PortableMatrix *parts[PARTS] = {&moe->gate, &moe->up, &moe->down};
    Error error;
    for (uint32_t i = 0; i < PARTS * (spec->count + (spec->shared_inner != 0)); i++) {
        uint32_t expert = i / PARTS, part = i % PARTS, inner = expert < spec->count ? spec->inner : spec->shared_inner;
        uint32_t columns = part == DOWN ? inner : spec->width;
        WeightKind kind = weight_kind(spec->kinds[part]);
        Tensor *tensor = &layer->tensors[expert][part];
        *tensor = random_tensor_with_layout(random, kind.type, kind.layout, inner + spec->width - columns, columns,
                                            1.5F / sqrtf((float)columns));
        if (expert == 0) assert_ok(portable_describe(tensor, parts[part], &error), error);
        if (expert == spec->count) layer->shared[part] = rig_matrix(tensor, NULL);
    }
    assert_ok(portable_moe_lay_out(moe, &error), error);
    uint8_t *bytes = calloc(spec->count, moe->expert_bytes);
    assert_non_null(bytes);
    for (size_t i = 0; i < (size_t)PARTS * spec->count; i++) {
        const PortableMatrix *matrix = parts[i % PARTS];
        uint8_t *panels = bytes + i / PARTS * moe->expert_bytes + matrix->address;
        void *scales = panels + portable_panels(matrix) * portable_panel_bytes(matrix);
        assert_ok(
            portable_repack(&layer->tensors[i / PARTS][i % PARTS], 0, portable_panels(matrix), panels, scales, &error),
            error);
    }
    layer->home = rig_copy(bytes, (size_t)spec->count * moe->expert_bytes);
    moe->home = layer->home.address;
    free(bytes);
}

// Pairs of experts have equal scores, so an odd number of chosen ends in a tie. The second row is all NaN.
static Layer *make_layer(const Case *spec) {
    Layer *layer = calloc(1, sizeof *layer);
    assert_non_null(layer);
    Random random = {spec->width + spec->count};
    size_t width = spec->width;
    PortableMoe *moe = &layer->moe;
    layer->spec = spec;
    *moe = (PortableMoe){.count = spec->count,
                         .chosen = spec->chosen,
                         .epsilon = epsilon,
                         .router_epsilon = epsilon,
                         .renormalizes = !spec->sums_all,
                         .activation = spec->is_gemma ? ACTIVATION_GELU_TANH : ACTIVATION_SILU};
    make_experts(layer, &random);
    if (spec->shared_inner) {
        moe->shared.gate = &layer->shared[GATE];
        moe->shared.up = &layer->shared[UP];
        moe->shared.down = &layer->shared[DOWN];
    }
    layer->router = rig_random_floats(&random, (spec->count + 1) * width, 0, 2 / sqrtf((float)width));
    for (size_t i = 1; i < spec->count; i += 2)
        memcpy(layer->router + i * width, layer->router + (i - 1) * width, width * sizeof(float));
    moe->router = rig_copy(layer->router, (spec->count + (spec->shared_inner != 0)) * width * sizeof(float)).address;
    layer->weights[0] = upload_random(&random, width, 1, 0.5F, &moe->norm_weight);
    layer->weights[1] = upload_random(&random, width, 1, 0.5F, &moe->router_norm_weight);
    if (spec->is_gemma) layer->scales = upload_random(&random, spec->count, 1, 0.5F, &moe->expert_scales);
    layer->inputs = rig_random_floats(&random, spec->rows[0] * width, 0.1F, 0.2F);
    for (size_t i = 0; spec->rows[0] > 2 && i < width; i++) layer->inputs[width + i] = NAN;
    return layer;
}

static void free_layer(Layer *layer) {
    for (size_t i = 0; i < COUNT_OF(layer->tensors) * PARTS; i++)
        random_tensor_free(&layer->tensors[i / PARTS][i % PARTS]);
    rig_release(layer->home);
    void *arrays[] = {layer->router, layer->inputs, layer->weights[0], layer->weights[1], layer->scales, layer};
    for (size_t i = 0; i < COUNT_OF(arrays); i++) free(arrays[i]);
}

static double product(const Tensor *tensor, uint32_t output, const double *x) {
    static float weights[PORTABLE_COLUMNS_MAX];
    Error error;
    assert_ok(tensor_read_floats(tensor, output, 1, weights, &error), error);
    double sum = 0;
    for (int64_t i = 0; i < tensor->columns; i++) sum += weights[i] * x[i];
    return sum;
}

static void add_expert(const Layer *layer, uint32_t expert, const double *x, double weight, double *y) {
    static double hidden[1024];
    const Tensor *tensors = layer->tensors[expert];
    for (uint32_t i = 0; i < tensors[DOWN].columns; i++) {
        double g = product(&tensors[GATE], i, x);
        g = layer->spec->is_gemma ? g / 2 * (1 + tanh(sqrt(2 / M_PI) * (g + 0.044715 * g * g * g))) : g / (1 + exp(-g));
        hidden[i] = g * product(&tensors[UP], i, x);
    }
    for (uint32_t i = 0; i < layer->spec->width; i++) y[i] += weight * product(&tensors[DOWN], i, hidden);
}

static void check_row(const Layer *layer, size_t row, const float *actual) {
    const Case *spec = layer->spec;
    size_t width = spec->width;
    const float *input = layer->inputs + row * width;
    double *x = calloc(2 * width, sizeof *x), *y = x + width, scores[EXPERTS_MAX + 1] = {0}, squares = 0, total = 0;
    assert_non_null(x);
    for (size_t i = 0; i < width; i++) squares += pow(input[i], 2);
    for (size_t i = 0; i < width; i++) {
        double normed = input[i] / sqrt(squares / (double)width + epsilon);
        x[i] = normed * layer->weights[0][i];
        y[i] = spec->is_gemma ? 0 : input[i];
        for (size_t e = 0; e <= spec->count; e++)
            scores[e] += normed * layer->weights[1][i] * layer->router[e * width + i];
    }
    bool is_chosen[EXPERTS_MAX] = {0};
    for (uint32_t e = 0; e < spec->count; e++) {
        uint32_t place = 0;
        for (uint32_t other = 0; other < spec->count; other++)
            place += scores[other] == scores[e] ? other < e : scores[other] > scores[e];
        is_chosen[e] = place < spec->chosen;
        if (is_chosen[e] || spec->sums_all) total += exp(scores[e]);
    }
    for (uint32_t e = 0; e < spec->count; e++)
        if (is_chosen[e]) add_expert(layer, e, x, exp(scores[e]) / total * (layer->scales ? layer->scales[e] : 1), y);
    if (spec->shared_inner) add_expert(layer, spec->count, x, 1 / (1 + exp(-scores[spec->count])), y);
    double off = rig_relative_error(actual + row * width, y, width);
    if (off > 3e-3)
        fail_msg("%s, method %d, %u experts: row %zu is off by %g", weight_kind(spec->kinds[GATE]).name, method,
                 spec->count, row, off);
    free(x);
}

static void check_next_norm(const MoeStep *step, uint32_t width) {
    GpuMemory operand = rig_filled(portable_operand_bytes(step->rows, width), 0);
    GpuCommands *commands = rig_begin();
    launch_norm(commands, step->results, width, step->next_norm_weight, step->next_epsilon, 0, step->rows,
                operand.address);
    rig_finish(commands);
    float *expected = rig_read_operand(operand, step->rows, width);
    float *actual = rig_read_operand(step->scratch, step->rows, width);
    for (size_t i = 0; i < (size_t)step->rows * width; i++)
        assert_true(actual[i] == expected[i] || (isnan(actual[i]) && isnan(expected[i])));
    free(expected);
    free(actual);
    rig_release(operand);
}

// The scratch is poisoned, and nothing after it may change.
static float *run_rows(const Layer *layer, size_t first, uint32_t rows, const ExpertResidence *residence) {
    size_t size = sizeof(float) * rows * layer->spec->width,
           scratch_size = portable_moe_scratch_bytes(&layer->moe, rows);
    GpuMemory input = rig_copy(layer->inputs + first * layer->spec->width, size), other = rig_filled(size, 0xff);
    GpuMemory results = layer->spec->is_gemma ? other : input, scratch = rig_filled(scratch_size + 4096, 0xff);
    GpuCommands *commands = rig_begin();
    MoeStep step = {method, rig_codebooks, rows, input.address, results.address, scratch, .residence = residence};
    if (rows % 2) {
        step.next_norm_weight = layer->moe.norm_weight;
        step.next_epsilon = 1e-3F;
    }
    launch_moe(commands, &layer->moe, &step);
    rig_finish(commands);
    if (step.next_norm_weight) check_next_norm(&step, layer->spec->width);
    uint8_t *beyond = rig_read(gpu_memory_slice(scratch, scratch_size, 4096));
    for (size_t i = 0; i < 4096; i++) assert_int_equal(beyond[i], 0xff);
    free(beyond);
    float *values = rig_read(results);
    rig_release(input);
    rig_release(other);
    rig_release(scratch);
    return values;
}

static void check_bits(const Layer *layer, const float *whole, size_t first, uint32_t rows,
                       const ExpertResidence *residence) {
    size_t width = layer->spec->width;
    float *part = run_rows(layer, first, rows, residence);
    for (size_t row = 0; row < rows; row++)
        if (!isnan(layer->inputs[(first + row) * width]) &&
            memcmp((void *)(part + row * width), (const void *)(whole + (first + row) * width), width * sizeof *part) !=
                0)
            fail_msg("method %d, %u experts: other bits in row %zu of %u", method, layer->spec->count, row, rows);
    free(part);
}

static void check(const Case *spec) {
    Layer *layer = make_layer(spec);
    Error error;
    assert_ok(matmul_choose_method(rig_device, &method, &error), error);
    for (;; method = MATMUL_STAGED) { // a device that can multiply directly can also stage
        float *whole = run_rows(layer, 0, spec->rows[0], NULL);
        check_row(layer, 0, whole);
        check_row(layer, spec->rows[0] - 1, whole);
        for (const uint32_t *rows = spec->rows + 1; *rows; rows++)
            check_bits(layer, whole, *rows % 2 ? spec->rows[0] - *rows : 0, *rows, NULL);
        free(whole);
        if (method != MATMUL_DIRECT) break;
    }
    free_layer(layer);
}

static const Case plain = {
    12, 3, 768, 256, 256, {WEIGHT_Q4_K, WEIGHT_Q4_K, WEIGHT_Q4_K}, .rows = {270, 1, 2, 9, 16, 17, 60}};

TEST(it_matches_the_reference_with_equal_bits_for_any_rows) {
    check(&plain);
}

TEST(ragged_shapes_mixed_types_and_the_other_options_work) {
    check(&(Case){5, 5, 96, 32, 0, {WEIGHT_Q8_0, WEIGHT_F16, WEIGHT_Q8_0}, .is_gemma = true, .rows = {19, 1}});
    check(&(Case){EXPERTS_MAX,
                  CHOSEN_EXPERTS_MAX,
                  32,
                  32,
                  64,
                  {WEIGHT_Q8_0, WEIGHT_F16, WEIGHT_Q8_0},
                  .sums_all = true,
                  .rows = {1}});
}

// The cache starts with the first experts. The last step is one whose staging buffer was filled beforehand.
static void check_streaming(const Layer *layer, const float *whole, uint32_t slot_count, uint32_t staging_count) {
    enum { COUNT = 12 };
    size_t expert_bytes = layer->moe.expert_bytes;
    int32_t slots_of[COUNT];
    for (int32_t i = 0; i < COUNT; i++) slots_of[i] = i < (int32_t)slot_count ? i : -1;
    uint8_t *home = rig_read(layer->home);
    GpuMemory slot_of = rig_copy(slots_of, sizeof slots_of), host_slot_of = rig_copy(slots_of, sizeof slots_of);
    GpuMemory slots = rig_copy(home, MAX(slot_count, 1) * expert_bytes), traffic = rig_filled(3 * sizeof(uint64_t), 0);
    GpuMemory places = rig_filled(COUNT * sizeof(Address), 0),
              staging = rig_filled(MAX(staging_count, 1) * expert_bytes, 0xff);
    ExpertResidence residence = {
        slots.address,  slot_of.address, host_slot_of.address, rig_filled(sizeof slots_of, 0).address,
        places.address, staging.address, staging_count,        false,
        traffic.address};
    check_bits(layer, whole, 5, 1, &residence);
    uint64_t *before = rig_read(traffic);
    check_bits(layer, whole, 5, 1, &residence);
    uint64_t *after = rig_read(traffic);
    assert_int_equal(after[0], 6 * expert_bytes);
    assert_int_equal(after[1] - before[1], (3 - MIN(slot_count, 3)) * expert_bytes);
    assert_int_equal(after[2], after[1]);
    check_bits(layer, whole, 7, 2, &residence);
    check_bits(layer, whole, 0, 17, &residence);

    int32_t *now = rig_read(slot_of), *mirrored = rig_read(host_slot_of);
    assert_memory_equal(now, mirrored, sizeof slots_of);
    Address expected[COUNT];
    for (size_t i = 0, staged = 0; i < COUNT; i++) {
        expected[i] = now[i] >= 0 ? slots.address + now[i] * expert_bytes : layer->home.address + i * expert_bytes;
        if (now[i] >= 0 || staged == staging_count) continue;
        GpuMemory place = gpu_memory_slice(staging, staged++ * expert_bytes, expert_bytes);
        rig_write(place, home + i * expert_bytes);
        expected[i] = place.address;
    }
    residence.is_prefetched = true;
    check_bits(layer, whole, 0, 17, &residence);
    void *arrays[] = {rig_read(places), home, before, after, now, mirrored};
    assert_memory_equal(arrays[0], expected, sizeof expected);
    for (size_t i = 0; i < COUNT_OF(arrays); i++) free(arrays[i]);
}

TEST(streaming_changes_no_bit) {
    Layer *layer = make_layer(&plain);
    Error error;
    assert_ok(matmul_choose_method(rig_device, &method, &error), error);
    float *whole = run_rows(layer, 0, 17, NULL);
    check_streaming(layer, whole, 0, 0);
    check_streaming(layer, whole, 2, 3);
    check_streaming(layer, whole, 5, 12);
    free(whole);
    free_layer(layer);
}

TEST(every_type_works) {
    if (!is_thorough) skip();
    for (int kind = 0; kind <= WEIGHT_TYPE_COUNT; kind++)
        check(&(Case){4, 3, 256, 256, 0, {kind, kind, kind}, .rows = {1}});
}

TEST(published_shapes_have_equal_bits) {
    if (!is_thorough) skip();
    check(&(Case){256, 8, 2048, 512, 512, {WEIGHT_Q4_K, WEIGHT_Q4_K, WEIGHT_Q4_K}, .rows = {2048, 1, 8, 16, 100, 513}});
    check(&(Case){32, 8, 2816, 704, 0, {WEIGHT_Q4_K, WEIGHT_Q4_K, WEIGHT_Q8_0}, .is_gemma = true, .rows = {200, 1}});
}

int main(int argc, char **argv) {
    is_thorough = argc > 1;
    if (is_thorough) cmocka_set_test_filter(argv[1]);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(it_matches_the_reference_with_equal_bits_for_any_rows),
        cmocka_unit_test(ragged_shapes_mixed_types_and_the_other_options_work),
        cmocka_unit_test(streaming_changes_no_bit),
        cmocka_unit_test(every_type_works),
        cmocka_unit_test(published_shapes_have_equal_bits),
    };
    return rig_run_tests(tests, COUNT_OF(tests));
}
