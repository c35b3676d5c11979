#include "server/dispatch/call_memory.h"

#include "base/os/host.h"
#include "server/api/common/attachments.h"

#include <assert.h>

#define CALL_ARENA_BYTES_MAX (640 * MIB)
#define TEXT_BYTES_MAX (32 * MIB) // of a body, apart from its files
enum {
    TRIMMED_SHARE = 16,
    RUNNING_CALL_BYTES = 16 << 10,
    RUNNING_BYTES_PER_BYTE = 2, // of the body, whose parts the answer and its record repeat
    JSON_BYTES_PER_SCRATCH_BYTE = 16,
    JSON_BYTES_PER_SCORED_BYTE = 48,
};

#define CALL_OF(allowance, member) ((Call *)(void *)((char *)(allowance) - offsetof(Call, member)))

static bool covers_work(Allowance *allowance, size_t bytes) {
    Call *call = CALL_OF(allowance, working);
    return charge_raise(&call->charge, bytes, call->has_passed ? 0 : call->dispatcher->budget.largest);
}

static void pause_work(Allowance *allowance) {
    worker_pause(&CALL_OF(allowance, working)->worker);
}

// Until the reply is first charged, all that was counted on the worker is in the charge, with room for a first growth.
static bool covers_grammar(Allowance *allowance, size_t bytes) {
    Call *call = CALL_OF(allowance, masking);
    return charge_raise(&call->charge, MAX(call->reply_bytes, call->working.used) + bytes,
                        call->dispatcher->budget.work);
}

void call_begin_work(Call *call) {
    ApiCall *api = &call->api;
    *api = (ApiCall){.http = call->exchange,
                     .route = api->route,
                     .responses = call->dispatcher->responses,
                     .caller = api->caller,
                     .scope = api->caller,
                     .arena = {.limit = CALL_ARENA_BYTES_MAX},
                     .file_bytes = call->file_bytes,
                     .choices_per_prompt = 1,
                     .fields = {.error = &api->error}};
    call->working = (Allowance){.covers = covers_work, .pause = pause_work};
    call->masking = (Allowance){.covers = covers_grammar};
}

void call_drop_work(Call *call) {
    Dispatcher *dispatcher = call->dispatcher;
    ApiCall *api = &call->api;
    promise_end(api->promise);
    api->promise = NULL;
    api_drop_replies(api);
    pictures_free(&api->pictures);
    buffer_free(&call->plain_body);
    buffer_free(&api->out);
    buffer_free(&api->scratch);
    buffer_free(&api->scored);
    warnings_free(&api->warnings);
    arena_free(&api->arena);
    if (call->model) pool_release(dispatcher->pool, &call->claim);
    call->model = NULL;
    call->claim = (Claim){0};
    dispatcher_charge_unread(dispatcher);
    charge_set(&call->charge, 0);
    if (dispatcher->awaiting_memory) uv_async_send(dispatcher->wake);
}

void call_do_counted(Call *call, CallStep *work) {
    allowance_enter(&call->working);
    work(call);
    allowance_enter(NULL);
    // The allocator would keep what the work has freed, and yet map new pages for the next request's large buffers.
    if (call->charge.bytes > call->dispatcher->budget.work / TRIMMED_SHARE) host_trim_heap();
}

// Finds the body's files, and estimates its work. False if that could never be done.
static bool survey_body(Call *call, Str body, size_t *estimate) {
    buffer_free(&call->files);
    JsonCensus census = json_find_files(body, attachment_begins, &call->files);
    call->file_bytes = call->api.file_bytes = census.file_bytes;
    call->text_bytes = body.size - census.file_bytes;
    *estimate = request_work_bytes(body.size, census) + (call->coding == CODING_NONE ? 0 : census.file_bytes);
    size_t largest = call->dispatcher->budget.largest;
    if (call->text_bytes > TEXT_BYTES_MAX)
        return API_FAIL(&call->api.error, 413, "the request's body is over %zu MiB, apart from its images and PDFs",
                        TEXT_BYTES_MAX / MIB);
    return *estimate <= largest ||
           API_FAIL(&call->api.error, 413,
                    "reading this body of %zu KiB could take %zu MiB, but --memory leaves %zu MiB for that",
                    CEIL_DIV(body.size, KIB), CEIL_DIV(*estimate, MIB), largest / MIB);
}

static void await_memory(Call *call, size_t estimate) {
    assert(call->charge.bytes == 0 && !call->model);
    call->estimate = estimate;
    call->stage = CALL_AWAITING_MEMORY;
    call->dispatcher->awaiting_memory++;
}

void call_await_memory(Call *call) {
    const char *header = http_header(call->exchange, "Content-Encoding");
    call->coding = content_coding_named(header);
    if (call->coding == CODING_UNKNOWN) {
        buffer_append_text(&call->exchange->response_headers, "Accept-Encoding: " CODINGS_ACCEPTED "\r\n");
        api_error_set(&call->api.error, 415,
                      "Content-Encoding is '%.60s', but must be one of " CODINGS_ACCEPTED ", or absent", header);
        return;
    }
    call->body = call->exchange->body;
    call->exchange->body = (Buffer){0};
    size_t estimate = 2 * DECODER_BYTES;
    if (call->coding != CODING_NONE || survey_body(call, buffer_str(&call->body), &estimate))
        await_memory(call, estimate);
}

