#include "engine/schedule/job.h"

#include "base/os/clock.h"

#include <stdlib.h>

static bool check_token(int32_t token, const char *place, const EngineInfo *info, Error *error) {
    if (token >= 0 && token < info->model.vocabulary) return true;
    return FAIL(error, STATUS_INVALID, "%s has the token id %d, but the model's ids are 0 to %d", place, token,
                info->model.vocabulary - 1);
}

static bool check_request(const JobRequest *request, const EngineInfo *info, Error *error) {
    if (request->image_count && request->prompt_scores)
        return FAIL(error, STATUS_INVALID, "a prompt with images has no log-probabilities");
    if (request->prompt_count == 0) return FAIL(error, STATUS_INVALID, "the prompt is empty");
    if (request->prompt_count >= (size_t)info->context)
        return FAIL(error, STATUS_TOO_LARGE, "prompt is too long: %zu tokens > %d maximum", request->prompt_count,
                    info->context - 1);
    for (size_t i = 0; i < request->prompt_count; i++)
        if (!check_token(request->prompt[i], "the prompt", info, error)) return false;
    for (size_t i = 0; i < request->sampling.bias_count; i++)
        if (!check_token(request->sampling.biases[i].token, "logit_bias", info, error)) return false;
    return true;
}

void job_free(Job *job) {
    edits_free(&job->edits);
    repeats_free(&job->drafts.repeats);
    thinning_free(&job->thinning);
    prompt_images_free(&job->images);
    free(job->tokens);
    free(job->stop_tokens);
    free(job);
}

Job *job_create(const JobRequest *request, const EngineInfo *info, Error *error) {
    if (!check_request(request, info, error)) return NULL;
    Job *job = calloc(1, sizeof *job);
    if (!job) return FAIL_NULL(error, STATUS_NO_MEMORY, "out of memory");
    const Sampling *sampling = &request->sampling;
    int prompt_count = (int)request->prompt_count, room = info->context - prompt_count;
    job->listener = request->listener;
    job->is_background = request->is_background;
    job->token_count = job->result.prompt_tokens = prompt_count;
    job->token_limit = prompt_count + (request->max_tokens < 0 ? room : MIN(request->max_tokens, room));
    job->stop_token_count = request->stop_token_count;
    job->wants_drafts = !request->no_draft && !request->rescoring_room;
    job->next_scores = request->prompt_scores;
    job->score_stride = 1 + request->top_count;
    job->repeats_prompt = request->repeats_prompt;
    job->sparsity = request->no_sparse_prefill || request->prompt_scores || request->image_count ? SPARSITY_SETTLED
                                                                                                 : SPARSITY_UNDECIDED;
    job->scope = request->scope;
    job->epoch = request->epoch;
    job->system_end = request->system_end;
    job->reply_opener = request->reply_opener;
    job->branch = request->branch;
    job->result.cache.reason = CACHE_COLD;
    job->submit_time = clock_seconds();
    job->sample = (Sample){
        .temperature = sampling->temperature,
        .top_k = sampling->top_k,
        .top_p = sampling->top_p,
        .min_p = sampling->min_p,
        .seed = sampling->seed,
        .wants_logprobs = request->wants_logprobs,
        .top_count = MIN(MIN(request->top_count, TOP_TOKENS_MAX), info->model.vocabulary),
        .raw_logits = request->rescoring_room,
    };
    job->vocabulary = info->model.vocabulary;

    job->tokens = malloc((size_t)job->token_limit * sizeof *job->tokens);
    job->stop_tokens = malloc((job->stop_token_count + 1) * sizeof *job->stop_tokens);
    if (!job->tokens || !job->stop_tokens || !edits_begin(&job->edits, sampling, request->prompt, prompt_count)) {
        job_free(job);
        return FAIL_NULL(error, STATUS_NO_MEMORY, "out of memory");
    }
    memcpy(job->tokens, request->prompt, request->prompt_count * sizeof *job->tokens);
    for (size_t i = 0; i < request->stop_token_count; i++) job->stop_tokens[i] = request->stop_tokens[i];
    if (prompt_images_create(&job->images, request, info, job->tokens, job->token_limit, error)) return job;
    job_free(job);
    return NULL;
}

static void ignore_end(void *context, const JobResult *result) {
    (void)context, (void)result;
}

// The checks refuse a conversation that is longer than this run's context. They also refuse one from a sparse prefill
// or with images, since the keys of gaps and of images' rows lie outside the vocabulary.
Job *job_create_upkeep(const LeaseRequest *request, const EngineInfo *info) {
    Error ignored;
    Job *job = job_create(&(JobRequest){.prompt = request->keys,
                                        .prompt_count = (size_t)request->token_count,
                                        .sampling.repeat_penalty = 1,
                                        .no_sparse_prefill = true,
                                        .is_background = true,
                                        .listener.on_end = ignore_end},
                          info, &ignored);
    if (!job) return NULL;
    job->upkeep = *request;
    job->upkeep.keys = job->tokens;
    return job;
}

