#include "cache/tiers/tiers.h"

#include <assert.h>

bool tiers_has_part(const Tiers *tiers, const Entry *entry, int part) {
    if (part == PART_KV) return entry->token_count > 0;
    return tiers->part_bytes[part] &&
           (part == PART_STATE ? entry->kind == RECORD_SNAPSHOT : entry->kind != RECORD_PAGE);
}

size_t tiers_entry_bytes(const Tiers *tiers, const Entry *entry) {
    size_t bytes = 0;
    for (int part = 0; part < PART_COUNT; part++)
        if (tiers_has_part(tiers, entry, part)) bytes += tiers->part_bytes[part];
    return bytes;
}

bool tiers_check(Tiers *tiers, bool ok, const Error *error) {
    if (!ok && error->status == STATUS_DEVICE_LOST) tiers->device_loss = *error;
    return ok;
}

bool tiers_settle(Tiers *tiers, Error *error) {
    bool ok = tiers_check(tiers, tiers->backend->table->transfers_wait(tiers->backend, error), error);
    if (!ok && tiers->transferring.first) tiers->transfer_failure = *error; // the back end says so only once
    return ok;
}

Slab *tiers_create_slab(Tiers *tiers, int part, Error *error) {
    SlabKind kind = part == SLAB_JOURNAL && tiers->journal_is_ring ? SLAB_STATE : (SlabKind)part;
    Slab *slab = tiers->backend->table->slab_create(tiers->backend, kind, error);
    tiers->has_changed = true;
    if (tiers_check(tiers, slab, error)) tiers->slab_bytes += tiers->part_bytes[part];
    return slab;
}

void tiers_destroy_slab(Tiers *tiers, int part, Slab *slab) {
    if (!slab) return;
    assert(tiers->slab_bytes >= tiers->part_bytes[part]);
    tiers->backend->table->slab_destroy(tiers->backend, slab);
    tiers->slab_bytes -= tiers->part_bytes[part];
}

void tiers_drop_slabs(Tiers *tiers, Entry *entry) {
    assert(entry->move.activity != ENTRY_LOADING && entry->move.activity != ENTRY_SPILLING &&
           entry->move.activity != ENTRY_SAVING);
    for (int part = 0; part < PART_COUNT; part++) {
        tiers_destroy_slab(tiers, part, entry->memory.slabs[part]);
        entry->memory.slabs[part] = NULL;
    }
}
