#include "cache/snapshots.h"

#include "cache/policy/eviction.h"
#include "cache/policy/ladder.h"
#include "cache/policy/overtaken.h"
#include "cache/tiers/disk_tier.h"
#include "cache/tiers/moves.h"
#include "cache/windows.h"

enum {
    DURABLE_INTERVAL = 8192, // the most tokens that a crash can cost
    NEWEST_TIPS = 2,         // before and after the last reply
    RESUME_POINTS = 3,       // that an idle conversation has on disk
    SAME_PLACE_TOKENS = 16,  // past a fork, within which a prompt counts as parting there
    KEPT_TIPS = 6,           // a side request may extend a conversation for a turn or two without ending it
    KEPT_FORKS = 2,          // and above them, each fork with more partings than any deeper one
    FALLBACK_SPACING = 4,    // the pages between two fallbacks take at least this many times the memory of one
    CONTINUED_BONUS = 4,     // a conversation that has come back once is likely to come back again
};

static bool needs_snapshots(const Lease *lease) {
    return tiers_need_snapshots(&lease->cache->tiers);
}

// The page above the lease's position, or NULL if the lease could not share all of its whole pages.
static Entry *last_page(Lease *lease) {
    return lease->shared_count == lease->position / PAGE_TOKENS && !lease->keeps_nothing ? lease_last_shared_page(lease)
                                                                                         : NULL;
}

static bool has_fork(const Lease *lease, int position) {
    for (int i = 0; i < lease->fork_count; i++)
        if (lease->forks[i] == position) return true;
    return false;
}

bool snapshots_add_fork(Lease *lease, int position) {
    if (has_fork(lease, position)) return true;
    if (lease->fork_count == FORKS_MAX || lease->keeps_nothing) return false;
    lease->forks[lease->fork_count++] = position;
    return true;
}

// Where the reply's opener begins. Without a hint, that is the last position that a retry of the prompt could resume
// from.
static int reply_opener(const Lease *lease) {
    int hint = lease->request.reply_opener, last = lease->request.token_count - 1;
    return hint > 0 && hint <= last ? hint : last;
}

// The position that a ladder's spacing is measured from. Clients rewrite their system prompts, so the system prompt has
// a ladder of its own.
static int ladder_tip(const Lease *lease, int position) {
    return position <= lease->request.system_end ? lease->request.system_end
                                                 : MAX(lease->request.token_count, lease->position);
}

static int next_rung(const Lease *lease) {
    int system_end = lease->request.system_end, opener = reply_opener(lease);
    if (lease->last_snapshot >= opener) return ladder_next_reply_rung(lease->last_snapshot);
    int top = lease->last_snapshot < system_end && system_end < opener ? system_end : opener;
    return ladder_next_rung(lease->last_snapshot, top, ladder_tip(lease, top));
}

static int next_durable_stop(const Lease *lease) {
    if (!lease->cache->tiers.store) return INT32_MAX;
    return (lease->last_durable + DURABLE_INTERVAL) / LADDER_ALIGNMENT * LADDER_ALIGNMENT;
}

// A snapshot that would fall within an image whose rows see each other is put off to that image's end.
static void consider(const Lease *lease, int *stop, int position) {
    while (position > 0 && position < lease->request.token_count && key_is_joined(lease->request.keys[position]))
        position++;
    if (position > lease->position && position < *stop) *stop = position;
}

int snapshots_next_stop(const Lease *lease) {
    int stop = INT32_MAX;
    if (lease->keeps_nothing) return stop;
    if (lease_rebuilds(lease)) {
        int top = lease->request.token_count;
        int rung = ladder_next_rung(lease->last_snapshot, top, lease->request.rebuild.ladder_tip);
        if (rung < top) consider(lease, &stop, rung);
        return stop;
    }
    consider(lease, &stop, reply_opener(lease));
    for (int i = 0; i < lease->fork_count; i++) consider(lease, &stop, lease->forks[i]);
    if (!needs_snapshots(lease)) return stop; // every page's edge is a resume point
    consider(lease, &stop, next_rung(lease));
    consider(lease, &stop, next_durable_stop(lease));
    return stop;
}

// Returns whether a snapshot at the lease's position is due on disk at once.
static bool pass_stop(Lease *lease) {
    lease->last_snapshot = lease->position;
    if (!needs_snapshots(lease) || lease_rebuilds(lease) || lease->position < next_durable_stop(lease)) return false;
    lease->last_durable = lease->position;
    return true;
}

