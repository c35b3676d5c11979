// Invariants:
// 1. Each queue has one set of commands that do not replay, so only one such recording is open on a queue at a time.
// 2. A ticket's event is recorded when its commands are submitted. A later ticket of the same queue may reuse the
//    event, which then stands for more work and never for less.
// 3. Device memory is allocated and freed in the order of the compute queue's stream.
#include "backend/cuda/driver.h"

#include "backend/cuda/matmul/matmul.h"
#include "base/log.h"
#include "base/os/pages.h"

#include <stdio.h>
#include <stdlib.h>

enum { GENERATION_MIN = 80, HOPPER = 90 };

#define PORTABLE_SHARED_BYTES (99 * KIB)
#define OWN_PAGES_BYTES_LEAST (2 * HUGE_PAGE_BYTES)
#define DRIVER_RESERVE_BYTES (256 * MIB) // for kernels' code, graphs and the pool's rounding

// Makes a failure STATUS_NO_MEMORY, STATUS_COMPUTE or STATUS_DEVICE_LOST. `action` completes "the GPU failed to".
static bool check(cudaError_t status, const char *action, Error *error) {
    if (status == cudaSuccess) return true;
    // An error that has killed the context comes back from every later call; any other is now forgotten.
    (void)cudaGetLastError();
    cudaError_t again = cudaStreamQuery(cudaStreamPerThread);
    if (again != cudaSuccess && again != cudaErrorNotReady)
        return FAIL(error, STATUS_DEVICE_LOST, "the GPU failed to %s, and is lost to this process: %s (%s)", action,
                    cudaGetErrorString(again), cudaGetErrorName(again));
    return FAIL(error, status == cudaErrorMemoryAllocation ? STATUS_NO_MEMORY : STATUS_COMPUTE,
                "the GPU failed to %s: %s (%s)", action, cudaGetErrorString(status), cudaGetErrorName(status));
}

// Logs a failure that there is no way to return.
static void warn(cudaError_t status, const char *action) {
    Error error;
    // A lost device is reported by the step that meets it, not by each of the frees that follow.
    if (!check(status, action, &error) && error.status != STATUS_DEVICE_LOST) log_warning("%s", error.message);
}

// Every call of the table begins with this, since the thread may have used another GPU since the last.
static cudaError_t enter(const GpuDevice *gpu) {
    return cudaSetDevice(((const CudaDevice *)gpu)->index);
}

static CudaQueue *queue_of(GpuDevice *gpu, GpuQueue queue) {
    return &((CudaDevice *)gpu)->queues[queue];
}

typedef struct {
    size_t total, unused, held; // `held` by this back end; `unused` by anyone
} DeviceUsage;

static DeviceUsage device_usage(const CudaDevice *device) {
    DeviceUsage usage = {0};
    uint64_t reserved = 0, used = 0;
    warn(enter(&device->gpu), "start");
    warn(cudaMemGetInfo(&usage.unused, &usage.total), "count its memory");
    warn(cudaMemPoolGetAttribute(device->pool, cudaMemPoolAttrReservedMemCurrent, &reserved), "count its pool");
    warn(cudaMemPoolGetAttribute(device->pool, cudaMemPoolAttrUsedMemCurrent, &used), "count its pool");
    usage.unused += reserved - used;
    usage.held = used;
    return usage;
}

// On an integrated GPU, CUDA counts the page cache as used, though the system would give it up. So only this back end's
// own memory is taken off here, and the host layer asks the system for the rest.
static size_t available_bytes(GpuDevice *gpu) {
    DeviceUsage usage = device_usage((CudaDevice *)gpu);
    size_t unused = gpu->shares_host_memory ? usage.total - usage.held : usage.unused;
    return unused - MIN(unused, DRIVER_RESERVE_BYTES);
}

