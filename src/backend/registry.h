// The kinds of device that --device can name. A new back end adds one row to the table in registry.c.
#pragma once

#include "backend/backend.h"

typedef struct {
    const char *name; // a GPU's is followed by its index, as in "cuda:1"
    bool is_gpu;
    const char *const *kernels; // a GPU's values for --kernels beside "auto", ending in NULL
    bool (*has_driver)(void);   // its library is installed; NULL for the CPU
    // It runs the portable kernels, whose sets are listed best first, and has a self-test. Its library comes with many
    // systems that have no such GPU.
    bool is_portable;
    bool beats_cpu;         // even an integrated one, so that needs no timing
    bool streams_from_disk; // where its memory is the host's, experts that stream stay in their files
    bool keeps_open_chunks; // of the delta rule, in its states
    // Refuses a software device, which is used only where --device gives its number. NULL if the kind has none.
    bool (*check_gpu)(int index, Error *error);
    // Fails with STATUS_NOT_FOUND where this build, the driver or the machine has no such device.
    Backend *(*open)(int index, const BackendOptions *options, Error *error);
} DeviceKind;

// The GPUs in the order in which "auto" tries them, and then the CPU.
extern const DeviceKind device_kinds[];
const DeviceKind *registry_cpu(void);

bool registry_has_kernels(const DeviceKind *kind, const char *kernels);
bool registry_is_gpu_kernels(const char *kernels); // of any kind; `kernels` may be NULL
