#include "backend/gpu/spill.h"

#define PINNED_PAGE_BYTES (2 * MIB)

// A model has hundreds of homes, and a driver may round each large one up to whole pages.
bool spill_add_home(Spill *spill, size_t size, GpuMemory *home, Error *error) {
    spill->host_bytes += size > PINNED_PAGE_BYTES / 2 ? ROUND_UP(size, PINNED_PAGE_BYTES) : size;
    return gpu_keep(spill->gpu, GPU_MEMORY_HOST, size, "weights", NULL, home, error);
}

static size_t offset_of(const SpillUse *use, int home) {
    size_t offset = 0;
    for (int i = 0; i < home; i++) offset += ROUND_UP(use->homes[i].size, GPU_ALIGNMENT);
    return offset;
}

void spill_add_use(Spill *spill, SpillUse *last, SpillUse *use) {
    use->index = last ? last->index + 1 : 0;
    if (last) last->next = use;
    size_t *most = &spill->slot_bytes[use->index % SPILL_SLOTS];
    *most = MAX(*most, offset_of(use, PROJECTION_PARTS_MAX));
}

bool spill_prepare(Spill *spill, size_t *scratch_bytes, Error *error) {
    for (int i = 0; i < SPILL_SLOTS && spill->slot_bytes[i]; i++)
        if (!gpu_keep(spill->gpu, GPU_MEMORY_DEVICE, spill->slot_bytes[i], "the weights that stream", scratch_bytes,
                      &spill->slots[i], error))
            return false;
    return true;
}

GpuMemory spill_place(const Spill *spill, const SpillUse *use, int home) {
    return gpu_memory_slice(spill->slots[use->index % SPILL_SLOTS], offset_of(use, home), use->homes[home].size);
}

static bool fill(Spill *spill, const SpillUse *use, Error *error) {
    Gpu *gpu = spill->gpu;
    GpuCommands *commands = gpu_begin(gpu, GPU_QUEUE_LOAD, error);
    if (!commands) return false;
    for (int i = 0; i < PROJECTION_PARTS_MAX; i++)
        if (use->homes[i].size) gpu->device->table->copy(commands, spill_place(spill, use, i), use->homes[i]);
    bool ok = gpu_submit(gpu, commands, error);
    spill->filled[use->index % SPILL_SLOTS] = gpu->latest[GPU_QUEUE_LOAD];
    return ok;
}

bool spill_await(Spill *spill, GpuEncoder *encoder, const SpillUse *use) {
    Error *error = &encoder->commands->error;
    if (error->status != STATUS_OK) return false;
    for (const SpillUse *first = use; use->index == 0 && first && first->index < SPILL_SLOTS; first = first->next)
        if (!fill(spill, first, error)) return false;
    return gpu_encoder_cut(encoder, spill->filled[use->index % SPILL_SLOTS]);
}

bool spill_release(Spill *spill, GpuEncoder *encoder, const SpillUse *use) {
    for (int i = 0; use && i < SPILL_SLOTS; i++) use = use->next;
    if (!use) return true;
    if (!gpu_encoder_cut(encoder, (GpuTicket){0})) return false;
    Gpu *gpu = spill->gpu;
    Error *error = &encoder->commands->error;
    return gpu->device->table->order(gpu->device, GPU_QUEUE_LOAD, gpu->latest[GPU_QUEUE_COMPUTE], error) &&
           fill(spill, use, error);
}
