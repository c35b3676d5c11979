// Matrix matmuls, and the kernels that feed them from the residual stream.
//
// One arithmetic, whichever kernel runs: weights and inputs are f16, and an output is one chain of tensor-core steps
// of 16 columns, in order, in f32. Only MATMUL_ADD cuts the chain, into slices that its matrix's shape decides; they
// are added to the residual in order.
#pragma once

#include "backend/cuda/launch.h"
#include "backend/cuda/weights/packing.h"

enum {
    GEMV_ROWS_MAX = 16,
    SLICES_MAX = 4,
    STRIP_TILES = 4, // of outputs, which a warpgroup multiplies together
    PENDING_ROW_SCALE = -1,
    ROW_CAPACITY_UNIT = 128, // kernels read operands in whole tiles of rows
};

// A normed input. The operand holds x * weight, and the matmul multiplies by 1 / rms(x) at its end, so that whoever
// writes part of x can stage that part without seeing the rest.
typedef struct {
    Rows operand;
    const float *weight; // NULL: no norm
    float epsilon;
    float *squares; // [row][square_stride]: sums of x^2 over each 16 columns, then zeros
    int square_stride;
    float *row_scales; // [row]: 1 / rms(x); from stage_residual; add_shares leaves PENDING_ROW_SCALE
    bool applies_silu; // in place of all that, the operand is the SiLU of x. Only matmul_gemv stages so
} Staging;

typedef enum {
    MATMUL_PLAIN, // each part's output = matrix * input + bias
    MATMUL_GATED, // gated = activation(first part's) * (second part's, or with one part the factors, or 1)
    MATMUL_ADD,   // the one part's output += matrix * input
    MATMUL_GELU,  // gated = GELU(the one part's matrix * input + bias), by erf unless that is the `activation`; no gemv
} MatmulKind;

typedef struct {
    Matrix matrix;
    const float *bias; // may be NULL
    float *output;     // [row][matrix.outputs]
} MatmulPart;

typedef struct {
    MatmulKind kind;
    int row_count, part_count;
    MatmulPart parts[PROJECTION_PARTS_MAX];
    Rows input; // zero from its width to the end of the last record
    Rows gated;
    Activation activation;
    const float *factors; // [row][factor_stride]
    int factor_stride;
    bool replaces; // MATMUL_ADD adds to zeros, and not to what the output held
    // Where the input came from. For MATMUL_ADD, where matmul_gemv or add_shares stages the sum, if `operand.data` is
    // set.
    Staging staging;
    int records, slice_records, slice_count;
    // Scratch of the kernels for many rows. The counters and flags are zero between kernels.
    int *next_slices; // [tile of rows][tile of outputs]: the slice that may add next, in the portable kernel
    float *shares;    // [slice - 1][row][output]: what the slices after the first leave for add_shares
    float *carries;   // [block][warp]: the sums of a chain that the next block goes on with; may be NULL
    int *carry_flags; // [block][warp]
} Matmul;

PORTABLE_INLINE int tile_count(const Matrix *matrix) {
    return CEIL_DIV(matrix->outputs, TILE_OUTPUTS);
}

PORTABLE_INLINE int strip_count(const Matrix *matrix) {
    return CEIL_DIV(tile_count(matrix), STRIP_TILES);
}

// The parts that write outputs of their own.
PORTABLE_INLINE int output_part_count(const Matmul *matmul) {
    return matmul->kind == MATMUL_GATED ? 1 : matmul->part_count;
}

// Over the inputs, for each output.
PORTABLE_INLINE int pass_count(const Matmul *matmul) {
    return matmul->kind == MATMUL_GATED ? matmul->part_count : 1;
}

// Blocks that start before the last kernel has ended pile up wherever there is room. No two with this much shared
// memory fit on a multiprocessor.
PORTABLE_INLINE int lone_block_bytes(const Launch *launch) {
    return launch->dependent_launch ? launch->shared_bytes_max / 2 : 0;
}

LAUNCHER matmul_gemm_portable(const Launch *launch, const Matmul *matmul);

LAUNCHER embed_tokens(const Launch *launch, const DeviceStep *step, const Matrix *table, const Rows *residual);

// With `samples_only`, row i of the staging is the row of sample i.
LAUNCHER stage_residual(const Launch *launch, const DeviceStep *step, const Rows *residual, const Staging *staging,
                        bool samples_only);

// Adds a matmul's shares to its output in order, and stages the sum if `staging.operand.data` is set.
LAUNCHER add_shares(const Launch *launch, const Matmul *matmul);

// Fails if the device has no code that it can run. Says whether that code is sm_90a's.
LAUNCHER probe_kernels(bool *hopper);
