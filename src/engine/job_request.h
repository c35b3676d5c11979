// What a caller asks of the engine, and what it hears back.
#pragma once

#include "base/error.h"
#include "cache/store/store.h"
#include "cache/tree/branch.h"
#include "cache/tree/report.h"
#include "model/vision/image_layout.h"

typedef struct {
    int32_t token;
    float bias; // may be -INFINITY
} LogitBias;

typedef struct {
    float temperature, top_p, min_p; // as in Sample
    int top_k;
    float repeat_penalty; // 1 for none; on tokens among the last `repeat_window` of prompt and reply
    int repeat_window;    // -1 for all of them
    float presence_penalty, frequency_penalty; // on the reply's tokens, as OpenAI defines them
    const LogitBias *biases;
    size_t bias_count;
    uint64_t seed;
} Sampling;

typedef enum {
    JOB_STOP_TOKEN,
    JOB_STOPPED, // by on_token
    JOB_LENGTH,  // max_tokens, or the end of the context
    JOB_CANCELLED,
    JOB_FAILED,
} JobEnd;

typedef struct {
    JobEnd end;
    Error error; // of JOB_FAILED
    int prompt_tokens;
    int cached_tokens;  // of the prompt, that were not computed
    int dropped_tokens; // of the prompt, that a sparse prefill left out, now or in an earlier turn
    CacheReport cache;
    int reply_tokens; // with the stop token
    int draft_tokens, accepted_draft_tokens;
    double queue_seconds;
    double load_seconds;    // of the cached prefix
    double prefill_seconds; // until the first token
    double decode_seconds;  // from the first token to the last
} JobResult;

// Called on the engine's thread, so they must not block. Only on_end is required.
typedef struct {
    void *context;
    void (*on_start)(void *context, const CacheReport *cache); // once its prefix is in place, before its first step
    void (*on_prefill)(void *context, int done_tokens, int prompt_tokens); // after each step that leaves some to do
    // NULL if the token that was sampled freely may stand. Otherwise the tokens to sample from in its place, as in
    // Sample, valid until the job's next call. So a reply that keeps to its constraint is the reply that it is without
    // one.
    const uint32_t *(*allowed_tokens)(void *context, int32_t sampled);
    bool (*on_token)(void *context, const Sampled *sampled); // stop tokens too; false ends the job
    void (*on_end)(void *context, const JobResult *result);  // the last call, made exactly once
} JobListener;

// Gives an image's pixels. The engine asks only when it has to compute the image, and never on its own thread.
typedef struct ImageSource {
    // Fills image_pixel_bytes(layout) bytes. If it fails, the job fails with its error. STATUS_BUSY says that its
    // request has ended, so that another job with the same image uses its own source. It runs in an Allowance,
    // which is cancelled once the image is to give way.
    bool (*draw)(struct ImageSource *source, const ImageLayout *layout, uint8_t *pixels, Error *error);
    // From any thread. The engine holds a source from engine_submit on, and perhaps a little past the job's on_end.
    void (*hold)(struct ImageSource *source);
    void (*release)(struct ImageSource *source);
} ImageSource;

typedef struct {
    Key digest;     // of all that decides its pixels, apart from the layout
    ImageSize size; // upright and not yet resized, as image_layout was given it
    // In the prompt. Its pieces are the first runs of `piece_tokens` from here on that all have this token's id.
    int first_token;
    ImageSource *source;
} JobImage;

typedef struct {
    const int32_t *prompt;
    size_t prompt_count;
    const JobImage *images; // in the prompt's order
    size_t image_count;
    Key scope;        // it shares work only with jobs of the same one
    StoreEpoch epoch; // in which its request began: it keeps nothing if the cache has been cleared since
    // Positions that later prompts are likely to share up to, for the cache; 0 if unknown.
    int system_end, reply_opener;
    Branch branch;
    int max_tokens; // a ceiling, clamped to the context left; -1 for none
    const int32_t *stop_tokens;
    size_t stop_token_count;
    Sampling sampling;
    bool wants_logprobs;
    int top_count;
    // NULL, or [prompt_count - 1][1 + top_count]: for each token of the prompt but the first, its own log-probability
    // and the likeliest tokens'. It is full by the first call of on_token, or at an end by JOB_LENGTH.
    ScoredToken *prompt_scores;
    // NULL, or room for sampler_rescore, whose scores its tokens then get. Such a job has no drafts.
    float *rescoring_room;
    bool repeats_prompt; // of the job submitted before it, so it waits for that one's prefill however short that is
    bool no_draft;
    bool no_sparse_prefill;
    // It runs only while there is no other job, and gives way within a step. It is cancelled by a job whose prompt
    // goes on from its own or that replaces its branch, or once ENGINE_BACKGROUND_MAX newer ones wait.
    bool is_background;
    JobListener listener;
} JobRequest;

typedef uint64_t JobId; // never 0, and never used twice
