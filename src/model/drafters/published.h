// The drafters that have been published for particular models.
#pragma once

#include "formats/checkpoint.h"
#include "model/config/info.h"

// The hub name of one that would serve the model better than the drafter in `info`, or NULL.
const char *drafter_published_for(const Checkpoint *model, const ModelInfo *info);
