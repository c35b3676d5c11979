// MLX's quantized matrices.
#pragma once

#include "base/json/json.h"
#include "formats/tensor_table.h"

// Makes X.weight, X.scales and X.biases of the sorted table one tensor, X.weight, with X.global_scale as its factors.
// Any other entry is left as it is.
bool mlx_join(TensorTable *table, TensorEntry *weight, const Json *quantization, Error *error);
