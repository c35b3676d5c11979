// Loads a layer's routed experts, in whichever way its file stores them.
#pragma once

#include "model/blocks/loader.h"

// What a family calls them in safetensors. GGUF has one set of names for all.
typedef struct {
    const char *router;
    const char *module;      // transformers': of tensors that are fused and stacked, or one for each expert
    const char *mlx_module;  // of stacked ones
    const char *shared_gate; // NULL if there is no shared expert, or it has no gate
    bool lacks_up;           // an expert has two matrices, of which the files call the gate "up"
} ExpertNames;

// Of the layer that the loader has entered. Sets all that does not vary by family: not the norms or a shared expert.
Moe load_moe(Loader *loader, const ExpertNames *names);
