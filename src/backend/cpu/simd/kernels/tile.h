// The innermost matmul: one panel times a few rows, over some blocks. Each output adds its blocks in column order.
// `layout` and `rows` are constants wherever these functions are inlined.
#pragma once

#include "backend/cpu/simd/kernels/unpack.h"

#include <stdalign.h>

enum {
    FLOAT_STRETCH_COLUMNS = 8,
    SHORT_STRIDE_BYTES = 16, // a lookahead that moves less is served once a block, and not once a unit
};

typedef struct {
    const uint8_t *records;           // of the panel
    const uint8_t *operand, *summary; // of the first row's first block
    ptrdiff_t bundle_bytes;           // from there to the next bundle's, which is fetched meanwhile
    const Matrix *matrix;
    int columns;
    float *sums;     // [row][PANEL], added to
    Lookahead ahead; // moves on once a unit, or once a column of floats
    // The kernels for few rows may take several panels, in short alternate stretches: most cores read faster from
    // several places at once than from one. Each panel has a whole tile of sums.
    int stream_count;
    ptrdiff_t stream_bytes; // from one panel to the next
} Tile;

#define EACH_SUM(rows, r, v)                                                                                           \
    UNROLLED for (ptrdiff_t r = 0; r < (rows); r++) UNROLLED for (ptrdiff_t v = 0; v < PANEL_VECTORS; v++)

#define EACH_UNIT(unit) _Pragma("GCC unroll 1") for (ptrdiff_t unit = 0; unit < units; unit++)
#define EACH_STREAM(s) _Pragma("GCC unroll 1") for (ptrdiff_t s = 0; s < streams; s++)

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
    const uint8_t *record, *operand, *summary;
    const uint8_t *subfactors; // widened
    RecordMap map;
} Block;

// Adds one unit's integer dots, each times its subscale. Each step asks for its share of the bytes ahead, since a core
// reads memory faster from even requests than from bursts.
ALWAYS_INLINE void add_unit(WeightLayout layout, WeightLayout stored, int rows, const CodeTable *lookup, Block block,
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
            Ints activations = ints_load_all(block.operand + r * layout.block + column);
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
            Ints sums = ints_load_all(block.summary + r * summary_bytes(layout) + 4 + pair * 4);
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
        EACH_SUM(rows, r, v) totals[r][v] = ints_load_all(block.summary + r * summary_bytes(layout) + 4);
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
        const uint8_t *scale = block.summary + r * summary_bytes(layout);
        Vec part = vec_from_signed(totals[r][v]) * scales[v];
        if (layout.has_offset) {
            Vec offset_total = layout.subscale_bits ? vec_from_signed(offset_totals[r][v]) : vec_load_all(scale + 8);
            part = vec_fma(offset_total, offsets[v], part);
        }
        float *sum = sums + r * PANEL + v * LANES;
        vec_store(sum, vec_fma(part, vec_load_all(scale), vec_load(sum)));
    }
}

