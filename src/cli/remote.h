// A running OpenAI-style server, as the verbs that talk to one find it.
#pragma once

#include "base/json.h"

#define REMOTE_DEFAULT_URL "http://127.0.0.1:8080"

// With a scheme and without /v1, however it was typed. NULL without memory.
const char *remote_base_url(Arena *arena, const char *typed, Error *error);

// The answer of /v1/models. `api_key` may be NULL.
const Json *remote_list_models(Arena *arena, const char *base_url, const char *api_key, Error *error);
