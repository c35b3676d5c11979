// The latest replies of a model, for lookup to draft from. A reply is found only from its own scope, since drafts that
// are kept show in a request's timings.
#pragma once

#include "cache/store/store.h"

enum {
    EARLIER_TOKENS = 1 << 17, // of all replies together; the oldest give way
    EARLIER_REPLIES = 1 << 10,
    EARLIER_MATCH = 6, // tokens that must repeat for a place to be found
};

// A position in a run of tokens.
typedef struct {
    uint32_t reply; // its number, from 1 on; 0 for the job's own tokens
    int32_t next;
} TokenPlace;

typedef struct {
    uint32_t count;          // of the replies so far
    uint64_t written;        // tokens so far, and those skipped so that no reply wraps around
    StoreEpoch oldest_epoch; // of the replies
    struct {
        Key scope;
        uint64_t start;
        int count;
    } replies[EARLIER_REPLIES];
    TokenPlace slots[EARLIER_TOKENS]; // by the hash of a scope and of the tokens before the place
    int32_t tokens[EARLIER_TOKENS];
} EarlierReplies; // all zeros is empty

void earlier_replies_add(EarlierReplies *earlier, Key scope, StoreEpoch epoch, const int32_t *tokens, int count);
void earlier_replies_clear(EarlierReplies *earlier);

// Where the EARLIER_MATCH tokens before `end` may have come last. The caller must compare them.
TokenPlace earlier_replies_find(const EarlierReplies *earlier, Key scope, const int32_t *end);

// NULL if the reply has given way, or is of another scope.
const int32_t *earlier_replies_tokens(const EarlierReplies *earlier, Key scope, uint32_t reply, int *count);

static inline uint64_t hash_tokens_before(uint64_t seed, const int32_t *end, int length) {
    for (int i = 1; i <= length; i++) seed = seed * 0x100000001b3U + (uint32_t)end[-i];
    return mix64(seed);
}
