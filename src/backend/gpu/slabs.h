// Sequences' memory on the device, and its transfers, which run beside the steps on a queue for each direction. The
// functions do what those of the same names in backend.h do.
#pragma once

#include "backend/gpu/gpu.h"
#include "backend/program/side_state.h"
#include "backend/step.h"
#include "base/buffer.h"

typedef struct {
    size_t bytes[SLAB_JOURNAL + 1];         // by kind
    size_t drafter_bytes[SLAB_JOURNAL + 1]; // of those, at the end
} SlabSizes;

typedef struct {
    Gpu *gpu;
    SlabSizes sizes;
    size_t bytes;  // in use
    Buffer pinned; // a GpuMemory for each block of slabs_host_create
} Slabs;

// A handle is the address of the slab's GpuMemory.
static inline GpuMemory slab_memory(const Slab *slab) {
    return *(const GpuMemory *)(const void *)slab;
}

static inline void *slab_address(const Slab *slab) {
    return slab ? (void *)(uintptr_t)slab_memory(slab).address : NULL;
}

void slabs_close(Slabs *slabs);

Slab *slabs_create(Slabs *slabs, SlabKind kind, Error *error);
void slabs_destroy(Slabs *slabs, Slab *slab);
bool slabs_copy(const Slabs *slabs, Slab *to, const Slab *from, Error *error);

void *slabs_host_create(Slabs *slabs, size_t size, Error *error);
void slabs_host_destroy(Slabs *slabs, void *host);
bool slabs_save(const Slabs *slabs, const Slab *slab, void *host, Error *error);
bool slabs_load(const Slabs *slabs, Slab *slab, const void *host, Error *error);
bool slabs_exchange(const Slabs *slabs, const Slab *slab, void *host, bool to_host, Error *error);

// For sizes that have only the layers' own state so far.
void slab_sizes_add_side_state(SlabSizes *sizes, const Workload *workload);
SlabOffsets slab_sizes_part_ends(const SlabSizes *sizes, bool of_drafter);
