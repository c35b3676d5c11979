#include "formats/tensor.h"

#include "base/os/parallel.h"
#include "formats/affine_rounding.h"
#include "formats/schemes/storage.h"

#include <inttypes.h>
#include <stdlib.h>

#define HOLD_PIECE_BYTES (4 * MIB)

static size_t scale_bytes(WeightLayout layout, size_t count) {
    return count / (size_t)layout.block * float_format_size(layout.floats);
}

size_t tensor_stored_bytes(WeightType type, WeightLayout layout, size_t count) {
    size_t apart = weight_type_is_mlx(type) ? scale_bytes(layout, count) * (layout.has_offset ? 2 : 1) : 0;
    return weight_packed_bytes(type, layout, count) + apart;
}

size_t tensor_data_bytes(const Tensor *tensor, size_t count) {
    if (tensor->is_converted) return count * float_format_size(tensor->source_floats);
    return weight_packed_bytes(tensor->type, tensor->layout, count);
}

int tensor_extents(const Tensor *tensor, TensorExtent extents[TENSOR_EXTENTS_MAX]) {
    if (tensor->storage.kind) return storage_extents(tensor, extents);
    size_t count = (size_t)(tensor->rows * tensor->columns);
    extents[0] = (TensorExtent){tensor->data, tensor_data_bytes(tensor, count)};
    if (!weight_type_is_mlx(tensor->type) || tensor->is_converted) return 1;
    extents[1] = (TensorExtent){tensor->scales, scale_bytes(tensor->layout, count)};
    extents[2] = (TensorExtent){tensor->offsets, extents[1].size};
    return tensor->layout.has_offset ? 3 : 2;
}

typedef struct {
    TensorExtent extent;
    char *bytes;
} ExtentCopy;

static bool copy_piece(void *context, size_t index, Error *error) {
    const ExtentCopy *copy = context;
    size_t skip = index * HOLD_PIECE_BYTES;
    return tensor_bytes_read(&copy->extent.at, skip, copy->bytes + skip,
                             MIN(HOLD_PIECE_BYTES, copy->extent.size - skip), error);
}

static bool needs_holding(const Tensor *tensor) {
    return storage_is_transposed(tensor->storage) && !tensor->data.memory && !tensor->whole;
}

// Lays the tensor's extents end to end in `bytes`, and returns their size.
static size_t point_at_memory(Tensor *tensor, const void *bytes) {
    TensorExtent extents[TENSOR_EXTENTS_MAX];
    size_t size = 0;
    for (int i = 0, count = tensor_extents(tensor, extents); i < count; size += extents[i++].size)
        *tensor_part(tensor, i) = (TensorBytes){.memory = bytes, .offset = size};
    return size;
}

bool tensor_hold(Tensor *tensor, void **bytes, Error *error) {
    *bytes = NULL;
    if (!needs_holding(tensor)) return true;
    TensorExtent extents[TENSOR_EXTENTS_MAX];
    int count = tensor_extents(tensor, extents);
    Tensor held = *tensor;
    char *memory = malloc(point_at_memory(&held, NULL) + 1);
    bool ok = memory || FAIL_NO_MEMORY(error);
    for (int i = 0; ok && i < count; i++) {
        ExtentCopy copy = {extents[i], memory + tensor_part(&held, i)->offset};
        size_t pieces = CEIL_DIV(extents[i].size, HOLD_PIECE_BYTES);
        ok = pieces == 1 ? copy_piece(&copy, 0, error) : parallel_for(pieces, copy_piece, &copy, error);
    }
    if (ok) point_at_memory(tensor, *bytes = memory);
    if (!ok) free(memory);
    return ok;
}

void tensor_extent_cut(TensorExtent extent, size_t piece_bytes, Buffer *pieces) {
    for (size_t done = 0; done < extent.size; done += piece_bytes) {
        TensorExtent piece = {extent.at, MIN(piece_bytes, extent.size - done)};
        piece.at.offset += done;
        buffer_append(pieces, &piece, sizeof piece);
    }
}

