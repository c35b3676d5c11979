#include "backend/portable/encoder/span_attention.h"

#include "backend/portable/kernels/encoder/arguments.h"

#include <math.h>

enum { TILE_QUERIES_MAX = 2 * SPAN_BATCH_KEYS, PREPARE_THREADS = 64, FMA_THREADS = 2 * TILE_QUERIES_MAX };

static uint32_t padded_size(const AttentionLayer *layer) {
    return 8 * SPAN_OCTETS(layer->head_size);
}

size_t span_attention_layer_scratch_bytes(const AttentionLayer *layer, uint32_t max_rows) {
    return sizeof(uint16_t) * max_rows * (layer->query_heads + 2 * layer->kv_heads) * padded_size(layer);
}

static Kernel attending_kernel(const PortableDevice *device, uint32_t head_size) {
    const DeviceTraits *traits = &device->traits;
    if (!traits->tile_m) return (Kernel){"span_fma", FMA_THREADS, {head_size, TILE_QUERIES_MAX}};
    uint32_t subgroups = MIN(TILE_QUERIES_MAX / traits->tile_m, KERNEL_THREADS_MAX / traits->subgroup_size);
    return (Kernel){"span_tiles",
                    subgroups * traits->subgroup_size,
                    {head_size, subgroups * traits->tile_m, device->gpu.is_software ? 1 : SPAN_BATCH_KEYS}};
}

void launch_span_attention(GpuCommands *commands, const SpanTables *step, const AttentionLayer *layer,
                           Address scratch) {
    AttentionPrepareArguments preparing = attention_prepare_arguments(step, layer, scratch, step->row_count);
    launch(commands, &(Kernel){"span_prepare", PREPARE_THREADS, {layer->head_size}},
           &(Dispatch){{step->row_count},
                       &preparing,
                       sizeof preparing,
                       128.0 * step->row_count * preparing.head_count * layer->head_size});
    launch_barrier(commands);

    const DeviceTraits *traits = &portable_device_of(commands)->traits;
    Kernel kernel = attending_kernel(portable_device_of(commands), layer->head_size);
    SpanAttentionArguments arguments = {.spans = step->spans,
                                        .prepared = scratch,
                                        .results = layer->output,
                                        .score_scale = layer->scale * (float)M_LOG2E,
                                        .sees_ahead = layer->sees_ahead,
                                        .query_heads = layer->query_heads,
                                        .kv_heads = layer->kv_heads,
                                        .row_count = step->row_count};
    uint32_t queries = kernel.constants[1], tiles = CEIL_DIV(step->longest_span, queries);
    // Of one tile of each span, for all heads. The keys and values count as if no cache held them.
    double tile_work =
        2.0 * layer->query_heads * step->row_count * padded_size(layer) * (queries / (traits->tile_m ? 4.0 : 1.0) + 32);
    uint32_t slice = (uint32_t)MIN(MAX(DISPATCH_WORK_MAX / tile_work, 1), tiles);
    for (; arguments.first_tile < tiles; arguments.first_tile += slice) {
        uint32_t count = MIN(slice, tiles - arguments.first_tile);
        launch(commands, &kernel,
               &(Dispatch){
                   {count, layer->query_heads, step->span_count}, &arguments, sizeof arguments, tile_work * count});
    }
}
