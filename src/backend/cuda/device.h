// One GPU: its stream, its memory, and what its errors mean.
#pragma once

#include "backend/cuda/launch.h"
#include "base/arena.h"

typedef struct {
    int index;
    char name[64];
    int generation; // 10 * major + minor
    Launch launch;
    cudaMemPool_t pool; // packs allocations tightly, and frees them in stream order
    Arena arena;        // for host descriptions that live as long as the device
    struct Allocation *kept;
} Device;

// After a failure too, device_close frees what there is.
bool device_open(Device *device, int index, bool portable, Error *error);
void device_close(Device *device);

// Makes it the calling thread's device.
bool device_enter(const Device *device, Error *error);

// Turns a failure into STATUS_NO_MEMORY, STATUS_COMPUTE or STATUS_DEVICE_LOST. `action` completes "the GPU failed to".
bool device_check(cudaError_t status, const char *action, Error *error);

// Logs a failure that there is no way to return.
void device_warn(cudaError_t status, const char *action);

// Usable in stream order. `purpose` completes "N MiB for".
void *device_allocate(Device *device, size_t size, const char *purpose, Error *error);
void device_free(Device *device, void *memory);

// Zeroed in stream order, freed by device_close, and added to `*total`.
void *device_allocate_kept(Device *device, size_t size, const char *purpose, size_t *total, Error *error);

void *device_allocate_pinned(size_t size, Error *error);
void device_free_pinned(void *memory);

size_t device_available_bytes(const Device *device);