int snapshots_next_stops(const Lease *lease, int *stops, int capacity) {
    Lease ahead = *lease;
    int count = 0;
    while (count < capacity && (ahead.position = snapshots_next_stop(&ahead)) < INT32_MAX) {
        stops[count++] = ahead.position;
        pass_stop(&ahead);
    }
    return count;
}

static float conversation_worth(const Lease *lease) {
    if (lease_rebuilds(lease)) return (float)lease->request.rebuild.ladder_tip;
    int length = MAX(lease->request.token_count, lease->position);
    return (float)length * (2 * lease->report.resumed > lease->request.token_count ? CONTINUED_BONUS : 1);
}

static void mark_used(const Lease *lease, Entry *entry) {
    if (!lease->request.is_warming) entry->rank.last_used = lease->cache->tiers.now;
    entry->rank.worth = MAX(entry->rank.worth, conversation_worth(lease));
    windows_mark_used(&lease->cache->tiers, entry);
}

static SnapshotRole role_at_stop(const Lease *lease) {
    if (lease->position == lease->request.system_end) return SNAPSHOT_SYSTEM;
    if (lease->position == reply_opener(lease)) return SNAPSHOT_TIP;
    return has_fork(lease, lease->position) ? SNAPSHOT_FORK : SNAPSHOT_RUNG;
}

// The entry for the lease's position, idle unless it has its slabs already; NULL if none can or need be kept.
static Entry *add_snapshot(Lease *lease, SnapshotRole role) {
    Tiers *tiers = &lease->cache->tiers;
    Entry *page = last_page(lease);
    if (!page || lease->position == 0 || (!needs_snapshots(lease) && page->end == lease->position)) return NULL;
    Entry *snapshot = tree_find_or_add(tiers->tree, page, RECORD_SNAPSHOT, lease->request.keys + page->end,
                                       lease->position - page->end);
    if (!snapshot) return NULL;
    if (!entry_in_slabs(snapshot)) moves_wait_until_idle(tiers, snapshot);
    if (lease_rebuilds(lease)) role = SNAPSHOT_RUNG;
    if (snapshot->policy.role == SNAPSHOT_OBSOLETE || role > snapshot->policy.role) snapshot->policy.role = role;
    snapshot->rank.share = snapshot->policy.role == SNAPSHOT_RUNG ? RUNG_SHARE : TIP_SHARE;
    snapshot->policy.durable_before = lease->last_durable;
    windows_share(lease, snapshot);
    mark_used(lease, snapshot);
    return snapshot;
}

static Slab **own_slab(Lease *lease, int part) {
    if (part == PART_WINDOW) return &lease->window_slabs[(lease->position - 1) / PAGE_TOKENS];
    return part == PART_STATE ? &lease->state : &lease->pages[lease->shared_count];
}

// With no room for a copy there is no snapshot, which only costs time later.
static void copy_into(Lease *lease, Entry *snapshot, Slab **state) {
    Tiers *tiers = &lease->cache->tiers;
    Slab *copies[PART_COUNT] = {0};
    Error error;
    bool ok = true;
    copies[PART_STATE] = *state;
    *state = NULL;
    for (int part = 0; ok && part < PART_COUNT; part++) {
        if (!tiers_has_part(tiers, snapshot, part) || copies[part]) continue;
        copies[part] = eviction_create_slab(tiers, part, &error);
        ok = copies[part] &&
             tiers->backend->table->slab_copy(tiers->backend, copies[part], *own_slab(lease, part), &error);
    }
    if (ok) moves_drop_host(tiers, snapshot);
    for (int part = 0; part < PART_COUNT; part++) {
        if (ok)
            snapshot->memory.slabs[part] = copies[part];
        else
            tiers_destroy_slab(tiers, part, copies[part]);
    }
}

// The snapshots on the lease's path that have content, as Entry pointers, deepest first.
static Buffer path_snapshots(Lease *lease) {
    Buffer found = {0};
    for (int i = lease->shared_count; i >= 0; i--) {
        const Entry *page = i ? lease->path[i - 1] : lease->root;
        Entry *by_length[PAGE_TOKENS];
        uint64_t lengths = 0;
        for (Entry *child = page->first_child; child; child = child->next_sibling) {
            if (child->kind != RECORD_SNAPSHOT || child->end > lease->position || !entry_is_alive(child) ||
                entry_common_tokens(child, lease->request.keys + page->end, child->token_count) < child->token_count ||
                windows_are_lost(&lease->cache->tiers, child))
                continue;
            by_length[child->token_count] = child;
            lengths |= (uint64_t)1 << child->token_count;
        }
        for (int n = PAGE_TOKENS - 1; lengths && n >= 0; n--)
            if (lengths >> n & 1) buffer_append(&found, (const void *)&by_length[n], sizeof(Entry *));
    }
    return found;
}

