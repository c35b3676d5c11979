// Base64 for files of megabytes. libsodium's decoder takes constant time, and is ten times as slow.
#pragma once

#include "base/error.h"
#include "base/str.h"

static inline size_t base64_decoded_bytes_max(Str text) {
    return text.size / 4 * 3 + 2;
}

// Takes the standard alphabet and the one for URLs, with or without padding, and with white space anywhere.
bool base64_decode(Str text, char *bytes, size_t *size, Error *error);
