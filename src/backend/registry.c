#include "backend/registry.h"

#include "backend/cpu/cpu.h"
#include "backend/cuda/cuda_backend.h"
#include "backend/portable/metal/metal_backend.h"
#include "backend/portable/vulkan/vulkan.h"
#include "backend/portable/vulkan/vulkan_backend.h"
#include "base/os/shared_library.h"

#include <string.h>

static Backend *open_cuda(int index, const BackendOptions *options, Error *error) {
#ifdef HEARTH_CUDA
    return cuda_backend_open(index, options, error);
#else
    (void)index;
    (void)options;
    return FAIL_NULL(error, STATUS_NOT_FOUND, "this build has no CUDA code: %s", HEARTH_NO_CUDA);
#endif
}

static bool has_cuda_driver(void) {
    return shared_library_open(SHARED_LIBRARY_CUDA_DRIVER);
}

static bool has_metal_driver(void) {
    return shared_library_open(SHARED_LIBRARY_METAL);
}

static bool check_vulkan_gpu(int index, Error *error) {
#ifdef HEARTH_NO_VULKAN
    (void)index;
    return FAIL(error, STATUS_NOT_FOUND, "this build has no Vulkan code: %s", HEARTH_NO_VULKAN);
#else
    return vulkan_check_gpu(index, error);
#endif
}

static Backend *open_vulkan(int index, const BackendOptions *options, Error *error) {
#ifdef HEARTH_NO_VULKAN
    (void)options;
    (void)check_vulkan_gpu(index, error);
    return NULL;
#else
    return vulkan_backend_open(index, options, error);
#endif
}

static bool has_vulkan_driver(void) {
#ifdef HEARTH_NO_VULKAN
    return false;
#else
    return shared_library_open(SHARED_LIBRARY_VULKAN);
#endif
}

static Backend *open_cpu(int index, const BackendOptions *options, Error *error) {
    (void)index;
    return cpu_backend_open(options, error);
}

const DeviceKind device_kinds[] = {
    {.name = "cuda",
     .is_gpu = true,
     .kernels = (const char *const[]){"portable", NULL},
     .has_driver = has_cuda_driver,
     .keeps_open_chunks = true,
     .open = open_cuda},
    {.name = "vulkan",
     .is_gpu = true,
     .kernels = (const char *const[]){"matrix", "staged", "fma", NULL},
     .streams_from_disk = true,
     .has_driver = has_vulkan_driver,
     .is_portable = true,
     .check_gpu = check_vulkan_gpu,
     .open = open_vulkan},
    {.name = "metal",
     .is_gpu = true,
     .kernels = (const char *const[]){"tensor", "matrix", "staged", "fma", NULL},
     .streams_from_disk = true,
     .has_driver = has_metal_driver,
     .is_portable = true,
     .beats_cpu = true,
     .open = metal_backend_open},
    {.name = "cpu", .open = open_cpu},
};

const DeviceKind *registry_cpu(void) {
    return &device_kinds[COUNT_OF(device_kinds) - 1];
}

bool registry_has_kernels(const DeviceKind *kind, const char *kernels) {
    for (const char *const *name = kind->kernels; kernels && name && *name; name++)
        if (strcmp(*name, kernels) == 0) return true;
    return false;
}

bool registry_is_gpu_kernels(const char *kernels) {
    for (const DeviceKind *kind = device_kinds; kind->is_gpu; kind++)
        if (registry_has_kernels(kind, kernels)) return true;
    return false;
}
