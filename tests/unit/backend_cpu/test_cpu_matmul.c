// Repacking and the matmul kernels, for every layout, against the tensor's plain values.
#include "backend/cpu/simd/kernels.h"
#include "backend/cpu/weights/matrix.h"
#include "layout_digest.h"
#include "support/random_tensor.h"
#include "support/testing.h"

#include <math.h>
#include <stdio.h>

enum { OUTPUTS = 64, COLUMNS = 1536, ROWS = 11, OPERAND_ROWS = 16 };

typedef struct {
    const char *name;
    const Kernels *kernels;
    const Tensor *tensor;
    const Matrix *matrix;
    Region *region;
} Subject;

static float weights[OUTPUTS][COLUMNS], inputs[ROWS][COLUMNS], outputs[ROWS][OUTPUTS];

static const char *const sets[] = {"scalar", "avx2", "avx512", "amx", "neon"};

// The byte that makes every code the greatest, or every entry of a grid its last.
static int extreme_byte(WeightKind kind) {
    if (kind.layout.codebook == CODEBOOK_E2M1) return 0x77;
    return kind.type == WEIGHT_Q8_0 ? 0x7f : 0xff;
}

static Tensor make_tensor(Random *random, WeightKind kind, bool extreme) {
    static const float factors[] = {2, -0.375F};
    WeightLayout layout = kind.layout;
    Tensor tensor = random_tensor_with_layout(random, kind.type, layout, OUTPUTS, COLUMNS, 1);
    tensor.factors = weight_has_factors(layout) ? factors : NULL;
    tensor.factor_rows = OUTPUTS / 2;
    if (extreme && layout.code_bits) {
        uint8_t *bytes = (uint8_t *)tensor.data.memory;
        memset(bytes, extreme_byte(kind), tensor.stored_bytes);
        if (kind.type == WEIGHT_IQ3_S || kind.type == WEIGHT_IQ3_XXS) // their signs, which make codes small
            for (size_t at = 0, size = tensor.stored_bytes / (OUTPUTS * COLUMNS / 256); at < tensor.stored_bytes;
                 at += size)
                memset(bytes + at + 74, 0, 24);
        for (int i = 0; i < OUTPUTS * COLUMNS / layout.block; i++) store_random_scale(random, &tensor, bytes, i, 0.02F);
    }
    return tensor;
}

static void for_each_subject(bool extreme, void (*check)(const Subject *subject)) {
    Error error;
    Random random = {1};
    Pool *pool = pool_create(1, &error);
    assert_ok(pool, error);
    for (int i = 0; i < WEIGHT_KIND_COUNT; i++) {
        WeightKind kind = weight_kind(i);
        Tensor tensor = make_tensor(&random, kind, extreme);
        assert_ok(tensor_read_floats(&tensor, 0, OUTPUTS, *weights, &error), error);
        for (size_t set = 0; set < COUNT_OF(sets); set++) {
            const Kernels *kernels = kernels_choose(sets[set], &error);
            if (!kernels) continue;
            Region region = {0};
            const Matrix *matrix = matrix_repack(&tensor, kernels->panel_outputs, &region, pool, &error);
            assert_ok(matrix, error);
            check(&(Subject){kind.name, kernels, &tensor, matrix, &region});
            region_free(&region);
        }
        random_tensor_free(&tensor);
    }
    pool_destroy(pool);
}

static void multiply_inputs(const Subject *subject) {
    Error error;
    uint8_t *operand = region_alloc(subject->region, OPERAND_ROWS * operand_row_bytes(subject->matrix), &error);
    assert_ok(operand, error);
    for (int row = 0; row < ROWS; row++) subject->kernels->make_operand(subject->matrix, inputs[row], row, operand);
    PanelMatmul matmul = {.matrix = subject->matrix, .operand = operand, .output = *outputs, .output_stride = OUTPUTS};
    for (int panel = 0; panel < subject->matrix->panel_count; panel++)
        subject->kernels->multiply(&matmul, panel, 0, ROWS);
}

// `tolerance` is a share of the size that a sum of such terms has if their signs are random.
static void check_outputs(const Subject *subject, double tolerance) {
    multiply_inputs(subject);
    for (int row = 0; row < ROWS; row++) {
        for (int output = 0; output < OUTPUTS; output++) {
            double sum = 0, squares = 0;
            for (int k = 0; k < COLUMNS; k++) {
                double term = (double)weights[output][k] * inputs[row][k];
                sum += term;
                squares += term * term;
            }
            if (!(fabs(outputs[row][output] - sum) <= tolerance * sqrt(squares)))
                fail_msg("%s on %s: row %d, output %d is %g, not %g", subject->name, subject->kernels->name, row,
                         output, outputs[row][output], sum);
        }
    }
}

static void check_rows(const Subject *subject) {
    assert_true(subject->region->used <= subject->tensor->stored_bytes * 1.01);
    for (int row = 0; row < OUTPUTS; row++) {
        float values[COLUMNS];
        subject->kernels->read_row(subject->matrix, row, values);
        for (int k = 0; k < COLUMNS; k++)
            if (values[k] != weights[row][k])
                fail_msg("%s on %s: row %d, column %d", subject->name, subject->kernels->name, row, k);
    }
}

TEST(repacking_keeps_every_value_and_nearly_the_size) {
    for_each_subject(false, check_rows);
}

static void check_rounded(const Subject *subject) {
    check_outputs(subject, is_integer(subject->matrix->layout) ? 0.04 : 1e-5);
}

