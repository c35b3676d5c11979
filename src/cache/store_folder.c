// Opening, locking and mending the store's folder.
#include "base/log.h"
#include "cache/store_internal.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#define FORMAT_FOLDER "v1"

enum { LOCK_POLL_MICROSECONDS = 2000, LOCK_POLLS_MAX = 15000 };

double store_time(const Store *store) {
    return store->records.files->unix_time(store->records.files->context);
}

void store_count(Store *store, uint64_t *counter, uint64_t amount) {
    pthread_mutex_lock(&store->read_lock);
    *counter += amount;
    pthread_mutex_unlock(&store->read_lock);
}

typedef struct {
    Store *store;
    uint64_t file_count;
} Scan;

static void scan_file(void *context, const char *name) {
    Scan *scan = context;
    Store *store = scan->store;
    RecordHeader header;
    Key key;
    if (!record_key_from_name(name, &key) || index_find(&store->writer, key, false) == STORE_OK) return;
    if (store->writer.failure) return;
    int result = record_file_read_header(store->records, key, &header);
    scan->file_count++;
    if (result) header = (RecordHeader){.kind = RECORD_NOTE, .key = key};
    index_put(&store->writer, &header, result == 0 ? ROW_PRESENT : ROW_REMOVING, STORE_DAMAGED, store_time(store));
}

bool store_settle(Store *store) {
    const FileSystem *files = store->records.files;
    Buffer keys = {0};
    index_append_unsettled(&store->writer, &keys);
    size_t count = BUFFER_COUNT(&keys, Key), removed = 0;
    for (size_t i = 0; i < count; i++) {
        Key key = BUFFER_ITEMS(&keys, Key)[i];
        if (record_file_remove(store->records, key) == 0) BUFFER_ITEMS(&keys, Key)[removed++] = key;
    }
    if (removed && files->sync_folder(files->context, store->records_path) != 0) removed = 0;
    for (size_t i = 0; i < removed; i++) index_mark_removed(&store->writer, BUFFER_ITEMS(&keys, Key)[i]);
    buffer_free(&keys);
    return removed == count;
}

uint64_t store_rebuild(Store *store) {
    const FileSystem *files = store->records.files;
    Scan scan = {store, 0};
    index_begin_build(&store->writer);
    if (files->list(files->context, store->records_path, scan_file, &scan) != 0) index_fail(&store->writer);
    store_settle(store);
    index_commit(&store->writer);
    store->needs_rebuild = store->writer.failure != 0;
    pthread_mutex_lock(&store->read_lock);
    store->has_new_roots = true;
    pthread_mutex_unlock(&store->read_lock);
    return scan.file_count;
}

static void open_reader(Store *store) {
    const char *vfs = store->records.files->sqlite_vfs;
    pthread_mutex_lock(&store->read_lock);
    index_close(&store->reader);
    index_open(&store->reader, store->index_path, vfs, INDEX_READ);
    if (index_take_failure(&store->reader) && !store->writer.database) {
        index_close(&store->reader);
        index_open(&store->reader, store->index_path, vfs, INDEX_READ_FROZEN);
        index_take_failure(&store->reader);
    }
    pthread_mutex_unlock(&store->read_lock);
}

static void rebuild_and_say(Store *store, bool is_damaged) {
    uint64_t file_count = store_rebuild(store);
    if (store->writer.failure) return;
    store->is_audited = true;
    if (is_damaged || file_count)
        log_warning("cache: the index was %s, and has been made again from %llu records",
                    is_damaged ? "damaged" : "missing", (unsigned long long)file_count);
    open_reader(store);
}

void store_audit(Store *store) {
    const FileSystem *files = store->records.files;
    Index *index = &store->writer;
    Scan scan = {store, 0};
    index_begin(index);
    index_check_integrity(index);
    bool is_settled = store_settle(store);
    if (is_settled && files->list(files->context, store->records_path, scan_file, &scan) != 0) index_fail(index);
    store_settle(store);
    index_commit(index);
    store->is_audited = is_settled && !index->failure;
    if (store->is_audited && scan.file_count)
        log_warning("cache: the index lacked %llu records, and has been mended", (unsigned long long)scan.file_count);
    if (!index_failure_is_damage(index->failure)) return;
    index_take_failure(index);
    rebuild_and_say(store, true);
}

