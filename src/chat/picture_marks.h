// A picture's mark in a message's text: its digest and a secret of this process, in hexadecimal, between two object
// replacement characters. No client knows the secret, so none can type a mark. It must stay out of all that is stored.
#pragma once

#include "base/buffer.h"
#include "cache/tree/key.h"

#define PICTURE_MARK_EDGE "\xef\xbf\xbc"
#define PICTURE_MARK_BYTES (2 * (sizeof PICTURE_MARK_EDGE - 1 + 2 * sizeof(Key)))

void picture_mark_append(Buffer *text, Key digest);
size_t picture_mark_find(Str text); // an offset, or STR_NOT_FOUND
Key picture_mark_digest(Str text);  // of the mark that it begins with
bool picture_mark_begins(Str text);
bool picture_mark_ends(Str text);
