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
    free(slabs->listed);
}

// Returns NULL for a page.
static struct ListedSlab *find_listed(const Slabs *slabs, const Slab *slab) {
    for (size_t i = 0; i < slabs->listed_count; i++)
        if (slabs->listed[i].slab == slab) return &slabs->listed[i];
    return NULL;
}

static size_t size_of(const Slabs *slabs, const Slab *slab) {
    const struct ListedSlab *listed = find_listed(slabs, slab);
    return slabs->sizes[listed ? listed->kind : SLAB_PAGE];
}

static bool reserve_listing(Slabs *slabs, Error *error) {
    if (slabs->listed_count < slabs->listed_capacity) return true;
    size_t capacity = MAX(2 * slabs->listed_capacity, 16);
    struct ListedSlab *listed = realloc(slabs->listed, capacity * sizeof *listed);
    if (!listed) return FAIL_NO_MEMORY(error);
    slabs->listed = listed;
    slabs->listed_capacity = capacity;
    return true;
}

Slab *slabs_create(Slabs *slabs, SlabKind kind, Error *error) {
    bool is_page = kind == SLAB_PAGE;
    if (!is_page && !reserve_listing(slabs, error)) return NULL;
    Slab *slab =
        device_allocate(slabs->device, slabs->sizes[kind], is_page ? "a page of KV" : "a sequence's state", error);
    if (!slab) return NULL;
    if (!is_page) slabs->listed[slabs->listed_count++] = (struct ListedSlab){slab, kind};
    slabs->bytes += slabs->sizes[kind];
    return slab;
}

void slabs_destroy(Slabs *slabs, Slab *slab) {
    if (!slab) return;
    slabs->bytes -= size_of(slabs, slab);
    struct ListedSlab *listed = find_listed(slabs, slab);
    if (listed) *listed = slabs->listed[--slabs->listed_count];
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
