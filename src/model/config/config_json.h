// Settings from config.json and generation_config.json, with transformers' defaults.
#pragma once

#include "model/config/config.h"

int setting_count(const Json *object, const char *key, int64_t fallback);
double setting_number(const Json *object, const char *key, double fallback);

// Both need the config's family. The stack is what a drafter has in common with a model.
bool config_from_json(const Checkpoint *checkpoint, Config *config, Error *error);
bool config_stack_from_json(const Json *text, Config *config, Error *error);

// Sets how positions are scaled, from a `rope_scaling` or `rope_parameters` object, which may be NULL.
bool config_rope_scaling_from_json(const Json *scaling, int context, RopeConfig *rope, Error *error);

// If `layer_types` is there, flags those of the first `count` layers that are of `kind`, and refuses any other that is
// not full attention, which transformers renames where it has an indexer. A family with one kind of layer passes NULL
// for both.
bool config_layer_types_from_json(const Json *text, int count, const char *kind, bool *flags, Error *error);

// Reads which layers of a Qwen3 have experts.
void config_sparse_layers_from_json(const Json *text, Config *config);

// These refuse settings that would change the forward pass, and so must not be passed over.
bool config_require_activation(const Json *text, const char *key, const char *name, const char *alias,
                               Error *error); // by either name, or by default
bool config_require_silu(const Json *text, Error *error);
bool config_require_hidden_silu(const Json *text, Error *error); // whatever gates the delta layers' output
bool config_require_gelu_tanh(const Json *text, Error *error);
bool config_refuse_flag(const Json *text, const char *key, Error *error);
