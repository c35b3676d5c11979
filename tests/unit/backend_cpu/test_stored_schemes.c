// Tensors whose storage is not plain have the same weights whole, as views, by rows, and as pieces of an expert that
// streams. tests/oracle/test_schemes.py checks what those weights are.
#include "backend/disk/stored_expert.h"
#include "formats/tensor_view.h"
#include "support/random.h"
#include "support/temporary.h"
#include "support/testing.h"

#include <fcntl.h>

// Each third is a matrix of one expert. It has several pieces, and begins inside a block and a word of zero points.
enum { THIRD = 1064, ROWS = EXPERT_MATRICES * THIRD, COLUMNS = 128, FILE_BYTES = 1 << 19 };

static float whole[ROWS][COLUMNS], part[THIRD][COLUMNS];

static bool measure(const Tensor *tensor, int panel_outputs, size_t *bytes, Error *error) {
    (void)panel_outputs, (void)error;
    *bytes = (size_t)tensor->rows * sizeof *whole;
    return true;
}

static bool pack_as_floats(const ExpertPiece *piece, Error *error) {
    float *rows = (float *)(void *)piece->matrix + (ptrdiff_t)piece->first_panel * piece->panel_outputs * COLUMNS;
    return tensor_read_floats(&piece->tensor, 0, piece->tensor.rows, rows, error);
}

static void check_pieces(const Tensor *views) {
    static float slot[ROWS][COLUMNS];
    Error error;
    ExpertFiles files = {.packing = {24, measure, pack_as_floats}};
    ExpertWeights weights = {.count = 1, .gate = &views[0], .up = &views[1], .down = &views[2]};
    const StoredLayer *layer = expert_files_add(&files, &weights, &error);
    assert_ok(layer, error);
    uint8_t *staging = aligned_alloc(DIRECT_BLOCK, layer->shape.staging_bytes);
    for (int i = 0; i < layer->shape.piece_count; i++) {
        ExpertPiece piece;
        assert_ok(expert_piece_read(layer->experts, i, (uint8_t *)slot, staging, &piece, &error), error);
        assert_ok(pack_as_floats(&piece, &error), error);
    }
    assert_memory_equal(slot, whole, sizeof whole);
    free(staging);
    expert_files_close(&files);
}

// One TensorRows serves all the views, as a back end's may.
static void check_views(const Tensor *tensor) {
    Error error;
    Tensor views[EXPERT_MATRICES];
    TensorRows of_whole, of_view;
    assert_ok(tensor_read_floats(tensor, 0, ROWS, whole[0], &error), error);
    assert_ok(tensor_rows_create(&of_whole, tensor, 3, &error) && tensor_rows_create(&of_view, tensor, 3, &error),
              error);
    for (int64_t i = 0; i < EXPERT_MATRICES; i++) {
        views[i] = tensor_view_rows(tensor, i * THIRD, THIRD);
        Tensor nested = tensor_view_rows(&views[i], 5, THIRD - 5);
        assert_ok(tensor_read_floats(&nested, 0, nested.rows, part[0], &error), error);
        assert_memory_equal(part, whole[i * THIRD + 5], (THIRD - 5) * sizeof *part);
        assert_ok(tensor_read_rows(tensor, i * THIRD + 7, 3, &of_whole, &error), error);
        assert_ok(tensor_read_rows(&nested, 2, 3, &of_view, &error), error);
        assert_memory_equal(of_whole.codes, of_view.codes, 3 * (size_t)COLUMNS);
    }
    tensor_rows_destroy(&of_whole);
    tensor_rows_destroy(&of_view);
    check_pieces(views);
}

TEST(every_way_of_reading_gives_the_same_weights) {
    static const struct {
        int bits; // 0 for FP8
        Storage storage;
    } cases[] = {
        {0, {STORAGE_PACKED, FLOAT_BF16, 128, 64, false, 0, 0, 0}},
        {0, {STORAGE_PACKED, FLOAT_BF16, ROWS, COLUMNS, false, 0, 0, 0}},
        {3, {STORAGE_PACKED, FLOAT_F16, 1, 32, true, 0, 0, 0}},
        {8, {STORAGE_SIGNED, FLOAT_BF16, 1, COLUMNS, true, 0, 0, 0}},
        {4, {STORAGE_GPTQ, FLOAT_F16, 1, 64, true, 1, ROWS, 0}},
        {4, {STORAGE_AWQ, FLOAT_F16, 1, 32, true, 0, ROWS, 0}},
    };
    static uint8_t bytes[FILE_BYTES];
    Random random = {0};
    for (size_t i = 0; i < sizeof bytes; i++) bytes[i] = random_bits(&random) & (i % 2 ? 0xbf : 0xff); // finite scales
    Temporary folder = temporary_create();
    temporary_write(&folder, "weights", (Str){(const char *)bytes, sizeof bytes});
    char path[512];
    snprintf(path, sizeof path, "%s/weights", folder.path);
    int descriptor = open(path, O_RDONLY | O_CLOEXEC);
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        WeightType type = cases[i].bits ? WEIGHT_INT : WEIGHT_FP8;
        WeightLayout layout =
            cases[i].bits ? weight_mlx_layout(cases[i].bits, 32, FLOAT_F32) : weight_type_layout(type);
        Tensor tensor = tensor_in_memory("stored", type, layout, ROWS, COLUMNS, NULL);
        tensor.storage = cases[i].storage;
        for (int extent = 0; extent < TENSOR_EXTENTS_MAX; extent++)
            *tensor_part(&tensor, extent) = (TensorBytes){NULL, path, descriptor, 1002 * (uint64_t)extent};
        check_views(&tensor);
    }
    close(descriptor);
    temporary_destroy(&folder);
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(every_way_of_reading_gives_the_same_weights)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
