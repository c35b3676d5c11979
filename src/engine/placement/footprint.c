#include "engine/placement/footprint.h"

#include "backend/gpu/op_limits.h"
#include "backend/program/open_chunk.h"
#include "model/encoders/encoder.h"

#include <math.h>

#define HUGE_PAGE_SLACK (4 * MIB) // the CPU's weights and its rows each end inside a huge page
// Kernels' work space that does not grow with the model, for estimates.
#define CPU_KERNEL_BYTES (10 * MIB)
#define CPU_THREAD_BYTES (384 * KIB)
#define DEVICE_KERNEL_BYTES (256 * MIB)
#define DEVICE_ENCODER_BYTES (32 * MIB) // in place of that
#define PINNING_SLACK (10 * MIB)        // of a layer, each of whose spilled matrices ends inside a large page
#define HELPER_BYTES (64 * MIB)         // of a CPU that helps a GPU, beside its logits

enum {
    TOKENIZER_BYTES_PER_TOKEN = 192,
    // For estimates:
    REPACKING_SHARE = 33,             // repacked weights are at most 3% larger
    ROW_FLOATS_PER_HIDDEN = 24,       // all the activations of one row
    STREAM_FLOATS_PER_HIDDEN = 5,     // with those of each residual stream, if it has several
    INT8_FLOATS_PER_HIDDEN = 14,      // with int8 they may be as many as this, and
    INT8_FLOATS_PER_OPERAND = 3,      // this many for each column of the widest operand
    FP8_FLOATS_PER_HIDDEN = 1,        // with FP8 there is also the residual, rounded in two ways, and
    FP8_COLUMNS_PER_FLOAT = 3,        // the widest operand
    SPILL_SLOT_LAYERS = 2,            // whose spilled weights are on their way at once
    GPU_EXPERT_FLOATS_PER_HIDDEN = 1, // and those of each expert that it chooses
    CPU_EXPERT_FLOATS_PER_HIDDEN = 2,
    PASSING_FLOATS_PER_HIDDEN = 8, // the copies of a row on its way between parts
};

static const PartSizes *first_part(const ModelSizes *sizes) {
    return &sizes->parts[0];
}

// A drafter's own host tables count with its weights, unless those are on a device.
static size_t drafter_bytes(const ModelInfo *info, bool on_device) {
    return info->drafter.weight_bytes + (on_device ? 0 : info->drafter.host_bytes);
}

static void add_up(ModelSizes *sizes) {
    sizes->weights = sizes->expert_cache = sizes->scratch = 0;
    sizes->page_bytes = sizes->state_bytes = sizes->window_bytes = 0;
    sizes->drafter = first_part(sizes)->drafter;
    for (const PartSizes *part = sizes->parts; part < sizes->parts + sizes->part_count; part++) {
        sizes->weights += part->weights;
        sizes->expert_cache += part->expert_cache;
        sizes->scratch += part->scratch;
        sizes->page_bytes += part->slab_bytes[SLAB_PAGE];
        sizes->state_bytes += part->slab_bytes[SLAB_STATE];
        sizes->window_bytes += part->slab_bytes[SLAB_WINDOW];
    }
}

static size_t layer_state_bytes(const ModelInfo *info, const DeviceFacts *device) {
    bool has_open_chunk = device->is_device && device->kind->keeps_open_chunks && !info->mamba.heads;
    return info->state_bytes / (size_t)MAX(info->delta_layers, 1) +
           (has_open_chunk ? open_chunk_bytes(info->delta_key_heads, info->delta_value_heads) : 0);
}

static size_t layer_slab_bytes(const ModelInfo *info, const DeviceFacts *device, SlabKind kind) {
    if (kind == SLAB_STATE) return layer_state_bytes(info, device);
    if (kind == SLAB_WINDOW) return PAGE_TOKENS * info->window.bytes_per_token / (size_t)info->window.layers;
    return PAGE_TOKENS * info->kv_bytes_per_token / (size_t)info->attention_layers;
}

