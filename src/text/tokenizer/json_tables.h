// The two huge tables of tokenizer.json, read straight from its text: as a JSON tree they would take hundreds of
// megabytes.
#pragma once

#include "text/tokenizer/bpe.h"

typedef struct {
    Str vocabulary, merges; // the text of model.vocab and model.merges, or empty
    size_t merge_count;
} JsonTables;

// Appends to `rest` all of `text` but the tables' contents, for json_parse to read and check.
bool json_tables_cut(Str text, JsonTables *tables, Buffer *rest, Error *error);

bool json_tables_read_vocabulary(const JsonTables *tables, Vocabulary *vocabulary, Error *error);
bool json_tables_read_merges(const JsonTables *tables, Bpe *bpe, Error *error);
