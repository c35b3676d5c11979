#include "base/str.h"

size_t str_find(Str haystack, Str needle) {
    if (needle.size == 0) return 0;
    if (haystack.size < needle.size) return STR_NOT_FOUND;
    const char *found = memmem(haystack.data, haystack.size, needle.data, needle.size);
    return found ? (size_t)(found - haystack.data) : STR_NOT_FOUND;
}

size_t str_find_last_byte(Str str, char byte) {
    for (size_t i = str.size; i-- > 0;)
        if (str.data[i] == byte) return i;
    return STR_NOT_FOUND;
}

static bool is_space(char c) {
    return c == ' ' || (c >= '\t' && c <= '\r');
}

Str str_trim(Str str) {
    size_t begin = 0, end = str.size;
    while (begin < end && is_space(str.data[begin])) begin++;
    while (end > begin && is_space(str.data[end - 1])) end--;
    return str_slice(str, begin, end);
}
