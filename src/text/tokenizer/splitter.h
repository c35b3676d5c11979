// The pre-tokenizer: a chain of patterns, each cutting the pieces of the one before, that ends in words.
#pragma once

#include "base/error.h"
#include "base/str.h"

// What ByteLevel splits by.
#define GPT2_PATTERN "'s|'t|'re|'ve|'m|'ll|'d| ?\\p{L}+| ?\\p{N}+| ?[^\\s\\p{L}\\p{N}]+|\\s+(?!\\S)|\\s+"

enum { SPLIT_STAGES_MAX = 8 };

typedef enum {
    SPLIT_LITERAL = 1,      // the pattern is plain text
    SPLIT_MATCHES_ONLY = 2, // drop the text between matches, which otherwise makes pieces too
} SplitFlags;

typedef struct {
    struct {
        struct pcre2_real_code_8 *code;
        bool has_jit, matches_only;
    } stages[SPLIT_STAGES_MAX];
    int stage_count;
} Splitter;

typedef void WordSink(void *context, Str word);

// `pattern` is in the syntax of the tokenizers library, which is Oniguruma's.
bool splitter_add(Splitter *splitter, Str pattern, unsigned flags, Error *error);

// Passes on the words of `text`, none empty. Each invalid UTF-8 sequence is a word.
bool splitter_run(const Splitter *splitter, Str text, WordSink *sink, void *context, Error *error);

void splitter_free(Splitter *splitter);
