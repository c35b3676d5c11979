#pragma once

#include "text/grammar.h"

enum { SPARE_IDS = 70 }; // the head is wider than the tokenizer

typedef struct {
    Tokenizer *tokenizer;
    GrammarVocabulary *vocabulary;
    int32_t head_size;
} Fixture;

static inline bool fixture_open(Fixture *fixture, const char *model, Error *error) {
    Checkpoint *checkpoint = checkpoint_open(model, error);
    if (!checkpoint) return false;
    fixture->tokenizer = tokenizer_load(checkpoint, error);
    checkpoint_close(checkpoint);
    if (!fixture->tokenizer) return false;
    fixture->head_size = tokenizer_size(fixture->tokenizer) + SPARE_IDS;
    fixture->vocabulary = grammar_vocabulary_create(fixture->tokenizer, fixture->head_size, error);
    return fixture->vocabulary != NULL;
}

static inline void fixture_close(Fixture *fixture) {
    grammar_vocabulary_destroy(fixture->vocabulary);
    tokenizer_destroy(fixture->tokenizer);
}

static inline bool mask_has(const uint32_t *mask, int32_t token) {
    return mask[token / 32] >> (token % 32) & 1;
}
