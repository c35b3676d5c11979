// The innermost product: one panel times a few rows, over some blocks. Each output adds its blocks in column order.
// `layout` and `rows` are constants wherever these functions are inlined.
#pragma once

#include "backend/cpu/kernels/set.h"

enum { FLOAT_TURN_COLUMNS = 8 };

typedef struct {
    const uint8_t *records; // of the panel
    const uint8_t *operand; // the first row's first record
    int block_count;
    FloatFormat scale_format;
    float *sums;     // [row][PANEL], added to
    Lookahead ahead; // moves on once a unit, or once a column of floats
    // The kernels for few rows take several panels, by short turns: a core reads faster from several places at once
    // than from one. Each panel has a whole tile of sums.
    int stream_count;
    ptrdiff_t stream_bytes; // from one panel to the next
} Tile;

#define EACH_SUM(rows, r, v)                                                                                           \
    UNROLLED for (ptrdiff_t r = 0; r < (rows); r++) UNROLLED for (ptrdiff_t v = 0; v < PANEL_VECTORS; v++)

#define EACH_STREAM(s) _Pragma("GCC unroll 1") for (ptrdiff_t s = 0; s < streams; s++)

ALWAYS_INLINE Vec vec_load_all(const uint8_t *bytes) {
    float value;
    memcpy(&value, bytes, sizeof value);
    return vec_all(value);
}

// The layout of the same weights once each code has a byte, or each float is an f32.
ALWAYS_INLINE WeightLayout widened(WeightLayout layout) {
    if (layout.code_bits)
        layout.code_bits = 8;
    else
        layout.floats = FLOAT_F32;
    return layout;
}

ALWAYS_INLINE ptrdiff_t unit_bytes(int bits) {
    return (ptrdiff_t)bits * PANEL * STEP_COLUMNS;
}

// The bytes of a panel that one move of the lookahead stands for.
ALWAYS_INLINE ptrdiff_t lookahead_bytes(WeightLayout layout) {
    ptrdiff_t record_bytes = record_map(layout, PANEL).size;
    return layout.code_bits ? CEIL_DIV(record_bytes, layout.block / UNIT_COLUMNS) : record_bytes;
}

ALWAYS_INLINE Ints unpack_step(int bits, const uint8_t *unit, int step, ptrdiff_t v) {
    Ints codes = ints_all(0);
    UNROLLED for (int word = 0; word < bits; word++) {
        CodePiece piece = code_piece(bits, step, word);
        if (piece.mask)
            codes |= ints_load(unit + unit_bytes(word) + v * LANES * STEP_COLUMNS) >> piece.shift & piece.mask;
    }
    return codes;
}

ALWAYS_INLINE Ints load_subfactors(const uint8_t *subfactors, ptrdiff_t pair, ptrdiff_t v) {
    return pairs_load(subfactors + (pair * PANEL + v * LANES) * 2);
}

typedef Ints TileInts[TILE_ROWS][PANEL_VECTORS];

// Adds one unit's integer dots, each times its subscale.
ALWAYS_INLINE void add_unit(WeightLayout layout, WeightLayout stored, int rows, const uint8_t *record,
                            const uint8_t *operand, ptrdiff_t unit, TileInts totals) {
    RecordMap map = record_map(stored, PANEL);
    const uint8_t *words = record + map.codes + unit * unit_bytes(stored.code_bits);
    const int run = MIN(dot_capacity(layout), MIN(layout.group / STEP_COLUMNS, UNIT_STEPS));
    TileInts dots;
    UNROLLED for (int step = 0; step < UNIT_STEPS; step++) {
        ptrdiff_t column = unit * UNIT_COLUMNS + (ptrdiff_t)step * STEP_COLUMNS;
        bool ends_run = (step + 1) % run == 0;
        Ints codes[PANEL_VECTORS];
        UNROLLED for (ptrdiff_t v = 0; v < PANEL_VECTORS; v++) {
            codes[v] = unpack_step(stored.code_bits, words, step, v) ^ (uint32_t)code_bias(layout) * 0x01010101U;
        }
        EACH_SUM(rows, r, v) {
            Ints activations = ints_load_all(operand + r * operand_record_bytes(layout) + column);
            dots[r][v] = dot_step(step % run ? dots[r][v] : ints_all(0), codes[v], activations);
            if (ends_run && !layout.subscale_bits) totals[r][v] = dot_widen(totals[r][v], dots[r][v]);
        }
        if (!ends_run || !layout.subscale_bits) continue;
        size_t group =
            (size_t)unit * (size_t)(UNIT_COLUMNS / layout.group) + (size_t)(step * STEP_COLUMNS / layout.group);
        UNROLLED for (ptrdiff_t v = 0; v < PANEL_VECTORS; v++) {
            Ints factor =
                dot_factor(load_subfactors(record + map.subscales, (ptrdiff_t)(group / 2), v), (int)(group % 2));
            UNROLLED for (int r = 0; r < rows; r++) totals[r][v] =
                dot_widen_scaled(layout, totals[r][v], dots[r][v], factor);
        }
    }
}

