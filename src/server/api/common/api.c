#include "server/api/common/api.h"

#include <strings.h>

void *api_allocate(ApiCall *call, size_t count, size_t item_size) {
    void *items = arena_array(&call->arena, count, item_size);
    if (!items) api_error_set(&call->error, 413, "the request needs more memory than one may have");
    return items;
}

Str api_keep(ApiCall *call, Buffer *text) {
    char *copy = API_NEW(call, char, text->size + 1);
    if (text->failed) api_error_set(&call->error, 503, "out of memory");
    Str kept = copy ? (Str){memcpy(copy, buffer_str(text).data, text->size), text->size} : STR("");
    buffer_free(text);
    return kept;
}

Str api_json_text(ApiCall *call, const Json *value) {
    Buffer text = {0};
    json_put_value(&(JsonWriter){.out = &text}, NULL, value);
    return api_keep(call, &text);
}

void api_salt_scope(ApiCall *call, const Json *salt) {
    if (!salt || salt->type == JSON_NULL) return;
    if (salt->type == JSON_STRING && salt->string.size) {
        call->scope = key_in_scope(key_of((Str[]){STR("cache_salt"), salt->string}, 2), call->caller);
        return;
    }
    api_error_set(&call->error, 400, "cache_salt must be a string that is not empty");
}

static int shown_size(Str name) {
    return (int)MIN(name.size, 64);
}

Str api_leave_out_attachment(ApiCall *call, Str type) {
    bool sees = chat_model_sees(call->model);
    warnings_add(&call->warnings, "an attachment of the type '%.*s' was left out: this model reads only text%s",
                 shown_size(type), type.data, sees ? " and images" : "");
    return sees ? STR("[An attachment was left out here: this model reads only text and images.]")
                : STR(ATTACHMENT_NOTE);
}

void api_leave_out(ApiCall *call, const char *what, Str type) {
    warnings_add(&call->warnings, "%s of the type '%.*s' was left out: it needs its maker's servers", what,
                 shown_size(type), type.data);
}

// Removed tools are only forbidden to the sampler. The prompt still describes them, so that it stays cached.
static void forbid_removed_tools(ApiCall *call, const Conversation *conversation) {
    GenerationOptions *options = &call->options;
    size_t listed = conversation->tool_count, all = listed + conversation->deferred_tool_count;
    size_t offered = options->allowed_tool_count ? options->allowed_tool_count : all, count = 0;
    Str *names = API_NEW(call, Str, offered);
    for (size_t i = 0; names && i < offered; i++) {
        if (options->allowed_tool_count)
            names[count] = options->allowed_tools[i];
        else
            names[count] = (i < listed ? conversation->tools[i] : conversation->deferred_tools[i - listed]).name;
        count += !tool_named(conversation->removed_tools, conversation->removed_tool_count, names[count]);
    }
    if (count == 0 && options->tool_choice == TOOLS_REQUIRED)
        api_error_set(&call->error, 400, "'tool_choice' needs a tool that the conversation has removed");
    if (count == 0) options->tool_choice = TOOLS_NONE;
    options->allowed_tools = names;
    options->allowed_tool_count = count;
}

static Pinning read_pinning(ApiCall *call) {
    const char *header = http_header(call->http, PIN_PREFIX_HEADER);
    if (!header) return PINNING_DEFAULT;
    if (strcasecmp(header, "on") == 0) return PINNING_ON;
    if (strcasecmp(header, "off") != 0)
        api_error_set(&call->error, 400, "the header " PIN_PREFIX_HEADER " must be 'on' or 'off'");
    return PINNING_OFF;
}

bool api_finish_conversation(ApiCall *call, Conversation *conversation) {
    conversation->warnings = &call->warnings;
    conversation->scope = call->scope;
    conversation->pictures = &call->pictures;
    conversation->pinning = read_pinning(call);
    const Json *preserves = field_optional(&call->fields, call->body, "preserve_thinking", JSON_BOOL);
    if (preserves) conversation->old_reasoning = preserves->boolean ? OLD_REASONING_KEEP : OLD_REASONING_DROP;
    field_optional(&call->fields, conversation->template_arguments, "preserve_thinking", JSON_BOOL);
    Error cause;
    return !call->error.status &&
           (profile_complete(call->profile, &call->arena, conversation, &cause) || API_FAIL_FROM(&call->error, &cause));
}

static void sample_without_thinking(ApiCall *call) {
    Sampling defaults = profile_sampling(call->profile, call->model->sampling_without_thinking);
    if (!json_get(call->body, "temperature")) call->options.sampling.temperature = defaults.temperature;
    if (!json_get(call->body, "top_p")) call->options.sampling.top_p = defaults.top_p;
}

