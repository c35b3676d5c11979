// Keeps a job's penalties and biases as the list of logit edits that a sample takes.
#pragma once

#include "base/buffer.h"
#include "engine/job_request.h"

typedef struct {
    Sampling sampling; // without its biases, which are in the tallies
    Buffer tallies;    // of each token that has ever had an edit
    Buffer edits;      // LogitEdit items, one for each tally
    uint32_t *slots;   // hash table: a tally's index + 1, or 0
    size_t slot_count;
} Edits;

// These return false when memory runs out.
bool edits_begin(Edits *edits, const Sampling *sampling, const int32_t *prompt, int prompt_count);
bool edits_add_reply_token(Edits *edits, const int32_t *tokens, int count); // the last of all the tokens so far

// Takes `list`, of `length` edits as they would be after the first `drafts` of the tokens past `count`, to what they
// would be after one more. It has room for another edit. Returns its new length.
int edits_foresee(const Edits *edits, const int32_t *tokens, int count, int drafts, LogitEdit *list, int length);

float edits_bias(const Edits *edits, int32_t token);
bool edits_follow_reply(const Edits *edits); // whether they change from token to token
void edits_free(Edits *edits);
