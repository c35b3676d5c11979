// A mixture of experts as its kernels see it, and their launchers.
//
// One arithmetic, whichever kernels run. A score is a chain of tensor-core steps over each segment of columns; the
// segments of a slice are added in order, and then the slices. An expert's matmuls are those of matmul.h, each in one
// chain, and its result is rounded as an operand is. A row's results are added slot by slot.
#pragma once

#include "backend/cuda/matmul/matmul.h"
#include "backend/cuda/moe/experts.h"

enum {
    SLICE_SEGMENTS = 8,
    SLICE_COLUMNS = SLICE_SEGMENTS * SEGMENT_COLUMNS,
    SLOTS_MAX = CHOSEN_EXPERTS_MAX + 1,
};

// A row has a slot for each chosen expert, from the highest score down, and then one for the shared expert. Layers use
// this one after another.
typedef struct {
    uint16_t *inputs;  // f16 [row][width], normed, and scaled as an operand
    float *squares;    // [row][slice]: the sum of the input's squares
    float *scores;     // [row][slice][router_stride], before the row's scale
    float *weights;    // [row][slot]
    uint16_t *gated;   // f16 [row][slot][the expert's width in whole tiles]
    uint16_t *results; // f16 [row][slot][width]
    int *members;      // [expert][row_count]: the row * SLOTS_MAX + slot of each who chose it, in any order
    int *counters;     // [expert] of members, and then those below; routing zeroes them
} MoeScratch;

enum {
    TAKEN_COUNTER = EXPERTS_MAX, // of the items or tickets that blocks have taken
    GATED_COUNTERS,              // [expert, and then the shared one] of the parts of `gated` that are done
    MOE_COUNTERS = GATED_COUNTERS + EXPERTS_MAX + 1,
};

typedef struct {
    Matrix parts[2][EXPERT_PARTS]; // of the first routed expert, and of the shared one
    size_t expert_bytes;
    const ptrdiff_t *shifts; // [expert] from the first, if they stream
    int count, chosen, slots, width, row_count;
    const RouterBlock *router;
    int router_stride, score_slices;
    bool has_shared_gate, renormalizes;
    struct MoeNorm {
        const float *weight; // may be NULL
        float epsilon;
    } norm, router_norm;
    const float *expert_scales, *choice_bias; // may be NULL
    Activation activation;
    const float *input;
    float *output; // where this is the input, it is added to
    MoeScratch scratch;
    Staging staging; // where moe_gemv stages the output for the next matmul, if `operand.data` is set
} MoeJob;

// Of `gated`, up to this slot; MoeJob.slots gives a whole row's.
PORTABLE_INLINE int gated_columns(const MoeJob *job, int slot) {
    int shared = slot > job->chosen ? tile_count(&job->parts[1][EXPERT_GATE]) : 0;
    return (MIN(slot, job->chosen) * tile_count(&job->parts[0][EXPERT_GATE]) + shared) * TILE_OUTPUTS;
}

PORTABLE_INLINE int largest_record_bytes(const MoeJob *job) {
    int bytes = 0;
    for (int part = 0; part < EXPERT_PARTS; part++)
        bytes = MAX(bytes, MAX(job->parts[0][part].record_bytes, job->parts[1][part].record_bytes));
    return bytes;
}

// Leaves the scores and the squares.
LAUNCHER moe_route(const Launch *launch, const MoeJob *job);

// Leaves the inputs, the weights, and each expert's members.
LAUNCHER choose_experts(const Launch *launch, const MoeJob *job);

#ifdef __cplusplus
extern "C"
#endif
    bool moe_gemv_fits(const Launch *launch, const MoeJob *job);

// All that follows moe_route, with each row and slot on its own.
LAUNCHER moe_gemv(const Launch *launch, const MoeJob *job);

// All that follows choose_experts, with the members of each expert together.
LAUNCHER moe_grouped(const Launch *launch, const MoeJob *job);
