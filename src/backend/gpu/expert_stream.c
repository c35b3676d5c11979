#include "backend/gpu/expert_stream.h"

#include "backend/gpu/replays.h"
#include "base/log.h"

#include <assert.h>

enum {
    SHARE_UNIT = EXPERTS_MAX, // a layer's share of its experts is counted in parts of this
    STAGING_SHARE = 4,        // each staging buffer takes at most one part in so many of the cache
    SATURATING_CHOICES = 8,   // of each expert on average, in a step that will need nearly all
};

static_assert((int)REPLAY_ROWS_MAX < PREFETCH_ROWS_LEAST, "commands that replay cannot prefetch experts");

static const char purpose[] = "the experts' cache";

StreamedLayer *expert_stream_add_layer(ExpertStream *stream, int count, size_t expert_bytes, Error *error) {
    StreamedLayer *layer = ARENA_NEW(&stream->gpu->arena, StreamedLayer, 1);
    if (!layer) return FAIL_NULL(error, STATUS_NO_MEMORY, "out of memory");
    *layer = (StreamedLayer){.count = count, .expert_bytes = expert_bytes, .next = stream->layers};
    size_t size = (size_t)count * expert_bytes + stream->overread_bytes;
    if (!gpu_keep(stream->gpu, GPU_MEMORY_HOST, size, "experts", &stream->host_bytes, &layer->home, error)) return NULL;
    stream->layers = layer;
    return layer;
}

void expert_stream_add_use(ExpertStream *stream, const StreamedLayer *layer, int chosen, StreamUse *last,
                           StreamUse *use) {
    *use = (StreamUse){.layer = layer, .index = last ? last->index + 1 : 0};
    if (last) last->following = layer;
    int rows = MAX(SATURATING_CHOICES * layer->count / chosen, PREFETCH_ROWS_LEAST);
    stream->prefetch_rows = MAX(stream->prefetch_rows, rows);
}

static int slots_at(const StreamedLayer *layer, int share) {
    return layer->count * share / SHARE_UNIT;
}

static size_t staging_at(const ExpertStream *stream, int share, size_t room) {
    size_t most = 0;
    for (const StreamedLayer *layer = stream->layers; layer; layer = layer->next) {
        size_t absent = (size_t)(layer->count - slots_at(layer, share)),
               fitting = room / STAGING_SHARE / layer->expert_bytes;
        most = MAX(most, MIN(absent, fitting) * layer->expert_bytes);
    }
    return most;
}

static size_t bytes_at(const ExpertStream *stream, int share, size_t room) {
    size_t bytes = 2 * staging_at(stream, share, room);
    for (const StreamedLayer *layer = stream->layers; layer; layer = layer->next)
        bytes += (size_t)slots_at(layer, share) * layer->expert_bytes;
    return bytes;
}

// A layer starts with its first experts in the cache.
static bool fill_slots(Gpu *gpu, StreamedLayer *layer, size_t *scratch_bytes, Error *error) {
    size_t shifts = (size_t)layer->count * sizeof(ptrdiff_t), ints = (size_t)layer->count * sizeof(int);
    GpuMemory tables;
    if (!gpu_keep(gpu, GPU_MEMORY_DEVICE, shifts + 2 * ints, purpose, scratch_bytes, &tables, error) ||
        !gpu_keep(gpu, GPU_MEMORY_HOST, ints, purpose, NULL, &layer->host_slot_of, error))
        return false;
    layer->shifts = gpu_memory_slice(tables, 0, shifts);
    layer->slot_of = gpu_memory_slice(tables, shifts, ints);
    layer->ages = gpu_memory_slice(tables, shifts + ints, ints);
    int *slot_of = layer->host_slot_of.host;
    for (int expert = 0; expert < layer->count; expert++) slot_of[expert] = expert < layer->slot_count ? expert : -1;
    return gpu_copy(gpu, GPU_QUEUE_COMPUTE, layer->slot_of, layer->host_slot_of, error) &&
           gpu_copy(gpu, GPU_QUEUE_COMPUTE, layer->slots, gpu_memory_slice(layer->home, 0, layer->slots.size), error);
}

bool expert_stream_prepare(ExpertStream *stream, size_t cache_bytes, size_t *scratch_bytes, Error *error) {
    if (!stream->layers) return true;
    size_t room = cache_bytes - MIN(cache_bytes, stream->overread_bytes);
    int share = SHARE_UNIT;
    while (bytes_at(stream, share, room) > room) share--;
    size_t size = bytes_at(stream, share, room);
    GpuMemory cache;
    if (!gpu_keep(stream->gpu, GPU_MEMORY_DEVICE, size ? size + stream->overread_bytes : 0, purpose,
                  &stream->cache_bytes, &cache, error))
        return false;
    stream->staging_bytes = staging_at(stream, share, room);
    stream->staging = gpu_memory_slice(cache, 0, 2 * stream->staging_bytes);
    size_t used = stream->staging.size;
    for (StreamedLayer *layer = stream->layers; layer; layer = layer->next) {
        layer->slot_count = slots_at(layer, share);
        layer->slots = gpu_memory_slice(cache, used, (size_t)layer->slot_count * layer->expert_bytes);
        used += layer->slots.size;
        if (!fill_slots(stream->gpu, layer, scratch_bytes, error)) return false;
    }
    return gpu_wait(stream->gpu, GPU_QUEUE_COMPUTE, error);
}

static StreamStaging staging_of(const ExpertStream *stream, const StreamedLayer *layer, size_t offset, size_t size) {
    return (StreamStaging){.memory = gpu_memory_slice(stream->staging, offset, size),
                           .count = (int)MIN(size / layer->expert_bytes, EXPERTS_MAX)};
}

