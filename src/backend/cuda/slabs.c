#include "backend/cuda/slabs.h"

bool slabs_open(Slabs *slabs, Device *device, Error *error) {
    *slabs = (Slabs){.device = device};
    cudaError_t status = cudaStreamCreateWithFlags(&slabs->saves, cudaStreamNonBlocking);
    if (status == cudaSuccess) status = cudaStreamCreateWithFlags(&slabs->loads, cudaStreamNonBlocking);
    if (status == cudaSuccess) status = cudaEventCreateWithFlags(&slabs->work_so_far, cudaEventDisableTiming);
    return device_check(status, "create streams", error);
}

void slabs_close(Slabs *slabs) {
    if (slabs->saves) device_warn(cudaStreamDestroy(slabs->saves), "destroy a stream");
    if (slabs->loads) device_warn(cudaStreamDestroy(slabs->loads), "destroy a stream");
    if (slabs->work_so_far) device_warn(cudaEventDestroy(slabs->work_so_far), "destroy an event");
}

static size_t size_of(const Slabs *slabs, const Slab *slab) {
    return slabs->sizes[slab_kind(slab)];
}

Slab *slabs_create(Slabs *slabs, SlabKind kind, Error *error) {
    const char *purpose = kind == SLAB_PAGE || kind == SLAB_WINDOW ? "a page of KV" : "a sequence's state";
    char *memory = device_allocate(slabs->device, slabs->sizes[kind], purpose, error);
    if (!memory) return NULL;
    slabs->bytes += slabs->sizes[kind];
    return (Slab *)(memory + kind);
}

void slabs_destroy(Slabs *slabs, Slab *slab) {
    if (!slab) return;
    slabs->bytes -= size_of(slabs, slab);
    device_free(slabs->device, slab_address(slab));
}

bool slabs_copy(const Slabs *slabs, Slab *to, const Slab *from, Error *error) {
    cudaStream_t stream = slabs->device->launch.stream;
    return device_check(
        cudaMemcpyAsync(slab_address(to), slab_address(from), size_of(slabs, from), cudaMemcpyDeviceToDevice, stream),
        "copy a sequence's memory", error);
}

static bool transfer(const Slabs *slabs, cudaStream_t stream, void *to, const void *from, size_t size, Error *error) {
    cudaError_t status = cudaEventRecord(slabs->work_so_far, slabs->device->launch.stream);
    if (status == cudaSuccess) status = cudaStreamWaitEvent(stream, slabs->work_so_far, 0);
    if (status == cudaSuccess) status = cudaMemcpyAsync(to, from, size, cudaMemcpyDefault, stream);
    return device_check(status, "transfer a sequence's memory", error);
}

bool slabs_save(const Slabs *slabs, const Slab *slab, void *host, Error *error) {
    return transfer(slabs, slabs->saves, host, slab_address(slab), size_of(slabs, slab), error);
}

bool slabs_load(const Slabs *slabs, Slab *slab, const void *host, Error *error) {
    return transfer(slabs, slabs->loads, slab_address(slab), host, size_of(slabs, slab), error);
}

bool slabs_wait(const Slabs *slabs, Error *error) {
    cudaStream_t streams[] = {slabs->device->launch.stream, slabs->saves, slabs->loads};
    cudaError_t status = cudaSuccess;
    for (size_t i = 0; i < COUNT_OF(streams); i++) {
        cudaError_t finished = cudaStreamSynchronize(streams[i]);
        if (status == cudaSuccess) status = finished;
    }
    return device_check(status, "transfer a sequence's memory", error);
}

bool slabs_exchange(const Slabs *slabs, Slab *slab, void *host, bool to_host, Error *error) {
    void *to = to_host ? host : slab_address(slab), *from = to_host ? slab_address(slab) : host;
    cudaError_t status = cudaMemcpyAsync(to, from, size_of(slabs, slab), cudaMemcpyDefault, cudaStreamPerThread);
    if (status == cudaSuccess) status = cudaStreamSynchronize(cudaStreamPerThread);
    return device_check(status, "transfer a sequence's memory", error);
}
