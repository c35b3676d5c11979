// The kernels that bring a streaming layer's chosen experts from host memory. They run within a step's graph.
#pragma once

#include "backend/backend.h"
#include "backend/cuda/moe/experts.h"

typedef struct {
    ExpertTraffic traffic;
    int count;
    struct ExpertMove {
        const uint8_t *from;
        uint8_t *to;
    } moves[EXPERTS_MAX];
} ExpertMoves;

// A chosen expert that is missing takes the slot of the oldest. If the step uses all the others, it
// goes to the staging buffer, and if that is full too, it is read where it is.
typedef struct {
    // Of the layer. The tables are those of its StreamedLayer.
    int count;
    size_t expert_bytes;
    uint8_t *home, *slots;
    int *slot_of, *host_slot_of, *ages;
    ptrdiff_t *shifts;

    const int *members; // [expert]: how many rows chose it
    uint8_t *staging;
    int staging_count;
    bool is_prefetched; // the staging buffer holds the first of all who are not in the cache, and nothing is to move
    ExpertMoves *moves;
} ExpertPlacing;

// Leaves the experts' shifts.
LAUNCHER place_experts(const Launch *launch, const ExpertPlacing *placing);
