#include "engine/schedule/edits.h"

#include <stdlib.h>

typedef struct {
    int32_t token;
    int in_window, in_reply; // occurrences
    float bias;
} TokenTally;

static uint32_t *find_slot(const Edits *edits, int32_t token) {
    const TokenTally *tallies = BUFFER_ITEMS(&edits->tallies, TokenTally);
    for (size_t i = mix64((uint64_t)token);; i++) {
        uint32_t *slot = &edits->slots[i & (edits->slot_count - 1)];
        if (!*slot || tallies[*slot - 1].token == token) return slot;
    }
}

static bool grow_slots(Edits *edits) {
    size_t slot_count = MAX(edits->slot_count * 2, 256);
    uint32_t *slots = calloc(slot_count, sizeof *slots);
    if (!slots) return false;
    free(edits->slots);
    edits->slots = slots;
    edits->slot_count = slot_count;
    for (uint32_t i = 0; i < BUFFER_COUNT(&edits->tallies, TokenTally); i++)
        *find_slot(edits, BUFFER_ITEMS(&edits->tallies, TokenTally)[i].token) = i + 1;
    return true;
}

static LogitEdit edit_of(const Sampling *sampling, TokenTally tally) {
    float repeated = sampling->presence_penalty + sampling->frequency_penalty * (float)tally.in_reply;
    return (LogitEdit){.token = tally.token,
                       .penalty = tally.in_window ? sampling->repeat_penalty : 1,
                       .bias = tally.bias - (tally.in_reply ? repeated : 0)};
}

// Of the token's tally and its edit, or -1.
static int index_of(const Edits *edits, int32_t token) {
    return edits->slots ? (int)*find_slot(edits, token) - 1 : -1;
}

// Adds `change` to its token's tally.
static bool apply(Edits *edits, TokenTally change) {
    size_t count = BUFFER_COUNT(&edits->tallies, TokenTally);
    if (2 * count >= edits->slot_count && !grow_slots(edits)) return false;
    uint32_t *slot = find_slot(edits, change.token);
    if (!*slot) {
        buffer_append(&edits->tallies, &(TokenTally){.token = change.token}, sizeof(TokenTally));
        if (edits->tallies.failed || !buffer_extend(&edits->edits, sizeof(LogitEdit))) return false;
        *slot = (uint32_t)count + 1;
    }
    TokenTally *tally = &BUFFER_ITEMS(&edits->tallies, TokenTally)[*slot - 1];
    tally->in_window += change.in_window;
    tally->in_reply += change.in_reply;
    tally->bias += change.bias;
    BUFFER_ITEMS(&edits->edits, LogitEdit)[*slot - 1] = edit_of(&edits->sampling, *tally);
    return true;
}

bool edits_begin(Edits *edits, const Sampling *sampling, const int32_t *prompt, int prompt_count) {
    *edits = (Edits){.sampling = *sampling};
    edits->sampling.biases = NULL;
    if (sampling->repeat_window < 0) edits->sampling.repeat_window = INT32_MAX;
    if (sampling->repeat_penalty == 1) edits->sampling.repeat_window = 0;
    for (size_t i = 0; i < sampling->bias_count; i++)
        if (!apply(edits, (TokenTally){.token = sampling->biases[i].token, .bias = sampling->biases[i].bias}))
            return false;
    for (int i = MAX(prompt_count - edits->sampling.repeat_window, 0); i < prompt_count; i++)
        if (!apply(edits, (TokenTally){.token = prompt[i], .in_window = 1})) return false;
    return true;
}

bool edits_follow_reply(const Edits *edits) {
    return edits->sampling.repeat_window || edits->sampling.presence_penalty != 0 ||
           edits->sampling.frequency_penalty != 0;
}

bool edits_add_reply_token(Edits *edits, const int32_t *tokens, int count) {
    int window = edits->sampling.repeat_window;
    if (!edits_follow_reply(edits)) return true;
    if (!apply(edits, (TokenTally){.token = tokens[count - 1], .in_window = 1, .in_reply = 1})) return false;
    return count <= window || apply(edits, (TokenTally){.token = tokens[count - 1 - window], .in_window = -1});
}

// Puts in the list the token's edit as it would be once the reply has gone on from `count` tokens to `end`.
static int foresee_token(const Edits *edits, const int32_t *tokens, int count, int end, int32_t token, LogitEdit *list,
                         int length) {
    int index = index_of(edits, token), window = edits->sampling.repeat_window;
    TokenTally tally = index < 0 ? (TokenTally){.token = token} : BUFFER_ITEMS(&edits->tallies, TokenTally)[index];
    for (int i = count; i < end; i++) {
        tally.in_reply += tokens[i] == token;
        tally.in_window += (tokens[i] == token) - (i >= window && tokens[i - window] == token);
    }
    if (index < 0) index = (int)BUFFER_COUNT(&edits->edits, LogitEdit);
    while (index < length && list[index].token != token) index++;
    list[index] = edit_of(&edits->sampling, tally);
    return MAX(length, index + 1);
}

int edits_foresee(const Edits *edits, const int32_t *tokens, int count, int drafts, LogitEdit *list, int length) {
    int newest = count + drafts, left = newest - edits->sampling.repeat_window;
    length = foresee_token(edits, tokens, count, newest + 1, tokens[newest], list, length);
    return left < 0 ? length : foresee_token(edits, tokens, count, newest + 1, tokens[left], list, length);
}

float edits_bias(const Edits *edits, int32_t token) {
    int index = index_of(edits, token);
    return index < 0 ? 0 : BUFFER_ITEMS(&edits->edits, LogitEdit)[index].bias;
}

void edits_free(Edits *edits) {
    buffer_free(&edits->tallies);
    buffer_free(&edits->edits);
    free(edits->slots);
}
