#include "engine/schedule/drafter_passes.h"

#include "backend/noise.h"
#include "model/drafters/common_head.h"

#include <math.h>

// The whole head is worth reading once more than a few of a sequence's latest tokens are not common.
enum { LATEST_TOKENS = 128, UNCOMMON_TOKENS_MAX = 2 };

// The span has no journal and no unfolded rows, since a drafter's step must not advance the model's state.
static Span draft_span(const DraftRequest *request, int first_row, int row_count, int sample_count) {
    return (Span){
        .tokens = request->span.tokens + first_row,
        .row_count = row_count,
        .first_position = request->span.first_position + first_row,
        .pages = request->span.pages,
        .window_pages = request->span.window_pages,
        .rotations = request->span.rotations ? request->span.rotations + first_row : NULL,
        .state = request->span.state,
        .sample_count = sample_count,
    };
}

static ProgramKind choose_program(const ModelInfo *model, const DraftRequest *requests, int count) {
    if (!model->drafter.has_common_head) return PROGRAM_DRAFT;
    int uncommon = 0;
    for (const DraftRequest *request = requests; request < requests + count; request++)
        for (int i = MAX(request->job->token_count - LATEST_TOKENS, 0); i < request->job->token_count; i++)
            uncommon += common_head_row(model->vocabulary, request->job->tokens[i]) < 0;
    return uncommon <= UNCOMMON_TOKENS_MAX * count ? PROGRAM_DRAFT_COMMON : PROGRAM_DRAFT;
}

LogitEdit *drafter_passes_edit_room(Speculation *speculation, size_t count) {
    if (buffer_reserve(&speculation->step_edits, (count + 1) * sizeof(LogitEdit)))
        return BUFFER_ITEMS(&speculation->step_edits, LogitEdit);
    buffer_free(&speculation->step_edits);
    return NULL;
}

// The head of common tokens knows them by its rows, in the samples' edits and in their results.
static bool edit_common_rows(Speculation *speculation, Batch *batch, Error *error) {
    int vocabulary = model_info(speculation->model)->vocabulary;
    Sample *end = batch->samples + batch->step.sample_count;
    size_t count = 0;
    for (const Sample *sample = batch->samples; sample < end; sample++) count += (size_t)sample->edit_count;
    LogitEdit *next = drafter_passes_edit_room(speculation, count);
    if (!next) return FAIL_NO_MEMORY(error);
    for (Sample *sample = batch->samples; sample < end; sample++) {
        LogitEdit *first = next;
        for (int i = 0; i < sample->edit_count; i++) {
            LogitEdit edit = sample->edits[i];
            edit.token = common_head_row(vocabulary, edit.token);
            if (edit.token >= 0) *next++ = edit;
        }
        sample->edits = first;
        sample->edit_count = (int)(next - first);
    }
    return true;
}

static int32_t token_of_row(const Speculation *speculation, const Batch *batch, int32_t row) {
    if (batch->step.program != PROGRAM_DRAFT_COMMON) return row;
    return common_head_token(model_info(speculation->model)->vocabulary, row);
}

static bool run(Speculation *speculation, Batch *batch, ProgramKind program, Error *error) {
    batch->step.program = program;
    return (program != PROGRAM_DRAFT_COMMON || edit_common_rows(speculation, batch, error)) &&
           backend_run(speculation->backend, &batch->step, error);
}

// A drafter that reads the model's KV stands at the last position that has any, and is rotated to the newest token's.
static Span span_in_place(const DraftRequest *request, int made) {
    Span span = draft_span(request, 0, 1, 1);
    span.tokens += made;
    span.first_position--;
    if (!span.rotations) span.rotations = &request->span.first_position;
    return span;
}

// From there its window reaches one position further back than the newest token's, whose page the lease may not hold.
static bool can_draft_in_place(const ModelInfo *model, const Span *span) {
    int oldest = span->first_position - model->window.size;
    return span->first_position > 0 && !(model->window.size && oldest >= 0 && (oldest + 1) % PAGE_TOKENS == 0);
}

static bool run_mtp(Speculation *speculation, const DraftRequest *requests, int count, Error *error) {
    const ModelInfo *model = model_info(speculation->model);
    ProgramKind program = choose_program(model, requests, count);
    bool in_place = model->drafter.reads_models_kv;
    for (int i = 0; in_place && i < count; i++)
        if (!can_draft_in_place(model, &requests[i].span)) requests[i].job->draft_count = 0;
    for (int made = 0;; made++) {
        Batch batch;
        batch_begin(&batch);
        for (const DraftRequest *request = requests; request < requests + count; request++) {
            if (request->job->draft_count <= made) continue;
            Span span = in_place ? span_in_place(request, made) : draft_span(request, made, 1, 1);
            Sample *sample = batch_add(&batch, request->job, span);
            *sample = job_unmasked_sample(request->job);
            sample->wants_logprobs = false;
            sample->top_count = 0;
        }
        if (batch.step.span_count == 0) return true;
        speculation->round.draft_passes++;
        if (!run(speculation, &batch, program, error)) return false;
        for (int i = 0; i < batch.step.span_count; i++) {
            Job *job = batch.jobs[i];
            if (batch.sampled[i].chosen.token < 0)
                job->draft_count = made;
            else
                job->tokens[job->token_count + made] = token_of_row(speculation, &batch, batch.sampled[i].chosen.token);
        }
    }
}

