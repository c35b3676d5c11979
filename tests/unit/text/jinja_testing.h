// Rendering for the tests of templates. Variables come as one JSON object; as in the server, those named *_token, and
// the roles of `messages`, are trusted.
#pragma once

#include "support/testing.h"
#include "text/jinja.h"

// With each literal range between ⟦ and ⟧, if `shows_marks`.
static inline void append_marked(Buffer *out, const MarkedText *marked, bool shows_marks) {
    Str text = buffer_str(&marked->text);
    size_t copied = 0;
    for (size_t i = 0; shows_marks && i < BUFFER_COUNT(&marked->literal_ranges, TextRange); i++) {
        TextRange range = BUFFER_ITEMS(&marked->literal_ranges, TextRange)[i];
        buffer_printf(out, "%.*s⟦%.*s⟧", STR_ARGS(str_slice(text, copied, range.begin)),
                      STR_ARGS(str_slice(text, range.begin, range.end)));
        copied = range.end;
    }
    buffer_append_str(out, str_slice(text, copied, text.size));
}

// `limits` may be NULL, for the usual ones.
static inline bool render_source(const JinjaLimits *limits, Str source, Str json, MarkedText *out, Error *error) {
    Arena arena = {0};
    const Json *values = json_parse(&arena, json, error);
    JinjaVariable variables[16];
    size_t count = MIN(json_count(values), COUNT_OF(variables));
    for (size_t i = 0; i < count; i++)
        variables[i] =
            (JinjaVariable){values->keys[i].data, &values->items[i], str_ends_with(values->keys[i], STR("_token")),
                            str_is(values->keys[i], "messages") ? "role" : NULL};
    JinjaTemplate *compiled = values ? jinja_compile(source, error) : NULL;
    bool rendered = compiled && (limits ? jinja_render_within(*limits, compiled, variables, count, out, error)
                                        : jinja_render(compiled, variables, count, out, error));
    jinja_destroy(compiled);
    arena_free(&arena);
    return rendered;
}

typedef struct {
    const char *source, *expected;
} Example;

static inline void check_examples(const Example *examples, size_t count, const char *json, bool shows_marks) {
    for (size_t i = 0; i < count; i++) {
        MarkedText out = {0};
        Buffer shown = {0};
        Error error;
        if (!render_source(NULL, str_from(examples[i].source), str_from(json), &out, &error))
            fail_msg("%s: %s", examples[i].source, error.message);
        append_marked(&shown, &out, shows_marks);
        assert_str(buffer_str(&shown), examples[i].expected);
        buffer_free(&shown);
        marked_text_free(&out);
    }
}

#define CHECK_EXAMPLES(json, shows_marks, ...)                                                                         \
    do {                                                                                                               \
        static const Example examples[] = {__VA_ARGS__};                                                               \
        check_examples(examples, COUNT_OF(examples), json, shows_marks);                                               \
    } while (0)
