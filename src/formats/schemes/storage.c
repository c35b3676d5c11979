#include "formats/schemes/storage.h"

enum { WORD_BITS = 32, WINDOW_BYTES = 8192, AWQ_RUN = 32 };

bool storage_is_alike(Storage a, Storage b) {
    return a.kind == b.kind && a.floats == b.floats && a.block_rows == b.block_rows &&
           a.block_columns == b.block_columns && a.has_zeros == b.has_zeros && a.zero_bias == b.zero_bias &&
           a.stored_rows == b.stored_rows && a.skipped_rows == b.skipped_rows;
}

static size_t grid_columns(const Tensor *tensor) {
    return (size_t)CEIL_DIV(tensor->columns, tensor->storage.block_columns);
}

// The bytes of scales and of zero points that cover the first `rows` stored rows.
static void measure_grid(const Tensor *tensor, int64_t rows, size_t *scale_bytes, size_t *zero_bytes) {
    const Storage *storage = &tensor->storage;
    size_t grid_rows = (size_t)CEIL_DIV(rows, storage->block_rows), columns = grid_columns(tensor);
    size_t words = CEIL_DIV(grid_rows * (size_t)tensor->layout.code_bits, WORD_BITS);
    *scale_bytes = grid_rows * columns * float_format_size(storage->floats);
    *zero_bytes = columns * (storage->kind == STORAGE_SIGNED ? grid_rows : words * sizeof(uint32_t));
}

int storage_extents(const Tensor *tensor, TensorExtent extents[TENSOR_EXTENTS_MAX]) {
    const Storage *storage = &tensor->storage;
    bool is_transposed = storage_is_transposed(*storage);
    size_t count = (size_t)((is_transposed ? storage->stored_rows : tensor->rows) * tensor->columns);
    extents[0] = (TensorExtent){tensor->data, weight_packed_bytes(tensor->type, tensor->layout, count)};
    extents[1].at = tensor->scales;
    extents[2].at = tensor->offsets;
    measure_grid(tensor, is_transposed ? storage->stored_rows : storage->skipped_rows + tensor->rows, &extents[1].size,
                 &extents[2].size);
    return storage->has_zeros ? 3 : 2;
}

// The scales and zero points move on by whole blocks and whole words, and `skipped_rows` has the rest.
void storage_skip_rows(Tensor *view, int64_t count) {
    Storage *storage = &view->storage;
    storage->skipped_rows += count;
    if (storage_is_transposed(*storage)) return;
    int64_t band = storage->block_rows * (storage->has_zeros && storage->kind == STORAGE_PACKED ? WORD_BITS : 1);
    size_t scale_bytes, zero_bytes;
    measure_grid(view, storage->skipped_rows / band * band, &scale_bytes, &zero_bytes);
    storage->skipped_rows %= band;
    view->data.offset += weight_packed_bytes(view->type, view->layout, (size_t)(count * view->columns));
    view->scales.offset += scale_bytes;
    view->offsets.offset += zero_bytes;
}

static inline uint32_t word_at(const uint8_t *words, size_t index) {
    uint32_t word;
    memcpy(&word, words + index * sizeof word, sizeof word);
    return word;
}

static inline unsigned awq_nibble(size_t row) {
    return (unsigned)(row % 8 / 2 + row % 2 * 4);
}

// Gathers each row's words into the stream that the other kinds store.
static void gather_gptq_words(const Tensor *tensor, size_t first, size_t count, uint32_t *stream) {
    const uint8_t *words = (const uint8_t *)tensor->data.memory + tensor->data.offset;
    size_t bits = (size_t)tensor->layout.code_bits, row_words = (size_t)tensor->columns * bits / WORD_BITS;
    size_t stride = (size_t)tensor->storage.stored_rows, end = (first + count) * bits / WORD_BITS;
    for (size_t index = first * bits / WORD_BITS; index < end;) {
        size_t row = (size_t)tensor->storage.skipped_rows + index / row_words;
        for (size_t word = index % row_words; word < row_words && index < end; word++, index++)
            *stream++ = word_at(words, word * stride + row);
    }
}

