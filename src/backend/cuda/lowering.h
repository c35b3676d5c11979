// Lowers a workload's ops to instructions, each with its kernels' arguments as far as they do not depend on the step,
// and allocates the rows and the scratch that they need.
#pragma once

#include "backend/cuda/attention/attention.h"
#include "backend/cuda/fp8/calls.h"
#include "backend/cuda/int8/plan.h"
#include "backend/cuda/matmul/gemv_plan.h"
#include "backend/cuda/moe/moe.h"
#include "backend/gpu/gpu_backend.h"

// An op whose kernel takes its parameters as they are needs nothing here but the op.
typedef struct Instruction {
    const Op *op;
    struct Instruction *next; // NULL after the last
    const Rows *residual;     // that a matmul, a sum, a layer norm or a MoE block stages or adds to
    bool is_scaled;           // a matmul stages them as row_sum.h says, though no sum writes them
    bool only_stages;         // for the next instruction, which is the op's matmul
    const Int8Call *int8;     // NULL unless the op has integer weights in that arithmetic
    const Fp8Call *fp8;       // likewise, for FP8 weights
    union {
        Matmul matmul; // also of a sample; complete but for its row count, its scratch and the logits
        MoeCall moe;
    };
} Instruction;

// The whole back end.
typedef struct {
    GpuBackend backend;
    const Launch *launch;
    Int8 int8;
    Fp8 fp8;
    struct RowsLink *rows;
    Instruction *programs[PROGRAM_COUNT]; // each has one for each op, and any further ones of an op follow by `next`
    size_t ring_offset;                   // in a state
    SlabSizes slabs;
    void *next_slices, *shares, *carries, *carry_flags, *index_scratch;
    void *attention_scratch[ATTENTION_SCRATCHES];
    void *delta_scratch, *sample_scratch, *moe_scratch;
    void *span_scratch;
    GemvChain *chain; // while ops are encoded, the matmuls that await their launch
    void *chain_arrivals;
    ExpertMoves *expert_moves; // NULL unless experts stream
} Lowering;

// Whether it has a `matmul`. It may be NULL.
bool is_matmul(const Instruction *instruction);

// The rows get their memory from lowering_build.
Rows *lowering_add_rows(Lowering *lowering, RowsRole role, int width, Error *error);

bool lowering_build(Lowering *lowering, Error *error);
