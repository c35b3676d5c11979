// Panels times rows: the specialisations of the tile, the order in which they run, and what is done with the sums.
#include "backend/cpu/kernels/tile.h"

#include <stdalign.h>

enum {
    WIDE_BYTES = 20 * 1024, // a stretch of a panel that stays in the L1 cache
    WIDE_TILES_MIN = 4,     // that repay widening
    STREAM_DISTANCE = 768,  // how far ahead to fetch weights that are read only once
};

typedef void TileKernel(Tile *tile);

typedef struct {
    TileKernel *one_row, *half_tile, *whole_tile;
    TileKernel *wide_tile; // of records from `widen`
    void (*widen)(const uint8_t *restrict records, int count, uint8_t *restrict wide);
} LayoutKernels;

#define DEFINE_KERNELS(name, ...)                                                                                      \
    static const WeightLayout name = {__VA_ARGS__};                                                                    \
    static void name##_one_row(Tile *tile) {                                                                           \
        multiply_tile(name, name, 1, tile->stream_count, tile);                                                        \
    }                                                                                                                  \
    static void name##_half_tile(Tile *tile) {                                                                         \
        multiply_tile(name, name, TILE_ROWS / 2, tile->stream_count, tile);                                            \
    }                                                                                                                  \
    static void name##_whole_tile(Tile *tile) {                                                                        \
        multiply_tile(name, name, TILE_ROWS, 1, tile);                                                                 \
    }                                                                                                                  \
    static void name##_wide_tile(Tile *tile) {                                                                         \
        if (can_widen(name)) multiply_tile(name, widened(name), TILE_ROWS, 1, tile);                                   \
    }                                                                                                                  \
    static void name##_widen(const uint8_t *restrict records, int count, uint8_t *restrict wide) {                     \
        if (can_widen(name)) widen_records(name, records, count, wide);                                                \
    }
#define LIST_KERNELS(name, ...) {name##_one_row, name##_half_tile, name##_whole_tile, name##_wide_tile, name##_widen},

ALWAYS_INLINE bool can_widen(WeightLayout layout) {
    return layout.code_bits ? layout.code_bits < 8 : layout.floats != FLOAT_F32;
}

EACH_LAYOUT(DEFINE_KERNELS)
static const LayoutKernels layout_kernels[] = {EACH_LAYOUT(LIST_KERNELS)};

// A kernel may take more rows than are left. The operand and the sums have room for those, and nobody reads them.
static TileKernel *packed_kernel(const LayoutKernels *kernels, int rows_left) {
    if (rows_left == 1) return kernels->one_row;
    return rows_left <= TILE_ROWS / 2 ? kernels->half_tile : kernels->whole_tile;
}

// Each stretch of the panel is unpacked once for all tiles of rows, and they fetch the next stretch between them.
static void sum_panel(const Matrix *matrix, int panel, const uint8_t *operand, int first_row, int row_count,
                      float *sums) {
    alignas(CACHE_LINE) uint8_t wide[WIDE_BYTES];
    WeightLayout layout = matrix->layout;
    const LayoutKernels *kernels = &layout_kernels[matrix->layout_index];
    ptrdiff_t record_bytes = record_map(layout, PANEL).size, row_bytes = operand_row_bytes(matrix);
    int blocks = matrix->columns / block_columns(layout), tiles = CEIL_DIV(row_count, TILE_ROWS);
    int stretches = CEIL_DIV(blocks, WIDE_BYTES / (int)record_map(widened(layout), PANEL).size);
    int stretch = CEIL_DIV(blocks, stretches);
    int wide_rows = can_widen(layout) && tiles >= WIDE_TILES_MIN ? row_count - TILE_ROWS / 2 : 0;
    memset(sums, 0, (size_t)tiles * TILE_ROWS * PANEL * sizeof *sums);
    for (int block = 0; block < blocks; block += stretch) {
        const uint8_t *records = matrix->panels + (size_t)panel * matrix->panel_bytes + block * record_bytes;
        Tile tile = {.block_count = MIN(stretch, blocks - block), .scale_format = layout.floats, .stream_count = 1};
        tile.ahead.address = (uintptr_t)(records + tile.block_count * record_bytes);
        tile.ahead.stride = (uintptr_t)CEIL_DIV(lookahead_bytes(layout), tiles);
        if (wide_rows) kernels->widen(records, tile.block_count, wide);
        for (int row = 0; row < row_count; row += TILE_ROWS) {
            tile.records = row < wide_rows ? wide : records;
            tile.operand = operand + (first_row + row) * row_bytes + block * operand_record_bytes(layout) * TILE_ROWS;
            tile.sums = sums + (ptrdiff_t)row * PANEL;
            (row < wide_rows ? kernels->wide_tile : packed_kernel(kernels, row_count - row))(&tile);
        }
    }
}

