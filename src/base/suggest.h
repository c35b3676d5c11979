// Finds the name that a mistyped word was meant to be. Start with `{.typed = word}`, and offer each name.
#pragma once

#include "base/str.h"

typedef struct {
    Str typed;
    const char *best; // NULL while nothing is near
    size_t distance;
} Suggestion;

void suggestion_offer(Suggestion *suggestion, const char *name);
