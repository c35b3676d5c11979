#undef NDEBUG // only tests call this file

#include "cache/audit.h"

#include "cache/cache_internal.h"

#include <assert.h>
#include <stdlib.h>

// What the rest of the cache says of one entry, to compare with what the entry says itself.
typedef struct {
    int as_child, window_users, pins, listings;
} Mentions;

static Mentions *mentions_of(const Tree *tree, Mentions *mentions, const Entry *entry) {
    assert(entry->index < tree_size(tree) && tree_entry(tree, entry->index) == entry);
    return &mentions[entry->index];
}

static void count_children(const Tree *tree, const Entry *parent, Mentions *mentions) {
    for (const Entry *child = parent->first_child; child; child = child->next_sibling) {
        assert(child->parent == parent && (!parent->parent || parent->kind == RECORD_PAGE));
        assert(child->end == parent->end + child->token_count);
        assert(child->is_cleared || !parent->is_cleared);
        mentions_of(tree, mentions, child)->as_child++;
    }
}

static void audit_tree(const Tree *tree, Mentions *mentions) {
    count_children(tree, &tree->root, mentions);
    count_children(tree, &tree->cleared.root, mentions);
    for (const ScopeRoot *scope = tree->scopes; scope; scope = scope->next)
        count_children(tree, &scope->root, mentions);
    for (size_t i = 0; i < tree_size(tree); i++) {
        const Entry *entry = tree_entry(tree, i);
        count_children(tree, entry, mentions);
        FOR_EACH_WINDOW_PAGE (page, tree, entry) mentions_of(tree, mentions, page)->window_users++;
        assert(!entry->policy.partner || entry->policy.partner->policy.partner == entry);
    }
}

// Returns the bytes of the slabs that are the lease's own.
static size_t audit_lease(const Lease *lease, Mentions *mentions) {
    const Tree *tree = &lease->cache->tree;
    const size_t *part_bytes = lease->cache->tiers.part_bytes;
    size_t bytes = (lease->state ? part_bytes[PART_STATE] : 0) + (lease->journal ? part_bytes[SLAB_JOURNAL] : 0);
    if (lease->saved_state) bytes += part_bytes[PART_STATE];
    for (int i = 0; i < lease->snapshot_count; i++) bytes += lease->snapshots[i].state ? part_bytes[PART_STATE] : 0;
    if (lease->source) mentions_of(tree, mentions, lease->source)->pins++;
    for (int i = 0; i < MAX(lease->shared_count, lease->page_count); i++) {
        if (lease->windows[i])
            mentions_of(tree, mentions, lease->windows[i])->pins++;
        else if (lease->window_slabs[i])
            bytes += part_bytes[PART_WINDOW];
        if (i >= lease->shared_count) {
            bytes += part_bytes[PART_KV];
            continue;
        }
        const Entry *page = lease->path[i];
        mentions_of(tree, mentions, page)->pins++;
        assert(i ? page->parent == lease->path[i - 1] : page->parent == lease->root || page->is_cleared);
        assert(!lease->is_loaded || (entry_is_usable(page) && lease->pages[i] == page->memory.slabs[PART_KV]));
    }
    assert(!lease->is_loaded || lease->position <= lease->page_count * PAGE_TOKENS);
    return bytes;
}

static bool is_transferring(const Entry *entry) {
    return entry->move.activity == ENTRY_SAVING || (entry->move.activity == ENTRY_LOADING && entry->memory.is_staged);
}

static void audit_lists(const Tiers *tiers, Mentions *mentions) {
    for (const Entry *entry = tiers->queued.first; entry; entry = entry->move.next) {
        assert(entry->move.activity == ENTRY_QUEUED);
        mentions_of(tiers->tree, mentions, entry)->listings++;
    }
    for (const Entry *entry = tiers->transferring.first; entry; entry = entry->move.next) {
        assert(is_transferring(entry));
        mentions_of(tiers->tree, mentions, entry)->listings++;
    }
}

static void audit_entry(const Tiers *tiers, const Entry *entry, Mentions mentions) {
    assert(entry_is_consistent(entry));
    assert(mentions.as_child == 1 && mentions.window_users == entry->window_users);
    assert(mentions.pins == entry->memory.pins);
    assert(mentions.listings == (entry->move.activity == ENTRY_QUEUED || is_transferring(entry)));
    for (int part = 0; part < PART_COUNT; part++) {
        bool has_part = tiers_has_part(tiers, entry, part);
        assert((entry->memory.slabs[part] != NULL) == (has_part && entry_in_slabs(entry)));
        assert((entry->memory.host[part] != NULL) == (has_part && entry_on_host(entry)));
    }
}

void cache_audit(const Cache *cache) {
    const Tree *tree = &cache->tree;
    const Tiers *tiers = &cache->tiers;
    Mentions *mentions = calloc(tree_size(tree) + 1, sizeof *mentions);
    if (!mentions) return;
    size_t slabs = 0, pinned = 0, ram = tiers->stuck_ram_bytes, staging = tiers->stuck_bytes;
    audit_tree(tree, mentions);
    audit_lists(tiers, mentions);
    for (const Lease *lease = cache->leases; lease; lease = lease->next) slabs += audit_lease(lease, mentions);
    for (size_t i = 0; i < tree_size(tree); i++) {
        const Entry *entry = tree_entry(tree, i);
        audit_entry(tiers, entry, mentions[i]);
        size_t bytes = tiers_entry_bytes(tiers, entry);
        if (entry_in_slabs(entry)) slabs += bytes;
        if (entry->memory.pins) pinned += bytes;
        if (entry_on_host(entry)) *(entry->memory.is_staged ? &staging : &ram) += bytes;
    }
    free(mentions);
    assert(slabs == tiers->slab_bytes && pinned == tiers->pinned_bytes);
    assert(ram == tiers->ram_bytes && staging == tiers->staging_bytes);
    assert(slabs <= tiers->slab_budget && ram <= tiers->ram_budget && staging <= tiers->staging_budget);
}
