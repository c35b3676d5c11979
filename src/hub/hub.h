// Finds a MODEL argument on disk, downloading it into the Hugging Face cache if it names a hub repository.
#pragma once

#include "base/arena.h"
#include "formats/checkpoint.h"

// Decides from a model's headers whether its weights are worth their download.
typedef struct {
    bool (*accepts)(void *context, const Checkpoint *preview, Error *error); // NULL takes any files
    void *context;
    bool (*wants_mmproj)(void *context, const Checkpoint *preview); // NULL leaves it on the hub
} HubCheck;

typedef struct {
    // Called as a download advances; may be NULL.
    void (*on_progress)(void *context, const char *file_name, uint64_t done_bytes, uint64_t total_bytes);
    void *context;
    HubCheck check;
    const _Atomic bool *is_cancelled; // ends a wait, or a download when its next bytes arrive; may be NULL
    bool check_for_update;            // ask the hub even if the cache has a whole copy
    bool uses_cache_alone;
    bool is_drafter; // the repository may hold the model too
} HubOptions;

// `model` is a file, a folder or a name as hub_name_of takes it. Returns a path for checkpoint_open, in `arena`.
const char *hub_resolve(Arena *arena, const char *model, const HubOptions *options, Error *error);

// Opens such a model, and downloads no weights: where they are missing, the result is a preview.
Checkpoint *hub_inspect(const char *model, const HubOptions *options, Error *error);
