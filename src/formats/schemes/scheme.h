// The quantization scheme that a folder of safetensors announces. It is judged from its settings alone, so that one
// which Hearth cannot read exactly is refused before any weight is downloaded.
#pragma once

#include "base/json/json.h"

#define SCHEME_MODELOPT_FILE "hf_quant_config.json"

typedef enum {
    SCHEME_MLX, // also where there is none
    SCHEME_FP8,
    SCHEME_AWQ,
    SCHEME_GPTQ,
    SCHEME_COMPRESSED_TENSORS,
    SCHEME_MODELOPT,
} SchemeKind;

typedef struct {
    SchemeKind kind;
    const Json *settings; // may be NULL for MLX
    int zero_bias;        // GPTQ's first format stores each zero point less 1
} Scheme;

// `modelopt` is the content of SCHEME_MODELOPT_FILE, or NULL.
bool scheme_read(const Json *config, const Json *modelopt, Scheme *scheme, Error *error);

// The width of the codes of a matrix of compressed-tensors, whose rows have `words` words and `groups` scales. Returns
// 0 if no group of the settings fits. `module` is its name without ".weight".
int scheme_packed_bits(const Scheme *scheme, Str module, int64_t words, int64_t groups);

// Finds the blocks by which the settings would give a matrix of `rows` by `columns` the grid of scales that it has.
bool scheme_find_blocks(const Scheme *scheme, const int64_t matrix[2], const int64_t grid[2], int64_t block[2]);
