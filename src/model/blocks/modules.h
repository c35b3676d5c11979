// Modules with a weight and a bias, as encoders and towers have them. One is named without its tensors' suffixes.
#pragma once

#include "model/blocks/loader.h"

typedef struct {
    char gguf[NAME_MAX_BYTES], safetensors[NAME_MAX_BYTES];
} NameText;

TensorName module_tensor(NameText *text, TensorName module, const char *suffix); // points into `text`

#define TENSOR_OF(module, suffix) module_tensor(&(NameText){.gguf = ""}, module, suffix)
#define WEIGHT_OF(module) module_tensor(&(NameText){.gguf = ""}, module, "weight")
#define BIAS_OF(module) module_tensor(&(NameText){.gguf = ""}, module, "bias")

// These take rows of the hidden size.
LayerNorm load_layer_norm(Loader *loader, TensorName module, const Vector *input_bias);
void load_biased_part(Loader *loader, Projection *projection, TensorName module, int outputs, Rows *output);

// On the host. Runs of a fixed length are what the compiler turns into vectors.
static inline void add_row(float *restrict row, const float *restrict other, size_t width) {
    enum { RUN = 8 };
    size_t i = 0;
    for (; i + RUN <= width; i += RUN)
        for (size_t k = 0; k < RUN; k++) row[i + k] += other[i + k];
    for (; i < width; i++) row[i] += other[i];
}
