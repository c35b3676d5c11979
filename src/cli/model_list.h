// Turns the operands of `serve`, or the settings file's sections, into the pool's models.
#pragma once

#include "cli/settings.h"
#include "server/pool.h"

const char *model_id_of(Arena *arena, const char *operand); // NULL without memory

// Downloads those that name the hub. Of a folder of models, those that cannot be read are left out with a warning.
bool model_list_fill(ModelPool *pool, const TextList *operands, Settings *settings, Error *error);
