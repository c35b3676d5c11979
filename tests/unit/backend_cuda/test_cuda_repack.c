// What the CUDA back end does without a GPU: sizing its tiles, and refusing to open.
#include "backend/cuda/cuda_backend.h"
#include "backend/cuda/repack.h"
#include "support/random_tensor.h"
#include "support/testing.h"

static void check_size(WeightType type, WeightLayout layout) {
    Packing packing;
    assert_true(packing_find(&layout, &packing) >= 0);
    for (int columns = 256; columns <= 2048; columns += MAX(layout.block, QUARTER_COLUMNS)) {
        size_t packed = packing_tile_bytes(packing, columns) + TILE_OUTPUTS * sizeof(float);
        assert_true(packed * 100 <= tensor_stored_bytes(type, layout, (size_t)columns * TILE_OUTPUTS) * 103);
    }
}

TEST(every_type_packs_within_three_percent) {
    for (WeightType type = 0; type < WEIGHT_MLX_AFFINE; type++) check_size(type, weight_type_layout(type));
    for (int bits = 4; bits <= 8; bits += 4)
        for (int group = 32; group <= 128; group *= 2)
            check_size(WEIGHT_MLX_AFFINE, weight_mlx_layout(bits, group, FLOAT_BF16));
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
        cmocka_unit_test(an_unknown_layout_has_no_packing),
        cmocka_unit_test(weights_outside_the_range_of_f16_keep_their_values),
        cmocka_unit_test(a_missing_gpu_is_not_found),
        cmocka_unit_test(cpu_kernels_are_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