// Streams alternate by blocks, or by units where a block has subfactors. Each unit asks for `fetch_bytes` of weights,
// or with 0 for the lookahead's stride. A tile of byte codes is one of many, so it also asks for its successor's rows.
ALWAYS_INLINE void multiply_integers(WeightLayout layout, WeightLayout stored, int rows, int streams,
                                     ptrdiff_t fetch_bytes, Tile *tile) {
    alignas(CACHE_LINE) uint8_t subfactors[STREAMS_MAX][SUBFACTOR_BYTES_MAX];
    const bool is_wide = stored.subscale_bits == WIDE_SUBFACTOR_BITS;
    const CodeTable *lookup = tile->matrix->lookup;
    const RecordMap map = record_map(stored, PANEL);
    const uint8_t *record = tile->records, *operand = tile->operand;
    const ptrdiff_t to_summary =
        BUNDLE_ROWS == TILE_ROWS ? (ptrdiff_t)TILE_ROWS * layout.block : tile->summary - operand;
    const ptrdiff_t apart = tile->stream_bytes, units = block_units(layout);
    Lookahead ahead = tile->ahead;
    float *sums = tile->sums;
    const bool fetches_rows = rows == TILE_ROWS && stored_bits(stored) == 8;
    const bool fetches_by_block = !fetch_bytes && ahead.stride < SHORT_STRIDE_BYTES;
    const ptrdiff_t bundle_bytes = tile->bundle_bytes, unit_bytes = (ptrdiff_t)rows * unit_steps(layout) * STEP_COLUMNS;
#define BLOCK(s)                                                                                                       \
    ((Block){record + (s) * apart, operand, operand + to_summary, is_wide ? record + map.subfactors : subfactors[s],   \
             map})
#define ADD_UNIT(s, unit, totals)                                                                                      \
    do {                                                                                                               \
        uintptr_t weights = ahead.address + (unit) * ahead.stride + (s) * apart;                                       \
        if (!fetch_bytes && !fetches_by_block) fetch_any(weights, ahead.stride);                                       \
        if (fetches_rows) fetch_near((uintptr_t)operand + bundle_bytes + (unit) * unit_bytes, unit_bytes);             \
        add_unit(layout, stored, rows, lookup, BLOCK(s), unit, weights, fetch_bytes, totals);                          \
    } while (0)
    for (int left = tile->columns; left > 0; left -= layout.block) {
        TileInts totals[STREAMS_MAX];
        if (fetches_by_block) fetch_any(ahead.address, units * ahead.stride);
        if (fetches_rows) fetch_near((uintptr_t)operand + bundle_bytes + to_summary, rows * summary_bytes(layout));
        if (layout.subscale_bits) {
            EACH_STREAM(s) {
                if (!is_wide) widen_subfactors(stored, record + s * apart, subfactors[s]);
                start_block(layout, rows, BLOCK(s), totals[s]);
            }
            EACH_UNIT(unit) EACH_STREAM(s) ADD_UNIT(s, unit, totals[s]);
            EACH_STREAM(s) finish_block(layout, stored.floats, rows, BLOCK(s), totals[s], sums + s * TILE_ROWS * PANEL);
        } else {
            EACH_STREAM(s) {
                start_block(layout, rows, BLOCK(s), totals[0]);
                EACH_UNIT(unit) ADD_UNIT(s, unit, totals[0]);
                finish_block(layout, stored.floats, rows, BLOCK(s), totals[0], sums + s * TILE_ROWS * PANEL);
            }
        }
        ahead.address += units * ahead.stride;
        record += map.size;
        operand += BUNDLE_ROWS * operand_record_bytes(layout);
    }
#undef ADD_UNIT
#undef BLOCK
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

ALWAYS_INLINE void multiply_floats(WeightLayout stored, int rows, int streams, Tile *tile) {
    int stretch = stored.code_bits ? stored.block : streams == 1 ? tile->columns : FLOAT_STRETCH_COLUMNS;
    for (int column = 0; column < tile->columns; column += stretch) {
        int count = MIN(stretch, tile->columns - column);
        const uint8_t *record = tile->records + column / block_columns(stored) * record_map(stored, PANEL).size;
        EACH_STREAM(s) {
            ptrdiff_t apart = s * tile->stream_bytes;
            add_float_columns(
                stored, rows, record + apart, tile->operand + column * TILE_ROWS * operand_record_bytes(stored), count,
                (Lookahead){tile->ahead.address + apart, tile->ahead.stride}, tile->sums + s * TILE_ROWS * PANEL);
        }
        tile->ahead.address += count * tile->ahead.stride;
    }
}

// The records are in `stored`, which is `layout` or its widened form.
ALWAYS_INLINE void multiply_tile(WeightLayout layout, WeightLayout stored, int rows, int streams, ptrdiff_t fetch_bytes,
                                 Tile *tile) {
    if (!is_integer(layout))
        multiply_floats(stored, rows, streams, tile);
    else if (SPECIALISES && streams == 1) // as a constant, it keeps the totals in registers
        multiply_integers(layout, stored, rows, 1, fetch_bytes, tile);
    else
        multiply_integers(layout, stored, rows, streams, fetch_bytes, tile);
}
