// The blocks that several families share. Layers run one at a time, so they share their activations too.
#pragma once

#include "model/blocks/loader.h"

// A family's own type begins with this one.
typedef struct Trunk {
    const Matrix *embedding;
    Rows *residual;
    bool sees;
    bool scales_embedding;
    RowSum scale_embedding; // in `residual`
    Head head;
    Tensor head_weights;           // may be read only while the model loads
    Attention attention;           // what the attention layers without a window have in common
    Rows *ffn_hidden;              // NULL if no layer is dense
    const struct Streams *streams; // NULL, or what takes the place of `residual` between layers
    struct NgramTable *ngrams;     // may be NULL; the model closes it
    const struct Drafter *drafter; // may be NULL
} Trunk;

// Follows the embedding, before that is scaled.
static inline void trunk_place_images(const Trunk *trunk, Pass *pass) {
    if (trunk->sees) op_place_images(pass, trunk->residual);
}

// What a family's forward pass sees of a drafter. Each kind of drafter's own type begins with this one.
typedef struct Drafter {
    const Trunk *trunk;
    // Called in the model's pass after each of its layers, to keep the drafter's KV and ring up to date.
    void (*observe)(const struct Drafter *drafter, Pass *pass, int layer);
    Forward *forward;                // the draft step; takes the drafter as its model
    Tensor predecessors, successors; // DFlash2's selector or DSpark's Markov head, on the host
    const Matrix *common_head;       // as in drafters/common_head.h; may be NULL
} Drafter;

static inline void drafter_observe(const Drafter *drafter, Pass *pass, int layer) {
    if (drafter) drafter->observe(drafter, pass, layer);
}

typedef struct {
    Projection input;
    Attention attention;
    const Matrix *output;
} AttentionBlock;

// The part of an attention block that computes keys and values and stores them. It attends to nothing.
typedef struct {
    Projection input;
    Attention attention;
} StoreBlock;

StoreBlock store_block(const AttentionBlock *block, Norm norm); // of input that goes through `norm`

typedef struct {
    GatedProjection input;
    const Matrix *output;
    bool has_experts;
    Moe moe;
} FeedForwardBlock;

Trunk load_trunk(Loader *loader, bool gates_attention);
void trunk_scale_embedding(Trunk *trunk, float scale); // a drafter that borrows the embedding then scales it too

// What all of a model's attention layers without a window have in common, and what those with one have.
Attention load_shared_attention(Loader *loader, bool gated);
Attention load_window_attention(Loader *loader);

// With keys and no values, the keys' matmul serves as both. With queries alone, the layer reads another's KV.
typedef enum { PROJECTS_QUERIES = 1, PROJECTS_QUERIES_AND_KEYS, PROJECTS_ALL } AttentionInputs;

// These read the layer that the loader has entered.
Norm load_input_norm(Loader *loader);
AttentionBlock load_attention_block(Loader *loader, const Attention *shared, bool norms_heads);
AttentionBlock load_attention_weights(Loader *loader, const Attention *shared, AttentionInputs inputs,
                                      bool norms_heads);
FeedForwardBlock load_feed_forward_block(Loader *loader, const char *gguf_norm_name, bool has_experts, Rows *hidden);
FeedForwardBlock load_dense_block(Loader *loader, Norm norm, int width, Rows *hidden);

// Adds the block's result to the residual.
void feed_forward(Pass *pass, const FeedForwardBlock *block, Rows *residual);

// Adds a part to a projection of the residual stream.
void load_projection_part(Loader *loader, Projection *projection, TensorName name, int outputs, Rows *output);
