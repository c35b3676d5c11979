#include "backend/backend.h"

#include "backend/cpu/cpu.h"
#include "backend/cuda/cuda_backend.h"
#include "base/log.h"
#include "base/str.h"

#include <stdlib.h>

static Backend *open_cuda(int index, const BackendOptions *options, Error *error) {
#ifdef HEARTH_CUDA
    return cuda_backend_open(index, options, error);
#else
    (void)index;
    (void)options;
    return FAIL_NULL(error, STATUS_NOT_FOUND, "this build has no CUDA code, because nvcc was not found");
#endif
}

static bool is_auto(const char *choice) {
    return !choice || strcmp(choice, "auto") == 0;
}

static Backend *open_best(const BackendOptions *options, Error *error) {
    bool wants_gpu_kernels = options->kernels && strcmp(options->kernels, "portable") == 0;
    if (is_auto(options->kernels) || wants_gpu_kernels) {
        Backend *backend = open_cuda(0, options, error);
        if (backend || wants_gpu_kernels) return backend;
        if (error->status != STATUS_NOT_FOUND) log_warning("using the CPU, as the GPU failed: %s", error->message);
    }
    return cpu_backend_open(options, error);
}

// The N of cuda[:N], or -1.
static int cuda_index(const char *device) {
    if (strcmp(device, "cuda") == 0) return 0;
    if (!str_starts_with(str_from(device), STR("cuda:"))) return -1;
    const char *number = device + strlen("cuda:");
    size_t digits = strspn(number, "0123456789");
    return digits >= 1 && digits <= 4 && !number[digits] ? (int)strtol(number, NULL, 10) : -1;
}

Backend *backend_open(const BackendOptions *options, Error *error) {
    if (is_auto(options->device)) return open_best(options, error);
    if (strcmp(options->device, "cpu") == 0) return cpu_backend_open(options, error);
    int index = cuda_index(options->device);
    if (index < 0)
        return FAIL_NULL(error, STATUS_INVALID, "--device is auto, cpu, cuda or cuda:N, not \"%s\"", options->device);
    Backend *backend = open_cuda(index, options, error);
    if (!backend && error->status == STATUS_NOT_FOUND)
        error_set(error, STATUS_NOT_FOUND, "--device %s: %s. --device cpu needs no GPU.", options->device,
                  error->message);
    return backend;
}
