#include "backend/portable/vulkan/vulkan_backend.h"

#include "backend/portable/backend/portable_backend.h"
#include "backend/portable/vulkan/vulkan.h"

Backend *vulkan_backend_open(int index, const BackendOptions *options, Error *error) {
    const char *set = options->kernels ? options->kernels : "auto";
    bool is_fma = strcmp(set, "fma") == 0;
    if (!is_fma && strcmp(set, "auto") != 0 && strcmp(set, "matrix") != 0 && strcmp(set, "staged") != 0)
        return FAIL_NULL(error, STATUS_INVALID, "on Vulkan, --kernels is auto, matrix, staged or fma, not \"%s\"", set);
    PortableDevice *device = vulkan_open(&(VulkanOptions){.index = index,
                                                          .plain_fma = is_fma,
                                                          .cache_folder = options->pipeline_folder,
                                                          .only_describes = options->only_describes},
                                         error);
    return device ? portable_backend_open(device, "vulkan", index, options, error) : NULL;
}
