// What can be told of a model without loading it, such as whether it is worth its download. None of these downloads
// its weights.
#pragma once

#include "engine/load/tower_cost.h"
#include "engine/options.h"
#include "hub/hub.h"

// Where a model would be placed and what it would take, from its files' headers alone. `tower` may be NULL.
bool preflight_estimate(const Checkpoint *checkpoint, const EngineOptions *options, bool has_disk, ModelInfo *info,
                        ModelSizes *sizes, TowerNote *tower, Error *error);

bool preflight_describe(const Checkpoint *model, ModelInfo *info, Error *error); // a chat model or an encoder

// Its family, its types of weights and its tokenizer are ones that Hearth runs.
bool preflight_is_supported(const Checkpoint *model, Error *error);

// It suits the options, and may fit the memory that they give.
bool preflight_fits(const Checkpoint *model, const EngineOptions *options, Error *error);

HubCheck preflight_check(const EngineOptions *options); // both; borrows the options