TEST(matmuls_are_close_to_the_plain_sums) {
    Random random = {2};
    for (int row = 0; row < ROWS; row++)
        for (int k = 0; k < COLUMNS; k++) inputs[row][k] = ldexpf(random_signed(&random), 8 * row - 40);
    for_each_subject(false, check_rounded);
}

static void check_unrounded(const Subject *subject) {
    check_outputs(subject, 1e-4);
}

// Integers up to 127, whose neighbours' sums are too, pass into an operand unchanged.
TEST(only_the_operand_is_rounded) {
    Random random = {3};
    for (int row = 0; row < ROWS; row++)
        for (int k = 0; k < COLUMNS; k++) inputs[row][k] = k % 16 < 2 ? 127 * (k % 2) : random_below(&random, 127) - 63;
    for_each_subject(false, check_unrounded);
}

static void check_extreme(const Subject *subject) {
    check_outputs(subject, 0.35); // equal inputs round alike: by 1/127, in 1536 terms
}

TEST(the_greatest_codes_and_activations_do_not_overflow) {
    for (int row = 0; row < ROWS; row++)
        for (int k = 0; k < COLUMNS; k++) inputs[row][k] = (float)((row % 2 ? 1 : -1) * (k % 2 ? 1 + row / 2 : 1));
    for_each_subject(true, check_extreme);
}

static void check_degenerate(const Subject *subject) {
    multiply_inputs(subject);
    for (int output = 0; output < OUTPUTS; output++) {
        assert_false(isfinite(outputs[0][output]) || isfinite(outputs[1][output]));
        assert_true(fabsf(outputs[2][output]) < 1e-30F && outputs[3][output] == 0);
    }
}

TEST(what_is_not_finite_stays_so_and_in_its_own_row) {
    memset(inputs, 0, sizeof inputs);
    inputs[0][77] = NAN;
    inputs[1][1000] = -INFINITY;
    inputs[2][5] = 1e-42F;
    for_each_subject(false, check_degenerate);
}

TEST(every_set_and_batch_gives_the_same_bits) {
    static const int batches[] = {1, 2, 4, 5, 10, LAYOUT_ROWS};
    Error error;
    for (int i = 0; i < WEIGHT_KIND_COUNT; i++) {
        uint64_t expected = layout_digest(i, kernels_choose("scalar", &error), LAYOUT_ROWS, LAYOUT_OUTPUTS_MAX);
        for (size_t set = 0; set < COUNT_OF(sets); set++) {
            const Kernels *kernels = kernels_choose(sets[set], &error);
            for (size_t b = 0; kernels && b < (set ? COUNT_OF(batches) : 1); b++)
                if (layout_digest(i, kernels, batches[b], LAYOUT_OUTPUTS_MAX) != expected)
                    fail_msg("%s differs on %s in batches of %d", weight_kind(i).name, sets[set], batches[b]);
        }
    }
}

// Stored caches are keyed by the arithmetic id. If the kernels change this digest, change the id in cpu.c too.
TEST(the_arithmetic_id_names_these_bits) {
    Error error;
    uint64_t of_schemes = 0, of_others = 0;
    for (int i = 0; i < WEIGHT_KIND_COUNT; i++) {
        uint64_t *all = weight_kind(i).type >= WEIGHT_FP8 ? &of_schemes : &of_others;
        *all = mix64(*all + layout_digest(i, kernels_choose(NULL, &error), LAYOUT_ROWS, LAYOUT_OUTPUTS));
    }
    assert_int_equal(of_others, 0x4eecc1d205fbe708);
    assert_int_equal(of_schemes, 0x9b0e508fdbe7d8ee);
}

TEST(a_tensor_that_cannot_be_repacked_is_named) {
    Error error;
    Region region = {0};
    Pool *pool = pool_create(2, &error);
    assert_ok(pool, error);
    Tensor tensor = tensor_in_memory("odd", WEIGHT_MLX_AFFINE, weight_mlx_layout(4, 256, FLOAT_F16), 64, 256, "");
    assert_null(matrix_repack(&tensor, 16, &region, pool, &error));
    assert_contains(error.message, "odd: the CPU has no kernel for 4-bit codes in groups of 256");

    FILE *empty = tmpfile();
    assert_ok(empty, (Error){.message = "no temporary file"});
    tensor = tensor_in_memory("cut", WEIGHT_Q8_0, weight_type_layout(WEIGHT_Q8_0), 64, 256, NULL);
    tensor.data = (TensorBytes){.path = "cut.gguf", .descriptor = fileno(empty)};
    assert_null(matrix_repack(&tensor, 16, &region, pool, &error));
    assert_contains(error.message, "cut.gguf");
    fclose(empty);
    region_free(&region);
    pool_destroy(pool);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(repacking_keeps_every_value_and_nearly_the_size),
        cmocka_unit_test(matmuls_are_close_to_the_plain_sums),
        cmocka_unit_test(only_the_operand_is_rounded),
        cmocka_unit_test(the_greatest_codes_and_activations_do_not_overflow),
        cmocka_unit_test(what_is_not_finite_stays_so_and_in_its_own_row),
        cmocka_unit_test(every_set_and_batch_gives_the_same_bits),
        cmocka_unit_test(the_arithmetic_id_names_these_bits),
        cmocka_unit_test(a_tensor_that_cannot_be_repacked_is_named),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
