// Sequences' memory on the device, and its transfers, which run beside the steps on a stream for each direction.
#pragma once

#include "backend/cuda/device.h"

#include <assert.h>

typedef struct {
    Device *device;
    size_t sizes[SLAB_JOURNAL + 1], drafter_sizes[SLAB_JOURNAL + 1]; // by kind; the first includes the second
    size_t bytes;                                                    // in use
    cudaStream_t saves, loads;
    cudaEvent_t work_so_far;
} Slabs;

// A `Slab *` is the slab's device address plus its kind, which the address's alignment leaves room for. So a table of
// pages needs no translation.
enum { SLAB_KIND_MASK = 3 };
static_assert(SLAB_PAGE == 0 && (int)SLAB_JOURNAL <= (int)SLAB_KIND_MASK, "kinds fit in an address");

static inline SlabKind slab_kind(const Slab *slab) {
    return (SlabKind)((uintptr_t)slab & SLAB_KIND_MASK);
}

static inline void *slab_address(const Slab *slab) {
    return slab ? (char *)slab - slab_kind(slab) : NULL;
}

// After a failure too, slabs_close frees what there is.
bool slabs_open(Slabs *slabs, Device *device, Error *error);
void slabs_close(Slabs *slabs);

Slab *slabs_create(Slabs *slabs, SlabKind kind, Error *error);
void slabs_destroy(Slabs *slabs, Slab *slab);
bool slabs_copy(const Slabs *slabs, Slab *to, const Slab *from, Error *error);
bool slabs_save(const Slabs *slabs, const Slab *slab, void *host, Error *error);
bool slabs_load(const Slabs *slabs, Slab *slab, const void *host, Error *error);
bool slabs_wait(const Slabs *slabs, Error *error);
bool slabs_exchange(const Slabs *slabs, Slab *slab, void *host, bool to_host, Error *error);
