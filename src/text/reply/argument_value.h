// Gives the text of a call's argument the JSON type that the tool's schema asks for.
#pragma once

#include "base/buffer.h"
#include "text/json_schema.h"

enum { SCHEMA_VIEW_MAX = 64 };

// The schemas that speak of one value, through unions and references. Those past the limit are not heard.
typedef struct {
    const Json *root;
    const Json *schemas[SCHEMA_VIEW_MAX];
    int count;
    unsigned types; // that any of them allows; all if none says
} SchemaView;

SchemaView schema_view(const Json *root); // takes NULL
SchemaView schema_view_member(const SchemaView *object, Str key);

// True once unquoted text that starts like this can only be a string. More text never makes it false again.
bool argument_is_string(const SchemaView *view, Str start);

// Appends unquoted text as a JSON value: as a string if it is nothing else that the schema allows.
void argument_append_unquoted(Buffer *out, const SchemaView *view, Str text);

// Parses JSON, forgiving Python's spellings, raw line breaks and trailing commas. NULL if it is still not JSON.
const Json *argument_parse(Arena *arena, Str text);

// Appends compact JSON, with 5000.0 as 5000 wherever the schema wants an integer.
void argument_append(Buffer *out, const SchemaView *view, const Json *value);

// Appends the inside of a JSON string.
void argument_append_escaped(Buffer *out, Str text);
