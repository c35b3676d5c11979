// How a prompt goes on from where it stops matching a sequence that was seen.
#pragma once

#include <stdbool.h>
#include <stdint.h>

// A sparse prefill marks the token after each of its gaps with the gap's size, in the bits above the token's id.
enum { GAP_SHIFT = 21 };

// Of several sequences that match equally far, the greatest counts.
typedef enum {
    DEPARTS_NOWHERE, // one of the two ends there
    DEPARTS_AT_GAP,  // so the texts may well be the same
    DEPARTS_IN_TEXT,
    DEPARTS_IN_IMAGE, // both have an image there, but not the same
} Departure;

static inline bool departure_is_an_edit(Departure departure) {
    return departure == DEPARTS_IN_TEXT || departure == DEPARTS_IN_IMAGE;
}

// Of the first two tokens that differ. An image's rows have negative keys.
static inline Departure departure_between(int32_t seen, int32_t token) {
    if (seen < 0 || token < 0) return seen < 0 && token < 0 ? DEPARTS_IN_IMAGE : DEPARTS_IN_TEXT;
    return (seen | token) >> GAP_SHIFT ? DEPARTS_AT_GAP : DEPARTS_IN_TEXT;
}
