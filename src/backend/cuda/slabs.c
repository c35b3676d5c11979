#include "backend/cuda/slabs.h"

#include <stdlib.h>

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
    free((void *)slabs->states);
}

// Returns state_count for a page.
static size_t state_index(const Slabs *slabs, const Slab *slab) {
    size_t index = 0;
    while (index < slabs->state_count && slabs->states[index] != slab) index++;
    return index;
}

static size_t size_of(const Slabs *slabs, const Slab *slab) {
    return state_index(slabs, slab) < slabs->state_count ? slabs->state_bytes : slabs->page_bytes;
}

static bool reserve_state(Slabs *slabs, Error *error) {
    if (slabs->state_count < slabs->state_capacity) return true;
    size_t capacity = MAX(2 * slabs->state_capacity, 16);
    Slab **states = (Slab **)realloc((void *)slabs->states, capacity * sizeof(Slab *));
    if (!states) return FAIL_NO_MEMORY(error);
    slabs->states = states;
    slabs->state_capacity = capacity;
    return true;
}

Slab *slabs_create(Slabs *slabs, SlabKind kind, Error *error) {
    bool is_state = kind == SLAB_STATE;
    if (is_state && !reserve_state(slabs, error)) return NULL;
    size_t size = is_state ? slabs->state_bytes : slabs->page_bytes;
    Slab *slab = device_allocate(slabs->device, size, is_state ? "a sequence's state" : "a page of KV", error);
    if (!slab) return NULL;
    if (is_state) slabs->states[slabs->state_count++] = slab;
    slabs->bytes += size;
    return slab;
}

void slabs_destroy(Slabs *slabs, Slab *slab) {
    if (!slab) return;
    slabs->bytes -= size_of(slabs, slab);
    size_t index = state_index(slabs, slab);
    if (index < slabs->state_count) slabs->states[index] = slabs->states[--slabs->state_count];
    device_free(slabs->device, slab);
}

bool slabs_copy(const Slabs *slabs, Slab *to, const Slab *from, Error *error) {
    cudaStream_t stream = slabs->device->launch.stream;
    return device_check(cudaMemcpyAsync(to, from, size_of(slabs, from), cudaMemcpyDeviceToDevice, stream),
                        "copy a sequence's memory", error);
}

static bool transfer(const Slabs *slabs, cudaStream_t stream, void *to, const void *from, size_t size, Error *error) {
    cudaError_t status = cudaEventRecord(slabs->work_so_far, slabs->device->launch.stream);
    if (status == cudaSuccess) status = cudaStreamWaitEvent(stream, slabs->work_so_far, 0);
    if (status == cudaSuccess) status = cudaMemcpyAsync(to, from, size, cudaMemcpyDefault, stream);
    return device_check(status, "transfer a sequence's memory", error);
}

bool slabs_save(const Slabs *slabs, const Slab *slab, void *host, Error *error) {
    return transfer(slabs, slabs->saves, host, slab, size_of(slabs, slab), error);
}

bool slabs_load(const Slabs *slabs, Slab *slab, const void *host, Error *error) {
    return transfer(slabs, slabs->loads, slab, host, size_of(slabs, slab), error);
}

bool slabs_wait(const Slabs *slabs, Error *error) {
    cudaError_t saved = cudaStreamSynchronize(slabs->saves), loaded = cudaStreamSynchronize(slabs->loads);
    return device_check(saved == cudaSuccess ? loaded : saved, "transfer a sequence's memory", error);
}
