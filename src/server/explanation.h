// Every request explains how it met the cache: in its reply, and in the log.
#pragma once

#include "server/api.h"

// Writes the member "cache" into the open object, and "lossy" if the reply is not exact. From GENERATION_START on.
void api_put_explanation(ApiCall *call);

void explain_start(ApiCall *call); // at GENERATION_START
void explain_end(ApiCall *call);   // at GENERATION_END

// `model` may be NULL.
void explain_failure(const ChatModel *model, const HttpExchange *exchange, const ApiError *error);
