// A model's settings, in one form for every file format.
#pragma once

#include "formats/checkpoint.h"
#include "model/config/info.h"

enum { HEAD_SIZE_MAX = 512, CONFIG_WIDTH_MAX = 1 << 20 };

typedef enum { ROPE_PLAIN, ROPE_LINEAR, ROPE_LLAMA3, ROPE_YARN } RopeScaling;

typedef struct {
    int dimensions;
    int still_pairs; // the last of those dimensions' pairs, which do not turn
    double base;
    bool adjacent_pairs;
    RopeAxes axes;       // matters only to images, whose own keys it follows from, so it is not signed
    bool needs_divisors; // the GGUF tensor rope_freqs, which others may have too
    RopeScaling scaling;
    double factor, original_context;
    double low_frequency_factor, high_frequency_factor; // Llama 3
    double beta_fast, beta_slow, magnitude;             // YaRN; a magnitude of 0 follows from the factor
    bool truncate;                                      // YaRN
} RopeConfig;

typedef struct {
    const struct Family *family;
    int layers, hidden_size, vocabulary, context;
    int ffn_size; // 0 if every layer has experts in its place
    int query_heads, kv_heads, head_size;
    int delta_key_heads, delta_value_heads;
    bool groups_delta_inputs;        // their matrices' rows are grouped by key head, as Qwen3-Next's are
    bool is_delta_layer[LAYERS_MAX]; // or otherwise recurrent
    bool keeps_no_state[LAYERS_MAX]; // the layer is only a feed-forward block
    bool tied_head;
    float epsilon;
    RopeConfig rope;
    float logit_cap; // 0 for none
    ModelSampling sampling;

    struct {
        int count; // 0 for none
        int chosen, width;
        int shared_width; // 0 for no shared expert
        bool renormalizes;
        bool skips_layer[LAYERS_MAX];
    } experts;

    // The heads and the RoPE above are those of the layers without a window.
    bool has_window[LAYERS_MAX];
    struct {
        int size; // 0 if no layer has one
        int kv_heads, head_size;
        RopeConfig rope;
    } window;
    int shared_kv_layers;   // the last layers, which store no KV
    bool sees_whole_images; // in the layers with a window. An image's keys say so, and so it is not signed

    int stream_rank;   // of the mixers that take the place of the layers' and the head's norms; 0 with one stream
    int chosen_blocks; // by each attention layer's indexer; 0 without one

    void *own; // the settings that only its family knows, in a type of that family's
} Config;

static inline bool config_has_experts(const Config *config, int layer) {
    return config->experts.count > 0 && !config->experts.skips_layer[layer];
}

// For the readers: a count, or -1 if it cannot be one. They leave the range checks to config_check.
int config_count(int64_t value);
bool config_set_rope_scaling(RopeConfig *rope, Str name, Error *error);

// Sets all LAYERS_MAX flags but every `period`th.
void config_flag_layers(bool *flags, int64_t period);

// Fills in the sampling that the files leave out, and checks the settings, the family's own too.
bool config_check(Config *config, Error *error);
bool config_stretch(Config *config, const Checkpoint *checkpoint, Yarn yarn, Error *error); // of a checked config
bool config_check_range(const char *name, double value, double low, double high, Error *error);
bool config_check_grouping(const char *name, int heads, int shared_heads, Error *error);

// Writes all but the tensors that decides the numbers. Returns the length, as snprintf does. Cache keys come from this
// text, so an existing family's must keep every byte.
size_t config_write_signature(const Config *config, char *out, size_t size);

// For a family's `sign`.
typedef struct Signature Signature;
__attribute__((format(printf, 2, 3))) void config_sign(Signature *signature, const char *format, ...);
void config_sign_window(const Config *config, Signature *signature); // the shared code does, if a layer has one
