// Every way in which weights are stored, by number: the types, and then MLX affine at each width and group.
#pragma once

#include "formats/weight_type.h"

enum { LAYOUT_COUNT = WEIGHT_TYPE_COUNT + 6 * 3 };

static inline WeightType layout_type(int index) {
    return index < WEIGHT_TYPE_COUNT ? (WeightType)index : WEIGHT_MLX_AFFINE;
}

static inline WeightLayout layout_at(int index) {
    static const int bits[] = {2, 3, 4, 5, 6, 8};
    static const FloatFormat floats[] = {FLOAT_F16, FLOAT_BF16, FLOAT_F16, FLOAT_BF16, FLOAT_F32};
    int mlx = index - WEIGHT_TYPE_COUNT;
    if (mlx < 0) return weight_type_layout((WeightType)index);
    return weight_mlx_layout(bits[mlx / 3], 32 << mlx % 3, floats[mlx % 5]);
}
