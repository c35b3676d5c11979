#include "formats/quantize.h"
#include "formats/tensor_view.h"
#include "support/random_tensor.h"
#include "support/testing.h"

enum { ROWS = 301, COLUMNS_MAX = 3 * QUANTIZE_GROUP }; // more than a chunk

static float before[ROWS * COLUMNS_MAX], after[ROWS * COLUMNS_MAX], again[ROWS * COLUMNS_MAX];

static void check(WeightType type, int bits, int columns, int group) {
    static uint16_t bytes[ROWS * COLUMNS_MAX];
    size_t count = (size_t)ROWS * (size_t)columns;
    Error error;
    Tensor tensor = random_tensor(&(Random){1}, type, ROWS, columns, 1);
    assert_true(quantize_applies(&tensor));
    Tensor quantized = quantize_on_read(&tensor, bits);
    assert_false(quantize_applies(&quantized));
    assert_int_equal(quantized.stored_bytes, count * (size_t)bits / 8 + count / (size_t)group * 4);
    assert_ok(tensor_read_floats(&tensor, 0, ROWS, before, &error) &&
                  tensor_read_floats(&quantized, 0, ROWS, after, &error),
              error);
    for (size_t i = 0; i < count; i++)
        assert_true(fabsf(before[i] - after[i]) < 1.74F / (float)((1 << bits) - 1) + 0.002F);

    Tensor view = tensor_view_rows(&quantized, 7, 2);
    assert_ok(tensor_read_floats(&view, 1, 1, again, &error), error);
    assert_memory_equal(again, after + (size_t)columns * 8, (size_t)columns * sizeof *again);

    Tensor stored = tensor_in_memory("stored", quantized.type, quantized.layout, ROWS, columns, bytes);
    assert_ok(quantize_store(&quantized, bytes, &error) && tensor_read_floats(&stored, 0, ROWS, again, &error), error);
    assert_memory_equal(again, after, count * sizeof *again);
    random_tensor_free(&tensor);
}

TEST(quantized_weights_are_within_half_a_step_however_they_are_read) {
    for (WeightType type = WEIGHT_F32; type <= WEIGHT_BF16; type++) {
        for (int bits = 4; bits <= 8; bits += 2) {
            check(type, bits, COLUMNS_MAX, QUANTIZE_GROUP);
            check(type, bits, COLUMNS_MAX - 32, 32);
        }
    }
}

TEST(equal_weights_keep_their_value_and_odd_rows_stay_floats) {
    Error error;
    for (int i = 0; i < QUANTIZE_GROUP; i++) before[i] = -0.375F;
    Tensor tensor = tensor_in_memory("flat", WEIGHT_F32, weight_type_layout(WEIGHT_F32), 1, QUANTIZE_GROUP, before);
    Tensor quantized = quantize_on_read(&tensor, 4);
    assert_ok(tensor_read_floats(&quantized, 0, 1, after, &error), error);
    assert_memory_equal(before, after, QUANTIZE_GROUP * sizeof *after);
    tensor.columns = 48;
    assert_false(quantize_applies(&tensor));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(quantized_weights_are_within_half_a_step_however_they_are_read),
        cmocka_unit_test(equal_weights_keep_their_value_and_odd_rows_stay_floats),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
