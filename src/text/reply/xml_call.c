// <function=NAME>, then <parameter=KEY>VALUE</parameter> for each argument, then </function>.
// One line break on each side of a value belongs to the tags.
#include "text/reply/call_reader.h"

enum { XML_FUNCTION, XML_BETWEEN, XML_VALUE_START, XML_VALUE };

// Takes `opening`, a name and ">".
static Match accept_named_tag(Input *input, const char *opening, Str *name) {
    Input ahead = *input;
    Match match = input_accept(&ahead, opening);
    if (match != MATCH_YES) return match;
    for (size_t size = 0; size <= CALL_NAME_MAX; size++) {
        if (size == ahead.rest.size) return input_ran_out(input);
        char c = ahead.rest.data[size];
        if (c == '<' || c == '\n' || c == '\0') break;
        if (c != '>') continue;
        *name = str_trim(input_take(&ahead, size));
        if (name->size == 0) break;
        input_take(&ahead, 1);
        *input = ahead;
        return MATCH_YES;
    }
    return MATCH_NO;
}

static bool read_function(CallReader *reader, Input *input) {
    if (input_take_blanks(input).size) return true;
    Str name = {0};
    Match match = accept_named_tag(input, "<function=", &name);
    if (match == MATCH_UNDECIDED) return false;
    if (match == MATCH_NO) return call_reader_reject(reader);
    call_reader_name(reader, name);
    reader->phase = XML_BETWEEN;
    return true;
}

static bool read_between(CallReader *reader, Input *input) {
    Str key = {0};
    Match parameter = accept_named_tag(input, "<parameter=", &key);
    if (parameter == MATCH_YES) {
        call_reader_begin_argument(reader, key);
        reader->phase = XML_VALUE_START;
        return true;
    }
    Match end = input_accept(input, "</function>");
    if (end == MATCH_NO) end = input_match(input, CALL_CLOSE_TAG);
    if (end == MATCH_YES) {
        call_reader_end_arguments(reader);
        reader->progress = CALL_WHOLE;
        return true;
    }
    if (parameter == MATCH_UNDECIDED || end == MATCH_UNDECIDED) return false;
    Str byte = input_take(input, 1);
    if (reader->stray.size || !is_blank(*byte.data)) buffer_append_str(&reader->stray, byte);
    return true;
}

// A value may hold "</parameter>": the tag ends it only if the call goes on from there. It may also be missing.
static Match match_value_end(Input input) {
    static const char *const endings[] = {"</parameter> <parameter=", "</parameter> </function>",
                                          "</parameter> " CALL_CLOSE_TAG, "</function> " CALL_CLOSE_TAG};
    input_accept(&input, "\n");
    Match best = MATCH_NO;
    for (size_t i = 0; i < COUNT_OF(endings); i++) {
        Match match = input_match(&input, endings[i]);
        best = MAX(best, match);
    }
    return best;
}

static void add_to_value(CallReader *reader, Str text) {
    if (!reader->streams_value) {
        buffer_append_str(&reader->value, text);
        text = buffer_str(&reader->value);
        if (!argument_is_string(&reader->value_schema, text)) return;
        reader->streams_value = true;
        buffer_append_char(&reader->arguments, '"');
    }
    argument_append_escaped(&reader->arguments, text);
}

static bool read_value(CallReader *reader, Input *input) {
    Match end = match_value_end(*input);
    if (end == MATCH_UNDECIDED) return false;
    if (end == MATCH_NO) {
        size_t size = 1;
        while (size < input->rest.size && input->rest.data[size] != '<' && input->rest.data[size] != '\n') size++;
        add_to_value(reader, input_take(input, size));
        return true;
    }
    input_accept(input, "\n");
    input_accept(input, "</parameter>");
    if (reader->streams_value)
        buffer_append_char(&reader->arguments, '"');
    else
        argument_append_unquoted(&reader->arguments, &reader->value_schema, buffer_str(&reader->value));
    reader->phase = XML_BETWEEN;
    return true;
}

bool xml_call_step(CallReader *reader, Input *input) {
    switch (reader->phase) {
    case XML_FUNCTION: return read_function(reader, input);
    case XML_BETWEEN: return read_between(reader, input);
    case XML_VALUE_START:
        input_accept(input, "\n");
        reader->phase = XML_VALUE;
        return true;
    default: return read_value(reader, input);
    }
}
