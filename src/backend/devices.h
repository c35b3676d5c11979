// The devices that --device names, and what they have to offer.
#pragma once

#include "backend/self_test/self_test.h"

enum { DEVICE_NAME_SIZE = 20, NO_PROPORTION = -1 };

typedef struct {
    const DeviceKind *kind;
    int index;                   // among the GPUs of its kind
    char name[DEVICE_NAME_SIZE]; // such as "cpu" or "cuda:0"
    DeviceChoice choice;
    bool is_device; // it is a GPU
    int proportion; // of the layers, where the list gives one

    // Once it is probed:
    bool shares_host_memory;              // it is a GPU whose memory is taken from the host's RAM
    bool has_int8, prefers_int8, has_fp8; // as in Backend
    size_t available;
    size_t available_at_start; // when this process first looked, so before it had loaded anything there
    size_t held_back;          // of that, what the placement leaves unused so that layers stay where they were
    int preferred_rows, threads;
} DeviceFacts;

static inline bool device_has_own_memory(const DeviceFacts *device) {
    return device->is_device && !device->shares_host_memory;
}

// Otherwise the experts that stream to it are held in RAM.
static inline bool device_streams_from_disk(const DeviceFacts *device) {
    return !device->is_device || (device->shares_host_memory && device->kind->streams_from_disk);
}

typedef struct {
    int count;
    DeviceFacts items[PARTS_MAX]; // GPUs before the CPU
    bool is_partial;              // there may be more
} Devices;

bool devices_is_auto(const char *choice);

// Reads a list such as "cuda:0=3,cuda:1=2,cpu=1".
bool devices_parse(const char *text, Devices *devices, Error *error);

// "auto" is every GPU of the first kind that has one, and then the CPU. A GPU's driver keeps some memory for good once
// it has been probed, so only the first GPU is probed unless `wants_all` is set.
bool devices_probe(const BackendOptions *options, bool wants_all, Devices *devices, Error *error);

typedef struct {
    Error cause;     // its status is STATUS_OK unless "auto" has looked for a GPU, and found none to use
    bool has_driver; // a GPU or its own driver was found, so the user will have expected it
} MissedGpu;

MissedGpu devices_missed_gpu(void); // as of the last probe; safe from any thread

bool devices_add_cpu(const BackendOptions *options, Devices *devices, Error *error); // after the GPUs

// The options for one of the devices: --kernels may be meant for another.
BackendOptions devices_options(const BackendOptions *options, const Devices *devices, int index);
Backend *devices_open(const BackendOptions *options, const Devices *devices, int index, Error *error);
