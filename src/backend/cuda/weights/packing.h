// How weights lie on the device: in the order in which a warp hands them to the tensor cores as the A operand, which
// is the same for mma.sync and wgmma.
//
// A matrix is a run of tiles of 16 outputs. A tile is a run of units, each a header of scales and then the codes of
// whole quarters of 64 columns. Kernels read records of 256 columns; where a tile ends inside a record, they read on
// into the next tile and multiply that by zeros.
//
// Lane 4g + t holds outputs 2g ("even") and 2g + 1 ("odd"), and of each step of 16 columns those at 2t + {0, 8, 1, 9},
// in that order of bytes. A header word holds the even output's value in its low half and the odd one's in its high
// half.
//
// A code masked out of its word reads as the subnormal f16 code * 2^-24, so one AND and one FMA make two weights. To
// suit, each output's scales are stored times a power of two, which its `output_scales` entry undoes.
#pragma once

#include "backend/operations.h"
#include "formats/codebook.h"

#ifdef __CUDACC__
#define PACKING_INLINE static constexpr __host__ __device__
#else
#define PACKING_INLINE static inline
#endif

enum {
    TILE_OUTPUTS = 16,
    STEP_COLUMNS = 16,
    QUARTER_COLUMNS = 64,
    RECORD_COLUMNS = 256,
    HEADER_WORDS_MAX = 10,
    SUBOFFSET_SHIFT = 20, // a suboffset reads as itself times 2^-20
};

// What the header holds for a pair of outputs. All pairs' words come two by two, and an odd last word after them all.
typedef enum {
    SCALING_NONE,   // nothing: the codes are f16 weights
    SCALING_HALF,   // a scale for each group
    SCALING_BYTE,   // the same, as bits 7-14 of the f16: an output's half of a word holds two groups'
    SCALING_AFFINE, // a scale and an offset for each group
    // The halves hold a stream of subscales, and then the scale. A signed one counts from the middle of its range.
    SCALING_NESTED,
    // A stream of subscales and suboffsets in turn, then the scale and the offset. With 6 bits, each of six words has
    // a group's in bits 4-15; bits 0-3 of words 0-2 hold group 6's, and those of words 3-5 group 7's.
    SCALING_NESTED_AFFINE,
} Scaling;

// With a grid, `bits` counts only the low bytes of its entries' numbers, and these two say what else a unit holds.
// A grid's type also has a wide packing, with 4 bits for each code. That gives the same f16 weights without a look-up.
typedef struct {
    int bits, group;
    Scaling scaling;
    int subscale_bits;
    Codebook codebook;
    int high_bits;   // of an entry's number
    int sign_planes; // bits for the signs of 8 columns; 0 where a group has one sign, which follows the subscales
} Packing;

#define AFFINE_PACKINGS(X, index, bits)                                                                                \
    X(index, bits, 32, SCALING_AFFINE, 0, CODEBOOK_NONE, 0, 0)                                                         \
    X(index + 1, bits, 64, SCALING_AFFINE, 0, CODEBOOK_NONE, 0, 0)                                                     \
    X(index + 2, bits, 128, SCALING_AFFINE, 0, CODEBOOK_NONE, 0, 0)

