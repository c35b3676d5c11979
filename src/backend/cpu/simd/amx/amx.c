// A tile product cannot stop for a subscale, so each code is multiplied by its subscale beforehand. That takes two
// bytes, and so two products, whose sums join to the very integer that the other sets find for a block. Layouts with
// one level of scales would stop the tiles every few columns, and keep their AVX-512 kernels.
#include "backend/cpu/simd/amx/amx.h"

#include "backend/cpu/simd/kernels/unpack.h"

#include <pthread.h>

enum {
    AMX_ROWS = 16,
    AMX_ROWS_MIN = 16, // that repay the folding
    BLOCK = WEIGHT_BLOCK_MAX,
    QUARTER = 64, // the columns of one product
    QUARTERS = BLOCK / QUARTER,
    STEPS = BLOCK / STEP_COLUMNS,
    TILE_COUNT = 8,
};

extern const Kernels kernels_avx512;

// One block of a panel, as code * subscale = 256 * high + low.
typedef struct {
    Ints low[PANEL_VECTORS][STEPS], high[PANEL_VECTORS][STEPS];
} Folded;

// One block of AMX_ROWS rows. In the operand the rows are neither aligned nor evenly spaced.
typedef struct {
    Ints codes[QUARTERS][AMX_ROWS];
} RowTiles;

typedef struct {
    Ints low[PANEL_VECTORS][AMX_ROWS], high[PANEL_VECTORS][AMX_ROWS];
} Dots;

// The rows, and the block of them that is being added.
typedef struct {
    const uint8_t *operand; // the first row's record
    ptrdiff_t record_bytes, row_bytes;
    int row_count;
    float *sums;
} Band;

ALWAYS_INLINE const uint8_t *row_record(Band band, ptrdiff_t row) {
    return band.operand + (row - row % TILE_ROWS) * band.row_bytes + row % TILE_ROWS * band.record_bytes;
}

// The compiler does not know that tile instructions touch memory.
ALWAYS_INLINE void order_memory(const void *used) {
    __asm__ volatile("" : : "r"(used) : "memory");
}

static void fold(WeightLayout layout, const uint8_t *wide, Folded *folded) {
    const __mmask64 odd_bytes = 0xaaaaaaaaaaaaaaaa;
    RecordMap map = record_map(widened(layout), PANEL);
    __m512i zero = _mm512_set1_epi16((short)layout.code_zero);
    ptrdiff_t group_steps = layout.group / STEP_COLUMNS;
    for (ptrdiff_t group = 0, step = 0; step < STEPS; group++, step += group_steps) {
        EACH_VECTOR(v) {
            Ints pair = load_plane(wide + map.subfactors, group / 2, v), own = group % 2 ? pair >> 16 : pair & 0xffff;
            __m512i subscale = (__m512i)(own | own << 16);
            for (ptrdiff_t i = step; i < step + group_steps; i++) {
                Ints codes = load_plane(wide + map.codes, i, v);
                __m512i even = _mm512_mullo_epi16(_mm512_sub_epi16((__m512i)(codes & 0x00ff00ff), zero), subscale);
                __m512i odd =
                    _mm512_mullo_epi16(_mm512_sub_epi16(_mm512_srli_epi16((__m512i)codes, 8), zero), subscale);
                folded->low[v][i] = (Ints)_mm512_mask_blend_epi8(odd_bytes, even, _mm512_slli_epi16(odd, 8));
                folded->high[v][i] = (Ints)_mm512_mask_blend_epi8(odd_bytes, _mm512_srli_epi16(even, 8), odd);
            }
        }
    }
}

ALWAYS_INLINE void copy_row(Band band, ptrdiff_t row, RowTiles *tiles) {
    if (row >= band.row_count) return;
    const uint8_t *record = row_record(band, row);
    fetch((uintptr_t)(record + TILE_ROWS * band.record_bytes), BLOCK + CACHE_LINE);
    UNROLLED for (ptrdiff_t quarter = 0; quarter < QUARTERS; quarter++) tiles->codes[quarter][row % AMX_ROWS] =
        ints_load(record + quarter * QUARTER);
}

// As finish_block in tile.h. `pairs` of groups have suboffsets.
ALWAYS_INLINE void finish_row(Band band, ptrdiff_t row, const Dots *dots, const uint8_t *wide, ptrdiff_t pairs) {
    if (row < 0 || row >= band.row_count) return;
    const uint8_t *record = row_record(band, row);
    float scale;
    memcpy(&scale, record + BLOCK, sizeof scale);
    EACH_VECTOR(v) {
        Ints total = (dots->high[v][row % AMX_ROWS] << 8) + dots->low[v][row % AMX_ROWS], offset_total = ints_all(0);
        Vec part = vec_from_signed(total) * vec_from_bits(load_plane(wide, 0, v));
        UNROLLED for (ptrdiff_t pair = 0; pair < pairs; pair++) offset_total = pairs_dot(
            offset_total, load_plane(wide, 2 + pairs + pair, v), ints_load_all(record + BLOCK + 4 + pair * 4));
        if (pairs) part = vec_fma(vec_from_signed(offset_total), vec_from_bits(load_plane(wide, 1, v)), part);
        float *sum = band.sums + row * PANEL + v * LANES;
        vec_store(sum, vec_fma(part, vec_all(scale), vec_load(sum)));
    }
}

