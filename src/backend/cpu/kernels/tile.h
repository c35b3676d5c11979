// The innermost product: one panel times a few rows, over some blocks. Each output adds its blocks in column order.
// `layout` and `rows` are constants wherever these functions are inlined.
#pragma once

#include "backend/cpu/kernels/unpack.h"

#include <stdalign.h>

typedef struct {
    const uint8_t *records; // of the panel
    const uint8_t *operand; // the first row's first record
    const Matrix *matrix;
    int columns;
    float *sums;     // [row][PANEL], added to
    Lookahead ahead; // moves on once a unit, or once a column of floats
} Tile;

#define EACH_SUM(rows, r, v)                                                                                           \
    UNROLLED for (ptrdiff_t r = 0; r < (rows); r++) UNROLLED for (ptrdiff_t v = 0; v < PANEL_VECTORS; v++)

ALWAYS_INLINE Vec vec_load_all(const uint8_t *bytes) {
    float value;
    memcpy(&value, bytes, sizeof value);
    return vec_all(value);
}

// The bytes of a panel that one move of the lookahead stands for.
ALWAYS_INLINE ptrdiff_t lookahead_bytes(WeightLayout layout) {
    ptrdiff_t record_bytes = record_map(layout, PANEL).size;
    return CEIL_DIV(record_bytes, is_integer(layout) ? block_units(layout) : block_columns(layout));
}

typedef Ints TileInts[TILE_ROWS][PANEL_VECTORS];

// One block of one panel, and of the rows.
typedef struct {
    const uint8_t *record, *operand;
    const uint8_t *subfactors; // widened
    RecordMap map;
    ptrdiff_t row_bytes; // from one row's operand to the next's
} Block;

// Adds one unit's integer dots, each times its subscale. Each step asks for its share of the bytes ahead, since a core
// reads memory faster from even requests than from bursts.
ALWAYS_INLINE void add_unit(WeightLayout layout, WeightLayout stored, int rows, const Lookup *lookup, Block block,
                            ptrdiff_t index, uintptr_t ahead, ptrdiff_t fetch_bytes, TileInts totals) {
    const int steps = unit_steps(layout), group_steps = layout.subscale_bits ? layout.group / STEP_COLUMNS : steps;
    const int run = MIN(dot_capacity(layout), group_steps);
    const uint32_t bias = (uint32_t)code_bias(layout) * 0x01010101U;
    TileInts dots;
    Unit units[PANEL_VECTORS];
    EACH_VECTOR(v) units[v] = unit_at(stored, block.map, block.record, index, v);
    UNROLLED for (int step = 0; step < steps; step++) {
        ptrdiff_t column = index * UNIT_COLUMNS + (ptrdiff_t)step * STEP_COLUMNS;
        bool ends_run = (step + 1) % run == 0;
        fetch_share(ahead, fetch_bytes, step, steps);
        Ints codes[PANEL_VECTORS];
        EACH_VECTOR(v) codes[v] = unpack_step(stored, lookup, &units[v], step) ^ bias;
        EACH_SUM(rows, r, v) {
            Ints activations = ints_load_all(block.operand + r * block.row_bytes + column);
            dots[r][v] = dot_step(step % run ? dots[r][v] : ints_all(0), codes[v], activations);
            if (ends_run && !layout.subscale_bits) totals[r][v] = dot_widen(totals[r][v], dots[r][v]);
        }
        if (!ends_run || !layout.subscale_bits) continue;
        size_t group = (size_t)index * (size_t)(UNIT_STEPS / group_steps) + (size_t)(step / group_steps);
        EACH_VECTOR(v) {
            Ints factor = dot_factor(load_plane(block.subfactors, (ptrdiff_t)(group / 2), v), (int)(group % 2));
            UNROLLED for (int r = 0; r < rows; r++) totals[r][v] =
                dot_widen_scaled(layout, totals[r][v], dots[r][v], factor);
        }
    }
}

// For each row and output, the sum over the groups of a subscale or suboffset times the group's sum of activations.
ALWAYS_INLINE void weigh_group_sums(WeightLayout layout, int rows, Block block, bool suboffsets, TileInts weighed) {
    ptrdiff_t pairs = layout.block / layout.group / 2;
    EACH_SUM(rows, r, v) weighed[r][v] = ints_all(0);
    for (ptrdiff_t pair = 0; pair < pairs; pair++) {
        EACH_SUM(rows, r, v) {
            Ints sums = ints_load_all(block.operand + r * block.row_bytes + layout.block + 4 + pair * 4);
            weighed[r][v] = pairs_dot(weighed[r][v], load_plane(block.subfactors, suboffsets * pairs + pair, v), sums);
        }
    }
}

// Starts the integer totals at what undoes code_zero.
ALWAYS_INLINE void start_block(WeightLayout layout, int rows, Block block, TileInts totals) {
    if (layout.code_zero == code_bias(layout)) {
        EACH_SUM(rows, r, v) totals[r][v] = ints_all(0);
    } else if (layout.subscale_bits) {
        weigh_group_sums(layout, rows, block, false, totals);
        EACH_SUM(rows, r, v) totals[r][v] *= (uint32_t)-layout.code_zero;
    } else {
        EACH_SUM(rows, r, v) totals[r][v] = ints_load_all(block.operand + r * block.row_bytes + layout.block + 4);
    }
}