Tensor tensor_in_memory(const char *name, WeightType type, WeightLayout layout, int64_t rows, int64_t columns,
                        const void *bytes) {
    size_t count = (size_t)(rows * columns);
    Tensor tensor = {.name = name,
                     .type = type,
                     .layout = layout,
                     .rank = 2,
                     .shape = {rows, columns},
                     .rows = rows,
                     .columns = columns,
                     .stored_bytes = tensor_stored_bytes(type, layout, count),
                     .data = {.memory = bytes}};
    if (weight_type_is_mlx(type)) {
        size_t code_bytes = weight_packed_bytes(type, layout, count);
        tensor.scales = (TensorBytes){.memory = bytes, .offset = code_bytes};
        if (layout.has_offset)
            tensor.offsets = (TensorBytes){.memory = bytes, .offset = code_bytes + scale_bytes(layout, count)};
    }
    return tensor;
}

static void *allocate(size_t size, bool *ok) {
    void *memory = aligned_alloc(64, ROUND_UP(MAX(size, 1), 64));
    if (!memory) *ok = false;
    return memory;
}

bool tensor_rows_create(TensorRows *rows, const Tensor *tensor, int64_t row_capacity, Error *error) {
    WeightLayout layout = tensor->layout;
    size_t count = (size_t)(row_capacity * tensor->columns);
    size_t packed_bytes = tensor_data_bytes(tensor, count);
    bool ok = true;
    *rows = (TensorRows){.row_capacity = row_capacity};
    if (layout.code_bits) {
        size_t groups = count / (size_t)layout.group;
        rows->staging = allocate(packed_bytes, &ok);
        if (codebook_has_grid(layout.codebook)) {
            size_t entries = count / (size_t)codebook_table(layout.codebook)->entry_codes;
            rows->entries = allocate(entries * sizeof *rows->entries, &ok);
            rows->signs = allocate(count / 8, &ok);
        } else {
            rows->codes = allocate(count, &ok);
        }
        if (weight_has_factors(layout)) rows->factors = allocate((size_t)row_capacity * sizeof *rows->factors, &ok);
        rows->scales = allocate(scale_bytes(layout, count), &ok);
        if (layout.has_offset) rows->offsets = allocate(scale_bytes(layout, count), &ok);
        if (layout.subscale_bits) rows->subscales = allocate(groups, &ok);
        if (layout.subscale_bits && layout.has_offset) rows->suboffsets = allocate(groups, &ok);
    } else {
        rows->floats = allocate(packed_bytes, &ok);
    }
    if (ok) return true;
    tensor_rows_destroy(rows);
    return FAIL_NO_MEMORY(error);
}

void tensor_rows_destroy(TensorRows *rows) {
    void *arrays[] = {rows->floats,  rows->codes, rows->scales,  rows->offsets, rows->subscales, rows->suboffsets,
                      rows->entries, rows->signs, rows->factors, rows->staging, rows->held_bytes};
    for (size_t i = 0; i < COUNT_OF(arrays); i++) free(arrays[i]);
    *rows = (TensorRows){0};
}

// Rows are whole blocks and follow one another, so a tensor reads as one run of weights.
static bool read_weights(const Tensor *tensor, size_t first, size_t count, const TensorRows *rows, Error *error) {
    WeightLayout layout = tensor->layout;
    size_t skip = tensor_data_bytes(tensor, first), size = tensor_data_bytes(tensor, count);
    if (!layout.code_bits) return tensor_bytes_read(&tensor->data, skip, rows->floats, size, error);
    if (tensor->storage.kind) return storage_read(tensor, first, count, rows, error);

    const void *packed = rows->staging;
    if (tensor->data.memory)
        packed = (const char *)tensor->data.memory + tensor->data.offset + skip;
    else if (!tensor_bytes_read(&tensor->data, skip, rows->staging, size, error))
        return false;
    WeightArrays arrays = {rows->codes,      rows->scales,  rows->offsets, rows->subscales,
                           rows->suboffsets, rows->entries, rows->signs};
    if (tensor->is_converted) {
        quantize_floats(tensor->source_floats, packed, count, layout, &arrays);
        return true;
    }
    weight_unpack(tensor->type, layout, packed, count, &arrays);
    if (!weight_type_is_mlx(tensor->type)) return true;

    skip = scale_bytes(layout, first);
    size = scale_bytes(layout, count);
    return tensor_bytes_read(&tensor->scales, skip, rows->scales, size, error) &&
           (!layout.has_offset || tensor_bytes_read(&tensor->offsets, skip, rows->offsets, size, error));
}

