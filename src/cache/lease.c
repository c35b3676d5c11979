#include "cache/lease.h"

#include "base/log.h"
#include "cache/policy/eviction.h"
#include "cache/policy/lookup.h"
#include "cache/snapshots.h"
#include "cache/tiers/disk_tier.h"
#include "cache/tiers/moves.h"
#include "cache/windows.h"

#include <assert.h>
#include <stdlib.h>

enum { UPKEEP_STEP_SHARE = 4 }; // its steps are short, since a request that comes must wait for one to end

static void unpin_all(Lease *lease) {
    windows_release(lease);
    while (lease->shared_count) moves_unpin(&lease->cache->tiers, lease->path[--lease->shared_count]);
    if (lease->source) moves_unpin(&lease->cache->tiers, lease->source);
    lease->source = NULL;
}

static void find_resume_point(Lease *lease) {
    Cache *cache = lease->cache;
    const LeaseRequest *request = &lease->request;
    Found found = lookup_prompt(&cache->tiers, lease->root, request->keys, request->token_count - request->fresh_count);
    lease->report = found.report;
    lease->position = found.report.resumed;
    lease->shared_count = found.page->end / PAGE_TOKENS;
    for (Entry *page = found.page; page->parent; page = page->parent) {
        lease->path[entry_page_index(page)] = page;
        moves_pin(&cache->tiers, page);
    }
    lease->source = found.snapshot;
    if (lease->source) moves_pin(&cache->tiers, lease->source);
    windows_pin(lease);
    if (cache->is_off) lease->report.reason = CACHE_OFF;
}

static void lease_free(Lease *lease) {
    if (!lease) return;
    free((void *)lease->path);
    free((void *)lease->pages);
    free((void *)lease->windows);
    free((void *)lease->window_slabs);
    free(lease);
}

Lease *lease_begin(Cache *cache, const LeaseRequest *request, Error *error) {
    cache_follow_clears(cache);
    lookup_trust_unread(&cache->tiers);
    size_t page_limit = CEIL_DIV((size_t)request->token_limit, PAGE_TOKENS);
    Lease *lease = calloc(1, sizeof *lease);
    if (lease) {
        lease->root = request->rebuild.ladder_tip ? tree_root(&cache->tree, request->rebuild.root)
                                                  : tree_scope_root(&cache->tree, request->scope);
        lease->path = (Entry **)calloc(page_limit, sizeof(Entry *));
        lease->pages = (Slab **)calloc(page_limit, sizeof(Slab *));
        lease->windows = (Entry **)calloc(page_limit, sizeof(Entry *));
        lease->window_slabs = (Slab **)calloc(page_limit, sizeof(Slab *));
    }
    if (!lease || !lease->root || !lease->path || !lease->pages || !lease->windows || !lease->window_slabs) {
        lease_free(lease);
        return FAIL_NULL(error, STATUS_NO_MEMORY, "out of memory");
    }
    lease->root->memory.pins++;
    lease->cache = cache;
    lease->request = *request;
    lease->keeps_nothing = cache->is_off || cache_was_cleared(cache, request->epoch);
    lease->next = cache->leases;
    cache->leases = lease;
    tree_prune(&cache->tree, cache->entry_limit);
    find_resume_point(lease);
    lease->begin_seconds = cache->seconds;
    if (request->is_warming)
        log_info("cache: the arithmetic has changed, so %d tokens of a conversation are computed again while idle",
                 request->token_count - lease->position);
    if (!lease_is_upkeep(lease))
        lease->former_resume = warming_note_request(&cache->warming, &cache->tiers, request, lease->report.matched);
    return lease;
}

static size_t needed_bytes(const Cache *cache) {
    const Tiers *tiers = &cache->tiers;
    size_t needed = tiers->pinned_bytes;
    for (const Lease *each = cache->leases; each; each = each->next) {
        int own_pages = CEIL_DIV(MAX(each->request.token_count, each->position) + 1, PAGE_TOKENS) - each->shared_count;
        needed += (size_t)own_pages * tiers->part_bytes[PART_KV] + tiers->part_bytes[PART_STATE];
        needed += windows_needed_bytes(each);
        if (each->journal || tiers->journal_is_ring) needed += tiers->part_bytes[SLAB_JOURNAL];
    }
    return needed;
}

bool lease_fits(const Lease *lease) {
    return needed_bytes(lease->cache) <= lease->cache->tiers.slab_budget;
}

