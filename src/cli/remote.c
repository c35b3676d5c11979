#include "cli/remote.h"

#include "base/buffer.h"
#include "formats/hub/web.h"

enum { LISTING_TIMEOUT = 30 };

const char *remote_base_url(Arena *arena, const char *typed, Error *error) {
    Str base = str_from(typed);
    if (str_ends_with(base, STR("/"))) base.size--;
    if (str_ends_with(base, STR("/v1"))) base.size -= 3;
    const char *url = arena_printf(arena, "%s%.*s", strstr(typed, "://") ? "" : "http://", STR_ARGS(base));
    return url ? url : FAIL_NULL(error, STATUS_NO_MEMORY, "out of memory");
}

const Json *remote_list_models(Arena *arena, const char *base_url, const char *api_key, Error *error) {
    const char *url = arena_printf(arena, "%s/v1/models", base_url);
    if (!url) return FAIL_NULL(error, STATUS_NO_MEMORY, "out of memory");
    Buffer body = {0};
    WebRequest request = {url, api_key, .timeout_seconds = LISTING_TIMEOUT, web_collect, &body};
    const Json *listing =
        web_fetch(&request, &(WebResponse){0}, error) ? json_parse(arena, buffer_str(&body), error) : NULL;
    buffer_free(&body);
    return listing;
}