LeaseRequest job_lease_request(const Job *job) {
    if (job_is_upkeep(job)) return job->upkeep;
    const Thinning *thinning = &job->thinning;
    return (LeaseRequest){.keys = thinning->dropped ? thinning->keys : job_keys(job),
                          .token_count = job->token_count - thinning->dropped,
                          .token_limit = job->token_limit - thinning->dropped,
                          .fresh_count = job_is_scoring(job) ? job->token_count - 1 - job->scored_count : 0,
                          .branch = thinning->dropped ? (Branch){0} : job->branch,
                          .system_end = thinning_hint(thinning, job->system_end),
                          .reply_opener = thinning_hint(thinning, job->reply_opener),
                          .scope = job->scope,
                          .epoch = job->epoch};
}

void job_start(Job *job) {
    job->is_ready = true;
    if (job->has_started) return; // it was suspended
    job->has_started = true;
    job->start_time = clock_seconds();
    job->result.cache = job_is_scoring(job) ? (CacheReport){.reason = CACHE_SCORING} : lease_report(job->lease);
    job->result.cache.matched = thinning_position(&job->thinning, job->result.cache.matched);
    job->result.cache.resumed = thinning_position(&job->thinning, job->result.cache.resumed);
    job->result.dropped_tokens = job->thinning.dropped;
    job->result.cached_tokens = job->result.cache.resumed;
    job->result.load_seconds = job->start_time - job->load_time;
    if (job->listener.on_start) job->listener.on_start(job->listener.context, &job->result.cache);
}

void job_end(Job *job, JobEnd end) {
    job->has_ended = true;
    job->result.end = end;
}

void job_fail(Job *job, const Error *error) {
    job->result.error = *error;
    job_end(job, JOB_FAILED);
}

void job_finish(Job *job) {
    double now = clock_seconds(), start = job->has_started ? job->start_time : now;
    job->result.queue_seconds = start - job->submit_time - job->result.load_seconds - job->score_seconds;
    job->result.prefill_seconds = (job->result.reply_tokens ? job->first_token_time : now) - start + job->score_seconds;
    job->listener.on_end(job->listener.context, &job->result);
    job_free(job);
}

Sample job_unmasked_sample(const Job *job) {
    Sample sample = job->sample;
    sample.edits = BUFFER_ITEMS(&job->edits.edits, LogitEdit);
    sample.edit_count = (int)BUFFER_COUNT(&job->edits.edits, LogitEdit);
    return sample;
}

static bool is_stop_token(const Job *job, int32_t token) {
    for (size_t i = 0; i < job->stop_token_count; i++)
        if (job->stop_tokens[i] == token) return true;
    return false;
}

static bool check_finite(Job *job, int32_t token, int position, Error *error) {
    job->is_tainted = token == SAMPLED_NOT_FINITE;
    return !job->is_tainted ||
           FAIL(error, STATUS_COMPUTE, "the model gave a non-finite logit at position %d", position);
}

void job_take_score(Job *job, const Sampled *sampled) {
    Error error;
    if (!check_finite(job, sampled->chosen.token, ++job->scored_count, &error)) {
        job_fail(job, &error);
        return;
    }
    job->next_scores[0] = sampled->chosen;
    memcpy(job->next_scores + 1, sampled->top, (size_t)job->sample.top_count * sizeof *sampled->top);
    job->next_scores += job->score_stride;
}

static bool append_token(Job *job, int32_t token, Error *error) {
    if (!check_finite(job, token, job->token_count, error)) return false;
    if (token == SAMPLED_NOTHING_ALLOWED)
        return FAIL(error, STATUS_INVALID, "the request's biases and constraints allow no token");
    if (job->images.keys) job->images.keys[job->token_count] = token;
    job->tokens[job->token_count++] = token;
    thinning_extend(&job->thinning, job->tokens, job->token_count);
    return edits_add_reply_token(&job->edits, job->tokens, job->token_count) || FAIL_NO_MEMORY(error);
}

void job_take_token(Job *job, const Sampled *sampled) {
    Error error;
    if (!append_token(job, sampled->chosen.token, &error)) {
        job_fail(job, &error);
        return;
    }
    double now = clock_seconds();
    if (job->result.reply_tokens++ == 0) job->first_token_time = now;
    job->result.decode_seconds = now - job->first_token_time;

    bool wants_more = !job->listener.on_token || job->listener.on_token(job->listener.context, sampled);
    if (is_stop_token(job, sampled->chosen.token))
        job_end(job, JOB_STOP_TOKEN);
    else if (!wants_more)
        job_end(job, JOB_STOPPED);
    else if (job->token_count == job->token_limit)
        job_end(job, JOB_LENGTH);
}
