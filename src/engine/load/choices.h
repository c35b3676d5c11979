// Makes every choice that a load needs from the files' headers alone: the drafter, the devices, the size of the steps
// and the placement.
#pragma once

#include "engine/load/tower_cost.h"
#include "engine/sparse/scorer.h"
#include "engine/speculative/draft_setup.h"
#include "engine/vision/vision_setup.h"

typedef struct {
    Devices devices; // all that were on offer
    PlacedModel placed;
    ModelLimits limits;
    bool dropped_drafter;
    ScorerSource scorer;
    VisionSetup vision;
    TowerNote tower_note;
} LoadChoices;

// Fills the model and the limits in `info`. Whether or not it succeeds, the caller must close `drafts` and the
// choices.
bool choose_load(const Checkpoint *checkpoint, const EngineOptions *options, bool has_disk, EngineInfo *info,
                 DraftSetup *drafts, LoadChoices *choices, Error *error);
void choices_close(LoadChoices *choices);
