#include "engine/speculative/repeats.h"

#include <stdlib.h>

enum {
    SLOTS_MIN = 1 << 13,
    SLOTS_MAX = 1 << 19,
    // Tokens that repeat:
    REPEAT_SHORT = 3,
    REPEAT_LONG = 8,
    REPEAT_COPY = 32,
    LENGTH_MAX = 128, // that are compared
    // A copy is looked for again so many tokens ahead in its source, and until the reply has gone on for so many.
    RESUME_REACH = 32,
    RESUME_PATIENCE = 96,
    RESUME_BONUS = 3, // tokens that a match there is worth more than one elsewhere
};

bool repeats_create(Repeats *repeats, int prompt_count, const EarlierReplies *earlier, Key scope) {
    *repeats = (Repeats){.slot_count = SLOTS_MIN, .earlier = earlier, .scope = scope};
    while (repeats->slot_count < SLOTS_MAX && repeats->slot_count < 4 * (size_t)prompt_count) repeats->slot_count *= 2;
    repeats->slots = calloc(repeats->slot_count, sizeof *repeats->slots);
    return repeats->slots != NULL;
}

void repeats_free(Repeats *repeats) {
    free(repeats->slots);
}

static int32_t *slot_for(const Repeats *repeats, const int32_t *end, int length) {
    return &repeats->slots[hash_tokens_before((uint64_t)length, end, length) & (repeats->slot_count - 1)];
}

typedef struct {
    const Repeats *repeats;
    const int32_t *tokens;
    int count;
    // The best place so far:
    TokenPlace place;
    int length, score;
    bool resumes;
} Search;

static const int32_t *source_of(const Search *search, TokenPlace place, int *count) {
    *count = search->count;
    if (!place.reply) return search->tokens;
    return earlier_replies_tokens(search->repeats->earlier, search->repeats->scope, place.reply, count);
}

// Of places that match equally, the first to be tried stays.
static void try_place(Search *search, TokenPlace place, int least, int bonus) {
    int count, length = 0, limit = MIN(MIN(place.next, search->count), LENGTH_MAX);
    const int32_t *source = source_of(search, place, &count);
    if (!source || place.next >= count) return;
    while (length < limit && source[place.next - 1 - length] == search->tokens[search->count - 1 - length]) length++;
    if (length < least || length + bonus <= search->score) return;
    search->place = place;
    search->length = length;
    search->score = length + bonus;
    search->resumes = bonus > 0;
}

static void try_near_last_copy(Search *search) {
    TokenPlace copied = search->repeats->copied;
    int since = search->count - search->repeats->copied_at;
    if (!copied.next || since > RESUME_PATIENCE) return;
    try_place(search, (TokenPlace){copied.reply, copied.next + since}, 1, RESUME_BONUS);
    for (int ahead = 1; ahead <= since + RESUME_REACH && search->length < LENGTH_MAX; ahead++)
        try_place(search, (TokenPlace){copied.reply, copied.next + ahead}, 1, RESUME_BONUS);
}

void repeats_index(Repeats *repeats, const int32_t *tokens, int count) {
    for (; repeats->indexed < count; repeats->indexed++) {
        int next = repeats->indexed;
        if (next >= REPEAT_SHORT) *slot_for(repeats, tokens + next, REPEAT_SHORT) = next;
        if (next >= REPEAT_LONG) *slot_for(repeats, tokens + next, REPEAT_LONG) = next;
    }
}

// A copy of the job's own tokens may overlap itself, and then repeats with its period.
static void write_repeat(const Search *search, Repeat *repeat) {
    int count, next = search->place.next;
    const int32_t *source = source_of(search, search->place, &count);
    repeat->source = search->length >= REPEAT_COPY   ? SOURCE_COPY
                     : search->length >= REPEAT_LONG ? SOURCE_LONG_REPEAT
                     : search->resumes               ? SOURCE_RESUMED_COPY
                                                     : SOURCE_SHORT_REPEAT;
    repeat->count = search->place.reply ? MIN(count - next, COPY_DRAFTS_MAX) : COPY_DRAFTS_MAX;
    for (int i = 0; i < repeat->count; i++) repeat->tokens[i] = source[next + i % (count - next)];
}

void repeats_find(Repeats *repeats, const int32_t *tokens, int count, Repeat *repeat) {
    repeats_index(repeats, tokens, count);
    Search search = {.repeats = repeats, .tokens = tokens, .count = count};
    const int32_t *end = tokens + count;
    try_near_last_copy(&search);
    if (count >= REPEAT_LONG) try_place(&search, (TokenPlace){0, *slot_for(repeats, end, REPEAT_LONG)}, REPEAT_LONG, 0);
    if (count >= REPEAT_SHORT)
        try_place(&search, (TokenPlace){0, *slot_for(repeats, end, REPEAT_SHORT)}, REPEAT_SHORT, 0);
    if (count >= EARLIER_MATCH && repeats->earlier)
        try_place(&search, earlier_replies_find(repeats->earlier, repeats->scope, end), EARLIER_MATCH, 0);
    repeat->count = 0;
    if (search.length) write_repeat(&search, repeat);
    if (search.length < REPEAT_LONG) return;
    repeats->copied = search.place;
    repeats->copied_at = count;
}
