// The reply parser runs on the engine's thread, so that a stop ends the job at the very token that completes it.
//
// Invariants:
// 1. The engine's thread appends events to `queued`, under the lock. The thread that takes them swaps that buffer with
//    `taken`, and reads `taken` without the lock.
// 2. `reply` holds just what the events taken so far have said, and only the taker uses it.
// 3. GENERATION_END is taken once, after the job has ended and every other event has been taken.
// 4. A generation is freed only after its job has ended, since the engine's thread calls into it until then.
#include "chat/generation/generation.h"

#include "backend/cpu/ops/sampler.h"
#include "chat/generation/constraint.h"
#include "chat/generation/next_turn.h"
#include "chat/prompt/miss_reason.h"

#include <math.h>
#include <pthread.h>
#include <sodium.h>
#include <stdlib.h>

#define CONSTRAINT_GROWTH_BYTES (512 * KIB) // set aside before it starts, so that few fail midway
enum {
    BYTES_PER_TOKEN = 16,  // the engine's copy, the penalties' and the reply's
    BYTES_PER_SCORE = 128, // of a prompt, as the answer spells it and as that is sent
    COPIES_OF_TEXT = 6,    // the parser's, the reply's, its record's and those in the answer
};

enum { TOKEN_TAGS_MAX = 5 };

struct Generation {
    const ChatModel *model;
    const Prompt *prompt;
    GenerationOptions options;
    Arena arena;
    Tool *tools; // the listed ones and the deferred ones
    size_t tool_count;
    Buffer rescoring_room; // the engine's
    Buffer stop_tokens;    // int32_t items: the model's, and then the options'
    Str token_tags[TOKEN_TAGS_MAX];
    JobId job;

    // The engine's thread holds the lock for the whole of each of its calls, so once `job_ended` has been seen it is
    // done with the generation.
    pthread_mutex_t lock;
    pthread_cond_t changed;
    ReplyParser *parser;
    Constraint *constraint; // may be NULL
    int reasoning_tokens;
    CacheReport start;
    Buffer queued; // each event is followed by its text
    bool call_limit_reached, job_ended;
    JobResult result;
    ReplyOutcome outcome;

    // The taker's own.
    Buffer taken;
    size_t taken_offset;
    bool end_was_taken;
    Reply reply;
};

static void enqueue(Generation *self, const GenerationEvent *event) {
    if (!buffer_reserve(&self->queued, sizeof *event + event->text.size)) return;
    buffer_append(&self->queued, event, sizeof *event);
    buffer_append_str(&self->queued, event->text);
}

static void publish_and_unlock(Generation *self) {
    pthread_cond_signal(&self->changed);
    if (self->options.wake) self->options.wake(self->options.wake_context);
    pthread_mutex_unlock(&self->lock);
}

static void on_reply_event(void *context, ReplyEventKind kind, Str text) {
    static const GenerationEventKind kinds[] = {
        [REPLY_REASONING] = GENERATION_REASONING,   [REPLY_TEXT] = GENERATION_TEXT,
        [REPLY_CALL_BEGIN] = GENERATION_CALL_BEGIN, [REPLY_CALL_ARGUMENTS] = GENERATION_CALL_ARGUMENTS,
        [REPLY_CALL_END] = GENERATION_CALL_END,
    };
    Generation *self = context;
    if (self->call_limit_reached) return;
    enqueue(self, &(GenerationEvent){.kind = kinds[kind], .text = text});
    self->call_limit_reached = kind == REPLY_CALL_END && self->options.single_call;
}

static void on_start(void *context, const CacheReport *cache) {
    Generation *self = context;
    pthread_mutex_lock(&self->lock);
    self->start = *cache;
    enqueue(self, &(GenerationEvent){.kind = GENERATION_START});
    publish_and_unlock(self);
}

