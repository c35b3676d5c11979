// Gives the decoding jobs of the next step their drafts, and learns from what was kept.
// A draft is kept only if it equals the token that the model samples, so nothing here can change a reply.
#pragma once

#include "engine/schedule/batch.h"

typedef struct {
    Backend *backend;
    const Model *model;
    bool uses_repeats;
    int fixed_width; // 0 to choose by gain and cost
    int max_samples; // of a step; 0 if there are no drafts at all
    DraftCosts costs;
    Acceptance recent[SOURCE_COUNT]; // where a new job's estimates start
    Key recent_scope;                // they tell of its text, so no other scope gets them
    float *features;                 // [max_samples][the drafter's feature count]
    float *logits;                   // of one row, if the drafter has more candidates than a sample ranks
    EarlierReplies *earlier;         // NULL without lookup, or if nothing is to be kept between jobs
    Buffer step_edits;               // LogitEdit items, of a step whose samples cannot take their jobs' own
    DraftRound round;                // the one under way
} Speculation;

// Readies the jobs whose first token this step samples. A long prompt takes milliseconds to index, so call it while the
// step runs.
void speculation_begin_replies(Speculation *speculation, const Cache *cache, const Batch *batch);

// Puts each job's drafts after its tokens, reserves their rows, and sets its `draft_count`. `samples` is how many the
// step has without them. A job that has no room goes without; an error is the drafter's step failing.
bool speculation_draft(Speculation *speculation, Job *const *jobs, int job_count, int samples, Error *error);

// Gives the rows after drafts their own penalties, unless those would be too many to hold.
void speculation_foresee_edits(Speculation *speculation, Batch *batch);

void speculation_observe(Speculation *speculation, Job *job, int kept);
void speculation_observe_step(Speculation *speculation, const Step *step, double seconds);

// Lets later jobs of its scope draft from the reply of one that has ended.
void speculation_keep_reply(Speculation *speculation, const Cache *cache, const Job *job);
