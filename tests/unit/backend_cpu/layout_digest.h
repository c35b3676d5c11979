// A digest of one kind of weights' rows and matmuls, which must not depend on the instruction set or on the batch.
#pragma once

#include "backend/cpu/simd/kernels.h"
#include "backend/cpu/weights/matrix.h"
#include "support/random_tensor.h"

enum { LAYOUT_OUTPUTS = 37, LAYOUT_COLUMNS = 1280, LAYOUT_ROWS = 35 };
enum { LAYOUT_OUTPUTS_MAX = STREAMS_MAX * PANEL_OUTPUTS_MAX - 3 }; // every set has a panel for each stream

static inline uint64_t mix_floats(uint64_t digest, const float *values, int count) {
    for (int i = 0; i < count; i++) digest = mix64(digest + float_bits(values[i]));
    return digest;
}

static inline void multiply_batch(const Kernels *kernels, const PanelMatmul *matmul, int rows, int streams) {
    int panels = matmul->matrix->panel_count, items = CEIL_DIV(panels, streams);
    if (rows <= kernels->tile_rows / 2)
        for (int item = 0; item < items; item++) kernels->multiply_streams(matmul, item, items, rows, 2048);
    else
        for (int panel = 0; panel < panels; panel++) kernels->multiply(matmul, panel, 0, rows);
}

// Multiplies the rows `batch` at a time, with each number of streams in turn.
static inline uint64_t layout_digest(int kind_index, const Kernels *kernels, int batch, int output_count) {
    enum { STRIDE = ROUND_UP(LAYOUT_OUTPUTS_MAX, PANEL_OUTPUTS_MAX) };
    static const float factors[] = {0.7F, -3};
    static _Alignas(64) uint8_t panels[STRIDE * LAYOUT_COLUMNS * 4],
        operand[(LAYOUT_ROWS + BUNDLE_ROWS_MAX) * LAYOUT_COLUMNS * 4];
    static float values[LAYOUT_COLUMNS], outputs[LAYOUT_ROWS][STRIDE];
    WeightKind kind = weight_kind(kind_index);
    // Further types must not change the seeds of the kinds after them, whose digest is pinned.
    Random random = {
        (uint64_t)(kind_index < WEIGHT_TYPE_COUNT ? kind_index : kind_index - WEIGHT_TYPE_COUNT + WEIGHT_FP8)};
    Tensor tensor = random_tensor_with_layout(&random, kind.type, kind.layout, output_count, LAYOUT_COLUMNS, 1);
    tensor.factors = weight_has_factors(kind.layout) ? factors : NULL;
    tensor.factor_rows = output_count / 2 + 2;
    Error error;
    Matrix matrix;
    if (!matrix_describe(&tensor, kernels->panel_outputs, &matrix, &error)) abort();
    matrix.panels = memset(panels, batch, sizeof panels); // packing must leave nothing of this
    if (!matrix_pack(&matrix, &tensor, 0, matrix.panel_count, &error)) abort();
    random_tensor_free(&tensor);

    for (int first = 0; first < LAYOUT_ROWS; first += batch) {
        int rows = MIN(batch, LAYOUT_ROWS - first);
        for (int row = 0; row < rows; row++) {
            for (int k = 0; k < LAYOUT_COLUMNS; k++) values[k] = random_signed(&random);
            kernels->make_operand(&matrix, values, row, operand);
        }
        PanelMatmul matmul = {.matrix = &matrix, .operand = operand, .output = outputs[first], .output_stride = STRIDE};
        multiply_batch(kernels, &matmul, rows, 1 + first / batch % STREAMS_MAX);
    }
    kernels->read_row(&matrix, output_count - 1, values);
    uint64_t digest = mix_floats(0, values, LAYOUT_COLUMNS);
    for (int row = 0; row < LAYOUT_ROWS; row++) {
        digest = mix_floats(digest, outputs[row], output_count);
        if (output_count % kernels->panel_outputs && outputs[row][output_count] != 0) abort();
    }
    return digest;
}
