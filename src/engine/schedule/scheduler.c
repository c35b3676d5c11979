#include "engine/schedule/scheduler.h"

#include "backend/cpu/ops/sampler.h"
#include "base/log.h"
#include "base/os/clock.h"
#include "engine/schedule/scoring.h"

#include <assert.h>

enum { SHARED_TOKENS_MIN = 2 * PAGE_TOKENS }; // of a common prefix that is worth waiting for
enum { IMAGES_AHEAD_MAX = 16 };               // that a job has encoded before it needs them

void scheduler_release(Scheduler *scheduler, Job *job, LeaseEnd end) {
    sparse_release(&scheduler->sparse, job);
    prompt_images_release(&job->images, scheduler->image_encoder);
    if (!job->lease) return;
    lease_end(job->lease, job->is_tainted ? LEASE_TAINTED : end);
    job->lease = NULL;
    job->is_ready = false;
    job->unfolded_count = job->redo_count = 0;
    scheduler->released_leases++;
    for (int i = 0; i < scheduler->job_count; i++)
        if (scheduler->jobs[i]->leader == job) scheduler->jobs[i]->leader = NULL;
}

// Ends the job, and logs why. Its state is taken as lost.
static void fail_job(Scheduler *scheduler, Job *job, const Error *error) {
    log_error("a request failed: %s", error->message);
    if (error->status == STATUS_DEVICE_LOST) scheduler->failure = *error;
    scheduler_release(scheduler, job, LEASE_STATE_LOST);
    if (!job->has_ended) job_fail(job, error);
}

static bool others_hold_memory(const Scheduler *scheduler, const Job *job) {
    for (int i = 0; i < scheduler->job_count; i++)
        if (scheduler->jobs[i] != job && scheduler->jobs[i]->lease) return true;
    return false;
}

// Ends a lease that has computed nothing. That frees no memory, so it does not count as a release that others wait for.
static void withdraw(Job *job) {
    lease_end(job->lease, LEASE_KEEP);
    job->lease = NULL;
}

static void wait_for_memory(const Scheduler *scheduler, Job *job) {
    job->retry_after = scheduler->released_leases + 1;
}

static int common_tokens(const Job *a, const Job *b, int limit) {
    const int32_t *own = job_lease_request(a).keys, *other = job_lease_request(b).keys;
    int common = 0;
    while (common < MIN(limit, b->result.prompt_tokens - b->thinning.dropped) && own[common] == other[common]) common++;
    return common;
}

// Looks for a job that is about to compute a long part of this one's prompt, and has it leave a snapshot there.
static bool find_leader(const Scheduler *scheduler, Job *job) {
    if (job_is_scoring(job)) return false;
    LeaseRequest own = job_lease_request(job);
    int limit = own.reply_opener > 0 ? MIN(own.reply_opener, own.token_count - 1) : own.token_count - 1;
    job->shared_until = lease_position(job->lease) + (job->repeats_prompt ? 0 : SHARED_TOKENS_MIN - 1);
    for (int i = 0; i < scheduler->job_count; i++) {
        Job *other = scheduler->jobs[i];
        if (other == job || !other->lease || lease_position(other->lease) >= limit) continue;
        if (!key_equal(other->scope, job->scope)) continue;
        int common = common_tokens(job, other, limit);
        if (common > job->shared_until && common > lease_position(other->lease) &&
            lease_add_fork(other->lease, common)) {
            job->leader = other;
            job->shared_until = common;
        }
    }
    return job->leader != NULL;
}

// False if the job waits for memory, which younger ones must then leave to it.
static bool begin_lease(Scheduler *scheduler, Job *job) {
    if (!sparse_admit(&scheduler->sparse, scheduler->cache, job)) return true;
    if (job->leader && lease_position(job->leader->lease) < job->shared_until) return true;
    job->leader = NULL;
    bool is_alone = !others_hold_memory(scheduler, job);
    if (job->retry_after > scheduler->released_leases && !is_alone) return false;

    Error error;
    job->load_time = clock_seconds();
    LeaseRequest request = job_lease_request(job);
    job->lease = lease_begin(scheduler->cache, &request, &error);
    if (!job->lease) {
        job_fail(job, &error);
    } else if (find_leader(scheduler, job)) {
        withdraw(job);
    } else if (!is_alone && !lease_fits(job->lease)) {
        withdraw(job);
        wait_for_memory(scheduler, job);
        return false;
    }
    return true;
}

static void suspend(Scheduler *scheduler, Job *job) {
    scheduler_release(scheduler, job, LEASE_KEEP);
    wait_for_memory(scheduler, job);
}

