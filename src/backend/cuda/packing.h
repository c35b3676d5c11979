// How weights lie on the device: in the order in which a warp hands them to the tensor cores as the A operand, which
// is the same for mma.sync and wgmma.
//
// A matrix is a run of tiles of 16 outputs. A tile is a run of units, each a header of scales and then the codes of
// whole quarters of 64 columns. Kernels read records of 256 columns; where a tile ends inside a record, they read on
// into the next tile and multiply that by zeros.
//
// Lane 4g + t holds outputs 2g ("even") and 2g + 1 ("odd"), and of each 16 columns those at 2t + {0, 8, 1, 9}, in that
// order of bytes. A header word holds the even output's value in its low half and the odd one's in its high half.
//
// A code masked out of its word reads as the subnormal f16 code * 2^-24, so one AND and one FMA make two weights. To
// suit, each output's scales are stored times a power of two, which its `output_scales` entry undoes.
#pragma once

#include "base/common.h"

#ifdef __CUDACC__
#define PACKING_INLINE static constexpr __host__ __device__
#else
#define PACKING_INLINE static inline
#endif

enum {
    TILE_OUTPUTS = 16,
    QUARTER_COLUMNS = 64,
    RECORD_COLUMNS = 256,
    SUBOFFSET_SHIFT = 20, // a suboffset reads as itself times 2^-20
};

// What the header holds for a pair of outputs. Centred codes count from the middle of their range.
typedef enum {
    SCALING_NONE,    // nothing: the codes are f16 weights
    SCALING_CENTRED, // a scale for each group
    SCALING_AFFINE,  // a scale and an offset for each group
    // Six words with a group's subscale in bits 4-9 and its suboffset in bits 10-15, then the scale and the offset.
    // Bits 0-3 of words 0-2 hold the same for group 6, and those of words 3-5 for group 7.
    SCALING_NESTED_AFFINE,
    SCALING_NESTED_CENTRED, // eight words of two subscales + 128; after all pairs' come the eight scales
} Scaling;

typedef struct {
    int bits, group;
    Scaling scaling;
} Packing;

// X(index, bits, group, scaling)
#define PACKINGS(X)                                                                                                    \
    X(0, 4, 32, SCALING_NESTED_AFFINE)                                                                                 \
    X(1, 5, 32, SCALING_NESTED_AFFINE)                                                                                 \
    X(2, 6, 16, SCALING_NESTED_CENTRED)                                                                                \
    X(3, 4, 32, SCALING_CENTRED)                                                                                       \
    X(4, 5, 32, SCALING_CENTRED)                                                                                       \
    X(5, 8, 32, SCALING_CENTRED)                                                                                       \
    X(6, 4, 32, SCALING_AFFINE)                                                                                        \
    X(7, 4, 64, SCALING_AFFINE)                                                                                        \
    X(8, 4, 128, SCALING_AFFINE)                                                                                       \
    X(9, 8, 32, SCALING_AFFINE)                                                                                        \
    X(10, 8, 64, SCALING_AFFINE)                                                                                       \
    X(11, 8, 128, SCALING_AFFINE)                                                                                      \
    X(12, 16, 64, SCALING_NONE)

PACKING_INLINE int packing_unit_columns(Packing packing) {
    return packing.scaling >= SCALING_NESTED_AFFINE ? (int)RECORD_COLUMNS : MAX(packing.group, (int)QUARTER_COLUMNS);
}

PACKING_INLINE int packing_header_words(Packing packing) { // of a pair of outputs
    int groups = packing_unit_columns(packing) / packing.group;
    switch (packing.scaling) {
    case SCALING_CENTRED: return groups;
    case SCALING_AFFINE: return 2 * groups;
    case SCALING_NESTED_AFFINE: return 8;
    case SCALING_NESTED_CENTRED: return 9;
    default: return 0;
    }
}

PACKING_INLINE int packing_header_bytes(Packing packing) {
    return packing_header_words(packing) * 4 * TILE_OUTPUTS / 2;
}

// A lane has `bits` words in a quarter, in planes of [lane][4 words]. With 5 or 6 bits, the first plane has four bits
// of each code, and a narrower one the even output's top bits and the odd one's bottom bits.
PACKING_INLINE int packing_quarter_bytes(Packing packing) {
    return TILE_OUTPUTS * QUARTER_COLUMNS * packing.bits / 8;
}

PACKING_INLINE int packing_unit_bytes(Packing packing) {
    int quarters = packing_unit_columns(packing) / QUARTER_COLUMNS;
    return packing_header_bytes(packing) + quarters * packing_quarter_bytes(packing);
}

PACKING_INLINE int packing_record_bytes(Packing packing) {
    return RECORD_COLUMNS / packing_unit_columns(packing) * packing_unit_bytes(packing);
}

// The odd output's codes end at the top of their byte, and so read this much too large.
PACKING_INLINE int packing_odd_factor(Packing packing) {
    return packing.bits < 8 ? 1 << (8 - packing.bits) : 1;
}

struct Matrix {
    uint8_t *tiles;       // on the device; two records of zeros follow the last
    float *output_scales; // on the device, for whole tiles
    size_t tile_bytes;
    int outputs, columns;
    int packing; // index in PACKINGS
    int record_bytes;
};
