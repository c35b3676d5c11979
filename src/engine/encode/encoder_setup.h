// Places an encoder, plans its memory and loads it. It runs whole on the first device, or else on the CPU.
#pragma once

#include "engine/options.h"
#include "model/encoders/encoder.h"

// As preflight_estimate. The info's context is the longest input that the options allow.
bool encoder_setup_estimate(const Checkpoint *checkpoint, const EngineOptions *options, ModelInfo *info,
                            ModelSizes *sizes, Error *error);

typedef struct {
    Backend *backend;
    Encoder *encoder;
} LoadedEncoder;

// Fills `info`, whose `prefill_chunk` is the rows that a step should have. Unload it even after a failure.
bool encoder_setup_load(LoadedEncoder *loaded, const Checkpoint *checkpoint, const EngineOptions *options,
                        EngineInfo *info, Error *error);
void encoder_setup_unload(LoadedEncoder *loaded);
