// Where a model's layers are, on a back end that has parts. `{0}` has everything on the first, or only, one.
#pragma once

#include "backend/backend.h"

typedef struct {
    // The first part has the embedding, the head, the drafter and the last layers, from first_layers[0] on. Each
    // further part has the layers before those of the one before it.
    int first_layers[PARTS_MAX];
    int offloaded_layers; // the MoE blocks of so many of the first layers are computed on `offload_part`
    int offload_part;
    int streamed_layers;       // the experts of so many of the first layers stream
    size_t expert_cache_bytes; // on each part that has such
    // The arithmetic of the GPUs that have a choice; with neither, it is f16.
    bool is_int8, is_fp8;
    // Only on a single GPU, with int8:
    int spilled_share;  // of the outputs of the model's integer matrices, which stay in RAM
    bool spills_tables; // all of the integer tables do, which are read a row at a time
    bool cpu_helps;     // with the weights that are in RAM
} Placement;

static inline int placement_layer_part(const Placement *placement, int layer) {
    int part = 0;
    while (layer < placement->first_layers[part]) part++;
    return part;
}

static inline int placement_moe_part(const Placement *placement, int layer) {
    return layer < placement->offloaded_layers ? placement->offload_part : placement_layer_part(placement, layer);
}
