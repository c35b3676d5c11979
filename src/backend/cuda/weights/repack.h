// Turning a tensor's rows into the tiles of packing.h.
#pragma once

#include "backend/cuda/weights/packing.h"
#include "formats/tensor.h"

Packing packing_numbered(int index);

// Returns the index in PACKINGS, or -1 if none holds this layout.
int packing_find(const WeightLayout *layout, Packing *packing);

// The index of the wide packing for a grid's, and otherwise the same.
int packing_widen(int index);

size_t packing_tile_bytes(Packing packing, int columns);

// Packs the first `row_count` of `rows`, at most TILE_OUTPUTS. Outputs past them get zero weights.
void repack_tile(const Tensor *tensor, Packing packing, const TensorRows *rows, int row_count, uint8_t *tile,
                 float output_scales[TILE_OUTPUTS]);