// X(index, the fields of a Packing). The most used come first.
#define PACKINGS(X)                                                                                                    \
    X(0, 16, 64, SCALING_NONE, 0, CODEBOOK_NONE, 0, 0)                                                                 \
    X(1, 4, 32, SCALING_NESTED_AFFINE, 6, CODEBOOK_NONE, 0, 0)                                                         \
    X(2, 5, 32, SCALING_NESTED_AFFINE, 6, CODEBOOK_NONE, 0, 0)                                                         \
    X(3, 6, 16, SCALING_NESTED, 8, CODEBOOK_NONE, 0, 0)                                                                \
    X(4, 4, 32, SCALING_HALF, 0, CODEBOOK_NONE, 0, 0)                                                                  \
    X(5, 5, 32, SCALING_HALF, 0, CODEBOOK_NONE, 0, 0)                                                                  \
    X(6, 8, 32, SCALING_HALF, 0, CODEBOOK_NONE, 0, 0)                                                                  \
    AFFINE_PACKINGS(X, 7, 4)                                                                                           \
    AFFINE_PACKINGS(X, 10, 8)                                                                                          \
    X(13, 4, 32, SCALING_NESTED, 6, CODEBOOK_IQ4, 0, 0)                                                                \
    X(14, 2, 16, SCALING_NESTED_AFFINE, 4, CODEBOOK_NONE, 0, 0)                                                        \
    X(15, 3, 16, SCALING_NESTED, 6, CODEBOOK_NONE, 0, 0)                                                               \
    X(16, 2, 64, SCALING_HALF, 0, CODEBOOK_NONE, 0, 0)                                                                 \
    X(17, 4, 32, SCALING_HALF, 0, CODEBOOK_IQ4, 0, 0)                                                                  \
    X(18, 4, 16, SCALING_BYTE, 0, CODEBOOK_E2M1, 0, 0)                                                                 \
    X(19, 4, 32, SCALING_BYTE, 0, CODEBOOK_E2M1, 0, 0)                                                                 \
    X(20, 8, 32, SCALING_BYTE, 0, CODEBOOK_E4M3, 0, 0)                                                                 \
    X(21, 2, 32, SCALING_NESTED, 4, CODEBOOK_IQ3_S, 1, 8)                                                              \
    X(22, 2, 32, SCALING_NESTED, 4, CODEBOOK_IQ3_XXS, 0, 7)                                                            \
    X(23, 1, 16, SCALING_NESTED, 4, CODEBOOK_IQ2_S, 2, 8)                                                              \
    X(24, 1, 16, SCALING_NESTED, 4, CODEBOOK_IQ2_XS, 1, 7)                                                             \
    X(25, 1, 32, SCALING_NESTED, 4, CODEBOOK_IQ2_XXS, 0, 7)                                                            \
    X(26, 1, 16, SCALING_NESTED, 3, CODEBOOK_IQ1_M, 3, 1)                                                              \
    X(27, 1, 32, SCALING_NESTED, 3, CODEBOOK_IQ1_S, 3, 0)                                                              \
    AFFINE_PACKINGS(X, 28, 2)                                                                                          \
    AFFINE_PACKINGS(X, 31, 3)                                                                                          \
    AFFINE_PACKINGS(X, 34, 5)                                                                                          \
    AFFINE_PACKINGS(X, 37, 6)                                                                                          \
    X(40, 8, 64, SCALING_HALF, 0, CODEBOOK_E4M3, 0, 0)                                                                 \
    X(41, 4, 32, SCALING_NESTED, 4, CODEBOOK_IQ3_S, 0, 0)                                                              \
    X(42, 4, 32, SCALING_NESTED, 4, CODEBOOK_IQ3_XXS, 0, 0)                                                            \
    X(43, 4, 16, SCALING_NESTED, 4, CODEBOOK_IQ2_S, 0, 0)                                                              \
    X(44, 4, 16, SCALING_NESTED, 4, CODEBOOK_IQ1_M, 0, 0)

enum { MOST_USED_PACKINGS = 14, FIRST_WIDE_PACKING = 41, PACKING_COUNT = 45 };

PACKING_INLINE bool packing_is_nested(Packing packing) {
    return packing.scaling >= SCALING_NESTED;
}

PACKING_INLINE bool packing_has_offsets(Packing packing) {
    return packing.scaling == SCALING_AFFINE || packing.scaling == SCALING_NESTED_AFFINE;
}

PACKING_INLINE bool packing_has_grid(Packing packing) {
    return packing.codebook >= CODEBOOK_IQ3_S && packing.bits < 4;
}

