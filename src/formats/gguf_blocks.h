// How GGUF stores the blocks of each quantized type.
#pragma once

#include "formats/weight_type.h"

typedef struct {
    int weights, bytes;
    // Unpacks the stored block `in`, which is block number `index` of the arrays.
    void (*unpack)(const uint8_t *in, size_t index, const WeightArrays *out);
} GgufBlock;

const GgufBlock *gguf_block(WeightType type);
