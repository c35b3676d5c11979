// Most tokens are plain: a few whole characters, none of which ends a string or begins a tag. Where any such text may
// follow, a mask takes them all at once and visits only the others.
#pragma once

#include "base/buffer.h"
#include "text/grammar.h"

enum {
    PLAIN_LENGTH_MAX = 32,  // characters
    TOKEN_BYTES_MAX = 1024, // a longer token is never allowed
};

static inline bool is_plain_ascii(unsigned byte) {
    return byte >= ' ' && byte < 0x7f && byte != '"' && byte != '\\' && byte != '<';
}

// A trie is an array of these, each before its descendants.
typedef struct {
    uint32_t end;   // the index after its descendants
    uint32_t token; // that ends here, or else the spare bit after a mask
    uint16_t depth; // bytes before this one
    uint8_t byte;
} TrieNode;

struct GrammarVocabulary {
    const Tokenizer *tokenizer;
    int32_t head_size;
    size_t mask_words; // with a spare one
    Buffer plain_trie, other_trie;
    uint32_t *plain_masks; // [length]: the plain tokens of at most that many characters
};

bool vocabulary_is_stop(const GrammarVocabulary *vocabulary, int32_t token);
Str vocabulary_text(const GrammarVocabulary *vocabulary, int32_t token); // empty for a token that is not text
