#include "formats/safetensors.h"

#include "base/file.h"

#include <inttypes.h>
#include <stdlib.h>

#define HEADER_BYTES_MAX (100 * MIB)

// MLX packs its codes into U32 tensors. Until one is joined with its scales, this marks it.
static const char *const unjoined = "has the type U32, and no MLX scales";

static bool read_shape(const Json *shape, Tensor *tensor) {
    tensor->rank = (int)json_count(shape);
    for (int i = 0; i < tensor->rank; i++) tensor->shape[i] = json_integer_or(json_at(shape, (size_t)i), -1);
    return tensor_count_rows(tensor);
}

static bool float_type(Str dtype, WeightType *type) {
    for (*type = WEIGHT_F32; *type <= WEIGHT_BF16; ++*type)
        if (str_is(dtype, weight_type_name(*type))) return true;
    *type = WEIGHT_F32;
    return false;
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

    if (str_is(dtype, "U32")) { // sized like F32
        entry->problem = unjoined;
    } else if (!float_type(dtype, &tensor->type)) {
        entry->problem = arena_printf(arena, "has the type %.40s, which Hearth does not support", dtype.data);
        return entry->problem || FAIL_NO_MEMORY(error);
    }
    if (json_count(shape) > TENSOR_RANK_MAX) {
        entry->problem = "has too many dimensions";
        return true;
    }
    if (!read_shape(shape, tensor)) return FAIL(error, STATUS_INVALID, "has an impossible shape");
    tensor->layout = weight_type_layout(tensor->type);
    size_t expected = tensor_stored_bytes(tensor->type, tensor->layout, (size_t)(tensor->rows * tensor->columns));
    if (expected == 0) entry->problem = "is empty";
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
    bool ok = (text || FAIL_NO_MEMORY(error)) && file_read_at(file.descriptor, path, sizeof size, text, size, error);
    const Json *header = ok ? json_parse(&scratch, (Str){text, size}, error) : NULL;
    if (ok && !header) error_prefix(error, "%s: the header is damaged", path);
    ok = header && add_tensors(table, &file, header, sizeof size + size, error);
    arena_free(&scratch);
    return ok;
}

static const Json *quantization_of(const Json *config) {
    const Json *found = json_get(config, "quantization");
    if (!found) found = json_get(config, "quantization_config");
    return found ? found : json_get(json_get(config, "text_config"), "quantization_config");
}

bool safetensors_check_scheme(const Json *config, Error *error) {
    const Json *quantization = quantization_of(config);
    Str scheme = json_string_or(json_get(quantization, "mode"), STR("affine"));
    scheme = json_string_or(json_get(quantization, "quant_method"), scheme);
    if (str_is(scheme, "affine")) return true;
    return FAIL(error, STATUS_UNSUPPORTED,
                "the weights are quantized with %.40s, which Hearth does not support; "
                "use a GGUF, MLX affine or unquantized copy of the model",
                scheme.data);
}

static bool has_groups_of(const Tensor *part, const Tensor *weight, int64_t group_count) {
    return part->rank == weight->rank && part->rows == weight->rows && part->columns == group_count;
}

// Sets `problem` for a matrix in a form that Hearth cannot read; fails if the three parts do not agree.
static bool join(Arena *arena, TensorEntry *weight, const TensorEntry *scales, const TensorEntry *biases,
                 const Json *settings, Error *error) {
    Tensor *tensor = &weight->tensor;
    Str mode = json_string_or(json_get(settings, "mode"), STR("affine"));
    int64_t bits = json_integer_or(json_get(settings, "bits"), 4);
    int64_t group = json_integer_or(json_get(settings, "group_size"), 64);
    if (!str_is(mode, "affine") || (bits != 4 && bits != 8) || (group != 32 && group != 64 && group != 128)) {
        weight->problem = arena_printf(
            arena, "is MLX %.40s with %" PRId64 " bits in groups of %" PRId64 ", which Hearth does not support",
            mode.data, bits, group);
        return weight->problem || FAIL_NO_MEMORY(error);
    }
    if (!biases) return FAIL(error, STATUS_INVALID, "has MLX scales but no biases");
    if (scales->problem || biases->problem || scales->tensor.type == WEIGHT_F32 ||
        biases->tensor.type != scales->tensor.type) {
        weight->problem = "has MLX scales and biases that are not both F16 or both BF16";
        return true;
    }
    int64_t columns = tensor->columns * 32 / bits;
    if (columns % group || !has_groups_of(&scales->tensor, tensor, columns / group) ||
        !has_groups_of(&biases->tensor, tensor, columns / group))
        return FAIL(error, STATUS_INVALID,
                    "has scales or biases that do not fit config.json's %" PRId64 " bits in groups of %" PRId64, bits,
                    group);
    tensor->type = WEIGHT_MLX_AFFINE;
    tensor->layout = weight_mlx_layout((int)bits, (int)group, scales->tensor.layout.floats);
    tensor->shape[tensor->rank - 1] = tensor->columns = columns; // a scalar has too few columns to get here
    tensor->stored_bytes += scales->tensor.stored_bytes + biases->tensor.stored_bytes;
    tensor->scales = scales->tensor.data;
    tensor->offsets = biases->tensor.data;
    weight->problem = NULL;
    return true;
}

static TensorEntry *find_part(const TensorTable *table, Arena *scratch, Str module, const char *part) {
    const char *name = arena_printf(scratch, "%.*s.%s", STR_ARGS(module), part);
    return name ? tensor_table_find(table, name) : NULL;
}

static bool join_entry(TensorTable *table, TensorEntry *weight, const Json *quantization, Arena *scratch,
                       Error *error) {
    Str name = str_from(weight->tensor.name);
    if (weight->problem != unjoined || !str_ends_with(name, STR(".weight"))) return true;
    Str module = str_slice(name, 0, name.size - strlen(".weight"));
    TensorEntry *scales = find_part(table, scratch, module, "scales");
    TensorEntry *biases = find_part(table, scratch, module, "biases");
    if (scratch->failed) return FAIL_NO_MEMORY(error);
    if (!scales) return true;
    const Json *own = json_member(quantization, module);
    if (!join(&table->arena, weight, scales, biases, json_is(own, JSON_OBJECT) ? own : quantization, error))
        return FAIL(error, error->status, "%s: tensor %s %s", weight->tensor.data.path, name.data, error->message);
    scales->problem = "is part of an MLX matrix";
    if (biases) biases->problem = scales->problem;
    return true;
}

bool safetensors_join_mlx(TensorTable *table, const Json *config, Error *error) {
    Arena scratch = {0};
    bool ok = true;
    for (size_t i = 0; ok && i < BUFFER_COUNT(&table->entries, TensorEntry); i++)
        ok =
            join_entry(table, &BUFFER_ITEMS(&table->entries, TensorEntry)[i], quantization_of(config), &scratch, error);
    arena_free(&scratch);
    return ok;
}
