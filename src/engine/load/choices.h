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
    int chunk;
    bool dropped_drafter;
    ScorerSource scorer;
    VisionSetup vision;
    TowerNote tower_note;
} LoadChoices;

// Fills the model and the limits in `info`. Whether or not it succeeds, the caller must close `drafts` and the
// choices.
bool choose_load(const Checkpoint *checkpoint, const EngineOptions *options, bool has_disk, EngineInfo *info,
                 DraftSetup *drafts, LoadChoices *choices, Error *error);

// Gives a mixture longer chunks, if memory is to spare now. An estimate leaves that out, since the model loads without.
void choose_long_chunks(const EngineOptions *options, bool has_disk, EngineInfo *info, const DraftSetup *drafts,
                        LoadChoices *choices);

// The placement went by the memory that was free when the process started, but other models may have been loaded since.
ModelSizes choices_sizes_now(const LoadChoices *choices);

void choices_close(LoadChoices *choices);