static bool fetch(Tiers *tiers, Entry *entry, Error *error) {
    if (entry_in_slabs(entry) || !entry_is_idle(entry) || !entry_is_alive(entry)) return true;
    if (entry_on_host(entry) && !eviction_make_room(tiers, tiers_entry_bytes(tiers, entry)))
        return FAIL(error, STATUS_BUSY, "running requests hold all the memory for KV and state");
    return !entry_is_idle(entry) || moves_fetch(tiers, entry, error); // making room may have queued its write
}

// Fetching goes on after a damaged record, so that one request finds all the damage on the path that it would resume
// from.
static LeaseLoad fetch_path(Lease *lease, bool *is_broken, Error *error) {
    LeaseLoad result = LEASE_READY;
    for (int i = -1; i < 2 * lease->shared_count; i++) {
        Entry *entry = i < 0 ? lease->source : (i % 2 ? lease->windows : lease->path)[i / 2];
        if (!entry) continue;
        if (!fetch(&lease->cache->tiers, entry, error)) return LEASE_FAILED;
        if (!entry_is_alive(entry))
            *is_broken = true;
        else if (!entry_is_usable(entry))
            result = LEASE_LOADING;
    }
    return result;
}

static bool copy_source(Lease *lease, Error *error) {
    Tiers *tiers = &lease->cache->tiers;
    Slab *copies[PART_COUNT] = {0};
    bool ok = true;
    for (int part = 0; ok && part < PART_COUNT; part++) {
        if (!lease->source->memory.slabs[part]) continue;
        copies[part] = eviction_create_slab(tiers, part, error);
        ok = copies[part] &&
             tiers->backend->table->slab_copy(tiers->backend, copies[part], lease->source->memory.slabs[part], error);
    }
    for (int part = 0; !ok && part < PART_COUNT; part++) tiers_destroy_slab(tiers, part, copies[part]);
    if (!ok) return false;
    lease->state = copies[PART_STATE];
    lease->window_slabs[entry_page_index(lease->source)] = copies[PART_WINDOW];
    if (copies[PART_KV]) lease->pages[lease->page_count++] = copies[PART_KV];
    return true;
}

LeaseLoad lease_load(Lease *lease, Error *error) {
    if (lease->is_loaded) return LEASE_READY;
    Tiers *tiers = &lease->cache->tiers;
    for (;;) {
        bool is_broken = false;
        LeaseLoad result = fetch_path(lease, &is_broken, error);
        if (result == LEASE_LOADING) moves_give_up_stalled(tiers);
        if (result != LEASE_READY) return result;
        if (!is_broken) break;
        unpin_all(lease);
        find_resume_point(lease);
        if (lease->position) lease->report.tier = TIER_DISK;
    }
    for (int i = 0; i < lease->shared_count; i++) lease->pages[i] = lease->path[i]->memory.slabs[PART_KV];
    lease->page_count = lease->shared_count;
    windows_load(lease);
    if (lease->source && !copy_source(lease, error)) return LEASE_FAILED;
    snapshots_resume(lease);
    if (lease->source) moves_unpin(&lease->cache->tiers, lease->source);
    lease->source = NULL;
    lease->is_loaded = true;
    // The upkeep is not a request, so it does not advance the clock by which entries age.
    if (lease_is_upkeep(lease)) return LEASE_READY;
    lease->cache->lease_count++;
    tiers->now++;
    return LEASE_READY;
}

CacheReport lease_report(const Lease *lease) {
    CacheReport own = lease->report;
    if (!lease->former_resume) return own;
    return (CacheReport){own.tier, CACHE_ARITHMETIC_CHANGED, lease->former_resume, own.resumed, DEPARTS_NOWHERE};
}

int lease_position(const Lease *lease) {
    return lease->position;
}

bool lease_add_fork(Lease *lease, int position) {
    return snapshots_add_fork(lease, position);
}

// A step's inline snapshots all need their memory at once, while snapshots between steps can evict one another.
static int affordable_inline_snapshots(const Cache *cache) {
    size_t bytes = 0, budget = cache->tiers.slab_budget;
    for (const Lease *each = cache->leases; each; each = each->next)
        for (int part = 0; part < PART_COUNT; part++) bytes += cache->tiers.part_bytes[part];
    return (int)MIN((budget - MIN(needed_bytes(cache), budget)) / MAX(bytes, 1), INLINE_SNAPSHOTS_MAX);
}

