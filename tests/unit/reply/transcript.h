// Runs the reply parser and writes its events as one line: "[think]a[text]b[call f]{}[end]".
#pragma once

#include "base/utf8.h"
#include "text/reply_parser.h"

#include <stdlib.h>

typedef struct {
    Buffer line, arguments;
    int last_kind;
} Transcript;

static inline void require(bool condition) {
    if (!condition) abort();
}

// Also checks what holds of every reply: valid UTF-8, and whole calls whose arguments are an object.
static inline void transcript_add(void *context, ReplyEventKind kind, Str text) {
    Transcript *transcript = context;
    bool in_call = transcript->last_kind == REPLY_CALL_BEGIN || transcript->last_kind == REPLY_CALL_ARGUMENTS;
    require(utf8_valid(text) && (text.size > 0) == (kind != REPLY_CALL_END));
    if (kind >= REPLY_CALL_BEGIN) require(in_call == (kind != REPLY_CALL_BEGIN));
    if (kind <= REPLY_TEXT && (int)kind != transcript->last_kind)
        buffer_append_text(&transcript->line, kind == REPLY_TEXT ? "[text]" : "[think]");
    if (kind == REPLY_CALL_BEGIN) buffer_append_text(&transcript->line, "[call ");
    buffer_append_str(&transcript->line, text);
    if (kind == REPLY_CALL_BEGIN) buffer_append_char(&transcript->line, ']');
    if (kind == REPLY_CALL_ARGUMENTS) buffer_append_str(&transcript->arguments, text);
    if (kind == REPLY_CALL_END) {
        Arena arena = {0};
        Error error;
        const Json *arguments = json_parse(&arena, buffer_str(&transcript->arguments), &error);
        require(arguments ? arguments->type == JSON_OBJECT : error.status == STATUS_TOO_LARGE);
        arena_free(&arena);
        buffer_free(&transcript->arguments);
        buffer_append_text(&transcript->line, "[end]");
    }
    transcript->last_kind = (int)kind;
}

// Feeds `text` in pieces of 1 to `piece_max` bytes, or whole if that is 0.
static inline Buffer transcribe(ReplyParserOptions options, Str text, bool complete, size_t piece_max) {
    Transcript transcript = {.last_kind = -1};
    options.on_event = transcript_add;
    options.context = &transcript;
    ReplyParser *parser = reply_parser_create(&options);
    for (size_t at = 0; at < text.size;) {
        size_t end = piece_max ? MIN(text.size, at + 1 + mix64(at + text.size) % piece_max) : text.size;
        if (!reply_parser_feed(parser, str_slice(text, at, end))) break;
        at = end;
    }
    ReplyOutcome outcome = reply_parser_finish(parser, complete);
    if (outcome.call_was_cut) buffer_append_text(&transcript.line, "[cut]");
    if (outcome.stop_index >= 0) buffer_printf(&transcript.line, "[stop %d]", outcome.stop_index);
    reply_parser_destroy(parser);
    buffer_free(&transcript.arguments);
    return transcript.line;
}

static inline bool cuts_agree(ReplyParserOptions options, Str text, bool complete) {
    Buffer whole = transcribe(options, text, complete, 0);
    bool agree = true;
    for (size_t piece_max = 1; piece_max < 30; piece_max *= 5) {
        Buffer cut = transcribe(options, text, complete, piece_max);
        agree &= str_equal(buffer_str(&whole), buffer_str(&cut));
        buffer_free(&cut);
    }
    buffer_free(&whole);
    return agree;
}

// The tool "f", whose arguments have one type each.
static inline ToolSchema sample_tool(Arena *arena) {
    Error error;
    Str schema = STR("{\"properties\": {\"s\": {\"type\": \"string\"}, \"i\": {\"$ref\": \"#/$defs/a~1b\"},"
                     "\"n\": {\"type\": \"number\"}, \"b\": {\"type\": \"boolean\"}, \"e\": {\"enum\": [\"1\", \"2\"]},"
                     "\"opt\": {\"anyOf\": [{\"type\": \"string\"}, {\"type\": \"null\"}]},"
                     "\"si\": {\"type\": [\"string\", \"integer\"]}, \"loop\": {\"$ref\": \"#/properties/loop\"},"
                     "\"list\": {\"type\": \"array\", \"items\": {\"$ref\": \"#\"}}},"
                     "\"$defs\": {\"a/b\": {\"oneOf\": [{\"type\": \"integer\"}, {\"type\": \"null\"}]}}}");
    return (ToolSchema){STR("f"), json_parse(arena, schema, &error)};
}
