#include "cache/cache.h"

#include "cache/cache_internal.h"
#include "cache/policy/eviction.h"
#include "cache/policy/rung_allowance.h"
#include "cache/tiers/disk_tier.h"
#include "cache/tiers/moves.h"
#include "cache/tiers/staging.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#define IDLE_SECONDS 2.0
#define LOOK_AHEAD_SECONDS 0.05 // between two rankings of all the entries

_Static_assert(sizeof(Entry) + 3 * sizeof(Entry *) <= CACHE_ENTRY_BYTES, "the plan counts entries at this size");

static void name_roots(Tiers *tiers, const CacheOptions *options) {
    const char *arithmetic_id = options->backend->arithmetic_id;
    store_name_root(tiers->store, options->root, options->name, arithmetic_id);
    store_name_root(tiers->store, store_model_root(options->name), options->name, "");
    if (!options->drafter_name) return;
    char name[STORE_NAME_SIZE];
    snprintf(name, sizeof name, "%s" DRAFTER_JOINT "%s", options->name, options->drafter_name);
    store_name_root(tiers->store, disk_tier_side_key(tiers, options->root), name, arithmetic_id);
}

Cache *cache_create(const CacheOptions *options, Error *error) {
    Cache *cache = calloc(1, sizeof *cache);
    if (!cache) return FAIL_NULL(error, STATUS_NO_MEMORY, "out of memory");
    Backend *backend = options->backend;
    cache->tree.root.key = options->root;
    cache->tree.window = options->window;
    cache->is_off = options->is_off;
    cache->step_rows = options->step_rows;
    cache->entry_limit = options->entry_limit;
    cache->next_write_time = cache->retry_time = INFINITY;
    cache->model_root = store_model_root(options->name ? options->name : "");
    Tiers *tiers = &cache->tiers;
    *tiers = (Tiers){
        .backend = backend,
        .store = options->is_off ? NULL : options->store,
        .epoch = store_epoch(options->store),
        .tree = &cache->tree,
        .part_bytes = {backend->table->slab_bytes(backend, SLAB_PAGE),
                       options->has_state ? backend->table->slab_bytes(backend, SLAB_STATE) : 0,
                       options->window ? backend->table->slab_bytes(backend, SLAB_WINDOW) : 0},
        .slab_budget = options->slab_budget,
        .ram_budget = options->ram_budget,
        .staging_budget = options->staging_budget,
    };
    if (options->has_state && options->has_drafts)
        tiers->part_bytes[SLAB_JOURNAL] = backend->table->slab_bytes(backend, SLAB_JOURNAL);
    tiers->journal_is_ring = options->has_lone_ring;
    if (options->has_lone_ring) tiers->part_bytes[SLAB_JOURNAL] = backend->table->slab_bytes(backend, SLAB_STATE);
    tiers->drafter = options->drafter;
    for (int part = 0; options->drafter_name && part < PART_WINDOW; part++)
        if (tiers->part_bytes[part])
            tiers->drafter_bytes[part] = backend->table->slab_drafter_bytes(backend, (SlabKind)part);
    if (!tiers->store && !tiers->ram_budget) return cache;
    if (tiers->store && options->name) name_roots(tiers, options);
    tiers->disk = disk_queue_create(tiers->store, options->reader_threads, options->wake, options->context, error);
    if (!tiers->disk) {
        free(cache);
        return NULL;
    }
    if (tiers->store && options->name) warming_begin(&cache->warming, tiers, options->name);
    if (tiers->store && backend->is_device) staging_prepare(tiers);
    return cache;
}

void cache_destroy(Cache *cache) {
    if (!cache) return;
    moves_shut_down(&cache->tiers);
    tree_free(&cache->tree);
    buffer_free(&cache->upkeep.listed);
    free(cache);
}

bool cache_was_cleared(const Cache *cache, StoreEpoch since) {
    Store *store = cache->tiers.store;
    return store_was_cleared(store, cache->tree.root.key, since) || store_was_cleared(store, cache->model_root, since);
}

static bool is_unused(const Entry *entry) {
    return entry->is_cleared && !entry->memory.pins && entry_is_idle(entry);
}

// Frees the cleared entries. Returns whether a move keeps some of them for now; what leases keep is swept when they
// end.
static bool sweep(Cache *cache) {
    Tree *tree = &cache->tree;
    bool is_moving = false;
    for (size_t i = 0; i < tree_size(tree); i++) {
        Entry *entry = tree_entry(tree, i);
        is_moving |= entry->is_cleared && !entry_is_idle(entry);
        if (!is_unused(entry)) continue;
        tiers_drop_slabs(&cache->tiers, entry);
        moves_drop_host(&cache->tiers, entry);
    }
    // A removal moves the list's last entry, which has been visited already, into the gap.
    for (size_t i = tree_size(tree); i-- > 0; i = MIN(i, tree_size(tree))) {
        for (Entry *entry = tree_entry(tree, i), *parent; is_unused(entry) && !entry->first_child; entry = parent) {
            parent = entry->parent;
            tree_remove(tree, entry);
        }
    }
    return is_moving;
}

void cache_follow_clears(Cache *cache) {
    StoreEpoch epoch = store_epoch(cache->tiers.store);
    if (cache_was_cleared(cache, cache->tiers.epoch)) {
        epoch = store_epoch(cache->tiers.store);
        tree_set_aside(&cache->tree);
        for (Lease *lease = cache->leases; lease; lease = lease->next) lease->keeps_nothing = true;
        cache->needs_sweep = true;
    }
    cache->tiers.epoch = epoch;
    if (cache->needs_sweep) cache->needs_sweep = sweep(cache);
}

