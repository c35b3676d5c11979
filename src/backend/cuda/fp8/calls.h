// Lowers the ops that have FP8 matrices, from the program alone, and launches them.
#pragma once

#include "backend/cuda/fp8/weights.h"
#include "backend/cuda/piece.h"
#include "backend/gpu/gpu_backend.h"

// All calls share one place for each kind of input.
typedef struct {
    Fp8Rows rows;
    int blocks; // the most that a call needs
} Fp8Buffer;

// What the FP8 arithmetic keeps in a back end.
typedef struct {
    bool is_on;
    Fp8Buffer residuals, bf16_residuals, operands;
} Fp8;

typedef struct Fp8Call {
    const Op *op; // with only its FP8 matrices
    // A gated projection whose result only the next op reads rounds it too, where fp8_gemm runs. Both are marked.
    bool rounds_for_next, is_rounded_before;
} Fp8Call;

// Replaces the piece of each op that has FP8 matrices. `pieces` has one for each op of the program.
bool fp8_plan(Fp8 *fp8, Arena *arena, const Program *program, Piece *pieces, Error *error);

// After all programs are planned.
bool fp8_allocate(Fp8 *fp8, GpuBackend *backend, Error *error);

cudaError_t fp8_launch(const Launch *launch, const Fp8 *fp8, const Fp8Call *call, int row_count);
