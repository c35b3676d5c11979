// The models that a server offers, and which of them are in memory. From pool_start on it belongs to the socket thread;
// loads, unloads and downloads run on the loop's workers.
//
//   DOWNLOADING --> UNLOADED --> LOADING --> LOADED --> UNLOADING --> UNLOADED
//                                   +--(the load fails)--> UNLOADED
//
// Invariants:
// 1. At most one load or unload is under way, at most one download, and at most one scan of the library.
// 2. A model has its `chat` only in LOADED, and a `share` only from the start of its load to the end of its unload.
// 3. `users` counts a model's granted claims and `waiters` those in the pool's `claims`. Only a model without users is
//    unloaded.
// 4. Models with one path and one `load_key` have the first of them as their `host`, and the others are its profiles.
//    A profile stays UNLOADED and demands no memory: claims on it go to its host. Every other model is its own host.
#pragma once

#include "pool/configuration.h"
#include "pool/library/library.h"
#include "pool/model_files.h"
#include "pool/shares.h"
#include "pool/tally.h"

#include <pthread.h>
#include <sys/queue.h>
#include <uv.h>

enum { POOL_MODELS_MAX = 256, MODEL_ID_SIZE = 256 };

typedef enum { MODEL_DOWNLOADING, MODEL_UNLOADED, MODEL_LOADING, MODEL_LOADED, MODEL_UNLOADING } ModelState;

// A user's hold on a model, which is not unloaded while any is granted. `{0}` holds nothing.
typedef struct Claim {
    enum { CLAIM_NONE, CLAIM_WAITING, CLAIM_GRANTED, CLAIM_REFUSED } state;
    struct PoolModel *model;
    Error refusal;
    TAILQ_ENTRY(Claim) in_line;
} Claim;

typedef struct PoolModel {
    char id[MODEL_ID_SIZE];
    char *path; // NULL until it is downloaded, and so are `info`, `estimate` and `files`
    int64_t added_at;
    bool is_optional; // the settings file or the library offers it, and the server can start without it
    bool is_of_library;
    bool is_gone; // its files were deleted. It is never freed, since the records of replies point to its id
    char library_name[MODEL_ID_SIZE]; // where that is not its id; else empty
    ModelFiles files;
    ModelInfo info;
    ModelSizes estimate;
    ModelRules rules;
    Arena rules_arena;
    ShareDemand demand;           // follows from the three above
    ShareDemand demand_on_gpu;    // the same, if an encoder may not move to the CPU
    SamplingChoices own_sampling; // that came with it from the library
    Profile profile;              // that of its rules, over the above
    struct PoolModel *host;

    ModelState state;
    bool is_leaving; // it takes no new users, and is unloaded after its last
    ChatModel *chat; // while it is loaded
    double share;    // of the memory, from the start of its load to the end of its unload
    int users, waiters;
    double last_used;
    double keep_alive; // seconds that a client has asked for since its load, or INFINITY; NAN if none has
    _Atomic size_t loaded_bytes;
    Error failure; // of its last download or load
    Claim first_load;
    ModelTally tally;
} PoolModel;

// The one load or unload that is under way.
typedef struct {
    PoolModel *model; // NULL if there is none
    uv_work_t work;
    LoadOrder order;
    ChatModel *chat;
    Error error;
} ModelChange;

typedef struct {
    char file[128];
    uint64_t done_bytes, total_bytes;
} DownloadProgress;

// The one download that is under way.
typedef struct {
    PoolModel *model; // NULL if there is none
    uv_work_t work;
    _Atomic bool is_cancelled;
    pthread_mutex_t lock; // guards `progress`
    DownloadProgress progress;
    Arena arena; // the rest is the worker's
    const char *path;
    ModelInfo info;
    ModelSizes estimate;
    ModelFiles files;
    Error error;
} ModelDownload;

// The one scan of the library that is under way, if `ended` is less than `wanted`.
typedef struct {
    uint64_t ended, wanted; // counts of scans
    uv_work_t work;
    Buffer known; // Key items, for the models of the last scan as they were then; this and the rest are the worker's
    Library library;
    Buffer examined;
    bool has_failed;
} LibraryScan;

typedef struct {
    Configuration configuration;
    MemoryLimits limits; // with the host's default filled in
    DeviceFacts device;  // the first
    Store *store;        // may be NULL
    LibraryFolders library_folders;
    bool offers_library;

    PoolModel *models[POOL_MODELS_MAX];
    size_t model_count;
    PoolModel *lone;            // the model of a server that was asked for only one
    TAILQ_HEAD(, Claim) claims; // that wait, oldest first
    ModelChange change;
    ModelDownload download;
    LibraryScan scan;
    uv_async_t *wake;
    _Atomic bool rules_are_stale; // any thread may set it; the next tick reads them again
} ModelPool;

static inline const Profile *pool_profile(const PoolModel *model) {
    return &model->profile;
}

static inline bool pool_is_offered(const PoolModel *model) {
    return model->path && !model->is_gone;
}

// Only then may its path change.
static inline bool pool_is_at_rest(const PoolModel *model) {
    return model->state == MODEL_UNLOADED && !model->waiters;
}