int lease_row_limit(const Lease *lease) {
    int rows = snapshots_next_stop(lease) - lease->position;
    if (lease_is_upkeep(lease)) return MIN(rows, MAX(lease->cache->step_rows / UPKEEP_STEP_SHARE, PAGE_TOKENS));
    if (rows < INLINE_SNAPSHOT_ROWS_MIN || lease->position + rows >= lease->request.token_count) return rows;
    int stops[INLINE_SNAPSHOTS_MAX + 1], snapshots = affordable_inline_snapshots(lease->cache);
    return (snapshots_next_stops(lease, stops, snapshots + 1) > snapshots ? stops[snapshots] : INT32_MAX) -
           lease->position;
}

// If there is no memory for an inline snapshot's state, the snapshot is taken where the step ends instead.
void lease_add_inline_snapshots(Lease *lease, Span *span) {
    Tiers *tiers = &lease->cache->tiers;
    int stops[INLINE_SNAPSHOTS_MAX], count = span->row_count > INLINE_SNAPSHOT_ROWS_MIN
                                                 ? snapshots_next_stops(lease, stops, INLINE_SNAPSHOTS_MAX)
                                                 : 0;
    for (int i = 0; i < count && stops[i] < lease->position + span->row_count; i++) {
        Error ignored;
        InlineSnapshot snapshot = {stops[i] - lease->position,
                                   span->state ? eviction_create_slab(tiers, PART_STATE, &ignored) : NULL};
        if (span->state && !snapshot.state) break;
        lease->snapshots[lease->snapshot_count++] = snapshot;
    }
    span->snapshots = lease->snapshots;
    span->snapshot_count = span->state ? lease->snapshot_count : 0;
}

static void drop_inline_snapshots(Lease *lease) {
    while (lease->snapshot_count)
        tiers_destroy_slab(&lease->cache->tiers, PART_STATE, lease->snapshots[--lease->snapshot_count].state);
}

static bool reserve_journal(Lease *lease, Error *error) {
    Tiers *tiers = &lease->cache->tiers;
    if (!tiers->part_bytes[SLAB_JOURNAL] || lease->journal) return true;
    lease->journal = eviction_create_slab(tiers, SLAB_JOURNAL, error);
    return lease->journal != NULL;
}

bool lease_reserve(Lease *lease, int row_count, Span *span, Error *error) {
    assert(lease->is_loaded && lease->position + row_count <= ROUND_UP(lease->request.token_limit, PAGE_TOKENS));
    Tiers *tiers = &lease->cache->tiers;
    if (tiers->part_bytes[PART_STATE] && !lease->state) {
        lease->state = eviction_create_slab(tiers, PART_STATE, error);
        if (!lease->state) return false;
    }
    for (; lease->page_count * PAGE_TOKENS < lease->position + row_count; lease->page_count++) {
        lease->pages[lease->page_count] = eviction_create_slab(tiers, PART_KV, error);
        if (!lease->pages[lease->page_count]) return false;
    }
    if (!windows_reserve(lease, error) || (tiers->journal_is_ring && !reserve_journal(lease, error))) return false;
    *span = (Span){
        .row_count = row_count,
        .first_position = lease->position,
        .pages = lease->pages,
        .window_pages = lease->cache->tree.window ? lease->window_slabs : NULL,
        .state = tiers->journal_is_ring ? lease->journal : lease->state,
    };
    return true;
}

bool lease_reserve_with_drafts(Lease *lease, int unfolded_count, int row_count, Span *span, Error *error) {
    if (!lease_reserve(lease, unfolded_count + row_count, span, error) || !reserve_journal(lease, error)) return false;
    span->first_position += unfolded_count;
    span->row_count = row_count;
    span->unfolded_count = unfolded_count;
    if (!lease->cache->tiers.journal_is_ring) span->journal = lease->journal;
    return true;
}

bool lease_save_state(Lease *lease, Error *error) {
    Tiers *tiers = &lease->cache->tiers;
    if (!lease->state) return true;
    lease->saved_state = eviction_create_slab(tiers, PART_STATE, error);
    if (lease->saved_state && tiers->backend->table->slab_copy(tiers->backend, lease->saved_state, lease->state, error))
        return true;
    lease_drop_saved_state(lease);
    return false;
}

void lease_drop_saved_state(Lease *lease) {
    tiers_destroy_slab(&lease->cache->tiers, PART_STATE, lease->saved_state);
    lease->saved_state = NULL;
}

void lease_restore_state(Lease *lease) {
    assert(lease->saved_state || !lease->state);
    tiers_destroy_slab(&lease->cache->tiers, PART_STATE, lease->state);
    lease->state = lease->saved_state;
    lease->saved_state = NULL;
}

