// The sizes that follow from a Mamba-2 layer's shape. They are the same on every back end.
#pragma once

#include "backend/operations.h"

// The kernels take these units, which divide the shapes of all published models.
enum {
    MAMBA_HEADS_UNIT = 4,
    MAMBA_HEAD_SIZE_UNIT = 16,
    MAMBA_GROUP_WIDTH_UNIT = 32,
    MAMBA_CHANNEL_UNIT = 128, // of all heads together, and of a state's size
    MAMBA_STATE_SIZE_MAX = 256,
};

// Of z, of x and of the output.
static inline int mamba_width(MambaShape shape) {
    return shape.heads * shape.head_size;
}

// x, B and C, which the convolution takes.
static inline int mamba_channels(MambaShape shape) {
    return mamba_width(shape) + 2 * shape.groups * shape.state_size;
}

static inline int mamba_input_width(MambaShape shape) {
    return mamba_width(shape) + mamba_channels(shape) + shape.heads;
}

// A layer's state is its heads' matrices, and then the channels' last inputs.
static inline size_t mamba_matrix_floats(MambaShape shape) {
    return (size_t)mamba_width(shape) * (size_t)shape.state_size;
}

static inline size_t mamba_state_floats(MambaShape shape) {
    return mamba_matrix_floats(shape) + (size_t)mamba_channels(shape) * (DELTA_CONV_WIDTH - 1);
}

// A layer's journal is a ring of RING_POSITIONS records, each a tentative row's [x | B | C | dt].
static inline size_t mamba_record_floats(MambaShape shape) {
    return (size_t)mamba_channels(shape) + (size_t)ROUND_UP(shape.heads, 16);
}

// On a GPU the convolution leaves a mixed row, [x | B | C] and then four floats for each head: the step, the decay and
// two unused. The scan replaces x by y. Before each span's rows there is room for those that it folds in.
static inline size_t mamba_mixed_floats(MambaShape shape) {
    return (size_t)mamba_channels(shape) + 4 * (size_t)shape.heads;
}

static inline size_t mamba_mixed_bytes(MambaShape shape, int max_rows, int max_spans) {
    return sizeof(float) * mamba_mixed_floats(shape) * (size_t)(max_rows + max_spans * TENTATIVE_ROWS_MAX);
}
