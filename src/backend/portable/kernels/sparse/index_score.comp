// Scores blocks for a window of rows. A thread takes a block, and keeps its key for the rows of one span. A head's dot
// product is four chains.
#include "backend/portable/kernels/prelude.h"

#include "backend/portable/kernels/sparse/arguments.h"
#include "backend/portable/kernels/spans.h"

#define ROW_QUADS (INDEX_QUERY_HEADS * INDEX_QUADS)
#define OCTETS (INDEX_QUADS / 2u)
#define PAGE_BLOCKS (PAGE_KEYS / BLOCK_KEYS)

struct Shared {
    vec4 queries[INDEX_WINDOW_ROWS * ROW_QUADS];
};

KERNEL_BEGIN(IndexArguments, Shared)

struct Key {
    uvec4 octets[OCTETS];
};

float score(Key key, uint first_quad) {
    vec4 sums[INDEX_QUERY_HEADS];
    UNROLL for (uint head = 0u; head < INDEX_QUERY_HEADS; head++) sums[head] = vec4(0.0f);
    UNROLL for (uint i = 0u; i < OCTETS; i++) {
        vec4 low = vec4_from_halves(key.octets[i].x, key.octets[i].y), high = vec4_from_halves(key.octets[i].z, key.octets[i].w);
        UNROLL for (uint head = 0u; head < INDEX_QUERY_HEADS; head++) {
            uint at = first_quad + head * INDEX_QUADS + 2u * i;
            sums[head] = fma(high, group.queries[at + 1u], fma(low, group.queries[at], sums[head]));
        }
    }
    float total = 0.0f;
    UNROLL for (uint head = 0u; head < INDEX_QUERY_HEADS; head++) total += max((sums[head].x + sums[head].y) + (sums[head].z + sums[head].w), 0.0f);
    return total;
}

void run() {
    uint window = args.first_row + group_id.y * INDEX_WINDOW_ROWS, window_end = min(window + INDEX_WINDOW_ROWS, args.end_row);
    for (uint i = thread_index; i < (window_end - window) * ROW_QUADS; i += THREADS) group.queries[i] = load_vec4(args.queries, window * ROW_QUADS + i);
    group_barrier();
    NO_UNROLL for (uint first = window; first < window_end;) {
        Span span = load_span(args.spans, load_row(args.rows, first).span);
        uint end = min(span.first_row + span.row_count, window_end);
        uint whole = (span.first_position + end - span.first_row) / BLOCK_KEYS;
        NO_UNROLL for (uint block = group_id.x * THREADS + thread_index; block < whole && whole > args.most; block += args.stripes * THREADS) {
            Address keys = load_address(span.pages, block / PAGE_BLOCKS) + Address(args.page_offset);
            Key key;
            UNROLL for (uint i = 0u; i < OCTETS; i++) key.octets[i] = load_uvec4(keys, i * PAGE_BLOCKS + block % PAGE_BLOCKS);
            // Without its sign, even a NaN's bits order above zero's, so a choice always finds enough blocks.
            NO_UNROLL for (uint row = first; row < end; row++)
                store_uint(args.scores, (row - args.first_row) * args.score_stride + block, bits_from_float(score(key, (row - window) * ROW_QUADS)) & 0x7fffffffu);
        }
        first = end;
    }
}

KERNEL_END
