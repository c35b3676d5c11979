#include "server/api/common/prompt_fields.h"

#include "chat/pictures/placeholders.h"
#include "server/api/common/attachments.h"
#include "server/api/common/sampling_fields.h"

// An array with a number in it is one prompt.
static bool is_list(const Json *value) {
    if (!json_is(value, JSON_ARRAY)) return false;
    for (size_t i = 0; i < value->count; i++)
        if (value->items[i].type == JSON_NUMBER) return false;
    return value->count > 0;
}

const Json *plain_prompt_source(const ApiCall *call, size_t index) {
    const Json *value = json_get(call->body, "prompt");
    return is_list(value) ? &value->items[index] : value;
}

// Only the text that a prompt begins with gets BOS.
static void append_text(ApiCall *call, Str text, Prompt *prompt) {
    bool adds_bos = field_bool(&call->fields, call->body, "add_special_tokens", true) && !prompt->tokens.size;
    Error cause;
    if (adds_bos ? !prompt_from_text(call->model, text, prompt, &cause)
                 : !tokenizer_encode(call->model->tokenizer, text, NULL, 0, &prompt->tokens, &cause))
        api_error_from(&call->error, &cause);
}

// llama.cpp's form: a text that has a marker for each image.
static void read_marked_prompt(ApiCall *call, const Json *value, Prompt *prompt) {
    const Fields *fields = &call->fields;
    if (!chat_model_sees(call->model)) field_refuse(fields, json_get(value, "multimodal_data"), "[]");
    const Json *images = field_optional(fields, value, "multimodal_data", JSON_ARRAY);
    Str rest = field_required_string(fields, value, "prompt_string");
    if (!json_count(images)) {
        append_text(call, rest, prompt);
        return;
    }
    Buffer text = {0};
    size_t count = 0;
    for (size_t at; (at = str_find(rest, STR(MEDIA_MARKER))) != STR_NOT_FOUND; count++) {
        buffer_append_str(&text, str_slice(rest, 0, at));
        rest = str_slice(rest, at + strlen(MEDIA_MARKER), rest.size);
        if (count < images->count && field_expect(fields, &images->items[count], JSON_STRING))
            buffer_append_str(&text, attachment_read_image(call, &images->items[count], STR("image"), ROLE_USER));
    }
    buffer_append_str(&text, rest);
    if (count != images->count)
        field_fail(fields, images, NULL, "has %zu items, but 'prompt_string' has " MEDIA_MARKER " %zu times",
                   images->count, count);
    Str marked = api_keep(call, &text);
    Error cause;
    if (fields_ok(fields) && !prompt_from_marked_text(call->model, marked, &call->pictures, prompt, &cause))
        api_error_from(&call->error, &cause);
}

static void read_prompt(ApiCall *call, const Json *value, Prompt *prompt) {
    const Fields *fields = &call->fields;
    if (value->type == JSON_STRING) {
        append_text(call, value->string, prompt);
    } else if (value->type == JSON_OBJECT) {
        read_marked_prompt(call, value, prompt);
    } else if (value->type == JSON_ARRAY) {
        for (const Json *item = value->items; item < value->items + value->count && fields_ok(fields); item++) {
            if (item->type == JSON_STRING)
                append_text(call, item->string, prompt);
            else
                read_token_id(call, item, &prompt->tokens);
        }
    } else {
        field_fail(fields, value, NULL, "must be a string or an array of token ids");
    }
    if (prompt->tokens.size == 0) field_fail(fields, value, NULL, "must not be empty");
}

bool read_plain_prompts(ApiCall *call) {
    const Fields *fields = &call->fields;
    const Json *value = json_get(call->body, "prompt");
    size_t count = is_list(value) ? value->count : 1;
    if (!value) field_fail(fields, call->body, "prompt", "must be a string or an array of token ids");
    if (count * call->choices_per_prompt > CHOICES_MAX)
        field_fail(fields, value, NULL, "has %zu items, with %zu choices each, but a request may have %d choices",
                   count, call->choices_per_prompt, CHOICES_MAX);
    if (!fields_ok(fields)) return false;
    call->later_prompts = API_NEW(call, Prompt, count - 1);
    if (call->later_prompts) call->later_prompt_count = count - 1;
    for (size_t i = 0; i < count && fields_ok(fields); i++)
        read_prompt(call, plain_prompt_source(call, i), api_prompt(call, i));
    return fields_ok(fields);
}

bool api_build_infill(ApiCall *call, const Infill *infill) {
    GenerationOptions *options = &call->options;
    int32_t *stops = API_NEW(call, int32_t, options->stop_token_count + INFILL_STOPS_MAX);
    if (call->error.status) return false;
    for (size_t i = 0; i < options->stop_token_count; i++) stops[i] = options->stop_tokens[i];
    options->stop_token_count += infill_stop_tokens(call->model->tokenizer, stops + options->stop_token_count);
    options->stop_tokens = stops;
    Error cause;
    return prompt_from_infill(call->model, infill, &call->prompt, &cause) || API_FAIL_FROM(&call->error, &cause);
}

Str api_spell_prompt(ApiCall *call, const Prompt *prompt, size_t first) {
    Buffer text = {0};
    for (size_t i = first; i < BUFFER_COUNT(&prompt->tokens, int32_t); i++)
        buffer_append_str(&text, tokenizer_bytes(call->model->tokenizer, BUFFER_ITEMS(&prompt->tokens, int32_t)[i]));
    return api_keep(call, &text);
}
