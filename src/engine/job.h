// One request inside the engine: its tokens so far, and what decides the next.
#pragma once

#include "engine/edits.h"

#include <stdatomic.h>

typedef struct Job {
    struct Job *next; // in the queue
    JobId id;
    atomic_bool cancelled;
    JobListener listener;

    int32_t *tokens; // the prompt, then the reply
    int token_count, token_limit;
    int32_t *stop_tokens;
    size_t stop_token_count;
    Edits edits;
    Draw draw; // what every draw of the job has in common

    // Set while it runs.
    int computed; // tokens whose KV and state exist
    Slab **pages;
    int page_count;
    Slab *state;

    bool has_ended;
    JobResult result;
    double submit_time, start_time, first_token_time;
} Job;

Job *job_create(const JobRequest *request, const EngineInfo *info, Error *error);
void job_free(Job *job);
void job_finish(Job *job); // tells the listener the result, and frees the job

void job_end(Job *job, JobEnd end);
void job_fail(Job *job, const Error *error);

Draw job_next_draw(Job *job);
void job_take_token(Job *job, const Drawn *drawn); // may end the job

static inline int job_pending_rows(const Job *job) {
    return job->token_count - job->computed;
}
