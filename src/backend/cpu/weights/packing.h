// How weights and activations lie in memory for the matmuls.
//
// A matrix is cut into panels of a few outputs, so that a vector lane is one output. A panel holds one record for each
// block of columns, and then the outputs' factors, f32, if the layout has them. A record of floats is one column,
// [output]. A quantized record has those of these parts that its layout needs:
//
//     scales      [output], in the layout's float format
//     offsets     [output]
//     subfactors  u16 [][output][2], and a last u8 [output][2] where that is enough. The first halves are one stream of
//                 bits, with the even groups' subscales and then their suboffsets. The second halves have the odd's
//     signs       u32 [unit][output]
//     tops        u8 or u16 [unit][output], the bits of the unit's grid entries above the eighth
//     codes       u32 [unit][word][output]; with a grid, the entries' low bytes; E4M3 codes are u8 [column][output]
//
// A unit is 8 steps of 4 columns, or a smaller block. Byte i of a word belongs to column i of a step.
#pragma once

#include "backend/cpu/weights/codes.h"
#include "backend/operations.h"
#include "formats/weight_type.h"

#include <stdalign.h>

#define ALWAYS_INLINE static inline __attribute__((always_inline))

enum { STEP_COLUMNS = 4, UNIT_STEPS = 8, UNIT_COLUMNS = STEP_COLUMNS * UNIT_STEPS };

// A Matrix's layout describes the integers that are multiplied. With a codebook's table, they are its levels plus
// code_zero, which is half the range of code_bits; the stored codes have 4 bits.
#define LEVELS(bits) .code_bits = (bits), .code_zero = 1 << ((bits) - 1)
#define ONE_LEVEL(columns, format) .group = (columns), .block = (columns), .floats = FLOAT_##format
#define TWO_LEVELS(columns, bits) .group = (columns), .block = 256, .subscale_bits = (bits), .floats = FLOAT_F16
#define AFFINE(bits, columns) .code_bits = (bits), .has_offset = true, ONE_LEVEL(columns, F16)