// Returns false as begin_lease does.
static bool load(Scheduler *scheduler, Job *job) {
    Error error;
    LeaseLoad result = lease_load(job->lease, &error);
    if (result == LEASE_READY) job_start(job);
    if (result != LEASE_FAILED) return true;
    bool must_wait = error.status == STATUS_BUSY && others_hold_memory(scheduler, job);
    if (must_wait)
        suspend(scheduler, job);
    else
        fail_job(scheduler, job, &error);
    return !must_wait;
}

// Gets jobs ready to compute: finds their prefix, waits for memory or for a job with the same prefix, and loads it.
static void admit_jobs(Scheduler *scheduler) {
    bool has_room = true;
    for (int i = 0; i < scheduler->job_count; i++) {
        Job *job = scheduler->jobs[i];
        if (!job->lease && has_room) has_room = begin_lease(scheduler, job);
        if (job->lease && !job->is_ready && !load(scheduler, job)) has_room = false;
    }
}

// An image that cannot be encoded spoils nothing that has been computed. Returns whether a job waits for room.
static bool hold_images(Scheduler *scheduler, int count) {
    bool is_crowded = false;
    for (int i = 0; i < scheduler->job_count; i++) {
        Job *job = scheduler->jobs[i];
        Error error;
        if (!job->is_ready || !job->images.image_count) continue;
        if (prompt_images_hold(&job->images, scheduler->image_encoder, lease_position(job->lease), count, &error)) {
            is_crowded |= prompt_images_wait_for_room(&job->images);
            continue;
        }
        scheduler_release(scheduler, job, LEASE_KEEP);
        if (error.status >= STATUS_NO_MEMORY)
            fail_job(scheduler, job, &error);
        else
            job_fail(job, &error); // the image is at fault
    }
    return is_crowded;
}

// Makes room by moving the youngest job that holds memory to the cache. False if `needy` is the only one.
static bool suspend_youngest(Scheduler *scheduler, const Job *needy) {
    if (!others_hold_memory(scheduler, needy)) return false;
    int youngest = scheduler->job_count - 1;
    while (!scheduler->jobs[youngest]->lease) youngest--;
    log_info("memory is full, so the youngest request waits in the cache until another ends");
    suspend(scheduler, scheduler->jobs[youngest]);
    return true;
}

// The scorer's rows are rationed as a prefill's are. A prompt's last row waits until those before it have their
// log-probabilities, which the listener is promised by the first token.
static RowClaim claim_of(const Scheduler *scheduler, const Job *job) {
    if (job == scheduler->sparse.job)
        return (RowClaim){.remaining = job->token_count, .ready = scorer_ready_rows(scheduler->sparse.scorer)};
    if (!job->is_ready) return (RowClaim){0};
    int rows = job_pending_rows(job), ready = MIN(rows - job_is_scoring(job), lease_row_limit(job->lease));
    ready = MIN(ready, MAX(prompt_images_ready_end(&job->images) - lease_position(job->lease), 0));
    return (RowClaim){job->result.reply_tokens > 0 && rows == 1, rows, ready, 0};
}

// Where an image's rows see each other, a span stops short of one that it would cut. The oldest job that has come to
// such an image gets all of it, and is then the step's only prefill.
static void keep_images_whole(const Scheduler *scheduler, RowClaim *claims) {
    const RowClaim *favoured = NULL;
    for (int i = 0; i < scheduler->job_count; i++) {
        const Job *job = scheduler->jobs[i];
        if (!job->is_ready || !claims[i].granted) continue;
        int position = lease_position(job->lease);
        const ImagePiece *piece = prompt_images_cut(&job->images, position + claims[i].granted);
        if (!piece) continue;
        claims[i].granted = piece->begin - position;
        if (claims[i].granted || favoured) continue;
        claims[i].granted = piece->end - position;
        favoured = &claims[i];
    }
    for (RowClaim *claim = claims; favoured && claim < claims + scheduler->job_count; claim++)
        if (claim != favoured && !claim->is_decoding) claim->granted = 0;
}

// A reply that ended on drafts has one more step, which brings its state up to date for the next turn to resume from:
// the last kept row is computed again, this time for good, or all those that are to be redone.
static bool reserve_span(Job *job, int rows, Span *span, Error *error) {
    if (job_kept_rows(job) == 0 && job->draft_count == 0) return lease_reserve(job->lease, rows, span, error);
    int redone = job->has_ended ? MAX(job->redo_count, 1) : job->redo_count;
    if (!lease_reserve_with_drafts(job->lease, job_kept_rows(job) - redone,
                                   redone + (job->has_ended ? 0 : rows + job->draft_count), span, error))
        return false;
    span->tentative_count = job_has_wide_round(job) ? 0 : job->draft_count;
    return true;
}

