// The portable back end's own type, and the handles that it gives out.
#pragma once

#include "backend/gpu/gpu_backend.h"
#include "backend/portable/attention/attention.h"
#include "backend/portable/attention/index.h"
#include "backend/portable/backend/disk_experts.h"
#include "backend/portable/delta/delta_rule.h"
#include "backend/portable/mamba/mamba.h"
#include "backend/portable/moe/moe.h"
#include "backend/portable/streams/streams.h"

struct Matrix {
    MATRIX_SHAPE;
    PortableMatrix packed;
};

struct Vector {
    VECTOR_SHAPE;
    Address values;
};

// ROWS_OPERAND rows are an operand of kernels/layout.h, and the others are f32 [row][width].
struct Rows {
    ROWS_SHAPE;
    GpuMemory memory; // once the back end is prepared, as is the count of rows that it has room for
    int capacity;
    Rows *next;
};

struct Experts {
    EXPERTS_SHAPE;
    bool has_shared_gate;
    PortableMoe moe;           // as far as the weights decide it
    StreamedLayer *streamed;   // NULL unless they stream from pinned memory
    const StoredLayer *stored; // NULL unless they stream from disk
};

// An op's parameters as its launcher takes them. The launchers of the other ops need nothing but the op.
typedef union {
    AttentionLayer attention;
    DeltaLayer delta;
    MambaLayer mamba;
    IndexArguments index;
    NgramArguments ngrams;
    struct {
        PortableMoe layer;
        StreamUse use; // if the experts stream
    } moe;
} Lowered;

typedef struct {
    GpuBackend backend;
    MatmulMethod method;
    bool compiles_ahead;
    Rows *rows;
    DiskExperts disk;

    // Once it is prepared:
    Lowered *programs[PROGRAM_COUNT]; // each has one for each op
    Address codebooks;
    GpuMemory scratch;  // for one op at a time, since a barrier follows each
    size_t ring_offset; // in a state
} Portable;

static inline Address vector_address(const Vector *vector) {
    return vector ? vector->values : 0;
}

static inline Address rows_address(const Rows *rows) {
    return rows ? rows->memory.address : 0;
}

// A matmul's scratch begins with its normed input, as an operand.
static inline size_t normed_input_bytes(const Rows *input) {
    return portable_operand_bytes((uint32_t)input->capacity, (uint32_t)input->width);
}

// The columns that a sum's norms take at a time.
static inline int row_sum_run(const RowSum *sum) {
    for (size_t i = 0; i < COUNT_OF(sum->terms); i++)
        if (sum->terms[i].input && sum->terms[i].norm.weight && sum->terms[i].norm_width)
            return sum->terms[i].norm_width;
    return sum->output->width;
}