// sum += (total * scale + offset_total * offset) * the operand's scale
ALWAYS_INLINE void finish_block(WeightLayout layout, FloatFormat format, int rows, Block block, TileInts totals,
                                float *sums) {
    TileInts offset_totals;
    if (layout.has_offset && layout.subscale_bits) weigh_group_sums(layout, rows, block, true, offset_totals);
    Vec scales[PANEL_VECTORS], offsets[PANEL_VECTORS];
    EACH_VECTOR(v) {
        scales[v] =
            layout.has_offset ? vec_load_floats(format, block.record, v * LANES) : load_scales(format, block.record, v);
        if (layout.has_offset) offsets[v] = vec_load_floats(format, block.record + block.map.offsets, v * LANES);
    }
    EACH_SUM(rows, r, v) {
        const uint8_t *scale = block.operand + r * block.row_bytes + layout.block;
        Vec part = vec_from_signed(totals[r][v]) * scales[v];
        if (layout.has_offset) {
            Vec offset_total = layout.subscale_bits ? vec_from_signed(offset_totals[r][v]) : vec_load_all(scale + 8);
            part = vec_fma(offset_total, offsets[v], part);
        }
        float *sum = sums + r * PANEL + v * LANES;
        vec_store(sum, vec_fma(part, vec_load_all(scale), vec_load(sum)));
    }
}

ALWAYS_INLINE void multiply_integers(WeightLayout layout, WeightLayout stored, int rows, ptrdiff_t fetch_bytes,
                                     Tile *tile) {
    alignas(CACHE_LINE) uint8_t subfactors[SUBFACTOR_BYTES_MAX];
    const bool is_wide = stored.subscale_bits == WIDE_SUBFACTOR_BITS;
    const Lookup *lookup = tile->matrix->lookup;
    Block block = {tile->records, tile->operand, subfactors, record_map(stored, PANEL), operand_record_bytes(layout)};
    Lookahead ahead = tile->ahead;
    float *sums = tile->sums;
    for (int left = tile->columns; left > 0; left -= layout.block) {
        if (is_wide)
            block.subfactors = block.record + block.map.subfactors;
        else if (layout.subscale_bits)
            widen_subfactors(stored, block.record, subfactors);
        TileInts totals;
        start_block(layout, rows, block, totals);
#pragma GCC unroll 1
        for (ptrdiff_t unit = 0; unit < block_units(layout); unit++, ahead.address += ahead.stride)
            add_unit(layout, stored, rows, lookup, block, unit, ahead.address, fetch_bytes, totals);
        finish_block(layout, stored.floats, rows, block, totals, sums);
        block.record += block.map.size;
        block.operand += TILE_ROWS * block.row_bytes;
    }
    tile->ahead = ahead;
}

// For E4M3 codes, the columns are those of one record.
ALWAYS_INLINE void add_float_columns(WeightLayout stored, int rows, const uint8_t *record, const uint8_t *operand,
                                     int count, Lookahead ahead, float *tile_sums) {
    Vec sums[TILE_ROWS][PANEL_VECTORS], scales[PANEL_VECTORS];
    EACH_SUM(rows, r, v) sums[r][v] = vec_load(tile_sums + r * PANEL + v * LANES);
    if (stored.code_bits) EACH_VECTOR(v) scales[v] = load_scales(stored.floats, record, v);
    for (record += record_map(stored, PANEL).codes; count > 0; count--) {
        look_ahead(&ahead, lookahead_bytes(stored));
        EACH_SUM(rows, r, v) {
            sums[r][v] = vec_fma(load_column(stored, record, scales, v), vec_load_all(operand + r * 4), sums[r][v]);
        }
        record += column_bytes(stored);
        operand += TILE_ROWS * operand_record_bytes(stored);
    }
    EACH_SUM(rows, r, v) vec_store(tile_sums + r * PANEL + v * LANES, sums[r][v]);
}

ALWAYS_INLINE void multiply_floats(WeightLayout stored, int rows, Tile *tile) {
    const uint8_t *record = tile->records, *operand = tile->operand;
    int count = stored.code_bits ? stored.block : tile->columns;
    for (int left = tile->columns; left > 0; left -= count) {
        add_float_columns(stored, rows, record, operand, count, tile->ahead, tile->sums);
        record += record_map(stored, PANEL).size;
        operand += (ptrdiff_t)count * TILE_ROWS * operand_record_bytes(stored);
        tile->ahead.address += count * tile->ahead.stride;
    }
}

// The records are in `stored`, which is `layout` or its widened form.
ALWAYS_INLINE void multiply_tile(WeightLayout layout, WeightLayout stored, int rows, ptrdiff_t fetch_bytes,
                                 Tile *tile) {
    if (is_integer(layout))
        multiply_integers(layout, stored, rows, fetch_bytes, tile);
    else
        multiply_floats(stored, rows, tile);
}
