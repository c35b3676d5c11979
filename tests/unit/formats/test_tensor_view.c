#include "formats/tensor_view.h"
#include "support/random_tensor.h"
#include "support/testing.h"

enum { EXPERTS = 3, ROWS = 4, COLUMNS = 256 };

// Two views to each expert, as of fused gate and up matrices.
TEST(a_view_has_the_weights_of_its_rows_in_every_type) {
    static float whole[EXPERTS * ROWS][COLUMNS], part[ROWS / 2][COLUMNS];
    static const float factors[EXPERTS] = {2, 0.5F, 3};
    Random random = {0};
    Error error;
    for (WeightType type = 0; type < WEIGHT_TYPE_COUNT; type++) {
        Tensor tensor = random_tensor(&random, type, (int64_t)EXPERTS * ROWS, COLUMNS, 1);
        if (weight_has_factors(tensor.layout)) {
            tensor.factors = factors;
            tensor.factor_rows = ROWS;
        }
        assert_ok(tensor_read_floats(&tensor, 0, tensor.rows, whole[0], &error), error);
        for (int first = 0; first < tensor.rows; first += ROWS / 2) {
            Tensor view = tensor_view_rows(&tensor, first, ROWS / 2);
            assert_int_equal(view.stored_bytes * 2 * EXPERTS, tensor.stored_bytes);
            assert_ok(tensor_read_floats(&view, 0, view.rows, part[0], &error), error);
            assert_memory_equal(part, whole[first], sizeof part);
        }
        random_tensor_free(&tensor);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(a_view_has_the_weights_of_its_rows_in_every_type)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