// Each word is loaded once for all the rows that it holds.
static void gather_awq_codes(const Tensor *tensor, size_t first, size_t count, uint8_t *restrict codes) {
    const uint8_t *words = (const uint8_t *)tensor->data.memory + tensor->data.offset;
    size_t columns = (size_t)tensor->columns, stride = (size_t)tensor->storage.stored_rows / 8;
    first += (size_t)tensor->storage.skipped_rows * columns;
    for (size_t octet = first / columns / 8; octet * 8 * columns < first + count; octet++) {
        for (size_t column = 0; column < columns; column += AWQ_RUN) {
            uint32_t run[AWQ_RUN];
            for (size_t i = 0; i < AWQ_RUN; i++) run[i] = word_at(words, (column + i) * stride + octet);
            for (size_t row = octet * 8; row < octet * 8 + 8; row++) {
                size_t at = row * columns + column;
                if (at < first || at >= first + count) continue;
                for (size_t i = 0; i < AWQ_RUN; i++) codes[at - first + i] = run[i] >> 4 * awq_nibble(row) & 15;
            }
        }
    }
}

static bool read_codes(const Tensor *tensor, size_t first, size_t count, const TensorRows *rows, Error *error) {
    StorageKind kind = tensor->storage.kind;
    if (storage_is_transposed(tensor->storage) && !tensor->data.memory)
        return FAIL(error, STATUS_UNSUPPORTED, "%s is stored transposed, and cannot be read in place", tensor->name);
    if (kind == STORAGE_AWQ) {
        gather_awq_codes(tensor, first, count, rows->codes);
        return true;
    }
    if (kind == STORAGE_GPTQ)
        gather_gptq_words(tensor, first, count, rows->staging);
    else if (!tensor_bytes_read(&tensor->data, weight_packed_bytes(tensor->type, tensor->layout, first), rows->staging,
                                weight_packed_bytes(tensor->type, tensor->layout, count), error))
        return false;
    uint8_t *codes = rows->codes;
    weight_unpack(tensor->type, tensor->layout, rows->staging, count, &(WeightArrays){.codes = codes});
    if (kind == STORAGE_SIGNED)
        for (size_t i = 0; i < count; i++) codes[i] ^= 0x80;
    return true;
}

// Part of an extent, so that its values are not read from their file one by one. After a failure it yields zeros.
typedef struct {
    TensorExtent extent;
    size_t start, end;
    Error *error;
    bool failed;
    uint8_t bytes[WINDOW_BYTES];
} Window;

static void window_open(Window *window, TensorExtent extent, Error *error) {
    window->extent = extent;
    window->start = window->end = 0;
    window->error = error;
    window->failed = false;
}

// Value number `index`, of 1, 2 or 4 bytes. A few rows share a word of zero points, so the window also reaches back.
static inline uint32_t window_value(Window *window, size_t index, size_t size) {
    size_t at = index * size;
    const uint8_t *bytes = window->extent.at.memory;
    if (bytes) {
        bytes += window->extent.at.offset + at;
    } else {
        if (at < window->start || at >= window->end) {
            window->start = at - MIN(at, WINDOW_BYTES / 4);
            window->end = MIN(window->start + WINDOW_BYTES, window->extent.size);
            window->failed = window->failed || !tensor_bytes_read(&window->extent.at, window->start, window->bytes,
                                                                  window->end - window->start, window->error);
        }
        if (window->failed) return 0;
        bytes = window->bytes + at - window->start;
    }
    return size == 4 ? word_at(bytes, 0) : size == 2 ? bytes[0] | (uint32_t)bytes[1] << 8 : bytes[0];
}

typedef struct {
    const Storage *storage;
    size_t bits, columns;    // of a code, and of the grid
    Window scales, zeros[2]; // a zero point may begin in one word and end in another, far from it
} Grid;

