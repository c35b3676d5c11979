// Matmuls with the CPU's bits, as their kernels see them.
//
// The weights are the CPU's panels, and the rows are rounded to int8 as the CPU rounds them. A block's dot product is
// an exact integer whichever instruction finds it, and the scaled blocks are added in column order, in f32.
#pragma once

#include "backend/cpu/weights/codes.h"
#include "backend/cuda/launch.h"
#include "backend/gpu/mailbox.h"
#include "formats/float_format.h"

enum {
    INT8_TILE = 32, // outputs: one panel or two, and one for each lane of a warp
    INT8_UNIT = 32, // columns
    INT8_RECORD = 256,
    RECORD_UNITS = INT8_RECORD / INT8_UNIT,
    HALF_UNITS = RECORD_UNITS / 2,
};

// An operand is [row][half of a record] of HALF_BYTES: the codes, i8, and then their scales.
//
//     with two levels  [16] sums of each 16 codes of the record, i16 in its first half and f16 in its second; f32 scale
//     with one         f32 [unit][2]: the block's scale and its sum of codes, or the scales of two blocks of 16
enum {
    HALF_CODE_BYTES = HALF_UNITS * INT8_UNIT,
    HALF_SCALE_PLACE = HALF_CODE_BYTES + 32,
    HALF_USED_BYTES = HALF_CODE_BYTES + 48,
    HALF_BYTES = 192,
};

PORTABLE_INLINE int int8_records(int columns) {
    return CEIL_DIV(columns, INT8_RECORD);
}

PORTABLE_INLINE size_t int8_operand_stride(int columns) {
    return (size_t)int8_records(columns) * 2 * HALF_BYTES;
}

// What a matmul does with its dots. Each has a gemm of its own.
typedef enum {
    SCALES_NESTED_32, // a subscale for each 32 columns
    SCALES_NESTED_16,
    SCALES_EACH_32, // a scale for each 32 columns, and no offset
    SCALES_EACH_16,
    SCALES_ANY, // blocks of 32 to 128 columns, with or without an offset
    SCALES_COUNT,
} Scales;

// X(index, scales, stored bits, codebook, subscale bits, whether there are suboffsets). CODEBOOK_IQ4 stands for any
// table of levels without a grid.
#define CODINGS(X)                                                                                                     \
    X(0, SCALES_NESTED_32, 4, CODEBOOK_NONE, 6, true)                                                                  \
    X(1, SCALES_NESTED_32, 5, CODEBOOK_NONE, 6, true)                                                                  \
    X(2, SCALES_NESTED_32, 4, CODEBOOK_IQ4, 6, false)                                                                  \
    X(3, SCALES_NESTED_32, 4, CODEBOOK_IQ3_S, 4, false)                                                                \
    X(4, SCALES_NESTED_32, 4, CODEBOOK_IQ3_XXS, 4, false)                                                              \
    X(5, SCALES_NESTED_32, 4, CODEBOOK_IQ2_XXS, 4, false)                                                              \
    X(6, SCALES_NESTED_32, 4, CODEBOOK_IQ1_S, 3, false)                                                                \
    X(7, SCALES_NESTED_16, 6, CODEBOOK_NONE, 8, false)                                                                 \
    X(8, SCALES_NESTED_16, 3, CODEBOOK_NONE, 6, false)                                                                 \
    X(9, SCALES_NESTED_16, 2, CODEBOOK_NONE, 4, true)                                                                  \
    X(10, SCALES_NESTED_16, 4, CODEBOOK_IQ2_S, 4, false)                                                               \
    X(11, SCALES_NESTED_16, 4, CODEBOOK_IQ2_XS, 4, false)                                                              \
    X(12, SCALES_NESTED_16, 4, CODEBOOK_IQ1_M, 3, false)                                                               \
    X(13, SCALES_EACH_32, 8, CODEBOOK_NONE, 0, false)                                                                  \
    X(14, SCALES_EACH_32, 4, CODEBOOK_NONE, 0, false)                                                                  \
    X(15, SCALES_EACH_32, 5, CODEBOOK_NONE, 0, false)                                                                  \
    X(16, SCALES_EACH_32, 4, CODEBOOK_IQ4, 0, false)                                                                   \
    X(17, SCALES_EACH_16, 4, CODEBOOK_IQ4, 0, false)                                                                   \
    X(18, SCALES_ANY, 4, CODEBOOK_NONE, 0, false)                                                                      \
    X(19, SCALES_ANY, 8, CODEBOOK_NONE, 0, false)                                                                      \
    X(20, SCALES_ANY, 2, CODEBOOK_NONE, 0, false)                                                                      \
    X(21, SCALES_ANY, 3, CODEBOOK_NONE, 0, false)                                                                      \
    X(22, SCALES_ANY, 5, CODEBOOK_NONE, 0, false)                                                                      \
    X(23, SCALES_ANY, 6, CODEBOOK_NONE, 0, false)

// Divides a number by one multiplication, as long as the number times the divisor is below 2^31.
typedef struct {
    unsigned value, inverse;
} Divisor;

