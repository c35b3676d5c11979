#pragma once

#include "cache/store.h"
#include "formats/checkpoint.h"

// A digest of every tensor's name, type, shape and bytes. The store remembers it by the files' identity and change
// times, so only a new or changed model is read in full.
bool weights_digest(const Checkpoint *checkpoint, Store *store, Key *digest, Error *error);
