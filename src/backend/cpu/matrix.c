#include "backend/cpu/matrix.h"

#include "base/half.h"

#include <stdatomic.h>

// Keeps row and column numbers, and their products with small factors, inside an int.
enum { DIMENSION_MAX = 1 << 24 };

// Codes that a thread stages at once: they should stay in its cache.
#define STAGED_WEIGHTS (128 * KIB)

static int find_layout(WeightLayout wanted) {
#define LAYOUT(name, ...) {__VA_ARGS__},
    static const WeightLayout layouts[] = {EACH_LAYOUT(LAYOUT)};
#undef LAYOUT
    for (int i = 0; i < (int)COUNT_OF(layouts); i++) {
        WeightLayout layout = layouts[i];
        if (layout.code_bits != wanted.code_bits) continue;
        if (!layout.code_bits && layout.floats == wanted.floats) return i;
        if (layout.code_bits && float_format_size(wanted.floats) == 2 && !wanted.codebook &&
            layout.code_zero == wanted.code_zero && layout.group == wanted.group && layout.block == wanted.block &&
            layout.subscale_bits == wanted.subscale_bits && layout.has_offset == wanted.has_offset)
            return i;
    }
    return -1;
}

static uint8_t *panel_of_row(const Matrix *matrix, int row) {
    return matrix->panels + (size_t)(row / matrix->panel_outputs) * matrix->panel_bytes;
}

static ptrdiff_t subscale_index(const Matrix *matrix, ptrdiff_t group, ptrdiff_t lane) {
    return (group / 2 * matrix->panel_outputs + lane) * 2 + group % 2;
}

static void pack_floats(const Matrix *matrix, const TensorRows *staged, ptrdiff_t staged_row, int row) {
    ptrdiff_t width = matrix->panel_outputs, lane = row % width, columns = matrix->columns;
    if (matrix->layout.floats == FLOAT_F32) {
        const uint32_t *from = (const uint32_t *)staged->floats + staged_row * columns;
        uint32_t *to = (uint32_t *)panel_of_row(matrix, row) + lane;
        for (ptrdiff_t column = 0; column < columns; column++) to[column * width] = from[column];
    } else {
        const uint16_t *from = (const uint16_t *)staged->floats + staged_row * columns;
        uint16_t *to = (uint16_t *)panel_of_row(matrix, row) + lane;
        for (ptrdiff_t column = 0; column < columns; column++) to[column * width] = from[column];
    }
}

ALWAYS_INLINE void pack_units(int bits, const uint8_t *codes, int unit_count, uint32_t *words, ptrdiff_t width) {
    for (int unit = 0; unit < unit_count; unit++, codes += UNIT_COLUMNS) {
#pragma GCC unroll 8
        for (int word = 0; word < bits; word++, words += width) {
            uint32_t packed = 0;
#pragma GCC unroll 8
            for (int step = 0; step < UNIT_STEPS; step++) {
                uint32_t four;
                memcpy(&four, codes + (ptrdiff_t)step * STEP_COLUMNS, sizeof four);
                CodePiece piece = code_piece(bits, step, word);
                packed |= (four & piece.mask) << piece.shift;
            }
            *words = packed;
        }
    }
}

static void pack_codes(WeightLayout layout, const uint8_t *codes, uint32_t *words, ptrdiff_t width) {
    int unit_count = layout.block / UNIT_COLUMNS;
    switch (layout.code_bits) { // a constant width folds the pieces away
    case 4: pack_units(4, codes, unit_count, words, width); break;
    case 5: pack_units(5, codes, unit_count, words, width); break;
    case 6: pack_units(6, codes, unit_count, words, width); break;
    default: pack_units(8, codes, unit_count, words, width); break;
    }
}

static void pack_quantized(const Matrix *matrix, const TensorRows *staged, ptrdiff_t staged_row, int row) {
    WeightLayout layout = matrix->layout;
    RecordMap map = record_map(layout, matrix->panel_outputs);
    ptrdiff_t lane = row % matrix->panel_outputs, blocks = matrix->columns / layout.block;
    ptrdiff_t groups = layout.subscale_bits ? layout.block / layout.group : 0;
    uint8_t *record = panel_of_row(matrix, row);
    for (ptrdiff_t block = staged_row * blocks; block < (staged_row + 1) * blocks; block++, record += map.size) {
        ((uint16_t *)record)[lane] = ((const uint16_t *)staged->scales)[block];
        if (layout.has_offset) ((uint16_t *)(record + map.offsets))[lane] = ((const uint16_t *)staged->offsets)[block];
        for (ptrdiff_t group = 0; group < groups; group += 2) {
            ptrdiff_t to = subscale_index(matrix, group, lane), from = block * groups + group;
            memcpy(record + map.subscales + to, staged->subscales + from, 2);
            if (layout.has_offset) memcpy(record + map.suboffsets + to, staged->suboffsets + from, 2);
        }
        pack_codes(layout, staged->codes + block * layout.block, (uint32_t *)(record + map.codes) + lane,
                   matrix->panel_outputs);
    }
}

typedef struct {
    const Tensor *tensor;
    const Matrix *matrix;
    atomic_bool failed;
    Error *error; // set by the first to fail
} Repack;

