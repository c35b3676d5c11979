// JSON text as yyjson reads it: a flat array of 16 bytes a value, whose strings and numbers stay in the text. Most code
// wants json_parse instead. This is for a reader that walks huge tables once and needs no tree of them.
#pragma once

#include "base/json/json.h"

#include <yyjson.h>

// A string that was left out of the text, which has an empty one at `place`.
typedef struct {
    const char *place;
    Str string;
} LentString;

typedef struct {
    yyjson_doc *values; // numbers are raw: they keep their spelling, and have no value yet
    const char *text;
    size_t charged_bytes;
    const LentString *lent; // in order
    size_t lent_count;
} JsonDocument;

// Unescapes the strings in place, so `text` must outlive the document and every Json made from it. `text` must end in
// YYJSON_PADDING_SIZE zero bytes, which `size` does not count. The document must not move, and is to be freed even
// after a failure.
bool json_document_read(JsonDocument *document, char *text, size_t size, Error *error);
void json_document_free(JsonDocument *document);

// The tree of the whole document, with null in place of the values that `left_out` lists before a NULL.
const Json *json_document_tree(const JsonDocument *document, yyjson_val *const *left_out, Arena *arena, Error *error);
