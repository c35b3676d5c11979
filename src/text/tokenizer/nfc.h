// Unicode normalization form C, in O(n log n) time whatever the text, and without a copy where nothing changes.
#pragma once

#include "base/buffer.h"
#include "text/tokenizer/piece.h"

typedef struct {
    Buffer text, literal;
    Buffer points, order, cluster; // scratch
} Nfc;

// Replaces `*piece` by its normal form, which may lie in `nfc` until the next call. Invalid UTF-8 passes through.
// False if memory runs out.
bool nfc_normalize(Nfc *nfc, Piece *piece);
void nfc_free(Nfc *nfc);
