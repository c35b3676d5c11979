// POST /v1/responses and /v1/responses/input_tokens.
#include "server/api/responses/responses.h"

#include "base/log.h"
#include "server/api/common/explanation.h"
#include "server/api/common/form_fields.h"
#include "server/api/common/known_fields.h"
#include "server/api/common/sampling_fields.h"
#include "server/api/common/thinking_fields.h"
#include "server/api/openai/openai.h"
#include "server/api/responses/input.h"
#include "server/api/responses/logprobs.h"
#include "server/api/responses/output.h"
#include "server/api/responses/store.h"
#include "server/api/responses/tools.h"

#include <stdio.h>
#include <stdlib.h>
#include <time.h>

static void put_usage(JsonWriter *json, const Reply *reply) {
    const JobResult *job = &reply->job;
    json_begin_object(json, "usage");
    json_put_integer(json, "input_tokens", job->prompt_tokens);
    json_begin_object(json, "input_tokens_details");
    json_put_integer(json, "cached_tokens", job->cached_tokens);
    json_put_integer(json, "cache_write_tokens", 0);
    json_end_object(json);
    json_put_integer(json, "output_tokens", job->reply_tokens);
    json_begin_object(json, "output_tokens_details");
    json_put_integer(json, "reasoning_tokens", reply->reasoning_tokens);
    json_end_object(json);
    json_put_integer(json, "total_tokens", (int64_t)job->prompt_tokens + job->reply_tokens);
    json_end_object(json);
}

static void put_error(JsonWriter *json, const ApiError *error) {
    if (!error->status) {
        json_put_null(json, "error");
        return;
    }
    json_begin_object(json, "error");
    json_put_text(json, "code", error->status < 500 ? "invalid_prompt" : "server_error");
    json_put_text(json, "message", error->message);
    json_end_object(json);
}

static const char *status_of(const Reply *reply) {
    return reply->finish == FINISH_LENGTH ? "incomplete" : "completed";
}

// `ended` is NULL while the reply is in progress, or if it has failed.
static void put_response_members(ApiCall *call, const char *status, const Reply *ended) {
    const ResponseState *state = call->state;
    JsonWriter *json = &call->json;
    char id[48];
    snprintf(id, sizeof id, "resp_%s", state->serial);
    json_put_text(json, "id", id);
    json_put_text(json, "object", "response");
    json_put_integer(json, "created_at", state->created);
    json_put_text(json, "model", call->model_id);
    json_put_text(json, "status", status);
    put_error(json, &call->error);
    json_put_raw(json, "incomplete_details",
                 ended && ended->finish == FINISH_LENGTH ? STR("{\"reason\":\"max_output_tokens\"}") : STR("null"));
    json_begin_array(json, "output");
    for (size_t i = 0; ended && i < block_count(call); i++) responses_put_item(call, json, NULL, block_at(call, i));
    json_end_array(json);
    if (ended)
        put_usage(json, ended);
    else
        json_put_null(json, "usage");
    (ended && call->generation ? api_put_explanation : api_put_warnings)(call);
    responses_put_settings(json, call->body, state->is_stored);
}

static JsonWriter *begin_response_event(ApiCall *call, const char *type, const char *status, const Reply *ended) {
    json_begin_object(responses_begin_event(call, type), "response");
    put_response_members(call, status, ended);
    json_end_object(&call->json);
    return &call->json;
}

static void send_response(ApiCall *call, const char *type, const char *status, const Reply *ended) {
    JsonWriter *json = begin_response_event(call, type, status, ended);
    if (ended) openai_put_timings(json, &ended->job);
    api_end_event(call);
}

static void keep_alive(ApiCall *call) {
    send_response(call, "response.in_progress", "in_progress", NULL);
}

static void begin(ApiCall *call) {
    send_response(call, "response.created", "in_progress", NULL);
    keep_alive(call);
}

static void on_event(ApiCall *call, const GenerationEvent *event) {
    if (((const ResponseState *)call->state)->includes_progress && openai_is_progress(call, event)) {
        openai_put_progress(call, begin_response_event(call, "response.in_progress", "in_progress", NULL));
        api_end_event(call);
    }
    responses_place_tokens(call, event);
    blocks_take_event(call, &RESPONSES_BLOCK_WRITER, event);
}

static void store(ApiCall *call, const Reply *reply) {
    Buffer object = {0};
    JsonWriter to_client = call->json;
    call->json = (JsonWriter){.out = &object};
    json_begin_object(&call->json, NULL);
    put_response_members(call, status_of(reply), reply);
    json_end_object(&call->json);
    call->json = to_client;
    if (!object.failed) responses_store(call, buffer_str(&object));
    buffer_free(&object);
}

// The client hears that a response is complete only once it is durable.
static bool is_ready(ApiCall *call, const Reply *reply) {
    ResponseState *state = call->state;
    if (!state->has_output) {
        state->has_output = true;
        blocks_end(call, &RESPONSES_BLOCK_WRITER);
        if (state->is_stored) store(call, reply);
    }
    return !state->is_stored || responses_have_settled(call);
}

static void end(ApiCall *call, const Reply *reply) {
    send_response(call, reply->finish == FINISH_LENGTH ? "response.incomplete" : "response.completed", status_of(reply),
                  reply);
}

static void fail(ApiCall *call) {
    send_response(call, "response.failed", "failed", NULL);
}