// The layouts that have kernels: a name, whose kernels it runs, and the fields of WeightLayout. Each kernel takes long
// to compile, so layouts share them where they can. The three columns are for up to half a tile of rows, for a whole
// tile, and for a whole tile of widened records. Affine layouts take scales of any format.
#define EACH_LAYOUT(X)                                                                                                 \
    X(f32, f32, f32, none, .floats = FLOAT_F32)                                                                        \
    X(f16, f16, f16, f32, .floats = FLOAT_F16)                                                                         \
    X(bf16, bf16, bf16, f32, .floats = FLOAT_BF16)                                                                     \
    X(mxfp8, mxfp8, none, f32, .code_bits = 8, ONE_LEVEL(32, E8M0), .codebook = CODEBOOK_E4M3)                         \
    X(fp8, fp8, none, f32, .code_bits = 8, ONE_LEVEL(64, F32), .codebook = CODEBOOK_E4M3)                              \
    X(centred2, centred2, none, centred2, .code_bits = 2, .code_zero = 1, ONE_LEVEL(64, F16))                          \
    X(centred4, centred4, centred4, centred4, LEVELS(4), ONE_LEVEL(32, F16))                                           \
    X(centred4_bf16, centred4_bf16, none, centred4, LEVELS(4), ONE_LEVEL(32, BF16))                                    \
    X(centred5, centred5, centred5, centred5, LEVELS(5), ONE_LEVEL(32, F16))                                           \
    X(centred8, centred8, centred8, none, LEVELS(8), ONE_LEVEL(32, F16))                                               \
    X(nested2, nested2, none, nested2, .code_bits = 2, TWO_LEVELS(16, 4), .has_offset = true)                          \
    X(nested3, nested3, none, nested3, LEVELS(3), TWO_LEVELS(16, 6))                                                   \
    X(nested4, nested4, nested4, nested4, .code_bits = 4, TWO_LEVELS(32, 6), .has_offset = true)                       \
    X(nested5, nested5, nested5, nested5, .code_bits = 5, TWO_LEVELS(32, 6), .has_offset = true)                       \
    X(nested6, nested6, nested6, nested6, LEVELS(6), TWO_LEVELS(16, 8))                                                \
    X(affine2_32, affine2_32, none, affine4_32, AFFINE(2, 32))                                                         \
    X(affine2_64, affine2_32, none, affine4_64, AFFINE(2, 64))                                                         \
    X(affine2_128, affine2_32, none, affine4_128, AFFINE(2, 128))                                                      \
    X(affine3_32, affine3_32, none, affine4_32, AFFINE(3, 32))                                                         \
    X(affine3_64, affine3_32, none, affine4_64, AFFINE(3, 64))                                                         \
    X(affine3_128, affine3_32, none, affine4_128, AFFINE(3, 128))                                                      \
    X(affine4_32, affine4_32, affine4_32, affine4_32, AFFINE(4, 32))                                                   \
    X(affine4_64, affine4_64, affine4_64, affine4_64, AFFINE(4, 64))                                                   \
    X(affine4_128, affine4_128, affine4_128, affine4_128, AFFINE(4, 128))                                              \
    X(affine5_32, affine5_32, none, affine5_32, AFFINE(5, 32))                                                         \
    X(affine5_64, affine5_32, none, affine5_64, AFFINE(5, 64))                                                         \
    X(affine5_128, affine5_32, none, affine5_128, AFFINE(5, 128))                                                      \
    X(affine6_32, affine6_32, none, affine6_32, AFFINE(6, 32))                                                         \
    X(affine6_64, affine6_32, none, affine6_64, AFFINE(6, 64))                                                         \
    X(affine6_128, affine6_32, none, affine6_128, AFFINE(6, 128))                                                      \
    X(affine8_32, affine8_32, affine8_32, none, AFFINE(8, 32))                                                         \
    X(affine8_64, affine8_64, affine8_64, none, AFFINE(8, 64))                                                         \
    X(affine8_128, affine8_128, affine8_128, none, AFFINE(8, 128))                                                     \
    X(mxfp4, mxfp4, none, centred5, LEVELS(5), ONE_LEVEL(32, E8M0), .codebook = CODEBOOK_E2M1)                         \
    X(nvfp4, nvfp4, none, nvfp4, LEVELS(5), ONE_LEVEL(16, E4M3), .codebook = CODEBOOK_E2M1)                            \
    X(iq4_nl, iq4_nl, none, iq4_nl, LEVELS(8), ONE_LEVEL(32, F16), .codebook = CODEBOOK_IQ4)                           \
    X(iq4_xs, iq4_xs, none, iq4_xs, LEVELS(8), TWO_LEVELS(32, 6), .codebook = CODEBOOK_IQ4)                            \
    X(iq3_s, iq3_s, none, iq3_s, LEVELS(5), TWO_LEVELS(32, 4), .codebook = CODEBOOK_IQ3_S)                             \
    X(iq3_xxs, iq3_xxs, none, iq2_xxs, LEVELS(7), TWO_LEVELS(32, 4), .codebook = CODEBOOK_IQ3_XXS)                     \
    X(iq2_s, iq2_s, none, iq2_s, LEVELS(7), TWO_LEVELS(16, 4), .codebook = CODEBOOK_IQ2_S)                             \
    X(iq2_xs, iq2_xs, none, iq2_s, LEVELS(7), TWO_LEVELS(16, 4), .codebook = CODEBOOK_IQ2_XS)                          \
    X(iq2_xxs, iq2_xxs, none, iq2_xxs, LEVELS(7), TWO_LEVELS(32, 4), .codebook = CODEBOOK_IQ2_XXS)                     \
    X(iq1_m, iq1_m, none, iq1_m, LEVELS(5), TWO_LEVELS(16, 3), .codebook = CODEBOOK_IQ1_M)                             \
    X(iq1_s, iq1_s, none, iq3_s, LEVELS(5), TWO_LEVELS(32, 3), .codebook = CODEBOOK_IQ1_S)

enum { CACHE_LINE = 64, FOLDED_ENTRIES_MAX = 512 };

// A codebook in the form that kernels look it up in.
typedef struct {
    uint8_t levels[16]; // plus code_zero
    float unit;
    // An entry's codes. Byte i has column i's in its low nibble, and column 4 + i's in its high one. Where whole
    // entries have one sign, it is the top bit of their number.
    uint32_t grid[1 << 12];
    // A small grid again, each entry's upper half moved down by fold_shift into the gaps of its lower half.
    alignas(CACHE_LINE) uint16_t folded_grid[FOLDED_ENTRIES_MAX];
} CodeTable;

typedef struct Matrix {
    MATRIX_SHAPE;
    WeightLayout layout;
    int layout_index;               // in EACH_LAYOUT
    int panel_outputs, panel_count; // the last panel is filled up with zeros
    size_t panel_bytes;
    uint8_t *panels;
    const CodeTable *lookup; // where the codebook has a table
} Matrix;

// Whether the matmuls are of integers. Otherwise each weight becomes an f32.
ALWAYS_INLINE bool is_integer(WeightLayout layout) {
    return layout.code_bits && layout.codebook != CODEBOOK_E4M3;
}

ALWAYS_INLINE bool is_affine(WeightLayout layout) {
    return layout.has_offset && !layout.subscale_bits;
}

