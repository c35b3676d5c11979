// Sparse attention: a small indexer chooses the blocks of positions that each row attends to.
#pragma once

#include "model/blocks/blocks.h"

typedef struct {
    Projection index_input; // the keys, and then the queries
    Indexer indexer;
    AttentionBlock block;
} IndexedAttention;

Indexer load_shared_indexer(Loader *loader, Rope rope); // what all layers have in common

// Reads the layer that the loader has entered. It is a drafter's if `attention` is.
IndexedAttention load_indexed_attention(Loader *loader, const Attention *attention, const Indexer *indexer);

// The first sets `branch` to the block's result. The second only stores the keys and values.
void indexed_attention(Pass *pass, const IndexedAttention *attention, const Rows *input, Rows *branch);
void indexed_attention_store(Pass *pass, const IndexedAttention *attention, const Rows *input);
