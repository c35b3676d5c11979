// Reading the headers of safetensors files.
#pragma once

#include "base/json/json.h"
#include "formats/tensor_table.h"

// Adds the file's tensors to the table. Those that are not floats get a `problem`, which schemes/join.h may take away.
bool safetensors_open(TensorTable *table, const char *path, Error *error);
