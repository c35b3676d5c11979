// A prompt that is longer than the scorer's context is read in equal pieces, each between the prompt's head and tail.
#include "engine/sparse/scorer.h"

#include "backend/open.h"
#include "engine/speculative/draft_setup.h"
#include "text/tokenizer.h"

#include <stdlib.h>

enum {
    LOOKAHEAD_TOKENS = 8,
    CONTEXT_MIN = 1024,
    CONTEXT_MAX = 32768 + CONTEXT_MIN, // bounds its memory, and the square in its attention's time
};

static const Sample LOOKAHEAD_SAMPLE = {.temperature = 0.6F, .top_p = 0.95F};

struct Scorer {
    Backend *backend;
    Model *model;
    int context, chunk_rows, page_count, window_count;
    Slab **pages, *state;
    Slab **window_pages; // the first `window_count` are reused in a ring
    float *key_weights;

    const int32_t *prompt;
    int prompt_count, first;
    float *scores;
    int chunk_count, piece_chunks_max;
    int piece_begin, piece_end; // in chunks

    int32_t *tokens; // the head, the piece, the tail and the lookahead
    int token_count; // without the lookahead
    int position;
};

static bool is_model(void *info, const Checkpoint *scorer, Error *error) {
    return model_describe(scorer, info, error);
}

bool scorer_source_open(ScorerSource *source, const EngineOptions *options, const ModelInfo *model, int context,
                        Error *error) {
    *source = (ScorerSource){0};
    if (model->vocabulary > 1 << GAP_SHIFT)
        return FAIL(error, STATUS_UNSUPPORTED, "--sparse-prefill needs a model of at most %d token ids",
                    1 << GAP_SHIFT);
    source->checkpoint = draft_setup_open_helper(options->sparse.scorer,
                                                 (HubOptions){.check = {.accepts = is_model, .context = &source->info}},
                                                 options->previews_helpers, error);
    bool ok = source->checkpoint && model_describe(source->checkpoint, &source->info, error) &&
              (source->info.context >= CONTEXT_MIN ||
               FAIL(error, STATUS_UNSUPPORTED, "the scorer's context of %d tokens is under %d", source->info.context,
                    CONTEXT_MIN));
    if (!ok) error_prefix(error, "--sparse-prefill");
    source->context = MIN(MIN(source->info.context, CONTEXT_MAX), MAX(context + LOOKAHEAD_TOKENS, CONTEXT_MIN));
    return ok;
}

void scorer_source_close(ScorerSource *source) {
    if (source->checkpoint) checkpoint_close(source->checkpoint);
    source->checkpoint = NULL;
}

// Models of one family differ in a few special tokens. The scorer only misreads those.
static bool compare_tokenizers(const Tokenizer *model, const Tokenizer *scorer, Error *error) {
    for (int32_t token = 0; token < MAX(tokenizer_size(model), tokenizer_size(scorer)); token++) {
        Str own = tokenizer_bytes(model, token), other = tokenizer_bytes(scorer, token);
        if ((tokenizer_kind(model, token) == TOKEN_ORDINARY || tokenizer_kind(scorer, token) == TOKEN_ORDINARY) &&
            !str_equal(own, other))
            return FAIL(error, STATUS_INVALID,
                        "the scorer has another tokenizer than the model: they differ at token %d", token);
    }
    return true;
}

bool scorer_source_check(const ScorerSource *source, const Checkpoint *model, Error *error) {
    Tokenizer *own = tokenizer_load(model, error), *other = own ? tokenizer_load(source->checkpoint, error) : NULL;
    bool ok = other && compare_tokenizers(own, other, error);
    if (!ok) error_prefix(error, "--sparse-prefill");
    tokenizer_destroy(own);
    tokenizer_destroy(other);
    return ok;
}

static bool create_slabs(Scorer *scorer, Error *error) {
    Backend *backend = scorer->backend;
    bool ok = !model_info(scorer->model)->delta_layers ||
              (scorer->state = backend->table->slab_create(backend, SLAB_STATE, error));
    for (int i = 0; ok && i < scorer->page_count; i++) {
        ok = (scorer->pages[i] = backend->table->slab_create(backend, SLAB_PAGE, error));
        if (ok && i < scorer->window_count)
            ok = (scorer->window_pages[i] = backend->table->slab_create(backend, SLAB_WINDOW, error));
        else if (scorer->window_count)
            scorer->window_pages[i] = scorer->window_pages[i % scorer->window_count];
    }
    return ok;
}

static bool load(Scorer *scorer, const ScorerSource *source, const BackendOptions *options, int chunk_rows,
                 Error *error) {
    int window = source->info.window.size;
    scorer->context = source->context;
    scorer->chunk_rows = chunk_rows;
    scorer->page_count = CEIL_DIV(scorer->context, PAGE_TOKENS);
    scorer->window_count = window ? MIN(CEIL_DIV(window + chunk_rows, PAGE_TOKENS) + 1, scorer->page_count) : 0;
    scorer->pages = (Slab **)calloc((size_t)scorer->page_count, sizeof(Slab *));
    scorer->window_pages = (Slab **)calloc((size_t)scorer->page_count, sizeof(Slab *));
    scorer->tokens = calloc((size_t)scorer->context + 1, sizeof *scorer->tokens);
    scorer->key_weights = calloc((size_t)scorer->context, sizeof *scorer->key_weights);
    if (!scorer->pages || !scorer->window_pages || !scorer->tokens || !scorer->key_weights)
        return FAIL_NO_MEMORY(error);
    BackendOptions exact = *options;
    exact.kv_type = KV_F16;
    scorer->backend = backend_open(&exact, error);
    const ModelLimits limits = {.max_rows = chunk_rows,
                                .max_spans = 1,
                                .max_samples = 1,
                                .max_positions = scorer->context,
                                .weighs_keys = true};
    scorer->model = scorer->backend ? model_load(source->checkpoint, NULL, scorer->backend, &limits, error) : NULL;
    return scorer->model && create_slabs(scorer, error);
}

