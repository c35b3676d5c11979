// The arguments of the ops on residual streams, for both C and the kernels. A width is that of one stream.
#ifndef PORTABLE_STREAM_ARGUMENTS_H
#define PORTABLE_STREAM_ARGUMENTS_H

#include "backend/portable/kernels/arguments.h"

#define STREAMS 4u

// What an op does not have is 0.
SHARED_STRUCT(StreamArguments) {
    Address streams, results;
    Address weight, inject; // of a norm
    Address shares;         // which a norm writes, and a write reads
    Address branch, gates;
    float epsilon;
    float scale_0, scale_1, scale_2, scale_3; // of a read
    uint32_t width;
};

SHARED_STRUCT(NgramArguments) {
    Address rows, spans;
    Address keys, value, streams;
    Address key_weight, query_weight, convolution_weight, taps;
    Address ring_offset; // in a state
    float key_epsilon, query_epsilon, convolution_epsilon;
    uint32_t width;
};

#endif
