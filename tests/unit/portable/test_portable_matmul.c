// For a real GPU, `test_portable_matmul PATTERN [KIND]` runs the tests that match at length: the shapes of a large
// model, and every type, or the one that has this number in weight_kind, with few and many rows.
#include "rig.h"

#include "backend/gpu/device_step.h"
#include "backend/portable/matmul/matmul.h"
#include "support/random_tensor.h"

#include <math.h>

typedef enum { SET, BIASED, ADDED, SILU, GELU, FACTORS } Epilogue;

typedef struct {
    WeightKind kind, up_kind;
    Epilogue epilogue;
    uint32_t outputs, columns;
    uint32_t rows[16]; // the first is compared with the reference, and the others with it; 0 ends them
} Case;

typedef struct {
    const Case *spec;
    PortableMatrix matrix, up;
    GpuMemory inputs, weight, extra; // `extra` is the bias, the residual or the factors
} Loaded;

static const float epsilon = 1e-6F;
static bool is_thorough;
static int only_kind = -1;
static MatmulMethod method;

// Runs the rows from `first` on, between poisoned buffers. Returns f32 [row][outputs].
static float *run_rows(const Loaded *loaded, uint32_t first, uint32_t rows) {
    const Case *spec = loaded->spec;
    size_t row_bytes = spec->outputs * sizeof(float);
    bool is_gated = spec->epilogue >= SILU;
    size_t size = is_gated ? portable_operand_bytes(rows, spec->outputs) : rows * row_bytes;
    GpuMemory operand = rig_filled(portable_operand_bytes(rows, spec->columns), 0xff);
    GpuMemory results = rig_filled(size + row_bytes, 0xff), scratch = rig_filled(rows * row_bytes, 0xff);
    GpuMemory extra = gpu_memory_slice(loaded->extra, first * row_bytes, rows * row_bytes);
    GpuCommands *commands = rig_begin();
    if (spec->epilogue == ADDED) rig_device->gpu.table->copy(commands, gpu_memory_slice(results, 0, size), extra);
    launch_norm(commands, loaded->inputs.address + (size_t)first * spec->columns * sizeof(float), spec->columns,
                spec->epilogue == ADDED ? 0 : loaded->weight.address, epsilon, 0, rows, operand.address);
    launch_barrier(commands);
    MatmulInput input = {method, rig_codebooks, operand.address, rows, 0};
    bool has_factors = spec->epilogue == FACTORS;
    if (is_gated)
        launch_matmul_gated(commands, &input,
                            &(GatedMatmul){&loaded->matrix, has_factors ? NULL : &loaded->up, spec->epilogue == GELU,
                                           has_factors ? extra.address : scratch.address, spec->outputs,
                                           results.address});
    else if (spec->epilogue == ADDED)
        launch_matmul_add(commands, &input, &loaded->matrix, results.address);
    else
        launch_matmul(commands, &input, &loaded->matrix, spec->epilogue == BIASED ? loaded->extra.address : 0,
                      results.address);
    rig_finish(commands);
    uint8_t *beyond = rig_read(gpu_memory_slice(results, size, row_bytes));
    for (size_t i = 0; i < row_bytes; i++) assert_int_equal(beyond[i], 0xff);
    free(beyond);
    float *values = is_gated ? rig_read_operand(results, rows, spec->outputs) : rig_read(results);
    rig_release(operand);
    rig_release(results);
    rig_release(scratch);
    return values;
}

static double product(const Tensor *tensor, uint32_t output, const double *x) {
    static float weights[PORTABLE_COLUMNS_MAX];
    Error error;
    assert_ok(tensor_read_floats(tensor, output, 1, weights, &error), error);
    double sum = 0;
    for (int64_t i = 0; i < tensor->columns; i++) sum += weights[i] * x[i];
    return sum;
}

