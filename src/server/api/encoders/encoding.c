#include "server/api/encoders/encoding.h"

#include "engine/encode/batcher.h"
#include "server/dispatch/state.h"

#include <math.h>
#include <stdio.h>

// `truncate` is TEI's, Jina's and Ollama's, `truncation` is Voyage's and Jina's, and the lengths are vLLM's and oMLX's.
static void read_truncation(const ApiCall *call, EncoderFrame *frame) {
    const Fields *fields = &call->fields;
    int64_t length = field_integer(fields, call->body, "max_length", 1, INT32_MAX, 0);
    length = field_integer(fields, call->body, "truncate_prompt_tokens", -1, INT32_MAX, length);
    if (length > 0) frame->limit = (int)MIN(length, frame->limit);
    frame->truncates =
        field_bool(fields, call->body, "truncate", field_bool(fields, call->body, "truncation", length != 0));
    static const char *const directions[] = {"right", "Right"};
    field_choice(fields, call->body, "truncation_direction", directions, COUNT_OF(directions), 0);
}

Encoding encoding_begin(ApiCall *call, const Json *list, size_t count, Str query, Str instruction) {
    const ModelInfo *model = &engine_info(call->model->engine)->model;
    Encoding encoding = {.call = call, .width = model->purpose == PURPOSE_RERANKING ? 1 : model->hidden_size};
    if (count > ENCODING_INPUTS_MAX)
        field_fail(&call->fields, list, NULL, "has %zu items, but the limit is %d", count, ENCODING_INPUTS_MAX);
    Error cause;
    if (!call->error.status && !encoder_frame_create(&encoding.frame, call->model, query, instruction, &cause))
        api_error_from(&call->error, &cause);
    read_truncation(call, &encoding.frame);
    if (!call->error.status) encoding.inputs = API_NEW(call, EncoderInput, count + 1);
    return encoding;
}

static void keep_input(Encoding *encoding, const Json *source, bool is_made, const Error *cause) {
    ApiCall *call = encoding->call;
    if (is_made) {
        encoding->inputs[encoding->count].result = API_NEW(call, float, (size_t)encoding->width);
        encoding->token_count += encoding->inputs[encoding->count++].count;
    } else if (cause->status == STATUS_TOO_LARGE) {
        call->error.code = "context_length_exceeded";
        field_fail(&call->fields, source, NULL, "%s; shorten it%s", cause->message,
                   encoding->frame.truncates ? "" : ", or set 'truncate' to true");
    } else if (cause->status == STATUS_INVALID) {
        field_fail(&call->fields, source, NULL, "%s", cause->message);
    } else {
        api_error_from(&call->error, cause);
    }
}

void encoding_add_text(Encoding *encoding, const Json *text) {
    ApiCall *call = encoding->call;
    if (call->error.status || !field_expect(&call->fields, text, JSON_STRING)) return;
    Error cause;
    bool is_made = allowance_goes_on(&cause) && encoder_frame_text(&encoding->frame, text->string, &call->arena,
                                                                   &encoding->inputs[encoding->count], &cause);
    keep_input(encoding, text, is_made, &cause);
}

void encoding_add_ids(Encoding *encoding, const Json *ids) {
    ApiCall *call = encoding->call;
    int32_t *tokens = call->error.status ? NULL : API_NEW(call, int32_t, ids->count + 1);
    for (size_t i = 0; tokens && i < ids->count && !call->error.status; i++) {
        int64_t token = json_integer_or(&ids->items[i], -1);
        if (token < 0 || token > INT32_MAX) field_fail(&call->fields, &ids->items[i], NULL, "must be a token id");
        tokens[i] = (int32_t)token;
    }
    if (call->error.status) return;
    Error cause;
    bool is_made = encoder_frame_ids(&encoding->frame, tokens, ids->count, &call->arena,
                                     &encoding->inputs[encoding->count], &cause);
    keep_input(encoding, ids, is_made, &cause);
}

bool encoding_run(Encoding *encoding, size_t answer_bytes) {
    ApiCall *call = encoding->call;
    encoder_frame_free(&encoding->frame);
    if (call->error.status) return false;
    if (!buffer_reserve(&call->out, answer_bytes + 4 * KIB)) return API_FAIL(&call->error, 503, "out of memory");
    worker_rest(&call_of(call)->worker);
    Error cause;
    if (!batcher_encode(engine_batcher(call->model->engine), encoding->inputs, encoding->count,
                        &call_of(call)->working.is_cancelled, &cause))
        return API_FAIL_FROM(&call->error, &cause);
    for (size_t i = 0; i < encoding->count; i++)
        for (int k = 0; k < encoding->width; k++)
            if (!isfinite(encoding->inputs[i].result[k]))
                return API_FAIL(&call->error, 500,
                                "the model's result for input %zu is not finite; its files may be damaged", i);
    return true;
}

Encoding encoding_of_inputs(ApiCall *call, const char *key, bool usually_truncates) {
    const Json *input = json_get(call->body, key);
    bool is_list = json_is(input, JSON_ARRAY) && !json_is(json_at(input, 0), JSON_NUMBER);
    if (!json_is(input, JSON_ARRAY) && !json_is(input, JSON_STRING))
        field_fail(&call->fields, call->body, key, "must be a string, or an array of strings or of token ids");
    size_t count = is_list ? input->count : 1;
    Encoding encoding = encoding_begin(call, input, count, STR(""), STR(""));
    encoding.frame.truncates |= usually_truncates && !json_get(call->body, "truncate");
    for (size_t i = 0; i < count && !call->error.status; i++) {
        const Json *item = is_list ? &input->items[i] : input;
        if (json_is(item, JSON_OBJECT)) item = field_required(&call->fields, item, "text", JSON_STRING); // Jina's
        (json_is(item, JSON_ARRAY) ? encoding_add_ids : encoding_add_text)(&encoding, item);
    }
    return encoding;
}

int encoding_dimensions(const Encoding *encoding) {
    const ApiCall *call = encoding->call;
    return (int)field_integer(&call->fields, call->body, "dimensions", 1, encoding->width, encoding->width);
}

void encoding_normalize(float *values, int count) {
    double squares = 0;
    for (int i = 0; i < count; i++) squares += (double)values[i] * values[i];
    for (int i = 0; squares > 0 && i < count; i++) values[i] = (float)(values[i] / sqrt(squares));
}

// Nine digits read back as the same float.
void encoding_put_floats(JsonWriter *json, const char *key, const float *values, int count) {
    json_begin_array(json, key);
    for (int i = 0; i < count; i++) {
        char text[2 * FLOAT_TEXT_BYTES];
        json_put_raw(json, NULL, (Str){text, (size_t)snprintf(text, sizeof text, "%.9g", values[i])});
    }
    json_end_array(json);
}
