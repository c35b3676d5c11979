// The structs behind the cache's and the lease's handles, for the files of this folder.
//
// Invariants of a lease, which cache_audit checks:
// 1. `path` is a chain of pages from `root`. An entry's pins are the leases that have it in `path`, in `windows` or as
//    their `source`.
// 2. Once it is loaded, `pages` begins with the slabs of `path`, and has room for all tokens up to `position`.
// 3. It only ever writes to slabs of its own. A page is handed to the tree when it is whole, and never changes again.
#pragma once

#include "cache/lease_request.h"
#include "cache/policy/warming.h"

typedef struct Cache Cache;
typedef struct Lease Lease;

enum { FORKS_MAX = 8 };

typedef struct {
    double due_time;
    Key tip;        // of the conversation whose ladder it is checking
    int tried_from; // that ladder's gaps from here on have been tried
    Buffer listed;  // the keys of the tips that were on disk at the start
    size_t recalled_count;
    bool has_listed;
} Upkeep;

struct Cache {
    Tree tree;
    Tiers tiers;
    bool is_off, needs_sweep;
    Key model_root; // of its name
    int step_rows;
    size_t entry_limit;
    double seconds;
    double next_write_time; // no later than any entry's
    double retry_time;      // for writes that met a busy disk
    double last_look_ahead;
    uint64_t lease_count; // that have ever started
    Lease *leases;
    Upkeep upkeep;
    Warming warming;
};

struct Lease {
    Cache *cache;
    Lease *next;
    LeaseRequest request;
    CacheReport report;
    int former_resume; // where another arithmetic could have resumed it, if that is past its match; or 0
    double begin_seconds;
    bool is_loaded;
    bool keeps_nothing; // the cache is off, or has been cleared since the request began
    int position;

    // The first `shared_count` pages are the tree's, and pinned; the rest, up to `page_count`, are the lease's own.
    Entry *root; // of its scope
    Entry **path;
    Slab **pages;
    int shared_count, page_count;
    Entry **windows; // indexed as the pages are; see windows.h
    Slab **window_slabs;
    int first_window;
    Slab *state, *journal;
    Slab *saved_state; // from before the step under way, if that may have to be undone
    Entry *source;     // the snapshot to resume from, pinned until it has been copied

    int forks[FORKS_MAX], fork_count;
    int last_snapshot, last_durable;                // positions
    InlineSnapshot snapshots[INLINE_SNAPSHOTS_MAX]; // of the step under way
    int snapshot_count;
};

// Does nothing unless the store has noticed a clear of this model. No request then finds what was there. Leases that
// are running go on with what they hold, which is freed after them, and add nothing to the tree.
void cache_follow_clears(Cache *cache);

void cache_write_when_idle(Cache *cache, Entry *snapshot);

static inline bool lease_rebuilds(const Lease *lease) {
    return lease->request.rebuild.ladder_tip > 0;
}

static inline bool lease_is_upkeep(const Lease *lease) {
    return lease_rebuilds(lease) || lease->request.is_warming;
}

static inline Entry *lease_last_shared_page(const Lease *lease) {
    return lease->shared_count ? lease->path[lease->shared_count - 1] : lease->root;
}
