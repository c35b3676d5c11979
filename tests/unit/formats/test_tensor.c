#include "support/random_tensor.h"
#include "support/testing.h"

#include <math.h>

enum { ROWS = 23, COLUMNS = 768 };

static uint8_t code_at(WeightLayout layout, const TensorRows *rows, int index) {
    const CodebookTable *table = codebook_table(layout.codebook);
    if (!table->grid) return rows->codes[index];
    int entry = rows->entries[index / table->entry_codes], signs = rows->signs[index / 8];
    assert_true(entry < 1 << table->entry_bits);
    if (table->signs != SIGNS_FREE) assert_int_equal(__builtin_parity((unsigned)signs), 0);
    if (table->signs >= SIGNS_PER_BYTE) assert_true(signs == 0 || signs == 255);
    if (table->signs == SIGNS_PER_GROUP) assert_int_equal(signs, rows->signs[(index - index % layout.group) / 8]);
    return (uint8_t)(codebook_entry_code(table, entry, index % table->entry_codes) |
                     (signs >> index % 8 & 1) * CODE_SIGN);
}

// The formula of WeightLayout, a weight at a time.
static float weight_at(WeightLayout layout, const TensorRows *rows, int index) {
    if (!layout.code_bits) return float_format_read(layout.floats, rows->floats, index);
    uint8_t code = code_at(layout, rows, index);
    assert_true(code < 1 << layout.code_bits);
    int block = index / layout.block, group = index / layout.group;
    float scale = float_format_read(layout.floats, rows->scales, block);
    float weight = scale * (float)(rows->subscales ? rows->subscales[group] : 1) * weight_level(layout, code);
    if (rows->factors) return weight * rows->factors[index / COLUMNS];
    if (!rows->offsets) return weight;
    float offset = float_format_read(layout.floats, rows->offsets, block);
    return weight + offset * (float)(rows->suboffsets ? rows->suboffsets[group] : 1);
}

static void check_type(WeightType type, WeightLayout layout) {
    static float values[ROWS * COLUMNS];
    Random random = {type};
    Error error;
    Tensor tensor = random_tensor_with_layout(&random, type, layout, ROWS, COLUMNS, 0.05F);
    static const float factors[] = {0.9F, -1.1F};
    if (weight_has_factors(layout)) {
        tensor.factors = factors;
        tensor.factor_rows = 12;
    }
    assert_ok(tensor_read_floats(&tensor, 0, ROWS, values, &error), error);
    double squares = 0;
    for (int i = 0; i < ROWS * COLUMNS; i++) squares += values[i] * values[i];
    assert_float_equal(sqrt(squares / (ROWS * COLUMNS)), 0.05, 0.01);

    TensorRows rows;
    assert_ok(tensor_rows_create(&rows, &tensor, 5, &error), error);
    for (int first = 0; first < ROWS; first += 5) {
        int count = MIN(5, ROWS - first);
        assert_ok(tensor_read_rows(&tensor, first, count, &rows, &error), error);
        for (int i = 0; i < count * COLUMNS; i++)
            assert_int_equal(float_bits(weight_at(layout, &rows, i)), float_bits(values[first * COLUMNS + i]));
    }
    tensor_rows_destroy(&rows);
    random_tensor_free(&tensor);
}

TEST(plain_rows_and_floats_agree_for_every_type) {
    for (int i = 0; i < WEIGHT_KIND_COUNT; i++) check_type(weight_kind(i).type, weight_kind(i).layout);
}

TEST(a_q5_0_block_has_its_known_values) {
    // A scale of 2; the fifth bit set in weights 0 and 31; nibbles 3 and 10 in weights 0 and 16.
    const uint8_t block[22] = {0x00, 0x40, 0x01, 0, 0, 0x80, 0xa3};
    Tensor tensor = tensor_in_memory("block", WEIGHT_Q5_0, weight_type_layout(WEIGHT_Q5_0), 1, 32, block);
    float values[32];
    Error error;
    assert_ok(tensor_read_floats(&tensor, 0, 1, values, &error), error);
    assert_true(values[0] == 6 && values[1] == -32 && values[16] == -12 && values[31] == 0);
}

TEST(rows_outside_the_tensor_or_the_arrays_are_refused) {
    Random random = {0};
    Error error;
    Tensor tensor = random_tensor(&random, WEIGHT_Q4_0, 4, 32, 1);
    TensorRows rows;
    float values[64];
    assert_ok(tensor_rows_create(&rows, &tensor, 2, &error), error);
    assert_false(tensor_read_rows(&tensor, 0, 3, &rows, &error));
    assert_false(tensor_read_rows(&tensor, -1, 1, &rows, &error));
    assert_false(tensor_read_floats(&tensor, 3, 2, values, &error));
    assert_contains(error.message, "2 rows from row 3 of 4");
    tensor_rows_destroy(&rows);
    random_tensor_free(&tensor);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(plain_rows_and_floats_agree_for_every_type),
        cmocka_unit_test(a_q5_0_block_has_its_known_values),
        cmocka_unit_test(rows_outside_the_tensor_or_the_arrays_are_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
