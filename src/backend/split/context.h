// The split back end's own types.
#pragma once

#include "backend/backend.h"
#include "base/arena.h"

enum { MAIN_PART = 0 };

// Stands for a Matrix or for Experts.
typedef struct {
    union {
        MatrixShape matrix;
        ExpertsShape experts;
    } shape;
    const void *real;
    int part;
} SplitWeights;

// Vectors and rows are made on each part that turns out to use them.
typedef struct {
    VECTOR_SHAPE;
    const float *values; // until the back end is prepared
    const Vector *on[PARTS_MAX];
} SplitVector;

typedef struct {
    ROWS_SHAPE;
    struct Split *split;
    Rows *on[PARTS_MAX];
    float *host;      // [row][width], if they pass between parts
    unsigned holders; // a bit for each part that has their newest values, at the op that is being partitioned
} SplitRows;

typedef struct SplitPart {
    Backend *backend;
    int index;
    bool streams;
    Workload workload;
    size_t slab_bytes[SLAB_JOURNAL + 1];

    // The step, in the part's own slabs.
    Step step;
    Span *spans;
    InlineSnapshot *snapshots; // [span][INLINE_SNAPSHOTS_MAX]
    Slab **page_tables;        // [span][pages, window pages][page]
} SplitPart;

typedef struct Split {
    Backend base;
    Backend *backends[PARTS_MAX];
    SplitPart parts[PARTS_MAX];
    int chosen_part;
    Arena arena;
    Arena vector_values;
    Workload workload;
    int row_count;
    int keepers[STATE_KIND_COUNT]; // the part with the last layer so far that keeps each kind
} Split;
