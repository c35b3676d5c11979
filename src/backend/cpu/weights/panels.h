// The CPU's panels, for a GPU that reads them too. Such a back end has a Matrix of its own, and cannot include
// packing.h.
#pragma once

#include "backend/cpu/weights/codes.h"
#include "base/arena.h"
#include "formats/tensor.h"

typedef struct {
    const void *matrix;  // the CPU's, without its panels
    WeightLayout layout; // of the integers that are multiplied, as in packing.h
    int outputs, columns, panel_outputs;
    size_t panel_bytes;
    RecordMap map;
    bool bounds_neighbours;
    // Of a codebook that has a table:
    const uint8_t *levels; // [16], plus code_zero
    const uint32_t *grid;
    size_t grid_bytes;
} PanelShape;

// Whether the CPU's matmuls of this layout are of integers.
bool panels_are_integers(WeightLayout layout);

bool panels_describe(const Tensor *tensor, int panel_outputs, Arena *arena, PanelShape *shape, Error *error);

// Writes some panels to `bytes`. Those past the tensor's end are zeros.
bool panels_pack(const PanelShape *shape, const Tensor *tensor, int first, int count, uint8_t *bytes, Error *error);
