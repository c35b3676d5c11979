// One request inside the engine: its tokens so far, and what decides the next.
#pragma once

#include "cache/lease.h"
#include "engine/options.h"
#include "engine/schedule/edits.h"
#include "engine/sparse/thinning.h"
#include "engine/speculative/draft_stream.h"
#include "engine/vision/prompt_images.h"

typedef enum { SPARSITY_UNDECIDED, SPARSITY_WAITING, SPARSITY_SETTLED } Sparsity; // it waits for the scorer

typedef struct Job {
    struct Job *next; // in the queue
    JobId id;
    bool cancelled; // under the engine's lock
    bool is_background;
    LeaseRequest upkeep; // of a background job that the cache has asked for; else all zeros
    JobListener listener;

    int32_t *tokens; // the prompt, then the reply, then this step's drafts
    int token_count, token_limit;
    int32_t *stop_tokens;
    size_t stop_token_count;
    Edits edits;
    Sample sample;            // what every sample of the job has in common
    ScoredToken *next_scores; // in JobRequest.prompt_scores; NULL if the prompt is not scored
    int score_stride, vocabulary;
    int scored_count; // rows
    bool repeats_prompt;

    Key scope;
    StoreEpoch epoch;
    int system_end, reply_opener;
    Branch branch;
    Sparsity sparsity;
    Thinning thinning; // a lease's positions count only the tokens that it keeps
    double score_seconds;
    PromptImages images; // a job that has any is never thinned

    // The scheduler's. A job has no lease while it waits for memory or for another's prefill.
    Lease *lease;
    bool is_ready, has_started;
    bool is_tainted;      // its numbers went wrong
    uint64_t retry_after; // it waits for memory until the scheduler has released this many leases
    struct Job *leader;   // the job whose prefill it waits for, or NULL
    int shared_until;     // the tokens that the leader must have computed

    bool wants_drafts;
    int draft_count;    // in this step
    int unfolded_count; // drafts that were kept in the last step: their KV is there, but the lease has yet to pass them
    // Rows after those, that a wide round kept before one of its drafts failed. The state was put back, and so the next
    // step computes them again.
    int redo_count;
    DraftStream drafts;
    DraftChoice draft_choice; // for this step

    bool has_ended;
    JobResult result;
    double submit_time, load_time, start_time, first_token_time;
} Job;

Job *job_create(const JobRequest *request, const EngineInfo *info, Error *error);
Job *job_create_upkeep(const LeaseRequest *request, const EngineInfo *info); // NULL if it cannot be run
void job_free(Job *job);
void job_finish(Job *job); // tells the listener the result, and frees the job

LeaseRequest job_lease_request(const Job *job);
void job_start(Job *job); // its lease is ready
void job_end(Job *job, JobEnd end);
void job_fail(Job *job, const Error *error);

Sample job_unmasked_sample(const Job *job);
void job_take_token(Job *job, const Sampled *sampled); // may end the job
void job_take_score(Job *job, const Sampled *sampled); // of the prompt's next token; may fail the job

// Gives a span from the lease its inputs and its positions. `image_rows` is as in prompt_images_place.
static inline void job_place(const Job *job, Span *span, ImageRow *image_rows) {
    thinning_place(&job->thinning, job->tokens, span);
    prompt_images_place(&job->images, span, image_rows);
}

// What tells its sequence from others, gaps aside. The prompt's part of it never changes.
static inline const int32_t *job_keys(const Job *job) {
    return job->images.keys ? job->images.keys : job->tokens;
}

static inline bool job_is_scoring(const Job *job) {
    return job->next_scores && job->scored_count < job->result.prompt_tokens - 1;
}

// The rows that are settled, but that the lease has yet to pass.
static inline int job_kept_rows(const Job *job) {
    return job->unfolded_count + job->redo_count;
}

static inline bool job_has_wide_round(const Job *job) {
    return job->draft_count > TENTATIVE_ROWS_MAX;
}

static inline int job_pending_rows(const Job *job) {
    return job->token_count - job->thinning.dropped - lease_position(job->lease) - job_kept_rows(job);
}

static inline bool job_is_upkeep(const Job *job) {
    return job->upkeep.token_count > 0;
}

// Whether it has ended, and needs no further step.
static inline bool job_is_over(const Job *job) {
    return job->has_ended &&
           (job_kept_rows(job) == 0 || job->result.end == JOB_CANCELLED || job->result.end == JOB_FAILED);
}