// For each row and output, the sum over the groups of a subscale or suboffset times the group's sum of activations.
ALWAYS_INLINE void weigh_group_sums(WeightLayout layout, int rows, const uint8_t *subfactors, const uint8_t *operand,
                                    TileInts weighed) {
    EACH_SUM(rows, r, v) weighed[r][v] = ints_all(0);
    for (ptrdiff_t pair = 0; pair < layout.block / layout.group / 2; pair++) {
        EACH_SUM(rows, r, v) {
            Ints sums = ints_load_all(operand + r * operand_record_bytes(layout) + layout.block + 4 + pair * 4);
            weighed[r][v] = pairs_dot(weighed[r][v], load_subfactors(subfactors, pair, v), sums);
        }
    }
}

// Starts the integer totals at what undoes code_zero.
ALWAYS_INLINE void start_block(WeightLayout layout, int rows, const uint8_t *record, const uint8_t *operand,
                               TileInts totals) {
    if (layout.code_zero == code_bias(layout)) {
        EACH_SUM(rows, r, v) totals[r][v] = ints_all(0);
    } else if (layout.subscale_bits) {
        weigh_group_sums(layout, rows, record + record_map(layout, PANEL).subscales, operand, totals);
        EACH_SUM(rows, r, v) totals[r][v] *= (uint32_t)-layout.code_zero;
    } else {
        EACH_SUM(rows, r, v)
        totals[r][v] = ints_load_all(operand + r * operand_record_bytes(layout) + layout.block + 4);
    }
}

// sum += (total * scale + offset_total * offset) * the operand's scale
ALWAYS_INLINE void finish_block(WeightLayout layout, int rows, const uint8_t *record, const uint8_t *operand,
                                TileInts totals, bool bf16_scales, float *sums) {
    RecordMap map = record_map(layout, PANEL);
    FloatFormat format = bf16_scales ? FLOAT_BF16 : FLOAT_F16;
    TileInts offset_totals;
    if (layout.has_offset && layout.subscale_bits)
        weigh_group_sums(layout, rows, record + map.suboffsets, operand, offset_totals);
    Vec scales[PANEL_VECTORS], offsets[PANEL_VECTORS];
    UNROLLED for (ptrdiff_t v = 0; v < PANEL_VECTORS; v++) {
        scales[v] = vec_load_floats(format, record, v * LANES);
        if (layout.has_offset) offsets[v] = vec_load_floats(format, record + map.offsets, v * LANES);
    }
    EACH_SUM(rows, r, v) {
        const uint8_t *scale = operand + r * operand_record_bytes(layout) + layout.block;
        Vec block = vec_from_signed(totals[r][v]) * scales[v];
        if (layout.has_offset) {
            Vec offset_total = layout.subscale_bits ? vec_from_signed(offset_totals[r][v]) : vec_load_all(scale + 8);
            block = vec_fma(offset_total, offsets[v], block);
        }
        float *sum = sums + r * PANEL + v * LANES;
        vec_store(sum, vec_fma(block, vec_load_all(scale), vec_load(sum)));
    }
}

