// An op, or a piece of one, with its kernels' arguments as far as they do not depend on the step.
#pragma once

#include "backend/cuda/fp8/calls.h"
#include "backend/cuda/int8/plan.h"
#include "backend/cuda/moe/moe.h"
#include "backend/cuda/rows/mixer.h"

typedef struct {
    Mixer ops;
    const struct Instruction *last;
} MixerRun;

// An op whose kernel takes its parameters as they are needs nothing here but the op.
typedef struct Instruction {
    const Op *op;
    struct Instruction *next;             // NULL after the last
    const Rows *residual;                 // that a matmul, a sum, a layer norm or a MoE block stages or adds to
    bool is_scaled;                       // a matmul stages them as row_sum.h says, though no sum writes them
    bool only_stages;                     // for the next instruction, which is the op's matmul
    const Int8Call *int8;                 // NULL unless the op has integer weights in that arithmetic
    const Fp8Call *fp8;                   // likewise, for FP8 weights
    const MixerRun *mixer;                // NULL unless a mixer of streams begins here, or after this write
    const struct Instruction *gates_read; // the next one, if that reads streams through this matmul's gates
    union {
        Matmul matmul; // also of a sample; complete but for its row count, its scratch and the logits
        MoeCall moe;
    };
} Instruction;
