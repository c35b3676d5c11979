#include "chat/picture_marks.h"

#include <pthread.h>
#include <sodium/randombytes.h>
#include <sodium/utils.h>

enum { EDGE_BYTES = sizeof PICTURE_MARK_EDGE - 1, DIGITS = 2 * sizeof(Key) };

static char secret[DIGITS + 1];

static void make_secret(void) {
    Key drawn;
    randombytes_buf(drawn.bytes, sizeof drawn.bytes);
    sodium_bin2hex(secret, sizeof secret, drawn.bytes, sizeof drawn.bytes);
}

static const char *secret_digits(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, make_secret);
    return secret;
}

void picture_mark_append(Buffer *text, Key digest) {
    char digits[DIGITS + 1];
    buffer_printf(text, PICTURE_MARK_EDGE "%s%s" PICTURE_MARK_EDGE,
                  sodium_bin2hex(digits, sizeof digits, digest.bytes, sizeof digest.bytes), secret_digits());
}

static bool read_mark(Str text, Key *digest) {
    return text.size >= PICTURE_MARK_BYTES && str_starts_with(text, STR(PICTURE_MARK_EDGE)) &&
           str_ends_with(str_slice(text, 0, PICTURE_MARK_BYTES), STR(PICTURE_MARK_EDGE)) &&
           sodium_memcmp(text.data + EDGE_BYTES + DIGITS, secret_digits(), DIGITS) == 0 &&
           sodium_hex2bin(digest->bytes, sizeof digest->bytes, text.data + EDGE_BYTES, DIGITS, NULL, NULL, NULL) == 0;
}

Key picture_mark_digest(Str text) {
    Key digest = {0};
    read_mark(text, &digest);
    return digest;
}

bool picture_mark_begins(Str text) {
    return read_mark(text, &(Key){0});
}

bool picture_mark_ends(Str text) {
    return text.size >= PICTURE_MARK_BYTES &&
           picture_mark_begins(str_slice(text, text.size - PICTURE_MARK_BYTES, text.size));
}

size_t picture_mark_find(Str text) {
    for (size_t at = 0, found;
         (found = str_find(str_slice(text, at, text.size), STR(PICTURE_MARK_EDGE))) != STR_NOT_FOUND;
         at += found + EDGE_BYTES)
        if (picture_mark_begins(str_slice(text, at + found, text.size))) return at + found;
    return STR_NOT_FOUND;
}