// Wide IQ3_S is masked out of its word where it reads this much too large, which its stored scales make up for.
PACKING_INLINE int packing_level_factor(Packing packing) {
    return packing.codebook == CODEBOOK_IQ3_S && packing.bits == 4 ? 8 : 1;
}

PACKING_INLINE int packing_unit_columns(Packing packing) {
    return packing_is_nested(packing) ? (int)RECORD_COLUMNS : MAX(packing.group, (int)QUARTER_COLUMNS);
}

PACKING_INLINE int packing_header_words(Packing packing) { // of a pair of outputs
    int groups = packing_unit_columns(packing) / packing.group;
    switch (packing.scaling) {
    case SCALING_HALF: return groups;
    case SCALING_BYTE: return groups / 2;
    case SCALING_AFFINE: return 2 * groups;
    case SCALING_NESTED: return CEIL_DIV(groups * packing.subscale_bits, 16) + 1;
    case SCALING_NESTED_AFFINE: return groups * packing.subscale_bits / 8 + 2;
    default: return 0;
    }
}

// A grid's signs follow the header, as words [128 columns][pair][plane] with a half for each output. Plane c holds
// column c's sign of each run of 8 columns, at this bit. Seven planes hold the XOR of the signs up to column c.
PACKING_INLINE int packing_sign_bit(int run) {
    return run % 2 * 8 + run / 2 % 2 * 4 + run / 4;
}

PACKING_INLINE int packing_signs_start(Packing packing) {
    return packing_header_words(packing) * 4 * TILE_OUTPUTS / 2;
}

// The high bits of the entries' numbers follow the signs. A byte here has those of the same byte of each of the lane's
// words of low bytes. Each lane has a word if that fills it; four bits more take a nibble of a word for two lanes.
PACKING_INLINE int packing_high_start(Packing packing) {
    return packing_signs_start(packing) + packing.sign_planes * TILE_OUTPUTS * RECORD_COLUMNS / 64;
}

PACKING_INLINE int packing_codes_start(Packing packing) {
    return packing_high_start(packing) + packing.high_bits * packing.bits * TILE_OUTPUTS * RECORD_COLUMNS / 64;
}

// A lane has `bits` words in a quarter, in planes of [lane][4 words], then [lane][2 words], then [lane][1 word].
// repack_codes.c and unpack_codes.cuh say what their bits are.
PACKING_INLINE int packing_quarter_bytes(Packing packing) {
    return TILE_OUTPUTS * QUARTER_COLUMNS * packing.bits / 8;
}

PACKING_INLINE int packing_unit_bytes(Packing packing) {
    int quarters = packing_unit_columns(packing) / QUARTER_COLUMNS;
    return packing_codes_start(packing) + quarters * packing_quarter_bytes(packing);
}

PACKING_INLINE int packing_record_bytes(Packing packing) {
    return RECORD_COLUMNS / packing_unit_columns(packing) * packing_unit_bytes(packing);
}

// The odd output's codes lie above the even one's in their byte, and so read this much too large.
PACKING_INLINE int packing_odd_factor(Packing packing) {
    return packing.codebook || packing.bits >= 8 ? 1 : 1 << MIN(packing.bits, 8 - packing.bits);
}

// What a weight of zero unpacks to before it is scaled.
PACKING_INLINE int packing_zero(Packing packing) {
    if (packing.codebook) return packing.codebook == CODEBOOK_IQ4 ? 128 : packing.codebook >= CODEBOOK_IQ2_S ? 64 : 0;
    return packing_has_offsets(packing) ? 0 : packing.bits == 2 ? 1 : 1 << (packing.bits - 1);
}

struct Matrix {
    MATRIX_SHAPE;
    uint8_t *tiles;       // on the device; two records of zeros follow the last
    float *output_scales; // on the device, for whole tiles
    size_t tile_bytes;
    int packing; // index in PACKINGS
    int record_bytes;
};
