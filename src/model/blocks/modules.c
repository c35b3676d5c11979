#include "model/blocks/modules.h"

#include "model/blocks/blocks.h"

#include <stdio.h>

TensorName module_tensor(NameText *text, TensorName module, const char *suffix) {
    snprintf(text->gguf, sizeof text->gguf, "%s.%s", module.gguf, suffix);
    snprintf(text->safetensors, sizeof text->safetensors, "%s.%s", module.safetensors, suffix);
    return (TensorName){text->gguf, text->safetensors};
}

LayerNorm load_layer_norm(Loader *loader, TensorName module, const Vector *input_bias) {
    int width = loader->config->hidden_size;
    const Vector *weight = load_vector(loader, WEIGHT_OF(module), width);
    return (LayerNorm){input_bias, weight, load_vector(loader, BIAS_OF(module), width), loader->config->epsilon, NULL};
}

void load_biased_part(Loader *loader, Projection *projection, TensorName module, int outputs, Rows *output) {
    load_projection_part(loader, projection, WEIGHT_OF(module), outputs, output);
    projection->parts[projection->part_count - 1].bias = load_vector(loader, BIAS_OF(module), outputs);
}
