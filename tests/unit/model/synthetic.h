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