static double reference(Epilogue epilogue, const Tensor tensors[2], uint32_t output, const double *x, double extra) {
    double sum = product(&tensors[0], output, x);
    if (epilogue < SILU) return epilogue == SET ? sum : sum + extra;
    double activated = epilogue == GELU ? sum / 2 * (1 + tanh(sqrt(2 / M_PI) * (sum + 0.044715 * sum * sum * sum)))
                                        : sum / (1 + exp(-sum));
    return activated * (epilogue == FACTORS ? extra : product(&tensors[1], output, x));
}

static void check(const Case *spec) {
    Random random = {spec->outputs + spec->kind.type};
    size_t rows = spec->rows[0], outputs = spec->outputs, columns = spec->columns;
    float deviation = 1.5F / sqrtf((float)columns);
    const WeightKind *up = spec->up_kind.name[0] ? &spec->up_kind : &spec->kind;
    Tensor tensors[2] = {
        random_tensor_with_layout(&random, spec->kind.type, spec->kind.layout, spec->outputs, spec->columns, deviation),
        random_tensor_with_layout(&random, up->type, up->layout, spec->outputs, spec->columns, deviation)};
    float *inputs = rig_random_floats(&random, rows * columns, 0.1F, 3),
          *weight = rig_random_floats(&random, columns, 1, 0.5F);
    float *extra = rig_random_floats(&random, rows * outputs, 0, 1);
    GpuMemory matrices[2];
    Loaded loaded = {spec,
                     rig_matrix(&tensors[0], &matrices[0]),
                     rig_matrix(&tensors[1], &matrices[1]),
                     rig_copy(inputs, rows * columns * sizeof(float)),
                     rig_copy(weight, columns * sizeof(float)),
                     rig_copy(extra, rows * outputs * sizeof(float))};
    float *whole = run_rows(&loaded, 0, spec->rows[0]);

    double *x = calloc(columns + outputs, sizeof *x), *expected = x + columns;
    for (size_t row = 0; row < rows; row += MAX(rows - 1, 1)) {
        double squares = 0;
        for (size_t i = 0; i < columns; i++) squares += pow(inputs[row * columns + i], 2);
        for (size_t i = 0; i < columns; i++)
            x[i] = inputs[row * columns + i] *
                   (spec->epilogue == ADDED ? 1 : weight[i] / sqrt(squares / (double)columns + epsilon));
        for (uint32_t i = 0; i < outputs; i++)
            expected[i] =
                reference(spec->epilogue, tensors, i, x, extra[(spec->epilogue == BIASED ? 0 : row * outputs) + i]);
        double off = rig_relative_error(whole + row * outputs, expected, outputs);
        if (off > 2.5e-3)
            fail_msg("%s, epilogue %d, %zu by %zu: row %zu is off by %g", spec->kind.name, spec->epilogue, outputs,
                     columns, row, off);
    }
    for (const uint32_t *count = spec->rows + 1; *count; count++) {
        uint32_t first = (uint32_t)random_below(&random, (int)(rows - *count + 1));
        float *part = run_rows(&loaded, first, *count);
        if (memcmp((void *)part, (void *)(whole + first * outputs), *count * outputs * sizeof *part) != 0)
            fail_msg("%s, epilogue %d, %zu by %zu: other bits with %u rows", spec->kind.name, spec->epilogue, outputs,
                     columns, *count);
        free(part);
    }
    void *arrays[] = {x, whole, inputs, weight, extra};
    for (size_t i = 0; i < COUNT_OF(arrays); i++) free(arrays[i]);
    GpuMemory held[] = {matrices[0], matrices[1], loaded.inputs, loaded.weight, loaded.extra};
    for (size_t i = 0; i < COUNT_OF(held); i++) rig_release(held[i]);
    random_tensor_free(&tensors[0]);
    random_tensor_free(&tensors[1]);
}

// A device that can multiply directly can also stage.
static void check_methods(const Case *spec) {
    Error error;
    assert_ok(matmul_choose_method(rig_device, &method, &error), error);
    check(spec);
    if (method != MATMUL_DIRECT) return;
    method = MATMUL_STAGED;
    check(spec);
}

