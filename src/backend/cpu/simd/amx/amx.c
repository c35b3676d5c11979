// A tile product cannot stop for a subscale, so each code is multiplied by its subscale beforehand. That takes two
// bytes, and so two products, whose sums join to the very integer that the other sets find for a block. Layouts with
// one level of scales would stop the tiles every few columns, and keep their AVX-512 kernels.
#include "backend/cpu/simd/amx/amx.h"

#include "backend/cpu/simd/kernels/unpack.h"

#include <pthread.h>

enum {
    ROWS_MIN = 16,            // that repay the folding
    BAND_BYTES = 1792 * 1024, // of the operand, which stay in a core's 2 MiB of L2 cache from one panel to the next
    BLOCK = WEIGHT_BLOCK_MAX,
    QUARTER = 64, // the columns of one product
    QUARTERS = BLOCK / QUARTER,
    STEPS = BLOCK / STEP_COLUMNS,
    TILE_COUNT = 8,
    DOT_TILES = 2 * PANEL_VECTORS,
    PRODUCTS = QUARTERS * DOT_TILES, // for one block of one bundle
};

extern const Kernels kernels_avx512;

// One block of a panel, as code * subscale = (high << shift) + low. High is signed unless the layout has offsets.
typedef struct {
    Ints low[PANEL_VECTORS][STEPS], high[PANEL_VECTORS][STEPS];
    Vec scales[PANEL_VECTORS], offsets[PANEL_VECTORS];
    uint8_t subfactors[SUBFACTOR_BYTES_MAX]; // widened
} Folded;

typedef struct {
    Ints low[PANEL_VECTORS][BUNDLE_ROWS], high[PANEL_VECTORS][BUNDLE_ROWS];
} Dots;

// The rows, and the block of them that is being added.
typedef struct {
    const uint8_t *codes; // of the first bundle
    ptrdiff_t bundle_bytes, bundle_count;
    float *sums;
    Lookahead ahead; // the next block of the panel; moves on once a quarter
} Band;

// Where neither factor has a sign, the subscale is split so that a code times either part fits a byte.
ALWAYS_INLINE int high_shift(WeightLayout layout) {
    return layout.has_offset ? 8 - layout.code_bits : 8;
}

// `subscales` has its value in both halves of each lane.
ALWAYS_INLINE void fold_step(WeightLayout layout, Ints codes, Ints subscales, Ints *low, Ints *high) {
    if (layout.has_offset) {
        Ints low_part = subscales & ((1U << high_shift(layout)) - 1) * 0x00010001;
        *low = (Ints)_mm512_mullo_epi16((__m512i)codes, (__m512i)low_part);
        *high = (Ints)_mm512_mullo_epi16((__m512i)codes, _mm512_srli_epi16((__m512i)subscales, high_shift(layout)));
        return;
    }
    const __mmask64 odd_bytes = 0xaaaaaaaaaaaaaaaa;
    __m512i zero = _mm512_set1_epi16((short)layout.code_zero);
    __m512i even = _mm512_mullo_epi16(_mm512_sub_epi16((__m512i)(codes & 0x00ff00ff), zero), (__m512i)subscales);
    __m512i odd = _mm512_mullo_epi16(_mm512_sub_epi16(_mm512_srli_epi16((__m512i)codes, 8), zero), (__m512i)subscales);
    *low = (Ints)_mm512_mask_blend_epi8(odd_bytes, even, _mm512_slli_epi16(odd, 8));
    *high = (Ints)_mm512_mask_blend_epi8(odd_bytes, _mm512_srli_epi16(even, 8), odd);
}

ALWAYS_INLINE void fold(WeightLayout layout, const CodeTable *lookup, const uint8_t *restrict record,
                        Folded *restrict folded) {
    const RecordMap map = record_map(layout, PANEL);
    const int group_steps = layout.group / STEP_COLUMNS;
    widen_subfactors(layout, record, folded->subfactors);
#pragma GCC unroll 1
    for (ptrdiff_t v = 0; v < PANEL_VECTORS; v++) {
        folded->scales[v] = load_scales(layout.floats, record, v);
        if (layout.has_offset) folded->offsets[v] = load_scales(layout.floats, record + map.offsets, v);
#pragma GCC unroll 1
        for (ptrdiff_t index = 0; index < block_units(layout); index++) {
            Unit unit = unit_at(layout, map, record, index, v);
            UNROLLED for (int step = 0; step < UNIT_STEPS; step++) {
                size_t group = (size_t)index * (size_t)(UNIT_STEPS / group_steps) + (size_t)(step / group_steps);
                Ints own = load_plane(folded->subfactors, (ptrdiff_t)(group / 2), v) >> group % 2 * 16 & 0xffff;
                ptrdiff_t place = index * UNIT_STEPS + step;
                fold_step(layout, unpack_step(layout, lookup, &unit, step), own | own << 16, &folded->low[v][place],
                          &folded->high[v][place]);
            }
        }
    }
}

