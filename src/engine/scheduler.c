#include "engine/scheduler.h"

#include "base/clock.h"
#include "base/log.h"
#include "engine/admission.h"

typedef struct {
    Step step;
    Job *jobs[ENGINE_PARALLEL_MAX]; // of each span
    Span spans[ENGINE_PARALLEL_MAX];
    Draw draws[ENGINE_PARALLEL_MAX];
    Drawn drawn[ENGINE_PARALLEL_MAX];
} Batch;

void scheduler_release(Scheduler *scheduler, Job *job, LeaseEnd end) {
    if (!job->lease) return;
    lease_end(job->lease, job->is_tainted ? LEASE_TAINTED : end);
    job->lease = NULL;
    job->is_ready = false;
    scheduler->released_leases++;
    for (int i = 0; i < scheduler->job_count; i++)
        if (scheduler->jobs[i]->leader == job) scheduler->jobs[i]->leader = NULL;
}

void scheduler_fail(Scheduler *scheduler, Job *job, const Error *error) {
    log_error("a request failed: %s", error->message);
    if (error->status == STATUS_DEVICE_LOST) scheduler->failure = *error;
    scheduler_release(scheduler, job, LEASE_STATE_LOST);
    job_fail(job, error);
}

static Demand demand_of(const Job *job) {
    if (!job->is_ready) return (Demand){0};
    int rows = job_pending_rows(job);
    return (Demand){job->result.reply_tokens > 0 && rows == 1, rows, MIN(rows, lease_row_limit(job->lease)), 0};
}

// Jobs are added oldest first, so one that is suspended here is not in the batch yet.
static void add_span(Scheduler *scheduler, Batch *batch, Job *job, int rows) {
    Step *step = &batch->step;
    Span *span = &batch->spans[step->span_count];
    Error error;
    while (job->is_ready && !lease_reserve(job->lease, rows, span, &error))
        if (error.status != STATUS_BUSY || !admission_suspend_youngest(scheduler, job))
            scheduler_fail(scheduler, job, &error);
    if (!job->is_ready) return;
    span->draw_count = rows == job_pending_rows(job) && job->token_count < job->token_limit;
    if (span->draw_count) batch->draws[step->draw_count++] = job_next_draw(job);
    batch->jobs[step->span_count++] = job;
    step->row_count += rows;
}

static void commit(const Batch *batch) {
    const Drawn *drawn = batch->drawn;
    for (int i = 0; i < batch->step.span_count; i++) {
        Job *job = batch->jobs[i];
        if (batch->spans[i].draw_count) job_take_token(job, drawn++);
        lease_advance(job->lease, batch->spans[i].row_count);
        if (batch->spans[i].draw_count) continue;
        if (job_pending_rows(job) == 0)
            job_end(job, JOB_LENGTH);
        else if (job->listener.on_prefill && job->result.reply_tokens == 0)
            job->listener.on_prefill(job->listener.context, lease_position(job->lease), job->result.prompt_tokens);
    }
}

Tick scheduler_tick(Scheduler *scheduler) {
    uint64_t released_before = scheduler->released_leases;
    admission_advance(scheduler);

    Demand demands[ENGINE_PARALLEL_MAX];
    for (int i = 0; i < scheduler->job_count; i++) demands[i] = demand_of(scheduler->jobs[i]);
    planner_plan(&scheduler->planner, demands, scheduler->job_count);
    Batch batch;
    batch.step = (Step){.spans = batch.spans, .draws = batch.draws, .drawn = batch.drawn};
    for (int i = 0; i < scheduler->job_count; i++)
        if (demands[i].granted) add_span(scheduler, &batch, scheduler->jobs[i], demands[i].granted);
    if (batch.step.span_count == 0) return scheduler->released_leases == released_before ? TICK_WAITING : TICK_WORKED;

    Error error;
    double start = clock_seconds();
    if (scheduler->backend->table->run(scheduler->backend, &batch.step, &error)) {
        planner_observe(&scheduler->planner, demands, scheduler->job_count, clock_seconds() - start);
        commit(&batch);
    } else {
        for (int i = 0; i < batch.step.span_count; i++) scheduler_fail(scheduler, batch.jobs[i], &error);
    }
    return TICK_WORKED;
}