// Jobs get their memory oldest first, so a job that is suspended here has reserved nothing for this step yet.
static void make_room(Scheduler *scheduler, Job *job, int rows) {
    Span span;
    Error error;
    while (job->is_ready && !reserve_span(job, rows, &span, &error))
        if (error.status != STATUS_BUSY || !suspend_youngest(scheduler, job)) fail_job(scheduler, job, &error);
}

static void add_drafts(Scheduler *scheduler, const RowClaim *claims) {
    Job *decoding[ENGINE_PARALLEL_MAX];
    int count = 0, spans = 0;
    for (int i = 0; i < scheduler->job_count; i++) {
        if (!claims[i].granted || !scheduler->jobs[i]->is_ready) continue;
        spans++;
        if (claims[i].is_decoding) decoding[count++] = scheduler->jobs[i];
    }
    Error error;
    if (!speculation_draft(&scheduler->speculation, decoding, count, spans, &error))
        log_warning("a step goes without the drafter: %s", error.message);
}

// Returns whether the scorer had rows.
static bool run_scorer(Scheduler *scheduler, const RowClaim *claims) {
    for (int i = 0; i < scheduler->job_count; i++) {
        Job *job = scheduler->jobs[i];
        if (job != scheduler->sparse.job || !claims[i].granted) continue;
        Error error;
        if (!sparse_step(&scheduler->sparse, claims[i].granted, &error)) fail_job(scheduler, job, &error);
        return true;
    }
    return false;
}

static void add_span(const Scheduler *scheduler, Batch *batch, Job *job, int rows) {
    Span span;
    Error error;
    if (!reserve_span(job, rows, &span, &error)) return; // it has its room already
    job_place(job, &span, scheduler->image_rows ? scheduler->image_rows + batch->step.row_count : NULL);
    span.upcoming_count = MAX(job_pending_rows(job) - rows, 0);
    if (job_kept_rows(job) == 0 && job->draft_count == 0) lease_add_inline_snapshots(job->lease, &span);
    if (rows == job_pending_rows(job) && job->token_count < job->token_limit && !job->has_ended)
        span.sample_count = 1 + job->draft_count;
    Sample *samples = batch_add(batch, job, span);
    for (int i = 0; i < span.sample_count; i++) samples[i] = job_unmasked_sample(job);
}

// Samples again where the first sample may not stand: every row was sampled without a mask, and one after a draft
// perhaps without its penalties.
static bool settle_sample(Backend *backend, Batch *batch, Job *job, int index, bool follows_draft, Error *error) {
    Sample *sample = &batch->samples[index];
    if (follows_draft && !batch->has_foreseen_edits && edits_follow_reply(&job->edits)) {
        *sample = job_unmasked_sample(job);
        if (!backend->table->resample(backend, &batch->step, index, error)) return false;
    }
    int32_t token = batch->sampled[index].chosen.token;
    if (token < 0 || !job->listener.allowed_tokens) return true;
    *sample = job_unmasked_sample(job);
    sample->allowed = job->listener.allowed_tokens(job->listener.context, token);
    return !sample->allowed || backend->table->resample(backend, &batch->step, index, error);
}

// Takes the sampled tokens for as long as each is the draft that the next row was computed with. Returns the drafts
// kept.
static int take_tokens(Scheduler *scheduler, Batch *batch, Job *job, int first_sample) {
    for (int kept = 0;; kept++) {
        int32_t draft = kept < job->draft_count ? job->tokens[job->token_count] : -1;
        int index = first_sample + kept;
        Error error;
        if (!settle_sample(scheduler->backend, batch, job, index, kept > 0, &error)) {
            fail_job(scheduler, job, &error);
            return MAX(kept - 1, 0);
        }
        if (job->sample.raw_logits && batch->sampled[index].chosen.token >= 0)
            sampler_rescore(&batch->samples[index], job->vocabulary, &batch->sampled[index]);
        job_take_token(job, &batch->sampled[index]);
        if (job->has_ended || batch->sampled[index].chosen.token != draft) return kept;
    }
}

// The drafts of a wide round were firm rows, so a state has passed those that failed too, and must be put back.
static void advance(Job *job, const Span *span, int drafts, int kept) {
    bool was_wide = drafts > TENTATIVE_ROWS_MAX;
    if (was_wide && kept < drafts && span->state) {
        lease_restore_state(job->lease);
        job->redo_count = 1 + kept;
        return;
    }
    lease_drop_saved_state(job->lease);
    lease_advance(job->lease, span->unfolded_count + span->row_count - drafts + (was_wide ? kept : 0));
    job->unfolded_count = was_wide ? 0 : kept;
    job->redo_count = 0;
}

