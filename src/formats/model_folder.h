// Which files of a folder make up its model.
#pragma once

#include "base/arena.h"
#include "base/buffer.h"

// Each appends paths (const char * items, held in `arena`), and none if the folder has no such model.
bool model_folder_safetensors(Arena *arena, const char *folder, Buffer *paths, Error *error); // every shard
bool model_folder_ggufs(Arena *arena, const char *folder, Buffer *paths, Error *error);       // one file a model

// By a file's name: vision projectors, importance matrices and drafters are GGUF files too, but no models.
bool gguf_is_companion(const char *name);
