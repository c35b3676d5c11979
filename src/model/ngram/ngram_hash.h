// Which rows of the n-gram table a position takes. The first half of the heads hash its bigram, and the rest its
// trigram. Each head has a range of the table to itself.
#pragma once

#include "model/config/config_gguf.h"

enum { NGRAM_SIZE = 3, NGRAM_HEADS_MAX = 64 };

typedef struct {
    int head_count, row_width;
    int32_t boundary; // the token after which n-grams start afresh. It also stands for the tokens that they then lack
    uint64_t multipliers[NGRAM_SIZE];
    uint64_t first_rows[NGRAM_HEADS_MAX], row_counts[NGRAM_HEADS_MAX];
} NgramHash;

typedef struct {
    int32_t tokens[NGRAM_SIZE]; // latest first
} Ngram;

// `layer` is the one that has the n-grams.
bool ngram_hash_from_json(const Checkpoint *checkpoint, const Json *text, const Config *config, int layer,
                          NgramHash *hash, Error *error);
bool ngram_hash_from_gguf(GgufSection model, NgramHash *hash, Error *error);

uint64_t ngram_hash_digest(const NgramHash *hash);

// `index` counts from the span's first row, and may reach into its upcoming tokens.
Ngram ngram_at(const NgramHash *hash, const Span *span, int index);
uint64_t ngram_row(const NgramHash *hash, const Ngram *ngram, int head);
