// CUDA as a driver of gpu/device.h. A queue is a stream, a ticket is an event, and commands that replay are a graph.
// Other commands start as they are recorded.
#pragma once

#include "backend/cuda/launch.h"
#include "backend/gpu/device.h"

#include <pthread.h>

enum {
    TICKET_EVENTS = 16, // an older ticket shares its event with a later one, which only makes a wait longer
    IDLE_STREAMS_MAX = 64,
};

typedef struct {
    GpuCommands base;
    cudaError_t status;    // of the first call that failed
    bool is_capturing;     // the stream records into a graph
    cudaGraphExec_t graph; // once commands that replay have been submitted
} CudaCommands;

typedef struct {
    cudaStream_t stream;
    uint64_t serial; // of the last submission
    cudaEvent_t events[TICKET_EVENTS];
    CudaCommands once; // those that do not replay, so that a step allocates nothing
} CudaQueue;

typedef struct {
    GpuDevice gpu;
    int index;
    int generation;     // 10 * major + minor
    Launch launch;      // on the compute queue's stream
    cudaMemPool_t pool; // packs allocations tightly, and frees them in the order of the compute queue
    CudaQueue queues[GPU_QUEUE_COUNT];

    // Each read or write borrows a stream, so that threads do not wait for each other.
    pthread_mutex_t idle_lock;
    cudaStream_t idle_streams[IDLE_STREAMS_MAX];
    int idle_count;
} CudaDevice;

// With `portable`, Hopper's own kernels are not used.
CudaDevice *cuda_device_open(int index, bool portable, Error *error);

// Makes a thread that waits for the compute queue sleep, and not spin on a core that has work to do. Before any work.
bool cuda_device_sleep_in_waits(CudaDevice *device, Error *error);

// Keeps a launcher's failure in the commands, unless they have an earlier one.
void cuda_commands_check(GpuCommands *commands, cudaError_t status);

// CUDA needs no buffer beside an address, so these two are each other's inverse for device memory.
static inline void *cuda_pointer(GpuMemory memory) {
    return (void *)(uintptr_t)memory.address;
}

static inline GpuMemory cuda_memory(void *pointer, size_t size) {
    return (GpuMemory){.buffer = pointer, .size = size, .address = (uintptr_t)pointer};
}
