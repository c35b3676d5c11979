// The ops on residual streams, and the n-grams that are mixed into them.
#pragma once

#include "backend/cuda/matmul/matmul.h"

enum { STREAM_WIDTH_MAX = 4096 }; // a block holds a stream in its registers

// One kernel does a write and the norm after it. Either may be NULL.
LAUNCHER streams_write_and_norm(const Launch *launch, const DeviceStep *step, const StreamWrite *write,
                                const StreamNorm *norm);

// `staging` is NULL, or that of a matmul of the output that has no norm.
LAUNCHER streams_read_and_stage(const Launch *launch, const DeviceStep *step, const StreamRead *read,
                                const Staging *staging);

LAUNCHER rows_silu(const Launch *launch, const DeviceStep *step, const Rows *residual, const Rows *operand);

// Leaves the convolution's inputs in the keys, for the ring at `ring_offset` of each state.
LAUNCHER streams_mix_ngrams(const Launch *launch, const DeviceStep *step, const NgramMix *mix, size_t ring_offset);
