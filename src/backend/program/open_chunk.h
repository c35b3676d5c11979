// A device may take the delta rule in chunks that are aligned to absolute positions. Its state then stands at the start
// of a chunk, and also keeps the raw keys, values and gates of the rows since.
#pragma once

#include "backend/operations.h"

enum { DELTA_CHUNK_ROWS = 16 };

// What that adds to a layer's state.
static inline size_t open_chunk_bytes(int key_heads, int value_heads) {
    size_t keys_and_values = (size_t)(key_heads + value_heads) * (DELTA_CHUNK_ROWS - 1) * DELTA_HEAD_SIZE;
    return sizeof(float) * (keys_and_values + (size_t)value_heads * DELTA_CHUNK_ROWS * 2);
}