static void *allocate_on_device(CudaDevice *device, size_t size, const char *purpose, Error *error) {
    void *pointer = NULL;
    cudaError_t status = cudaMallocFromPoolAsync(&pointer, MAX(size, 1), device->pool, device->launch.stream);
    if (check(status, "allocate memory", error)) return pointer;
    if (error->status != STATUS_NO_MEMORY) return NULL;
    // The pool may have grown on its way to failing, and the driver needs room too.
    warn(cudaMemPoolTrimTo(device->pool, 0), "trim its memory pool");
    DeviceUsage usage = device_usage(device);
    return FAIL_NULL(error, STATUS_NO_MEMORY,
                     "the GPU is out of memory: %zu MiB more are needed for %s, and %zu of its %zu MiB are free "
                     "(this model holds %zu)",
                     CEIL_DIV(size, MIB), purpose, usage.unused / MIB, usage.total / MIB, usage.held / MIB);
}

// Huge pages are pinned sooner than the driver's own memory, and the CPU reads weights faster from them. Returns NULL
// where the driver refuses, or gives the device another address for them.
static void *pin_own_pages(size_t size) {
    Error ignored;
    void *pages = pages_map(size, true, &ignored), *on_device = NULL;
    if (pages && cudaHostRegister(pages, size, cudaHostRegisterMapped) == cudaSuccess) {
        if (cudaHostGetDevicePointer(&on_device, pages, 0) == cudaSuccess && on_device == pages) return pages;
        (void)cudaHostUnregister(pages);
    }
    (void)cudaGetLastError();
    pages_unmap(pages, size);
    return NULL;
}

static void unpin(GpuMemory memory) {
    if (memory.size >= OWN_PAGES_BYTES_LEAST && cudaHostUnregister(memory.host) == cudaSuccess) {
        pages_unmap(memory.host, memory.size);
        return;
    }
    (void)cudaGetLastError();
    warn(cudaFreeHost(memory.host), "unpin host memory");
}

static void *allocate_pinned(size_t size, Error *error) {
    void *pointer = size >= OWN_PAGES_BYTES_LEAST ? pin_own_pages(size) : NULL;
    if (pointer) return pointer;
    if (check(cudaHostAlloc(&pointer, MAX(size, 1), cudaHostAllocMapped), "pin host memory", error)) return pointer;
    if (error->status != STATUS_NO_MEMORY) return NULL;
    return FAIL_NULL(error, STATUS_NO_MEMORY,
                     "cannot pin %zu MiB of host memory for the GPU; a dense model that does not fit it needs little "
                     "of that with --arithmetic f16",
                     CEIL_DIV(size, MIB));
}

// With unified addressing, pinned memory has the same address on the host and on the device.
static bool allocate(GpuDevice *gpu, GpuMemoryKind kind, size_t size, const char *purpose, GpuMemory *memory,
                     Error *error) {
    if (!check(enter(gpu), "start", error)) return false;
    void *pointer = kind == GPU_MEMORY_HOST ? allocate_pinned(size, error)
                                            : allocate_on_device((CudaDevice *)gpu, size, purpose, error);
    *memory = cuda_memory(pointer, size);
    if (kind == GPU_MEMORY_HOST) memory->host = pointer;
    return pointer != NULL;
}

static void release(GpuDevice *gpu, GpuMemory memory) {
    if (!memory.buffer) return;
    warn(enter(gpu), "start");
    if (memory.host)
        unpin(memory);
    else
        warn(cudaFreeAsync(cuda_pointer(memory), ((CudaDevice *)gpu)->launch.stream), "free memory");
}

static cudaError_t borrow_stream(CudaDevice *device, cudaStream_t *stream) {
    pthread_mutex_lock(&device->idle_lock);
    *stream = device->idle_count ? device->idle_streams[--device->idle_count] : NULL;
    pthread_mutex_unlock(&device->idle_lock);
    return *stream ? cudaSuccess : cudaStreamCreateWithFlags(stream, cudaStreamNonBlocking);
}

static void return_stream(CudaDevice *device, cudaStream_t stream) {
    pthread_mutex_lock(&device->idle_lock);
    bool has_room = device->idle_count < IDLE_STREAMS_MAX;
    if (has_room) device->idle_streams[device->idle_count++] = stream;
    pthread_mutex_unlock(&device->idle_lock);
    if (!has_room) warn(cudaStreamDestroy(stream), "destroy a stream");
}

