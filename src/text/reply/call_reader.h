// Reads one tool call, from after its opening tag. Each CallFormat supplies a step function.
#pragma once

#include "text/reply/argument_value.h"
#include "text/reply/lookahead.h"
#include "text/reply_parser.h"

enum { CALL_NAME_MAX = 256 }; // bytes in the name of a tool or an argument

// Bytes that Gemma's form cannot have in a tool's name, or in a key without quotes.
#define GEMMA_NOT_IN_NAME "{<\n"
#define GEMMA_NOT_IN_KEY ":,{}[]<\"\n"

typedef enum {
    CALL_UNNAMED,   // it may still turn out to be text
    CALL_NAMED,     // its arguments are coming
    CALL_WHOLE,     // only closing tags are left
    CALL_OVER,      // they have been read, or are missing
    CALL_MALFORMED, // the unread input does not continue it
} CallProgress;

typedef struct {
    const ReplyParserOptions *options;
    CallProgress progress;
    Buffer name;
    Buffer arguments; // JSON that the caller has not taken yet
    Buffer stray;     // text inside the call that belongs to no argument
    const ToolSchema *tool;

    int phase; // the format's own; starts at 0
    SchemaView parameters, value_schema;
    size_t argument_count;
    Buffer value; // of an argument that is not streamed
    bool streams_value;
    struct {
        Buffer arguments; // that came before the name, or as a string
        int field;
        size_t depth;
        char quote; // of the open string
        bool escaped, has_arguments;
    } json;
    struct {
        Buffer brackets; // that are open in `value`
        bool expects_key;
    } gemma;
} CallReader;

void call_reader_start(CallReader *reader, const ReplyParserOptions *options); // on `{0}` or a used reader
void call_reader_free(CallReader *reader);
bool call_reader_failed(const CallReader *reader); // for lack of memory

// Takes some input or changes state; false if it needs more input to do either.
bool call_reader_step(CallReader *reader, Input *input);

// For the formats.

bool xml_call_step(CallReader *reader, Input *input);
bool json_call_step(CallReader *reader, Input *input);
bool gemma_call_step(CallReader *reader, Input *input);

void call_reader_name(CallReader *reader, Str name);
void call_reader_begin_argument(CallReader *reader, Str key);
void call_reader_end_arguments(CallReader *reader);
bool call_reader_reject(CallReader *reader); // returns true, as a step that changed state
