#include "cache/eviction.h"

#include <stdlib.h>

// Ranking every entry takes a while, so each round frees at least this share of its tier.
enum { ROUND_SHARE = 64 };

typedef struct {
    double score;
    Entry *entry;
} Candidate;

static double keep_score(const Tiers *tiers, const Entry *entry) {
    return entry_is_obsolete(entry) ? 0 : entry->worth * entry->share / (tiers->now - entry->last_used + 1);
}

// Among equals a chain is given up from its end.
static int by_score(const void *left, const void *right) {
    const Candidate *a = left, *b = right;
    return a->score == b->score ? b->entry->end - a->entry->end : (a->score > b->score) - (a->score < b->score);
}

static bool is_in_ram_tier(const Entry *entry) {
    return entry_on_host(entry) && !entry->is_staged;
}

static Buffer rank(const Tiers *tiers, bool (*is_in_tier)(const Entry *)) {
    Buffer ranked = {0};
    for (size_t i = 0; i < tree_size(tiers->tree); i++) {
        Entry *entry = tree_entry(tiers->tree, i);
        if (!entry->pins && is_in_tier(entry))
            buffer_append(&ranked, &(Candidate){keep_score(tiers, entry), entry}, sizeof(Candidate));
    }
    if (ranked.size) qsort(ranked.data, BUFFER_COUNT(&ranked, Candidate), sizeof(Candidate), by_score);
    return ranked;
}

// Another process, or the cap, may have removed what was written. True if the disk was asked, and has it.
static bool confirm_on_disk(Tiers *tiers, Entry *entry) {
    bool is_being_loaded = entry_on_host(entry) && entry->is_staged;
    if (!entry->on_disk || entry->activity != ENTRY_IDLE || is_being_loaded) return false;
    return entry->on_disk = store_has(tiers->store, entry->key);
}

void eviction_write_with_chain(Tiers *tiers, Entry *snapshot) {
    snapshot->write_time = 0;
    if (!tiers->store) return;
    // The disk takes a chain from its start and evicts it from its end, so one record that is there vouches for those
    // above.
    Buffer missing = {0};
    bool is_vouched_for = false;
    for (Entry *entry = snapshot; entry->parent; entry = entry->parent) {
        if (!is_vouched_for) is_vouched_for = confirm_on_disk(tiers, entry);
        if (!entry_is_written(entry)) buffer_append(&missing, (const void *)&entry, sizeof(Entry *));
        FOR_EACH_WINDOW_PAGE (page, tiers->tree, entry) {
            Entry *window = tree_find_window(page);
            if (window && !confirm_on_disk(tiers, window))
                buffer_append(&missing, (const void *)&window, sizeof(Entry *));
        }
    }
    for (size_t i = BUFFER_COUNT(&missing, Entry *); i--;) tiers_queue_write(tiers, BUFFER_ITEMS(&missing, Entry *)[i]);
    tiers_touch(tiers, snapshot);
    buffer_free(&missing);
}

void eviction_drop_from_memory(Tiers *tiers, Entry *entry) {
    if (!entry->on_disk && !entry_is_obsolete(entry)) {
        bool is_resume_point = entry->kind == RECORD_SNAPSHOT && entry->role != SNAPSHOT_RUNG;
        (is_resume_point ? eviction_write_with_chain : tiers_queue_write)(tiers, entry);
    }
    tiers_wait_until_idle(tiers, entry);
    tiers_drop_slabs(tiers, entry);
    tiers_drop_host(tiers, entry);
}

// Only entries that are worth less than `score` give way.
static bool make_ram_room(Tiers *tiers, size_t bytes, double score, const Buffer *ranked, size_t *next) {
    if (bytes > tiers->ram_budget) return false;
    while (tiers->ram_bytes + bytes > tiers->ram_budget) {
        if (*next == BUFFER_COUNT(ranked, Candidate) || BUFFER_ITEMS(ranked, Candidate)[*next].score > score)
            return false;
        eviction_drop_from_memory(tiers, BUFFER_ITEMS(ranked, Candidate)[(*next)++].entry);
    }
    return true;
}

static void evict_slabs(Tiers *tiers, size_t bytes) {
    size_t target = tiers->slab_bytes - MIN(tiers->slab_bytes, MAX(bytes, tiers->slab_budget / ROUND_SHARE));
    Buffer ranked = rank(tiers, entry_in_slabs), ranked_in_ram = rank(tiers, is_in_ram_tier);
    size_t next_in_ram = 0;
    for (size_t i = 0; i < BUFFER_COUNT(&ranked, Candidate) && tiers->slab_bytes > target; i++) {
        Candidate victim = BUFFER_ITEMS(&ranked, Candidate)[i];
        bool has_room = !entry_is_obsolete(victim.entry) && make_ram_room(tiers, tiers_entry_bytes(tiers, victim.entry),
                                                                          victim.score, &ranked_in_ram, &next_in_ram);
        tiers_wait_until_idle(tiers, victim.entry); // only now, since making room may have queued its write
        if (has_room && entry_in_slabs(victim.entry) && tiers_copy_to_ram(tiers, victim.entry))
            tiers_drop_slabs(tiers, victim.entry);
        else
            eviction_drop_from_memory(tiers, victim.entry);
    }
    buffer_free(&ranked);
    buffer_free(&ranked_in_ram);
}

bool eviction_make_room(Tiers *tiers, size_t bytes) {
    if (tiers->slab_bytes + bytes > tiers->slab_budget)
        evict_slabs(tiers, tiers->slab_bytes + bytes - tiers->slab_budget);
    return tiers->slab_bytes + bytes <= tiers->slab_budget;
}

Slab *eviction_create_slab(Tiers *tiers, int part, Error *error) {
    if (!eviction_make_room(tiers, tiers->part_bytes[part]))
        return FAIL_NULL(error, STATUS_BUSY, "running requests hold all %zu MiB of the memory for KV and state",
                         tiers->slab_budget / MIB);
    Slab *slab = tiers_create_slab(tiers, part, error);
    if (slab || error->status != STATUS_NO_MEMORY) return slab;
    // Another program has taken memory that the plan counted on.
    size_t before = tiers->slab_bytes;
    evict_slabs(tiers, tiers->part_bytes[PART_KV] + tiers->part_bytes[PART_STATE] + tiers->part_bytes[PART_WINDOW]);
    return tiers->slab_bytes < before ? tiers_create_slab(tiers, part, error) : NULL;
}
