// An encoder's thread. It packs the inputs of all waiting requests into steps, taking one from each request in turn, so
// that a short request never waits for the whole of a long one.
//
// Invariants:
// 1. A request lives on its caller's stack. The caller leaves only when it is out of the queue and in no running step.
// 2. No step runs while the lock is held.
#pragma once

#include "engine/options.h"
#include "model/encoders/encoder.h"

#include <stdatomic.h>

typedef struct Batcher Batcher;

// Loads the encoder, and fills `info`.
Batcher *batcher_start(const Checkpoint *checkpoint, const EngineOptions *options, EngineInfo *info, Error *error);
void batcher_stop(Batcher *batcher); // once no thread is in batcher_encode; takes NULL

// Fills every input's result, and waits until it has. Safe from any thread. Once `is_cancelled` is set, no more of the
// inputs are begun, and it fails with STATUS_BUSY. The inputs are within the context and the vocabulary.
bool batcher_encode(Batcher *batcher, const EncoderInput *inputs, size_t count, const atomic_bool *is_cancelled,
                    Error *error);

bool batcher_healthy(Batcher *batcher, Error *error); // false, with the cause, once the device is lost