static void place_layer(ModelSizes *sizes, const ModelInfo *info, int index) {
    const Placement *placement = &sizes->placement;
    const LayerInfo *layer = &info->each_layer[index];
    PartSizes *home = &sizes->parts[placement_layer_part(placement, index)];
    PartSizes *mixer = &sizes->parts[placement_moe_part(placement, index)];
    sizes->parts[0].weights -= layer->weight_bytes;
    home->weights += layer->weight_bytes - layer->moe_bytes;
    mixer->weights += layer->moe_bytes;
    if (layer->keeps_slab)
        home->slab_bytes[layer->slab_kind] += layer_slab_bytes(info, &home->device, layer->slab_kind);
    if (index >= placement->streamed_layers || !layer->expert_bytes) return;
    mixer->weights -= layer->expert_bytes;
    mixer->expert_cache = placement->expert_cache_bytes;
    if (!device_streams_from_disk(&mixer->device))
        sizes->for_devices += layer->expert_bytes + layer->expert_bytes / REPACKING_SHARE;
}

static size_t estimate_scratch(const ModelInfo *info, const PartSizes *part, size_t column_bytes,
                               const Placement *placement) {
    bool on_device = part->device.is_device, is_int8 = placement->is_int8;
    int experts = info->experts.layers ? info->experts.chosen + 1 : 0;
    int floats = ROW_FLOATS_PER_HIDDEN;
    if (on_device && is_int8)
        floats =
            MAX(floats, INT8_FLOATS_PER_HIDDEN + INT8_FLOATS_PER_OPERAND * info->widest_operand / info->hidden_size);
    if (on_device && placement->is_fp8)
        floats += FP8_FLOATS_PER_HIDDEN + CEIL_DIV(info->widest_operand, FP8_COLUMNS_PER_FLOAT * info->hidden_size);
    floats += info->streams * STREAM_FLOATS_PER_HIDDEN;
    floats += experts * (on_device && !is_int8 ? GPU_EXPERT_FLOATS_PER_HIDDEN : CPU_EXPERT_FLOATS_PER_HIDDEN);
    return (size_t)floats * column_bytes + part->weights / REPACKING_SHARE +
           (size_t)part->device.threads * CPU_THREAD_BYTES +
           (on_device ? DEVICE_KERNEL_BYTES : CPU_KERNEL_BYTES + HUGE_PAGE_SLACK);
}

static size_t spilled_part(const Placement *placement, size_t bytes) {
    return bytes * (size_t)placement->spilled_share / WHOLE_SHARE;
}

// Takes what stays in RAM off the first part. Returns the scratch through which it streams.
static size_t spill(ModelSizes *sizes, const ModelInfo *info, size_t logit_bytes) {
    const Placement *placement = &sizes->placement;
    sizes->spilled =
        spilled_part(placement, info->spillable_bytes) + (placement->spills_tables ? info->table_bytes : 0);
    sizes->parts[0].weights -= sizes->spilled;
    sizes->for_devices += sizes->spilled + sizes->spilled / REPACKING_SHARE;
    if (placement->cpu_helps) sizes->for_devices += HELPER_BYTES + spilled_part(placement, logit_bytes);
    if (placement->spilled_share) sizes->for_devices += MIN((size_t)info->layers * PINNING_SLACK, sizes->spilled);
    size_t largest = 0;
    for (int i = 0; i < info->layers; i++) largest = MAX(largest, info->each_layer[i].spillable_bytes);
    return SPILL_SLOT_LAYERS * spilled_part(placement, largest);
}