// Tiles 0 to 3 are the dots.
ALWAYS_INLINE void multiply_quarter(const RowTiles *rows, const Folded *folded, ptrdiff_t quarter) {
    ptrdiff_t step = quarter * (STEPS / QUARTERS);
    _tile_loadd(4, rows->codes[quarter], sizeof(Ints));
    _tile_loadd(5, &folded->low[0][step], sizeof(Ints));
    _tile_dpbsud(0, 4, 5);
    _tile_loadd(6, &folded->high[0][step], sizeof(Ints));
    _tile_dpbssd(1, 4, 6);
    _tile_loadd(7, &folded->low[1][step], sizeof(Ints));
    _tile_dpbsud(2, 4, 7);
    _tile_loadd(5, &folded->high[1][step], sizeof(Ints));
    _tile_dpbssd(3, 4, 5);
}

// While the tiles multiply some rows, the vectors finish those before them and copy those after them.
ALWAYS_INLINE void add_block(Band band, const Folded *folded, const uint8_t *wide, ptrdiff_t pairs) {
    RowTiles tiles[2];
    Dots dots;
    ptrdiff_t first = 0;
    for (ptrdiff_t row = 0; row < AMX_ROWS; row++) copy_row(band, row, &tiles[0]);
    for (; first < band.row_count; first += AMX_ROWS) {
        const RowTiles *now = &tiles[first / AMX_ROWS % 2];
        order_memory(now);
        order_memory(folded);
        _tile_zero(0);
        _tile_zero(1);
        _tile_zero(2);
        _tile_zero(3);
        for (ptrdiff_t quarter = 0, row = first; quarter < QUARTERS; quarter++) {
            multiply_quarter(now, folded, quarter);
            UNROLLED for (int i = 0; i < AMX_ROWS / QUARTERS; i++, row++) {
                copy_row(band, row + AMX_ROWS, &tiles[1 - first / AMX_ROWS % 2]);
                finish_row(band, row - AMX_ROWS, &dots, wide, pairs);
            }
        }
        order_memory(&dots);
        _tile_stored(0, dots.low[0], sizeof(Ints));
        _tile_stored(1, dots.high[0], sizeof(Ints));
        _tile_stored(2, dots.low[1], sizeof(Ints));
        _tile_stored(3, dots.high[1], sizeof(Ints));
        order_memory(&dots);
    }
    for (ptrdiff_t row = first - AMX_ROWS; row < band.row_count; row++) finish_row(band, row, &dots, wide, pairs);
}

static void sum_panel(const Matrix *matrix, int panel, const uint8_t *operand, int first_row, int row_count,
                      float *sums) {
    WeightLayout layout = matrix->layout;
    if (!layout.subscale_bits) {
        KERNEL(sum_panel)(matrix, panel, operand, first_row, row_count, sums);
        return;
    }
    alignas(CACHE_LINE) uint8_t wide[2 * PLANE_BYTES + SUBFACTOR_BYTES_MAX + BLOCK * PANEL];
    Folded folded;
    ptrdiff_t record_bytes = record_map(layout, PANEL).size, row_bytes = operand_row_bytes(matrix);
    Band band = {operand + first_row * row_bytes, operand_record_bytes(layout), row_bytes, row_count, sums};
    const uint8_t *record = panel_at(matrix, panel);
    memset(sums, 0, (size_t)row_count * PANEL * sizeof *sums);
    for (int column = 0; column < matrix->columns; column += BLOCK) {
        KERNEL(widen)(matrix, record, wide);
        record += record_bytes;
        fetch((uintptr_t)record, record_bytes);
        fold(layout, wide, &folded);
        if (!layout.has_offset)
            add_block(band, &folded, wide, 0);
        else if (layout.group == UNIT_COLUMNS)
            add_block(band, &folded, wide, BLOCK / UNIT_COLUMNS / 2);
        else
            add_block(band, &folded, wide, BLOCK / WEIGHT_GROUP_MIN / 2);
        band.operand += TILE_ROWS * band.record_bytes;
    }
}

typedef struct {
    uint8_t palette, reserved[15];
    uint16_t row_bytes[16];
    uint8_t rows[16];
} TileShapes;

static TileShapes shapes = {.palette = 1};
static Kernels kernels;

// The tiles are given back each time, so that the system need not save them when it switches threads.
static void multiply(const PanelMatmul *matmul, int panel, int first_row, int row_count) {
    if (row_count < AMX_ROWS_MIN) {
        KERNEL(multiply)(matmul, panel, first_row, row_count);
        return;
    }
    _tile_loadconfig(&shapes);
    KERNEL(multiply_by)(sum_panel, matmul, panel, first_row, row_count);
    _tile_release();
}

static void make_kernels(void) {
    for (int tile = 0; tile < TILE_COUNT; tile++) {
        shapes.row_bytes[tile] = sizeof(Ints);
        shapes.rows[tile] = AMX_ROWS;
    }
    order_memory(&shapes);
    kernels = kernels_avx512;
    kernels.name = "amx";
    kernels.title = "AMX";
    kernels.multiply = multiply;
}

const Kernels *amx_kernels(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, make_kernels);
    return &kernels;
}
