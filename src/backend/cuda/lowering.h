// Lowers a workload's ops to instructions, and allocates the rows and the scratch that they need.
#pragma once

#include "backend/cuda/attention/attention.h"
#include "backend/cuda/instruction.h"
#include "backend/gpu/gpu_backend.h"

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
    void *chain_arrivals;
    ExpertMoves *expert_moves; // NULL unless experts stream
} Lowering;

// The rows get their memory from lowering_build.
Rows *lowering_add_rows(Lowering *lowering, RowsRole role, int width, Error *error);

bool lowering_build(Lowering *lowering, Error *error);
