// Drafts by lookup: where the last few tokens have occurred before, in the conversation or in an earlier reply, what
// followed them may again.
#pragma once

#include "engine/speculative/draft_policy.h"
#include "engine/speculative/earlier_replies.h"

// `{0}` is empty. A table that forgets: each slot keeps the latest position whose preceding tokens hash to it.
typedef struct {
    int32_t *slots;
    size_t slot_count;
    int indexed;
    const EarlierReplies *earlier; // may be NULL
    Key scope;
    // Where the last long repeat had got to, when the job had this many tokens. After a change, or a line's number that
    // the reply leaves out, a copy most often goes on near there.
    TokenPlace copied;
    int copied_at;
} Repeats;

typedef struct {
    DraftSource source;
    int count; // 0 if there is no repeat
    int32_t tokens[COPY_DRAFTS_MAX];
} Repeat;

bool repeats_create(Repeats *repeats, int prompt_count, const EarlierReplies *earlier,
                    Key scope); // false without memory
void repeats_free(Repeats *repeats);

// `tokens` only ever grows. The second does the first too.
void repeats_index(Repeats *repeats, const int32_t *tokens, int count);
void repeats_find(Repeats *repeats, const int32_t *tokens, int count, Repeat *repeat);
