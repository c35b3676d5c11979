// Loads the "assistant" that Google publishes for each Gemma 4 as a drafter.
#pragma once

#include "model/blocks/blocks.h"

bool gemma4_assistant_is_in(const Checkpoint *checkpoint);

// `loader` is set up for the drafter's checkpoint, has the model's settings, and takes any failure.
Drafter *gemma4_assistant_load(Loader *loader, const Trunk *trunk, DrafterInfo *info);
