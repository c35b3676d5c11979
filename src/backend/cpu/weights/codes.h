// Where a record of packing.h keeps each code. CUDA's int8 kernels read the same records, so this compiles there too.
#pragma once

#include "formats/codebook.h"

#ifdef __CUDACC__
#define CODES_INLINE static constexpr __host__ __device__
#else
#define CODES_INLINE static inline __attribute__((always_inline))
#endif

// Where the parts of a record start, in bytes.
typedef struct {
    ptrdiff_t offsets, subfactors, signs, tops, codes, size;
} RecordMap;

// How a unit stores a grid's entries and signs.
//
// Bit 8i + k of a word of signs is that of column 8k + i, and bit 8i + 4 + k that of column 8k + 4 + i. Where each
// eight columns' signs are even, the word is w ^ (w rotated left by 4) of the stored w, whose lowest nibble is then
// free. That holds the entries' ninth bits if they have any, and otherwise the subscale.
//
// Signs of whole entries are in the tops: above each entry's bits, or one above them all, and then the subscale.
typedef struct {
    int entries, top_bits;
    Signs signs;
} GridShape;

CODES_INLINE GridShape grid_shape(Codebook codebook) {
    switch (codebook) {
    case CODEBOOK_IQ3_S: return (GridShape){8, 1, SIGNS_FREE};
    case CODEBOOK_IQ3_XXS: return (GridShape){8, 0, SIGNS_EVEN};
    case CODEBOOK_IQ2_S: return (GridShape){4, 2, SIGNS_FREE};
    case CODEBOOK_IQ2_XS: return (GridShape){4, 1, SIGNS_EVEN};
    case CODEBOOK_IQ2_XXS: return (GridShape){4, 0, SIGNS_EVEN};
    case CODEBOOK_IQ1_M: return (GridShape){4, 4, SIGNS_PER_BYTE};
    case CODEBOOK_IQ1_S: return (GridShape){4, 3, SIGNS_PER_GROUP};
    default: return (GridShape){0, 0, SIGNS_FREE};
    }
}

enum { GROUP_SIGN_BIT = 12, ENTRY_SIGN_BIT = 11 };

CODES_INLINE bool has_sign_words(GridShape grid) {
    return grid.entries && grid.signs <= SIGNS_EVEN;
}

CODES_INLINE int top_bytes(GridShape grid) {
    return grid.signs == SIGNS_EVEN ? 0 : CEIL_DIV(grid.entries * grid.top_bits, 8);
}

CODES_INLINE bool units_hold_subscales(GridShape grid) {
    return grid.signs == SIGNS_PER_GROUP || (grid.signs == SIGNS_EVEN && !grid.top_bits);
}

// A step's four codes are the OR, over the unit's words, of word >> shift & mask.
typedef struct {
    int shift;
    uint32_t mask; // 0 if the word holds nothing of the step
} CodePiece;

// Each byte holds as many whole codes as fit, since those cost least to take out. The spare high bits of the unit's
// words, end to end, hold the remaining steps.
CODES_INLINE CodePiece code_piece(int bits, int step, int word) {
    const uint32_t each_byte = 0x01010101;
    int whole = 8 / bits, spare = 8 % bits;
    if (step < whole * bits)
        return (CodePiece){step % whole * bits, step / whole == word ? ((1U << bits) - 1) * each_byte : 0};
    int code_start = (step - whole * bits) * bits, word_start = word * spare;
    int low = MAX(code_start, word_start), high = MIN(code_start + bits, word_start + spare);
    if (low >= high) return (CodePiece){0, 0};
    return (CodePiece){8 - spare + code_start - word_start,
                       (((1U << (high - low)) - 1) << (low - code_start)) * each_byte};
}