static cudaError_t copy_now(GpuDevice *gpu, void *to, const void *from, size_t size) {
    cudaStream_t stream;
    cudaError_t status = enter(gpu);
    if (status == cudaSuccess) status = borrow_stream((CudaDevice *)gpu, &stream);
    if (status != cudaSuccess) return status;
    status = cudaMemcpyAsync(to, from, size, cudaMemcpyDefault, stream);
    if (status == cudaSuccess) status = cudaStreamSynchronize(stream);
    return_stream((CudaDevice *)gpu, stream);
    return status;
}

static bool write_memory(GpuDevice *gpu, GpuMemory memory, const void *from, Error *error) {
    return check(copy_now(gpu, cuda_pointer(memory), from, memory.size), "copy from the host", error);
}

static bool read_memory(GpuDevice *gpu, GpuMemory memory, void *to, Error *error) {
    return check(copy_now(gpu, to, cuda_pointer(memory), memory.size), "copy to the host", error);
}

static GpuCommands *begin(GpuDevice *gpu, GpuQueue queue, bool replays, Error *error) {
    if (!check(enter(gpu), "start", error)) return NULL;
    CudaCommands *commands = replays ? malloc(sizeof *commands) : &queue_of(gpu, queue)->once;
    if (!commands) return FAIL_NULL(error, STATUS_NO_MEMORY, "out of memory");
    *commands = (CudaCommands){.base = {.device = gpu, .queue = queue, .replays = replays}, .is_capturing = replays};
    if (!replays || check(cudaStreamBeginCapture(queue_of(gpu, queue)->stream, cudaStreamCaptureModeThreadLocal),
                          "record a graph", error))
        return &commands->base;
    free(commands);
    return NULL;
}

static cudaStream_t stream_of(const GpuCommands *commands) {
    return queue_of(commands->device, commands->queue)->stream;
}

// What the failure means is found out by `submit`, since that takes calls that a capturing thread may not make.
void cuda_commands_check(GpuCommands *commands, cudaError_t status) {
    if (status == cudaSuccess || commands->error.status != STATUS_OK) return;
    ((CudaCommands *)commands)->status = status;
    error_set(&commands->error, STATUS_COMPUTE, "%s", cudaGetErrorString(status));
}

static void copy(GpuCommands *commands, GpuMemory to, GpuMemory from) {
    if (!to.size || commands->error.status != STATUS_OK) return;
    cuda_commands_check(commands, cudaMemcpyAsync(cuda_pointer(to), cuda_pointer(from), to.size, cudaMemcpyDefault,
                                                  stream_of(commands)));
}

static void fill(GpuCommands *commands, GpuMemory memory, uint8_t byte) {
    if (!memory.size || commands->error.status != STATUS_OK) return;
    cuda_commands_check(commands, cudaMemsetAsync(cuda_pointer(memory), byte, memory.size, stream_of(commands)));
}

// A stream keeps its own order.
static void barrier(GpuCommands *commands) {
    (void)commands;
}

static void end_capture(CudaCommands *commands, bool wants_graph) {
    cudaGraph_t captured = NULL;
    commands->is_capturing = false;
    cuda_commands_check(&commands->base, cudaStreamEndCapture(stream_of(&commands->base), &captured));
    if (wants_graph && commands->base.error.status == STATUS_OK) {
        cudaError_t status = cudaGraphInstantiate(&commands->graph, captured, 0);
        if (status != cudaSuccess) commands->graph = NULL;
        cuda_commands_check(&commands->base, status);
    }
    if (captured) warn(cudaGraphDestroy(captured), "destroy a graph");
}

static bool report(const CudaCommands *commands, Error *error) {
    if (commands->base.error.status == STATUS_OK) return true;
    (void)cudaStreamSynchronize(stream_of(&commands->base)); // a loss that this meets shows again in the check
    if (commands->status != cudaSuccess) return check(commands->status, "run its commands", error);
    *error = commands->base.error;
    return false;
}

static bool end(GpuCommands *base, Error *error) {
    CudaCommands *commands = (CudaCommands *)base;
    cuda_commands_check(base, enter(base->device));
    end_capture(commands, true);
    if (commands->graph) cuda_commands_check(base, cudaGraphUpload(commands->graph, stream_of(base)));
    return report(commands, error);
}

