#include "formats/tensor.h"

#include "base/file.h"
#include "base/half.h"

#include <inttypes.h>
#include <stdlib.h>

enum {
    FLOAT_CHUNK = 32 * WEIGHT_BLOCK_MAX, // weights that tensor_read_floats holds on the stack
    SMALLEST_GROUP = 16,
};

size_t tensor_stored_bytes(WeightType type, WeightLayout layout, size_t count) {
    size_t apart = type == WEIGHT_MLX_AFFINE ? count / (size_t)layout.block * 2 * sizeof(uint16_t) : 0;
    return weight_packed_bytes(type, layout, count) + apart;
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
    if (type == WEIGHT_MLX_AFFINE) {
        size_t code_bytes = weight_packed_bytes(type, layout, count);
        tensor.scales = (TensorBytes){.memory = bytes, .offset = code_bytes};
        tensor.offsets = (TensorBytes){.memory = bytes, .offset = (code_bytes + tensor.stored_bytes) / 2};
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
    size_t packed_bytes = weight_packed_bytes(tensor->type, layout, count);
    bool ok = true;
    *rows = (TensorRows){.row_capacity = row_capacity};
    if (layout.code_bits) {
        size_t blocks = count / (size_t)layout.block, groups = count / (size_t)layout.group;
        rows->staging = allocate(packed_bytes, &ok);
        rows->codes = allocate(count, &ok);
        rows->scales = allocate(blocks * sizeof *rows->scales, &ok);
        if (layout.has_offset) rows->offsets = allocate(blocks * sizeof *rows->offsets, &ok);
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
    void *arrays[] = {rows->floats,    rows->codes,      rows->scales, rows->offsets,
                      rows->subscales, rows->suboffsets, rows->staging};
    for (size_t i = 0; i < COUNT_OF(arrays); i++) free(arrays[i]);
    *rows = (TensorRows){0};
}

static bool read_bytes(const TensorBytes *bytes, size_t skip, void *out, size_t size, Error *error) {
    if (!bytes->memory) return file_read_at(bytes->descriptor, bytes->path, bytes->offset + skip, out, size, error);
    memcpy(out, (const char *)bytes->memory + bytes->offset + skip, size);
    return true;
}

// Rows are whole blocks and follow one another, so a tensor reads as one run of weights.
static bool read_weights(const Tensor *tensor, size_t first, size_t count, const TensorRows *rows, Error *error) {
    WeightLayout layout = tensor->layout;
    size_t skip = weight_packed_bytes(tensor->type, layout, first);
    size_t size = weight_packed_bytes(tensor->type, layout, count);
    if (!layout.code_bits) return read_bytes(&tensor->data, skip, rows->floats, size, error);

    if (!read_bytes(&tensor->data, skip, rows->staging, size, error)) return false;
    WeightArrays arrays = {rows->codes, rows->scales, rows->offsets, rows->subscales, rows->suboffsets};
    weight_unpack(tensor->type, layout, rows->staging, count, &arrays);
    if (tensor->type != WEIGHT_MLX_AFFINE) return true;

    skip = first / (size_t)layout.block * sizeof *rows->scales;
    size = count / (size_t)layout.block * sizeof *rows->scales;
    return read_bytes(&tensor->scales, skip, rows->scales, size, error) &&
           read_bytes(&tensor->offsets, skip, rows->offsets, size, error);
}

static bool check_rows(const Tensor *tensor, int64_t first_row, int64_t row_count, int64_t capacity, Error *error) {
    if (first_row >= 0 && row_count >= 0 && row_count <= capacity && first_row <= tensor->rows - row_count) return true;
    return FAIL(error, STATUS_INVALID, "tensor %s: cannot read %" PRId64 " rows from row %" PRId64 " of %" PRId64,
                tensor->name, row_count, first_row, tensor->rows);
}

bool tensor_read_rows(const Tensor *tensor, int64_t first_row, int64_t row_count, TensorRows *rows, Error *error) {
    return check_rows(tensor, first_row, row_count, rows->row_capacity, error) &&
           read_weights(tensor, (size_t)(first_row * tensor->columns), (size_t)(row_count * tensor->columns), rows,
                        error);
}

static float widen(FloatFormat format, uint16_t bits) {
    return format == FLOAT_BF16 ? float_from_bf16(bits) : float_from_f16(bits);
}

static void dequantize(WeightLayout layout, const TensorRows *rows, size_t count, float *restrict out) {
    for (size_t first = 0, group = 0; first < count; first += (size_t)layout.group, group++) {
        size_t block = first / (size_t)layout.block;
        float scale = widen(layout.floats, rows->scales[block]);
        float offset =
            layout.has_offset ? widen(layout.floats, rows->offsets[block]) : -0.0F; // adds nothing, even to -0
        if (layout.subscale_bits) scale *= (float)rows->subscales[group];
        if (layout.subscale_bits && layout.has_offset) offset *= (float)rows->suboffsets[group];
        for (size_t i = first; i < first + (size_t)layout.group; i++)
            out[i] = scale * (float)(rows->codes[i] - layout.code_zero) + offset;
    }
}

static bool read_float_chunk(const Tensor *tensor, size_t first, size_t count, float *out, Error *error) {
    uint16_t stored[FLOAT_CHUNK], scales[FLOAT_CHUNK / SMALLEST_GROUP], offsets[FLOAT_CHUNK / SMALLEST_GROUP];
    uint8_t codes[FLOAT_CHUNK], suboffsets[FLOAT_CHUNK / SMALLEST_GROUP];
    int8_t subscales[FLOAT_CHUNK / SMALLEST_GROUP];
    TensorRows rows = {0, stored, codes, scales, offsets, subscales, suboffsets, stored};
    if (!read_weights(tensor, first, count, &rows, error)) return false;
    if (tensor->layout.code_bits) {
        dequantize(tensor->layout, &rows, count, out);
    } else {
        for (size_t i = 0; i < count; i++) out[i] = widen(tensor->layout.floats, stored[i]);
    }
    return true;
}

bool tensor_read_floats(const Tensor *tensor, int64_t first_row, int64_t row_count, float *out, Error *error) {
    if (!check_rows(tensor, first_row, row_count, row_count, error)) return false;
    size_t first = (size_t)(first_row * tensor->columns), count = (size_t)(row_count * tensor->columns);
    if (tensor->type == WEIGHT_F32)
        return read_bytes(&tensor->data, first * sizeof *out, out, count * sizeof *out, error);
    for (size_t done = 0; done < count; done += FLOAT_CHUNK)
        if (!read_float_chunk(tensor, first + done, MIN(count - done, FLOAT_CHUNK), out + done, error)) return false;
    return true;
}