static void *skip_bytes(void *array, size_t size) {
    return array ? (char *)array + size : NULL;
}

// The same arrays, from the weight `count` on.
static TensorRows skip_weights(WeightLayout layout, TensorRows rows, size_t count) {
    rows.floats = skip_bytes(rows.floats, layout.code_bits ? 0 : count * float_format_size(layout.floats));
    if (!layout.code_bits) return rows;
    rows.codes = skip_bytes(rows.codes, count);
    rows.scales = skip_bytes(rows.scales, scale_bytes(layout, count));
    rows.offsets = skip_bytes(rows.offsets, scale_bytes(layout, count));
    rows.subscales = skip_bytes(rows.subscales, count / (size_t)layout.group);
    rows.suboffsets = skip_bytes(rows.suboffsets, count / (size_t)layout.group);
    if (!codebook_has_grid(layout.codebook)) return rows;
    rows.entries += count / (size_t)codebook_table(layout.codebook)->entry_codes;
    rows.signs += count / 8;
    return rows;
}

// Chosen rows are read in runs of those that follow one another in the whole tensor.
static bool read_chosen_weights(const Tensor *tensor, size_t first, size_t count, const TensorRows *rows,
                                Error *error) {
    if (!tensor->whole) return read_weights(tensor, first, count, rows, error);
    size_t columns = (size_t)tensor->columns;
    for (size_t done = 0, run; done < count; done += run) {
        const int32_t *row = tensor->chosen_rows + (first + done) / columns;
        size_t column = (first + done) % columns, from = (size_t)*row * columns + column;
        for (run = columns - column; done + run < count && row[1] == row[0] + 1; row++) run += columns;
        run = MIN(run, count - done);
        TensorRows rest = skip_weights(tensor->layout, *rows, done);
        if (!read_weights(tensor->whole, from, run, &rest, error)) return false;
    }
    return true;
}

size_t tensor_read_chunk(const Tensor *tensor, size_t first, size_t end, TensorChunk *chunk, Error *error) {
    bool is_wide = tensor_data_bytes(tensor, TENSOR_CHUNK_WEIGHTS) > sizeof chunk->stored;
    size_t count = MIN(end - first, TENSOR_CHUNK_WEIGHTS / (is_wide ? 2U : 1U));
    chunk->rows = (TensorRows){.floats = chunk->stored,
                               .codes = chunk->codes,
                               .scales = chunk->scales,
                               .offsets = chunk->offsets,
                               .subscales = chunk->subscales,
                               .suboffsets = chunk->suboffsets,
                               .entries = chunk->entries,
                               .signs = chunk->signs,
                               .staging = chunk->stored};
    return read_chosen_weights(tensor, first, count, &chunk->rows, error) ? count : 0;
}

static bool check_rows(const Tensor *tensor, int64_t first_row, int64_t row_count, int64_t capacity, Error *error) {
    if (first_row >= 0 && row_count >= 0 && row_count <= capacity && first_row <= tensor->rows - row_count) return true;
    return FAIL(error, STATUS_INVALID, "tensor %s: cannot read %" PRId64 " rows from row %" PRId64 " of %" PRId64,
                tensor->name, row_count, first_row, tensor->rows);
}

// The rows keep the tensor's bytes, so that those are read once for all its rows.
static bool hold_in_rows(Tensor *tensor, TensorRows *rows, Error *error) {
    if (!needs_holding(tensor)) return true;
    if (rows->held_bytes && rows->held_from.path == tensor->data.path && rows->held_from.offset == tensor->data.offset)
        return point_at_memory(tensor, rows->held_bytes) > 0;
    free(rows->held_bytes);
    rows->held_from = tensor->data;
    return tensor_hold(tensor, &rows->held_bytes, error);
}

