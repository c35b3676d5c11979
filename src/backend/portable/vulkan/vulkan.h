// The Vulkan driver. The loader is opened at run time, so the program starts without one.
#pragma once

#include "backend/portable/driver.h"

typedef struct {
    int index;                // discrete GPUs come first, then integrated ones, and then software devices
    bool plain_fma;           // leaves the matrix unit alone
    const char *cache_folder; // for compiled pipelines; may be NULL
    bool only_describes;      // creates no logical device, which is slow: only its facts and free memory may be read
    // For tests.
    DeviceTraits traits; // those that are not 0 replace the device's own
    bool hides_mapping;  // treats the device's memory as a discrete card's
    bool only_compiles;  // opens no queues, which a driver without its card does not have
} VulkanOptions;

PortableDevice *vulkan_open(const VulkanOptions *options, Error *error);

// Fails with STATUS_NOT_FOUND unless there is such a device, and it is no software one. The device is not opened.
bool vulkan_check_gpu(int index, Error *error);
