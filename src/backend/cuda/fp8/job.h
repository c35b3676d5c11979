// What the kernels of the FP8 arithmetic are given.
//
// One arithmetic, whichever kernel runs. Weights and inputs are E4M3 codes, with a scale for each block of 128 columns.
// The tensor cores find a block's dot in four steps of 32 columns, from zero, and then, in f32 and in column order:
//
//     total = fma(dot, the input's scale * the weights' scale, total)
//
// A line is a block's codes for one row or output. Its eight pieces of 16 bytes are permuted by XOR with the line's
// number % 8, so any run of lines is one plain copy away from the tensor cores' swizzled tile in shared memory.
//
// A BF16 matrix and its input have lines of 64 columns, and so twice the blocks. All else is the same.
#pragma once

#include "backend/cuda/launch.h"
#include "backend/fp8_scaling.h"

enum {
    FP8_BF16_BLOCK = FP8_BLOCK / 2, // columns
    FP8_TILE = FP8_STRIP / 2,       // outputs whose lines lie together
    FP8_FEW_ROWS_MAX = 64,          // that fp8_gemv takes
    FP8_FEW_ROWS_UNIT = 8,          // it needs an input whose capacity is the row count, rounded up to this
    FP8_CAPACITY_UNIT = 256         // fp8_gemm reads whole tiles of rows
};

typedef struct {
    int outputs;                // a multiple of FP8_OUTPUT_UNIT
    const uint8_t *codes;       // lines [tile][block][FP8_TILE] of whole strips, with zeros past the matrix's edges
    const float *block_scales;  // [strip][block]
    const float *output_scales; // NULL, or a last factor for each output of whole strips
    int blocks;
    bool is_bf16;
} Fp8Weights;

// The output that a strip's line holds. In this order, a thread of fp8_gemm gets four neighbours.
PORTABLE_INLINE int fp8_line_output(int line) {
    return line / 16 * 16 + line % 8 / 2 * 4 + line % 16 / 8 * 2 + line % 2;
}

// Each block of a row is scaled so that its largest value is 448, the largest code.
typedef struct {
    uint8_t *codes; // lines [block][capacity]
    float *scales;  // [block][capacity]
    int capacity;
} Fp8Rows;

typedef enum {
    FP8_PLAIN, // each part's output = weights * input + bias
    FP8_ADD,   // the one part's output += weights * input
    FP8_GATED, // gated = activation(the first part's) * (the second part's, or with one part the factors, or 1)
} Fp8Kind;

typedef struct {
    Fp8Weights weights;
    const float *bias; // may be NULL
    float *output;     // [row][weights.outputs]
} Fp8Part;

typedef struct {
    Fp8Kind kind;
    int row_count, part_count;
    Fp8Part parts[PROJECTION_PARTS_MAX]; // any in BF16 come first
    Fp8Rows input, bf16_input;
    Activation activation;
    const float *factors; // [row][factor_stride]
    int factor_stride;
    Rows gated;
    Fp8Rows rounded; // if it has codes, fp8_gemm writes here what fp8_round_operand would make of `gated`, in its place
} Fp8Matmul;

// The parts that write outputs of their own.
PORTABLE_INLINE int fp8_output_parts(const Fp8Matmul *matmul) {
    return matmul->kind == FP8_GATED ? 1 : matmul->part_count;
}

// Whether each output takes a gate's line and an up's.
PORTABLE_INLINE bool fp8_is_paired(const Fp8Matmul *matmul) {
    return matmul->part_count > fp8_output_parts(matmul);
}

// rounded = norm(residual).
typedef struct {
    Rows residual;
    const float *weight; // NULL: no norm
    float epsilon;
    Fp8Rows rounded;
    Fp8Rows bf16; // if it has codes, the same rows go here too. Its blocks' scales are all the norm's 1 / rms
} Fp8Norm;

LAUNCHER fp8_round_residual(const Launch *launch, const Fp8Norm *norm, int row_count);
LAUNCHER fp8_round_operand(const Launch *launch, const Rows *operand, const Fp8Rows *rounded, int row_count);

LAUNCHER fp8_gemv(const Launch *launch, const Fp8Matmul *matmul);
LAUNCHER fp8_gemm(const Launch *launch, const Fp8Matmul *matmul);
