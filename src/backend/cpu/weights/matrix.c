#include "backend/cpu/weights/matrix.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>

// Keeps row and column numbers, and their matmuls with small factors, inside an int.
enum { DIMENSION_MAX = 1 << 24 };

#define LAYOUT(name, few, whole, wide, ...) {__VA_ARGS__},
static const WeightLayout layouts[] = {EACH_LAYOUT(LAYOUT)};
#undef LAYOUT

static bool holds(WeightLayout layout, WeightLayout wanted) {
    if (stored_bits(layout) != wanted.code_bits) return false;
    if (!layout.code_bits) return layout.floats == wanted.floats;
    return layout.codebook == wanted.codebook && (layout.codebook || layout.code_zero == wanted.code_zero) &&
           layout.group == wanted.group && layout.block == wanted.block &&
           layout.subscale_bits == wanted.subscale_bits && layout.has_offset == wanted.has_offset &&
           (is_affine(layout) ? wanted.floats <= FLOAT_BF16 : layout.floats == wanted.floats);
}

static CodeTable lookups[CODEBOOK_COUNT];

static void fill_lookup(WeightLayout layout) {
    const CodebookTable *table = codebook_table(layout.codebook);
    CodeTable *lookup = &lookups[layout.codebook];
    lookup->unit = table->unit;
    for (size_t code = 0; code < COUNT_OF(lookup->levels); code++)
        lookup->levels[code] = (uint8_t)(table->levels[code] + layout.code_zero);
    for (int entry = 0; table->grid && entry < 1 << table->entry_bits; entry++) {
        for (int i = 0; i < table->entry_codes; i++)
            lookup->grid[entry] |= (uint32_t)codebook_entry_code(table, entry, i) << (i % 4 * 8 + i / 4 * 4);
        uint32_t upper_half = lookup->grid[entry] & 0xffff0000;
        if (entry < FOLDED_ENTRIES_MAX)
            lookup->folded_grid[entry] =
                (uint16_t)(lookup->grid[entry] | upper_half >> fold_shift(grid_shape(layout.codebook)));
        if (table->signs >= SIGNS_PER_BYTE)
            lookup->grid[entry | 1 << ENTRY_SIGN_BIT] = lookup->grid[entry] | 0x88888888;
    }
}

static void fill_lookups(void) {
    for (size_t i = 0; i < COUNT_OF(layouts); i++)
        if (codebook_has_table(layouts[i].codebook)) fill_lookup(layouts[i]);
}

bool matrix_describe(const Tensor *tensor, int panel_outputs, Matrix *matrix, Error *error) {
    size_t index = 0;
    while (index < COUNT_OF(layouts) && !holds(layouts[index], tensor->layout)) index++;
    if (index == COUNT_OF(layouts))
        return FAIL(error, STATUS_UNSUPPORTED, "%s: the CPU has no kernel for %d-bit codes in groups of %d",
                    tensor->name, tensor->layout.code_bits, tensor->layout.group);
    WeightLayout layout = layouts[index];
    layout.floats = tensor->layout.floats;
    if (tensor->rows < 1 || tensor->rows > DIMENSION_MAX || tensor->columns < 1 || tensor->columns > DIMENSION_MAX ||
        tensor->columns % weight_column_multiple(tensor->type, tensor->layout))
        return FAIL(error, STATUS_UNSUPPORTED,
                    "%s is %lld by %lld, but a matrix has 1 to %d rows and columns, in whole blocks", tensor->name,
                    (long long)tensor->rows, (long long)tensor->columns, DIMENSION_MAX);

    *matrix = (Matrix){
        .layout = layout,
        .layout_index = (int)index,
        .outputs = (int)tensor->rows,
        .columns = (int)tensor->columns,
        .panel_outputs = panel_outputs,
        .panel_count = (int)CEIL_DIV(tensor->rows, panel_outputs),
        .panel_bytes = (size_t)(tensor->columns / block_columns(layout) * record_map(layout, panel_outputs).size),
    };
    if (weight_has_factors(layout)) matrix->panel_bytes += (size_t)panel_outputs * sizeof(float);
    if (codebook_has_table(layout.codebook)) {
        static pthread_once_t once = PTHREAD_ONCE_INIT;
        pthread_once(&once, fill_lookups);
        matrix->lookup = &lookups[layout.codebook];
    }
    return true;
}

typedef struct {
    const Tensor *tensor;
    const Matrix *matrix;
    atomic_bool failed;
    Error *error; // set by the first to fail
} Repack;

static void pack_panels(void *context, __attribute__((unused)) int thread, int begin, int end) {
    Repack *repack = context;
    Error error;
    if (atomic_load(&repack->failed) || matrix_pack(repack->matrix, repack->tensor, begin, end, &error)) return;
    if (!atomic_exchange(&repack->failed, true)) *repack->error = error;
}

Matrix *matrix_repack(const Tensor *tensor, int panel_outputs, Region *region, Pool *pool, Error *error) {
    Matrix *matrix = region_alloc(region, sizeof *matrix, error);
    if (!matrix || !matrix_describe(tensor, panel_outputs, matrix, error)) return NULL;
    matrix->panels = region_alloc(region, (size_t)matrix->panel_count * matrix->panel_bytes, error);
    if (!matrix->panels) return NULL;
    Tensor held = *tensor;
    void *bytes;
    if (!tensor_hold(&held, &bytes, error)) return NULL;
    Repack repack = {.tensor = &held, .matrix = matrix, .error = error};
    pool_run(pool, matrix->panel_count, pack_panels, &repack);
    free(bytes);
    return atomic_load(&repack.failed) ? NULL : matrix;
}
