// Keeps responses for previous_response_id: each record has only its own input and output. Each output item is also
// kept alone, so that a reference to it does not read the whole conversation that came before; and so is the response
// as the client got it, whose tools and instructions a chain has no use for.
#include "server/api/responses/store.h"
#include "server/api/responses/output.h"

#define HISTORY_BYTES_MAX HTTP_BODY_BYTES_MAX
enum { FILES_PER_CAPACITY = 2 }; // a response's files may be so many times the memory for stored responses

// Earlier records that a request has read, but that are not durable yet.
struct Needed {
    Key key;
    struct Needed *next;
};

Key responses_key(const ApiCall *call, StoredPart part, Str name) {
    static const char *const formats[] = {
        [STORED_TURN] = "response 1", [STORED_ITEM] = "response item 1", [STORED_OBJECT] = "response object 1"};
    return key_in_scope(key_of((Str[]){str_from(formats[part]), name}, 2), call->scope);
}

Str responses_serial(Str id) {
    const Str prefix = STR("resp_");
    return str_starts_with(id, prefix) ? str_slice(id, prefix.size, id.size) : STR("");
}

static void put_turn(ApiCall *call, JsonWriter *json) {
    json_begin_object(json, NULL);
    json_put_value(json, "previous_response_id", json_get(call->body, "previous_response_id"));
    json_put_value(json, "input", json_get(call->body, "input"));
    json_begin_array(json, "output");
    for (size_t i = 0; i < block_count(call); i++) responses_put_item(call, json, NULL, block_at(call, i));
    json_end_array(json);
    json_end_object(json);
}

static Promise *promise_notes(ApiCall *call, const Buffer *notes) {
    Buffer needed = {0};
    for (const struct Needed *each = ((const ResponseState *)call->state)->needed; each; each = each->next)
        buffer_append(&needed, &each->key, sizeof each->key);
    PromiseOptions options = {.notes = BUFFER_ITEMS(notes, KeptNote),
                              .note_count = BUFFER_COUNT(notes, KeptNote),
                              .needed = BUFFER_ITEMS(&needed, Key),
                              .needed_count = BUFFER_COUNT(&needed, Key),
                              .root = store_model_root(call->model->name),
                              .epoch = call->epoch,
                              .stays_in_memory = !call->has_disk,
                              .wake = call->options.wake,
                              .wake_context = call->options.wake_context};
    Promise *promise = needed.failed ? NULL : notebook_promise(call->responses, &options);
    buffer_free(&needed);
    return promise;
}

void responses_expect_files(ApiCall *call) {
    size_t most = FILES_PER_CAPACITY * notebook_capacity(call->responses);
    if (call->file_bytes <= most) {
        call->repeated_bytes += call->file_bytes;
        return;
    }
    ((ResponseState *)call->state)->is_stored = false;
    warnings_add(
        &call->warnings,
        "the response is not stored, as its images and PDFs take over %zu KiB; a later request may not find it",
        most / KIB);
}

void responses_store(ApiCall *call, Str object) {
    Str serial = str_from(((const ResponseState *)call->state)->serial);
    Buffer texts = {0}, notes = {0};
    for (size_t i = 0; i <= block_count(call); i++) {
        size_t begin = texts.size;
        JsonWriter json = {.out = &texts};
        KeptNote note = {.key = responses_key(call, STORED_TURN, serial)};
        if (i < block_count(call)) {
            note.key = responses_key(call, STORED_ITEM, str_from(responses_item_id(call, block_at(call, i)).text));
            responses_put_item(call, &json, NULL, block_at(call, i));
        } else {
            put_turn(call, &json);
        }
        note.content.size = texts.size - begin;
        buffer_append(&notes, &note, sizeof note);
    }
    for (size_t i = 0, offset = 0; !texts.failed && i < BUFFER_COUNT(&notes, KeptNote); i++) {
        Str *content = &BUFFER_ITEMS(&notes, KeptNote)[i].content;
        content->data = texts.data + offset;
        offset += content->size;
    }
    buffer_append(&notes, &(KeptNote){responses_key(call, STORED_OBJECT, serial), object}, sizeof(KeptNote));
    if (!texts.failed && !notes.failed) call->promise = promise_notes(call, &notes);
    buffer_free(&texts);
    buffer_free(&notes);
}

bool responses_have_settled(ApiCall *call) {
    ResponseState *state = call->state;
    Promise *promise = call->promise;
    const char *cause = "memory ran out";
    PromiseState result = promise ? promise_poll(promise, &cause) : PROMISE_BROKEN;
    state->is_stored = result != PROMISE_BROKEN;
    if (!state->is_stored)
        warnings_add(&call->warnings, "the response is not stored, as %s; a later request may not find it", cause);
    return result != PROMISE_PENDING;
}

const Json *responses_load(ResponseFinder *finder, Key key) {
    ApiCall *call = finder->call;
    Buffer record = {0};
    StoreResult result = notebook_get_kept(call->responses, key, &record);
    finder->bytes_read += record.size;
    Error ignored;
    const Json *parsed = result == STORE_OK && finder->bytes_read <= HISTORY_BYTES_MAX
                             ? json_parse(&call->arena, buffer_str(&record), &ignored)
                             : NULL;
    if (result == STORE_UNREADABLE)
        api_error_set(&call->error, 503, "stored responses cannot be read just now; the server's log says why");
    if (result == STORE_OK && !parsed)
        api_error_set(&call->error, 413, "the earlier responses are too large: a request may read %zu MiB of them",
                      HISTORY_BYTES_MAX / MIB);
    buffer_free(&record);
    return parsed;
}

static const Json *load_needed(ResponseFinder *finder, Key key) {
    ResponseState *state = finder->call->state;
    const Json *record = responses_load(finder, key);
    struct Needed *needed =
        record && notebook_is_unwritten(finder->call->responses, key) ? API_NEW(finder->call, struct Needed, 1) : NULL;
    if (needed) {
        *needed = (struct Needed){key, state->needed};
        state->needed = needed;
    }
    return record;
}

void responses_fail_missing(ApiCall *call, int status, const char *code, const char *noun, Str id) {
    if (call->error.status) return;
    api_error_set(&call->error, status, "the %s '%.*s' was not stored, or has been deleted or dropped", noun,
                  (int)MIN(id.size, 100), id.data);
    call->error.code = code;
}

const Json *responses_find(ResponseFinder *finder, Str id) {
    const Json *record = load_needed(finder, responses_key(finder->call, STORED_TURN, responses_serial(id)));
    if (!record) responses_fail_missing(finder->call, 400, "previous_response_not_found", "response", id);
    return record;
}

const Json *responses_find_item(ResponseFinder *finder, Str id) {
    const Json *item = load_needed(finder, responses_key(finder->call, STORED_ITEM, id));
    if (!item) responses_fail_missing(finder->call, 400, NULL, "item", id);
    return item;
}
