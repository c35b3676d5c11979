// Divides the memory that the process may use: first between the process itself, its requests and its models, and then
// within one model's share. The cache never takes more than the plan gives it.
#pragma once

#include "model/model.h"

typedef struct {
    size_t host_bytes;   // on the process's peak; 0 for 70% of the machine or cgroup
    size_t device_bytes; // 0 for the device's free memory less 512 MiB
    double share;        // of what these leave for models, where several are served; 0 for all
} MemoryLimits;

typedef struct {
    size_t limit;
    size_t runtime;  // code, libraries, stacks and the heap's slack
    size_t requests; // their bodies, and all that is made of them
    size_t models;
} ProcessPlan;

ProcessPlan plan_process(MemoryLimits limits, bool on_device);

// What planning needs to know of a back end before it holds a model.
typedef struct {
    bool is_device;
    size_t available;
    int preferred_rows;
} DeviceFacts;

DeviceFacts plan_device_facts(const Backend *backend);
bool plan_probe_device(const BackendOptions *options, DeviceFacts *facts, Error *error);
size_t plan_device_limit(MemoryLimits limits, size_t available);

typedef struct {
    bool is_estimate;
    bool on_device; // where the weights, drafter, scratch and slabs are
    size_t weights, drafter, scratch;
    size_t page_bytes, state_bytes;
    size_t tokenizer;        // on the host; with the template, and the tables for token masks
    size_t device_available; // were this model not loaded
} ModelSizes;

ModelSizes plan_estimate(const ModelInfo *info, DeviceFacts device, int max_rows, int max_draws);
ModelSizes plan_measure(const ModelInfo *info, const Backend *backend); // once it is prepared

typedef struct {
    ModelSizes sizes;
    size_t slabs; // KV and state, of running requests and cached

    // On the host:
    size_t cache_index; // the tree
    size_t staging;     // the queue to and from disk
    size_t ram_cache;   // what leaves the device
    size_t reply_log;   // the part of it that is in memory
    ProcessPlan process;

    int longest_context; // of one request
} MemoryPlan;

enum { PLAN_CONTEXT_MIN = 256 }; // what must fit where no context is asked for

// Fills the plan, but fails, with the numbers and the flag to change, if it has no room for `context` tokens.
bool plan_memory(const ModelSizes *sizes, bool has_disk, MemoryLimits limits, int context, MemoryPlan *plan,
                 Error *error);

// Fails only where an estimate shows for certain that plan_memory will, once the model is loaded.
bool plan_may_fit(const ModelSizes *estimate, bool has_disk, MemoryLimits limits, int context, Error *error);

// The least share with room for `context` tokens; INFINITY if there is none.
double plan_least_share(const ModelSizes *sizes, bool has_disk, MemoryLimits limits, int context);
