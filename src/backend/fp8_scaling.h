// Which matrices the FP8 arithmetic multiplies. It scales a dot of 128 columns for 128 outputs at once, and each
// output once more at its end, so a checkpoint's scales must fit one of those two.
#pragma once

#include "formats/tensor.h"

enum {
    FP8_BLOCK = 128, // columns
    FP8_STRIP = 128, // outputs
    FP8_OUTPUT_UNIT = 16,
};

typedef enum {
    FP8_UNFIT,
    FP8_BY_BLOCK,
    FP8_BY_OUTPUT,
    // A narrow part of a projection, which checkpoints leave in BF16. It would keep a kernel of its own long and nearly
    // idle, so the FP8 kernels take it along, and multiply it by rows in BF16.
    FP8_BESIDE_AS_BF16,
} Fp8Scaling;

static inline int64_t fp8_scale_row(const Tensor *tensor, int64_t row) {
    return (tensor->storage.skipped_rows + (tensor->whole ? tensor->chosen_rows[row] : row)) /
           tensor->storage.block_rows;
}

static inline Fp8Scaling fp8_scaling(const Tensor *tensor) {
    if (!tensor->is_layer_projection || tensor->rows % FP8_OUTPUT_UNIT) return FP8_UNFIT;
    if (tensor->type == WEIGHT_BF16 && tensor->is_projection_part && tensor->rows <= FP8_STRIP)
        return FP8_BESIDE_AS_BF16;
    if (tensor->type != WEIGHT_FP8 || !tensor->storage.kind) return FP8_UNFIT;
    bool spans_row = tensor->storage.block_columns >= tensor->columns;
    bool fits_blocks = spans_row || tensor->storage.block_columns % FP8_BLOCK == 0;
    for (int64_t row = 1; fits_blocks && row < tensor->rows; row++)
        fits_blocks = row % FP8_STRIP == 0 || fp8_scale_row(tensor, row) == fp8_scale_row(tensor, row - 1);
    return fits_blocks ? FP8_BY_BLOCK : spans_row ? FP8_BY_OUTPUT : FP8_UNFIT;
}
