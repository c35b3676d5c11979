// What the two kinds of recurrent layer share: their slabs, their convolution, and the order of a span's rows.
//
// A layer's state is each head's matrix, followed by the last inputs of each DELTA_HEAD_SIZE channels. Its journal is a
// ring of records, each a row's channels and then its gates. A span is taken in three stretches: the accepted rows from
// the journal, its own sure rows, and its tentative rows, which advance only a copy of the state.
#pragma once

#include "backend/cpu/context.h"

typedef struct Recurrent Recurrent;

struct Recurrent {
    const CpuPass *pass;
    int layer;

    Rows channels;             // which the convolution overwrites
    const Vector *taps, *bias; // the latter may be NULL
    int key_heads;             // of the delta rule, whose queries and keys are normed; or 0

    int heads;
    ptrdiff_t matrix_floats; // of one head
    int gate_count;
    Rows gates[2]; // [heads] each

    // Advances a head's matrix over up to DELTA_ROWS_MAX rows of `channels` from `first_row` on, whose gates are
    // [row][gate]. Rows that are only folded in have a `scratch` for their results, which nobody reads.
    void (*advance)(const Recurrent *layer, int head, float *matrix, const Rows *channels, int first_row, int row_count,
                    const float *gates, float *scratch);
    const void *op;
};

void cpu_recur(const Recurrent *layer);
Needs cpu_recurrent_needs(const Cpu *cpu, int channel_count, size_t matrix_floats);

size_t cpu_state_bytes(const Workload *workload); // without the drafter's ring
size_t cpu_journal_bytes(const Workload *workload);
