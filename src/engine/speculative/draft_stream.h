// What one reply has to draft from, and how often each source has been right for it.
#pragma once

#include "engine/speculative/repeats.h"

// `{0}` has not begun.
typedef struct {
    bool has_begun;
    Acceptance acceptance[SOURCE_COUNT];
    Repeats repeats; // without slots, it finds none
    Repeat repeat;   // that was found for this round
} DraftStream;

// `recent` are the estimates of the replies before it.
void draft_stream_begin(DraftStream *stream, const Acceptance recent[SOURCE_COUNT]);

// Looks for a repeat, and tells the policy the chances. `limit` is the most drafts that the round has room for.
DraftChoice draft_stream_offer(DraftStream *stream, const int32_t *tokens, int count, bool has_drafter, int limit);

// After a round that drafted as `choice` says. `first_token` is the first that it made.
void draft_stream_observe(DraftStream *stream, DraftChoice choice, int kept, int32_t first_token);
