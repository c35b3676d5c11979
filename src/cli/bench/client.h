// Streams completions from an OpenAI-style server, and notes by this process's clock when each piece arrives.
#pragma once

#include "base/buffer.h"

typedef struct {
    char url[1024]; // without /v1
    char model[256];
    const char *api_key; // may be NULL
    float temperature;
    bool no_draft;
} BenchServer;

// A NULL `model` takes the first that the server lists.
bool bench_server_init(BenchServer *server, const char *url, const char *model, Error *error);

typedef struct {
    const BenchServer *server;
    Buffer prompt;
    int max_tokens;
    int depth; // if not 0, asks for progress reports as llama.cpp spells them, to learn when the prefill passes it
    // Results:
    double started_at;
    Buffer arrivals; // double items: the time of each chunk that has text or ends the reply; never empty
    int prompt_tokens, reply_tokens;
    int cached_tokens; // -1 if the server does not say
    int passed_tokens; // of the last progress report that was not beyond `depth`; 0 without one
    double passed_at;
    bool ok;
    Error error; // STATUS_TOO_LARGE if the server refused the prompt's length
} BenchStream;

// Runs them at once, each on a thread. Fails with the first one's error.
bool bench_streams_run(BenchStream *streams, size_t count, Error *error);

void bench_stream_free(BenchStream *stream);
