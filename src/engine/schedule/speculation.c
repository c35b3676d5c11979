#include "engine/schedule/speculation.h"

#include "base/os/clock.h"
#include "engine/schedule/drafter_passes.h"

#define FORESEEN_BYTES_MAX (4 * MIB)

static const DrafterInfo *drafter_of(const Speculation *speculation) {
    return &model_info(speculation->model)->drafter;
}

// Replies go when `hearth cache clear` removes what they were computed from.
static void follow_clears(EarlierReplies *earlier, const Cache *cache) {
    if (earlier && cache_was_cleared(cache, earlier->oldest_epoch)) earlier_replies_clear(earlier);
}

static void begin_drafts(Speculation *speculation, const Cache *cache, Job *job) {
    static const Acceptance unknown[SOURCE_COUNT];
    draft_stream_begin(&job->drafts, key_equal(speculation->recent_scope, job->scope) ? speculation->recent : unknown);
    follow_clears(speculation->earlier, cache);
    Repeats *repeats = &job->drafts.repeats; // without memory, it finds none
    if (speculation->uses_repeats && repeats_create(repeats, job->token_count, speculation->earlier, job->scope))
        repeats_index(repeats, job->tokens, job->token_count);
}

void speculation_begin_replies(Speculation *speculation, const Cache *cache, const Batch *batch) {
    for (int i = 0; speculation->max_samples && i < batch->step.span_count; i++) {
        Job *job = batch->jobs[i];
        bool has_room = job->token_limit - job->token_count > 2; // for the first token, and a round with a draft
        if (batch->spans[i].sample_count && job->wants_drafts && has_room && !job->drafts.has_begun)
            begin_drafts(speculation, cache, job);
    }
}

// A drafter that goes on from the model's hidden state finds none for rows that are still to be computed again.
static DraftChoice describe_job(const Speculation *speculation, Job *job) {
    if (!job->drafts.has_begun || job->has_ended) return (DraftChoice){0};
    const DrafterInfo *drafter = drafter_of(speculation);
    bool has_drafter = drafter->width && (job->redo_count == 0 || drafter->kind == DRAFTER_DFLASH);
    int limit = MIN(job->redo_count ? TENTATIVE_ROWS_MAX : COPY_DRAFTS_MAX, job->token_limit - job->token_count - 1);
    return draft_stream_offer(&job->drafts, job->tokens, job->token_count, has_drafter, limit);
}

static void choose_fixed(int width, DraftLimits limits, DraftChoice *choices, int count) {
    for (DraftChoice *choice = choices; choice < choices + count; choice++) {
        choice->uses_model = choice->model_chance > 0;
        int available = choice->uses_model ? MIN(limits.model_width, choice->model_limit) : choice->repeat_limit;
        choice->width = MIN(MIN(width, available), limits.rows);
        limits.rows -= choice->width;
    }
}

// A wide round that has no room for a second state is narrowed.
static bool reserve_drafts(const DrafterInfo *drafter, Job *job, DraftChoice *choice, Span *span) {
    // DFlash was trained on whole blocks, so it runs one even if only the first drafts are checked.
    bool runs_block = choice->uses_model && drafter->kind == DRAFTER_DFLASH;
    int rows = 1 + (runs_block ? MIN(drafter->width, choice->model_limit) : choice->width);
    Error no_room;
    if (!choice->width || !lease_reserve_with_drafts(job->lease, job_kept_rows(job), rows, span, &no_room))
        return false;
    if (choice->width > TENTATIVE_ROWS_MAX && !lease_save_state(job->lease, &no_room))
        choice->width = TENTATIVE_ROWS_MAX;
    return true;
}

