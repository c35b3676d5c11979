#include "engine/scheduler.h"

#include "base/clock.h"
#include "base/log.h"

typedef struct {
    Step step;
    Job *jobs[ENGINE_PARALLEL_MAX]; // of each span
    Span spans[ENGINE_PARALLEL_MAX];
    Draw draws[ENGINE_PARALLEL_MAX];
    Drawn drawn[ENGINE_PARALLEL_MAX];
} Batch;

void scheduler_admit(Scheduler *scheduler, Job *job) {
    job->start_time = clock_seconds();
    scheduler->jobs[scheduler->job_count++] = job;
}

Job *scheduler_remove(Scheduler *scheduler, int index) {
    Backend *backend = scheduler->backend;
    Job *job = scheduler->jobs[index];
    while (job->page_count) backend->table->slab_destroy(backend, job->pages[--job->page_count]);
    if (job->state) backend->table->slab_destroy(backend, job->state);
    for (scheduler->job_count--; index < scheduler->job_count; index++)
        scheduler->jobs[index] = scheduler->jobs[index + 1];
    return job;
}

static bool reserve(Scheduler *scheduler, Job *job, int rows, Error *error) {
    Backend *backend = scheduler->backend;
    if (scheduler->has_state && !job->state && !(job->state = backend->table->slab_create(backend, SLAB_STATE, error)))
        return false;
    for (; job->page_count * PAGE_TOKENS < job->computed + rows; job->page_count++)
        if (!(job->pages[job->page_count] = backend->table->slab_create(backend, SLAB_PAGE, error))) return false;
    return true;
}

static void add_span(Batch *batch, Job *job, int rows) {
    Step *step = &batch->step;
    bool draws = rows == job_pending_rows(job) && job->token_count < job->token_limit;
    batch->jobs[step->span_count] = job;
    batch->spans[step->span_count++] =
        (Span){job->tokens + job->computed, rows, job->computed, job->pages, job->state, draws};
    step->row_count += rows;
    if (draws) batch->draws[step->draw_count++] = job_next_draw(job);
}

static void commit(const Batch *batch) {
    const Drawn *drawn = batch->drawn;
    for (int i = 0; i < batch->step.span_count; i++) {
        Job *job = batch->jobs[i];
        job->computed += batch->spans[i].row_count;
        if (batch->spans[i].draw_count)
            job_take_token(job, drawn++);
        else if (job_pending_rows(job) == 0)
            job_end(job, JOB_LENGTH);
        else if (job->listener.on_prefill)
            job->listener.on_prefill(job->listener.context, job->computed, job->result.prompt_tokens);
    }
}

bool scheduler_step(Scheduler *scheduler, Error *error) {
    Demand demands[ENGINE_PARALLEL_MAX];
    for (int i = 0; i < scheduler->job_count; i++) {
        const Job *job = scheduler->jobs[i];
        demands[i] = (Demand){job->result.reply_tokens > 0, job_pending_rows(job), job_pending_rows(job), 0};
    }
    planner_plan(&scheduler->planner, demands, scheduler->job_count);

    Batch batch;
    batch.step = (Step){.spans = batch.spans, .draws = batch.draws, .drawn = batch.drawn};
    for (int i = 0; i < scheduler->job_count; i++) {
        if (!demands[i].granted) continue;
        if (reserve(scheduler, scheduler->jobs[i], demands[i].granted, error))
            add_span(&batch, scheduler->jobs[i], demands[i].granted);
        else
            job_fail(scheduler->jobs[i], error);
    }
    if (batch.step.span_count == 0) return true;

    double start = clock_seconds();
    if (!scheduler->backend->table->run(scheduler->backend, &batch.step, error)) {
        log_error("a step failed: %s", error->message);
        for (int i = 0; i < batch.step.span_count; i++) job_fail(batch.jobs[i], error);
        return error->status != STATUS_DEVICE_LOST;
    }
    planner_observe(&scheduler->planner, demands, scheduler->job_count, clock_seconds() - start);
    commit(&batch);
    return true;
}