bool tensor_read_rows(const Tensor *tensor, int64_t first_row, int64_t row_count, TensorRows *rows, Error *error) {
    Tensor held = *tensor;
    if (!check_rows(tensor, first_row, row_count, rows->row_capacity, error) || !hold_in_rows(&held, rows, error))
        return false;
    for (int64_t row = 0; rows->factors && row < row_count; row++)
        rows->factors[row] = tensor_row_factor(tensor, first_row + row);
    return read_chosen_weights(&held, (size_t)(first_row * tensor->columns), (size_t)(row_count * tensor->columns),
                               rows, error);
}

static void dequantize(WeightLayout layout, const TensorRows *rows, size_t count, float *restrict out) {
    float levels[256];
    for (int code = 0; layout.codebook && code < 1 << layout.code_bits; code++)
        levels[code] = weight_level(layout, (uint8_t)code);
    if (codebook_has_grid(layout.codebook))
        codebook_spell(layout.codebook, rows->entries, rows->signs, count, rows->codes);
    for (size_t first = 0, group = 0; first < count; first += (size_t)layout.group, group++) {
        ptrdiff_t block = (ptrdiff_t)first / layout.block;
        size_t end = first + (size_t)layout.group;
        float scale = float_format_read(layout.floats, rows->scales, block);
        float offset = -0.0F; // adds nothing, even to -0
        if (layout.has_offset) offset = float_format_read(layout.floats, rows->offsets, block);
        if (layout.subscale_bits) scale *= (float)rows->subscales[group];
        if (layout.subscale_bits && layout.has_offset) offset *= (float)rows->suboffsets[group];
        if (layout.codebook)
            for (size_t i = first; i < end; i++) out[i] = scale * levels[rows->codes[i]];
        else
            for (size_t i = first; i < end; i++) out[i] = scale * (float)(rows->codes[i] - layout.code_zero) + offset;
    }
}

static void widen_chunk(WeightLayout layout, const TensorRows *rows, size_t count, float *restrict out) {
    const uint16_t *halves = rows->floats;
    if (layout.code_bits)
        dequantize(layout, rows, count, out);
    else if (layout.floats == FLOAT_F32)
        memcpy(out, rows->floats, count * sizeof *out);
    else if (layout.floats == FLOAT_BF16)
        for (size_t i = 0; i < count; i++) out[i] = float_from_bf16(halves[i]);
    else
        for (size_t i = 0; i < count; i++) out[i] = float_from_f16(halves[i]);
}

static bool read_floats(const Tensor *tensor, int64_t first_row, int64_t row_count, float *out, Error *error) {
    size_t first = (size_t)(first_row * tensor->columns), count = (size_t)(row_count * tensor->columns);
    if (tensor->type == WEIGHT_F32 && !tensor->whole)
        return tensor_bytes_read(&tensor->data, first * sizeof *out, out, count * sizeof *out, error);
    TensorChunk chunk;
    for (size_t done = 0, taken; done < count; done += taken) {
        taken = tensor_read_chunk(tensor, first + done, first + count, &chunk, error);
        if (!taken) return false;
        widen_chunk(tensor->layout, &chunk.rows, taken, out + done);
    }
    for (int64_t row = 0; tensor->factors && row < row_count; row++) {
        float factor = tensor_row_factor(tensor, first_row + row);
        for (int64_t column = 0; column < tensor->columns; column++) *out++ *= factor;
    }
    return true;
}

bool tensor_read_floats(const Tensor *tensor, int64_t first_row, int64_t row_count, float *out, Error *error) {
    Tensor held = *tensor;
    void *bytes = NULL;
    bool ok = check_rows(tensor, first_row, row_count, row_count, error) && tensor_hold(&held, &bytes, error) &&
              read_floats(&held, first_row, row_count, out, error);
    free(bytes);
    return ok;
}
