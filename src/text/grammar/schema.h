// Turns a JSON Schema into the texts that satisfy it.
#pragma once

#include "text/grammar/schema_set.h"
#include "text/reply/argument_value.h"

enum { SCHEMA_DEPTH_MAX = 128, SCHEMA_PROPERTIES_MAX = 1024 };

typedef enum {
    FORM_JSON,
    FORM_JSON_OBJECT,
    FORM_JSON_ARGUMENTS,  // an object, with unlisted members only where the schema asks for them
    FORM_XML_ARGUMENTS,   // the same as a run of <parameter> tags
    FORM_XML_VALUE,       // inside such a tag: JSON, but a string stands without quotes
    FORM_GEMMA_ARGUMENTS, // as FORM_JSON_ARGUMENTS, in Gemma's notation throughout
} ValueForm;

// A NULL schema allows any value. The result is EXPR_NOTHING if no value satisfies it.
Expr schema_compile(ExprPool *pool, const Json *schema, bool strict, ValueForm form);

Expr json_space(ExprPool *pool); // what may stand after { [ , : and before } ]
Expr json_quoted(ExprPool *pool, Str text);

#define XML_NOT_IN_NAME "<>\n"
bool is_bare_name(Str name, const char *banned); // whether the reply parser reads it back without quotes

// Shared by the compiler's files.

typedef struct {
    SchemaReader reader;
    Arena arena;
    struct Compiled **compiled; // a hash table
    int depth;
    bool is_gemma; // JSON without spaces, with bare keys in sorted order, and with plain text between its quotes
    Expr space;
    Expr plain_character, json_character; // one spelling each
    Expr any_json_character;              // with every escape
    Expr forbidden_text;                  // that would end the enclosing tag
    Expr misread_text;                    // that the reply parser would not take for a string, in the current XML value
    SchemaView arguments;                 // as the reply parser sees them
} SchemaCompiler;

Expr schema_value(SchemaCompiler *compiler, const SchemaSet *set, ValueForm form);

void schema_prepare_strings(SchemaCompiler *compiler, bool inside_xml);
Expr schema_misread_text(SchemaCompiler *compiler, Str argument);
Expr schema_string(SchemaCompiler *compiler, const SchemaSet *set, bool quoted);
Expr schema_key(SchemaCompiler *compiler, Str name, bool is_xml);
Expr schema_object(SchemaCompiler *compiler, const SchemaSet *set, ValueForm form);
Expr schema_array(SchemaCompiler *compiler, const SchemaSet *set);
