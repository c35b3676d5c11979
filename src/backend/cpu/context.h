// The CPU back end's own types, shared by its ops.
#pragma once

#include "backend/backend.h"
#include "backend/cpu/pool.h"
#include "backend/cpu/region.h"
#include "backend/cpu/simd/kernels.h"
#include "backend/disk/stream.h"

#include <string.h>

struct Vector {
    VECTOR_SHAPE;
    float *values;
    float *taps; // of a convolution: the values as [tap][channel]
};

struct Rows {
    ROWS_SHAPE;
    ptrdiff_t stride;
    float *values;
    struct Rows *older;
};

struct Slab {
    size_t size;
    void *bytes;
};

// The most that any op of the programs needs, in bytes.
typedef struct {
    size_t operands; // of the matmuls that run together
    size_t logits;
    size_t shared;  // any other memory that an op's threads share
    size_t private; // to each thread
} Needs;

static inline Needs needs_of_both(Needs a, Needs b) {
    return (Needs){MAX(a.operands, b.operands), MAX(a.logits, b.logits), MAX(a.shared, b.shared),
                   MAX(a.private, b.private)};
}

typedef struct {
    int begin, end;
} RowRange;

// The matmuls between a program's last op of another kind and its sample. Only the sample reads what they write.
typedef struct {
    const Op *ops;
    int count;
    RowRange rows, done; // of the last whole step, and those of them that these ops have run on
} Tail;

typedef struct {
    Backend backend;
    const Kernels *kernels;
    Pool *pool;
    int thread_count;
    ReadPattern reads;
    KvType kv_type;
    size_t memory_limit, slab_bytes;

    Region weights, activations;
    Region sparse; // scratch of which most steps touch little
    Rows *newest_rows;

    // Of the experts that stream.
    ExpertFiles expert_files;
    Stream *stream;

    Workload workload;
    Needs needs;
    uint8_t *operands, *shared, *private;
    int *row_spans;       // [row of the step]
    int *span_first_rows; // [span]

    // Of the step just run.
    Rows logits; // [sample]
    int *sample_rows;
    const Rows *features;
    Tail tail;
} Cpu;

typedef struct {
    Cpu *cpu;
    const Step *step;
    RowRange matmul_rows; // all of the step's, except in its tail
    bool failed;
    Error *error;
} CpuPass;

typedef struct {
    const CpuPass *pass;
    const void *operation;
} RowWork;

// The items are the step's rows, and the context is a RowWork.
static inline void for_each_row(const CpuPass *pass, PoolWork *work, const void *operation) {
    pool_run(pass->cpu->pool, pass->step->row_count, work, &(RowWork){pass, operation});
}

static inline size_t padded_bytes(int width) {
    return ROUND_UP((size_t)width, STRIP) * sizeof(float);
}

// An odd number of cache lines, so that a column spreads over all of a cache's sets.
static inline ptrdiff_t row_stride(int width) {
    return ROUND_UP((ptrdiff_t)width, PANEL_OUTPUTS_MAX) + STRIP;
}

static inline float *row_at(const Rows *rows, int row) {
    return rows->values + row * rows->stride;
}

static inline void *private_scratch(const Cpu *cpu, int thread) {
    return cpu->private + (size_t)thread * cpu->needs.private;
}

// Norms read the padding, where an earlier step may have left a NaN.
static inline void clear_padding(const Rows *rows, int row) {
    memset(row_at(rows, row) + rows->width, 0, (size_t)(rows->stride - rows->width) * sizeof(float));
}

// Returns `normed`, or `values` if there is no norm to apply.
static inline const float *apply_norm(const Cpu *cpu, Norm norm, const float *values, int count, float *normed) {
    if (!norm.weight) return values;
    cpu->kernels->normalize(values, norm.weight->values, norm.epsilon, count, normed);
    return normed;
}

// A row of the step, within its span.
typedef struct {
    const Span *span;
    int index;
} SpanRow;

static inline ImageRow image_row_at(const Span *span, int index) {
    return span->image_rows ? span->image_rows[index] : (ImageRow){0};
}

static inline SpanRow locate_row(const CpuPass *pass, int row) {
    int span = pass->cpu->row_spans[row];
    return (SpanRow){&pass->step->spans[span], row - pass->cpu->span_first_rows[span]};
}

// Where the model's part of a slab ends, or the drafter's.
static inline size_t cpu_part_end(const Cpu *cpu, SlabKind kind, bool of_drafter) {
    const BackendTable *table = cpu->backend.table;
    return table->slab_bytes(&cpu->backend, kind) - (of_drafter ? 0 : table->slab_drafter_bytes(&cpu->backend, kind));
}

// Puts a row's slot into the ring at `offset` of each state that it is among the last rows of.
static inline void cpu_store_in_rings(SpanRow at, size_t offset, const float *slot, size_t slot_bytes) {
    offset += (size_t)((at.span->first_position + at.index) % RING_POSITIONS) * slot_bytes;
    for (int i = 0; i <= at.span->snapshot_count; i++) {
        InlineSnapshot snapshot =
            i < at.span->snapshot_count ? at.span->snapshots[i] : (InlineSnapshot){at.span->row_count, at.span->state};
        if (at.index < snapshot.row_count && snapshot.row_count - at.index <= RING_POSITIONS)
            memcpy((char *)snapshot.state->bytes + offset, slot, slot_bytes);
    }
}
