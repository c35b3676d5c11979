// A family is one file in model/families: its forward pass, the loading of what that needs, and its own settings.
#pragma once

#include "model/config/config.h"

struct Loader;
struct Trunk;

typedef enum { EXPERTS_NEVER, EXPERTS_REPLACE_FFN, EXPERTS_MAY_JOIN_FFN } ExpertUse;

// What transformers assumes of a family where its config.json is silent. A 0 leaves the key required, or with the
// default that most families share.
typedef struct {
    int vocabulary, context, query_heads, kv_heads, head_size;
    double rope_base, rotated_share;
    bool tied_head;
} JsonDefaults;

typedef struct Family {
    const char *name;           // begins the signature, so it never changes
    const char *model_types[3]; // in config.json, where they differ from the architecture
    const char *gguf_architecture;
    ExpertUse experts;
    bool may_have_mtp;             // Qwen3.5's kind of MTP layer
    const ModelSampling *sampling; // its makers' advice, for what the files do not say; NULL if there is none
    JsonDefaults defaults;
    TowerKind tower; // that its models may have. Its forward pass then calls trunk_place_images
    // Its signature, by which stored caches are keyed, is older than the digest of its ops' state, and so leaves that
    // out. A new family leaves this unset.
    bool signs_own_state;
    size_t own_config_size; // of Config.own

    // Each hook runs after the shared code of its stage, and may be NULL. The readers complete and correct the config,
    // and refuse what the forward pass cannot follow. They see counts that are not yet checked. `text` is the part of
    // config.json that describes the text model.
    bool (*read_json)(const Checkpoint *checkpoint, const Json *text, Config *config, Error *error);
    bool (*read_gguf)(const Checkpoint *checkpoint, Config *config, Error *error);
    bool (*check)(const Config *config, Error *error);
    void (*sign)(const Config *config, Signature *signature); // all in Config.own that decides a number

    // Returns what `forward` takes as its model, in the loader's arena. A failure is left in the loader.
    struct Trunk *(*load)(struct Loader *loader);
    Forward *forward;
} Family;
