#include "formats/safetensors.h"

#define HEADER_BYTES_MAX (100 * MIB)

// Any but a float has its problem until it is joined with its scales.
static const struct {
    const char *name;
    Dtype dtype;
    FloatFormat floats; // of its size
    const char *problem;
} dtypes[] = {
    {"F32", DTYPE_FLOAT, FLOAT_F32, NULL},
    {"F16", DTYPE_FLOAT, FLOAT_F16, NULL},
    {"BF16", DTYPE_FLOAT, FLOAT_BF16, NULL},
    {"U32", DTYPE_U32, FLOAT_F32, "has the type U32, and no MLX scales"},
    {"I32", DTYPE_I32, FLOAT_F32, "has the type I32, and no scales of a scheme that config.json names"},
    {"U8", DTYPE_U8, FLOAT_E8M0, "has the type U8, and no scales of a scheme that config.json names"},
    {"I8", DTYPE_I8, FLOAT_E8M0, "has the type I8, and no scales of a scheme that config.json names"},
    {"F8_E4M3", DTYPE_E4M3, FLOAT_E4M3, "has the type F8_E4M3, and no scales of a scheme that config.json names"},
    {"F8_E8M0", DTYPE_E8M0, FLOAT_E8M0, "has the type F8_E8M0, which Hearth supports only for scales"},
};

static bool read_shape(const Json *shape, Tensor *tensor) {
    tensor->rank = (int)json_count(shape);
    for (int i = 0; i < tensor->rank; i++) tensor->shape[i] = json_integer_or(json_at(shape, (size_t)i), -1);
    return tensor_count_rows(tensor);
}

// Leaves the offset relative to the start of the data.
static bool describe(Arena *arena, const Json *info, TensorEntry *entry, Error *error) {
    Tensor *tensor = &entry->tensor;
    const Json *shape = json_get(info, "shape"), *offsets = json_get(info, "data_offsets");
    Str dtype = json_string_or(json_get(info, "dtype"), STR(""));
    int64_t begin = json_integer_or(json_at(offsets, 0), -1), end = json_integer_or(json_at(offsets, 1), -1);
    if (!dtype.size || !json_is(shape, JSON_ARRAY) || begin < 0 || end < begin)
        return FAIL(error, STATUS_INVALID, "lacks a valid dtype, shape or data_offsets");
    tensor->data.offset = (uint64_t)begin;
    tensor->stored_bytes = (size_t)(end - begin);

    size_t known = 0;
    while (known < COUNT_OF(dtypes) && !str_is(dtype, dtypes[known].name)) known++;
    if (known == COUNT_OF(dtypes)) {
        entry->is_int64 = str_is(dtype, "I64");
        entry->problem = arena_printf(arena, "has the type %.40s, which Hearth does not support", dtype.data);
        return entry->problem || FAIL_NO_MEMORY(error);
    }
    if (json_count(shape) > TENSOR_RANK_MAX) {
        entry->problem = "has too many dimensions";
        return true;
    }
    if (!read_shape(shape, tensor)) return FAIL(error, STATUS_INVALID, "has an impossible shape");
    FloatFormat floats = tensor->layout.floats = dtypes[known].floats;
    tensor->type = floats == FLOAT_F16 ? WEIGHT_F16 : floats == FLOAT_BF16 ? WEIGHT_BF16 : WEIGHT_F32;
    size_t expected = tensor_stored_bytes(tensor->type, tensor->layout, (size_t)(tensor->rows * tensor->columns));
    entry->dtype = expected ? dtypes[known].dtype : DTYPE_OTHER;
    entry->problem = expected ? dtypes[known].problem : "is empty";
    return tensor->stored_bytes == expected ||
           FAIL(error, STATUS_INVALID, "has %zu bytes, but its shape needs %zu", tensor->stored_bytes, expected);
}

static bool add_tensors(TensorTable *table, const ModelFile *file, const Json *header, uint64_t data_start,
                        Error *error) {
    for (size_t i = 0; i < json_count(header); i++) {
        if (str_is(header->keys[i], "__metadata__")) continue;
        TensorEntry entry = {.tensor.name = arena_str(&table->arena, header->keys[i]).data};
        if (!entry.tensor.name) return FAIL_NO_MEMORY(error);
        if (!describe(&table->arena, &header->items[i], &entry, error))
            return FAIL(error, error->status, "%s: tensor %s %s", file->path, entry.tensor.name, error->message);
        entry.tensor.data.offset += data_start;
        if (!tensor_table_add(table, file, &entry, error)) return false;
    }
    return true;
}

bool safetensors_open(TensorTable *table, const char *path, Error *error) {
    ModelFile file;
    uint64_t size;
    if (!tensor_table_open_file(table, path, &file, error)) return false;
    memcpy(&size, file.start, sizeof size);
    if (file.size > sizeof size && file.start[sizeof size] != '{')
        return FAIL(error, STATUS_INVALID, "%s: not a safetensors file", path);
    if (file.size <= sizeof size || size > file.size - sizeof size)
        return FAIL(error, STATUS_INVALID, "%s: the file is cut short or damaged: its header runs past its end", path);
    if (size > HEADER_BYTES_MAX)
        return FAIL(error, STATUS_TOO_LARGE, "%s: the header is larger than %zu MiB", path, HEADER_BYTES_MAX / MIB);

    Arena scratch = {0};
    char *text = arena_alloc(&scratch, size + 1);
    bool ok = (text || FAIL_NO_MEMORY(error)) && model_file_read(&file, sizeof size, text, size, error);
    const Json *header = ok ? json_parse(&scratch, (Str){text, size}, error) : NULL;
    if (ok && !header) error_prefix(error, "%s: the header is damaged", path);
    ok = header && add_tensors(table, &file, header, sizeof size + size, error);
    arena_free(&scratch);
    return ok;
}
