// Writes records. The index learns of a file before it is made and after it is gone, each time durably, so a
// crash never leaves bytes that the cap does not count.
#include "cache/store/store_internal.h"

#include <assert.h>
#include <math.h>

#define ROW_BYTES (2 * KIB)               // what a row may add to the index
#define CAP_BYTES_PER_LOST_ROW (64 * KIB) // so that remembering misses takes little of the cap
enum { LOST_ROWS_MAX = 100000, WAITING_REFUSALS_MAX = 4096 };

void store_name_root(Store *store, Key root, const char *model_name, const char *arithmetic_id) {
    RootName name = store_root_name(root, model_name, arithmetic_id);
    pthread_mutex_lock(&store->state_lock);
    size_t count = BUFFER_COUNT(&store->roots, RootName), i = 0;
    while (i < count && !key_equal(BUFFER_ITEMS(&store->roots, RootName)[i].key, root)) i++;
    if (i == count) buffer_append(&store->roots, &name, sizeof name);
    store->has_new_roots = true;
    pthread_mutex_unlock(&store->state_lock);
}

static void save_touches_and_names(Store *store, double time) {
    Buffer roots = {0};
    pthread_mutex_lock(&store->state_lock);
    Buffer touched = store->touched;
    store->touched = (Buffer){0};
    if (store->has_new_roots) buffer_append_str(&roots, buffer_str(&store->roots));
    store->has_new_roots = false;
    pthread_mutex_unlock(&store->state_lock);
    for (size_t i = 0; i < BUFFER_COUNT(&touched, Touch); i++) {
        Touch touch = BUFFER_ITEMS(&touched, Touch)[i];
        index_touch(&store->writer, touch.key, touch.demotes ? 0 : time);
    }
    for (size_t i = 0; i < BUFFER_COUNT(&roots, RootName); i++) {
        const RootName *name = &BUFFER_ITEMS(&roots, RootName)[i];
        index_name_root(&store->writer, name->key, name->model_name, name->arithmetic_id);
    }
    buffer_free(&touched);
    buffer_free(&roots);
}

typedef struct {
    double time;
    uint64_t limit; // on index_used_bytes: the cap, or less if the file system is nearly full
    bool is_at_floor;
    uint64_t written_today, reserved;
} Room;

static Room measure_room(Store *store) {
    const FileSystem *files = store->records.files;
    Room room = {.time = store_time(store), .limit = store->options.cap_bytes};
    room.written_today = index_written_in_a_day(&store->writer, room.time);
    int64_t free_bytes = files->free_bytes(files->context, store->records_path);
    uint64_t reachable = (uint64_t)MAX(free_bytes, 0) + index_used_bytes(&store->writer);
    reachable -= MIN(reachable, store->options.free_floor_bytes + INDEX_LOG_BYTES);
    room.is_at_floor = free_bytes >= 0 && reachable < room.limit;
    if (room.is_at_floor) room.limit = reachable;
    return room;
}

static bool evict_one(Index *index, const Record *record, double time) {
    double last_used = record->is_optional ? time - record->idle_seconds : INFINITY;
    Str spared = {(const char *)record->spared, (size_t)record->spared_count * sizeof(Key)};
    return index_evict_one(index, record->parent, spared, time, last_used, record->worth_position) ||
           (record->replaces_spared &&
            index_evict_one(index, record->parent, (Str){0}, time, last_used, record->worth_position));
}

// Evicts nothing unless that makes the room, or the store is over its limit already.
static bool evict_for(Store *store, const Record *record, uint64_t bytes, const Room *room) {
    Index *index = &store->writer;
    uint64_t used_before = index_used_bytes(index), evicted = 0;
    if (used_before + bytes <= room->limit) return true;
    index_begin_trial(index);
    bool fits = false;
    for (; !fits && evict_one(index, record, room->time); evicted++)
        fits = index_used_bytes(index) + bytes <= room->limit;
    bool is_kept = fits || used_before > room->limit;
    index_end_trial(index, is_kept);
    if (is_kept) store_count(store, &store->stats.evicted_records, evicted);
    return fits;
}

