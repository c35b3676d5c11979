// The CPU as a GPU's helper: panels that were packed in pieces give the bits of a whole matrix's kernels.
#include "backend/cpu/helper.h"
#include "backend/cpu/simd/kernels.h"
#include "backend/cpu/weights/matrix.h"
#include "support/random_tensor.h"
#include "support/testing.h"

enum { OUTPUTS = 70, STRIDE = 96, COLUMNS = 512, ROWS = 19, TILE = 32 };

static float inputs[ROWS][COLUMNS];

typedef struct {
    Tensor tensor;
    PanelShape shape;
    _Alignas(64) uint8_t panels[STRIDE * COLUMNS * 2];
    _Alignas(64) uint8_t operand[(ROWS + BUNDLE_ROWS_MAX) * COLUMNS * 2];
    Matrix *whole;
} Subject;

static void subject_open(Subject *subject, WeightType type, const Kernels *kernels, Arena *arena, Region *region) {
    Error error;
    subject->tensor = random_tensor(&(Random){type}, type, OUTPUTS, COLUMNS, 0.1F);
    assert_ok(panels_describe(&subject->tensor, kernels->panel_outputs, arena, &subject->shape, &error), error);
    int panels = TILE / kernels->panel_outputs;
    for (int first = 0; first * kernels->panel_outputs < OUTPUTS; first += panels)
        assert_ok(panels_pack(&subject->shape, &subject->tensor, first, panels,
                              subject->panels + (size_t)first * subject->shape.panel_bytes, &error),
                  error);
    Pool *pool = pool_create(1, &error);
    assert_ok(pool, error);
    subject->whole = matrix_repack(&subject->tensor, kernels->panel_outputs, region, pool, &error);
    assert_ok(subject->whole, error);
    for (int row = 0; row < ROWS; row++) kernels->make_operand(subject->whole, inputs[row], row, subject->operand);
    pool_destroy(pool);
    random_tensor_free(&subject->tensor);
}

TEST(chosen_rows_and_first_outputs_have_the_usual_bits) {
    static Subject gate, up;
    static float plain[ROWS][STRIDE], gated[ROWS][STRIDE], first[ROWS][STRIDE], second[ROWS][STRIDE];
    static const int chosen[] = {17, 3, 4};
    Random random = {1};
    for (int i = 0; i < ROWS * COLUMNS; i++) inputs[i / COLUMNS][i % COLUMNS] = random_signed(&random);
    Error error;
    Arena arena = {0};
    Region region = {0};
    const Kernels *kernels = kernels_choose(NULL, &error);
    subject_open(&gate, WEIGHT_Q4_K, kernels, &arena, &region);
    subject_open(&up, WEIGHT_Q8_0, kernels, &arena, &region);
    PanelMatmul alone = {.matrix = gate.whole, .operand = gate.operand, .output = *plain, .output_stride = STRIDE};
    PanelMatmul both = alone;
    both.up = up.whole, both.up_operand = up.operand, both.output = *gated, both.activates = true;
    for (int panel = 0; panel < gate.whole->panel_count; panel++) {
        kernels->multiply(&alone, panel, 0, ROWS);
        kernels->multiply(&both, panel, 0, ROWS);
    }

    CpuHelper *helper = cpu_helper_create(NULL, 2, cpu_helper_operand_bytes(3, ROWS + 3, COLUMNS), &error);
    assert_ok(helper, error);
    HelperMatmul none = {.matrix = {&gate.shape, gate.panels},
                         .row_count = ROWS,
                         .input = *inputs,
                         .input_stride = COLUMNS,
                         .output = *first,
                         .output_stride = STRIDE};
    HelperMatmul matmuls[] = {none, none, none};
    matmuls[1].outputs = TILE;
    matmuls[2].up.shape = &up.shape, matmuls[2].up.panels = up.panels, matmuls[2].activates = true;
    matmuls[2].outputs = STRIDE, matmuls[2].output = *second;
    matmuls[2].input_rows = chosen, matmuls[2].row_count = COUNT_OF(chosen);
    cpu_helper_multiply(helper, matmuls, COUNT_OF(matmuls));
    for (int row = 0; row < ROWS; row++) {
        assert_memory_equal(first[row], plain[row], TILE * sizeof(float));
        assert_true(first[row][0] != 0 && first[row][TILE] == 0);
    }
    for (size_t i = 0; i < COUNT_OF(chosen); i++)
        assert_memory_equal(second[i], gated[chosen[i]], OUTPUTS * sizeof(float));
    cpu_helper_destroy(helper);
    region_free(&region);
    arena_free(&arena);
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(chosen_rows_and_first_outputs_have_the_usual_bits)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
