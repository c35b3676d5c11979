// The places that the cache's content can be in, and the count of the bytes in each. moves.h moves it between them.
//
// Invariants, which cache_audit checks:
// 1. `slab_bytes` counts the slabs of the entries and those that leases own, and `pinned_bytes` the pinned entries.
// 2. `ram_bytes` and `staging_bytes` count the entries' host copies, and those that a stalled disk keeps.
// 3. `queued` lists the entries that are ENTRY_QUEUED, and `transferring` those that are ENTRY_SAVING, or
//    ENTRY_LOADING from staging buffers.
// 4. No count is over its budget.
#pragma once

#include "backend/backend.h"
#include "cache/tiers/disk_queue.h"
#include "cache/tree/tree.h"

#define SECONDS_PER_AGE 30.0 // an entry ages by one for each request, and for each such time

typedef struct {
    Entry *first, *last;
} EntryList;

typedef struct {
    Backend *backend;
    Store *store; // may be NULL
    DiskQueue *disk;
    Tree *tree;
    size_t part_bytes[SLAB_JOURNAL + 1]; // by SlabKind; 0 for a kind that the model has no use for
    bool journal_is_ring;                // a lease's journal is a state that holds only a drafter's ring

    // The drafter's share of each part, and its name. On disk its bytes are "side" records, in a chain of their own, so
    // that the model's records serve with any drafter or none.
    size_t drafter_bytes[PART_COUNT];
    Key drafter;

    size_t slab_budget, slab_bytes;
    size_t pinned_bytes;                  // that the pinned entries take, or will once they are loaded
    size_t ram_budget, ram_bytes;         // host copies of entries that have left their slabs, or will be the next to
    size_t staging_budget, staging_bytes; // host copies on their way to or from disk
    Buffer spare[PART_COUNT];             // buffers for reuse, which count toward the staging budget
    size_t spare_bytes;

    StoreEpoch epoch;       // of all that is in the tree and not cleared
    size_t stuck_bytes;     // of the staging bytes, those that a stalled disk keeps
    size_t stuck_ram_bytes; // the same, of the RAM tier's
    bool has_busy_writes;   // some were refused only for now, and are to be tried again
    bool has_unread;        // some entries are distrusted only since they could not be read

    EntryList queued, transferring;
    Error transfer_failure; // of a wait since the first of those that are transferring began
    bool has_changed;       // since eviction last looked ahead
    double now;             // in the units of EntryRank.last_used
    Error device_loss;      // set once a call to the back end has said so
} Tiers;

size_t tiers_entry_bytes(const Tiers *tiers, const Entry *entry);
bool tiers_has_part(const Tiers *tiers, const Entry *entry, int part);

// Without a state or window pages, every page's edge is a resume point, and no snapshot is needed there.
static inline bool tiers_need_snapshots(const Tiers *tiers) {
    return tiers->part_bytes[PART_STATE] || tiers->part_bytes[PART_WINDOW];
}

// The size of a snapshot at a page's edge, with the window pages that it shares.
static inline size_t tiers_rung_bytes(const Tiers *tiers) {
    return tiers->part_bytes[PART_STATE] +
           CEIL_DIV((size_t)tiers->tree->window, PAGE_TOKENS) * tiers->part_bytes[PART_WINDOW];
}

// Most moves have no request to report to, so a lost device is kept for the engine. Returns `ok`.
bool tiers_check(Tiers *tiers, bool ok, const Error *error);
bool tiers_settle(Tiers *tiers, Error *error); // the back end's transfers_wait

// These do not look at the budget.
Slab *tiers_create_slab(Tiers *tiers, int part, Error *error);
void tiers_destroy_slab(Tiers *tiers, int part, Slab *slab); // takes NULL

void tiers_drop_slabs(Tiers *tiers, Entry *entry);
