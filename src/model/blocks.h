// The blocks that several families share. Layers run one at a time, so they share their activations too.
#pragma once

#include "model/loader.h"

// A family's own type begins with this one.
typedef struct Trunk {
    const Matrix *embedding;
    Rows *residual;
    Head head;
    Attention attention; // what the attention layers have in common
    Rows *ffn_hidden;
    const struct Drafter *drafter; // may be NULL
} Trunk;

typedef struct {
    Projection input;
    Attention attention;
    const Matrix *output;
} AttentionBlock;

typedef struct {
    GatedProjection input;
    const Matrix *output;
} FeedForwardBlock;

Trunk load_trunk(Loader *loader, bool gates_attention);

// What all of a model's attention layers have in common.
Attention load_shared_attention(Loader *loader, bool gated);

// These read the layer that the loader has entered.
Norm load_input_norm(Loader *loader);
AttentionBlock load_attention_block(Loader *loader, const Attention *shared, bool norms_heads);
FeedForwardBlock load_feed_forward_block(Loader *loader, const char *gguf_norm_name, Rows *hidden);

// Adds a part to a projection of the residual stream.
void load_projection_part(Loader *loader, Projection *projection, TensorName name, int outputs, Rows *output);