static const uint32_t *allowed_tokens(void *context, int32_t sampled) {
    Generation *self = context;
    Allowance *outer = allowance_enter(self->options.allowance);
    const uint32_t *mask = constraint_allowed(
        self->constraint, reply_parser_in_reasoning(self->parser) ? self->reasoning_tokens : -1, sampled);
    allowance_enter(outer);
    return mask;
}

static void on_prefill(void *context, int done_tokens, int prompt_tokens) {
    Generation *self = context;
    pthread_mutex_lock(&self->lock);
    enqueue(self, &(GenerationEvent){
                      .kind = GENERATION_PROGRESS, .done_tokens = done_tokens, .prompt_tokens = prompt_tokens});
    publish_and_unlock(self);
}

static bool is_shown(const Generation *self, int32_t token) {
    for (size_t i = 0; i < BUFFER_COUNT(&self->stop_tokens, int32_t); i++)
        if (BUFFER_ITEMS(&self->stop_tokens, int32_t)[i] == token) return false;
    TokenKind kind = tokenizer_kind(self->model->tokenizer, token);
    return kind == TOKEN_ORDINARY || kind == TOKEN_ADDED;
}

static bool feed_token(Generation *self, int32_t token) {
    if (!is_shown(self, token)) return true;
    const Tokenizer *tokenizer = self->model->tokenizer;
    bool is_added = tokenizer_kind(tokenizer, token) == TOKEN_ADDED;
    return (is_added ? reply_parser_feed_added : reply_parser_feed)(self->parser, tokenizer_bytes(tokenizer, token));
}

static bool on_token(void *context, const Sampled *sampled) {
    Generation *self = context;
    int32_t token = sampled->chosen.token;
    pthread_mutex_lock(&self->lock);
    enqueue(self, &(GenerationEvent){.kind = GENERATION_TOKEN, .sampled = *sampled});
    Allowance *outer = allowance_enter(self->options.allowance);
    if (self->constraint) constraint_accept(self->constraint, token);
    allowance_enter(outer);
    self->reasoning_tokens += reply_parser_in_reasoning(self->parser);
    bool goes_on = feed_token(self, token);
    constraint_set_in_fence(self->constraint, reply_parser_in_fence(self->parser));
    goes_on = goes_on && !self->call_limit_reached && !self->queued.failed;
    publish_and_unlock(self);
    return goes_on;
}

static void on_end(void *context, const JobResult *result) {
    Generation *self = context;
    pthread_mutex_lock(&self->lock);
    self->outcome = reply_parser_finish(self->parser, result->end == JOB_STOP_TOKEN);
    self->result = *result;
    if (result->end == JOB_FAILED && self->constraint) constraint_failed(self->constraint, &self->result.error);
    self->job_ended = true;
    publish_and_unlock(self);
}

GenerationOptions generation_defaults(const ChatModel *model) {
    GenerationOptions options = {.sampling = model->sampling, .max_tokens = -1, .thinking_budget = -1};
    randombytes_buf(&options.sampling.seed, sizeof options.sampling.seed);
    return options;
}

static bool check_continuing(const Prompt *prompt, const GenerationOptions *options, Error *error) {
    if (prompt->begun.size && prompt->reasoning != REASONING_OPEN && options->answer.form != ANSWER_TEXT)
        return FAIL(error, STATUS_INVALID,
                    "the text of the assistant's last message cannot be continued under a form of answer, such as a "
                    "JSON schema: leave out one of the two");
    return true;
}

static bool gather_tools(Generation *self, const Prompt *prompt, Error *error) {
    self->tool_count = prompt->tool_count + self->options.deferred_tool_count;
    self->tools = ARENA_NEW(&self->arena, Tool, self->tool_count);
    if (!self->tools) return FAIL_NO_MEMORY(error);
    for (size_t i = 0; i < self->tool_count; i++)
        self->tools[i] =
            i < prompt->tool_count ? prompt->tools[i] : self->options.deferred_tools[i - prompt->tool_count];
    return true;
}