static void commit(Scheduler *scheduler, Batch *batch) {
    for (int i = 0, first_sample = 0; i < batch->step.span_count; first_sample += batch->spans[i++].sample_count) {
        Job *job = batch->jobs[i];
        const Span *span = &batch->spans[i];
        bool was_decoding = job->result.reply_tokens > 0;
        int kept = span->sample_count ? take_tokens(scheduler, batch, job, first_sample) : 0;
        if (span->sample_count && was_decoding && job->result.end != JOB_FAILED)
            speculation_observe(&scheduler->speculation, job, kept);
        if (job->lease) advance(job, span, job->draft_count, kept);
        job->draft_count = 0;
        if (!job->lease) continue;
        if (span->sample_count || job->has_ended) continue;
        if (job_pending_rows(job) == 0)
            job_end(job, JOB_LENGTH);
        else if (job->listener.on_prefill && !was_decoding)
            job->listener.on_prefill(job->listener.context,
                                     thinning_position(&job->thinning, lease_position(job->lease)),
                                     job->result.prompt_tokens);
    }
}

static bool run_step(Scheduler *scheduler, const Batch *batch, Error *error) {
    Backend *backend = scheduler->backend;
    if (!backend->table->submit(backend, &batch->step, error)) return false;
    speculation_begin_replies(&scheduler->speculation, scheduler->cache, batch);
    return backend_wait(backend, error);
}

// Returns the seconds that it took.
static double score_prompts(Scheduler *scheduler, const Batch *batch) {
    double start = clock_seconds();
    Error error;
    if (!scoring_run(scheduler->backend, scheduler->max_samples, batch, &error))
        for (int i = 0; i < batch->step.span_count; i++)
            if (job_is_scoring(batch->jobs[i])) fail_job(scheduler, batch->jobs[i], &error);
    return clock_seconds() - start;
}

static void observe_times(Scheduler *scheduler, const RowClaim *claims, const Step *step, double whole_seconds,
                          double step_seconds) {
    row_budget_observe(&scheduler->row_budget, claims, scheduler->job_count, whole_seconds);
    speculation_observe_step(&scheduler->speculation, step, step_seconds);
}

// With no step to meet it, the loss would go unnoticed until the next request. Returns whether it is news.
static bool notice_device_loss(Scheduler *scheduler) {
    const Error *loss = cache_device_loss(scheduler->cache);
    if (!loss || scheduler->failure.status != STATUS_OK) return false;
    scheduler->failure = *loss;
    return true;
}

static void check_invariants(const Scheduler *scheduler) {
    for (int i = 0; i < scheduler->job_count; i++) {
        const Job *job = scheduler->jobs[i];
        assert(job->lease || (!job->is_ready && job_kept_rows(job) == 0));
        assert(!job->leader || (!job->lease && job->leader->lease));
        assert(!job->is_background || scheduler->job_count == 1);
        (void)job;
    }
}

Tick scheduler_tick(Scheduler *scheduler) {
    check_invariants(scheduler);
    uint64_t released_before = scheduler->released_leases;
    admit_jobs(scheduler);
    if (!hold_images(scheduler, 1)) hold_images(scheduler, IMAGES_AHEAD_MAX);

    RowClaim claims[ENGINE_PARALLEL_MAX];
    for (int i = 0; i < scheduler->job_count; i++) claims[i] = claim_of(scheduler, scheduler->jobs[i]);
    row_budget_divide(&scheduler->row_budget, claims, scheduler->job_count);
    keep_images_whole(scheduler, claims);
    for (int i = 0; i < scheduler->job_count; i++)
        if (claims[i].granted) make_room(scheduler, scheduler->jobs[i], claims[i].granted);
    double start = clock_seconds();
    bool has_scored = run_scorer(scheduler, claims);
    add_drafts(scheduler, claims);
    Batch batch;
    batch_begin(&batch);
    for (int i = 0; i < scheduler->job_count; i++)
        if (claims[i].granted && scheduler->jobs[i]->is_ready)
            add_span(scheduler, &batch, scheduler->jobs[i], claims[i].granted);
    if (batch.step.span_count == 0 && has_scored) return TICK_WORKED;
    if (batch.step.span_count == 0)
        return notice_device_loss(scheduler) || scheduler->released_leases != released_before ? TICK_WORKED
                                                                                              : TICK_WAITING;

    speculation_foresee_edits(&scheduler->speculation, &batch);
    Error error;
    double step_start = clock_seconds();
    if (run_step(scheduler, &batch, &error)) {
        double end = clock_seconds();
        commit(scheduler, &batch);
        double scoring_seconds = score_prompts(scheduler, &batch);
        observe_times(scheduler, claims, &batch.step, end - start + scoring_seconds, end - step_start);
        if (has_scored && !scheduler->sparse.job)
            scheduler->row_budget.row_seconds = 0; // the model's rows cost far more
    } else {
        for (int i = 0; i < batch.step.span_count; i++) fail_job(scheduler, batch.jobs[i], &error);
    }
    return TICK_WORKED;
}
