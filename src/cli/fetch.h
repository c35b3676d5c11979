// Turns a MODEL argument into a path, showing any download on standard error.
#pragma once

#include "base/arena.h"

// Returns a path for checkpoint_open, in `arena`. `check_for_update` asks the hub even if the cache has a copy.
const char *fetch_model(Arena *arena, const char *model, bool check_for_update, Error *error);
