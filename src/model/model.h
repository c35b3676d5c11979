// A model on a back end: its description, read from a checkpoint, and its loaded weights.
#pragma once

#include "model/blocks/placement.h"
#include "model/config/info.h"
#include "model/drafters/drafter.h"

typedef struct Model Model;

// Checks the settings, and every tensor's presence and shape, without reading weights.
bool model_describe(const Checkpoint *checkpoint, ModelInfo *info, Error *error);

bool model_describe_with(const Checkpoint *checkpoint, Quantization quantization, Yarn yarn,
                         const DrafterSource *drafter, ModelInfo *info, Error *error);

// Appends a pointer to each tensor that loading takes without a drafter, in its order. Checks as model_describe does.
bool model_load_order(const Checkpoint *checkpoint, Buffer *order, Error *error);

typedef struct {
    int max_rows, max_spans, max_samples; // of one step
    int max_positions;
    _Atomic size_t *loaded_bytes; // counts the stored bytes of the weights as they load; may be NULL
    Placement placement;
    size_t tower_bytes, image_bytes; // that placing it must leave free on its first device, and on the host
    size_t scorer_bytes;             // that placing it must leave free on its first device
    bool sees;                       // steps may have an image's rows
    bool weighs_keys;                // steps may ask for key weights
    Quantization quantization;       // of float matrices
    Yarn yarn;
} ModelLimits;

// Loads the weights and prepares the back end, whose steps then run this model. Keeps nothing of the checkpoints.
// `drafter` may be NULL.
Model *model_load(const Checkpoint *checkpoint, const DrafterSource *drafter, Backend *backend,
                  const ModelLimits *limits, Error *error);
void model_destroy(Model *model); // after the back end's last step

const ModelInfo *model_info(const Model *model);

// Adds to each candidate's score how well it follows `previous`: given its row's features by DFlash2's selector, or
// with NULL for those by DSpark's Markov head.
void model_rescore_drafts(const Model *model, int32_t previous, const float *features, ScoredToken *candidates,
                          int count);
