// The indexer's arguments and layouts, for both C and the kernels.
#ifndef PORTABLE_SPARSE_ARGUMENTS_H
#define PORTABLE_SPARSE_ARGUMENTS_H

#include "backend/portable/kernels/attention/arguments.h"

// In a page, an indexer's keys are f16 [octet of dimensions][block][8], so that a thread for each block reads along.
#define INDEX_QUERY_HEADS 4u
#define INDEX_QUADS 32u // of a head
#define INDEX_SLOT_QUADS 33u
#define INDEX_WINDOW_ROWS 8u // that a workgroup scores with the keys that it holds

// A turn is the rows from `first_row` to `end_row`, whose scores fit the scratch.
SHARED_STRUCT(IndexArguments) {
    Address rows, spans;
    Address queries, keys; // f32; the queries are normed and rotated in place
    Address query_norm, key_norm, frequencies;
    Address slots;  // [row], as a ring holds them
    Address scores; // [row of the turn][score_stride]
    Address blocks;
    float query_epsilon, key_epsilon, magnitude;
    uint32_t pair_count, flags; // attention's, for the axes
    uint32_t page_offset, ring_offset;
    uint32_t most, score_stride;
    uint32_t first_row, end_row;
    uint32_t stripes; // workgroups that share a row's blocks
};

SHARED_STRUCT(SparseSpanArguments) {
    Address rows, spans, blocks;
    Address results;
    uint32_t most, row_count;
};

#endif