// A page on a path that the conversation may yet leave is written only with a snapshot that needs it. That loses
// nothing in a crash, since a page cannot be resumed from without a snapshot.
static bool is_provisional(const Lease *lease, const Entry *page) {
    int from = lease->request.branch.provisional_from;
    return from && page->end > from && page->end <= from + PROVISIONAL_TOKENS &&
           tiers_need_snapshots(&lease->cache->tiers);
}

// Hands the next whole page to the tree.
static bool share_page(Lease *lease) {
    Cache *cache = lease->cache;
    Entry *parent = lease_last_shared_page(lease);
    Entry *page = tree_find_or_add(&cache->tree, parent, RECORD_PAGE, lease->request.keys + parent->end, PAGE_TOKENS);
    if (!page) return false;
    moves_adopt(&cache->tiers, page, PART_KV, &lease->pages[lease->shared_count]);
    lease->path[lease->shared_count++] = page;
    entry_doubt_listing(page);
    if (!is_provisional(lease, page)) eviction_write(&cache->tiers, page);
    return true;
}

static void move_to(Lease *lease, int position, Slab **state) {
    bool is_at_stop = position >= snapshots_next_stop(lease);
    if (lease->report.reason == CACHE_DAMAGED)
        lookup_distrust(lease_last_shared_page(lease), lease->request.keys, lease->position, position);
    lease->position = position;
    while (!lease->keeps_nothing && lease->shared_count < lease->position / PAGE_TOKENS && share_page(lease)) continue;
    if (is_at_stop) snapshots_take(lease, state);
    windows_slide(lease);
}

void lease_advance(Lease *lease, int row_count) {
    assert(lease->is_loaded && lease->position + row_count <= lease->page_count * PAGE_TOKENS);
    int first = lease->position;
    for (int i = 0; i < lease->snapshot_count; i++)
        move_to(lease, first + lease->snapshots[i].row_count, &lease->snapshots[i].state);
    drop_inline_snapshots(lease);
    move_to(lease, first + row_count, &(Slab *){NULL});
}

static void discard(Tiers *tiers, Entry *entry) {
    moves_wait_until_idle(tiers, entry);
    if (entry->memory.pins) return;
    disk_tier_remove(tiers, entry);
    tiers_drop_slabs(tiers, entry);
    moves_drop_host(tiers, entry);
    if (!entry->first_child) tree_remove(tiers->tree, entry);
}

// A NaN or an infinity shows only when a token is sampled, and may have come from an earlier prefill that sampled
// nothing. So the whole path is dropped, except for entries that another lease is using. That lease will meet the bad
// numbers itself.
static void discard_path(Lease *lease) {
    Tiers *tiers = &lease->cache->tiers;
    for (Entry *page = lease_last_shared_page(lease);; page = lease_last_shared_page(lease)) {
        lookup_children(tiers, page, lease->request.keys, lease->position); // the disk outlasts thinned snapshots
        for (Entry *child = page->first_child, *next; child; child = next) {
            next = child->next_sibling;
            if (child->kind != RECORD_PAGE && child->end <= lease->position &&
                entry_common_tokens(child, lease->request.keys + page->end, child->token_count) == child->token_count)
                discard(tiers, child);
        }
        if (!page->parent) return;
        moves_unpin(&lease->cache->tiers, lease->path[--lease->shared_count]);
        discard(tiers, page);
    }
}

void lease_end(Lease *lease, LeaseEnd end) {
    if (!lease) return;
    Cache *cache = lease->cache;
    drop_inline_snapshots(lease);
    lease_drop_saved_state(lease);
    if (lease->is_loaded && end == LEASE_KEEP) snapshots_take_last(lease);
    for (int i = lease->shared_count; i < lease->page_count; i++)
        tiers_destroy_slab(&cache->tiers, PART_KV, lease->pages[i]);
    windows_release(lease);
    tiers_destroy_slab(&cache->tiers, PART_STATE, lease->state);
    tiers_destroy_slab(&cache->tiers, SLAB_JOURNAL, lease->journal);
    if (lease->is_loaded && end == LEASE_TAINTED) {
        discard_path(lease);
        lease->position = 0;
    }
    if (lease->is_loaded) snapshots_leave(lease);
    unpin_all(lease);
    lease->root->memory.pins--;
    if (lease->request.is_warming) cache->warming.spent_seconds += cache->seconds - lease->begin_seconds;

    Lease **link = &cache->leases;
    while (*link != lease) link = &(*link)->next;
    *link = lease->next;
    cache->needs_sweep |= cache->tree.cleared.root.first_child != NULL;
    lease_free(lease);
}
