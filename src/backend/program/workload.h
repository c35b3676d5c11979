// What a back end is prepared for: a model's programs, the state that their ops declare, and the largest step.
//
// Invariants of a workload whose programs were all added without a failure:
// 1. Every op's shapes fit, and it reads no rows that its program has not written or has since consumed.
// 2. All ops with one kind of state agree on its shape, so a slab is an array of like layers.
// 3. In each program, the ops that keep one kind of state are numbered from 0, in order. So the n-th drafter's layer of
//    the main program and the n-th of the draft program share their keys and values.
// 4. The ops stay in place and unchanged while the back end lives, so it may point into them.
#pragma once

#include "backend/program/ops.h"
#include "base/arena.h"

typedef struct Program {
    const Op *ops;
    int count; // 0 if the model has no such program
} Program;

typedef struct {
    // The caller sets these, before it adds the programs.
    int max_rows, max_spans, max_samples; // of one step
    int max_positions;
    int max_projector_rows;    // of a tower's PROGRAM_PROJECTOR, which has fewer than max_rows
    bool weighs_keys;          // steps may ask for key weights
    size_t expert_cache_bytes; // for all the experts that stream, on each part that has any

    Program programs[PROGRAM_COUNT];

    // The rest follows from the programs.
    int attention_layers, kv_heads, head_size; // of the layers that store keys and values in the pages
    struct {
        int layers, kv_heads, head_size; // of those that store them in the window pages
        int size;                        // 0 if there are none
    } window;
    int delta_layers, delta_key_heads, delta_value_heads; // of the recurrent layers, which are all of one kind
    MambaShape mamba;                                     // all 0 unless that is Mamba-2
    int index_layers;
    int weighed_heads;                    // the query heads of a layer if the workload weighs keys, or else 0
    size_t state_bytes[STATE_KIND_COUNT]; // as in OpState, over all layers

    // A drafter keeps its KV at the end of each page, and its ring at the end of each state. The bytes before them are
    // laid out as they are with no drafter, and hold the same bits.
    struct {
        int attention_layers, kv_heads, head_size;
        int ring_width; // 0 for no ring
        int index_layers;
    } drafter;
} Workload;

// Records a forward pass in the arena, and adds it as workload_add does.
bool workload_record(Workload *workload, ProgramKind kind, Forward *forward, const void *model, Arena *arena,
                     Error *error);

// Makes the ops one of the workload's programs: checks them, numbers their layers, and adds the state that they
// declare.
bool workload_add(Workload *workload, ProgramKind kind, Op *ops, int count, Error *error);

// A digest of the state that the main program declares for the model itself, layer by layer. It is the same with and
// without a drafter. Stored caches are keyed by it, so it must not change for a given model.
uint64_t workload_state_digest(const Workload *workload);

static inline int workload_step_rows(const Workload *workload, ProgramKind kind) {
    return kind == PROGRAM_PROJECTOR ? workload->max_projector_rows : workload->max_rows;
}

// How many rows of a step these must hold: fewer than max_rows if only a projector uses them.
int workload_row_capacity(const Workload *workload, const Rows *rows);

// The main program ends in its sample.
static inline int step_first_op(const Step *step, const Program *program) {
    return step->is_head_only ? program->count - 1 : 0;
}

// The ops that a step runs, from step_first_op on.
static inline const Program *workload_program(const Workload *workload, const Step *step) {
    return step->stage ? step->stage : &workload->programs[step->program];
}
