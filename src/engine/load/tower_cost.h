// What a vision tower takes from the text model, and the sentence in which the log and `hearth info` say so.
#pragma once

#include "engine/placement/placement_search.h"

typedef struct {
    size_t bytes; // on its device and on the host
    int image_tokens;
    bool moves_weights;                // to another device, to RAM, or to another arithmetic
    int context_without, context_with; // the longest that a request could have; 0 if the model would not fit
} TowerCost;

typedef struct {
    bool is_warning;
    char text[sizeof(Error) + 64]; // empty if there is no tower to speak of
} TowerNote;

TowerCost tower_cost(const PlacedModel *with, const PlacedModel *without, int context, int image_tokens);

static inline bool tower_is_free(const TowerCost *cost) {
    return !cost->moves_weights && cost->context_with && cost->context_with >= cost->context_without;
}

// Agents send screenshots unasked, so sight is worth a third of the context.
static inline bool tower_is_affordable(const TowerCost *cost) {
    return !cost->moves_weights && cost->context_with && cost->context_with >= cost->context_without / 3 * 2;
}

TowerNote tower_note_kept(const TowerCost *cost, bool has_smaller_images);
TowerNote tower_note_too_dear(const TowerCost *cost);
TowerNote tower_note_unusable(const Error *problem);