static int zero_point(Grid *grid, size_t row, size_t column) {
    const Storage *storage = grid->storage;
    if (!storage->has_zeros) return 1 << (grid->bits - 1);
    if (storage->kind == STORAGE_SIGNED)
        return (int)(window_value(grid->zeros, row * grid->columns + column, 1) ^ 0x80);
    size_t bit = (storage->kind == STORAGE_AWQ ? row / 8 * 8 + awq_nibble(row) : row) * grid->bits;
    size_t step = storage->kind == STORAGE_PACKED ? grid->columns : 1, shift = bit % WORD_BITS;
    size_t start =
        storage->kind == STORAGE_PACKED ? column : column * (size_t)storage->stored_rows * grid->bits / WORD_BITS;
    size_t index = start + bit / WORD_BITS * step;
    uint32_t zero = window_value(&grid->zeros[0], index, 4) >> shift;
    if (shift + grid->bits > WORD_BITS) zero |= window_value(&grid->zeros[1], index + step, 4) << (WORD_BITS - shift);
    return (int)((zero + (uint32_t)storage->zero_bias) & ((1U << grid->bits) - 1));
}

static float scale_at(Grid *grid, size_t row, size_t column) {
    const Storage *storage = grid->storage;
    size_t index =
        storage_is_transposed(*storage) ? column * (size_t)storage->stored_rows + row : row * grid->columns + column;
    uint32_t bits = window_value(&grid->scales, index, float_format_size(storage->floats));
    union {
        float single;
        uint16_t half;
    } stored;
    memcpy(&stored, &bits, sizeof bits);
    return float_format_read(storage->floats, &stored, 0);
}

// The layout's format holds the value exactly: it is f32, or the value is a stored scale times a power of two.
static void put_float(FloatFormat format, void *floats, size_t index, float value) {
    if (format == FLOAT_F32)
        ((float *)floats)[index] = value;
    else
        ((uint16_t *)floats)[index] = format == FLOAT_F16 ? f16_from_float(value) : (uint16_t)(float_bits(value) >> 16);
}

static bool read_scales(const Tensor *tensor, size_t first, size_t count, const TensorRows *rows, Error *error) {
    const Storage *storage = &tensor->storage;
    WeightLayout layout = tensor->layout;
    TensorExtent extents[TENSOR_EXTENTS_MAX];
    storage_extents(tensor, extents);
    Grid grid; // too large to fill with zeros for each run
    grid.storage = storage;
    grid.bits = (size_t)layout.code_bits;
    grid.columns = grid_columns(tensor);
    window_open(&grid.scales, extents[1], error);
    for (size_t i = 0; i < COUNT_OF(grid.zeros); i++) window_open(&grid.zeros[i], extents[2], error);

    size_t group = (size_t)layout.group, columns = (size_t)tensor->columns;
    for (size_t done = 0, index = 0; done < count;) {
        size_t row = ((size_t)storage->skipped_rows + (first + done) / columns) / (size_t)storage->block_rows;
        size_t column = (first + done) % columns, block = column / (size_t)storage->block_columns;
        for (; column < columns && done < count; block++) {
            float scale = scale_at(&grid, row, block);
            float offset = layout.has_offset ? -(float)zero_point(&grid, row, block) * scale : 0;
            size_t end = MIN((block + 1) * (size_t)storage->block_columns, columns);
            for (; column < end && done < count; column += group, done += group, index++) {
                put_float(layout.floats, rows->scales, index, scale);
                if (layout.has_offset) put_float(layout.floats, rows->offsets, index, offset);
            }
        }
    }
    return !grid.scales.failed && !grid.zeros[0].failed && !grid.zeros[1].failed;
}

bool storage_read(const Tensor *tensor, size_t first, size_t count, const TensorRows *rows, Error *error) {
    return read_codes(tensor, first, count, rows, error) && read_scales(tensor, first, count, rows, error);
}
