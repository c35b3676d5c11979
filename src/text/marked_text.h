// Prompt text that remembers which of its bytes came from users, so that those never become control tokens.
#pragma once

#include "base/buffer.h"

typedef struct {
    size_t begin, end;
} TextRange;

typedef struct {
    Buffer text;
    Buffer literal_ranges; // TextRange items: ascending, not empty and not touching
} MarkedText;

static inline void marked_text_free(MarkedText *marked) {
    buffer_free(&marked->text);
    buffer_free(&marked->literal_ranges);
}
