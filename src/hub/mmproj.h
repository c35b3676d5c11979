// Which mmproj file goes with a GGUF model. Two models of one width can load each other's, and would then see nonsense,
// so a file is taken only if its name or its place ties it to the model.
#pragma once

#include "hub/listing.h"

const HubFile *mmproj_choose(const HubListing *listing, const char *model_path); // in a repository; NULL if none

// On the disk. The path is in the arena, and NULL if there is none.
const char *mmproj_find(Arena *arena, const char *model_path);