static bool submit(GpuCommands *base, GpuTicket *ticket, Error *error) {
    CudaCommands *commands = (CudaCommands *)base;
    CudaQueue *queue = queue_of(base->device, base->queue);
    *ticket = (GpuTicket){0};
    cuda_commands_check(base, enter(base->device));
    if (commands->is_capturing) end_capture(commands, true);
    if (base->replays && base->error.status == STATUS_OK)
        cuda_commands_check(base, cudaGraphLaunch(commands->graph, queue->stream));
    if (!base->replays || base->error.status == STATUS_OK) {
        *ticket = (GpuTicket){base->queue, ++queue->serial};
        cuda_commands_check(base, cudaEventRecord(queue->events[ticket->serial % TICKET_EVENTS], queue->stream));
    }
    return report(commands, error);
}

static void discard(GpuCommands *base) {
    CudaCommands *commands = (CudaCommands *)base;
    if (!base || !base->replays) return;
    warn(enter(base->device), "start");
    if (commands->is_capturing) end_capture(commands, false);
    if (commands->graph) warn(cudaGraphExecDestroy(commands->graph), "destroy a graph");
    free(commands);
}

static cudaEvent_t event_of(GpuDevice *gpu, GpuTicket ticket) {
    return queue_of(gpu, ticket.queue)->events[ticket.serial % TICKET_EVENTS];
}

static bool order(GpuDevice *gpu, GpuQueue queue, GpuTicket after, Error *error) {
    if (!after.serial || after.queue == queue) return true;
    return check(enter(gpu), "start", error) &&
           check(cudaStreamWaitEvent(queue_of(gpu, queue)->stream, event_of(gpu, after), 0), "order its queues", error);
}

static bool wait_for(GpuDevice *gpu, GpuTicket ticket, Error *error) {
    return !ticket.serial || (check(enter(gpu), "start", error) &&
                              check(cudaEventSynchronize(event_of(gpu, ticket)), "run its commands", error));
}

static void close_queue(const CudaQueue *queue) {
    if (!queue->stream) return;
    warn(cudaStreamSynchronize(queue->stream), "finish its work");
    warn(cudaStreamDestroy(queue->stream), "destroy a stream");
    for (int i = 0; i < TICKET_EVENTS && queue->events[i]; i++)
        warn(cudaEventDestroy(queue->events[i]), "destroy an event");
}

// It also frees a device that was opened only in part.
static void close_device(GpuDevice *gpu) {
    CudaDevice *device = (CudaDevice *)gpu;
    if (device->launch.stream) warn(enter(gpu), "start");
    for (int i = 0; i < GPU_QUEUE_COUNT; i++) close_queue(&device->queues[i]);
    for (int i = 0; i < device->idle_count; i++) warn(cudaStreamDestroy(device->idle_streams[i]), "destroy a stream");
    if (device->pool) warn(cudaMemPoolDestroy(device->pool), "destroy a memory pool");
    pthread_mutex_destroy(&device->idle_lock);
    free(device);
}

static const GpuDeviceTable table = {
    .allocate = allocate,
    .release = release,
    .available_bytes = available_bytes,
    .write = write_memory,
    .read = read_memory,
    .begin = begin,
    .copy = copy,
    .fill = fill,
    .barrier = barrier,
    .end = end,
    .submit = submit,
    .discard = discard,
    .order = order,
    .wait = wait_for,
    .close = close_device,
};

static bool find_device(int index, struct cudaDeviceProp *properties, Error *error) {
    int driver = 0, count = 0;
    if (cudaDriverGetVersion(&driver) != cudaSuccess || driver == 0)
        return FAIL(error, STATUS_NOT_FOUND, "no NVIDIA driver was found");
    cudaError_t status = cudaGetDeviceCount(&count);
    if (status == cudaErrorInsufficientDriver)
        return FAIL(error, STATUS_UNSUPPORTED,
                    "the NVIDIA driver is for CUDA %d.%d, and this build needs CUDA %d; update the driver, or run make "
                    "again on this machine",
                    driver / 1000, driver % 1000 / 10, CUDART_VERSION / 1000);
    if (status != cudaSuccess)
        return FAIL(error, STATUS_NOT_FOUND, "the NVIDIA driver offers no GPU: %s", cudaGetErrorString(status));
    if (index >= count) return FAIL(error, STATUS_NOT_FOUND, "there is no GPU %d among the %d found", index, count);
    if (!check(cudaGetDeviceProperties(properties, index), "describe itself", error)) return false;
    if (properties->major * 10 + properties->minor >= GENERATION_MIN) return true;
    return FAIL(error, STATUS_NOT_FOUND, "the %s has compute capability %d.%d, and the kernels need 8.0",
                properties->name, properties->major, properties->minor);
}

