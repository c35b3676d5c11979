// A step being put together, with the job behind each span.
#pragma once

#include "engine/schedule/job.h"

// Among many streams, more than three drafts each hardly ever pay.
enum { SAMPLES_PER_STREAM = 4, BATCH_SAMPLES_MAX = SAMPLES_PER_STREAM * ENGINE_PARALLEL_MAX };

typedef struct {
    Step step;
    Job *jobs[ENGINE_PARALLEL_MAX];
    Span spans[ENGINE_PARALLEL_MAX];
    Sample samples[BATCH_SAMPLES_MAX];
    Sampled sampled[BATCH_SAMPLES_MAX];
    bool has_foreseen_edits; // a row after drafts has the penalties that those would bring
} Batch;

static inline void batch_begin(Batch *batch) {
    batch->step = (Step){.spans = batch->spans, .samples = batch->samples, .sampled = batch->sampled};
    batch->has_foreseen_edits = false;
}

// Returns the span's samples, for the caller to fill.
static inline Sample *batch_add(Batch *batch, Job *job, Span span) {
    Step *step = &batch->step;
    batch->jobs[step->span_count] = job;
    batch->spans[step->span_count++] = span;
    step->row_count += span.row_count;
    step->sample_count += span.sample_count;
    return batch->samples + step->sample_count - span.sample_count;
}
