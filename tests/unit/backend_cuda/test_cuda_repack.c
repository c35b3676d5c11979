// What the CUDA back end does without a GPU: packing its tiles, unpacking them as its kernels do, and refusing to open.
#include "backend/cuda/cuda_backend.h"
#include "backend/cuda/weights/repack.h"
#include "host_warp.h"
#include "layouts.h"
#include "support/random_tensor.h"
#include "support/testing.h"

static Packing packing_of(WeightLayout layout, int *index) {
    Packing packing;
    *index = packing_find(&layout, &packing);
    assert_true(*index >= 0);
    return packing;
}

TEST(every_type_packs_within_three_percent) {
    for (int i = 0, index; i < LAYOUT_COUNT; i++) {
        WeightLayout layout = layout_at(i);
        Packing packing = packing_of(layout, &index);
        assert_int_equal(packing_unit_bytes(packing) % 16, 0);
        for (int columns = 1024; columns <= 2048; columns += MAX(layout.block, QUARTER_COLUMNS)) {
            size_t packed = packing_tile_bytes(packing, columns) + TILE_OUTPUTS * sizeof(float);
            assert_true(packed * 100 <=
                        tensor_stored_bytes(layout_type(i), layout, (size_t)columns * TILE_OUTPUTS) * 103);
        }
    }
}

enum { RECORDS = 3, COLUMNS = RECORDS * RECORD_COLUMNS };

// A scale, an offset and the weight are each rounded to f16. Where offsets cancel, that is of the row's largest weight.
static void check_row(const Tensor *tensor, int row, const float *actual) {
    float expected[COLUMNS] = {0}, largest = 0;
    Error error;
    if (row < tensor->rows) assert_ok(tensor_read_floats(tensor, row, 1, expected, &error), error);
    for (int i = 0; i < COLUMNS; i++) largest = fmaxf(largest, fabsf(expected[i]));
    for (int i = 0; i < COLUMNS; i++) {
        float bound =
            tensor->layout.has_offset ? largest * 0x1p-9F : fabsf(expected[i]) * 0x1p-10F + largest * 0x1p-16F;
        if (!(fabsf(actual[i] - expected[i]) <= bound))
            fail_msg("%s of %d bits in groups of %d, row %d, column %d: %g, not %g", weight_type_name(tensor->type),
                     tensor->layout.code_bits, tensor->layout.group, row, i, actual[i], expected[i]);
    }
}

typedef struct {
    float weights[RECORDS][TILE_OUTPUTS][RECORD_COLUMNS], scales[TILE_OUTPUTS];
} Unpacked;

static void pack_and_unpack(const Tensor *tensor, int index, Unpacked *unpacked) {
    static _Alignas(16) uint8_t tile[TILE_OUTPUTS * COLUMNS * 2];
    Packing packing = packing_numbered(index);
    TensorRows rows;
    Error error;
    assert_ok(tensor_rows_create(&rows, tensor, TILE_OUTPUTS, &error), error);
    assert_ok(tensor_read_rows(tensor, 0, tensor->rows, &rows, &error), error);
    memset(tile, 0, sizeof tile);
    memset(tile, 0xff, packing_tile_bytes(packing, (int)tensor->columns)); // every byte is written
    repack_tile(tensor, packing, &rows, (int)tensor->rows, tile, unpacked->scales);
    tensor_rows_destroy(&rows);
    for (ptrdiff_t record = 0; record < RECORDS; record++)
        host_warp_unpack(index, tile + record * packing_record_bytes(packing), unpacked->weights[record]);
}

static void check_unpacking(const Tensor *tensor) {
    static Unpacked unpacked;
    int index;
    packing_of(tensor->layout, &index);
    pack_and_unpack(tensor, index, &unpacked);
    float values[COLUMNS];
    for (int row = 0; row < TILE_OUTPUTS; row++) {
        for (int i = 0; i < COLUMNS; i++)
            values[i] = unpacked.weights[i / RECORD_COLUMNS][row][i % RECORD_COLUMNS] * unpacked.scales[row];
        check_row(tensor, row, values);
    }
}

TEST(the_kernels_unpack_every_type_to_its_values) {
    Random random = {1};
    for (int i = 0; i < 2 * LAYOUT_COUNT; i++) {
        WeightType type = layout_type(i / 2);
        WeightLayout layout = layout_at(i / 2);
        int rows = i % 2 ? 11 : TILE_OUTPUTS, columns = COLUMNS - i % 2 * weight_column_multiple(type, layout);
        Tensor tensor = random_tensor_with_layout(&random, type, layout, rows, columns, i % 2 ? 40 : 0.02F);
        check_unpacking(&tensor);
        random_tensor_free(&tensor);
    }
}