Scorer *scorer_load(const ScorerSource *source, const BackendOptions *options, int chunk_rows, Error *error) {
    Scorer *scorer = calloc(1, sizeof *scorer);
    if (!scorer) return FAIL_NULL(error, STATUS_NO_MEMORY, "out of memory");
    if (load(scorer, source, options, chunk_rows, error)) return scorer;
    error_prefix(error, "--sparse-prefill");
    scorer_destroy(scorer);
    return NULL;
}

void scorer_destroy(Scorer *scorer) {
    if (!scorer) return;
    Backend *backend = scorer->backend;
    if (backend) {
        for (int i = 0; i < scorer->page_count; i++) backend->table->slab_destroy(backend, scorer->pages[i]);
        for (int i = 0; i < scorer->window_count; i++) backend->table->slab_destroy(backend, scorer->window_pages[i]);
        backend->table->slab_destroy(backend, scorer->state);
        backend->table->destroy(backend);
    }
    model_destroy(scorer->model);
    free((void *)scorer->pages);
    free((void *)scorer->window_pages);
    free(scorer->tokens);
    free(scorer->key_weights);
    free(scorer);
}

const Backend *scorer_backend(const Scorer *scorer) {
    return scorer->backend;
}

// The model's head may be wider than the scorer's.
static void append_tokens(Scorer *scorer, int begin, int end) {
    int vocabulary = model_info(scorer->model)->vocabulary;
    for (int i = begin; i < end; i++)
        scorer->tokens[scorer->token_count++] = scorer->prompt[i] < vocabulary ? scorer->prompt[i] : 0;
}

static int chunk_position(const Scorer *scorer, int chunk) {
    return scorer->first + chunk * SPARSE_CHUNK;
}

static void begin_piece(Scorer *scorer, int first_chunk) {
    scorer->piece_begin = first_chunk;
    scorer->piece_end = MIN(first_chunk + scorer->piece_chunks_max, scorer->chunk_count);
    scorer->token_count = scorer->position = 0;
    append_tokens(scorer, 0, SCORER_HEAD_TOKENS);
    append_tokens(scorer, chunk_position(scorer, first_chunk), chunk_position(scorer, scorer->piece_end));
    append_tokens(scorer, chunk_position(scorer, scorer->chunk_count), scorer->prompt_count);
}

void scorer_begin(Scorer *scorer, const int32_t *tokens, int token_count, int first, float *scores) {
    scorer->prompt = tokens;
    scorer->prompt_count = token_count;
    scorer->first = first;
    scorer->scores = scores;
    scorer->chunk_count = scorer_chunk_count(first, token_count);
    int tail = token_count - chunk_position(scorer, scorer->chunk_count);
    int room = (scorer->context - SCORER_HEAD_TOKENS - tail - LOOKAHEAD_TOKENS) / SPARSE_CHUNK;
    scorer->piece_chunks_max = CEIL_DIV(scorer->chunk_count, CEIL_DIV(scorer->chunk_count, room));
    begin_piece(scorer, 0);
}

int scorer_ready_rows(const Scorer *scorer) {
    return scorer->piece_begin < scorer->chunk_count
               ? MIN(MAX(scorer->token_count - scorer->position, 1), scorer->chunk_rows)
               : 0;
}

static void add_scores(Scorer *scorer) {
    const float *weight = scorer->key_weights + SCORER_HEAD_TOKENS;
    for (int chunk = scorer->piece_begin; chunk < scorer->piece_end; chunk++)
        for (int i = 0; i < SPARSE_CHUNK; i++) scorer->scores[chunk] += *weight++;
}

bool scorer_step(Scorer *scorer, int rows, Error *error) {
    bool looks_ahead = scorer->position >= scorer->token_count,
         samples = scorer->position + rows >= scorer->token_count;
    const Span span = {.tokens = scorer->tokens + scorer->position,
                       .row_count = rows,
                       .first_position = scorer->position,
                       .pages = scorer->pages,
                       .window_pages = scorer->window_count ? scorer->window_pages : NULL,
                       .state = scorer->state,
                       .sample_count = samples};
    Sampled sampled = {0};
    const Step step = {.spans = &span,
                       .span_count = 1,
                       .row_count = rows,
                       .samples = &LOOKAHEAD_SAMPLE,
                       .sampled = &sampled,
                       .sample_count = samples,
                       .key_weights = looks_ahead ? scorer->key_weights : NULL};
    if (!backend_run(scorer->backend, &step, error)) return false;
    if (sampled.chosen.token < 0) return FAIL(error, STATUS_COMPUTE, "the scorer gave a non-finite logit");
    scorer->position += rows;
    if (samples) scorer->tokens[scorer->position] = sampled.chosen.token;
    if (looks_ahead) add_scores(scorer);
    if (scorer->position == scorer->token_count + LOOKAHEAD_TOKENS) begin_piece(scorer, scorer->piece_end);
    return true;
}
