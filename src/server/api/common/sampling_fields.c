#include "server/api/common/sampling_fields.h"

#include <limits.h>
#include <math.h>
#include <stdlib.h>

static int vocabulary_of(const ApiCall *call) {
    return engine_info(call->model->engine)->model.vocabulary;
}

// Only a number's plain spelling is taken, so that two different keys can never name the same token.
static int32_t token_of_key(Str key, int vocabulary) {
    bool is_plain = key.size > 0 && key.size < 10 && strspn(key.data, "0123456789") == key.size &&
                    (key.data[0] != '0' || key.size == 1);
    long token = is_plain ? strtol(key.data, NULL, 10) : -1;
    return token < vocabulary ? (int32_t)token : -1;
}

// A bias on a text is one on each of its tokens. The model never reads that text, so a tag in it is the tag's token.
static void tokenize_biased(ApiCall *call, Str text, Buffer *tokens) {
    Error cause;
    if (text.size && !tokenizer_encode(call->model->tokenizer, text, NULL, 0, tokens, &cause))
        api_error_from(&call->error, &cause);
}

// Appends the tokens that an entry of "logit_bias" names, and returns its bias.
static const Json *read_bias_entry(ApiCall *call, const Json *all, size_t index, bool takes_text_keys, Buffer *tokens) {
    const Json *item = &all->items[index];
    if (all->type == JSON_ARRAY) {
        if (!json_is(item, JSON_ARRAY) || item->count != 2)
            field_fail(&call->fields, item, NULL, "must be a pair of a token id or a text, and a bias");
        else if (item->items[0].type == JSON_STRING)
            tokenize_biased(call, item->items[0].string, tokens);
        else
            read_token_id(call, &item->items[0], tokens);
        return json_at(item, 1);
    }
    int32_t token = token_of_key(all->keys[index], vocabulary_of(call));
    if (token >= 0)
        buffer_append(tokens, &token, sizeof token);
    else if (takes_text_keys)
        tokenize_biased(call, all->keys[index], tokens);
    else
        field_fail(&call->fields, all, NULL, "must have token ids from 0 to %d as keys, not '%.40s'",
                   vocabulary_of(call) - 1, all->keys[index].data);
    return item;
}

static void read_biases(ApiCall *call, bool takes_text_keys) {
    const Fields *fields = &call->fields;
    const Json *all = json_get(call->body, "logit_bias");
    if (!json_is(all, JSON_ARRAY)) all = field_optional(fields, call->body, "logit_bias", JSON_OBJECT);
    Buffer biases = {0}, tokens = {0};
    for (size_t i = 0; i < json_count(all) && fields_ok(fields); i++) {
        buffer_truncate(&tokens, 0);
        const Json *value = read_bias_entry(call, all, i, takes_text_keys, &tokens);
        bool is_ban = json_is(value, JSON_BOOL) && !value->boolean;
        float bias = is_ban ? -INFINITY : (float)json_number_or(value, NAN);
        if (value && !is_ban && !isfinite(bias))
            field_fail(fields, value, NULL, "must be a number, or false to ban the token");
        for (size_t k = 0; k < BUFFER_COUNT(&tokens, int32_t); k++)
            buffer_append(&biases, &(LogitBias){BUFFER_ITEMS(&tokens, int32_t)[k], bias}, sizeof(LogitBias));
        if (BUFFER_COUNT(&biases, LogitBias) > LOGIT_BIASES_MAX)
            field_fail(fields, all, NULL, "may have at most %d members", LOGIT_BIASES_MAX);
    }
    biases.failed |= tokens.failed;
    buffer_free(&tokens);
    Str kept = api_keep(call, &biases);
    call->options.sampling.biases = (const LogitBias *)(const void *)kept.data;
    call->options.sampling.bias_count = kept.size / sizeof(LogitBias);
}

static void read_sampling_numbers(ApiCall *call) {
    const Fields *fields = &call->fields;
    const Json *body = call->body;
    Sampling *sampling = &call->options.sampling;
    sampling->temperature = field_number(fields, body, "temperature", 0, 100, sampling->temperature);
    sampling->top_p = field_number(fields, body, "top_p", 0, 1, sampling->top_p);
    sampling->min_p = field_number(fields, body, "min_p", 0, 1, sampling->min_p);
    int top_k = (int)field_integer(fields, body, "top_k", -1, INT_MAX, sampling->top_k);
    sampling->top_k = MAX(top_k, 0);
    sampling->presence_penalty = field_number(fields, body, "presence_penalty", -2, 2, sampling->presence_penalty);
    sampling->frequency_penalty = field_number(fields, body, "frequency_penalty", -2, 2, sampling->frequency_penalty);
    sampling->repeat_penalty = field_number(fields, body, "repetition_penalty", 0.01, 100, sampling->repeat_penalty);
    sampling->repeat_penalty = field_number(fields, body, "repeat_penalty", 0.01, 100, sampling->repeat_penalty);
    sampling->repeat_window = (int)field_integer(fields, body, "repeat_last_n", -1, INT_MAX, sampling->repeat_window);
    int64_t seed = field_integer(fields, body, "seed", INT64_MIN, INT64_MAX, -1);
    if (seed != -1) sampling->seed = (uint64_t)seed;
    call->options.ignore_eos = field_bool(fields, body, "ignore_eos", false);
    call->options.no_draft = !field_bool(fields, body, "draft", true);
    call->options.no_sparse_prefill = !field_bool(fields, body, "sparse_prefill", true);
}

