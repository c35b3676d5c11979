// Quantizes float weights at load.
#pragma once

#include "formats/tensor.h"

enum { QUANTIZE_GROUP = 64 };

// Whether it is floats, in rows of whole groups.
bool quantize_applies(const Tensor *tensor);

// What quantize_tensor would make of it, without the bytes.
Tensor quantize_describe(const Tensor *tensor);

// Rounds to 4-bit codes between each group's extremes. `bytes` takes the description's stored_bytes, and `quantized`
// borrows them.
bool quantize_tensor(const Tensor *tensor, void *bytes, Tensor *quantized, Error *error);
