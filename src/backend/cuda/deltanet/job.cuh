// Where the delta rule's inputs lie: in the step's rows, in the journal, or in the state.
//
// Positions fall into chunks of CHUNK. A state holds the matrices as they stood at the start of its open chunk, and the
// raw inputs from there on. A layer's part of it is, in f32:
//
//     matrices        [value head], each in the order of Cells
//     queries         [key head][position % HISTORY]
//     keys, values    [head][KEPT_ROWS], from HISTORY rows before the open chunk
//     gates           [value head][CHUNK] of (a, b)
//
// A journal is [layer][position % RING_POSITIONS] of a tentative row's inputs: f32 { qkv, [value head] of (a, b) }.
// Rows count from a span's first, so those in the journal and in the state are negative.
#pragma once

#include "backend/cuda/deltanet/recurrent.cuh"
#include "backend/program/open_chunk.h"

constexpr int HEAD = DELTA_HEAD_SIZE, HEAD_QUADS = HEAD / 4;
constexpr int CHUNK = DELTA_CHUNK_ROWS, WINDOW = HISTORY + CHUNK, KEPT_ROWS = WINDOW - 1;
// Up to so many rows a block does all of a head's work. A span that is alone leaves room for the scan to pay sooner.
constexpr int SHORT_SPAN_ROWS = 32, LONE_SHORT_SPAN_ROWS = 16;

enum Part { QUERY, KEY, VALUE, PART_COUNT };

struct Heads {
    int key, value;
};

struct GateSources {
    const float *a, *b;
};

// The rows of its chunk that lie before a row.
__device__ __forceinline__ int rows_open_at(const DeviceSpan &span, int row) {
    return (unsigned)(span.first_position + row) % CHUNK;
}

// The row at which the matrices in the span's state stand.
__device__ __forceinline__ int first_chunk_start(const DeviceSpan &span) {
    return -span.unfolded_count - rows_open_at(span, -span.unfolded_count);
}

// Before the first chunk has ended they are zeros, whatever the state holds.
__device__ __forceinline__ bool has_matrices(const DeviceSpan &span) {
    return span.first_position - span.unfolded_count >= CHUNK;
}

struct DeltaJob {
    int key_heads, value_heads;
    int ratio;                           // the value heads of a key head, its members
    int key_head_stride, member_stride;  // among the value heads
    size_t state_offset, journal_offset; // of the layer, in float4
    const float4 *convolution, *norm_weight;
    const float *decay_rate, *decay_bias;
    float epsilon;
    bool gates_by_sigmoid;
    const float4 *qkv, *z;
    const float *a, *b;
    Rows output;
    unsigned *history_readers;          // [span][key head], zero between kernels
    const float4 *zeros;                // a head of them
    int *chunk_readers;                 // [chunk][key head] that have yet to fetch it; zero until it is prepared
    struct KeyTile *tiles;              // of long spans: [chunk][key head]
    struct ChunkWeights *chunk_weights; // [chunk][value head]

    __host__ __device__ int row_quads() const {
        return (2 * key_heads + value_heads) * HEAD_QUADS;
    }

    __host__ __device__ int journal_row_quads() const {
        return row_quads() + ROUND_UP(value_heads, 16) / 2;
    }

    __host__ __device__ int kept_rows_offset(int index) const {
        return (value_heads * HEAD + key_heads * HISTORY + index * KEPT_ROWS) * HEAD_QUADS;
    }

    __host__ __device__ int state_quads() const {
        return kept_rows_offset(key_heads + value_heads) + value_heads * CHUNK / 2;
    }

    __device__ Heads heads(int key_head, int member) const {
        return {key_head, key_head * key_head_stride + member * member_stride};
    }

    // Where a part starts in a row of qkv.
    __device__ int first_quad(Heads heads, int part) const {
        return (part * key_heads + (part == VALUE ? heads.value : heads.key)) * HEAD_QUADS;
    }

    __device__ float4 *matrix(void *state, int head) const {
        return (float4 *)state + state_offset + head * HEAD * HEAD_QUADS;
    }

    __device__ float4 *kept_rows(void *state, Heads heads, int part) const {
        if (part == QUERY) return matrix(state, value_heads) + heads.key * HISTORY * HEAD_QUADS;
        return matrix(state, 0) + kept_rows_offset(part == KEY ? heads.key : key_heads + heads.value);
    }

