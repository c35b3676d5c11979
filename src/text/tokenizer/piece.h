// Text on its way through the tokenizer.
#pragma once

#include "base/str.h"

typedef struct {
    Str text;
    const char *literal; // 1 for each byte that came from a literal range, else 0; NULL if none did
} Piece;

static inline Piece piece_slice(Piece piece, size_t begin, size_t end) {
    return (Piece){str_slice(piece.text, begin, end), piece.literal ? piece.literal + begin : NULL};
}