static StreamStaging prefetch_staging(const ExpertStream *stream, const StreamedLayer *layer, int buffer) {
    StreamStaging staging = staging_of(stream, layer, (size_t)buffer * stream->staging_bytes, stream->staging_bytes);
    staging.is_prefetched = true;
    return staging;
}

// A step that does not prefetch has both buffers for each layer.
StreamStaging expert_stream_staging(const ExpertStream *stream, const StreamUse *use, int row_count) {
    return row_count >= stream->prefetch_rows ? prefetch_staging(stream, use->layer, use->index % 2)
                                              : staging_of(stream, use->layer, 0, stream->staging.size);
}

// Copies the experts that are not in the cache, by runs. The host's view of the cache is that of the last step's end,
// which a step that prefetches does not change.
static bool prefetch(ExpertStream *stream, const StreamedLayer *layer, int buffer, Error *error) {
    Gpu *gpu = stream->gpu;
    if (!gpu->device->table->order(gpu->device, GPU_QUEUE_LOAD, stream->spent[buffer], error)) return false;
    GpuCommands *commands = gpu_begin(gpu, GPU_QUEUE_LOAD, error);
    if (!commands) return false;
    const int *slot_of = layer->host_slot_of.host;
    StreamStaging staging = prefetch_staging(stream, layer, buffer);
    size_t used = 0;
    for (int first = 0, end, room = staging.count; first < layer->count; first = end + 1) {
        for (end = first; end < layer->count && slot_of[end] < 0 && room > 0; end++) room--;
        size_t size = (size_t)(end - first) * layer->expert_bytes;
        if (size)
            gpu->device->table->copy(commands, gpu_memory_slice(staging.memory, used, size),
                                     gpu_memory_slice(layer->home, (size_t)first * layer->expert_bytes, size));
        used += size;
    }
    bool ok = gpu_submit(gpu, commands, error);
    stream->filled[buffer] = gpu->latest[GPU_QUEUE_LOAD];
    return ok;
}

bool expert_stream_await(ExpertStream *stream, GpuEncoder *encoder, const StreamUse *use) {
    Error *error = &encoder->commands->error;
    int buffer = use->index % 2;
    return error->status == STATUS_OK && (use->index > 0 || prefetch(stream, use->layer, buffer, error)) &&
           (!use->following || prefetch(stream, use->following, 1 - buffer, error)) &&
           gpu_encoder_cut(encoder, stream->filled[buffer]);
}

bool expert_stream_release(ExpertStream *stream, GpuEncoder *encoder, const StreamUse *use) {
    bool ok = gpu_encoder_cut(encoder, (GpuTicket){0});
    stream->spent[use->index % 2] = stream->gpu->latest[GPU_QUEUE_COMPUTE];
    return ok;
}

bool expert_stream_save_ages(ExpertStream *stream, Buffer *bytes, Error *error) {
    GpuDevice *device = stream->gpu->device;
    for (const StreamedLayer *layer = stream->layers; layer; layer = layer->next) {
        int ages[EXPERTS_MAX];
        if (!device->table->read(device, layer->ages, ages, error)) return false;
        buffer_append(bytes, ages, layer->ages.size);
    }
    return !bytes->failed || FAIL_NO_MEMORY(error);
}

static bool load_layer_ages(Gpu *gpu, const StreamedLayer *layer, const char *bytes, Error *error) {
    int ages[EXPERTS_MAX], *slot_of = layer->host_slot_of.host;
    memcpy(ages, bytes, layer->ages.size);
    for (int expert = 0; expert < layer->count; expert++) ages[expert] = MIN(MAX(ages[expert], 0), EXPERT_AGE_MAX);
    for (int expert = 0; expert < layer->count; expert++) {
        size_t rank = 0, size = layer->expert_bytes;
        for (int other = 0; other < layer->count; other++)
            rank += ages[other] == ages[expert] ? other < expert : ages[other] < ages[expert];
        slot_of[expert] = rank < (size_t)layer->slot_count ? (int)rank : -1;
        if (slot_of[expert] >= 0 && !gpu_copy(gpu, GPU_QUEUE_COMPUTE, gpu_memory_slice(layer->slots, rank * size, size),
                                              gpu_memory_slice(layer->home, (size_t)expert * size, size), error))
            return false;
    }
    return gpu_copy(gpu, GPU_QUEUE_COMPUTE, layer->slot_of, layer->host_slot_of, error) &&
           gpu->device->table->write(gpu->device, layer->ages, ages, error);
}

bool expert_stream_load_ages(ExpertStream *stream, Str bytes, Error *error) {
    size_t size = 0;
    for (const StreamedLayer *layer = stream->layers; layer; layer = layer->next) size += layer->ages.size;
    if (size != bytes.size) return true;
    for (const StreamedLayer *layer = stream->layers; layer; bytes.data += layer->ages.size, layer = layer->next)
        if (!load_layer_ages(stream->gpu, layer, bytes.data, error)) return false;
    return gpu_wait(stream->gpu, GPU_QUEUE_COMPUTE, error);
}

ExpertTraffic expert_stream_traffic(const ExpertStream *stream) {
    ExpertTraffic traffic = {0};
    GpuDevice *device = stream->gpu->device;
    Error error;
    if (!stream->traffic.size || device->table->read(device, stream->traffic, &traffic, &error)) return traffic;
    // A lost device is reported by the step that meets it.
    if (error.status != STATUS_DEVICE_LOST) log_warning("%s", error.message);
    return (ExpertTraffic){0};
}