// A snapshot that is being written, or resumed from, stays for now. A copy on disk stays until its room is needed.
static void remove_snapshot(Tiers *tiers, Entry *snapshot) {
    if (snapshot->disk.is_listed) disk_tier_demote(tiers, snapshot);
    snapshot->policy.role = SNAPSHOT_OBSOLETE;
    snapshot->policy.write_time = 0;
    if (snapshot->memory.pins || !entry_is_idle(snapshot)) return;
    eviction_drop_from_memory(tiers, snapshot);
    windows_remove(tiers, snapshot);
    tree_remove(tiers->tree, snapshot);
}

// Counts of the snapshots that lie deeper on the path than the one being aged.
typedef struct {
    int tips, forks, most_partings;
} Deeper;

static void age(const Lease *lease, Entry *snapshot, Deeper *deeper) {
    if (snapshot->end == lease->request.system_end) snapshot->policy.role = SNAPSHOT_SYSTEM; // the disk keeps no roles
    bool is_old = snapshot->policy.role == SNAPSHOT_OBSOLETE;
    if (snapshot->policy.role == SNAPSHOT_TIP) {
        snapshot->rank.share = deeper->tips < NEWEST_TIPS ? TIP_SHARE : OLD_TIP_SHARE;
        is_old = deeper->tips++ >= KEPT_TIPS;
    } else if (snapshot->policy.role == SNAPSHOT_FORK) {
        is_old = deeper->forks++ >= KEPT_FORKS && snapshot->policy.partings <= deeper->most_partings &&
                 !has_fork(lease, snapshot->end); // another sequence may be waiting for that one
        deeper->most_partings = MAX(deeper->most_partings, snapshot->policy.partings);
    }
    if (is_old) snapshot->policy.role = SNAPSHOT_RUNG;
    if (snapshot->policy.role == SNAPSHOT_RUNG) snapshot->rank.share = RUNG_SHARE;
}

// Ages the path's tips and forks into rungs, and removes the rungs that the ladder can do without.
static void thin(Lease *lease) {
    Tiers *tiers = &lease->cache->tiers;
    Buffer found = path_snapshots(lease);
    Entry **snapshots = BUFFER_ITEMS(&found, Entry *);
    size_t count = found.failed ? 0 : BUFFER_COUNT(&found, Entry *);
    int upper = lease->position;
    Deeper deeper = {0};
    bool has_durable = false;
    for (size_t i = 0; i < count; i++) {
        Entry *snapshot = snapshots[i];
        // The deepest snapshot on disk stays: it is all that a crash leaves, and the last that fitted if the
        // conversation outgrows the cap.
        bool is_deepest_durable = !has_durable && disk_tier_can_resume(tiers, snapshot);
        has_durable |= is_deepest_durable;
        if (is_deepest_durable) disk_tier_touch(tiers, snapshot);
        age(lease, snapshot, &deeper);
        snapshot->policy.needs_upkeep = false; // the conversation has gone on from there

        const Entry *lower = i + 1 < count ? snapshots[i + 1] : NULL;
        bool is_spare =
            !needs_snapshots(lease) || ladder_spans(lower ? lower->end : 0, upper, ladder_tip(lease, upper));
        if (i > 0 && snapshot->policy.role == SNAPSHOT_RUNG && is_spare) {
            if (is_deepest_durable) continue;
            Entry *partner = snapshot->policy.partner;
            if (partner && partner->policy.role == SNAPSHOT_OBSOLETE && partner->end > snapshot->end)
                remove_snapshot(tiers, partner);
            remove_snapshot(tiers, snapshot);
            continue;
        }
        mark_used(lease, snapshot);
        upper = snapshot->end;
    }
    buffer_free(&found);
}

