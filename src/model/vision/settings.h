// A tower's settings, in one form for every file format.
#pragma once

#include "model/config/config.h"
#include "model/vision/tower.h"

typedef struct {
    Config stack;     // its layers, widths and heads, its epsilon, and the base of its RoPE
    int patch_side;   // in pixels
    int merged_side;  // the patches along one side of a token
    int table_side;   // the learned positions along one side
    int output_width; // the model's hidden size
    bool is_embedder; // Gemma 4 12B's, which has no layers
    VisionInfo vision;
} TowerSettings;

bool tower_read_settings(const Checkpoint *files, const ModelInfo *model, int most_tokens, TowerSettings *settings,
                         Error *error);
