#include "base/base64.h"

#include <pthread.h>

enum { NO_DIGIT = 0xff };

static uint8_t digit_values[256];

static void fill_digit_values(void) {
    static const char alphabet[] = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
    memset(digit_values, NO_DIGIT, sizeof digit_values);
    for (uint8_t i = 0; alphabet[i]; i++) digit_values[(uint8_t)alphabet[i]] = i;
    digit_values['-'] = digit_values['+'];
    digit_values['_'] = digit_values['/'];
}

// Decodes groups of four digits until it meets anything else.
static const uint8_t *decode_groups(const uint8_t *at, const uint8_t *end, char **out) {
    char *to = *out;
    for (; end - at >= 4; at += 4, to += 3) {
        uint32_t a = digit_values[at[0]], b = digit_values[at[1]], c = digit_values[at[2]], d = digit_values[at[3]];
        if ((a | b | c | d) == NO_DIGIT) break;
        uint32_t bits = a << 18 | b << 12 | c << 6 | d;
        to[0] = (char)(bits >> 16);
        to[1] = (char)(bits >> 8);
        to[2] = (char)bits;
    }
    *out = to;
    return at;
}

bool base64_decode(Str text, char *bytes, size_t *size, Error *error) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, fill_digit_values);
    const uint8_t *begin = (const uint8_t *)text.data, *end = begin + text.size;
    char *out = bytes;
    uint32_t bits = 0, bit_count = 0;
    bool is_padded = false;
    for (const uint8_t *at = begin; at < end; at++) {
        if (bit_count == 0 && !is_padded && (at = decode_groups(at, end, &out)) == end) break;
        is_padded |= *at == '=';
        if (*at == '=' || *at == ' ' || *at == '\n' || *at == '\r' || *at == '\t') continue;
        if (digit_values[*at] == NO_DIGIT || is_padded)
            return FAIL(error, STATUS_INVALID, "the data is not valid base64 at byte %td", at - begin);
        bits = bits << 6 | digit_values[*at];
        bit_count += 6;
        if (bit_count >= 8) *out++ = (char)(bits >> (bit_count -= 8));
    }
    *size = (size_t)(out - bytes);
    return true;
}