static bool gather_stop_tokens(Generation *self, Error *error) {
    const TokenizerSettings *settings = tokenizer_settings(self->model->tokenizer);
    buffer_append(&self->stop_tokens, settings->stop_tokens, settings->stop_token_count * sizeof(int32_t));
    buffer_append(&self->stop_tokens, self->options.stop_tokens, self->options.stop_token_count * sizeof(int32_t));
    return !self->stop_tokens.failed || FAIL_NO_MEMORY(error);
}

// A prompt that is too long gets no room, so that the engine refuses it for its length.
static bool make_room_for_scores(Generation *self, Error *error) {
    int count = self->reply.job.prompt_tokens - 1;
    if (!self->options.scores_prompt || count < 1 || count >= engine_info(self->model->engine)->context) return true;
    size_t size = (size_t)count * (size_t)(1 + self->options.top_count) * sizeof(ScoredToken);
    return buffer_extend(&self->reply.prompt_scores, size) || FAIL_NO_MEMORY(error);
}

static bool make_room_for_rescoring(Generation *self, Error *error) {
    size_t size = sampler_rescoring_bytes(engine_info(self->model->engine)->model.vocabulary);
    return !self->options.scores_kept || buffer_extend(&self->rescoring_room, size) || FAIL_NO_MEMORY(error);
}

static bool needs_opener(const GenerationOptions *options, const Tool *tool) {
    if (options->tool_choice == TOOLS_REQUIRED) return true;
    for (size_t i = 0; i < options->allowed_tool_count; i++)
        if (str_equal(options->allowed_tools[i], tool->name)) return tool_is_held(tool);
    return tool_is_held(tool) || options->allowed_tool_count;
}

// A grammar reads a JSON call's tags as bytes, and the model has seen no token for those that the messages' text
// spells.
static void list_token_tags(Generation *self, const TemplateTraits *traits, ReplyParserOptions *parsing) {
    Tags thought = thought_tags(traits->thoughts), call = outer_call_tags(traits->calls, traits->list_tags);
    if (traits->thoughts == THOUGHTS_CHANNEL) thought.open = CHANNEL_BARE_TAG;
    const char *const tags[TOKEN_TAGS_MAX] = {thought.open, thought.close, call.open, call.close, GEMMA_QUOTE};
    bool is_json = traits->calls != CALLS_XML && traits->calls != CALLS_GEMMA;
    bool calls_are_bytes = (parsing->has_grammar && is_json) || traits->tools_place != TOOLS_IN_TEMPLATE;
    for (size_t i = 0; i < (calls_are_bytes ? 2 : COUNT_OF(tags)); i++)
        if (tokenizer_find_added(self->model->tokenizer, str_from(tags[i])) >= 0)
            self->token_tags[parsing->token_tag_count++] = str_from(tags[i]);
    parsing->token_tags = self->token_tags;
}

static bool create_parser(Generation *self, const Prompt *prompt, Error *error) {
    ToolSchema *tools = ARENA_NEW(&self->arena, ToolSchema, self->tool_count);
    if (!tools) return FAIL_NO_MEMORY(error);
    for (size_t i = 0; i < self->tool_count; i++)
        tools[i] =
            (ToolSchema){self->tools[i].name, self->tools[i].parameters, needs_opener(&self->options, &self->tools[i])};
    bool may_call = prompt->tool_count && self->options.tool_choice != TOOLS_NONE;
    ReplyParserOptions parsing = {.reasoning = prompt->reasoning,
                                  .begun = prompt->begun,
                                  .thoughts = prompt->thoughts,
                                  .answer_has_form = self->options.answer.form != ANSWER_TEXT,
                                  .has_grammar = constraint_has_grammar(self->constraint),
                                  .calls = may_call ? prompt->calls : CALLS_NONE,
                                  .tools = tools,
                                  .tool_count = self->tool_count,
                                  .stops = self->options.stops,
                                  .stop_count = self->options.stop_count,
                                  .on_event = on_reply_event,
                                  .context = self};
    if (prompt->traits) {
        parsing.may_think_anyway = prompt->traits->reasons;
        parsing.list_tags = prompt->traits->list_tags;
        list_token_tags(self, prompt->traits, &parsing);
    }
    self->parser = reply_parser_create(&parsing);
    return self->parser || FAIL_NO_MEMORY(error);
}

