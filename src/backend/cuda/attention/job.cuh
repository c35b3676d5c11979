// What attention's kernels share: the segment rule, the layout of pages and scratch, and the lists of work.
#pragma once

#include "backend/cuda/matmul/operand.cuh"
#include "backend/cuda/warp.cuh"
#include "backend/kv_codec.h"

// The segment rule, which decides the bits. The first 2 * SEGMENTS_PER_LENGTH segments are the shortest; then the
// length doubles with every SEGMENTS_PER_LENGTH more, up to the longest.
constexpr int SEGMENT_SHORTEST = 256, SEGMENT_LONGEST = 2048, SEGMENTS_PER_LENGTH = 16;

PORTABLE_INLINE int segment_start(int segment) {
    int length = SEGMENT_SHORTEST;
    for (; length < SEGMENT_LONGEST && segment >= 2 * SEGMENTS_PER_LENGTH; length *= 2) segment -= SEGMENTS_PER_LENGTH;
    return segment * length;
}

PORTABLE_INLINE int segments_through(int position) {
    int earlier = 0;
    position /= SEGMENT_SHORTEST;
    for (int length = SEGMENT_SHORTEST; length < SEGMENT_LONGEST && position >= 2 * SEGMENTS_PER_LENGTH; length *= 2) {
        earlier += SEGMENTS_PER_LENGTH;
        position /= 2;
    }
    return earlier + position + 1;
}

// Queries, keys and values are f16 [dimension / 64][line][64], where a line's eight 16-byte pieces are permuted by
// XOR with line % 8: the tensor cores' swizzled tile. A page is [layer][KV head][keys, values] of such tiles,
// or of their codes.
constexpr int LINE_VALUES = 64, LINE_BYTES = 128, SWIZZLE_LINES = 8;
constexpr int PAGE_CHUNK_BYTES = PAGE_TOKENS * LINE_BYTES;

PORTABLE_INLINE int swizzled_offset(int line, int byte) {
    return line * LINE_BYTES + (byte ^ (line % SWIZZLE_LINES * 16));
}

// A span's queries for one KV head are numbered row * group + head in the group, and cut into tiles. An item is one
// tile against one segment; it is run once for each KV head.
struct alignas(16) Item {
    void *const *pages;       // from the segment's first
    int segment;              // of a chained item: how many of its tile come before it
    int first_key, key_count; // from the edge of a page to the last key that the tile sees
    int settled_pages;        // how many of them this step does not write
    int query_line, query_count;
    int query_origin; // query i of the tile stands at position (query_origin + i) / group
    int sum_line;
    int ahead;  // a position that every query sees up to, even if it stands before it
    int window; // a query sees no key this far behind it
};

// A short span is SPLIT: each segment leaves a sum of its own, and the last kernel merges them. A long one is CHAINED:
// each segment waits for the one before it and merges into a running total. Both make the same merges in one order.
enum Mode { SPLIT, CHAINED, MODE_COUNT };

struct alignas(16) WorkTotals {
    int items;
    unsigned keys; // of split items
};

struct WorkList {
    Item *items; // a chained item comes after the one that it waits for
    WorkTotals *totals;
    int *tickets; // the next (item, KV head) to be taken
    int tile_queries;
};

struct alignas(16) RowPlan {
    int query_line, sum_line; // of the row's first head in a group
    int sum_count, sum_stride;
};

// Weights are 2^(score - reference), and `total` is their sum.
struct alignas(8) Weighting {
    float reference, total;
};

struct AttentionJob {
    int kv_heads, group, head_size;
    float score_scale; // to powers of two
    bool in_window_pages;
    KvType kv_type;
    int tile_bytes;        // of a head's keys in a page, or its values
    size_t layer_offset;   // in a page
    int query_lines;       // of a KV head
    int sum_lines;         // of a KV head: first query_lines for running totals, then those of split spans
    char *queries;         // [KV head] tiles of query_lines
    float *sums;           // [KV head][sum_lines][head_size] of weighted values, in the order of sum_column()
    Weighting *weightings; // [KV head][sum_lines]
    int *merged_segments;  // [KV head][query_lines], kept at the first line of those that merge together
    const char *zeros;     // PAGE_CHUNK_BYTES
    RowPlan *rows;
    int *rows_after; // [query_lines] that each query sees beyond its own; NULL unless the layer sees whole images
    WorkList lists[MODE_COUNT];
    int sparse_parts; // 0, or in attention to chosen blocks the sums that each row leaves. There is then no plan
};

constexpr int SPARSE_SEGMENT_KEYS = 128, SPARSE_GROUP_MAX = 16;

__device__ __forceinline__ void *const *page_entry(const DeviceSpan &span, bool in_window_pages, int position) {
    int page = position / PAGE_TOKENS;
    return in_window_pages ? span.window_pages + (page - span.first_window_page) : span.pages + page;
}

// Each 16 columns of a sum are stored so that the four which one thread accumulates are adjacent.
PORTABLE_INLINE int sum_column(int index) {
    return (index & ~15) | (index & 2) << 2 | (index & 12) >> 1 | (index & 1);
}

// For what the planning kernel wrote, which is read without waiting for the kernels in between.
template <typename T> __device__ __forceinline__ T load_planned(const T *from) {
    union {
        int4 words[sizeof(T) / sizeof(int4)];
        T value;
    } copy;
#pragma unroll
    for (size_t i = 0; i < sizeof(T) / sizeof(int4); i++) copy.words[i] = __ldcg((const int4 *)from + i);
    return copy.value;
}

__device__ __forceinline__ RowPlan row_plan(const AttentionJob &job, int row) {
    if (!job.sparse_parts) return load_planned(job.rows + row);
    return {row * SPARSE_GROUP_MAX, row * job.sparse_parts * job.group, job.sparse_parts, job.group};
}

cudaError_t attention_sparse_launch(const Launch *launch, const DeviceStep &step, const AttentionJob &job,
                                    const Rows *blocks);

cudaError_t attention_plan_launch(const Launch *launch, const DeviceStep &step, const Attention *attention,
                                  const AttentionJob &job, int longest_split);

cudaError_t attention_weigh_keys(const Launch *launch, const DeviceStep &step, const AttentionJob &job, bool is_first);

constexpr int TILE_QUERIES_MAX = 128;
constexpr int hopper_tile_queries(Mode mode, int head_size) {
    return mode == SPLIT || head_size > 256 ? 64 : TILE_QUERIES_MAX;
}
cudaError_t attention_hopper_launch(const Launch *launch, const AttentionJob &job, Mode mode);

constexpr int portable_tile_queries(Mode mode, int head_size) {
    return mode == SPLIT ? 16 : head_size > 256 ? 32 : 64;
}
cudaError_t attention_portable_launch(const Launch *launch, const AttentionJob &job, Mode mode);