void cache_write_when_idle(Cache *cache, Entry *snapshot) {
    if (!cache->tiers.store) return;
    snapshot->policy.write_time = cache->seconds + IDLE_SECONDS;
    cache->next_write_time = fmin(cache->next_write_time, snapshot->policy.write_time);
}

static void write_due_snapshots(Cache *cache, double time) {
    cache->next_write_time = INFINITY;
    for (size_t i = 0; i < tree_size(&cache->tree); i++) {
        Entry *entry = tree_entry(&cache->tree, i);
        if (entry->policy.write_time > time) {
            cache->next_write_time = fmin(cache->next_write_time, entry->policy.write_time);
        } else if (entry->policy.write_time > 0) {
            rung_allowance_earn(&cache->tiers, entry);
            eviction_write_with_chain(&cache->tiers, entry);
        }
    }
}

static double look_ahead_time(const Cache *cache) {
    return eviction_is_near(&cache->tiers) && cache->tiers.has_changed ? cache->last_look_ahead + LOOK_AHEAD_SECONDS
                                                                       : INFINITY;
}

// Queues again the writes that failed because another process had the store or the disk had stalled. An idle
// conversation has no next turn that would queue them.
static void retry_busy_writes(Cache *cache) {
    Tiers *tiers = &cache->tiers;
    if (cache->seconds >= cache->retry_time) {
        cache->retry_time = INFINITY;
        tiers->has_busy_writes = store_is_stalled(tiers->store, DISK_WRITES);
        for (size_t i = 0; !tiers->has_busy_writes && i < tree_size(&cache->tree); i++) {
            Entry *entry = tree_entry(&cache->tree, i);
            if (entry->disk.is_refused && entry->kind == RECORD_SNAPSHOT && entry_in_memory(entry) &&
                !entry_is_obsolete(entry))
                eviction_write_with_chain(tiers, entry);
        }
    }
    if (tiers->has_busy_writes) cache->retry_time = fmin(cache->retry_time, cache->seconds + IDLE_SECONDS);
}

void cache_advance(Cache *cache, double now) {
    cache_follow_clears(cache);
    cache->seconds = now;
    cache->tiers.now = (double)cache->lease_count + now / SECONDS_PER_AGE;
    if (now >= cache->next_write_time) write_due_snapshots(cache, now);
    if (now >= look_ahead_time(cache)) {
        cache->last_look_ahead = now;
        eviction_look_ahead(&cache->tiers);
    }
    retry_busy_writes(cache);
    moves_progress(&cache->tiers, false);
    cache_follow_clears(cache); // a write may have met a clear, or have let go of what is cleared
}

double cache_due_time(const Cache *cache) {
    const Tiers *tiers = &cache->tiers;
    // Queued writes that wait for a buffer go on when a write or read is done, which calls `wake`.
    bool can_start = tiers->queued.first && tiers->staging_bytes == tiers->stuck_bytes;
    if (tiers->transferring.first || can_start || (tiers->has_busy_writes && isinf(cache->retry_time))) return 0;
    return fmin(fmin(cache->next_write_time, cache->retry_time), look_ahead_time(cache));
}

const Error *cache_device_loss(const Cache *cache) {
    return cache->tiers.device_loss.status == STATUS_OK ? NULL : &cache->tiers.device_loss;
}

// Stopping the server does not count as using a conversation. So a record that the disk has keeps its age, and one that
// the disk has evicted for newer conversations is offered at a lower worth, so that it does not evict them.
static void flush_entry(Tiers *tiers, Entry *entry, bool with_rungs) {
    if (entry->kind == RECORD_PAGE || !entry_in_memory(entry) || entry_is_obsolete(entry)) return;
    bool is_resume_point = entry->kind == RECORD_SNAPSHOT && entry->policy.role != SNAPSHOT_RUNG;
    if (!is_resume_point && (!with_rungs || entry->disk.is_listed)) return;
    if (entry_is_written(entry) && disk_tier_can_resume(tiers, entry)) return;
    if (entry->disk.is_listed && store_find(tiers->store, entry->key) == STORE_NO_ROOM)
        entry->rank.share = OLD_TIP_SHARE;
    eviction_write_with_chain(tiers, entry);
}

void cache_flush(Cache *cache) {
    // Resume points go first, in case the process is not left to finish. They are tried again with the rungs, since
    // only a write finds out that the folder has been emptied.
    write_due_snapshots(cache, INFINITY);
    for (int with_rungs = 0; with_rungs < 2; with_rungs++) {
        for (size_t i = 0; i < tree_size(&cache->tree); i++)
            flush_entry(&cache->tiers, tree_entry(&cache->tree, i), with_rungs);
        while (moves_progress(&cache->tiers, true)) continue;
    }
}

CacheUsage cache_usage(const Cache *cache) {
    const Tiers *tiers = &cache->tiers;
    CacheUsage usage = {
        .slab_bytes = tiers->slab_bytes,
        .held_bytes = tiers->slab_bytes,
        .ram_bytes = tiers->ram_bytes,
        .staging_bytes = tiers->staging_bytes + tiers->spare_bytes,
    };
    for (size_t i = 0; i < tree_size(&cache->tree); i++) {
        const Entry *entry = tree_entry(&cache->tree, i);
        if (entry_in_memory(entry) && entry->kind != RECORD_WINDOW)
            ++*(entry->kind == RECORD_PAGE ? &usage.pages : &usage.snapshots);
        if (entry_in_slabs(entry) && !entry->memory.pins) usage.held_bytes -= tiers_entry_bytes(tiers, entry);
    }
    return usage;
}
