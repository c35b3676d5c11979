// Reading, writing and mending UTF-8.
#pragma once

#include "base/buffer.h"

#define UTF8_INVALID (-1)
#define UTF8_INCOMPLETE (-2) // the text ends inside a character that is valid so far

// Reads the character at `*offset` (< text.size) and moves past it, or past the longest invalid prefix of one.
int32_t utf8_next(Str text, size_t *offset);

bool utf8_valid(Str text);
size_t utf8_complete_size(Str text); // without a last character that more bytes could complete
void utf8_append(Buffer *out, int32_t code_point);
void utf8_append_mended(Buffer *out, Str text); // with U+FFFD for each invalid sequence
