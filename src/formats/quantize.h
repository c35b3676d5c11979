// Quantizes float weights as they are read, to MLX's affine form.
#pragma once

#include "formats/tensor.h"

typedef enum { QUANTIZE_NONE, QUANTIZE_Q8, QUANTIZE_Q4 } Quantization;

enum { QUANTIZE_GROUP = 64 }; // or half of it, where rows need that

// Whether it is floats, in rows of whole groups.
bool quantize_applies(const Tensor *tensor);

// A tensor that reads as this one's weights, rounded to codes between each group's extremes.
Tensor quantize_on_read(const Tensor *tensor, int code_bits);

// What reading such a tensor does with `count` of its floats.
void quantize_floats(FloatFormat format, const void *floats, size_t count, WeightLayout layout,
                     const WeightArrays *out);

// Writes such a tensor's stored_bytes, as tensor_in_memory takes them.
bool quantize_store(const Tensor *tensor, void *bytes, Error *error);
