// What Gemma 4's own drafter takes from the family: it is a small stack of the same layers.
#pragma once

#include "model/blocks/blocks.h"
#include "model/config/family.h"

extern const Family family_gemma4;

// Records one layer of a trunk that the family has loaded, on that trunk's residual.
void gemma4_layer(const Trunk *trunk, Pass *pass, int index);

// For a stack that only reads the KV of another model.
void gemma4_borrow_kv(Trunk *trunk);
