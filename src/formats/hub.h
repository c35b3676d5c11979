// Finds a MODEL argument on disk, downloading it into the Hugging Face cache if it names a hub repository.
#pragma once

#include "base/arena.h"

typedef struct {
    // Called as a download advances; may be NULL.
    void (*on_progress)(void *context, const char *file_name, uint64_t done_bytes, uint64_t total_bytes);
    void *context;
    const _Atomic bool *is_cancelled; // ends a download when its next bytes arrive; may be NULL
    bool check_for_update;            // ask the hub even if the cache has a whole copy
} HubOptions;

// `model` is a file, a folder or owner/name[:quant]. Returns a path for checkpoint_open, in `arena`.
const char *hub_resolve(Arena *arena, const char *model, const HubOptions *options, Error *error);
