// Bringing weights to the device. Threads read and repack them, a small pinned buffer at a time, so that loading takes
// little RAM and the copies overlap the repacking.
#pragma once

#include "backend/gpu/gpu.h"

enum { UPLOAD_THREADS_MAX = 32 };

typedef struct {
    Gpu *gpu;
    int thread_count;
    bool widens_grids;                     // as BackendOptions allows
    size_t bytes;                          // of the weights on the device
    GpuMemory buffers[UPLOAD_THREADS_MAX]; // pinned, one for each thread
} Uploader;

// Weights that are repacked in equal pieces which lie one after another, such as a matrix's tiles or a layer's experts.
typedef struct {
    GpuMemory to; // on the device, or pinned; the pieces begin it
    size_t piece_bytes;
    int piece_count;
    // Writes some pieces. Several threads call it at once. `bytes` may be the device's own mapped memory.
    bool (*repack)(const void *context, int first_piece, int piece_count, uint8_t *bytes, Error *error);
    const void *context;
} Upload;

// Zeroed device memory that counts as weights, and lives as long as the back end.
bool upload_allocate(Uploader *uploader, size_t size, const char *purpose, GpuMemory *memory, Error *error);

// These return when the bytes have arrived.
bool upload_pieces(Uploader *uploader, const Upload *upload, Error *error);
bool upload_bytes(Uploader *uploader, GpuMemory to, const void *from, Error *error);

// Allocates as upload_allocate does, and fills it with bytes that need no repacking.
bool upload_constants(Uploader *uploader, const void *from, size_t size, GpuMemory *memory, Error *error);

// Frees the pinned buffers. A later upload would make new ones.
void upload_release_buffers(Uploader *uploader);