void read_sampling(ApiCall *call) {
    read_sampling_numbers(call);
    read_biases(call, false);
}

void read_llama_sampling(ApiCall *call) {
    read_sampling_numbers(call);
    read_biases(call, true);
}

void read_choice_count(ApiCall *call) {
    int64_t count = field_integer(&call->fields, call->body, "n_cmpl", 1, CHOICES_MAX, 1);
    call->choices_per_prompt = (size_t)field_integer(&call->fields, call->body, "n", 1, CHOICES_MAX, count);
}

static void read_stops(ApiCall *call, const char *key) {
    const Fields *fields = &call->fields;
    const Json *value = json_get(call->body, key);
    if (!value) return;
    bool is_list = value->type == JSON_ARRAY;
    size_t count = is_list ? value->count : 1;
    if (count > STOPS_MAX) field_fail(fields, value, NULL, "may have at most %d items", STOPS_MAX);
    Str *stops = API_NEW(call, Str, count);
    call->options.stops = stops;
    call->options.stop_count = 0;
    for (size_t i = 0; i < count && fields_ok(fields); i++) {
        const Json *item = is_list ? &value->items[i] : value;
        if (!field_expect(fields, item, JSON_STRING) || item->string.size == 0) continue;
        if (item->string.size > STOP_BYTES_MAX) field_fail(fields, item, NULL, "is over %d bytes", STOP_BYTES_MAX);
        stops[call->options.stop_count++] = item->string;
    }
}

static void read_stop_tokens(ApiCall *call) {
    const Json *list = field_optional(&call->fields, call->body, "stop_token_ids", JSON_ARRAY);
    if (!list) return;
    if (list->count > STOP_TOKENS_MAX)
        field_fail(&call->fields, list, NULL, "may have at most %d items", STOP_TOKENS_MAX);
    Buffer tokens = {0};
    read_token_ids(call, list, &tokens);
    Str kept = api_keep(call, &tokens);
    call->options.stop_tokens = (const int32_t *)(const void *)kept.data;
    call->options.stop_token_count = kept.size / sizeof(int32_t);
}

static void read_max_tokens(ApiCall *call, const char *key, int least) {
    const Json *value = json_get(call->body, key);
    if (!value) return;
    if (json_number_or(value, 1) < least && value->number != -1)
        field_fail(&call->fields, value, NULL, "must be at least %d, or -1 for no limit", least);
    int64_t limit = field_integer(&call->fields, call->body, key, -1, INT64_MAX, -1);
    call->options.max_tokens = (int)MIN(limit, INT_MAX);
}

static void read_limits_from(ApiCall *call, const char *stops_key, const char *max_tokens_key, int least) {
    static const char *const other_keys[] = {"n_predict", "max_output_tokens", "max_tokens", "max_completion_tokens"};
    read_stops(call, json_get(call->body, stops_key) ? stops_key : "stop");
    if (!call->options.stops) read_stops(call, "stop_sequences");
    read_stop_tokens(call);
    for (size_t i = 0; i < COUNT_OF(other_keys); i++) read_max_tokens(call, other_keys[i], least);
    read_max_tokens(call, max_tokens_key, least);
    int most = call->options.max_tokens < 0 ? INT_MAX : call->options.max_tokens;
    call->options.min_tokens = (int)field_integer(&call->fields, call->body, "min_tokens", 0, most, 0);
}

void read_limits(ApiCall *call, const char *stops_key, const char *max_tokens_key) {
    read_limits_from(call, stops_key, max_tokens_key, 1);
}

void read_limits_from_zero(ApiCall *call, const char *stops_key, const char *max_tokens_key) {
    read_limits_from(call, stops_key, max_tokens_key, 0);
}

void read_token_id(ApiCall *call, const Json *value, Buffer *tokens) {
    int64_t token = json_integer_or(value, -1);
    if (token < 0 || token >= vocabulary_of(call))
        field_fail(&call->fields, value, NULL, "must be a token id from 0 to %d", vocabulary_of(call) - 1);
    buffer_append(tokens, &(int32_t){(int32_t)token}, sizeof(int32_t));
    if (tokens->failed) api_error_set(&call->error, 503, "out of memory");
}

void read_token_ids(ApiCall *call, const Json *array, Buffer *tokens) {
    for (size_t i = 0; i < json_count(array) && fields_ok(&call->fields); i++)
        read_token_id(call, &array->items[i], tokens);
}
