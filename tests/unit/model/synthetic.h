// GGUF files of seeded random weights, without a tokenizer.
#pragma once

#include "formats/weight_type.h"

#define MIXED_TYPES WEIGHT_TYPE_COUNT // each matrix takes the next GGUF type that fits its width

typedef struct {
    const char *name, *architecture;
    int layers, hidden, ffn, vocabulary;
    int query_heads, kv_heads, head_size, rotated;
    int delta_key_heads, delta_value_heads; // for qwen35
    bool tied_head;
} SyntheticShape;

// Q4_K gets a Q6_K head, as in published files. With `share_bytes`, matrices of one shape overlap in the file, so that
// a full-size model is written in seconds.
void synthetic_write(const char *path, const SyntheticShape *shape, WeightType type, bool share_bytes);

typedef struct {
    SyntheticShape stack;   // its architecture is "dflash", or "qwen35" for an MTP layer, whose shape is the model's
    int block_size, window; // a window applies to all layers but the last of a first-version drafter
    int selector_rank;      // 0 for the first version
    int tap_count;          // spread over the model's layers
} SyntheticDrafter;

void synthetic_write_drafter(const char *path, const SyntheticShape *model, const SyntheticDrafter *drafter,
                             WeightType type, bool share_bytes);