static StoreResult make_room(Store *store, const Record *record, const RecordHeader *header, const Room *room) {
    uint64_t bytes = record_disk_bytes(header) + ROW_BYTES, budget = store->options.daily_write_bytes;
    bool is_note = header->kind == RECORD_NOTE;
    if (!is_note && budget && room->written_today + room->reserved + bytes > budget) {
        store_complain(store, STORE_OVER_BUDGET, "the day's write budget is used up (--cache-write-budget)");
        return STORE_OVER_BUDGET;
    }
    if (bytes <= room->limit && evict_for(store, record, bytes, room)) return STORE_OK;
    if (record->is_optional && !room->is_at_floor) return STORE_NO_ROOM;
    store_complain(store, STORE_NO_ROOM,
                   room->is_at_floor ? "the disk's free space is at its floor (--cache-min-free)"
                                     : "this conversation and the stored responses fill the cap (--cache-disk)");
    return STORE_NO_ROOM;
}

bool store_remember_refusal(Store *store, const Record *record, StoreResult reason) {
    pthread_mutex_lock(&store->state_lock);
    bool has_room = BUFFER_COUNT(&store->refused, Refusal) < WAITING_REFUSALS_MAX;
    if (has_room)
        buffer_append(&store->refused, &(Refusal){record_header(record), record->epoch, reason}, sizeof(Refusal));
    pthread_mutex_unlock(&store->state_lock);
    return has_room;
}

// Such a row only explains a miss, so it evicts nothing.
static void put_refusal(Index *index, const RecordHeader *header, StoreResult reason, const Room *room) {
    if (header->kind != RECORD_WINDOW && index_used_bytes(index) + ROW_BYTES <= room->limit)
        index_put(index, header, ROW_LOST, reason, room->time);
}

static void save_refusals(Store *store, const Room *room) {
    pthread_mutex_lock(&store->state_lock);
    Buffer refused = store->refused;
    store->refused = (Buffer){0};
    pthread_mutex_unlock(&store->state_lock);
    for (size_t i = 0; i < BUFFER_COUNT(&refused, Refusal); i++) {
        const Refusal *refusal = &BUFFER_ITEMS(&refused, Refusal)[i];
        if (!store_was_cleared(store, refusal->header.root, refusal->epoch) &&
            index_find(&store->writer, refusal->header.key, true) != STORE_OK)
            put_refusal(&store->writer, &refusal->header, refusal->reason, room);
    }
    buffer_free(&refused);
}

static StoreResult check_parent(Index *index, const Record *record) {
    // What begins at position 0 lies below the root of a scope, which is no record.
    if (record->kind == RECORD_NOTE || record->end_position == record->token_count) return STORE_OK;
    StoreResult parent = index_find(index, record->parent, true);
    return parent == STORE_MISSING ? STORE_NO_ROOM : parent;
}

// Gives each record a WRITING row, and then STORE_MISSING as its result; or its final result.
static void reserve(Store *store, const Record *records, size_t count, StoreResult *results) {
    Index *index = &store->writer;
    bool is_settled = store_settle(store);
    index_follow_clock(index, store_time(store));
    Room room = measure_room(store);
    save_touches_and_names(store, room.time);
    for (size_t i = 0; i < count; i++) {
        RecordHeader header = record_header(&records[i]);
        results[i] = store_was_cleared(store, header.root, records[i].epoch) ? STORE_CLEARED
                                                                             : index_find(index, header.key, false);
        if (results[i] == STORE_OK || results[i] == STORE_CLEARED) continue;
        results[i] = is_settled ? check_parent(index, &records[i]) : STORE_FAILED;
        if (results[i] != STORE_OK) {
            if (is_settled) put_refusal(index, &header, results[i], &room);
            continue;
        }
        results[i] = make_room(store, &records[i], &header, &room);
        index_put(index, &header, results[i] == STORE_OK ? ROW_WRITING : ROW_LOST, results[i],
                  room.time - records[i].idle_seconds);
        if (results[i] != STORE_OK) continue;
        results[i] = STORE_MISSING;
        room.reserved += record_disk_bytes(&header);
    }
    save_refusals(store, &room);
    if (room.reserved) index_count_written(index, (int64_t)room.reserved, room.time);
    index_forget_lost(index, (int64_t)MIN(store->options.cap_bytes / CAP_BYTES_PER_LOST_ROW, LOST_ROWS_MAX));
}

static int remove_evicted(Store *store) {
    Buffer keys = {0};
    index_append_unsettled(&store->writer, &keys);
    int result = 0;
    for (size_t i = 0; result == 0 && i < BUFFER_COUNT(&keys, Key); i++)
        result = record_file_remove(store->records, BUFFER_ITEMS(&keys, Key)[i]);
    buffer_free(&keys);
    return result;
}

