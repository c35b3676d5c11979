// Sequences' memory on the device, and its transfers, which run beside the steps on a stream for each direction.
#pragma once

#include "backend/cuda/device.h"

typedef struct {
    Device *device;
    size_t sizes[SLAB_JOURNAL + 1], drafter_sizes[SLAB_JOURNAL + 1]; // by kind; the first includes the second
    size_t bytes;                                                    // in use
    // A slab is a bare address, so those that are not pages, which are few, are listed with their kinds.
    struct ListedSlab {
        Slab *slab;
        SlabKind kind;
    } *listed;
    size_t listed_count, listed_capacity;
    cudaStream_t saves, loads;
    cudaEvent_t work_so_far;
} Slabs;

// After a failure too, slabs_close frees what there is.
bool slabs_open(Slabs *slabs, Device *device, Error *error);
void slabs_close(Slabs *slabs);

Slab *slabs_create(Slabs *slabs, SlabKind kind, Error *error);
void slabs_destroy(Slabs *slabs, Slab *slab);
bool slabs_copy(const Slabs *slabs, Slab *to, const Slab *from, Error *error);
bool slabs_save(const Slabs *slabs, const Slab *slab, void *host, Error *error);
bool slabs_load(const Slabs *slabs, Slab *slab, const void *host, Error *error);
bool slabs_wait(const Slabs *slabs, Error *error);
