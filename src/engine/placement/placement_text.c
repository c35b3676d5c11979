#include "engine/placement/placement_text.h"

#include "engine/placement/placement_search.h"

static void append_layers(Buffer *out, int first, int end) {
    if (end - first == 1)
        buffer_printf(out, "layer %d", first);
    else
        buffer_printf(out, "layers %d-%d", first, end - 1);
}

void place_describe(Buffer *out, const ModelSizes *sizes) {
    const Placement *placement = &sizes->placement;
    for (int part = sizes->part_count - 1; part >= 0; part--) {
        int first = placement->first_layers[part], end = part ? placement->first_layers[part - 1] : sizes->layers;
        if (first == end) continue;
        if (end - first == sizes->layers)
            buffer_append_text(out, "all layers");
        else
            append_layers(out, first, end);
        buffer_printf(out, " on %s%s", sizes->parts[part].device.name, part ? "; " : "");
    }
    if (placement->offloaded_layers) {
        buffer_append_text(out, "; the experts of ");
        append_layers(out, 0, placement->offloaded_layers);
        buffer_printf(out, " on %s", sizes->parts[placement->offload_part].device.name);
    }
    if (placement->streamed_layers) {
        buffer_append_text(out, "; the experts of ");
        append_layers(out, 0, placement->streamed_layers);
        buffer_printf(out, " stream from %s", place_streams_from_ram(sizes) ? "RAM" : "disk");
    }
    if (placement->spilled_share)
        buffer_printf(out, "; %d%% of the matrices stay in RAM", CEIL_DIV(100 * placement->spilled_share, WHOLE_SHARE));
    else if (sizes->spilled)
        buffer_append_text(out, "; the embedding stays in RAM");
}
