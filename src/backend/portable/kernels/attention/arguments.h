// Attention's arguments, its segment rule and its layouts, for both C and the kernels.
#ifndef PORTABLE_ATTENTION_ARGUMENTS_H
#define PORTABLE_ATTENTION_ARGUMENTS_H

#include "backend/portable/kernels/arguments.h"

// A layer's part of a page is [KV head][keys, values] of blocks. A block is [position][dimension] of f16 or of codes,
// and codes are followed by an f16 scale for each position. Codes lie in chunks of 16 bytes: with n chunks a vector,
// chunk c has the octets of dimensions c, c + n and so on, so that neighbouring threads expand neighbouring octets.
// A q8 code is its level plus 128, and each four are in the order 0, 2, 1, 3.
#define PAGE_KEYS 64u
#define BLOCK_KEYS 4u // of a block that an indexer chooses
#define KV_BLOCK_BYTES(head_size, bits) (PAGE_KEYS * ((head_size) * (bits) / 8u + ((bits) == 16u ? 0u : 2u)))

// The segment rule, which decides the bits. The first 32 segments have 128 keys, the next 48 have 256, the next 96 have
// 512, and the rest have 1,024. A layer with a short window has segments of 256 throughout, since deep in a sequence
// few of the longest would cover it.
#define NO_WINDOW 0x40000000u
#define SEGMENT_KEYS_MAX(window) ((window) <= 4096u ? 256u : 1024u)
#define SEGMENT_OF(window, key) \
    ((window) <= 4096u ? (key) / 256u \
     : (key) < 4096u   ? (key) / 128u \
     : (key) < 16384u  ? (key) / 256u + 16u \
     : (key) < 65536u  ? (key) / 512u + 48u \
                       : (key) / 1024u + 112u)
#define SEGMENT_START(window, segment) \
    ((window) <= 4096u ? (segment) * 256u \
     : (segment) < 32u ? (segment) * 128u \
     : (segment) < 80u ? ((segment) - 16u) * 256u \
     : (segment) < 176u ? ((segment) - 48u) * 512u \
                       : ((segment) - 112u) * 1024u)

// The softmax advances by this many keys, whose f16 vectors fill at most half of the shared memory.
#define BATCH_KEYS(head_size) ((head_size) > 256u ? 16u : 32u)
#define WEIGHED_KEYS_REACH 6u

#define ATTENTION_IN_WINDOW_PAGES 1u
#define ATTENTION_SEES_AHEAD 2u
#define ATTENTION_GATED 4u
#define ATTENTION_ADJACENT_PAIRS 8u
#define ATTENTION_INTERLEAVED_AXES 16u
#define ATTENTION_HALVED_AXES 32u
#define ATTENTION_SEES_WHOLE_IMAGES 64u
#define ATTENTION_SPAN_A_ROW 128u // the spans are those of sparse_spans.comp

SHARED_STRUCT(AttentionPrepareArguments) {
    Address rows, spans;
    Address queries, keys, values;          // f32 [row][head][dimension]
    Address query_norm, key_norm, value_norm; // each may be 0
    Address frequencies;
    Address prepared; // f16 [KV head][query_lines][dimension], where a line is row * group_size + the head in its group
    float query_epsilon, key_epsilon, value_epsilon, magnitude;
    uint32_t pair_count, flags, layer_offset;
    uint32_t kv_heads, group_size, query_lines;
    uint32_t head_count; // the query heads, and then those of keys and values if the layer stores any
};

// Where a subgroup's sums are four tiles wide or more, each four tiles of a line are stored as runs of four floats, one
// from each tile, so that a lane moves 16 bytes at a time. The runs of the even columns come first.
#define RUN_OF_COLUMN(tile_n, column) ((column) % 2u * ((tile_n) / 2u) + (column) / 2u)

// A pass takes some segments, counted from the first that each span sees, of the spans that have from `least_rows` to
// `most_rows` rows.
//
// A line of `sums` is a head's weighted values, and that of `weightings` is (reference, total): weights are
// 2^(score - reference), and `total` is their sum. The first lines are the running merges, as [row][query head]. From
// `first_split_line` on come a split pass's results, as [segment][slot_count][query head].
SHARED_STRUCT(AttentionArguments) {
    Address rows, spans, prepared, sums, weightings;
    Address gates;   // f32 [row][query head][query, gate][dimension]
    Address results; // an operand, or the keys' weights
    float score_scale; // to powers of two
    uint32_t flags, layer_offset, window;
    uint32_t kv_heads, group_size, query_lines;
    uint32_t least_rows, most_rows;
    uint32_t first_segment, end_segment;
    uint32_t segment_stride; // among the segments of one workgroup
    uint32_t first_tile;     // when keys are weighed, the first key
    uint32_t first_split_line;
    uint32_t slot_count; // 0 in a chained pass
    uint32_t span_slots; // the slots that each span has, or 0 if each row of the step has one
    uint32_t keeps_weights; // of keys, from the layers before
};

#endif
