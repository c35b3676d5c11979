// The memory for requests. It has fixed parts, so that bodies that wait never keep out the work that frees them.
#pragma once

#include "base/json/json.h"

#include <stdatomic.h>

typedef struct {
    size_t bodies; // heads and bodies, from their first byte to their response
    size_t unsent; // what clients have not read yet; any more is charged to the work
    size_t stored; // the newest stored responses, and those that the disk has yet to take
    size_t work;   // all that is made of a body: its values, prompt, tokens and reply
    // Of the work:
    size_t admitted; // what new calls may fill; the rest is for replies to grow into
    size_t largest;  // what large ones may fill, and so the most that one may take
} RequestBudget;

// A part of a total. Any thread may change it.
typedef struct {
    _Atomic size_t *total;
    _Atomic size_t bytes;
} Charge;

bool charge_raise(Charge *charge, size_t bytes,
                  size_t total_max); // to at least `bytes`, if the total has room for that
void charge_set(Charge *charge, size_t bytes);

RequestBudget request_budget(size_t bytes);

size_t request_plain_body_max(RequestBudget budget); // that a compressed one may become, which is part of the work

// The most that reading a body and making its prompt takes, from its size and the count of its JSON values. Its files
// stay where they are, and what decoding them takes is counted once their headers have been read.
size_t request_work_bytes(size_t body_bytes, JsonCensus census);
