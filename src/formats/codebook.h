// What codes stand for where their levels are not evenly spaced, and the grids that store several codes as one entry.
#pragma once

#include "base/common.h"

typedef enum {
    CODEBOOK_NONE, // a level is code - code_zero
    CODEBOOK_E4M3, // a level is the code, read as FLOAT_E4M3
    CODEBOOK_E2M1, // this one and those below are 4-bit codes, and have a CodebookTable
    CODEBOOK_IQ4,
    CODEBOOK_IQ3_S, // this one and those below have a grid
    CODEBOOK_IQ3_XXS,
    CODEBOOK_IQ2_S,
    CODEBOOK_IQ2_XS,
    CODEBOOK_IQ2_XXS,
    CODEBOOK_IQ1_M,
    CODEBOOK_IQ1_S,
    CODEBOOK_COUNT,
} Codebook;

// Which bytes of signs occur, and so how many bits they need.
typedef enum {
    SIGNS_FREE,      // any
    SIGNS_EVEN,      // those with an even number of bits set
    SIGNS_PER_BYTE,  // 0 and 255
    SIGNS_PER_GROUP, // 0 and 255, the same throughout a group
} Signs;

// A code's level is levels[code] * unit. With a grid, bits 0-2 of a code come from an entry, and bit 3 is its sign.
typedef struct {
    int8_t levels[16];
    float unit;           // a power of two
    int entry_codes;      // 4 or 8; 0 without a grid
    int entry_bits;       // the grid has 2^entry_bits entries
    const uint16_t *grid; // an entry's codes, 16 / entry_codes bits each, the first lowest
    Signs signs;
} CodebookTable;

enum { CODE_SIGN = 8 };

static inline bool codebook_has_table(Codebook codebook) {
    return codebook >= CODEBOOK_E2M1;
}

static inline bool codebook_has_grid(Codebook codebook) {
    return codebook >= CODEBOOK_IQ3_S;
}

// All zeros for a codebook that has none.
const CodebookTable *codebook_table(Codebook codebook);

// Bits 0-2 of code `index` of an entry.
static inline uint8_t codebook_entry_code(const CodebookTable *table, int entry, int index) {
    int bits = 16 / table->entry_codes;
    return (uint8_t)(table->grid[entry] >> bits * index & ((1 << bits) - 1));
}

// Writes out the `count` codes, a multiple of 8, that entries and signs stand for.
void codebook_spell(Codebook codebook, const uint16_t *entries, const uint8_t *signs, size_t count, uint8_t *codes);
