// Passes text on until a stop string. The stop that begins first wins; of two that begin together, the shorter.
#pragma once

#include "base/arena.h"
#include "base/buffer.h"

typedef struct {
    Arena arena;
    struct StopMatcher *matchers;
    size_t count;
    Buffer held; // from `released` on, text that may belong to a stop
    size_t released;
    int found; // the best stop so far, or -1
    size_t found_at;
    bool stopped;
} StopFilter;

// Stops that are empty or not UTF-8 never match. Free the filter even if this fails for lack of memory.
bool stop_filter_init(StopFilter *filter, const Str *stops, size_t count);
void stop_filter_free(StopFilter *filter);

// Each returns the text that is now known to come before any stop, valid until the next call.
Str stop_filter_add(StopFilter *filter, Str text);
Str stop_filter_end_run(StopFilter *filter); // no stop spans this point
