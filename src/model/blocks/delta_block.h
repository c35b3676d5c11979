// The Gated DeltaNet block of Qwen's hybrid families, and the settings that those families share.
#pragma once

#include "model/blocks/blocks.h"

typedef struct {
    Projection input;
    DeltaRule rule;
    const Matrix *output;
} DeltaBlock;

DeltaRule load_shared_delta_rule(Loader *loader);            // what all delta layers have in common
DeltaBlock load_delta_block(Loader *loader, DeltaRule rule); // of the layer that the loader has entered

const Vector *load_decay_rates(Loader *loader, const char *safetensors_name, int heads); // Mamba-2's too

bool hybrid_is_unconverted(Loader *loader); // the files are as transformers saves them

// For a family's hooks. The activations are left to the family.
bool hybrid_read_json(const Json *text, Config *config, Error *error);
bool hybrid_read_gguf(const Checkpoint *checkpoint, Config *config, Error *error);
bool hybrid_check(const Config *config, Error *error);

extern const ModelSampling hybrid_sampling;
