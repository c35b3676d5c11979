// Makes each quantized matrix of a folder of safetensors one tensor.
#pragma once

#include "formats/schemes/scheme.h"
#include "formats/tensor_table.h"

// Sorts the table. A matrix gets the name X.weight, and its parts a `problem`. Each module is judged by its tensors,
// since many stay floats. One that Hearth cannot read keeps a `problem`, and parts that do not fit each other fail.
bool scheme_join_tensors(const Scheme *scheme, TensorTable *table, Error *error);