static bool pack_rows(const Repack *repack, int begin, int end, Error *error) {
    const Matrix *matrix = repack->matrix;
    int capacity = MIN((int)CEIL_DIV(STAGED_WEIGHTS, (size_t)matrix->columns), end - begin);
    TensorRows staged;
    if (!tensor_rows_create(&staged, repack->tensor, capacity, error)) return false;
    bool ok = true;
    for (int first = begin; ok && first < end; first += capacity) {
        int count = MIN(capacity, end - first);
        ok = tensor_read_rows(repack->tensor, first, count, &staged, error);
        for (int i = 0; ok && i < count; i++)
            (matrix->layout.code_bits ? pack_quantized : pack_floats)(matrix, &staged, i, first + i);
    }
    tensor_rows_destroy(&staged);
    return ok;
}

static void pack_panels(void *context, __attribute__((unused)) int thread, int begin, int end) {
    Repack *repack = context;
    int width = repack->matrix->panel_outputs;
    Error error;
    if (atomic_load(&repack->failed)) return;
    if (pack_rows(repack, begin * width, MIN(end * width, repack->matrix->outputs), &error)) return;
    if (!atomic_exchange(&repack->failed, true)) *repack->error = error;
}

Matrix *matrix_repack(const Tensor *tensor, int panel_outputs, Region *region, Pool *pool, Error *error) {
    WeightLayout layout = tensor->layout;
    int layout_index = find_layout(layout);
    if (layout_index < 0)
        return FAIL_NULL(error, STATUS_UNSUPPORTED, "%s: the CPU has no kernel for %d-bit codes in groups of %d",
                         tensor->name, layout.code_bits, layout.group);
    if (tensor->rows < 1 || tensor->rows > DIMENSION_MAX || tensor->columns < 1 || tensor->columns > DIMENSION_MAX ||
        tensor->columns % block_columns(layout))
        return FAIL_NULL(error, STATUS_UNSUPPORTED,
                         "%s is %lld by %lld, but a matrix has 1 to %d rows and columns, in whole blocks", tensor->name,
                         (long long)tensor->rows, (long long)tensor->columns, DIMENSION_MAX);

    Matrix *matrix = region_alloc(region, sizeof *matrix, error);
    if (!matrix) return NULL;
    *matrix = (Matrix){
        .layout = layout,
        .layout_index = layout_index,
        .outputs = (int)tensor->rows,
        .columns = (int)tensor->columns,
        .panel_outputs = panel_outputs,
        .panel_count = (int)CEIL_DIV(tensor->rows, panel_outputs),
        .panel_bytes = (size_t)(tensor->columns / block_columns(layout) * record_map(layout, panel_outputs).size),
    };
    matrix->panels = region_alloc(region, (size_t)matrix->panel_count * matrix->panel_bytes, error);
    if (!matrix->panels) return NULL;
    Repack repack = {.tensor = tensor, .matrix = matrix, .error = error};
    pool_run(pool, matrix->panel_count, pack_panels, &repack);
    return atomic_load(&repack.failed) ? NULL : matrix;
}

static float read_float(FloatFormat format, const void *floats, ptrdiff_t index) {
    if (format == FLOAT_F32) return ((const float *)floats)[index];
    uint16_t bits = ((const uint16_t *)floats)[index];
    return format == FLOAT_F16 ? float_from_f16(bits) : float_from_bf16(bits);
}

static uint32_t read_step(int bits, const uint32_t *words, ptrdiff_t width, int step) {
    uint32_t four = 0;
    for (int word = 0; word < bits; word++) {
        CodePiece piece = code_piece(bits, step, word);
        four |= words[word * width] >> piece.shift & piece.mask;
    }
    return four;
}

static void read_block(const Matrix *matrix, const uint8_t *record, ptrdiff_t lane, float *values) {
    WeightLayout layout = matrix->layout;
    ptrdiff_t width = matrix->panel_outputs;
    RecordMap map = record_map(layout, width);
    for (int column = 0; column < layout.block; column += STEP_COLUMNS) {
        float scale = read_float(layout.floats, record, lane);
        float offset = layout.has_offset ? read_float(layout.floats, record + map.offsets, lane) : 0;
        if (layout.subscale_bits) {
            ptrdiff_t index = subscale_index(matrix, column / layout.group, lane);
            scale *= (float)(int8_t)record[map.subscales + index];
            if (layout.has_offset) offset *= (float)record[map.suboffsets + index];
        }
        const uint32_t *words = (const uint32_t *)(record + map.codes) + lane;
        words += width * layout.code_bits * (column / UNIT_COLUMNS);
        uint32_t four = read_step(layout.code_bits, words, width, column / STEP_COLUMNS % UNIT_STEPS);
        for (int i = 0; i < STEP_COLUMNS; i++, four >>= 8)
            values[column + i] = scale * (float)((int)(four & 0xff) - layout.code_zero) + offset;
    }
}

void matrix_read_row(const Matrix *matrix, int row, float *values) {
    WeightLayout layout = matrix->layout;
    const uint8_t *record = panel_of_row(matrix, row);
    ptrdiff_t lane = row % matrix->panel_outputs, record_bytes = record_map(layout, matrix->panel_outputs).size;
    for (int column = 0; column < matrix->columns; column += block_columns(layout), record += record_bytes) {
        if (layout.code_bits)
            read_block(matrix, record, lane, values + column);
        else
            values[column] = read_float(layout.floats, record, lane);
    }
}
