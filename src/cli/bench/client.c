#include "cli/bench/client.h"

#include "base/json/writer.h"
#include "base/os/clock.h"
#include "base/os/thread.h"
#include "cli/verbs/remote.h"
#include "hub/web.h"

#include <stdio.h>
#include <stdlib.h>

enum { LINE_SIZE_MAX = 16 << 20 };

static const char *first_model(Arena *arena, const char *url, const char *api_key, Error *error) {
    const Json *listing = remote_list_models(arena, url, api_key, error);
    if (!listing) return NULL;
    Str name = json_string_or(json_get(json_at(json_get(listing, "data"), 0), "id"), STR(""));
    return name.size ? name.data
                     : FAIL_NULL(error, STATUS_INVALID, "%s/v1/models lists no model; name one with --model", url);
}

bool bench_server_init(BenchServer *server, const char *url, const char *model, Error *error) {
    Arena arena = {0};
    const char *base = remote_base_url(&arena, url, error);
    if (base && !model) model = first_model(&arena, base, server->api_key, error);
    bool ok = base && model;
    if (ok && ((size_t)snprintf(server->url, sizeof server->url, "%s", base) >= sizeof server->url ||
               (size_t)snprintf(server->model, sizeof server->model, "%s", model) >= sizeof server->model))
        ok = FAIL(error, STATUS_TOO_LARGE, "the URL or the model's name is too long");
    arena_free(&arena);
    return ok;
}

static int count_or(const Json *object, const char *key, int fallback) {
    int64_t count = json_integer_or(json_get(object, key), -1);
    return count >= 0 && count <= INT32_MAX ? (int)count : fallback;
}

static bool note_chunk(BenchStream *stream, const Json *chunk, double now, Error *error) {
    const Json *failure = json_get(chunk, "error");
    if (failure)
        return FAIL(error, STATUS_IO, "the server failed: %s",
                    json_string_or(json_get(failure, "message"), STR("it gave no reason")).data);
    const Json *choice = json_at(json_get(chunk, "choices"), 0);
    if (json_string_or(json_get(choice, "text"), STR("")).size || json_get(choice, "finish_reason"))
        buffer_append(&stream->arrivals, &now, sizeof now);

    int processed = count_or(json_get(chunk, "prompt_progress"), "processed", 0);
    if (processed && processed <= stream->depth) {
        stream->passed_tokens = processed;
        stream->passed_at = now;
    }

    const Json *usage = json_get(chunk, "usage");
    stream->prompt_tokens = count_or(usage, "prompt_tokens", stream->prompt_tokens);
    stream->reply_tokens = count_or(usage, "completion_tokens", stream->reply_tokens);
    stream->cached_tokens = count_or(json_get(chunk, "timings"), "cache_n", stream->cached_tokens);
    stream->cached_tokens = count_or(json_get(usage, "prompt_tokens_details"), "cached_tokens", stream->cached_tokens);
    return true;
}

static bool read_line(BenchStream *stream, Str line, double now, Error *error) {
    if (!str_starts_with(line, STR("data:"))) return true;
    Str data = str_trim(str_slice(line, strlen("data:"), line.size));
    if (str_is(data, "[DONE]")) return true;
    Arena arena = {0};
    const Json *chunk = json_parse(&arena, data, error);
    bool ok = chunk && note_chunk(stream, chunk, now, error);
    arena_free(&arena);
    return ok;
}

typedef struct {
    BenchStream *stream;
    Buffer unread;
} StreamReader;

static bool receive(void *context, int status, Str bytes, Error *error) {
    (void)status;
    StreamReader *reader = context;
    double now = clock_seconds();
    buffer_append_str(&reader->unread, bytes);
    if (reader->unread.failed) return FAIL_NO_MEMORY(error);
    Str rest = buffer_str(&reader->unread);
    for (size_t end; (end = str_find(rest, STR("\n"))) != STR_NOT_FOUND; rest = str_slice(rest, end + 1, rest.size)) {
        if (!read_line(reader->stream, str_slice(rest, 0, end), now, error)) return false;
    }
    buffer_drop_front(&reader->unread, reader->unread.size - rest.size);
    return rest.size <= LINE_SIZE_MAX || FAIL(error, STATUS_TOO_LARGE, "the server sent a line of over 16 MiB");
}

static void write_request(const BenchStream *stream, Buffer *body) {
    JsonWriter writer = {.out = body};
    json_begin_object(&writer, NULL);
    json_put_text(&writer, "model", stream->server->model);
    json_put_string(&writer, "prompt", buffer_str(&stream->prompt));
    json_put_integer(&writer, "max_tokens", stream->max_tokens);
    json_put_number(&writer, "temperature", stream->server->temperature);
    json_put_bool(&writer, "ignore_eos", true);
    json_put_bool(&writer, "stream", true);
    if (stream->server->no_draft) json_put_bool(&writer, "draft", false);
    if (stream->depth) json_put_bool(&writer, "return_progress", true);
    json_begin_object(&writer, "stream_options");
    json_put_bool(&writer, "include_usage", true);
    json_end_object(&writer);
    json_end_object(&writer);
}

static bool complete(BenchStream *stream, Error *error) {
    char url[sizeof stream->server->url + 16];
    snprintf(url, sizeof url, "%s/v1/completions", stream->server->url);
    Buffer body = {0};
    write_request(stream, &body);
    StreamReader reader = {.stream = stream};
    WebRequest request = {url, stream->server->api_key, buffer_str(&body), .on_body = receive, &reader};
    WebResponse response = {0};

    buffer_truncate(&stream->arrivals, 0);
    stream->prompt_tokens = stream->reply_tokens = stream->passed_tokens = 0;
    stream->cached_tokens = -1;
    stream->started_at = clock_seconds();
    bool ok = body.failed || stream->prompt.failed ? FAIL_NO_MEMORY(error) : web_fetch(&request, &response, error);
    buffer_free(&reader.unread);
    buffer_free(&body);
    if (response.status == 400 && strcasestr(response.complaint, "context")) error->status = STATUS_TOO_LARGE;
    if (!ok || (stream->arrivals.size && stream->prompt_tokens && stream->reply_tokens)) return ok;
    return FAIL(error, STATUS_INVALID, "%s did not stream a reply with its usage", url);
}

static void *run_stream(void *context) {
    BenchStream *stream = context;
    stream->ok = complete(stream, &stream->error);
    return NULL;
}

bool bench_streams_run(BenchStream *streams, size_t count, Error *error) {
    Thread *threads = calloc(count, sizeof *threads);
    if (!threads) return FAIL_NO_MEMORY(error);
    size_t started = 0;
    while (started < count && thread_start(&threads[started], "bench client", run_stream, &streams[started]) == 0)
        started++;
    for (size_t i = 0; i < started; i++) thread_join(&threads[i]);
    free(threads);
    if (started < count) return FAIL(error, STATUS_NO_MEMORY, "could not start %zu threads", count);
    for (size_t i = 0; i < count; i++) {
        if (streams[i].ok) continue;
        *error = streams[i].error;
        return false;
    }
    return true;
}

void bench_stream_free(BenchStream *stream) {
    buffer_free(&stream->prompt);
    buffer_free(&stream->arrivals);
}
