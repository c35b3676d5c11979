// The table of n-gram embeddings. It is far too large to load, but a position takes only a few of its rows, and they
// follow from the tokens alone. So it stays on disk, and while a chunk of a prompt is computed, a thread fetches the
// rows of the next chunk.
#pragma once

#include "model/blocks/loader.h"
#include "model/ngram/ngram_hash.h"

typedef struct NgramTable NgramTable;

// Finds the table of this layer, checks it and counts it. Returns NULL if the model is only being described.
NgramTable *load_ngram_table(Loader *loader, int layer, const NgramHash *hash);
void ngram_table_close(NgramTable *table); // takes NULL

// A host call's step function, with the table as its context. Each row becomes its heads' embeddings, side by side.
bool ngram_table_fill(void *context, const Step *step, float *values, Error *error);
