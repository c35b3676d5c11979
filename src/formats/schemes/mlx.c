#include "formats/schemes/mlx.h"

#include <inttypes.h>

static bool has_groups_of(const Tensor *part, const Tensor *weight, int64_t group_count) {
    return part->rank == weight->rank && part->rows == weight->rows && part->columns == group_count;
}

static void become(TensorEntry *weight, WeightType type, WeightLayout layout, TensorEntry *scales,
                   TensorEntry *biases) {
    Tensor *tensor = &weight->tensor;
    tensor->type = type;
    tensor->layout = layout;
    tensor->columns = tensor->columns * 32 / layout.code_bits;
    tensor->shape[tensor->rank - 1] = tensor->columns; // a scalar has too few columns to get here
    tensor->stored_bytes = tensor_stored_bytes(type, layout, (size_t)(tensor->rows * tensor->columns));
    tensor->scales = scales->tensor.data;
    if (biases) tensor->offsets = biases->tensor.data;
    weight->problem = NULL;
    scales->problem = "is part of an MLX matrix";
    if (biases) biases->problem = scales->problem;
}

// Sets `problem` for a matrix in a form that Hearth cannot read; fails if the three parts do not agree.
static bool join_affine(Arena *arena, TensorEntry *weight, TensorEntry *scales, TensorEntry *biases,
                        const Json *settings, Error *error) {
    const Tensor *tensor = &weight->tensor;
    int64_t bits = json_integer_or(json_get(settings, "bits"), 4);
    int64_t group = json_integer_or(json_get(settings, "group_size"), 64);
    if (bits < 2 || bits > 8 || bits == 7 || (group != 32 && group != 64 && group != 128)) {
        weight->problem = arena_printf(
            arena, "is MLX affine with %" PRId64 " bits in groups of %" PRId64 ", which Hearth does not support", bits,
            group);
        return weight->problem || FAIL_NO_MEMORY(error);
    }
    if (!biases) return FAIL(error, STATUS_INVALID, "has MLX scales but no biases");
    if (scales->problem || biases->problem || biases->tensor.type != scales->tensor.type) {
        weight->problem = "has MLX scales and biases that are not floats of one type";
        return true;
    }
    int64_t groups = tensor->columns * 32 / (bits * group);
    if (tensor->columns * 32 % (bits * group) || !has_groups_of(&scales->tensor, tensor, groups) ||
        !has_groups_of(&biases->tensor, tensor, groups))
        return FAIL(error, STATUS_INVALID,
                    "has scales or biases that do not fit config.json's %" PRId64 " bits in groups of %" PRId64, bits,
                    group);
    become(weight, WEIGHT_MLX_AFFINE, weight_mlx_layout((int)bits, (int)group, scales->tensor.layout.floats), scales,
           biases);
    return true;
}

// Each mode whose scales are bytes has its own number of words to a scale. So, as in MLX, the shapes tell the mode.
static bool join_small_floats(TensorEntry *weight, TensorEntry *scales, const TensorEntry *biases, Error *error) {
    const Tensor *tensor = &weight->tensor;
    for (WeightType type = WEIGHT_MLX_MXFP4; !biases && type <= WEIGHT_MLX_MXFP8; type++) {
        WeightLayout layout = weight_type_layout(type);
        int64_t columns = tensor->columns * 32 / layout.code_bits;
        if (columns % weight_column_multiple(type, layout) ||
            !has_groups_of(&scales->tensor, tensor, columns / layout.group))
            continue;
        become(weight, type, layout, scales, NULL);
        return true;
    }
    return FAIL(error, STATUS_INVALID, "has scales or biases that fit none of MLX's mxfp4, nvfp4 and mxfp8");
}

bool mlx_join(TensorTable *table, TensorEntry *weight, const Json *quantization, Error *error) {
    Tensor *tensor = &weight->tensor;
    TensorEntry *scales = weight->dtype == DTYPE_U32 ? tensor_table_find_beside(table, tensor->name, "scales") : NULL;
    if (!scales) return true;
    TensorEntry *biases = tensor_table_find_beside(table, tensor->name, "biases");
    const Json *own = json_member(quantization, (Str){tensor->name, strlen(tensor->name) - strlen(".weight")});
    const Json *settings = json_is(own, JSON_OBJECT) ? own : quantization;
    if (!(scales->dtype == DTYPE_U8 ? join_small_floats(weight, scales, biases, error)
                                    : join_affine(&table->arena, weight, scales, biases, settings, error)))
        return FAIL(error, error->status, "%s: tensor %s %s", tensor->data.path, tensor->name, error->message);

    // It is the greatest magnitude, which the greatest scale, 448, and the greatest level, 6, stand for.
    const TensorEntry *global = tensor_table_find_beside(table, tensor->name, "global_scale");
    return !global || tensor->type != WEIGHT_MLX_NVFP4 ||
           tensor_table_join_factors(table, tensor, global, 1.F / (448 * 6), error);
}