// The compiler does not know that tile instructions touch memory.
ALWAYS_INLINE void order_memory(const void *used) {
    __asm__ volatile("" : : "r"(used) : "memory");
}

// What finish_row needs of one vector of outputs, in registers.
typedef struct {
    Vec scales, offsets;
    Ints suboffsets[BLOCK / WEIGHT_GROUP_MIN / 2];
} Factors;

ALWAYS_INLINE int offset_pairs(WeightLayout layout) {
    return layout.has_offset ? BLOCK / layout.group / 2 : 0;
}

// As finish_block in tile.h, for one row and one vector of outputs.
ALWAYS_INLINE void finish_row(WeightLayout layout, Ints low, Ints high, const Factors *factors, const uint8_t *summary,
                              float *sums) {
    Vec part = vec_from_signed((high << high_shift(layout)) + low) * factors->scales;
    if (layout.has_offset) {
        Ints total = (Ints)_mm512_madd_epi16((__m512i)factors->suboffsets[0], (__m512i)ints_load_all(summary + 4));
        UNROLLED for (ptrdiff_t pair = 1; pair < offset_pairs(layout); pair++) total =
            pairs_dot(total, factors->suboffsets[pair], ints_load_all(summary + 4 + pair * 4));
        part = vec_fma(vec_from_signed(total), factors->offsets, part);
    }
    vec_store(sums, vec_fma(part, vec_from_bits(ints_load_all(summary)), vec_load(sums)));
}

// A bundle whose dots are in memory. It is finished a row at a time, between the products of a later one.
typedef struct {
    const Dots *dots; // NULL if there is none yet
    const uint8_t *summaries;
    float *sums;
} Pending;

ALWAYS_INLINE void finish_pending(WeightLayout layout, Pending pending, const Factors *factors, ptrdiff_t row) {
    if (!pending.dots) return;
    EACH_VECTOR(v) {
        finish_row(layout, pending.dots->low[v][row], pending.dots->high[v][row], &factors[v],
                   pending.summaries + row * summary_bytes(layout), pending.sums + row * PANEL + v * LANES);
    }
    order_memory(pending.dots);
}

ALWAYS_INLINE Pending pending_bundle(Band band, const Dots *dots, ptrdiff_t bundle) {
    if (bundle < 0) return (Pending){0};
    return (Pending){&dots[bundle % 2], band.codes + bundle * band.bundle_bytes + (ptrdiff_t)BUNDLE_ROWS * BLOCK,
                     band.sums + bundle * BUNDLE_ROWS * PANEL};
}

// Tiles 0 to 3 are the dots, 4 and 5 the rows in turn, and 6 and 7 the weights. Tiles are named by literals, hence the
// macros. A tile of dots is stored only just before its next use, when its last product is long done. The rows are
// loaded with the hint that they are read once, which leaves the folded weights in the L1 cache.
#define PRODUCT(dot, rows, weights, half, v, is_signed)                                                                \
    do {                                                                                                               \
        _tile_loadd(weights, &folded->half[v][quarter * (STEPS / QUARTERS)], sizeof(Ints));                            \
        if (quarter == 0 && earlier) _tile_stored(dot, earlier->half[v], sizeof(Ints));                                \
        if (quarter == 0) _tile_zero(dot);                                                                             \
        if (is_signed)                                                                                                 \
            _tile_dpbssd(dot, rows, weights);                                                                          \
        else                                                                                                           \
            _tile_dpbsud(dot, rows, weights);                                                                          \
        finish_pending(layout, pending, factors, quarter * DOT_TILES + (dot));                                         \
    } while (0)

#define MULTIPLY_QUARTER(index, rows)                                                                                  \
    do {                                                                                                               \
        const ptrdiff_t quarter = (index);                                                                             \
        _tile_stream_loadd(rows, codes + quarter * QUARTER, BLOCK);                                                    \
        PRODUCT(0, rows, 6, low, 0, false);                                                                            \
        PRODUCT(1, rows, 7, high, 0, !layout.has_offset);                                                              \
        fetch_any(band.ahead.address, band.ahead.stride);                                                              \
        band.ahead.address += band.ahead.stride;                                                                       \
        PRODUCT(2, rows, 6, low, 1, false);                                                                            \
        PRODUCT(3, rows, 7, high, 1, !layout.has_offset);                                                              \
    } while (0)