ModelSizes sizes_estimate(const ModelInfo *info, const Devices *devices, const ModelLimits *limits) {
    bool on_device = devices->items[0].is_device;
    ModelSizes sizes = {
        .is_estimate = true,
        .layers = info->layers,
        .placement = limits->placement,
        .part_count = devices->count,
        .parts[0] = {.weights = info->weight_bytes,
                     .drafter = drafter_bytes(info, on_device),
                     .scorer = limits->scorer_bytes,
                     .tower = limits->tower_bytes,
                     .slab_bytes[SLAB_PAGE] = info->drafter.kv_bytes_per_token * PAGE_TOKENS,
                     .slab_bytes[SLAB_STATE] = info->delta_layers ? 0 : info->drafter.ring_bytes},
        .on_device = on_device,
        .images = limits->image_bytes,
        .tokenizer = MIB + (size_t)info->vocabulary * TOKENIZER_BYTES_PER_TOKEN +
                     (on_device ? info->drafter.host_bytes : 0) + info->ngrams.held_bytes,
        .window_pages = CEIL_DIV(info->window.size + limits->max_rows, PAGE_TOKENS) + 1,
    };
    for (int i = 0; i < devices->count; i++) {
        sizes.parts[i].device = devices->items[i];
        sizes.parts[i].device.available = devices->items[i].available_at_start;
        sizes.gpu_count += devices->items[i].is_device;
    }
    for (int i = 0; i < info->layers; i++) place_layer(&sizes, info, i);
    size_t logit_bytes = (size_t)limits->max_samples * (size_t)info->vocabulary * sizeof(float);
    size_t slot_bytes = spill(&sizes, info, logit_bytes);

    size_t column_bytes = (size_t)limits->max_rows * (size_t)info->hidden_size * sizeof(float);
    int used_parts = 0;
    for (PartSizes *part = sizes.parts; part < sizes.parts + sizes.part_count; part++) {
        if (!part->weights && (part > sizes.parts || !sizes.spilled)) continue;
        part->scratch = estimate_scratch(info, part, column_bytes, &limits->placement);
        used_parts++;
    }
    sizes.parts[0].scratch += logit_bytes + slot_bytes;
    if (used_parts > 1) sizes.for_devices += (size_t)(PASSING_FLOATS_PER_HIDDEN + 3 * info->streams) * column_bytes;
    add_up(&sizes);
    return sizes;
}

static ModelSizes estimate_encoder_on(const ModelInfo *info, const DeviceFacts *device) {
    ModelSizes sizes = sizes_estimate(info, &(Devices){.count = 1, .items = {*device}}, &(ModelLimits){0});
    PartSizes *part = sizes.parts;
    if (device->is_device) part->scratch -= DEVICE_KERNEL_BYTES - DEVICE_ENCODER_BYTES;
    part->scratch +=
        ENCODER_INPUTS_MAX * (device->is_device ? info->encoder.device_span_bytes : info->encoder.span_bytes);
    part->slab_bytes[SLAB_PAGE] = PAGE_TOKENS * info->encoder.row_bytes;
    sizes.tokenizer += info->encoder.host_bytes;
    add_up(&sizes);
    return sizes;
}

// The rows that are pooled pass through the host.
ModelSizes sizes_estimate_encoder(const ModelInfo *info, const Devices *devices, int rows) {
    const DeviceFacts *first = devices->items;
    ModelSizes sizes = estimate_encoder_on(info, first + devices->count - 1);
    if (first->is_device && gpu_attends_spans_with(info->head_size)) {
        PartSizes on_cpu = sizes.parts[0];
        sizes = estimate_encoder_on(info, first);
        sizes.encoder.on_cpu = on_cpu;
        sizes.for_devices = (size_t)rows * (size_t)info->hidden_size * sizeof(float);
    }
    sizes.gpu_count = first->is_device;
    sizes.encoder.context = info->context;
    sizes.encoder.rows = rows;
    return sizes;
}

ModelSizes sizes_with_encoder_on_cpu(const ModelSizes *sizes) {
    ModelSizes moved = *sizes;
    moved.parts[0] = sizes->encoder.on_cpu;
    moved.encoder.on_cpu = (PartSizes){0};
    moved.on_device = false;
    moved.for_devices = 0;
    add_up(&moved);
    return moved;
}

void sizes_measure_encoder(ModelSizes *sizes, const Backend *backend) {
    BackendMemory used = backend->table->memory(backend);
    sizes->is_estimate = false;
    sizes->weights = sizes->parts->weights = used.weights;
    sizes->scratch = sizes->parts->scratch = sizes_measure_scorer(backend) - used.weights;
    sizes->for_devices = used.host;
}

size_t sizes_estimate_scorer(const ModelInfo *info, const DeviceFacts *device, int context) {
    const ModelLimits limits = {.max_rows = device->preferred_rows, .max_samples = 1};
    ModelSizes sizes = sizes_estimate(info, &(Devices){.count = 1, .items = {*device}}, &limits);
    return part_fixed_bytes(sizes.parts) + sizes_of_sequence(&sizes, context);
}

size_t sizes_measure_scorer(const Backend *backend) {
    BackendMemory used = backend->table->memory(backend);
    return used.weights + used.scratch + used.slabs + (backend->is_device ? 0 : HUGE_PAGE_SLACK);
}