// Returns the first error, after which nothing more is written: the rest are most likely its children.
static int write_files(Store *store, const Record *records, size_t count, const StoreResult *results, size_t *written) {
    const FileSystem *files = store->records.files;
    int cause = remove_evicted(store);
    for (*written = 0; cause == 0 && *written < count; *written += cause == 0)
        if (results[*written] == STORE_MISSING) cause = record_file_write(store->records, &records[*written]);
    int synced = files->sync_folder(files->context, store->records_path);
    if (synced) *written = 0;
    return cause ? cause : synced;
}

static void write_locked(Store *store, const Record *records, size_t count, StoreResult *results) {
    assert(store->is_changing);
    Index *index = &store->writer;
    index_begin(index);
    reserve(store, records, count, results);
    index_commit(index);
    if (index->failure) return;

    size_t written;
    int cause = write_files(store, records, count, results, &written);
    if (cause) store_complain(store, STORE_FAILED, strerror(-cause));

    index_begin(index);
    for (size_t i = 0; i < count; i++) {
        if (results[i] != STORE_MISSING) continue;
        RecordHeader header = record_header(&records[i]);
        results[i] = i < written ? STORE_OK : STORE_FAILED;
        index_set_state(index, records[i].key, i < written ? ROW_PRESENT : ROW_REMOVING, results[i]);
        if (i < written) store_count(store, &store->stats.written_bytes, header.payload_bytes);
        // A full disk must not use up the day's writes.
        if (i > written) index_count_written(index, -(int64_t)record_disk_bytes(&header), store_time(store));
    }
    store_settle(store);
    index_commit(index);
}

static StoreResult try_write(Store *store, const Record *records, size_t count, StoreResult *results, Error *error) {
    StoreResult result = store_begin_change(store, LOCK_WAITS_BRIEFLY, error);
    if (result != STORE_OK) return result;
    int cause = store->marks_failure;
    // A large index takes a second to audit, and a start waits for the note that it writes.
    if (count && records[0].kind != RECORD_NOTE && !store->is_audited) store_audit(store);
    if (!cause) write_locked(store, records, count, results);
    bool ok = store_end_change(store, error) &&
              (!cause || FAIL(error, STATUS_IO, "%s: %s", store->marks_path, strerror(-cause)));
    return ok ? STORE_OK : STORE_FAILED;
}

// A record that is listed already is not written, so it must be sound. A chain's record always has the same bytes, so
// one that cannot be read on a disk that otherwise works, as with a bad sector, loses nothing by being replaced.
static void check_listed(Store *store, const Record *record) {
    if (store_find(store, record->key) != STORE_OK) return;
    Watch watch;
    watch_begin(&watch, store->watchdog, DISK_WRITES);
    int cause = record_file_check(store->records, record->key, &(RecordHeader){0});
    bool is_replaced = cause && store_judge(store, record->key, cause) == STORE_UNREADABLE &&
                       record->kind != RECORD_NOTE && record_file_fails_alone(store->records, cause);
    watch_end(&watch);
    Error ignored;
    if (is_replaced) store_remove(store, &record->key, 1, &ignored);
}

void store_write(Store *store, const Record *records, size_t count, StoreResult *results) {
    for (size_t i = 0; i < count; i++) check_listed(store, &records[i]);
    Error error;
    StoreResult result = try_write(store, records, count, results, &error);
    // Damage to the index may only show now, and the second try rebuilds it.
    if (result == STORE_FAILED && store->needs_rebuild) result = try_write(store, records, count, results, &error);
    if (result == STORE_OK) return;
    store_complain(store, result, error.message);
    for (size_t i = 0; i < count; i++) results[i] = result;
}

static void put_record(void *arguments) {
    StoreChange *change = arguments;
    Record record = change->record;
    record.pieces[record.piece_count++] = (RecordPiece){change->data.data, change->data.size};
    store_write(change->store, &record, 1, &change->result);
}

static StoreResult put(Store *store, Record record, Str content) {
    static const ErrandKind kind = {DISK_WRITES, put_record, store_discard_change, 0};
    StoreChange change = {.store = store, .record = record};
    store_run_change(&kind, &change, content);
    return change.result;
}

StoreResult store_put_note(Store *store, Key key, Str content) {
    return put(store, (Record){.kind = RECORD_NOTE, .key = key}, content);
}

// On disk it is a snapshot at position 0, which is its own chain.
StoreResult store_put_leaf(Store *store, Key key, Key root, StoreEpoch epoch, Str content) {
    return put(store, (Record){RECORD_SNAPSHOT, key, root, .parent = root, .epoch = epoch, .is_optional = true},
               content);
}
