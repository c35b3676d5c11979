// How weights and activations lie in memory for the products.
//
// A matrix is cut into panels of a few outputs, so that a vector lane is one output. A panel holds one record for each
// block of columns. A record of floats is one column, [output]. A quantized record is
//
//     scales      u16 [output]
//     offsets     u16 [output]                      if the layout has them
//     subscales   i8  [group / 2][output][2]        with two levels
//     suboffsets  i8  [group / 2][output][2]        with two levels and offsets
//     codes       u32 [unit][code_bits][output]
//
// A unit is 8 steps of 4 columns. Byte i of a word belongs to column i of a step.
#pragma once

#include "formats/weight_type.h"

#define ALWAYS_INLINE static inline __attribute__((always_inline))

enum { STEP_COLUMNS = 4, UNIT_STEPS = 8, UNIT_COLUMNS = STEP_COLUMNS * UNIT_STEPS };

// The layouts that have kernels: a name, then the fields of WeightLayout. Quantized ones take scales of either format.
#define EACH_LAYOUT(X)                                                                                                 \
    X(f32, .floats = FLOAT_F32)                                                                                        \
    X(f16, .floats = FLOAT_F16)                                                                                        \
    X(bf16, .floats = FLOAT_BF16)                                                                                      \
    X(centred4, .code_bits = 4, .code_zero = 8, .group = 32, .block = 32)                                              \
    X(centred5, .code_bits = 5, .code_zero = 16, .group = 32, .block = 32)                                             \
    X(centred8, .code_bits = 8, .code_zero = 128, .group = 32, .block = 32)                                            \
    X(nested4, .code_bits = 4, .group = 32, .block = 256, .subscale_bits = 6, .has_offset = true)                      \
    X(nested5, .code_bits = 5, .group = 32, .block = 256, .subscale_bits = 6, .has_offset = true)                      \
    X(nested6, .code_bits = 6, .code_zero = 32, .group = 16, .block = 256, .subscale_bits = 8)                         \
    X(affine4_32, .code_bits = 4, .group = 32, .block = 32, .has_offset = true)                                        \
    X(affine4_64, .code_bits = 4, .group = 64, .block = 64, .has_offset = true)                                        \
    X(affine4_128, .code_bits = 4, .group = 128, .block = 128, .has_offset = true)                                     \
    X(affine8_32, .code_bits = 8, .group = 32, .block = 32, .has_offset = true)                                        \
    X(affine8_64, .code_bits = 8, .group = 64, .block = 64, .has_offset = true)                                        \
    X(affine8_128, .code_bits = 8, .group = 128, .block = 128, .has_offset = true)

typedef struct Matrix {
    WeightLayout layout;
    int layout_index; // in EACH_LAYOUT
    int outputs, columns;
    int panel_outputs, panel_count; // the last panel is filled up with zeros
    size_t panel_bytes;
    uint8_t *panels;
} Matrix;

ALWAYS_INLINE int block_columns(WeightLayout layout) {
    return layout.code_bits ? layout.block : 1;
}

// Where the parts of a record start, in bytes.
typedef struct {
    ptrdiff_t offsets, subscales, suboffsets, codes, size;
} RecordMap;

ALWAYS_INLINE RecordMap record_map(WeightLayout layout, ptrdiff_t panel_outputs) {
    if (!layout.code_bits) return (RecordMap){.size = panel_outputs * (layout.floats == FLOAT_F32 ? 4 : 2)};
    ptrdiff_t subscale_bytes = layout.subscale_bits ? panel_outputs * (layout.block / layout.group) : 0;
    RecordMap map = {.offsets = panel_outputs * 2};
    map.subscales = map.offsets + (layout.has_offset ? panel_outputs * 2 : 0);
    map.suboffsets = map.subscales + subscale_bytes;
    map.codes = map.suboffsets + (layout.has_offset ? subscale_bytes : 0);
    map.size = map.codes + panel_outputs * layout.block * layout.code_bits / 8;
    return map;
}

// A step's four codes are the OR, over the unit's words, of word >> shift & mask.
typedef struct {
    int shift;
    uint32_t mask; // 0 if the word holds nothing of the step
} CodePiece;

// Each byte holds as many whole codes as fit, since those cost least to take out. The spare high bits of the unit's
// words, end to end, hold the remaining steps.
ALWAYS_INLINE CodePiece code_piece(int bits, int step, int word) {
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

// An operand is the rows of a step, made ready for one layout: [tile of rows][block][row of the tile] records. For
// float weights a record is one f32. Otherwise it is
//
//     codes  i8 [block]
//     scale  f32
//     with one level, i32 where the integer dot starts (it undoes code_zero), and f32 the sum of the codes;
//     with two, i16 [group] sums of the codes
ALWAYS_INLINE ptrdiff_t operand_record_bytes(WeightLayout layout) {
    if (!layout.code_bits) return 4;
    return layout.block + 4 + (layout.subscale_bits ? 2 * (layout.block / layout.group) : 8);
}

ALWAYS_INLINE ptrdiff_t operand_row_bytes(const Matrix *matrix) {
    return matrix->columns / block_columns(matrix->layout) * operand_record_bytes(matrix->layout);
}
