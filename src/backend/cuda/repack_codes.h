// The part of repack.c that packs a pair of outputs' codes, as unpack_codes.cuh and unpack_grid.cuh read them.
#pragma once

#include "backend/cuda/packing.h"
#include "formats/float_format.h"

// One row of TensorRows, and the powers of two that its scales and offsets are stored times.
typedef struct {
    const void *floats, *scales, *offsets;
    const uint8_t *codes, *suboffsets, *signs;
    const int8_t *subscales;
    const uint16_t *entries;
    FloatFormat format;
    int columns; // 0 if it only pads its tile
    float scale_factor, offset_factor;
    bool flips_signs; // some scale is negative where the packing's cannot be, so the group's codes take its sign
} Output;

// Fills the share of lanes 4 * pair_index and on of all but the header of the unit that starts at `column`.
void repack_codes(const Output pair[2], Packing packing, int column, size_t pair_index, uint8_t *unit);
