// What is known of a model and its drafter before any weight is read.
#pragma once

#include "backend/backend.h"
#include "formats/quantize.h"

enum { LAYERS_MAX = 512 };

// A model of any purpose but the first is an encoder: it reads each input whole, and generates nothing.
typedef enum { PURPOSE_CHAT, PURPOSE_EMBEDDING, PURPOSE_RERANKING } ModelPurpose;

typedef enum { TOWER_NONE, TOWER_SMOLVLM, TOWER_QWEN, TOWER_GEMMA4 } TowerKind;

typedef enum {
    DRAFTER_NONE,
    DRAFTER_MTP,    // a draft step takes one row, the newest token, and samples the next
    DRAFTER_DFLASH, // a draft step takes the newest token and mask tokens, and ranks candidates for each mask
} DrafterKind;

enum { SELECTOR_RANK_MAX = 1024, DRAFT_CANDIDATES_MAX = 256 };

typedef struct {
    DrafterKind kind;
    const char *name;        // such as "MTP", "DFlash2" or "DSpark"
    int width;               // the most tokens that it drafts in a round
    bool reads_models_kv;    // and has none, so each step of a round stands where the model's last row did
    bool drafts_from_anchor; // the newest token's row gives the first draft, and each mask's the one after its own
    int32_t mask_token;
    int candidates;       // that DFlash ranks for each row
    bool rescores;        // them, by model_rescore_drafts
    int feature_count;    // of a row, for model_rescore_drafts; 0 if it has no selector
    bool has_common_head; // and so a PROGRAM_DRAFT_COMMON
    size_t weight_bytes;  // on the back end
    size_t host_bytes, kv_bytes_per_token, ring_bytes;
    char signature[640]; // as ModelInfo's, but whole only in a loaded model, since values may decide it
} DrafterInfo;

// Stretches a model's positions beyond those that it was trained on. `{0}` leaves them as they are.
typedef struct {
    float factor;
    int original_context; // that the factor multiplies; 0 for what the model's files say
} Yarn;

// The sampling that a model's makers recommend.
typedef struct {
    float temperature, top_p, min_p, repeat_penalty;
    int top_k;
    struct {
        float temperature, top_p;
    } without_thinking; // these two instead, for a reply that begins after its thought or has none
} ModelSampling;

typedef struct {
    size_t weight_bytes;
    size_t moe_bytes;       // of those: the router, the shared expert and the routed ones
    size_t expert_bytes;    // of those: the routed ones
    size_t spillable_bytes; // of its weights: the integer matrices but the routed experts
    bool keeps_slab;        // all do but those that share KV, or are only a feed-forward block
    SlabKind slab_kind;
} LayerInfo;

typedef struct {
    const char *family; // such as "qwen3.5" or "llama"
    ModelPurpose purpose;
    int vocabulary, hidden_size, context, layers;
    int attention_layers, query_heads, kv_heads, head_size; // of the layers that store keys and values in the pages
    struct {
        int layers, kv_heads, head_size; // of those that store them in the window pages
        int size;                        // in tokens; 0 if there are none
        size_t bytes_per_token;
    } window;
    int shared_kv_layers; // that read another layer's keys and values
    struct {
        int layers;           // 0 in a dense model
        int count, chosen;    // in each of those layers
        size_t bytes;         // of all routed experts; part of weight_bytes
        size_t largest_bytes; // of one
        bool are_converted;   // as they load, so that they cannot be read from their files later
    } experts;
    int widest_operand; // of the rows between two matmuls, such as a feed-forward block's
    int delta_layers, delta_key_heads, delta_value_heads; // of the recurrent layers
    MambaShape mamba;                                     // all 0 unless those are Mamba-2's
    int streams;                                          // residual ones, if there are several; or else 0
    struct {
        int seen_tokens;        // the most that a token chooses to attend to; 0 if it attends to all
        size_t bytes_per_token; // part of kv_bytes_per_token
    } index;
    struct {
        size_t stored_bytes; // of the table, which stays on disk and is no part of the weights
        size_t held_bytes;   // on the host, for the rows that are fetched ahead
    } ngrams;
    uint64_t parameters;
    size_t weight_bytes;                  // as stored, of the tensors that are loaded
    size_t type_bytes[WEIGHT_TYPE_COUNT]; // the same, by type
    size_t table_bytes;                   // of those: the integer matrices that are only looked up
    size_t spillable_bytes;               // and the other integer matrices, but the routed experts
    bool has_fp8_projections;             // that the FP8 arithmetic can multiply
    Quantization quantization;            // if any matrix was quantized as it loaded; sizes are those of the results
    size_t kv_bytes_per_token, state_bytes;
    ModelSampling sampling;
    char signature[512];    // all but the tensors that decides the model's numbers
    bool has_mtp;           // in its own checkpoint
    TowerKind tower;        // whose rows it can take
    bool sees_whole_images; // an image's rows attend to each other
    DrafterInfo drafter;
    const char *published_drafter; // the hub name of one that was made for this model and is not in use, or NULL
    LayerInfo each_layer[LAYERS_MAX];
    struct {
        const char *pooling;                  // "mean", "first" or "last"
        size_t row_bytes;                     // of one row's activations
        size_t span_bytes, device_span_bytes; // that each input of a step takes beside its rows, on the CPU and a GPU
        size_t host_bytes;                    // of the tables that are not on the back end
    } encoder;
    int last_cut; // this layer and those after it must be on one device
} ModelInfo;
