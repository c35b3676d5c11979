// The part of repack.c that packs the codes, as unpack_codes.cuh and unpack_grid.cuh read them.
#pragma once

#include "backend/cuda/weights/packing.h"
#include "formats/float_format.h"

#define FOLDED static inline __attribute__((always_inline)) // so that constant arguments fold

// One row of TensorRows, and the powers of two that its scales and offsets are stored times.
typedef struct {
    const void *floats, *scales, *offsets;
    const uint8_t *codes, *suboffsets, *signs;
    const int8_t *subscales;
    const uint16_t *entries;
    FloatFormat format;
    Codebook codebook;
    int group;   // of the source, which a wide packing may halve
    int columns; // 0 if it only pads its tile
    float scale_factor, offset_factor;
    bool flips_signs; // some scale is negative where the packing's cannot be, so the group's codes take its sign
} Output;

// Fills all but the header of the unit that starts at `column`.
void repack_codes(const Output outputs[TILE_OUTPUTS], Packing packing, int column, uint8_t *unit);
