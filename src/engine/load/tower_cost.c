#include "engine/load/tower_cost.h"

#include <stdio.h>

#define LEFT_OUT "the model will not see images, since its tower is left out: "

static bool lie_alike(const ModelSizes *one, const ModelSizes *other) {
    const Placement *a = &one->placement, *b = &other->placement;
    bool is_same = one->part_count == other->part_count && a->offloaded_layers == b->offloaded_layers &&
                   a->streamed_layers == b->streamed_layers && a->expert_cache_bytes == b->expert_cache_bytes &&
                   a->spilled_share == b->spilled_share && a->spills_tables == b->spills_tables &&
                   a->is_int8 == b->is_int8;
    for (int i = 0; is_same && i < one->part_count; i++)
        is_same = a->first_layers[i] == b->first_layers[i] &&
                  strcmp(one->parts[i].device.name, other->parts[i].device.name) == 0;
    return is_same;
}

TowerCost tower_cost(const PlacedModel *with, const PlacedModel *without, int context, int image_tokens) {
    return (TowerCost){.bytes = with->sizes.parts->tower + with->sizes.images,
                       .image_tokens = image_tokens,
                       .moves_weights = !lie_alike(&with->sizes, &without->sizes),
                       .context_without = MIN(without->longest_context, context),
                       .context_with = MIN(with->longest_context, context)};
}

typedef struct {
    char text[160];
} Price;

static Price price_of(const TowerCost *cost) {
    char effect[80] = "none of the context";
    if (!cost->context_with)
        snprintf(effect, sizeof effect, "the model does not fit beside it");
    else if (cost->moves_weights)
        snprintf(effect, sizeof effect, "displaces weights of the model");
    else if (cost->context_with < cost->context_without)
        snprintf(effect, sizeof effect, "shortens the longest context from %d to %d tokens", cost->context_without,
                 cost->context_with);
    Price price;
    snprintf(price.text, sizeof price.text, "for images of up to %d tokens takes %zu MiB, and %s", cost->image_tokens,
             CEIL_DIV(cost->bytes, MIB), effect);
    return price;
}

TowerNote tower_note_kept(const TowerCost *cost, bool has_smaller_images) {
    TowerNote note = {.is_warning = has_smaller_images || !tower_is_free(cost)};
    snprintf(note.text, sizeof note.text, "a vision tower %s. %s--no-vision gives that back", price_of(cost).text,
             has_smaller_images ? "Memory is short for larger images, which --image-tokens allows. " : "");
    return note;
}

TowerNote tower_note_too_dear(const TowerCost *cost) {
    TowerNote note = {.is_warning = true};
    snprintf(note.text, sizeof note.text, LEFT_OUT "one %s. To have it anyway, set --image-tokens %d",
             price_of(cost).text, cost->image_tokens);
    return note;
}

TowerNote tower_note_unusable(const Error *problem) {
    TowerNote note = {.is_warning = true};
    snprintf(note.text, sizeof note.text, LEFT_OUT "%s", problem->message);
    return note;
}
