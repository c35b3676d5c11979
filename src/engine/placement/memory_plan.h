// Divides the memory that the process may use: first between the process itself, its requests and its models, and then
// within one model's share. The cache never takes more than the plan gives it.
#pragma once

#include "engine/placement/footprint.h"

typedef struct {
    size_t host_bytes;   // on the process's peak; 0 for the default of plan_settle_limits
    size_t device_bytes; // on each GPU; 0 for its free memory less 512 MiB
    double share;        // of what these leave for models, where several are served; 0 for all
    bool covers_gpu;     // host_bytes does, as plan_settle_limits finds
} MemoryLimits;

typedef struct {
    size_t limit;
    size_t runtime;  // code, libraries, stacks and the heap's slack
    size_t requests; // their bodies, and all that is made of them
    size_t models;
} ProcessPlan;

// Fills in the default limit on the process: 70% of the machine or cgroup. Where the first device shares the host's
// memory, this one limit covers both, and its default is what that device had available when the process started.
MemoryLimits plan_settle_limits(MemoryLimits limits, const DeviceFacts *first);

ProcessPlan plan_process(MemoryLimits limits, bool on_device);
size_t plan_host_share(MemoryLimits limits); // one model's, before any GPU's driver takes its part
size_t plan_device_limit(MemoryLimits limits, const DeviceFacts *device);

typedef struct {
    ModelSizes sizes;
    size_t slabs;                  // KV and state, of running requests and cached, over all parts
    size_t part_limits[PARTS_MAX]; // of each part's memory, for all models

    // On the host:
    size_t cache_index; // the tree
    size_t staging;     // the queue to and from disk
    size_t ram_cache;   // what leaves a device that has memory of its own
    size_t reply_log;   // the part of it that is in memory
    ProcessPlan process;

    int longest_context; // of one request
} MemoryPlan;

enum { PLAN_CONTEXT_MIN = 256 }; // what must fit where no context is asked for

// The context without which a model is not loaded.
static inline int plan_least_context(int asked, const ModelInfo *info) {
    return asked && info->purpose == PURPOSE_CHAT ? asked : MIN(info->context, PLAN_CONTEXT_MIN);
}

// The most of `slabs` that can lie on a part.
size_t plan_part_slabs(const MemoryPlan *plan, int part);

// Fills the plan, but fails, with the numbers and the flag to change, if it has no room for `context` tokens. An
// encoder is moved from a GPU to the CPU if it can take longer inputs there.
bool plan_memory(const ModelSizes *sizes, bool has_disk, MemoryLimits limits, int context, MemoryPlan *plan,
                 Error *error);

// Whether the weights can grow by `bytes`, and leave the slabs nearly all of their room and `context` tokens.
bool plan_can_spare(const ModelSizes *sizes, bool has_disk, MemoryLimits limits, int context, size_t bytes);

// Whether the host has room for its share of that, whatever the GPUs have.
bool plan_host_fits(const ModelSizes *sizes, bool has_disk, MemoryLimits limits, int context);

// Fails only where an estimate shows for certain that plan_memory will, once the model is loaded.
bool plan_may_fit(const ModelSizes *estimate, bool has_disk, MemoryLimits limits, int context, Error *error);

// The least share with room for `context` tokens; INFINITY if there is none.
double plan_least_share(const ModelSizes *sizes, bool has_disk, MemoryLimits limits, int context);
