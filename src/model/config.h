// A model's settings, in one form for every file format.
#pragma once

#include "model/model.h"

enum { LAYERS_MAX = 512, HEAD_SIZE_MAX = 512 };

typedef enum { ROPE_PLAIN, ROPE_LINEAR, ROPE_LLAMA3, ROPE_YARN } RopeScaling;

typedef struct {
    int dimensions;
    double base;
    bool adjacent_pairs;
    RopeScaling scaling;
    double factor, original_context;
    double low_frequency_factor, high_frequency_factor; // Llama 3
    double beta_fast, beta_slow, magnitude;             // YaRN; a magnitude of 0 follows from the factor
    bool truncate;                                      // YaRN
} RopeConfig;

typedef struct {
    const struct Family *family;
    int layers, hidden_size, ffn_size, vocabulary, context;
    int query_heads, kv_heads, head_size;
    int delta_key_heads, delta_value_heads;
    bool is_delta_layer[LAYERS_MAX];
    bool tied_head;
    float epsilon;
    RopeConfig rope;
    ModelSampling sampling;
} Config;

bool config_read(const Checkpoint *checkpoint, Config *config, Error *error);

bool config_check(Config *config, Error *error);

// Writes all but the tensors that decides the numbers. Returns the length, as snprintf does.
size_t config_write_signature(const Config *config, char *out, size_t size);

// The halves of config_read. They fill in what their format says, and leave the range checks to it.
bool config_from_json(const Checkpoint *checkpoint, Config *config, Error *error);
bool config_from_gguf(const Checkpoint *checkpoint, Config *config, Error *error);

// What a drafter's stack has in common with a model. The family is set already, and for GGUF the vocabulary.
bool config_stack_from_json(const Json *text, Config *config, Error *error);
bool config_stack_from_gguf(const Checkpoint *checkpoint, const char *architecture, Config *config, Error *error);

// For those halves: a count, or -1 if it cannot be one.
int config_count(int64_t value);
void config_set_attention_interval(Config *config, int64_t interval);
bool config_check_delta_shape(int64_t key_size, int64_t value_size, int64_t convolution_width, Error *error);
bool config_set_rope_scaling(Config *config, Str name, Error *error);