ALWAYS_INLINE void multiply_codes(WeightLayout layout, WeightLayout stored, int rows, int streams, Tile *tile) {
    const uint8_t *record = tile->records, *operand = tile->operand;
    Lookahead ahead = tile->ahead;
    bool bf16_scales = tile->scale_format == FLOAT_BF16;
    float *sums = tile->sums;
    ptrdiff_t apart = tile->stream_bytes;
    for (int left = tile->block_count; left > 0; left--) {
        TileInts totals[STREAMS_MAX];
        EACH_STREAM(s) start_block(layout, rows, record + s * apart, operand, totals[s]);
#pragma GCC unroll 1
        for (ptrdiff_t unit = 0; unit < layout.block / UNIT_COLUMNS; unit++, ahead.address += ahead.stride) {
            EACH_STREAM(s) {
                // Several tiles share a widened panel, and with it the fetching.
                fetch(ahead.address + s * apart,
                      lookahead_bytes(layout) / (stored.code_bits == layout.code_bits ? 1 : 2));
                add_unit(layout, stored, rows, record + s * apart, operand, unit, totals[s]);
            }
        }
        EACH_STREAM(s)
        finish_block(layout, rows, record + s * apart, operand, totals[s], bf16_scales, sums + s * TILE_ROWS * PANEL);
        record += record_map(stored, PANEL).size;
        operand += TILE_ROWS * operand_record_bytes(layout);
    }
    tile->ahead = ahead;
}

ALWAYS_INLINE void add_float_columns(WeightLayout stored, int rows, const uint8_t *record, const uint8_t *operand,
                                     int count, Lookahead ahead, float *tile_sums) {
    Vec sums[TILE_ROWS][PANEL_VECTORS];
    EACH_SUM(rows, r, v) sums[r][v] = vec_load(tile_sums + r * PANEL + v * LANES);
    for (; count > 0; count--) {
        look_ahead(&ahead, lookahead_bytes(stored));
        EACH_SUM(rows, r, v) {
            sums[r][v] =
                vec_fma(vec_load_floats(stored.floats, record, v * LANES), vec_load_all(operand + r * 4), sums[r][v]);
        }
        record += record_map(stored, PANEL).size;
        operand += TILE_ROWS * operand_record_bytes(stored);
    }
    EACH_SUM(rows, r, v) vec_store(tile_sums + r * PANEL + v * LANES, sums[r][v]);
}

ALWAYS_INLINE void multiply_floats(WeightLayout stored, int rows, int streams, Tile *tile) {
    int turn = streams == 1 ? tile->block_count : FLOAT_TURN_COLUMNS;
    for (int column = 0; column < tile->block_count; column += turn) {
        int count = MIN(turn, tile->block_count - column);
        EACH_STREAM(s) {
            ptrdiff_t apart = s * tile->stream_bytes;
            add_float_columns(stored, rows, tile->records + apart + column * record_map(stored, PANEL).size,
                              tile->operand + column * TILE_ROWS * operand_record_bytes(stored), count,
                              (Lookahead){tile->ahead.address + apart, tile->ahead.stride},
                              tile->sums + s * TILE_ROWS * PANEL);
        }
        tile->ahead.address += count * tile->ahead.stride;
    }
}

// The records are in `stored`, which is `layout` or its widened form.
ALWAYS_INLINE void multiply_tile(WeightLayout layout, WeightLayout stored, int rows, int streams, Tile *tile) {
    if (layout.code_bits)
        multiply_codes(layout, stored, rows, streams, tile);
    else
        multiply_floats(stored, rows, streams, tile);
}

ALWAYS_INLINE void widen_records(WeightLayout layout, const uint8_t *records, int count, uint8_t *wide) {
    RecordMap from = record_map(layout, PANEL), to = record_map(widened(layout), PANEL);
    for (; count > 0; count--, records += from.size, wide += to.size) {
        if (!layout.code_bits) {
            UNROLLED for (ptrdiff_t v = 0; v < PANEL_VECTORS; v++) {
                vec_store((float *)wide + v * LANES, vec_load_floats(layout.floats, records, v * LANES));
            }
            continue;
        }
        UNROLLED for (ptrdiff_t i = 0; i < from.codes; i += sizeof(Ints)) memcpy(wide + i, records + i, sizeof(Ints));
        for (ptrdiff_t unit = 0; unit < layout.block / UNIT_COLUMNS; unit++) {
            EACH_SUM(UNIT_STEPS, step, v) {
                Ints codes = unpack_step(layout.code_bits, records + from.codes + unit * unit_bytes(layout.code_bits),
                                         (int)step, v);
                memcpy(wide + to.codes + unit * unit_bytes(8) + (step * PANEL + v * LANES) * STEP_COLUMNS, &codes,
                       sizeof codes);
            }
        }
    }
}