// While the tiles multiply a bundle, the dots of the one before go to memory, and the vectors finish the one before
// that.
ALWAYS_INLINE void add_block(WeightLayout layout, Band band, const Folded *folded) {
    _Static_assert(PRODUCTS == (int)BUNDLE_ROWS, "a row is finished after each product");
    Dots dots[2];
    Factors factors[PANEL_VECTORS];
    EACH_VECTOR(v) {
        factors[v].scales = folded->scales[v];
        if (layout.has_offset) factors[v].offsets = folded->offsets[v];
        UNROLLED for (ptrdiff_t pair = 0; pair < offset_pairs(layout); pair++) factors[v].suboffsets[pair] =
            load_plane(folded->subfactors, offset_pairs(layout) + pair, v);
    }
    order_memory(folded);
    for (ptrdiff_t bundle = 0; bundle < band.bundle_count; bundle++) {
        const uint8_t *codes = band.codes + bundle * band.bundle_bytes;
        Dots *earlier = bundle ? &dots[(bundle - 1) % 2] : NULL;
        Pending pending = pending_bundle(band, dots, bundle - 2);
        order_memory(dots);
        fetch_near((uintptr_t)(codes + BUNDLE_ROWS * BLOCK), BUNDLE_ROWS * summary_bytes(layout));
        MULTIPLY_QUARTER(0, 5);
        MULTIPLY_QUARTER(1, 4);
        MULTIPLY_QUARTER(2, 5);
        MULTIPLY_QUARTER(3, 4);
    }
    Dots *last = &dots[(band.bundle_count - 1) % 2];
    _tile_stored(0, last->low[0], sizeof(Ints));
    _tile_stored(1, last->high[0], sizeof(Ints));
    _tile_stored(2, last->low[1], sizeof(Ints));
    _tile_stored(3, last->high[1], sizeof(Ints));
    order_memory(dots);
    for (ptrdiff_t bundle = band.bundle_count - 2; bundle < band.bundle_count; bundle++)
        for (ptrdiff_t row = 0; row < BUNDLE_ROWS; row++)
            finish_pending(layout, pending_bundle(band, dots, bundle), factors, row);
}

// Without offsets, only a layout's groups matter to add_block.
static void add_signed_block(int group, Band band, const Folded *folded) {
    if (group == UNIT_COLUMNS)
        add_block((WeightLayout){TWO_LEVELS(UNIT_COLUMNS, 8)}, band, folded);
    else
        add_block((WeightLayout){TWO_LEVELS(WEIGHT_GROUP_MIN, 8)}, band, folded);
}

ALWAYS_INLINE void fold_and_add(WeightLayout layout, const CodeTable *lookup, const uint8_t *record, Band band) {
    if (!layout.subscale_bits) return;
    Folded folded;
    fold(layout, lookup, record, &folded);
    if (layout.has_offset)
        add_block(layout, band, &folded);
    else
        add_signed_block(layout.group, band, &folded);
}

#define DEFINE_KERNEL(name, few, whole, wide, ...)                                                                     \
    static void name##_block(const CodeTable *lookup, const uint8_t *record, Band band) {                              \
        fold_and_add((WeightLayout){__VA_ARGS__}, lookup, record, band);                                               \
    }
#define LIST_KERNEL(name, ...) name##_block,

EACH_LAYOUT(DEFINE_KERNEL)

// The last bundle may have more rows than are left. The operand and the sums have room for those, and nobody reads
// them.
static void sum_panel(const Matrix *matrix, int panel, const uint8_t *operand, int first_row, int row_count,
                      float *sums) {
    static void (*const block_kernels[])(const CodeTable *, const uint8_t *, Band) = {EACH_LAYOUT(LIST_KERNEL)};
    WeightLayout layout = matrix->layout;
    if (!layout.subscale_bits) {
        KERNEL(sum_panel)(matrix, panel, operand, first_row, row_count, sums);
        return;
    }
    ptrdiff_t record_bytes = record_map(layout, PANEL).size, bundles = CEIL_DIV(row_count, BUNDLE_ROWS);
    Band band = {operand + first_row * operand_row_bytes(matrix),
                 BUNDLE_ROWS * operand_row_bytes(matrix),
                 bundles,
                 sums,
                 {.stride = (uintptr_t)CEIL_DIV(record_bytes, bundles * QUARTERS)}};
    const uint8_t *record = panel_at(matrix, panel);
    memset(sums, 0, (size_t)bundles * BUNDLE_ROWS * PANEL * sizeof *sums);
    for (int column = 0; column < matrix->columns; column += BLOCK, record += record_bytes) {
        band.ahead.address = (uintptr_t)(record + record_bytes);
        block_kernels[matrix->layout_index](matrix->lookup, record, band);
        band.codes += BUNDLE_ROWS * operand_record_bytes(layout);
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
    if (row_count < ROWS_MIN) {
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
        shapes.rows[tile] = BUNDLE_ROWS;
    }
    order_memory(&shapes);
    kernels = kernels_avx512;
    kernels.name = "amx";
    kernels.title = "AMX";
    kernels.band_bytes = BAND_BYTES;
    kernels.multiply = multiply;
}

const Kernels *amx_kernels(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, make_kernels);
    return &kernels;
}