bool speculation_draft(Speculation *speculation, Job *const *jobs, int job_count, int samples, Error *error) {
    speculation->round = (DraftRound){0};
    if (speculation->max_samples == 0 || job_count == 0) return true;
    const DrafterInfo *drafter = drafter_of(speculation);
    DraftLimits limits = {drafter->width, drafter->kind == DRAFTER_MTP, speculation->max_samples - samples,
                          model_info(speculation->model)->state_bytes > 0 || drafter->ring_bytes > 0};
    DraftChoice choices[ENGINE_PARALLEL_MAX];
    for (int i = 0; i < job_count; i++) {
        choices[i] = describe_job(speculation, jobs[i]);
        limits.rows = MAX(limits.rows - jobs[i]->redo_count, 0);
    }
    if (speculation->fixed_width)
        choose_fixed(speculation->fixed_width, limits, choices, job_count);
    else
        draft_policy_choose(&speculation->costs, limits, choices, job_count);

    DraftRequest requests[ENGINE_PARALLEL_MAX];
    int request_count = 0;
    for (int i = 0; i < job_count; i++) {
        Job *job = jobs[i];
        Span span;
        if (!reserve_drafts(drafter, job, &choices[i], &span)) continue;
        job_place(job, &span, NULL);
        job->draft_count = choices[i].width;
        job->draft_choice = choices[i];
        if (choices[i].uses_model)
            requests[request_count++] = (DraftRequest){job, span};
        else
            memcpy(job->tokens + job->token_count, job->drafts.repeat.tokens,
                   (size_t)job->draft_count * sizeof(int32_t));
    }
    double start = clock_seconds();
    bool ok = drafter_passes_run(speculation, requests, request_count, error);
    speculation->round.draft_seconds = clock_seconds() - start;
    for (int i = 0; !ok && i < request_count; i++) requests[i].job->draft_count = 0;
    return ok;
}

static int drafts_with_penalties(const Job *job) {
    return edits_follow_reply(&job->edits) ? job->draft_count : 0;
}

void speculation_foresee_edits(Speculation *speculation, Batch *batch) {
    size_t count = 0;
    for (Job *const *job = batch->jobs; job < batch->jobs + batch->step.span_count; job++) {
        size_t drafts = (size_t)drafts_with_penalties(*job);
        count += drafts * (BUFFER_COUNT(&(*job)->edits.edits, LogitEdit) + drafts);
    }
    if (count == 0 || count * sizeof(LogitEdit) > FORESEEN_BYTES_MAX) return;
    LogitEdit *next = drafter_passes_edit_room(speculation, count);
    if (!next) return;
    for (int i = 0, first = 0; i < batch->step.span_count; first += batch->spans[i++].sample_count) {
        const Job *job = batch->jobs[i];
        for (int draft = 0; draft < drafts_with_penalties(job); draft++) {
            Sample *before = &batch->samples[first + draft], *after = before + 1;
            memcpy(next, before->edits, (size_t)before->edit_count * sizeof *next);
            after->edits = next;
            after->edit_count =
                edits_foresee(&job->edits, job->tokens, job->token_count, draft, next, before->edit_count);
            next += after->edit_count;
        }
    }
    batch->has_foreseen_edits = true;
}

void speculation_observe(Speculation *speculation, Job *job, int kept) {
    if (!job->drafts.has_begun) return;
    job->result.draft_tokens += job->draft_count;
    job->result.accepted_draft_tokens += kept;
    job->draft_choice.width = job->draft_count;
    draft_stream_observe(&job->drafts, job->draft_choice, kept, job->tokens[job->token_count - kept - 1]);
    memcpy(speculation->recent, job->drafts.acceptance, sizeof speculation->recent);
    speculation->recent_scope = job->scope;
}

void speculation_observe_step(Speculation *speculation, const Step *step, double seconds) {
    DraftRound round = speculation->round;
    for (const Span *span = step->spans; span < step->spans + step->span_count; span++)
        round.drafts += MAX(span->sample_count - 1, 0);
    round.streams = step->row_count - round.drafts == step->span_count ? step->span_count : 0;
    round.seconds = seconds;
    draft_costs_observe(&speculation->costs, round);
}

void speculation_keep_reply(Speculation *speculation, const Cache *cache, const Job *job) {
    if (!speculation->earlier || job->result.reply_tokens == 0 || cache_was_cleared(cache, job->epoch)) return;
    follow_clears(speculation->earlier, cache);
    earlier_replies_add(speculation->earlier, job->scope, job->epoch, job->tokens + job->result.prompt_tokens,
                        job->result.reply_tokens);
}