static bool choose_kernels(CudaDevice *device, const struct cudaDeviceProp *properties, bool portable, Error *error) {
    bool has_hopper_code = false;
    if (!check(probe_kernels(&has_hopper_code), "load the kernels", error)) return false;
    Launch *launch = &device->launch;
    launch->multiprocessors = properties->multiProcessorCount;
    launch->hopper = launch->dependent_launch = has_hopper_code && device->generation == HOPPER && !portable;
    int has_mps = 0;
    if (!check(cudaDeviceGetAttribute(&has_mps, cudaDevAttrMpsEnabled, device->index), "start", error)) return false;
    launch->is_shared = has_mps;
    launch->shared_bytes_max =
        (int)MIN(properties->sharedMemPerBlockOptin, launch->hopper ? GIB : PORTABLE_SHARED_BYTES);
    return true;
}

static bool create_queues(CudaDevice *device, Error *error) {
    cudaError_t status = cudaSuccess;
    for (CudaQueue *queue = device->queues; queue < device->queues + GPU_QUEUE_COUNT && status == cudaSuccess;
         queue++) {
        status = cudaStreamCreateWithFlags(&queue->stream, cudaStreamNonBlocking);
        for (int i = 0; i < TICKET_EVENTS && status == cudaSuccess; i++)
            status = cudaEventCreateWithFlags(&queue->events[i], cudaEventDisableTiming);
    }
    device->launch.stream = device->queues[GPU_QUEUE_COMPUTE].stream;
    return check(status, "create streams", error);
}

bool cuda_device_sleep_in_waits(CudaDevice *device, Error *error) {
    cudaEvent_t *events = device->queues[GPU_QUEUE_COMPUTE].events;
    for (int i = 0; i < TICKET_EVENTS; i++) {
        cudaEvent_t event;
        if (!check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming | cudaEventBlockingSync), "create an event",
                   error))
            return false;
        warn(cudaEventDestroy(events[i]), "destroy an event");
        events[i] = event;
    }
    return true;
}

static bool create_pool(CudaDevice *device, Error *error) {
    struct cudaMemPoolProps properties = {.allocType = cudaMemAllocationTypePinned,
                                          .location = {.type = cudaMemLocationTypeDevice, .id = device->index}};
    uint64_t keep_all = UINT64_MAX;
    return check(cudaMemPoolCreate(&device->pool, &properties), "create a memory pool", error) &&
           check(cudaMemPoolSetAttribute(device->pool, cudaMemPoolAttrReleaseThreshold, &keep_all),
                 "set up its memory pool", error);
}

CudaDevice *cuda_device_open(int index, bool portable, Error *error) {
    struct cudaDeviceProp properties;
    if (!find_device(index, &properties, error)) return NULL;
    CudaDevice *device = malloc(sizeof *device);
    if (!device) return FAIL_NULL(error, STATUS_NO_MEMORY, "out of memory");
    *device = (CudaDevice){.gpu = {.table = &table,
                                   .driver = "CUDA",
                                   .shares_host_memory = properties.integrated,
                                   .copies_any_host_memory = true,
                                   .allocation_max = SIZE_MAX},
                           .index = index,
                           .generation = properties.major * 10 + properties.minor};
    pthread_mutex_init(&device->idle_lock, NULL);
    snprintf(device->gpu.name, sizeof device->gpu.name, "%.63s", properties.name);
    if (check(enter(&device->gpu), "start", error) && choose_kernels(device, &properties, portable, error) &&
        create_queues(device, error) && create_pool(device, error))
        return device;
    close_device(&device->gpu);
    return NULL;
}