TEST(epilogues_match_the_reference_with_equal_bits_for_any_rows) {
    for (Epilogue epilogue = SET; epilogue <= FACTORS; epilogue++)
        check_methods(&(Case){weight_kind(WEIGHT_Q4_K), .epilogue = epilogue, .outputs = 150, .columns = 13 * 256,
                              .rows = {131, 1, 2, 3, 8, 9, 16, 17, 33, 64, 65}});
}

TEST(ragged_and_wide_shapes_work) {
    check_methods(&(Case){weight_kind(WEIGHT_F16), .epilogue = BIASED, .outputs = 5, .columns = 36, .rows = {3, 1}});
    check_methods(&(Case){weight_kind(WEIGHT_Q8_0), .epilogue = SET, .outputs = 17, .columns = 8480, .rows = {3, 1}});
}

TEST(gate_and_up_may_differ_in_type) {
    check_methods(&(Case){weight_kind(WEIGHT_Q4_K), weight_kind(WEIGHT_Q6_K), SILU, 70, 512, {2, 1}});
}

// The kernels share their unpacking, which test_portable_weights covers for all types, so a slow device takes a few.
TEST(every_type_multiplies) {
    for (int index = 0; index < WEIGHT_KIND_COUNT; index++) {
        Case spec = {weight_kind(index), .epilogue = ADDED, .outputs = 40, .columns = 512, .rows = {1}};
        if (only_kind >= 0 ? index != only_kind : index >= WEIGHT_TYPE_COUNT && (index - WEIGHT_TYPE_COUNT) % 4)
            continue;
        if (is_thorough) memcpy(spec.rows, (uint32_t[]){130, 1}, 2 * sizeof *spec.rows);
        if (is_thorough || index % 6 == 1) check_methods(&spec);
    }
}

TEST(a_large_models_shapes_have_equal_bits) {
    if (!is_thorough) skip();
    check_methods(&(Case){weight_kind(WEIGHT_Q4_K), .epilogue = SILU, .outputs = 17408, .columns = 5120,
                          .rows = {1100, 1, 8, 16, 100}});
    check_methods(&(Case){weight_kind(WEIGHT_Q4_K), .epilogue = ADDED, .outputs = 5120, .columns = 17408,
                          .rows = {1100, 1, 8, 16, 100}});
}

TEST(a_norm_takes_the_rows_that_sample) {
    enum { WIDTH = 260, ROWS = 3 };
    Random random = {4};
    float *values = rig_random_floats(&random, (size_t)ROWS * WIDTH, 0, 1);
    int32_t ids[] = {0, 2};
    DeviceRow table[ROWS] = {{.sample = 0}, {.sample = -1}, {.sample = 1}};
    GpuMemory operand = rig_filled(portable_operand_bytes(2, WIDTH), 0xff);
    Address rows = rig_copy(values, (size_t)ROWS * WIDTH * sizeof *values).address,
            chosen = rig_copy(table, sizeof table).address;
    GpuCommands *commands = rig_begin();
    launch_norm(commands, rows, WIDTH, 0, 0, chosen, ROWS, operand.address);
    rig_finish(commands);
    float *padded = rig_read_operand(operand, 2, 512);
    for (int i = 0; i < 2 * 512; i++)
        assert_true(fabsf(padded[i] - (i % 512 < WIDTH ? values[ids[i / 512] * WIDTH + i % 512] : 0)) < 1e-3F);
    free(padded);
    free(values);
}

int main(int argc, char **argv) {
    is_thorough = argc > 1;
    if (argc > 2) only_kind = (int)strtol(argv[2], NULL, 10);
    if (is_thorough) cmocka_set_test_filter(argv[1]);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(epilogues_match_the_reference_with_equal_bits_for_any_rows),
        cmocka_unit_test(ragged_and_wide_shapes_work),
        cmocka_unit_test(gate_and_up_may_differ_in_type),
        cmocka_unit_test(a_norm_takes_the_rows_that_sample),
        cmocka_unit_test(every_type_multiplies),
        cmocka_unit_test(a_large_models_shapes_have_equal_bits),
    };
    return rig_run_tests(tests, COUNT_OF(tests));
}
