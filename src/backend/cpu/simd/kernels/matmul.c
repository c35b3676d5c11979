// Panels times rows: the specialisations of the tile, the order in which they run, and what is done with the sums.
#include "backend/cpu/simd/kernels/tile.h"

enum {
    WIDE_BYTES = 21 * 1024, // a stretch of a panel that stays in the L1 cache
    WIDE_TILES_MIN = 4,     // that repay widening
    AHEAD_BYTES = 8192,     // of weights that one whole tile reads only once: fetched before their use
};

typedef void TileKernel(Tile *tile);

typedef struct {
    TileKernel *one_row, *half_tile;
    TileKernel *whole_tile; // NULL where the records are always widened first
    TileKernel *wide_tile;  // of records from `widen`; NULL where that gains nothing
    void (*widen)(const Matrix *matrix, const uint8_t *records, int count, uint8_t *wide);
} LayoutKernels;

#if SPECIALISES
// Affine layouts are many, so their kernels take the format of the scales at run time, and the less usual widths the
// block too.
ALWAYS_INLINE WeightLayout completed(WeightLayout layout, const Matrix *matrix) {
    if (!is_affine(layout)) return layout;
    layout.floats = MIN(matrix->layout.floats, FLOAT_BF16);
    if (layout.code_bits % 4) layout.group = layout.block = matrix->layout.block;
    return layout;
}

#define MAY_BE_UNUSED __attribute__((unused))
#define DEFINE_KERNELS(name, few, whole, wide, ...)                                                                    \
    static const WeightLayout name = {__VA_ARGS__};                                                                    \
    MAY_BE_UNUSED static inline void name##_one_row(Tile *tile) {                                                      \
        WeightLayout layout = completed(name, tile->matrix);                                                           \
        multiply_tile(layout, layout, 1, tile->stream_count, lookahead_bytes(name), tile);                             \
    }                                                                                                                  \
    MAY_BE_UNUSED static inline void name##_half_tile(Tile *tile) {                                                    \
        WeightLayout layout = completed(name, tile->matrix);                                                           \
        multiply_tile(layout, layout, TILE_ROWS / 2, tile->stream_count, lookahead_bytes(name), tile);                 \
    }                                                                                                                  \
    MAY_BE_UNUSED static inline void name##_whole_tile(Tile *tile) {                                                   \
        WeightLayout layout = completed(name, tile->matrix);                                                           \
        multiply_tile(layout, layout, TILE_ROWS, 1, lookahead_bytes(name), tile);                                      \
    }                                                                                                                  \
    MAY_BE_UNUSED static inline void name##_wide_tile(Tile *tile) {                                                    \
        multiply_tile(name, widened(name), TILE_ROWS, 1, 0, tile);                                                     \
    }                                                                                                                  \
    MAY_BE_UNUSED static inline void name##_widen(const Matrix *matrix, const uint8_t *records, int count,             \
                                                  uint8_t *to) {                                                       \
        widen_records(completed(name, matrix), matrix->lookup, records, count, to);                                    \
    }
