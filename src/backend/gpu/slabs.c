#include "backend/gpu/slabs.h"

#include <assert.h>
#include <stdlib.h>

void slabs_close(Slabs *slabs) {
    GpuMemory *blocks = BUFFER_ITEMS(&slabs->pinned, GpuMemory);
    for (size_t i = 0; i < BUFFER_COUNT(&slabs->pinned, GpuMemory); i++) gpu_release(slabs->gpu, &blocks[i]);
    buffer_free(&slabs->pinned);
}

Slab *slabs_create(Slabs *slabs, SlabKind kind, Error *error) {
    const char *purpose = kind == SLAB_PAGE || kind == SLAB_WINDOW ? "a page of KV" : "a sequence's state";
    GpuMemory *memory = malloc(sizeof *memory);
    if (!memory) return FAIL_NULL(error, STATUS_NO_MEMORY, "out of memory");
    if (!gpu_allocate(slabs->gpu, GPU_MEMORY_DEVICE, slabs->sizes.bytes[kind], purpose, memory, error)) {
        free(memory);
        return NULL;
    }
    slabs->bytes += memory->size;
    return (Slab *)memory;
}

void slabs_destroy(Slabs *slabs, Slab *slab) {
    if (!slab) return;
    GpuMemory memory = slab_memory(slab);
    assert(memory.size <= slabs->bytes);
    slabs->bytes -= memory.size;
    gpu_release(slabs->gpu, &memory);
    free(slab);
}

bool slabs_copy(const Slabs *slabs, Slab *to, const Slab *from, Error *error) {
    return gpu_copy(slabs->gpu, GPU_QUEUE_COMPUTE, slab_memory(to), slab_memory(from), error);
}

void *slabs_host_create(Slabs *slabs, size_t size, Error *error) {
    GpuMemory block;
    if (!buffer_reserve(&slabs->pinned, sizeof block)) {
        slabs->pinned.failed = false; // the list is as it was, and a later call may succeed
        return FAIL_NULL(error, STATUS_NO_MEMORY, "out of memory");
    }
    if (!gpu_allocate(slabs->gpu, GPU_MEMORY_HOST, size, "the cache's transfers", &block, error)) return NULL;
    buffer_append(&slabs->pinned, &block, sizeof block);
    return block.host;
}

// There are only as many blocks as the disk's queue has room for, so a search is quick. Returns NULL if none has
// `host`.
static GpuMemory *find_block(const Slabs *slabs, const void *host) {
    GpuMemory *blocks = BUFFER_ITEMS(&slabs->pinned, GpuMemory);
    for (size_t i = 0; i < BUFFER_COUNT(&slabs->pinned, GpuMemory); i++)
        if ((uintptr_t)host - (uintptr_t)blocks[i].host < MAX(blocks[i].size, 1)) return &blocks[i];
    return NULL;
}

void slabs_host_destroy(Slabs *slabs, void *host) {
    GpuMemory *block = find_block(slabs, host);
    assert(block || !host);
    if (!block) return;
    gpu_release(slabs->gpu, block);
    *block = BUFFER_ITEMS(&slabs->pinned, GpuMemory)[BUFFER_COUNT(&slabs->pinned, GpuMemory) - 1];
    buffer_truncate(&slabs->pinned, slabs->pinned.size - sizeof *block);
}

bool slabs_exchange(const Slabs *slabs, const Slab *slab, void *host, bool to_host, Error *error) {
    GpuDevice *device = slabs->gpu->device;
    return to_host ? device->table->read(device, slab_memory(slab), host, error)
                   : device->table->write(device, slab_memory(slab), host, error);
}

// Host memory that this device has not pinned, such as another GPU's, may be out of its queues' reach. Then the
// transfer is made at once.
static bool transfer(const Slabs *slabs, const Slab *slab, void *host, bool to_host, Error *error) {
    Gpu *gpu = slabs->gpu;
    GpuMemory own = slab_memory(slab), other = {.size = own.size, .address = (uintptr_t)host, .host = host};
    const GpuMemory *block = find_block(slabs, host);
    if (block)
        other = gpu_memory_slice(*block, (size_t)((char *)host - (char *)block->host), own.size);
    else if (!gpu->device->copies_any_host_memory)
        return gpu_wait(gpu, GPU_QUEUE_COMPUTE, error) && slabs_exchange(slabs, slab, host, to_host, error);
    GpuQueue queue = to_host ? GPU_QUEUE_SAVE : GPU_QUEUE_LOAD;
    return gpu_follow_compute(gpu, queue, error) &&
           gpu_copy(gpu, queue, to_host ? other : own, to_host ? own : other, error);
}

bool slabs_save(const Slabs *slabs, const Slab *slab, void *host, Error *error) {
    return transfer(slabs, slab, host, true, error);
}

bool slabs_load(const Slabs *slabs, Slab *slab, const void *host, Error *error) {
    return transfer(slabs, slab, (void *)host, false, error);
}

void slab_sizes_add_side_state(SlabSizes *sizes, const Workload *workload) {
    for (SlabKind kind = SLAB_PAGE; kind <= SLAB_STATE; kind++) {
        sizes->drafter_bytes[kind] += side_state_bytes(workload, kind, true);
        sizes->bytes[kind] += side_state_bytes(workload, kind, true) + side_state_bytes(workload, kind, false);
    }
}

SlabOffsets slab_sizes_part_ends(const SlabSizes *sizes, bool of_drafter) {
    return (SlabOffsets){sizes->bytes[SLAB_PAGE] - (of_drafter ? 0 : sizes->drafter_bytes[SLAB_PAGE]),
                         sizes->bytes[SLAB_STATE] - (of_drafter ? 0 : sizes->drafter_bytes[SLAB_STATE])};
}
