#include "base/utf8.h"

int32_t utf8_next(Str text, size_t *offset) {
    uint8_t lead = (uint8_t)text.data[(*offset)++];
    if (lead < 0x80) return lead;
    if (lead < 0xc2 || lead > 0xf4) return UTF8_INVALID;
    int following = 1 + (lead >= 0xe0) + (lead >= 0xf0);
    int32_t code_point = lead & (0x3f >> following);
    // The second byte's range rules out overlong forms, surrogates and values past U+10FFFF.
    uint8_t low = 0x80, high = 0xbf;
    if (lead == 0xe0) low = 0xa0;
    if (lead == 0xf0) low = 0x90;
    if (lead == 0xed) high = 0x9f;
    if (lead == 0xf4) high = 0x8f;
    for (; following; following--, low = 0x80, high = 0xbf) {
        if (*offset == text.size) return UTF8_INCOMPLETE;
        uint8_t byte = (uint8_t)text.data[*offset];
        if (byte < low || byte > high) return UTF8_INVALID;
        code_point = code_point << 6 | (byte & 0x3f);
        ++*offset;
    }
    return code_point;
}

bool utf8_valid(Str text) {
    for (size_t offset = 0; offset < text.size;)
        if (utf8_next(text, &offset) < 0) return false;
    return true;
}

size_t utf8_complete_size(Str text) {
    for (size_t start = text.size - MIN(text.size, 3); start < text.size; start++) {
        size_t offset = start;
        if (utf8_next(text, &offset) == UTF8_INCOMPLETE) return start;
    }
    return text.size;
}

void utf8_append(Buffer *out, int32_t code_point) {
    static const uint8_t lead_marks[] = {0, 0xc0, 0xe0, 0xf0};
    int following = (code_point >= 0x80) + (code_point >= 0x800) + (code_point >= 0x10000);
    buffer_append_char(out, (char)(lead_marks[following] | code_point >> (6 * following)));
    while (following--) buffer_append_char(out, (char)(0x80 | (code_point >> (6 * following) & 0x3f)));
}

void utf8_append_mended(Buffer *out, Str text) {
    size_t copied = 0;
    for (size_t offset = 0; offset < text.size;) {
        size_t start = offset;
        if (utf8_next(text, &offset) >= 0) continue;
        buffer_append_str(out, str_slice(text, copied, start));
        utf8_append(out, 0xfffd);
        copied = offset;
    }
    buffer_append_str(out, str_slice(text, copied, text.size));
}
