// Opening GGUF files of versions 2 and 3.
#pragma once

#include "formats/gguf.h"
#include "formats/tensor_table.h"

// Adds the tensors of `path` to the table, or those of every part if it is one of a split model.
Gguf *gguf_open(TensorTable *table, const char *path, Error *error);
void gguf_close(Gguf *gguf);

// The rest is shared by the reader and the accessors.

typedef enum {
    GGUF_U8,
    GGUF_I8,
    GGUF_U16,
    GGUF_I16,
    GGUF_U32,
    GGUF_I32,
    GGUF_F32,
    GGUF_BOOL,
    GGUF_STRING,
    GGUF_ARRAY,
    GGUF_U64,
    GGUF_I64,
    GGUF_F64,
    GGUF_TYPE_COUNT,
} GgufType;

// A scalar is held as an array of one.
struct GgufValue {
    const Gguf *gguf;
    const char *key;
    GgufType type; // of the items
    bool is_array;
    size_t count;
    size_t offset;               // of the first item, in the header
    const uint32_t *string_ends; // [count], in the header; each string follows its 8-byte length
};

struct Gguf {
    Buffer header;
    Arena arena;
    GgufValue *values; // sorted by key
    size_t value_count;
};

size_t gguf_type_size(GgufType type); // for a string, that of its length
int gguf_compare_keys(const void *left, const void *right);