void call_await_more_memory(Call *call) {
    size_t needed = call->working.refused, largest = call->dispatcher->budget.largest;
    // The new estimate stays within the part that is kept for small calls if it can, as those need not wait in line.
    size_t small = call->dispatcher->budget.admitted - largest;
    call_drop_work(call);
    call_begin_work(call);
    if (needed <= largest)
        await_memory(call, MIN(MAX(2 * needed, call->estimate), needed <= small ? small : largest));
    else
        api_error_set(
            &call->api.error, 413,
            "with its prompt, its images, its grammar and what it refers to, this request needs over the %zu MiB that "
            "--memory leaves for one",
            largest / MIB);
}

// From here on the call is charged as if its body had arrived uncompressed.
static bool decompress(Call *call) {
    ApiError *error = &call->api.error;
    size_t limit = request_plain_body_max(call->dispatcher->budget), estimate;
    if (!content_decode(call->coding, buffer_str(&call->body), limit, &call->plain_body, error) ||
        !survey_body(call, buffer_str(&call->plain_body), &estimate))
        return false;
    size_t more = estimate - MIN(estimate, call->working.used);
    if (!allowance_take(more)) return API_FAIL(error, 503, "out of memory");
    allowance_give_back(more);
    return true;
}

static void parse(Call *call, const Buffer *body) {
    ApiCall *api = &call->api;
    Error cause;
    api->body = api->fields.root = json_parse_around(&api->arena, buffer_str(body), &call->files, &cause);
    if (api->arena.failed)
        api_error_set(&api->error, 413, "the body has too many JSON values");
    else if (!api->body)
        api_error_set(&api->error, 400, "cannot read the body: %s", cause.message);
    else if (api->body->type != JSON_OBJECT)
        api_error_set(&api->error, 400, "the body must be a JSON object, not %s", json_type_name(api->body->type));
    else
        pictures_hash_ahead(&api->pictures, &call->files);
}

void call_read_body(Call *call) {
    if (call->coding == CODING_NONE)
        parse(call, &call->body);
    else if (decompress(call))
        parse(call, &call->plain_body);
}

void dispatcher_charge_unread(Dispatcher *dispatcher) {
    size_t unsent = dispatcher->listener->unsent_bytes;
    charge_set(&dispatcher->unread, dispatcher->pool ? unsent - MIN(unsent, dispatcher->budget.unsent) : 0);
}

bool dispatcher_is_overdrawn(const Dispatcher *dispatcher) {
    return dispatcher->charged > dispatcher->budget.work;
}

void call_cancel_choices(Call *call) {
    for (const ApiChoice *choice = call->api.choices; choice < call->api.choices + call->api.choice_count; choice++)
        if (!choice->has_ended) generation_cancel(choice->generation);
}

static void give_up_most_grown(Call *most) {
    for (Call *call = TAILQ_FIRST(&most->dispatcher->calls); call; call = TAILQ_NEXT(call, in_list))
        if (call->stage == CALL_GENERATING && call->growth > most->growth) most = call;
    call_outgrow(most);
    call_cancel_choices(most);
}

// Once each choice has its first token, no image will be decoded any more.
static void give_back_decoding_room(Call *call) {
    ApiCall *api = &call->api;
    for (size_t i = 0; i < api->choice_count; i++)
        if (api->choices[i].first_token_at == 0) return;
    call->working.used -= api->pictures.decoding_bytes;
    api->pictures.decoding_bytes = 0;
}

// A reply has no bound but the context, so when the budget is overdrawn the one that has grown most is given up.
void call_charge_reply(Call *call) {
    ApiCall *api = &call->api;
    Dispatcher *dispatcher = call->dispatcher;
    give_back_decoding_room(call);
    size_t running = api->repeated_bytes * COPIES_OF_REPEATED_TEXT;
    for (const ApiChoice *choice = api->choices; choice < api->choices + api->choice_count; choice++) {
        size_t prompt_tokens = (size_t)generation_reply(choice->generation)->job.prompt_tokens;
        running += generation_running_bytes(choice->generation, prompt_tokens) +
                   choice->sampled.size * JSON_BYTES_PER_SCRATCH_BYTE;
    }
    // The choices' grammars share one allowance, so any of them tells what all take.
    size_t grammar = generation_grammar_bytes(api->generation), before = call->charge.bytes;
    size_t bytes = RUNNING_CALL_BYTES + call->working.used + running + grammar +
                   call->text_bytes * RUNNING_BYTES_PER_BYTE + api->out.capacity +
                   api->scratch.size * JSON_BYTES_PER_SCRATCH_BYTE + api->scored.size * JSON_BYTES_PER_SCORED_BYTE;
    if (call->reply_bytes && bytes > before) call->growth += bytes - before;
    call->reply_bytes = bytes - grammar;
    charge_set(&call->charge, bytes);
    if (bytes < before && dispatcher->awaiting_memory) uv_async_send(dispatcher->wake);
    if (bytes > before && dispatcher_is_overdrawn(dispatcher)) give_up_most_grown(call);
}

void call_outgrow(Call *call) {
    api_error_set(&call->api.error, 503,
                  "the reply has outgrown what is free of the %zu MiB that requests may use; raise --memory",
                  call->dispatcher->budget.work / MIB);
}
