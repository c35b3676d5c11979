#include "text/reply/call_reader.h"

#include "base/json_writer.h"

void call_reader_start(CallReader *reader, const ReplyParserOptions *options) {
    call_reader_free(reader);
    *reader = (CallReader){.options = options};
}

void call_reader_free(CallReader *reader) {
    buffer_free(&reader->name);
    buffer_free(&reader->arguments);
    buffer_free(&reader->stray);
    buffer_free(&reader->value);
    buffer_free(&reader->json.arguments);
    buffer_free(&reader->gemma.brackets);
}

bool call_reader_failed(const CallReader *reader) {
    return reader->name.failed || reader->arguments.failed || reader->stray.failed || reader->value.failed ||
           reader->json.arguments.failed || reader->gemma.brackets.failed;
}

// A tag that the reply's end cut short is dropped too.
static bool read_closing_tag(CallReader *reader, Input *input) {
    if (input_take_blanks(input).size) return true;
    const char *tag = call_tags(reader->options->calls).close;
    if (input_match(&(Input){input->rest, false}, tag) == MATCH_UNDECIDED) {
        if (!input->is_last) return false;
        input_take(input, input->rest.size);
    }
    input_accept(input, tag);
    reader->progress = CALL_OVER;
    return true;
}

bool call_reader_step(CallReader *reader, Input *input) {
    if (input->rest.size == 0) return false;
    if (reader->progress == CALL_WHOLE) return read_closing_tag(reader, input);
    if (reader->options->calls == CALLS_GEMMA) return gemma_call_step(reader, input);
    return reader->options->calls == CALLS_XML ? xml_call_step(reader, input) : json_call_step(reader, input);
}

void call_reader_name(CallReader *reader, Str name) {
    const ReplyParserOptions *options = reader->options;
    for (size_t i = 0; i < options->tool_count && !reader->tool; i++)
        if (str_equal(options->tools[i].name, name)) reader->tool = &options->tools[i];
    reader->parameters = schema_view(reader->tool ? reader->tool->parameters : NULL);
    buffer_append_str(&reader->name, name);
    reader->progress = CALL_NAMED;
}

void call_reader_begin_argument(CallReader *reader, Str key) {
    buffer_append_char(&reader->arguments, reader->argument_count++ ? ',' : '{');
    json_append_quoted(&reader->arguments, key);
    buffer_append_char(&reader->arguments, ':');
    reader->value_schema = schema_view_member(&reader->parameters, key);
    reader->streams_value = false;
    buffer_truncate(&reader->value, 0);
}

void call_reader_end_arguments(CallReader *reader) {
    buffer_append_text(&reader->arguments, reader->argument_count ? "}" : "{}");
}

bool call_reader_reject(CallReader *reader) {
    reader->progress = CALL_MALFORMED;
    return true;
}
