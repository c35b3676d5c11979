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

// The first offset from `offset` on that is not ASCII, or the text's size.
static inline size_t skip_ascii(Str text, size_t offset) {
    for (uint64_t word; offset + sizeof word <= text.size; offset += sizeof word) {
        memcpy(&word, text.data + offset, sizeof word);
        if (word & 0x8080808080808080U) break;
    }
    while (offset < text.size && (uint8_t)text.data[offset] < 0x80) offset++;
    return offset;
}
