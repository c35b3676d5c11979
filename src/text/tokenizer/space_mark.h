// SentencePiece vocabularies spell a space as U+2581, so the two are the same character to them. Hearth keeps spaces.
#pragma once

#include "base/buffer.h"
#include "text/tokenizer/piece.h"

#define SPACE_MARK "\xe2\x96\x81"

void space_mark_decode(Str text, Buffer *out); // appends the text, with a space for each mark

typedef struct {
    Buffer text, literal;
} Unmarked;

// The same for a piece, which then may point into `storage`. False if memory ran out.
bool space_mark_normalize(Unmarked *storage, Piece *piece);
void unmarked_free(Unmarked *storage);