PORTABLE_INLINE Divisor divisor_of(unsigned value) {
    Divisor divisor = {value, CEIL_DIV(1U << 31, value)};
    return divisor;
}

PORTABLE_INLINE unsigned divide(unsigned number, Divisor divisor) {
    return (unsigned)((uint64_t)(2 * number) * divisor.inverse >> 32);
}

// How rows are rounded for a layout.
typedef struct {
    int block;
    int is_nested, bounds_neighbours;
    float unit;
} Rounding;

// A matrix. Its first tiles may lie apart from the others, in pinned RAM or in a copy of that.
typedef struct {
    const uint8_t *spilled, *resident;
    int spilled_tiles;
    int outputs, columns;
    Scales scales;
    int coding;      // its index in CODINGS
    int panel_shift; // a panel has 1 << this many outputs
    int unit_shift;  // and a block as many units
    unsigned panel_bytes;
    Divisor records;                      // of a panel; the last may be short
    unsigned record_blocks, record_bytes; // of a whole one
    struct {
        unsigned offsets, subfactors, signs, tops, codes, size;
    } map; // a RecordMap
    FloatFormat floats;
    int float_bytes;
    bool has_offset;
    // Of SCALES_ANY: the signed bytes of four codes are (codes + add) ^ flip, which are `lowered` less than the levels.
    uint32_t add, flip;
    float lowered;
    uint32_t levels[4]; // i8 [16]
    const uint32_t *grid;
    Rounding rounding;
} Panels;

PORTABLE_INLINE int int8_tiles(const Panels *panels) {
    return CEIL_DIV(panels->outputs, INT8_TILE);
}

PORTABLE_INLINE size_t int8_tile_bytes(const Panels *panels) {
    return (size_t)panels->panel_bytes * (size_t)(INT8_TILE >> panels->panel_shift);
}

// Rows that are to be rounded.
typedef struct {
    int width, row_count;
    const float *values; // [row][width]; if NULL, they are `halves`
    Rows halves;         // ROWS_OPERAND. With `values` it is written, if it has data
    const float *norm;   // may be NULL
    float epsilon;
    bool activates; // the rows are activation(values)
    Activation activation;
    const float *factors; // if not NULL, the rows are times these
    int factor_stride;
    const DeviceRow *sampling; // if not NULL, only the rows that sample are taken, and numbered by their samples

    int target_count;
    struct {
        Rounding rounding;
        uint8_t *operand;
    } targets[PROJECTION_PARTS_MAX];
    float *copy; // if not NULL, gets the rows as they are before rounding
} Int8Rows;

typedef struct {
    Int8Rows of[2];
} RowSets;

// The experts that a step's rows chose. A seat is row * chosen + the choice's rank.
typedef struct {
    const int *used, *used_count; // the experts, in any order
    int used_max;
    const int *counts; // [expert] of seats
    const int *seats;  // [expert][row_count]
    int chosen;
    size_t expert_bytes;
    const ptrdiff_t *shifts; // [expert] from the first, if they stream
    bool are_settled;        // the kernel before has waited for them, and for the experts, before it let this one start
} Routes;

// output = matrix * operand + bias, or output += matrix * operand.
typedef struct {
    Panels panels;
    const uint8_t *operand;
    const float *bias; // may be NULL
    float *output;     // [row][outputs]
    bool adds;
    int source;       // which of the matmul's sets of rows its operand is made from
    bool is_routed;   // it stands for the same matrix of each used expert, and its output's rows are seats
    bool reads_seats; // so are its operand's
    // The launchers set these. A block takes `block_tiles` tiles, of which `tile_blocks` cover the matrix.
    int first_block, block_tiles;
    Divisor tile_blocks, row_blocks;
} Int8Part;

typedef struct {
    int row_count, part_count;
    Int8Part parts[PROJECTION_PARTS_MAX];
    Routes routes;
    const Exchange *exchange; // if not NULL, the CPU multiplies its share of each part's spilled tiles
} Int8Matmul;

// One kernel takes up to two sets of rows.
LAUNCHER int8_round(const Launch *launch, const Int8Rows *rows, int count);

// The matmul that follows, which has all its weights on the device.
typedef struct {
    Int8Matmul matmul;
    Int8Rows source;
} Int8Next;

// For a matmul of one row. If there are `sources`, it makes the operands from them first. `next` may be NULL.
LAUNCHER int8_gemv_row(const Launch *launch, const Int8Matmul *matmul, const Int8Rows *sources, int source_count,
                       const Int8Next *next);
LAUNCHER int8_gemv(const Launch *launch, const Int8Matmul *matmul);
LAUNCHER int8_gemm(const Launch *launch, const Int8Matmul *matmul); // all parts have the same Scales

LAUNCHER int8_embed(const Launch *launch, const DeviceStep *step, const Panels *table, const Rows *residual);

// Asks the CPU for its share of a matmul, and afterwards takes its sums, [part][row][spilled outputs], to the outputs.
LAUNCHER int8_post(const Launch *launch, Exchange *exchange, Mailbox *mailbox, const MailTask *task, int row_count);
LAUNCHER int8_collect(const Launch *launch, const Int8Matmul *matmul, Mailbox *mailbox, const float *sums);
