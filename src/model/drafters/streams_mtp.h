// The multi-token prediction layer of a model with residual streams.
#pragma once

#include "model/blocks/blocks.h"

// As mtp_load, which has pointed `loader` at the layer.
Drafter *streams_mtp_load(Loader *loader, const Loader *model, const Trunk *trunk);
