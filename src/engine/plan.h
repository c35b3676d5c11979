// Divides the memory that the process may use. The cache never takes more than the plan gives it.
#pragma once

#include "backend/backend.h"

typedef struct {
    size_t host_bytes;   // on the process's peak; 0 for 70% of the machine or cgroup
    size_t device_bytes; // 0 for the device's free memory less 512 MiB
} MemoryLimits;

typedef struct {
    bool on_device; // where the weights, scratch and slabs are
    size_t weights, scratch;
    size_t slabs; // KV and state, of running requests and cached
    size_t page_bytes, state_bytes;

    // On the host:
    size_t runtime;     // code, tokenizer, requests
    size_t cache_index; // the tree
    size_t staging;     // the queue to and from disk
    size_t ram_cache;   // what leaves the device
    size_t host_limit;

    int longest_context; // of one request
} MemoryPlan;

// Fails, with the numbers and the flag to change, if there is no room for `context` tokens.
bool plan_memory(const Backend *backend, bool has_state, bool has_disk, MemoryLimits limits, int context,
                 MemoryPlan *plan, Error *error);