    // Where a state whose open chunk starts at row `start` keeps a row.
    __device__ float4 *kept_row(const DeviceSpan &span, void *state, int start, int row, Heads heads, int part) const {
        int slot = part == QUERY ? (unsigned)(span.first_position + row) % HISTORY : row - start + HISTORY;
        return kept_rows(state, heads, part) + slot * HEAD_QUADS;
    }

    __device__ float2 *kept_gates(void *state, int head) const {
        return (float2 *)(matrix(state, 0) + kept_rows_offset(key_heads + value_heads)) + head * CHUNK;
    }

    __device__ float4 *journal_row(const DeviceSpan &span, int row) const {
        unsigned position = span.first_position + row;
        return (float4 *)span.journal + journal_offset + position % RING_POSITIONS * journal_row_quads();
    }

    __device__ float2 *journal_gates(const DeviceSpan &span, int row) const {
        return (float2 *)(journal_row(span, row) + row_quads());
    }

    __device__ const float4 *own_row(const DeviceSpan &span, int row, Heads heads, int part) const {
        return qkv + ((span.first_row + row) * row_quads() + first_quad(heads, part));
    }

    // Rows that are not there count as zeros. No result needs the queries from further back than HISTORY.
    __device__ const float4 *raw_row(const DeviceSpan &span, int row, Heads heads, int part) const {
        if (row >= span.row_count || row < -span.first_position || (part == QUERY && row < -HISTORY)) return zeros;
        if (row >= 0) return own_row(span, row, heads, part);
        if (row >= -span.unfolded_count) return journal_row(span, row) + first_quad(heads, part);
        return kept_row(span, span.state, first_chunk_start(span), row, heads, part);
    }

    __device__ GateSources gate_sources(const DeviceSpan &span, int row, int head) const {
        int index = (span.first_row + row) * value_heads + head;
        if (row >= 0 && row < span.row_count) return {a + index, b + index};
        const float2 *pair = row >= 0                      ? (const float2 *)zeros
                             : row >= -span.unfolded_count ? journal_gates(span, row) + head
                                                           : kept_gates(span.state, head) + rows_open_at(span, row);
        return {&pair->x, &pair->y};
    }

    __device__ float2 raw_gates(const DeviceSpan &span, int row, int head) const {
        GateSources sources = gate_sources(span, row, head);
        return {*sources.a, *sources.b};
    }

    // A quad for each channel.
    __device__ const float4 *taps(Heads heads, int part) const {
        return convolution + 4 * first_quad(heads, part);
    }

    __device__ const float4 *z_row(int step_row, int head) const {
        return z + (step_row * value_heads + head) * HEAD_QUADS;
    }

    // Where a row is kept for a stop: in the journal if it lies past it, and otherwise in its state, if at all. The row
    // is at most HISTORY before the stop's chunk. A query that a state has already stays where it is.
    __device__ float4 *row_target(const DeviceSpan &span, InlineSnapshot stop, int row, Heads heads, int part) const {
        if (row >= stop.row_count) return journal_row(span, row) + first_quad(heads, part);
        if (part == QUERY && row < max(stop.row_count - HISTORY, -span.unfolded_count)) return nullptr;
        return kept_row(span, stop.state, stop.row_count - rows_open_at(span, stop.row_count), row, heads, part);
    }

    __device__ float2 *gates_target(const DeviceSpan &span, InlineSnapshot stop, int row, int head) const {
        if (row >= stop.row_count) return journal_gates(span, row) + head;
        int t = row - stop.row_count + rows_open_at(span, stop.row_count);
        return t < 0 ? nullptr : kept_gates(stop.state, head) + t;
    }
};

__host__ __device__ inline int short_span_rows(const StepShape &shape) {
    return shape.span_count == 1 ? LONE_SHORT_SPAN_ROWS : SHORT_SPAN_ROWS;
}

// The most chunks that the long spans among so many rows can touch: each may reach back into two, and end within one.
constexpr int long_span_chunks(int rows, int spans) {
    static_assert(TENTATIVE_ROWS_MAX <= CHUNK);
    return rows / CHUNK + 3 * MIN(spans, rows / (LONE_SHORT_SPAN_ROWS + 1));
}

cudaError_t delta_short_spans_launch(const Launch *launch, const DeviceStep &step, const DeltaJob &job);
cudaError_t delta_long_spans_launch(const Launch *launch, const DeviceStep &step, const DeltaJob &job);
