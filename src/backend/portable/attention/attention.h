// Paged attention, as Attention in operations.h describes it.
//
// Keys fall into segments by absolute position. Within a segment a query runs a softmax over one batch of keys at a
// time, with f16 weights and f32 sums, and the segments' sums are merged in order. Two schedules make the same merges.
// In a split pass segments run side by side and a second kernel merges them. In a chained pass a workgroup takes one
// segment after another and merges as it goes. So a row has the same bits in any step.
#pragma once

#include "backend/kv_codec.h"
#include "backend/operations.h"
#include "backend/portable/driver.h"
#include "backend/portable/kernels/attention/arguments.h"
#include "backend/portable/span_tables.h"

enum { ATTENTION_ARITHMETIC_VERSION = 1 };

typedef struct {
    Address rows;        // f32 [row][head][dimension]
    Address norm_weight; // 0 for no norm
    float epsilon;
} AttentionInput;

typedef struct {
    uint32_t query_heads, kv_heads, head_size; // there are no query heads in a layer that only stores
    float scale;
    bool gated, sees_ahead, sees_whole_images;
    uint32_t window; // 0 for none

    KvType kv_type;        // of this layer, so f16 for a drafter's or one with a window
    bool in_window_pages;  // a drafter's layers are not, even with a window
    uint32_t layer_offset; // in a page, where each layer takes attention_layer_bytes

    AttentionInput queries, keys, values; // the rows of keys and values are 0 in a layer that stores nothing
    Address frequencies;
    uint32_t pair_count;
    bool adjacent_pairs;
    float magnitude;
    RopeAxes axes;
    Address blocks;       // that an indexer has chosen
    uint32_t most_blocks; // 0 if the layer attends to all keys
    Address output;       // an operand, whose padding is left as it is
} AttentionLayer;

// One buffer may serve all layers, if it has the greatest of their sizes. It may hold any bytes.
typedef struct {
    Address address;
    uint32_t max_rows, max_positions;
} AttentionScratch;

bool portable_attention_check(const AttentionLayer *layer, Error *error);
size_t attention_layer_bytes(KvType kv_type, uint32_t kv_heads, uint32_t head_size);
size_t portable_attention_scratch_bytes(const AttentionLayer *layer, uint32_t max_rows, uint32_t max_positions);

uint32_t attention_axis_flags(RopeAxes axes);
AttentionPrepareArguments attention_prepare_arguments(const SpanTables *step, const AttentionLayer *layer,
                                                      Address prepared, uint32_t query_lines);

void launch_attention(GpuCommands *commands, const SpanTables *step, const AttentionLayer *layer,
                      const AttentionScratch *scratch);

// Sets f32 weights [position] as Step.key_weights has them, or unless `is_first` raises them to that. It follows the
// layer's launch_attention and a barrier, in a step of one row.
void launch_key_weights(GpuCommands *commands, const SpanTables *step, const AttentionLayer *layer,
                        const AttentionScratch *scratch, bool is_first, Address weights);