// Random bytes give scales of every size, also those whose weights underflow.
TEST(a_widened_grid_unpacks_to_the_same_halves) {
    static Unpacked narrow, wide;
    Random random = {3};
    for (int i = 0, index; i < LAYOUT_COUNT; i++) {
        Packing packing = packing_of(layout_at(i), &index);
        assert_int_equal(packing_widen(index) != index, packing_has_grid(packing));
        if (!packing_has_grid(packing)) continue;
        assert_true(packing_record_bytes(packing_numbered(packing_widen(index))) <= TILE_OUTPUTS * WIDE_BLOCK_BYTES);
        Tensor tensor = random_tensor_with_layout(&random, layout_type(i), layout_at(i), 15, COLUMNS, 1);
        for (size_t byte = 0; byte < tensor.stored_bytes / 2; byte++)
            ((uint8_t *)tensor.data.memory)[byte] = (uint8_t)(random_bits(&random) & 0xbf); // which keeps them finite
        pack_and_unpack(&tensor, index, &narrow);
        pack_and_unpack(&tensor, packing_widen(index), &wide);
        assert_memory_equal(narrow.scales, wide.scales, sizeof narrow.scales);
        for (int at = 0; at < RECORDS * TILE_OUTPUTS; at++)
            for (int column = 0; column < RECORD_COLUMNS; column++)
                assert_true(narrow.weights[at % RECORDS][at / RECORDS][column] ==
                            wide.weights[at % RECORDS][at / RECORDS][column]);
        random_tensor_free(&tensor);
    }
}

TEST(nvfp4_keeps_its_factors_and_scales_of_any_size_and_sign) {
    static const float factors[] = {0.3F, -7e-5F};
    Random random = {2};
    Tensor tensor = random_tensor_with_layout(&random, WEIGHT_MLX_NVFP4, weight_type_layout(WEIGHT_MLX_NVFP4),
                                              TILE_OUTPUTS, COLUMNS, 1);
    tensor.factors = factors;
    tensor.factor_rows = TILE_OUTPUTS / 2;
    for (size_t i = tensor.scales.offset; i < tensor.stored_bytes; i++)
        ((uint8_t *)tensor.data.memory)[i] = (uint8_t)random_bits(&random);
    check_unpacking(&tensor);
    random_tensor_free(&tensor);
}

TEST(an_unknown_layout_has_no_packing) {
    Packing packing;
    WeightLayout layout = weight_type_layout(WEIGHT_Q4_0);
    layout.code_zero = 7;
    assert_int_equal(packing_find(&layout, &packing), -1);
}

TEST(weights_outside_the_range_of_f16_keep_their_values) {
    static const float values[2] = {0x1.8p-40F, -0x1.4p+30F};
    Tensor tensor = tensor_in_memory("wide", WEIGHT_F32, weight_type_layout(WEIGHT_F32), 2, 1, values);
    Packing packing;
    assert_true(packing_find(&tensor.layout, &packing) >= 0);
    uint16_t tile[TILE_OUTPUTS * QUARTER_COLUMNS];
    float scales[TILE_OUTPUTS];
    repack_tile(&tensor, packing, &(TensorRows){.floats = (void *)values}, 2, (uint8_t *)tile, scales);
    assert_true(float_from_f16(tile[0]) * scales[0] == values[0]);
    assert_true(float_from_f16(tile[2]) * scales[1] == values[1]);
}

TEST(a_missing_gpu_is_not_found) {
    Error error;
    assert_null(cuda_backend_open(9999, &(BackendOptions){0}, &error));
    assert_int_equal(error.status, STATUS_NOT_FOUND);
}

TEST(cpu_kernels_are_refused) {
    Error error;
    assert_null(cuda_backend_open(0, &(BackendOptions){.kernels = "avx2"}, &error));
    assert_contains(error.message, "auto or portable");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_type_packs_within_three_percent),
        cmocka_unit_test(the_kernels_unpack_every_type_to_its_values),
        cmocka_unit_test(a_widened_grid_unpacks_to_the_same_halves),
        cmocka_unit_test(nvfp4_keeps_its_factors_and_scales_of_any_size_and_sign),
        cmocka_unit_test(an_unknown_layout_has_no_packing),
        cmocka_unit_test(weights_outside_the_range_of_f16_keep_their_values),
        cmocka_unit_test(a_missing_gpu_is_not_found),
        cmocka_unit_test(cpu_kernels_are_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