// Finds the path's deepest tips and forks, and returns their number. These are usually the snapshots after the last
// reply, before that reply, and where its request resumed. The next turn resumes at the third if that request was a
// side request, or if the turn rewrites its end.
static int find_resume_points(Lease *lease, Entry *points[RESUME_POINTS]) {
    Buffer found = path_snapshots(lease);
    int count = 0;
    for (size_t i = 0; !found.failed && count < RESUME_POINTS && i < BUFFER_COUNT(&found, Entry *); i++) {
        Entry *snapshot = BUFFER_ITEMS(&found, Entry *)[i];
        if (snapshot->policy.role == SNAPSHOT_TIP || snapshot->policy.role == SNAPSHOT_FORK) points[count++] = snapshot;
    }
    buffer_free(&found);
    return count;
}

// Removes the snapshots of the turns whose end this prompt has rewritten. Returns whether there were any.
static bool remove_overtaken(Lease *lease) {
    Buffer found = {0};
    overtaken_find(last_page(lease), lease->request.keys, lease->request.token_count, lease->report.matched, &found);
    size_t count = BUFFER_COUNT(&found, Entry *);
    for (size_t i = 0; i < count; i++) remove_snapshot(&lease->cache->tiers, BUFFER_ITEMS(&found, Entry *)[i]);
    buffer_free(&found);
    return count > 0;
}

// Cancels the pending writes of the last turn's snapshots. The conversation has gone on before they were due, so this
// turn's snapshots will be written instead.
static void put_off_writes(Lease *lease) {
    Entry *points[RESUME_POINTS];
    for (int i = 0, count = find_resume_points(lease, points); i < count; i++) points[i]->policy.write_time = 0;
}

// Where the path to `tip` parts from the lease's prompt, but not before `from`.
static int find_parting(const Lease *lease, const Entry *tip, int from) {
    int parting = tip->end, count = lease->request.token_count;
    for (const Entry *entry = tip; entry->parent && entry->end > from; entry = entry->parent) {
        int begin = MIN(entry->parent->end, count);
        int common = entry_common_tokens(entry, lease->request.keys + begin, count - begin);
        if (common < entry->token_count) parting = begin + common;
    }
    return MAX(parting, from);
}

// Makes the snapshots between `from` and `tip` obsolete. They stay in memory while there is room, since the user may
// yet ask for that reply again.
static void retire_path(Tiers *tiers, const Entry *tip, int from) {
    for (const Entry *below = tip; below->parent && below->end > from; below = below->parent) {
        for (Entry *child = below->parent->first_child; child; child = child->next_sibling) {
            if (child->kind != RECORD_SNAPSHOT || child->end <= from ||
                entry_common_tokens(child, below->tokens, below->token_count) < child->token_count)
                continue;
            if (child->disk.is_listed) disk_tier_demote(tiers, child);
            child->policy.role = SNAPSHOT_OBSOLETE;
            child->policy.write_time = 0;
        }
    }
}

// Retires the path that the request says its conversation has left. Returns whether the tree had that path.
static bool retire_replaced_branch(Lease *lease) {
    Tiers *tiers = &lease->cache->tiers;
    const Branch *branch = &lease->request.branch;
    bool found = false;
    for (size_t i = 0; branch->replaced && i < tree_size(tiers->tree); i++) {
        const Entry *tip = tree_entry(tiers->tree, i);
        if (tip->policy.label != branch->replaced) continue;
        retire_path(tiers, tip, find_parting(lease, tip, branch->replaced_from));
        found = true;
    }
    return found;
}

static void resume_from(Lease *lease, Entry *source) {
    lease->last_durable = source->disk.is_listed ? source->end : source->policy.durable_before;
    if (lease_rebuilds(lease)) return;
    if (source->disk.is_listed) disk_tier_touch(&lease->cache->tiers, source);
    bool is_turn = lease->request.token_limit > lease->request.token_count; // a prefill alone only guesses at one
    if ((is_turn && source->policy.role == SNAPSHOT_OBSOLETE) || source->end == reply_opener(lease))
        source->policy.role = SNAPSHOT_TIP;
    if (source->end == lease->request.system_end) source->policy.role = SNAPSHOT_SYSTEM;
    if (source->policy.role == SNAPSHOT_FORK && lease->report.matched - source->end <= SAME_PLACE_TOKENS)
        source->policy.partings++;
    if (!is_turn || source->policy.role != SNAPSHOT_TIP) return;

    put_off_writes(lease);
    Entry *partner = source->policy.partner;
    if (!partner || partner->policy.role != SNAPSHOT_TIP || partner->end < source->end) return;
    partner->policy.write_time = 0;
    partner->policy.role = SNAPSHOT_OBSOLETE; // the client did not take that reply as it was
}