// Puts a token among the first `count`, which are in order, and overwrites the one after them.
static void insert_by_score(ScoredToken *candidates, int count, ScoredToken moved) {
    for (; count > 0 && candidates[count - 1].logprob < moved.logprob; count--)
        candidates[count] = candidates[count - 1];
    candidates[count] = moved;
}

static void sort_by_score(ScoredToken *candidates, int count) {
    for (int i = 1; i < count; i++) insert_by_score(candidates, i, candidates[i]);
}

// A sample among a few candidates. It need not have the back end's bits: a near tie only costs a draft.
static int32_t pick(const Sample *sample, int position, ScoredToken *candidates, int count) {
    sort_by_score(candidates, count);
    if (sample->temperature == 0) return candidates[0].token;
    count = MIN(count, sample->top_k ? MIN(sample->top_k, TOP_TOKENS_MAX) : TOP_TOKENS_MAX);
    float weights[TOP_TOKENS_MAX], total = 0, kept = 0, best = -1;
    for (int i = 0; i < count; i++) {
        weights[i] = expf((candidates[i].logprob - candidates[0].logprob) / sample->temperature);
        total += weights[i];
    }
    int32_t token = candidates[0].token;
    uint64_t key = noise_key(sample->seed, position);
    for (int i = 0; i < count && kept < sample->top_p * total && weights[i] >= sample->min_p; i++) {
        kept += weights[i];
        float noisy = weights[i] / -logf(noise_uniform(key, candidates[i].token));
        if (noisy <= best) continue;
        best = noisy;
        token = candidates[i].token;
    }
    return token;
}

// More candidates than a sample ranks are found in the row's logits, which are fetched only for drafts that are wanted.
static bool find_candidates(const Speculation *speculation, Batch *batch, int index, ScoredToken *candidates, int count,
                            Error *error) {
    if (batch->samples[index].top_count) {
        memcpy(candidates, batch->sampled[index].top, (size_t)count * sizeof *candidates);
        return true;
    }
    const float *logits = batch->samples[index].raw_logits = speculation->logits;
    if (!speculation->backend->table->resample(speculation->backend, &batch->step, index, error)) return false;
    bool is_common = batch->step.program == PROGRAM_DRAFT_COMMON;
    for (int row = 0, rows = is_common ? COMMON_TOKENS : model_info(speculation->model)->vocabulary; row < rows; row++)
        if (row < count || logits[row] > candidates[count - 1].logprob)
            insert_by_score(candidates, MIN(row, count - 1), (ScoredToken){row, logits[row]});
    return true;
}

// From the samples of the batch that begin at `first`.
static bool select_drafts(const Speculation *speculation, Batch *batch, int first, Job *job, Error *error) {
    const ModelInfo *model = model_info(speculation->model);
    int count = MIN(model->drafter.candidates, model->vocabulary);
    for (int i = 0; i < job->draft_count; i++) {
        if (batch->sampled[first + i].chosen.token < 0) {
            job->draft_count = i;
            break;
        }
        ScoredToken candidates[DRAFT_CANDIDATES_MAX] = {0};
        if (!find_candidates(speculation, batch, first + i, candidates, count, error)) return false;
        for (ScoredToken *candidate = candidates; candidate < candidates + count; candidate++) {
            candidate->token = token_of_row(speculation, batch, candidate->token);
            candidate->logprob += edits_bias(&job->edits, candidate->token);
        }
        int position = job->token_count + i;
        if (model->drafter.rescores)
            model_rescore_drafts(speculation->model, job->tokens[position - 1], batch->samples[first + i].features,
                                 candidates, count);
        job->tokens[position] = pick(&job->sample, position - job->thinning.dropped, candidates, count);
    }
    return true;
}

static void add_block(const Speculation *speculation, Batch *batch, const DraftRequest *request) {
    const ModelInfo *model = model_info(speculation->model);
    const DrafterInfo *drafter = &model->drafter;
    Job *job = request->job;
    int drafts = request->span.row_count - 1;
    int ranked = drafter->candidates > TOP_TOKENS_MAX ? 0 : MIN(drafter->candidates, model->vocabulary);
    Sample *samples = batch_add(batch, job, draft_span(request, 0, drafts + !drafter->drafts_from_anchor, drafts));
    for (int i = 0; i < drafts; i++) {
        job->tokens[job->token_count + i] = drafter->mask_token;
        samples[i] = (Sample){.top_p = 1, .wants_logprobs = ranked > 0, .top_count = ranked};
        if (drafter->feature_count)
            samples[i].features = speculation->features + (samples + i - batch->samples) * drafter->feature_count;
    }
}

static bool run_dflash(Speculation *speculation, const DraftRequest *requests, int count, Error *error) {
    speculation->round.draft_passes = count > 0;
    ProgramKind program = choose_program(model_info(speculation->model), requests, count);
    for (int next = 0; next < count;) {
        Batch batch;
        batch_begin(&batch);
        while (next < count && batch.step.row_count + requests[next].span.row_count <= speculation->max_samples)
            add_block(speculation, &batch, &requests[next++]);
        if (!run(speculation, &batch, program, error)) return false;
        for (int i = 0, first = 0; i < batch.step.span_count; first += batch.spans[i++].sample_count)
            if (!select_drafts(speculation, &batch, first, batch.jobs[i], error)) return false;
    }
    return true;
}

bool drafter_passes_run(Speculation *speculation, const DraftRequest *requests, int count, Error *error) {
    bool is_mtp = model_info(speculation->model)->drafter.kind == DRAFTER_MTP;
    return (is_mtp ? run_mtp : run_dflash)(speculation, requests, count, error);
}