static void ban_token(Buffer *biases, int32_t token) {
    for (size_t i = 0; i < BUFFER_COUNT(biases, LogitBias); i++) {
        if (BUFFER_ITEMS(biases, LogitBias)[i].token != token) continue;
        BUFFER_ITEMS(biases, LogitBias)[i].bias = -INFINITY;
        return;
    }
    if (token >= 0) buffer_append(biases, &(LogitBias){token, -INFINITY}, sizeof(LogitBias));
}

// The engine adds up a token's biases, so none of the request's can lift these.
static void ban_suppressed_tokens(Buffer *biases, const ChatModel *model) {
    const TokenizerSettings *settings = tokenizer_settings(model->tokenizer);
    for (size_t i = 0; i < settings->suppressed_token_count; i++)
        if (settings->suppressed_tokens[i] < engine_info(model->engine)->model.vocabulary)
            buffer_append(biases, &(LogitBias){settings->suppressed_tokens[i], -INFINITY}, sizeof(LogitBias));
}

size_t generation_running_bytes(const Generation *generation, size_t prompt_tokens) {
    const Reply *reply = &generation->reply;
    size_t text = reply->text.size + reply->reasoning.size;
    for (size_t i = 0; i < reply_call_count(reply); i++)
        text += sizeof(ReplyCall) + reply_call(reply, i)->arguments.size;
    return (prompt_tokens + BUFFER_COUNT(&reply->tokens, int32_t)) * BYTES_PER_TOKEN + text * COPIES_OF_TEXT +
           BUFFER_COUNT(&reply->prompt_scores, ScoredToken) * BYTES_PER_SCORE +
           generation->options.sampling.bias_count * sizeof(LogitBias) * 2 + generation->taken.capacity * 2;
}

size_t generation_grammar_bytes(const Generation *generation) {
    if (!generation->constraint || !generation->options.allowance) return 0;
    size_t grown = generation->options.allowance->used;
    return MAX(grown, CONSTRAINT_GROWTH_BYTES);
}

static bool has_room_to_run(const Generation *self, size_t prompt_tokens, Error *error) {
    size_t bytes = generation_running_bytes(self, prompt_tokens) + generation_grammar_bytes(self);
    if (!allowance_take(bytes)) return FAIL_NO_MEMORY(error);
    allowance_give_back(bytes);
    return true;
}

