// Stores responses, and finds earlier ones.
#pragma once

#include "server/api/responses/state.h"

typedef enum { STORED_TURN, STORED_ITEM, STORED_OBJECT } StoredPart;

Key responses_key(const ApiCall *call, StoredPart part, Str name); // an item's id, or else the response's serial
Str responses_serial(Str id);                                      // empty if it is no response's

// Sets aside the memory for storing the request's images and PDFs. If they are too many, the response is no longer
// `is_stored`, and a warning says so.
void responses_expect_files(ApiCall *call);

// Begins to store the call's response, whose JSON is `object`.
void responses_store(ApiCall *call, Str object);

// Whether it is durable, or will not be in time. In that case it is no longer `is_stored`, and a warning says why.
bool responses_have_settled(ApiCall *call);

// Finds earlier responses, up to a limit on all that one request reads. Start with `{.call = call}`.
typedef struct {
    ApiCall *call;
    size_t bytes_read;
} ResponseFinder;

const Json *responses_load(ResponseFinder *finder, Key key); // fails the call only if the record may exist
void responses_fail_missing(ApiCall *call, int status, const char *code, const char *noun, Str id);

// These fail the call, and give NULL, if `id` names nothing.
const Json *responses_find(ResponseFinder *finder, Str id); // has "previous_response_id", "input" and "output"
const Json *responses_find_item(ResponseFinder *finder, Str id);
