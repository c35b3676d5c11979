// What the GPUs' shared host layer needs of a driver: memory, queues, and commands that are recorded and submitted.
// Kernels are not here. Each back end adds its own to the same GpuCommands, between this table's calls.
//
// Failures are STATUS_NO_MEMORY, STATUS_COMPUTE (later work may succeed) or STATUS_DEVICE_LOST (none can).
// One thread at a time uses a queue and its commands. Any thread may call allocate, release, write, read, wait and
// available_bytes.
#pragma once

#include "base/common.h"
#include "base/error.h"

typedef struct GpuDevice GpuDevice;
typedef struct GpuBuffer GpuBuffer; // the driver's own allocation, which many GpuMemory may share

enum { GPU_ALIGNMENT = 256 }; // of every allocation's address

// A run of bytes in a buffer. `{0}` is none.
typedef struct {
    GpuBuffer *buffer;
    size_t offset, size;
    uint64_t address; // of its first byte, for kernels
    void *host;       // of its first byte, or NULL if the host cannot reach it
} GpuMemory;

typedef enum {
    GPU_MEMORY_DEVICE, // the fastest for kernels. It can have a host pointer only where the device shares the host's
                       // memory
    GPU_MEMORY_HOST,   // pinned and coherent RAM, which kernels and copies can reach too
} GpuMemoryKind;

// Each queue runs its submissions in order, and beside the other queues. Only the first runs kernels.
typedef enum { GPU_QUEUE_COMPUTE, GPU_QUEUE_SAVE, GPU_QUEUE_LOAD, GPU_QUEUE_COUNT } GpuQueue;

// Stands for a submission and all before it on its queue. `{0}` is already done.
typedef struct {
    GpuQueue queue;
    uint64_t serial;
} GpuTicket;

// A driver's own type begins with this one. Recording calls return nothing: the first failure is kept here, later
// calls do nothing, and `submit` reports it.
typedef struct {
    GpuDevice *device;
    GpuQueue queue;
    bool replays;
    Error error;
} GpuCommands;

typedef struct {
    // The memory holds any bytes. `purpose` completes "N MiB for".
    bool (*allocate)(GpuDevice *device, GpuMemoryKind kind, size_t size, const char *purpose, GpuMemory *memory,
                     Error *error);
    // Takes what allocate gave, or none. Work already submitted to the compute queue may still be using device memory,
    // so whatever else first touches a new allocation must come after a later submission to that queue. No other work
    // may be using it.
    void (*release)(GpuDevice *device, GpuMemory memory);
    size_t (*available_bytes)(GpuDevice *device); // that further device memory could take

    // Copies between all of `memory` and ordinary RAM, and returns when it is done. It waits for no queue.
    bool (*write)(GpuDevice *device, GpuMemory memory, const void *from, Error *error);
    bool (*read)(GpuDevice *device, GpuMemory memory, void *to, Error *error);

    // Commands that replay may be submitted any number of times, though not while they still run. The others are
    // submitted once, and a driver may start them while they are recorded. A queue records one at a time.
    GpuCommands *(*begin)(GpuDevice *device, GpuQueue queue, bool replays, Error *error);
    void (*copy)(GpuCommands *commands, GpuMemory to, GpuMemory from);   // of one size, and not overlapping
    void (*fill)(GpuCommands *commands, GpuMemory memory, uint8_t byte); // offset and size are multiples of 4
    // Commands may overlap unless a barrier lies between them. Submissions have one at each end.
    void (*barrier)(GpuCommands *commands);
    // Ends the recording of commands that replay, and readies them without running them. May be NULL.
    bool (*end)(GpuCommands *commands, Error *error);
    // Ends the recording, if it is still open. A failure has waited for whatever it started. It gives the ticket `{0}`
    // only if it started nothing.
    bool (*submit)(GpuCommands *commands, GpuTicket *ticket, Error *error);
    void (*discard)(GpuCommands *commands); // at any time; what was submitted still runs

    // What is begun or replayed on `queue` from now on starts after the ticket's work.
    bool (*order)(GpuDevice *device, GpuQueue queue, GpuTicket after, Error *error);
    // Afterwards the host sees what that work wrote.
    bool (*wait)(GpuDevice *device, GpuTicket ticket, Error *error);

    void (*close)(GpuDevice *device); // waits for the queues; after every discard and release
} GpuDeviceTable;

// A driver's own type begins with this one.
struct GpuDevice {
    const GpuDeviceTable *table;
    char name[128];              // for people
    char driver[128];            // its name and version, which belong in the arithmetic id
    bool shares_host_memory;     // there is one budget, and device memory may have host pointers
    bool copies_any_host_memory; // `copy` takes ordinary RAM too, as a GpuMemory with no buffer
    bool is_software;
    size_t allocation_max; // bytes
};

static inline GpuMemory gpu_memory_slice(GpuMemory memory, size_t offset, size_t size) {
    return (GpuMemory){memory.buffer, memory.offset + offset, size, memory.address + offset,
                       memory.host ? (char *)memory.host + offset : NULL};
}

// Submits the commands, waits for them and discards them.
static inline bool gpu_commands_finish(GpuCommands *commands, Error *error) {
    GpuDevice *device = commands->device;
    GpuTicket ticket;
    bool ok = device->table->submit(commands, &ticket, error) && device->table->wait(device, ticket, error);
    device->table->discard(commands);
    return ok;
}
