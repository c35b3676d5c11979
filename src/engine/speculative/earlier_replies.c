#include "engine/speculative/earlier_replies.h"

#include <string.h>

static size_t slot_for(Key scope, const int32_t *end) {
    uint64_t seed;
    memcpy(&seed, scope.bytes, sizeof seed);
    return hash_tokens_before(seed, end, EARLIER_MATCH) % EARLIER_TOKENS;
}

// Of a very long reply it keeps the end, where the answer follows the reasoning.
void earlier_replies_add(EarlierReplies *earlier, Key scope, StoreEpoch epoch, const int32_t *tokens, int count) {
    int skipped = MAX(count - EARLIER_TOKENS / 4, 0);
    if (count <= EARLIER_MATCH) return;
    count -= skipped;
    if (earlier->written % EARLIER_TOKENS + (uint64_t)count > EARLIER_TOKENS)
        earlier->written = ROUND_UP(earlier->written, EARLIER_TOKENS);
    uint32_t number = ++earlier->count;
    earlier->replies[number % EARLIER_REPLIES].scope = scope;
    earlier->replies[number % EARLIER_REPLIES].start = earlier->written;
    earlier->replies[number % EARLIER_REPLIES].count = count;
    int32_t *kept = earlier->tokens + earlier->written % EARLIER_TOKENS;
    memcpy(kept, tokens + skipped, (size_t)count * sizeof *tokens);
    earlier->written += (uint64_t)count;
    if (epoch && (!earlier->oldest_epoch || epoch < earlier->oldest_epoch)) earlier->oldest_epoch = epoch;
    for (int next = EARLIER_MATCH; next < count; next++)
        earlier->slots[slot_for(scope, kept + next)] = (TokenPlace){number, next};
}

void earlier_replies_clear(EarlierReplies *earlier) {
    memset(earlier, 0, sizeof *earlier);
}

TokenPlace earlier_replies_find(const EarlierReplies *earlier, Key scope, const int32_t *end) {
    return earlier->slots[slot_for(scope, end)];
}

const int32_t *earlier_replies_tokens(const EarlierReplies *earlier, Key scope, uint32_t reply, int *count) {
    uint64_t start = earlier->replies[reply % EARLIER_REPLIES].start;
    if (reply == 0 || earlier->count - reply >= EARLIER_REPLIES || earlier->written - start > EARLIER_TOKENS ||
        !key_equal(earlier->replies[reply % EARLIER_REPLIES].scope, scope))
        return NULL;
    *count = earlier->replies[reply % EARLIER_REPLIES].count;
    return earlier->tokens + start % EARLIER_TOKENS;
}