static bool submit(Generation *self, const Prompt *prompt, Error *error) {
    const GenerationOptions *options = &self->options;
    const TokenizerSettings *settings = tokenizer_settings(self->model->tokenizer);
    Buffer biases = {0};
    ban_suppressed_tokens(&biases, self->model);
    buffer_append(&biases, options->sampling.biases, options->sampling.bias_count * sizeof(LogitBias));
    for (size_t i = 0; options->ignore_eos && i < settings->stop_token_count; i++)
        ban_token(&biases, settings->stop_tokens[i]);
    if (prompt->pin.shown.tool_count && (options->tool_choice == TOOLS_NONE || !prompt->tool_count))
        ban_token(&biases,
                  tokenizer_find_added(self->model->tokenizer,
                                       str_from(outer_call_tags(prompt->calls, prompt->traits->list_tags).open)));

    JobRequest request = {.prompt = BUFFER_ITEMS(&prompt->tokens, int32_t),
                          .prompt_count = BUFFER_COUNT(&prompt->tokens, int32_t),
                          .images = BUFFER_ITEMS(&prompt->images, JobImage),
                          .image_count = BUFFER_COUNT(&prompt->images, JobImage),
                          .scope = prompt->scope,
                          .epoch = prompt->epoch,
                          .system_end = prompt->system_end,
                          .reply_opener = prompt->reply_opener,
                          .branch = prompt->branch,
                          .max_tokens = options->max_tokens,
                          .stop_tokens = BUFFER_ITEMS(&self->stop_tokens, int32_t),
                          .stop_token_count = BUFFER_COUNT(&self->stop_tokens, int32_t),
                          .sampling = options->sampling,
                          .wants_logprobs = options->wants_logprobs,
                          .top_count = options->top_count,
                          .prompt_scores = BUFFER_ITEMS(&self->reply.prompt_scores, ScoredToken),
                          .rescoring_room = BUFFER_ITEMS(&self->rescoring_room, float),
                          .repeats_prompt = options->repeats_prompt,
                          .no_draft = options->no_draft,
                          .no_sparse_prefill = options->no_sparse_prefill,
                          .listener = {.context = self,
                                       .on_start = on_start,
                                       .on_prefill = on_prefill,
                                       .allowed_tokens = self->constraint ? allowed_tokens : NULL,
                                       .on_token = on_token,
                                       .on_end = on_end}};
    request.sampling.biases = BUFFER_ITEMS(&biases, LogitBias);
    request.sampling.bias_count = BUFFER_COUNT(&biases, LogitBias);
    // If memory was refused, a record that could not be read may have been mistaken for one that is absent.
    if ((!biases.failed || FAIL_NO_MEMORY(error)) && has_room_to_run(self, request.prompt_count, error) &&
        allowance_goes_on(error)) {
        Allowance *allowance = allowance_enter(NULL);
        self->job = engine_submit(self->model->engine, &request, error);
        allowance_enter(allowance);
    }
    buffer_free(&biases);
    return self->job != 0;
}

Generation *generation_start(const ChatModel *model, const Prompt *prompt, const GenerationOptions *options,
                             Error *error) {
    Generation *self = calloc(1, sizeof *self);
    if (!self) return FAIL_NULL(error, STATUS_NO_MEMORY, "out of memory");
    self->model = model;
    self->prompt = prompt;
    self->options = *options;
    pthread_mutex_init(&self->lock, NULL);
    pthread_cond_init(&self->changed, NULL);
    self->reply.job.prompt_tokens = (int)BUFFER_COUNT(&prompt->tokens, int32_t);
    if (check_continuing(prompt, options, error) && gather_tools(self, prompt, error) &&
        gather_stop_tokens(self, error) && make_room_for_scores(self, error) && make_room_for_rescoring(self, error) &&
        constraint_create(model, prompt, options, self->tools, self->tool_count, &self->stop_tokens, &self->constraint,
                          error) &&
        create_parser(self, prompt, error) && submit(self, prompt, error)) {
        prompt_remember(model, prompt);
        return self;
    }
    generation_destroy(self);
    return NULL;
}

static void add_to_reply(Generation *self, const GenerationEvent *event) {
    Reply *reply = &self->reply;
    switch (event->kind) {
    case GENERATION_START:
        reply->job.cache = miss_reason_refine(self->prompt, self->start);
        reply->job.cached_tokens = self->start.resumed;
        break;
    case GENERATION_TOKEN: buffer_append(&reply->tokens, &event->sampled.chosen.token, sizeof(int32_t)); break;
    case GENERATION_REASONING: buffer_append_str(&reply->reasoning, event->text); break;
    case GENERATION_TEXT: buffer_append_str(&reply->text, event->text); break;
    case GENERATION_CALL_BEGIN: reply_begin_call(reply, event->text); break;
    case GENERATION_CALL_ARGUMENTS: reply_extend_call(reply, event->text); break;
    case GENERATION_CALL_END: reply_end_call(reply); break;
    case GENERATION_PROGRESS:
    case GENERATION_END: break;
    }
}

