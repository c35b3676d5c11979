// GGUF files of seeded random weights.
#pragma once

#include "formats/gguf.h"
#include "formats/weight_type.h"

// Each matrix takes the next type that fits its width: from F32 to Q6_K, or of the five that published mixes use most.
#define MIXED_TYPES WEIGHT_TYPE_COUNT
#define PUBLISHED_MIX (WEIGHT_TYPE_COUNT + 1)

typedef struct {
    const char *name, *architecture;
    int layers, hidden, ffn, vocabulary;
    int query_heads, kv_heads, head_size, rotated;
    int delta_key_heads, delta_value_heads; // for qwen35 and qwen3next
    bool tied_head;
    struct {
        int count, chosen, width; // qwen35moe has a shared expert of that width too
    } experts;
    struct {
        int period; // every such layer has no window, and the heads above
        int window, kv_heads, head_size;
        int shared_kv_layers, per_layer_width;
        bool keys_are_values, doubles_ffn;
    } gemma;
    struct {
        const char *pattern; // a letter for each layer: M for Mamba-2, * for attention, - for dense and E for experts
        int heads, head_size, groups, state_size;
    } nemotron; // its shared expert is twice as wide as the others
    struct {
        int rank, budget; // of the streams' mixers, and of the indexer in tokens
        int ngram_heads, ngram_width;
    } flash;
    int markov_rank; // of a drafter's stack: DSpark's, or 0
    // The scores of the nth expert from the last are times n to the minus this, so that a few are chosen most.
    float router_skew;
} SyntheticShape;

// A published shape, such as "27B", "35B-A3B" or "gemma-31B", or a small one for tests, such as "small-moe". NULL if
// there is none of that name.
const SyntheticShape *synthetic_shape(const char *name);

// Q4_K gets a Q6_K head, as in published files. With `share_bytes`, matrices of one shape overlap in the file, so that
// a full-size model is written in seconds. With 128 experts or more, a token outweighs its context, so that routers
// spread tokens evenly.
void synthetic_write(const char *path, const SyntheticShape *shape, WeightType type, bool share_bytes);

// With another file's byte-level tokenizer and chat template, so that it can be served. The others have none.
void synthetic_write_with_tokenizer(const char *path, SyntheticShape shape, WeightType type, const Gguf *source);

typedef struct {
    const char *projector; // "idefics3", "qwen3vl_merger", "gemma4v" or "gemma4uv"
    int layers, width, ffn, heads;
    int image_side, merged_side; // a patch has 16 pixels a side
    int output_width;
    bool clamps; // as Gemma's small variants do; the others standardize
} SyntheticTower;

void synthetic_write_tower(const char *path, const SyntheticTower *tower, WeightType type); // an mmproj file

typedef struct {
    SyntheticShape stack;   // "dflash" or "gemma4-assistant", or another for an MTP layer, whose shape is the model's
    int block_size, window; // a window applies to all layers but the last of a first-version drafter
    int selector_rank;      // 0 for the first version
    int tap_count;          // spread over the model's layers
} SyntheticDrafter;

void synthetic_write_drafter(const char *path, const SyntheticShape *model, const SyntheticDrafter *drafter,
                             WeightType type, bool share_bytes);
