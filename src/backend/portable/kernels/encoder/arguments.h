// The arguments of the kernels that only encoders and towers use, for both C and the kernels.
#ifndef PORTABLE_ENCODER_ARGUMENTS_H
#define PORTABLE_ENCODER_ARGUMENTS_H

#include "backend/portable/kernels/arguments.h"

// A prepared head is f16, with zeros up to a whole step of any matrix unit.
#define SPAN_OCTETS(head_size) (((head_size) + 15u) / 16u * 2u)
#define SPAN_BATCH_KEYS 32u

SHARED_STRUCT(SpanAttentionArguments) {
    Address spans;
    Address prepared; // [each query head, each head of keys, each of values][row_count][octet]
    Address results;  // an operand
    float score_scale; // to powers of two
    uint32_t sees_ahead;
    uint32_t query_heads, kv_heads, row_count;
    uint32_t first_tile;
};

SHARED_STRUCT(LayerNormArguments) {
    Address rows, results;            // may be the same
    Address input_bias, weight, bias; // each may be 0
    float epsilon;
    uint32_t width;
};

SHARED_STRUCT(LookUpArguments) {
    Address rows, table, taps;
    uint32_t width, entries, taps_width, unused;
};

SHARED_STRUCT(ClampArguments) {
    Address rows, gates, results; // there may be no gates
    float low, high;
    uint32_t width, reads_operand, writes_operand, unused;
};

#endif