#define LIST_KERNELS(name, few, whole, wide, ...)                                                                      \
    {few##_one_row, few##_half_tile, whole##_whole_tile, wide##_wide_tile, few##_widen},
#define none_whole_tile NULL
#define none_wide_tile NULL

EACH_LAYOUT(DEFINE_KERNELS)

static const LayoutKernels *kernels_of(const Matrix *matrix) {
    static const LayoutKernels kernels[] = {EACH_LAYOUT(LIST_KERNELS)};
    return &kernels[matrix->layout_index];
}
#else
static void any_one_row(Tile *tile) {
    WeightLayout layout = tile->matrix->layout;
    multiply_tile(layout, layout, 1, tile->stream_count, 0, tile);
}

static void any_wide_tile(Tile *tile) {
    WeightLayout layout = tile->matrix->layout;
    if (is_integer(layout))
        multiply_integers(layout, widened(layout), TILE_ROWS, 1, 0, tile);
    else
        multiply_floats((WeightLayout){.floats = FLOAT_F32}, TILE_ROWS, 1, tile);
}

static void any_widen(const Matrix *matrix, const uint8_t *records, int count, uint8_t *to) {
    widen_records(matrix->layout, matrix->lookup, records, count, to);
}

static const LayoutKernels *kernels_of(__attribute__((unused)) const Matrix *matrix) {
    _Static_assert(TILE_ROWS == 2, "half a tile is one row");
    static const LayoutKernels kernels = {any_one_row, any_one_row, NULL, any_wide_tile, any_widen};
    return &kernels;
}
#endif

// A kernel may take more rows than are left. The operand and the sums have room for those, and nobody reads them.
static TileKernel *packed_kernel(const LayoutKernels *kernels, int rows_left) {
    if (rows_left == 1) return kernels->one_row;
    return rows_left <= TILE_ROWS / 2 ? kernels->half_tile : kernels->whole_tile;
}

static void apply_factors(const Matrix *matrix, int panel, int row_count, float *sums) {
    if (!weight_has_factors(matrix->layout)) return;
    const float *factors = (const float *)panel_factors(matrix, panel);
    for (; row_count > 0; row_count--, sums += PANEL)
        EACH_VECTOR(v) vec_store(sums + v * LANES, vec_load(sums + v * LANES) * vec_load(factors + v * LANES));
}

// Each stretch of the panel is unpacked once for all tiles of rows, and they fetch the next stretch between them.
void KERNEL(sum_panel)(const Matrix *matrix, int panel, const uint8_t *operand, int first_row, int row_count,
                       float *sums) {
    alignas(CACHE_LINE) uint8_t wide[WIDE_BYTES];
    WeightLayout layout = matrix->layout;
    const LayoutKernels *kernels = kernels_of(matrix);
    ptrdiff_t record_bytes = record_map(layout, PANEL).size, row_bytes = operand_row_bytes(matrix);
    int blocks = matrix->columns / block_columns(layout), tiles = CEIL_DIV(row_count, TILE_ROWS);
    bool widens = kernels->wide_tile && (tiles >= WIDE_TILES_MIN || !kernels->whole_tile);
    bool is_read_once = tiles == 1 && !widens;
    int stretches = is_read_once ? 1 : CEIL_DIV(blocks, WIDE_BYTES / (int)wide_block_bytes(layout));
    int stretch = CEIL_DIV(blocks, stretches);
    // Entries of a grid take so long to look up that even a last few rows are better off with the widened records.
    int last_rows = codebook_has_grid(layout.codebook) && row_count > TILE_ROWS ? 0 : TILE_ROWS / 2;
    int wide_rows = widens ? row_count - last_rows : 0;
    uintptr_t stride = (uintptr_t)CEIL_DIV(lookahead_bytes(layout), tiles);
    memset(sums, 0, (size_t)tiles * TILE_ROWS * PANEL * sizeof *sums);
    for (int block = 0; block < blocks; block += stretch) {
        const uint8_t *records = panel_at(matrix, panel) + block * record_bytes;
        int count = MIN(stretch, blocks - block);
        Tile tile = {.matrix = matrix, .columns = count * block_columns(layout), .stream_count = 1};
        tile.bundle_bytes = BUNDLE_ROWS * row_bytes;
        tile.ahead = (Lookahead){(uintptr_t)records + (is_read_once ? AHEAD_BYTES : count * record_bytes), stride};
        if (wide_rows > 0) kernels->widen(matrix, records, count, wide);
        for (int row = 0; row < row_count; row += TILE_ROWS) {
            tile.records = row < wide_rows ? wide : records;
            OperandPlace place = operand_place(layout, row_bytes, first_row + row, block);
            tile.operand = operand + place.codes;
            tile.summary = operand + place.summary;
            tile.sums = sums + (ptrdiff_t)row * PANEL;
            (row < wide_rows ? kernels->wide_tile : packed_kernel(kernels, row_count - row))(&tile);
        }
    }
    apply_factors(matrix, panel, row_count, sums);
}

static void write_outputs(const PanelMatmul *matmul, int panel, int first_row, int row_count, float *sums,
                          const float *up_sums) {
    const PanelMatmul how = *matmul;
    ptrdiff_t first_output = (ptrdiff_t)panel * PANEL;
    bool is_silu = how.activates && how.activation == ACTIVATION_SILU;
    if (is_silu) KERNEL(silu)(sums, row_count * PANEL);
    for (ptrdiff_t row = 0; row < row_count; row++) {
        float *output = how.output + (first_row + row) * how.output_stride + first_output;
        const float *factors =
            how.factors ? how.factors + (first_row + row) * how.factor_stride + first_output : up_sums + row * PANEL;
        fetch((uintptr_t)(output + PANEL), PANEL * sizeof *output); // this thread most likely takes the next panel too
        UNROLLED for (ptrdiff_t i = 0; i < PANEL; i += LANES) {
            Vec sum = vec_load(sums + row * PANEL + i);
            if (how.activates && !is_silu) sum = vec_activate(how.activation, sum);
            if (how.up || how.factors) sum *= vec_load(factors + i);
            if (how.cap != 0) sum = vec_tanh(sum / how.cap) * how.cap;
            if (how.bias) sum += vec_load(how.bias + first_output + i);
            if (how.applies_gelu) sum = vec_gelu(sum);
            if (how.applies_tanh_gelu) sum = vec_activate(ACTIVATION_GELU_TANH, sum);
            if (how.adds) sum += vec_load(output + i);
            vec_store(output + i, sum);
        }
    }
}

void KERNEL(multiply_by)(PanelSummer *sum_panel, const PanelMatmul *matmul, int panel, int first_row, int row_count) {
    alignas(CACHE_LINE) float sums[MATMUL_ROWS_MAX * PANEL], up_sums[MATMUL_ROWS_MAX * PANEL];
    sum_panel(matmul->matrix, panel, matmul->operand, first_row, row_count, sums);
    if (matmul->up) sum_panel(matmul->up, panel, matmul->up_operand, first_row, row_count, up_sums);
    write_outputs(matmul, panel, first_row, row_count, sums, up_sums);
}

void KERNEL(multiply)(const PanelMatmul *matmul, int panel, int first_row, int row_count) {
    KERNEL(multiply_by)(KERNEL(sum_panel), matmul, panel, first_row, row_count);
}

typedef float TileSums[TILE_ROWS * PANEL];

static void sum_streams(const Matrix *matrix, int first, int stride, const uint8_t *operand, int row_count,
                        int ahead_bytes, TileSums *sums) {
    const uint8_t *records = panel_at(matrix, first);
    int stream_count = CEIL_DIV(matrix->panel_count - first, stride);
    ptrdiff_t distance = ahead_bytes / stream_count;
    if (codebook_has_grid(matrix->layout.codebook)) distance += record_map(matrix->layout, PANEL).codes;
    Tile tile = {
        .records = records,
        .operand = operand,
        .summary = operand + operand_place(matrix->layout, 0, 0, 0).summary,
        .matrix = matrix,
        .columns = matrix->columns,
        .sums = *sums,
        .ahead = {(uintptr_t)(records + distance), (uintptr_t)lookahead_bytes(matrix->layout)},
        .stream_count = stream_count,
        .stream_bytes = (ptrdiff_t)matrix->panel_bytes * stride,
    };
    memset(sums, 0, tile.stream_count * sizeof *sums);
    packed_kernel(kernels_of(matrix), row_count)(&tile);
    for (int stream = 0; stream < tile.stream_count; stream++)
        apply_factors(matrix, first + stream * stride, row_count, sums[stream]);
}

void KERNEL(multiply_streams)(const PanelMatmul *matmul, int first, int stride, int row_count, int ahead_bytes) {
    alignas(CACHE_LINE) TileSums sums[STREAMS_MAX], up_sums[STREAMS_MAX];
    sum_streams(matmul->matrix, first, stride, matmul->operand, row_count, ahead_bytes, sums);
    if (matmul->up) sum_streams(matmul->up, first, stride, matmul->up_operand, row_count, ahead_bytes, up_sums);
    for (int panel = first, stream = 0; panel < matmul->matrix->panel_count; panel += stride, stream++)
        write_outputs(matmul, panel, 0, row_count, sums[stream], up_sums[stream]);
}

static float wide_subfactor(const uint8_t *subfactors, ptrdiff_t index, ptrdiff_t lane) {
    ptrdiff_t place = (index / 2 * PANEL + lane) * 2 + index % 2;
    return ((const int16_t *)subfactors)[place];
}

static void read_wide_integers(const Matrix *matrix, const uint8_t *wide, ptrdiff_t lane, float *values) {
    WeightLayout layout = matrix->layout;
    RecordMap map = record_map(widened(layout), PANEL);
    float unit = matrix->lookup ? matrix->lookup->unit : 1;
    for (ptrdiff_t group = 0, groups = layout.block / layout.group; group < groups; group++) {
        float scale = ((const float *)wide)[lane] * unit;
        float offset = layout.has_offset ? ((const float *)(wide + map.offsets))[lane] : 0;
        if (layout.subscale_bits) scale *= wide_subfactor(wide + map.subfactors, group, lane);
        if (layout.subscale_bits && layout.has_offset)
            offset *= wide_subfactor(wide + map.subfactors, groups + group, lane);
        for (ptrdiff_t column = group * layout.group; column < (group + 1) * layout.group; column++) {
            uint8_t code =
                wide[map.codes + (column / STEP_COLUMNS * PANEL + lane) * STEP_COLUMNS + column % STEP_COLUMNS];
            values[column] = scale * (float)(code - layout.code_zero) + offset;
        }
    }
}

void KERNEL(read_row)(const Matrix *matrix, int row, float *values) {
    alignas(CACHE_LINE) uint8_t wide[WIDE_BYTES];
    WeightLayout layout = matrix->layout;
    const uint8_t *record = panel_at(matrix, row / PANEL);
    ptrdiff_t lane = row % PANEL, record_bytes = record_map(layout, PANEL).size, block = block_columns(layout);
    for (ptrdiff_t column = 0; column < matrix->columns; column += block, record += record_bytes) {
        if (!layout.code_bits) {
            values[column] = float_format_read(layout.floats, record, lane);
            continue;
        }
        kernels_of(matrix)->widen(matrix, record, 1, wide);
        if (is_integer(layout))
            read_wide_integers(matrix, wide, lane, values + column);
        else
            for (ptrdiff_t i = 0; i < block; i++) values[column + i] = ((const float *)wide)[i * PANEL + lane];
    }
    if (!weight_has_factors(layout)) return;
    float factor = ((const float *)panel_factors(matrix, row / PANEL))[lane];
    for (int column = 0; column < matrix->columns; column++) values[column] *= factor;
}