static void write_outputs(const Product *product, int panel, int first_row, int row_count, const float *sums,
                          const float *up_sums) {
    const Product how = *product;
    ptrdiff_t first_output = (ptrdiff_t)panel * PANEL;
    for (ptrdiff_t row = 0; row < row_count; row++) {
        float *output = how.output + (first_row + row) * how.output_stride + first_output;
        const float *factors =
            how.factors ? how.factors + (first_row + row) * how.factor_stride + first_output : up_sums + row * PANEL;
        UNROLLED for (ptrdiff_t i = 0; i < PANEL; i += LANES) {
            Vec sum = vec_load(sums + row * PANEL + i);
            if (how.up || how.factors) sum = vec_activate(how.activation, sum) * vec_load(factors + i);
            if (how.cap != 0) sum = vec_tanh(sum / how.cap) * how.cap;
            if (how.bias) sum += vec_load(how.bias + first_output + i);
            if (how.adds) sum += vec_load(output + i);
            vec_store(output + i, sum);
        }
    }
}

void KERNEL(multiply)(const Product *product, int panel, int first_row, int row_count) {
    alignas(CACHE_LINE) float sums[PRODUCT_ROWS_MAX * PANEL], up_sums[PRODUCT_ROWS_MAX * PANEL];
    sum_panel(product->matrix, panel, product->operand, first_row, row_count, sums);
    if (product->up) sum_panel(product->up, panel, product->up_operand, first_row, row_count, up_sums);
    write_outputs(product, panel, first_row, row_count, sums, up_sums);
}

typedef float TileSums[TILE_ROWS * PANEL];

static void sum_streams(const Matrix *matrix, int first, int stride, const uint8_t *operand, int row_count,
                        TileSums *sums) {
    const uint8_t *records = matrix->panels + (size_t)first * matrix->panel_bytes;
    Tile tile = {
        .records = records,
        .operand = operand,
        .block_count = matrix->columns / block_columns(matrix->layout),
        .scale_format = matrix->layout.floats,
        .sums = *sums,
        .ahead = {(uintptr_t)records + STREAM_DISTANCE, (uintptr_t)lookahead_bytes(matrix->layout)},
        .stream_count = CEIL_DIV(matrix->panel_count - first, stride),
        .stream_bytes = (ptrdiff_t)matrix->panel_bytes * stride,
    };
    memset(sums, 0, tile.stream_count * sizeof *sums);
    packed_kernel(&layout_kernels[matrix->layout_index], row_count)(&tile);
}

void KERNEL(multiply_streams)(const Product *product, int first, int stride, int row_count) {
    alignas(CACHE_LINE) TileSums sums[STREAMS_MAX], up_sums[STREAMS_MAX];
    sum_streams(product->matrix, first, stride, product->operand, row_count, sums);
    if (product->up) sum_streams(product->up, first, stride, product->up_operand, row_count, up_sums);
    for (int panel = first, stream = 0; panel < product->matrix->panel_count; panel += stride, stream++)
        write_outputs(product, panel, 0, row_count, sums[stream], up_sums[stream]);
}