// Anything may have happened to the folder since the last change: the user may have deleted it.
static void ready_index(Store *store) {
    Index *index = &store->writer;
    bool reopens = index_has_moved(index);
    if (reopens) {
        // SQLite must not have an old file and a new one open under one name, since they would share their log.
        pthread_mutex_lock(&store->read_lock);
        if (index_has_moved(&store->reader)) index_close(&store->reader);
        pthread_mutex_unlock(&store->read_lock);
        index_close(index);
        index_open(index, store->index_path, store->records.files->sqlite_vfs, INDEX_WRITE);
    }
    bool is_built = index_is_built(index);
    if (index->failure && !index_failure_is_damage(index->failure)) return;
    bool is_damaged = index_take_failure(index) || store->needs_rebuild;
    if (is_damaged || !is_built)
        rebuild_and_say(store, is_damaged);
    else if (reopens || !store->reader.database)
        open_reader(store);
}

static int take_lock(const FileSystem *files, const char *path) {
    int file = files->open(files->context, path, true);
    if (file < 0) return file;
    int result = files->try_lock(files->context, file);
    for (int polls = 0; result == -EAGAIN && polls < LOCK_POLLS_MAX; polls++) {
        usleep(LOCK_POLL_MICROSECONDS);
        result = files->try_lock(files->context, file);
    }
    if (result < 0) files->close(files->context, file);
    return result < 0 ? result : file;
}

// A waiter holds the gate, so a process that writes without pause cannot take the lock twice in a row.
static int lock_folder(Store *store) {
    const FileSystem *files = store->records.files;
    int result = files->make_folders(files->context, store->records_path);
    int gate = result < 0 ? result : take_lock(files, store->gate_path);
    if (gate < 0) return gate;
    int file = take_lock(files, store->lock_path);
    files->close(files->context, gate);
    return file;
}

bool store_begin_change(Store *store, Error *error) {
    pthread_mutex_lock(&store->write_lock);
    int file = store->lock_file = lock_folder(store);
    if (file < 0) {
        pthread_mutex_unlock(&store->write_lock);
        return FAIL(error, STATUS_IO, "%s: %s", store->lock_path,
                    file == -EAGAIN ? "another process has held it for 30 s" : strerror(-file));
    }
    ready_index(store);
    return !store->writer.failure || store_end_change(store, error);
}

bool store_end_change(Store *store, Error *error) {
    int failure = index_take_failure(&store->writer);
    if (index_failure_is_damage(failure)) store->needs_rebuild = true;
    if (failure) index_close(&store->writer); // the next change starts afresh
    store->records.files->close(store->records.files->context, store->lock_file);
    pthread_mutex_unlock(&store->write_lock);
    return !failure || FAIL(error, STATUS_IO, "%s: %s", store->index_path, index_failure_text(failure));
}

Store *store_open(const StoreOptions *options, Error *error) {
    if (strlen(options->folder) > PATH_MAX - 128)
        return FAIL_NULL(error, STATUS_INVALID, "the cache folder's path is over %d bytes long", PATH_MAX - 128);
    Store *store = calloc(1, sizeof *store);
    if (!store) return FAIL_NULL(error, STATUS_NO_MEMORY, "out of memory");
    store->options = *options;
    store->stats.cap_bytes = options->cap_bytes;
    store->records = (RecordFolder){options->files ? options->files : &real_file_system, store->records_path};
    snprintf(store->records_path, sizeof store->records_path, "%s/" FORMAT_FOLDER "/records", options->folder);
    snprintf(store->index_path, sizeof store->index_path, "%s/" FORMAT_FOLDER "/index.sqlite", options->folder);
    snprintf(store->lock_path, sizeof store->lock_path, "%s/" FORMAT_FOLDER "/lock", options->folder);
    snprintf(store->gate_path, sizeof store->gate_path, "%s/" FORMAT_FOLDER "/gate", options->folder);
    pthread_mutex_init(&store->write_lock, NULL);
    pthread_mutex_init(&store->read_lock, NULL);

    if (!store_begin_change(store, error) || !store_end_change(store, error)) {
        log_warning("cache: the disk cannot be written for now, so it is only read: %s", error->message);
        open_reader(store);
    }
    return store;
}

bool store_exists(const char *folder) {
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/" FORMAT_FOLDER "/records", folder);
    return access(path, F_OK) == 0;
}

void store_close(Store *store) {
    if (!store) return;
    if (store->touched.size) store_write(store, NULL, 0, NULL);
    index_close(&store->reader);
    index_close(&store->writer);
    buffer_free(&store->touched);
    buffer_free(&store->roots);
    pthread_mutex_destroy(&store->write_lock);
    pthread_mutex_destroy(&store->read_lock);
    free(store);
}
