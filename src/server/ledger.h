// The memory for requests. It has three fixed parts, so that bodies that wait never keep out the work that frees them.
#pragma once

#include "base/str.h"

typedef struct {
    size_t bodies; // heads and bodies, from their first byte to their response
    size_t unsent; // what clients have not read yet
    size_t work;   // all that is made of a body: its values, prompt, tokens and reply
} RequestBudget;

RequestBudget request_budget(size_t bytes);

size_t request_body_max(RequestBudget budget); // the largest that could ever be worked on

// The most that reading a body and making its prompt takes, from its size and the count of its JSON values.
size_t request_work_bytes(Str body);
