// How an engine is to be set up, and what it then says of itself.
#pragma once

#include "cache/store/store.h"
#include "engine/placement/placement_search.h"
#include "model/model.h"
#include "model/vision/image_layout.h"

typedef struct {
    const char *source;   // "auto" or NULL, "none", "lookup", "mtp", or a drafter as hub_resolve takes it
    int width;            // tokens a round; 0 to choose by measured gain and cost
    bool keeps_precision; // as in DrafterSource
} DraftOptions;

typedef struct {
    const char *scorer; // a model as hub_resolve takes it; NULL for exact prefill
    int threshold;      // new tokens, over which a prompt is thinned; 0 for the default
    float share;        // of its chunks, that are kept; 0 for the default
} SparseOptions;

typedef struct {
    bool is_off;        // the tower's room is left to the cache
    const char *mmproj; // the path of the tower's file; NULL for the one in the model's own files, or beside them
    int image_tokens;   // the most that one image is given; 0 for the tower's default
} VisionOptions;

typedef struct {
    BackendOptions backend;
    PlaceOptions place;
    DraftOptions draft;
    SparseOptions sparse;
    VisionOptions vision;
    Quantization quantization;
    Yarn yarn;
    int context;       // 0 for the model's own
    int prefill_chunk; // rows in a step; 0 for the back end's choice
    int parallel;      // jobs that run at once; 0 for the default
    MemoryLimits memory;
    bool previews_helpers;        // for an estimate alone: a drafter or scorer on the hub is not downloaded
    bool no_cache;                // keep nothing between jobs
    Store *store;                 // the cache's disk tier, which must outlive the engine; may be NULL
    const char *name;             // with a store: what its listing calls the model
    _Atomic size_t *loaded_bytes; // counts the stored bytes of the weights as they load; may be NULL
} EngineOptions;

enum {
    ENGINE_QUEUE_MAX = 256,    // jobs that wait
    ENGINE_BACKGROUND_MAX = 8, // of those
    ENGINE_PARALLEL_MAX = 64,
    ENGINE_CHUNK_MAX = 8192,
};

typedef struct {
    ModelInfo model;
    VisionInfo vision;
    Key tower_key; // names all that decides an image's rows, but for the image
    int context, prefill_chunk, parallel;
    const char *backend_description, *arithmetic_id;
    bool is_fp8; // the arithmetic, which is lossy
    KvType kv_type;
    bool drafts_by_lookup;
    MemoryPlan plan;
} EngineInfo;
