// Which message or tool each part of a prompt comes from, to explain a miss of the cache.
#pragma once

#include "chat/prompt/rendering.h"

typedef enum {
    PART_TEMPLATE, // the template's own text before all else
    PART_TOOL,
    PART_TOOLS_END, // what follows the last tool
    PART_SYSTEM,    // one of the system messages that open the conversation
    PART_MESSAGE,
    PART_OPENER,
} PartKind;

// It lasts until the next begins.
typedef struct {
    size_t begin;
    PartKind kind;
    size_t message;      // its index in the conversation that is shown; their count for the opener
    size_t source_index; // of a message
    Str tool;            // its name, borrowed
    size_t image;        // of a change that lies in an image, its number from 1 among the prompt's; 0 in the map
} PromptPart;

// Fills an empty buffer with PromptPart items in order, whose `begin` is an offset in the text. A message or tool that
// cannot be found there, such as an empty one, is counted with the one before it.
void prompt_map_build(Buffer *map, const TurnForm *form, const Conversation *conversation, const Rendering *rendering);

PromptPart prompt_map_find(const Buffer *map, size_t position);