static Finish finish_of(const Generation *self) {
    if (self->result.end == JOB_FAILED) return FINISH_FAILED;
    if (self->result.end == JOB_CANCELLED) return FINISH_CANCELLED;
    if (self->call_limit_reached) return FINISH_CALLS;
    if (self->outcome.call_was_cut) return FINISH_LENGTH;
    if (self->outcome.stop_index < 0 && self->result.end == JOB_LENGTH) return FINISH_LENGTH;
    if (self->outcome.call_count) return FINISH_CALLS;
    return self->outcome.stop_index < 0 ? FINISH_END_TOKEN : FINISH_STOP;
}

static void end_reply(Generation *self) {
    if (self->outcome.out_of_memory || self->queued.failed || !reply_is_intact(&self->reply)) {
        self->result.end = JOB_FAILED;
        error_set(&self->result.error, STATUS_NO_MEMORY, "out of memory");
    }
    self->reply.finish = finish_of(self);
    self->reply.stop_index = self->outcome.stop_index;
    self->reply.job = self->result;
    self->reply.job.cache = miss_reason_refine(self->prompt, self->result.cache);
    self->reply.reasoning_tokens = self->reasoning_tokens;
    self->reply.ends_in_thought = reply_parser_in_reasoning(self->parser);
    self->reply.calls_in_thought = self->outcome.promoted_size > 0;
    self->end_was_taken = true;
    next_turn_prepare(self->model, self->prompt, &self->reply);
}

// Swaps the used-up buffer for the queue. Returns whether the job has ended.
static bool refill(Generation *self, bool blocks) {
    buffer_truncate(&self->taken, 0);
    self->taken_offset = 0;
    pthread_mutex_lock(&self->lock);
    while (blocks && self->queued.size == 0 && !self->job_ended) pthread_cond_wait(&self->changed, &self->lock);
    Buffer empty = self->taken;
    self->taken = self->queued;
    self->queued = empty;
    self->queued.failed = self->taken.failed;
    bool job_ended = self->job_ended;
    pthread_mutex_unlock(&self->lock);
    return job_ended;
}

static bool take_event(Generation *self, bool blocks, GenerationEvent *event) {
    while (!self->end_was_taken) {
        if (self->taken_offset == self->taken.size) {
            bool job_ended = refill(self, blocks);
            if (self->taken.size == 0 && !job_ended) return false;
            if (self->taken.size == 0) {
                end_reply(self);
                *event = (GenerationEvent){.kind = GENERATION_END};
                return true;
            }
        }
        memcpy(event, self->taken.data + self->taken_offset, sizeof *event);
        event->text.data = self->taken.data + self->taken_offset + sizeof *event;
        self->taken_offset += sizeof *event + event->text.size;
        add_to_reply(self, event);
        if (reply_is_intact(&self->reply)) return true;
        generation_cancel(self); // events would point at parts of the reply that it lacks
    }
    return false;
}

bool generation_poll(Generation *generation, GenerationEvent *event) {
    return take_event(generation, false, event);
}

bool generation_wait(Generation *generation, GenerationEvent *event) {
    return take_event(generation, true, event);
}

const Reply *generation_reply(const Generation *generation) {
    return &generation->reply;
}

void generation_cancel(Generation *generation) {
    engine_cancel(generation->model->engine, generation->job);
}

void generation_destroy(Generation *generation) {
    if (!generation) return;
    if (generation->job && !generation->end_was_taken) {
        generation_cancel(generation);
        for (GenerationEvent event; generation_wait(generation, &event);) continue;
    }
    if (generation->parser) reply_parser_destroy(generation->parser);
    constraint_destroy(generation->constraint);
    pthread_mutex_destroy(&generation->lock);
    pthread_cond_destroy(&generation->changed);
    buffer_free(&generation->stop_tokens);
    buffer_free(&generation->rescoring_room);
    buffer_free(&generation->queued);
    buffer_free(&generation->taken);
    reply_free(&generation->reply);
    arena_free(&generation->arena);
    free(generation);
}
