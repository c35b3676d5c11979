// Keeps responses for previous_response_id and item references. Each record has only its own input and output.
#include "server/responses.h"

#include <stdlib.h>

#define HISTORY_BYTES_MAX (64 * MIB)
enum { INDEX_DIGITS_MAX = 9 };

static Key key_of_serial(Str serial) {
    return key_of((Str[]){STR("response 1"), serial}, 2);
}

void responses_store(ApiCall *call) {
    const ResponseState *state = call->state;
    Buffer record = {0};
    JsonWriter json = {.out = &record};
    json_begin_object(&json, NULL);
    json_put_value(&json, "previous_response_id", json_get(call->body, "previous_response_id"));
    json_put_value(&json, "input", json_get(call->body, "input"));
    json_begin_array(&json, "output");
    for (size_t i = 0; i < block_count(call); i++) responses_put_item(call, &json, NULL, block_at(call, i));
    json_end_array(&json);
    json_end_object(&json);
    if (!record.failed)
        notebook_put(call->model->notebook, key_of_serial(str_from(state->serial)), buffer_str(&record));
    call->out.failed |= record.failed;
    buffer_free(&record);
}

static const Json *load(ResponseFinder *finder, Str serial) {
    ApiCall *call = finder->call;
    Buffer record = {0};
    bool found = notebook_get(call->model->notebook, key_of_serial(serial), &record);
    finder->bytes_read += record.size;
    Error ignored;
    const Json *parsed = found && finder->bytes_read <= HISTORY_BYTES_MAX
                             ? json_parse(&call->arena, buffer_str(&record), &ignored)
                             : NULL;
    if (found && !parsed)
        api_error_set(&call->error, 413, "the earlier responses are too large: a request may read %zu MiB of them",
                      HISTORY_BYTES_MAX / MIB);
    buffer_free(&record);
    return parsed;
}

static void fail_missing(ApiCall *call, const char *code, const char *noun, Str id) {
    if (call->error.status) return;
    api_error_set(&call->error, 400, "the %s '%.*s' was not stored, or has been dropped to make room", noun,
                  (int)MIN(id.size, 100), id.data);
    call->error.code = code;
}

const Json *responses_find(ResponseFinder *finder, Str id) {
    const Str prefix = STR("resp_");
    const Json *record = str_starts_with(id, prefix) ? load(finder, str_slice(id, prefix.size, id.size)) : NULL;
    if (!record) fail_missing(finder->call, "previous_response_not_found", "response", id);
    return record;
}

const Json *responses_find_item(ResponseFinder *finder, Str id) {
    size_t separator = str_find(id, STR("_")), index_begin = separator + 1 + RANDOM_ID_LETTERS;
    const Json *item = NULL;
    if (separator != STR_NOT_FOUND && id.size > index_begin && id.size - index_begin <= INDEX_DIGITS_MAX) {
        const Json *record = load(finder, str_slice(id, separator + 1, index_begin));
        item = json_at(json_get(record, "output"), strtoul(id.data + index_begin, NULL, 10));
    }
    if (item && str_equal(json_string_or(json_get(item, "id"), STR("")), id)) return item;
    fail_missing(finder->call, NULL, "item", id);
    return NULL;
}