// Whether the operand's scale also covers the sum of each two neighbours. Their two matmuls then stay small together.
ALWAYS_INLINE bool bounds_neighbours(WeightLayout layout) {
    return layout.code_bits >= 7;
}

ALWAYS_INLINE int block_columns(WeightLayout layout) {
    return layout.code_bits ? layout.block : 1;
}

ALWAYS_INLINE int block_units(WeightLayout layout) {
    return CEIL_DIV(layout.block, UNIT_COLUMNS);
}

ALWAYS_INLINE int unit_steps(WeightLayout layout) {
    return !layout.has_offset && layout.block < UNIT_COLUMNS ? layout.block / STEP_COLUMNS : UNIT_STEPS;
}

ALWAYS_INLINE int stored_bits(WeightLayout layout) {
    return codebook_has_table(layout.codebook) ? 4 : layout.code_bits;
}

// An entry has four codes of 3 bits, a byte apart, or eight of 2 bits, a nibble apart.
ALWAYS_INLINE int fold_shift(GridShape grid) {
    return grid.entries == UNIT_STEPS ? 12 : 14;
}

ALWAYS_INLINE uint32_t entry_mask(GridShape grid) {
    return grid.entries == UNIT_STEPS ? 0x07070707 : 0x33333333;
}

ALWAYS_INLINE int unit_words(WeightLayout layout) {
    int entries = grid_shape(layout.codebook).entries;
    return entries ? entries / 4 : stored_bits(layout) * unit_steps(layout) / UNIT_STEPS;
}

// Of subscales, and then of suboffsets.
ALWAYS_INLINE int subfactor_pairs(WeightLayout layout) {
    return layout.subscale_bits ? layout.block / layout.group / (layout.has_offset ? 1 : 2) : 0;
}

// What is added to a signed subscale to store it.
ALWAYS_INLINE int subscale_bias(WeightLayout layout) {
    return layout.has_offset || codebook_has_grid(layout.codebook) ? 0 : 1 << (layout.subscale_bits - 1);
}

ALWAYS_INLINE RecordMap record_map(WeightLayout layout, ptrdiff_t panel_outputs) {
    ptrdiff_t floats = panel_outputs * (ptrdiff_t)float_format_size(layout.floats);
    if (!layout.code_bits) return (RecordMap){.size = floats};
    GridShape grid = grid_shape(layout.codebook);
    ptrdiff_t units = panel_outputs * block_units(layout);
    int stream_bytes = units_hold_subscales(grid) ? 0 : subfactor_pairs(layout) * layout.subscale_bits / 8;
    RecordMap map = {.offsets = floats, .subfactors = layout.has_offset ? 2 * floats : floats};
    map.signs = map.subfactors + panel_outputs * 2 * stream_bytes;
    map.tops = map.signs + (has_sign_words(grid) ? units * 4 : 0);
    map.codes = map.tops + units * top_bytes(grid);
    map.size = map.codes + units * 4 * unit_words(layout);
    return map;
}

ALWAYS_INLINE uint8_t *panel_at(const Matrix *matrix, int panel) {
    return matrix->panels + (size_t)panel * matrix->panel_bytes;
}

ALWAYS_INLINE uint8_t *panel_factors(const Matrix *matrix, int panel) {
    return panel_at(matrix, panel + 1) - (size_t)matrix->panel_outputs * sizeof(float);
}

// The words that hold anything of a step.
typedef struct {
    int first, last;
} CodeWords;

ALWAYS_INLINE CodeWords code_words(int bits, int step) {
    int whole = 8 / bits, spare = 8 % bits, start = (step - whole * bits) * bits;
    return start < 0 ? (CodeWords){step / whole, step / whole} : (CodeWords){start / spare, (start + bits - 1) / spare};
}

// An operand is the rows of a step, made ready for one layout. For float matmuls it is f32 [tile of rows][column][row].
// Otherwise it is [bundle of rows][block], and each of those has codes, i8 [row][block], and then each row's summary:
//
//     scale  f32
//     with one level, i32 where the integer dot starts (it undoes code_zero), and f32 the sum of the codes;
//     with two, i16 [group] sums of the codes
ALWAYS_INLINE ptrdiff_t summary_bytes(WeightLayout layout) {
    return 4 + (layout.subscale_bits ? 2 * (layout.block / layout.group) : 8);
}

// Of one row and one block.
ALWAYS_INLINE ptrdiff_t operand_record_bytes(WeightLayout layout) {
    return is_integer(layout) ? layout.block + summary_bytes(layout) : 4;
}

ALWAYS_INLINE ptrdiff_t operand_row_bytes(const Matrix *matrix) {
    WeightLayout layout = matrix->layout;
    return (is_integer(layout) ? matrix->columns / layout.block : matrix->columns) * operand_record_bytes(layout);
}
