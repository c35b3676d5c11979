// Finds a model's tower from the options, without reading its weights.
#pragma once

#include "engine/options.h"
#include "model/vision/tower.h"

// `{0}` is that of a model that cannot see.
typedef struct {
    const Checkpoint *borrowed; // the model's files, if the tower is in those
    Checkpoint *files;          // its own hold on the tower's
    TowerOptions options;
    TowerInfo info;
    Error problem; // why a tower that is there is not used; STATUS_OK otherwise
} VisionSetup;

// A model is served without a tower that Hearth lacks, or that came with it and is faulty. But it fails for an mmproj
// file that the options name, if that is faulty or another model's.
bool vision_setup_open(VisionSetup *setup, const Checkpoint *checkpoint, const ModelInfo *model,
                       const EngineOptions *options, Error *error);

bool vision_setup_limit(VisionSetup *setup, const ModelInfo *model, int most_tokens, Error *error);
bool vision_setup_keep_files(VisionSetup *setup, Error *error); // sets `files`, for a load that comes later
void vision_setup_close(VisionSetup *setup);                    // keeps only the problem