bool api_build_prompt(ApiCall *call, const Conversation *conversation) {
    if (conversation->removed_tool_count && !call->error.status) forbid_removed_tools(call, conversation);
    Conversation own = *conversation;
    if (!api_finish_conversation(call, &own)) return false;
    call->options.deferred_tools = conversation->deferred_tools;
    call->options.deferred_tool_count = conversation->deferred_tool_count;
    Error cause;
    if (!prompt_from_conversation(call->model, &own, &call->prompt, &cause)) return API_FAIL_FROM(&call->error, &cause);
    if (!prompt_thinks(&call->prompt, &own)) sample_without_thinking(call);
    // Some templates have no switch, and always open a thought.
    if (own.thinking == THINKING_OFF && call->prompt.reasoning == REASONING_OPEN) call->options.thinking_budget = 0;
    return true;
}

// Choice i of a prompt is the reply that the prompt would get alone with the seed plus i. Where the request gives no
// seed, no two choices share one, or a prompt that a list repeats would get the same reply each time.
uint64_t api_choice_seed(const ApiCall *call, size_t choice) {
    bool has_seed = json_number_or(json_get(call->body, "seed"), -1) != -1;
    return call->options.sampling.seed + (has_seed ? choice % call->choices_per_prompt : choice);
}

static bool start_choice(ApiCall *call, Error *error) {
    size_t rank = call->choice_count % call->choices_per_prompt;
    const Prompt *prompt = api_prompt(call, call->choice_count / call->choices_per_prompt);
    GenerationOptions options = call->options;
    options.sampling.seed = api_choice_seed(call, call->choice_count);
    options.repeats_prompt = rank > 0;
    options.scores_prompt &= rank == 0;
    Generation *generation = generation_start(call->model, prompt, &options, error);
    if (generation) call->choices[call->choice_count++].generation = generation;
    return generation != NULL;
}

// Each generation checks that there is room for itself, so the room for the rest of the answer is held meanwhile.
static bool start_choices(ApiCall *call, size_t count, Error *error) {
    size_t held = 0, bytes = call->repeated_bytes * COPIES_OF_REPEATED_TEXT;
    while (call->choice_count < count && (!bytes || allowance_take(bytes) || FAIL_NO_MEMORY(error))) {
        held += bytes;
        if (!start_choice(call, error)) break;
        const Generation *started = call->choices[call->choice_count - 1].generation;
        bytes = generation_running_bytes(started, (size_t)generation_reply(started)->job.prompt_tokens);
    }
    allowance_give_back(held);
    return call->choice_count == count;
}

static void drop_choices(ApiCall *call) {
    for (size_t i = 0; i < call->choice_count; i++)
        if (!call->choices[i].has_ended) generation_cancel(call->choices[i].generation);
    for (size_t i = 0; i < call->choice_count; i++) {
        generation_destroy(call->choices[i].generation);
        buffer_free(&call->choices[i].sampled);
    }
    call->choice_count = 0;
    call->generation = NULL;
}

bool api_generate(ApiCall *call, const ReplyWriter *writer) {
    size_t prompt_count = 1 + call->later_prompt_count, count = prompt_count * call->choices_per_prompt;
    call->choices = API_NEW(call, ApiChoice, count);
    if (call->error.status) return false;
    call->writer = writer;
    call->options.warnings = &call->warnings;
    call->options.max_tokens = profile_cap_tokens(call->profile, call->options.max_tokens);
    for (size_t i = 0; i < prompt_count; i++) {
        Prompt *prompt = api_prompt(call, i);
        prompt->scope = call->scope;
        prompt->epoch = call->epoch;
        prompt->allowance = call->options.allowance;
        // Nobody knows which of several replies the next turn will follow, so none is prefilled for it.
        prompt->reply.may_be_rewritten &= count == 1;
    }
    Error cause = {0};
    bool ok = start_choices(call, count, &cause);
    for (size_t i = 0; i < prompt_count && !call->model->prompts.logs_text; i++)
        if (!api_prompt(call, i)->reply.may_be_rewritten) buffer_free(&api_prompt(call, i)->tokens);
    if (ok) {
        api_select(call, 0);
        return true;
    }
    drop_choices(call);
    if (cause.status == STATUS_TOO_LARGE) call->error.code = "context_length_exceeded";
    return API_FAIL_FROM(&call->error, &cause);
}

void api_drop_replies(ApiCall *call) {
    drop_choices(call);
    for (size_t i = 0; i <= call->later_prompt_count; i++) prompt_free(api_prompt(call, i));
    call->later_prompt_count = 0;
}

JsonWriter *api_begin_answer(ApiCall *call) {
    call->json = (JsonWriter){.out = &call->out};
    json_begin_object(&call->json, NULL);
    return &call->json;
}

void api_end_answer(ApiCall *call) {
    json_end_object(&call->json);
}

JsonWriter *api_begin_event(ApiCall *call, const char *name) {
    if (name) buffer_printf(&call->out, "event: %s\n", name);
    buffer_append_text(&call->out, "data: ");
    return api_begin_answer(call);
}

void api_end_event(ApiCall *call) {
    api_end_answer(call);
    buffer_append_text(&call->out, "\n\n");
}
