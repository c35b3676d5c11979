// The request members that steer a generation, where the APIs agree on them.
#pragma once

#include "server/api.h"

enum { STOPS_MAX = 64, STOP_BYTES_MAX = 1024, LOGIT_BIASES_MAX = 4096 };

// Each changes the call's options only if its members are present.

void read_sampling(ApiCall *call); // temperature, filters, penalties, logit_bias, seed, ignore_eos and thinking budgets
void read_thinking_budget(ApiCall *call, const Json *owner, const char *key);
void read_stops(ApiCall *call, const char *key);
void read_max_tokens(ApiCall *call, const char *key);

// Appends an array of ids to `tokens` as int32_t items.
void read_token_ids(ApiCall *call, const Json *array, Buffer *tokens);