void snapshots_resume(Lease *lease) {
    lease->last_snapshot = lease->position;
    const CacheReport *report = &lease->report;
    bool is_turn = lease->request.token_limit > lease->request.token_count;
    if (retire_replaced_branch(lease) && is_turn) put_off_writes(lease);
    if (lease->source) resume_from(lease, lease->source);
    if (lease_rebuilds(lease) || !report->departure || report->matched >= reply_opener(lease)) return;
    if (needs_snapshots(lease) && report->matched - report->resumed >= PAGE_TOKENS)
        snapshots_add_fork(lease, report->matched);
    if (remove_overtaken(lease)) put_off_writes(lease);
}

// `snapshot` is the one at the lease's position, or NULL.
static void write_if_due(Lease *lease, Entry *snapshot) {
    bool needs_check = snapshot && lease->position > lease->report.resumed && entry_doubt_listing(snapshot);
    if ((pass_stop(lease) || needs_check) && snapshot) eviction_write_with_chain(&lease->cache->tiers, snapshot);
}

void snapshots_take(Lease *lease, Slab **state) {
    Entry *snapshot = add_snapshot(lease, role_at_stop(lease));
    if (snapshot && !entry_in_slabs(snapshot)) copy_into(lease, snapshot, state);
    if (snapshot && snapshot->policy.role == SNAPSHOT_SYSTEM) cache_write_when_idle(lease->cache, snapshot);
    write_if_due(lease, snapshot);
    if (!lease_rebuilds(lease)) thin(lease);
}

void snapshots_take_last(Lease *lease) {
    Tiers *tiers = &lease->cache->tiers;
    Entry *snapshot = add_snapshot(lease, SNAPSHOT_TIP);
    if (snapshot) snapshot->policy.label = lease->request.branch.label;
    if (snapshot && !entry_in_slabs(snapshot)) {
        moves_drop_host(tiers, snapshot);
        for (int part = 0; part < PART_COUNT; part++) {
            if (!tiers_has_part(tiers, snapshot, part)) continue;
            snapshot->memory.slabs[part] = *own_slab(lease, part);
            *own_slab(lease, part) = NULL;
        }
    }
    write_if_due(lease, snapshot);
}

// Memory gives up a conversation's snapshots before its pages, which are then of no use unless the disk has the
// snapshots. Where it has not, a few are made fallbacks, worth as much as pages, so that the conversation goes from its
// end and its start can still be resumed. The next turn makes them rungs again, since its pages cannot go meanwhile.
static void keep_fallbacks(Tiers *tiers, const Buffer *snapshots) {
    size_t spacing = FALLBACK_SPACING * tiers_rung_bytes(tiers) / tiers->part_bytes[PART_KV] * PAGE_TOKENS;
    int last = 0;
    for (size_t i = BUFFER_COUNT(snapshots, Entry *); i--;) {
        Entry *snapshot = BUFFER_ITEMS(snapshots, Entry *)[i];
        if ((size_t)(snapshot->end - last) < spacing) continue;
        last = snapshot->end;
        if (tiers->store && !snapshot->parent->disk.is_refused) continue;
        snapshot->rank.share = 1;
        windows_mark_used(tiers, snapshot);
    }
}

static void prepare_for_idleness(Lease *lease) {
    Buffer found = path_snapshots(lease);
    if (found.size && needs_snapshots(lease)) {
        // Upkeep is for a whole conversation, and is recorded on its deepest snapshot.
        Entry *tip = BUFFER_ITEMS(&found, Entry *)[0];
        tip->policy.needs_upkeep = true;
        tip->policy.ladder_tip = MAX(lease->request.token_count, lease->position);
        keep_fallbacks(&lease->cache->tiers, &found);
    }
    buffer_free(&found);
}

void snapshots_leave(Lease *lease) {
    for (int i = 0; i < lease->shared_count; i++) mark_used(lease, lease->path[i]);
    if (lease_rebuilds(lease)) return;
    thin(lease);
    prepare_for_idleness(lease);
    Entry *points[RESUME_POINTS];
    int count = find_resume_points(lease, points);
    for (int i = 0; i < count; i++) {
        if (lease->request.is_warming) // the server is idle already
            eviction_write_with_chain(&lease->cache->tiers, points[i]);
        else
            cache_write_when_idle(lease->cache, points[i]);
    }
    if (count < 2 || points[1]->end != reply_opener(lease)) return;
    tree_pair(points[0], points[1]);
    points[0]->policy.reply_count = points[0]->end - lease->request.token_count;
}