// Each set of rows may end inside a huge page. A GPU's attention has a copy of its heads, beside its staged input.
size_t sizes_estimate_tower(const TowerInfo *tower, const DeviceFacts *device) {
    size_t weights = tower->weight_bytes + tower->weight_bytes / REPACKING_SHARE;
    size_t rows = tower->row_bytes + tower->staging_bytes;
    if (device->is_device) return weights + rows - tower->operand_bytes / 2 + DEVICE_KERNEL_BYTES / 2;
    rows += tower->passing_bytes;
    return weights + rows + (size_t)device->threads * CPU_THREAD_BYTES + CPU_KERNEL_BYTES + 2 * HUGE_PAGE_SLACK;
}

static void measure_part(PartSizes *part, const ModelInfo *info, const Backend *backend, bool has_drafter) {
    BackendMemory used = backend->table->memory(backend);
    part->weights = used.weights - MIN(used.weights, has_drafter ? info->drafter.weight_bytes : 0);
    part->expert_cache = used.expert_cache;
    part->scratch = used.scratch + (backend->is_device ? 0 : HUGE_PAGE_SLACK);
    for (SlabKind kind = SLAB_PAGE; kind < SLAB_JOURNAL; kind++)
        part->slab_bytes[kind] = backend->table->slab_bytes(backend, kind);
    if (!info->delta_layers && !info->drafter.ring_bytes) part->slab_bytes[SLAB_STATE] = 0;
    part->device.available = used.available;
}

ModelSizes sizes_measure(const ModelSizes *estimate, const ModelInfo *info, const Backend *backend) {
    ModelSizes sizes = *estimate;
    sizes.is_estimate = false;
    sizes.for_devices = backend->table->memory(backend).host;
    PartSizes *end = sizes.parts + sizes.part_count;
    for (int i = 0; i < sizes.part_count; i++)
        measure_part(&sizes.parts[i], info, backend->part_count ? backend->parts[i] : backend, i == 0);
    for (PartSizes *part = sizes.parts; part < end; part++)
        for (const PartSizes *other = sizes.parts; other < end; other++)
            if (strcmp(other->device.name, part->device.name) == 0)
                part->device.available += part_fixed_bytes(other) - other->tower;
    add_up(&sizes);
    return sizes;
}

size_t sizes_widening(const ModelInfo *info) {
    size_t growth = 0;
    for (WeightType type = 0; type < WEIGHT_TYPE_COUNT; type++) {
        WeightLayout layout = weight_type_layout(type);
        if (!codebook_has_grid(layout.codebook)) continue;
        size_t block_bytes = tensor_stored_bytes(type, layout, (size_t)layout.block);
        growth += info->type_bytes[type] / block_bytes * (WIDE_BLOCK_BYTES - block_bytes);
    }
    return growth;
}

// Resuming needs the snapshot and its copy at once, each with the pages that it lies in.
static size_t resuming_bytes(const ModelSizes *sizes) {
    return (size_t)(2 + sizes->spare_states) * sizes->state_bytes + sizes->page_bytes + sizes->window_bytes;
}

size_t sizes_of_sequence(const ModelSizes *sizes, int context) {
    size_t pages = CEIL_DIV((size_t)context, PAGE_TOKENS);
    return resuming_bytes(sizes) + pages * sizes->page_bytes +
           MIN(pages, (size_t)sizes->window_pages) * sizes->window_bytes;
}

int sizes_longest_context(const ModelSizes *sizes, size_t slab_bytes) {
    size_t left = slab_bytes - MIN(slab_bytes, resuming_bytes(sizes));
    size_t pages = left / (sizes->page_bytes + sizes->window_bytes), held = (size_t)sizes->window_pages;
    if (pages >= held) pages = (left - held * sizes->window_bytes) / sizes->page_bytes;
    return (int)MIN(pages * PAGE_TOKENS, INT32_MAX);
}

double part_slab_share(const ModelSizes *sizes, const PartSizes *part) {
    const size_t whole[] = {
        [SLAB_PAGE] = sizes->page_bytes, [SLAB_STATE] = sizes->state_bytes, [SLAB_WINDOW] = sizes->window_bytes};
    double share = 0;
    for (size_t kind = 0; kind < COUNT_OF(whole); kind++)
        if (whole[kind]) share = fmax(share, (double)part->slab_bytes[kind] / (double)whole[kind]);
    return share;
}
