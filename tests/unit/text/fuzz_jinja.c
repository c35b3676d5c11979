// The input is a template. Only its variables hold the byte \x01, unless it can spell that itself.
#include "base/utf8.h"
#include "jinja_testing.h"

#include <stdlib.h>

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

static void require(bool condition) {
    if (!condition) abort();
}

static void check_marks(const MarkedText *out, bool may_spell_users_byte) {
    Str text = buffer_str(&out->text);
    size_t count = BUFFER_COUNT(&out->literal_ranges, TextRange), own_begin = 0;
    for (size_t i = 0; i <= count; i++) {
        TextRange range = {text.size, text.size};
        if (i < count) {
            range = BUFFER_ITEMS(&out->literal_ranges, TextRange)[i];
            require((i == 0 || range.begin > own_begin) && range.begin < range.end && range.end <= text.size);
        }
        Str own = str_slice(text, own_begin, range.begin);
        require(utf8_valid(own) && utf8_valid(str_slice(text, range.begin, range.end)));
        require(may_spell_users_byte || !memchr(own.data, 1, own.size));
        own_begin = range.end;
    }
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    const JinjaLimits limits = {.steps = 50000, .memory = 2 * MIB, .output = MIB};
    const Str json = STR("{\"s\": \" a\\u0001,é😀\\n'Σ\", \"n\": [2, -1.5, 99999999999999999999, null], \"messages\": "
                         "[{\"role\": \"user\", \"\\u0001\": {\"role\": \"\\u0001\"}}, {\"role\": \"tool\"}]}");
    Str source = {size ? (const char *)data : "", size};
    MarkedText out = {0};
    Error error = {0};
    if (render_source(&limits, source, json, &out, &error))
        check_marks(&out, memchr(source.data, 1, size) || memchr(source.data, '\\', size));
    else
        require(error.status != STATUS_OK && out.text.size == 0 && out.literal_ranges.size == 0);
    marked_text_free(&out);
    return 0;
}
