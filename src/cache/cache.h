// The prefix cache. It owns all memory that sequences use: a running sequence holds a lease on its part of the tree.
// One thread uses a cache, the one that runs its back end.
#pragma once

#include "backend/backend.h"
#include "cache/store/store.h"
#include "cache/tree/report.h"

typedef struct Cache Cache;

typedef struct {
    Backend *backend; // prepared
    bool has_state;
    bool has_lone_ring;              // no state but a drafter's ring, which lasts only as long as a lease
    int window;                      // of the layers that have window pages; 0 for none
    int step_rows;                   // the most in a step
    bool is_off;                     // leases work, but nothing outlasts them
    Store *store;                    // NULL for no disk
    Key root;                        // names the weights and the arithmetic
    bool has_drafts;                 // leases may use journals
    Key drafter;                     // names what is in the drafter's part of the slabs, if they have one
    const char *name, *drafter_name; // for the disk's listing; NULL for none
    size_t slab_budget;
    size_t ram_budget;           // for what leaves a device; 0 on the CPU, whose slabs are RAM
    size_t staging_budget;       // with a disk, at least a page, a window page and a state
    size_t entry_limit;          // of the tree, whose entries take CACHE_ENTRY_BYTES each
    int reader_threads;          // with 0 all I/O happens on the calling thread
    void (*wake)(void *context); // from another thread: cache_advance has something to do
    void *context;
} CacheOptions;

enum { CACHE_ENTRY_BYTES = 496 };

Cache *cache_create(const CacheOptions *options, Error *error);
void cache_destroy(Cache *cache); // after every lease; takes NULL

// Sets the time, and moves writes and reads along without waiting for the disk. Call it between steps, on `wake`, and
// at the time that cache_due_time gives, which may be in the past, or INFINITY.
void cache_advance(Cache *cache, double now);
double cache_due_time(const Cache *cache);

// NULL unless one of the cache's own moves has found the device lost.
const Error *cache_device_loss(const Cache *cache);

// Whether `hearth cache clear` has removed this model's records since that epoch.
bool cache_was_cleared(const Cache *cache, StoreEpoch since);

// Writes all that is worth keeping, and waits for it.
void cache_flush(Cache *cache);

typedef struct {
    size_t slab_bytes; // of leases and of the tree
    size_t held_bytes; // of those, what leases hold or need
    size_t ram_bytes, staging_bytes;
    size_t pages, snapshots; // in memory
} CacheUsage;

CacheUsage cache_usage(const Cache *cache);