static void whole(ApiCall *call, const Reply *reply) {
    api_begin_answer(call);
    put_response_members(call, status_of(reply), reply);
    api_end_answer(call);
}

// Codex does not recover from the error for an overflow: it forgets how full its context is, and every later turn
// fails too. It does compact when the usage of a reply is high. This must not loop, so the client has to have said that
// it compacts at this size, and the conversation must have a turn to compact; the request for a summary has no tools.
static bool should_report_overflow_as_usage(const ApiCall *call, const Conversation *conversation) {
    const char *header = http_header(call->http, "Hearth-Compacts-At");
    size_t size = BUFFER_COUNT(&call->prompt.tokens, int32_t);
    bool has_reply = false;
    for (size_t i = 0; i < conversation->message_count; i++)
        has_reply |= conversation->messages[i].role == ROLE_ASSISTANT;
    return header && call->streams && has_reply && conversation->tool_count &&
           size >= (size_t)engine_info(call->model->engine)->context && size >= strtoull(header, NULL, 10);
}

static void report_overflow_as_usage(ApiCall *call) {
    const Reply empty = {.job.prompt_tokens = (int)BUFFER_COUNT(&call->prompt.tokens, int32_t)};
    log_info("%s: %d prompt tokens do not fit; the client is told to compact", call->http->path,
             empty.job.prompt_tokens);
    ((ResponseState *)call->state)->is_stored = false;
    begin(call);
    json_begin_object(responses_begin_event(call, "response.completed"), "response");
    put_response_members(call, "completed", &empty);
    json_put_bool(&call->json, "end_turn", false);
    json_end_object(&call->json);
    api_end_event(call);
}

static Str read_chosen_name(ApiCall *call, const Json *choice) {
    const ResponseState *state = call->state;
    return responses_flat_name(state->routes, state->route_count, field_string(&call->fields, choice, "namespace"),
                               field_required_string(&call->fields, choice, "name"));
}

static bool read_conversation(ApiCall *call, Conversation *conversation) {
    call->state = API_NEW(call, ResponseState, 1);
    check_known_fields(call, API_RESPONSES);
    if (fields_ok(&call->fields)) responses_read_conversation(call, conversation);
    return fields_ok(&call->fields);
}

static void read_wanted_output(ApiCall *call, ResponseState *state) {
    static const char *const summaries[] = {"none", "auto", "concise", "detailed"};
    const Fields *fields = &call->fields;
    const Json *reasoning = json_get(call->body, "reasoning");
    int summary = field_choice(fields, reasoning, "generate_summary", summaries, COUNT_OF(summaries), 0);
    summary = field_choice(fields, reasoning, "summary", summaries, COUNT_OF(summaries), summary);
    state->hides_reasoning = read_hides_reasoning(call);
    state->gives_summary = summary && !state->hides_reasoning;

    GenerationOptions *options = &call->options;
    options->top_count = (int)field_integer(fields, call->body, "top_logprobs", 0, TOP_TOKENS_MAX, 0);
    options->wants_logprobs = options->top_count || field_bool(fields, call->body, "logprobs", false);
    const Json *included = field_optional(fields, call->body, "include", JSON_ARRAY);
    for (size_t i = 0; i < json_count(included) && field_expect(fields, &included->items[i], JSON_STRING); i++) {
        Str name = included->items[i].string;
        if (str_is(name, "message.output_text.logprobs"))
            options->wants_logprobs = true;
        else if (!str_is(name, "reasoning.encrypted_content")) // which is always there
            warnings_add(&call->warnings, "'%.64s' in 'include' was ignored: no reply has it", name.data);
    }
}

void handle_responses(ApiCall *call) {
    static const ReplyWriter writer = {.begin = begin,
                                       .keep_alive = keep_alive,
                                       .end = end,
                                       .fail = fail,
                                       .whole = whole,
                                       .is_ready = is_ready,
                                       .on_event = on_event};
    const Fields *fields = &call->fields;
    Conversation conversation = {0};
    if (!read_conversation(call, &conversation)) return;
    ResponseState *state = call->state;
    random_id(state->serial, sizeof state->serial, "");
    state->created = time(NULL);
    state->is_stored = field_bool(fields, call->body, "store", true);
    if (state->is_stored) responses_expect_files(call);
    call->streams = field_bool(fields, call->body, "stream", false);
    state->includes_progress = field_bool(fields, call->body, "return_progress", false) && call->streams;
    state->includes_timings = field_bool(fields, call->body, "timings_per_token", false);
    read_sampling(call);
    read_limits(call, "stop", "max_output_tokens");
    read_openai_tool_choice(call, read_chosen_name);
    const Json *text = field_optional(fields, call->body, "text", JSON_OBJECT);
    read_answer_format(call, field_optional(fields, text, "format", JSON_OBJECT), NULL);
    read_wanted_output(call, state);
    if (!api_build_prompt(call, &conversation)) return;
    if (should_report_overflow_as_usage(call, &conversation))
        report_overflow_as_usage(call);
    else
        api_generate(call, &writer);
}

void handle_input_tokens(ApiCall *call) {
    Conversation conversation = {0};
    if (!read_conversation(call, &conversation) || !api_build_prompt(call, &conversation)) return;
    JsonWriter *json = api_begin_answer(call);
    json_put_text(json, "object", "response.input_tokens");
    json_put_integer(json, "input_tokens", (int64_t)BUFFER_COUNT(&call->prompt.tokens, int32_t));
    api_put_warnings(call);
    api_end_answer(call);
}
