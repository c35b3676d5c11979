// Reads records. A failure to read says nothing about a record: only bytes that were read and are wrong, or a file that
// is not there, do.
#include "base/allowance.h"
#include "cache/store/store_internal.h"

#include <errno.h>

#define SMALL_NOTE_BYTES (64 * KIB)

StoreResult store_get(Store *store, const Record *record) {
    if (store_is_stalled(store, DISK_READS)) return STORE_UNREADABLE;
    Watch watch;
    watch_begin(&watch, store->watchdog, DISK_READS);
    int result = record_file_read(store->records, record);
    watch_end(&watch);
    if (result) return store_judge(store, record->key, result);
    store_count(store, &store->stats.read_bytes, record_header(record).payload_bytes);
    return STORE_OK;
}

typedef struct {
    Store *store;
    Key key;
    uint64_t size; // the most that is to be read, and then the note's
    Buffer content;
    int cause;
} NoteReading;

static void read_note(void *arguments) {
    NoteReading *self = arguments;
    RecordHeader header;
    self->cause = record_file_read_header(self->store->records, self->key, &header);
    if (self->cause) return;
    bool fits = header.payload_bytes <= self->size;
    self->size = header.payload_bytes;
    if (!fits) return;
    Record record = {
        .key = self->key, .pieces = {{buffer_extend(&self->content, self->size), self->size}}, .piece_count = 1};
    self->cause = self->content.failed ? -ENOMEM : record_file_read(self->store->records, &record);
}

static void discard_note(void *arguments) {
    buffer_free(&((NoteReading *)arguments)->content);
}

// The file is asked, and not the index, so a note is found whatever state that is in. A large one is read only once
// the caller has shown that it has room for it.
StoreResult store_get_note(Store *store, Key key, Buffer *out) {
    static const ErrandKind kind = {DISK_READS, read_note, discard_note, 0};
    NoteReading reading = {store, key, .size = SMALL_NOTE_BYTES};
    do {
        if (reading.size > SMALL_NOTE_BYTES && !buffer_reserve(out, reading.size)) return STORE_UNREADABLE;
        if (!store_run_read(store, &kind, &reading, sizeof reading)) return STORE_UNREADABLE;
    } while (!reading.cause && reading.content.size < reading.size);
    if (!reading.cause) buffer_append_str(out, buffer_str(&reading.content));
    Allowance *allowance = allowance_enter(NULL); // as it was when the errand filled it
    buffer_free(&reading.content);
    allowance_enter(allowance);
    if (reading.cause) return store_judge(store, key, reading.cause);
    store_count(store, &store->stats.read_bytes, reading.size);
    store_touch(store, key);
    return out->failed ? STORE_UNREADABLE : STORE_OK;
}

StoreResult store_get_leaf(Store *store, Key key, Buffer *out) {
    return store_has(store, key) ? store_get_note(store, key, out) : STORE_MISSING;
}

bool store_verify(Store *store, uint64_t *good_records, uint64_t *bad_records, Error *error) {
    if (store_begin_change(store, LOCK_WAITS_LONG, error) != STORE_OK) return false;
    store_audit(store);
    Buffer keys = {0};
    index_append_present(&store->writer, &keys);
    bool ok = store_end_change(store, error);
    *good_records = *bad_records = 0;
    size_t unread = 0;
    for (size_t i = 0; ok && i < BUFFER_COUNT(&keys, Key); i++) {
        Key key = BUFFER_ITEMS(&keys, Key)[i];
        Watch watch;
        watch_begin(&watch, store->watchdog, DISK_READS);
        int cause = record_file_check(store->records, key, &(RecordHeader){0});
        watch_end(&watch);
        StoreResult result = cause ? store_judge(store, key, cause) : STORE_OK;
        *good_records += result == STORE_OK;
        *bad_records += result == STORE_DAMAGED;
        if (result != STORE_UNREADABLE) continue;
        error_set(error, STATUS_IO, "%zu of the records could not be read, and are left as they are: %s", ++unread,
                  strerror(-cause));
    }
    buffer_free(&keys);
    return ok && !unread;
}
