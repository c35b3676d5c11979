#include "server/routes.h"

#include "server/anthropic.h"
#include "server/openai.h"

static const Route ROUTES[] = {
    {"GET", "/health", handle_health, openai_write_error},
    {"GET", "/v1/models", handle_models, openai_write_error},
    {"GET", "/v1/models/*", handle_model, openai_write_error},
    {"POST", "/v1/chat/completions", handle_chat_completions, openai_write_error},
    {"POST", "/v1/responses", handle_responses, openai_write_error},
    {"POST", "/v1/responses/input_tokens", handle_input_tokens, openai_write_error},
    {"POST", "/v1/messages", handle_messages, anthropic_write_error},
    {"POST", "/v1/messages/count_tokens", handle_count_tokens, anthropic_write_error},
    {"POST", "/v1/completions", handle_completions, openai_write_error},
    {"POST", "/apply-template", handle_apply_template, openai_write_error},
    {"POST", "/tokenize", handle_tokenize, openai_write_error},
    {"POST", "/detokenize", handle_detokenize, openai_write_error},
};

static bool path_matches(const char *pattern, const char *path) {
    size_t last = strlen(pattern) - 1;
    return pattern[last] == '*' ? strncmp(pattern, path, last) == 0 : strcmp(pattern, path) == 0;
}

const Route *route_find(HttpExchange *exchange, ApiError *error) {
    const char *method = strcmp(exchange->method, "HEAD") == 0 ? "GET" : exchange->method;
    const Route *same_path = NULL;
    for (size_t i = 0; i < COUNT_OF(ROUTES); i++) {
        if (!path_matches(ROUTES[i].path, exchange->path)) continue;
        if (strcmp(ROUTES[i].method, method) == 0) return &ROUTES[i];
        same_path = &ROUTES[i];
    }
    if (!same_path) {
        api_error_set(error, 404, "there is no route %.200s", exchange->path);
        return &ROUTES[0];
    }
    buffer_printf(&exchange->response_headers, "Allow: %s\r\n", same_path->method);
    api_error_set(error, 405, "%.200s takes %s, not %s", exchange->path, same_path->method, exchange->method);
    return same_path;
}
