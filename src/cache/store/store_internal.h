// What the store's files share. Its folder holds, under the format's version:
//
//     index.sqlite   what is there, and what was lost
//     records/KEY    one file a record
//     lock           held by whichever process is changing the others
//     gate           held by the process that is next
//     cleared        what has been cleared, for the processes that are running
//
// Invariants:
// 1. Files and rows change only within a change, which one thread of one process makes at a time.
// 2. A record's file is made only after its row is durable, and its row is dropped only after the file's removal is.
// 3. A row is PRESENT only once its file is whole and durable.
// 4. A page or a snapshot is written only while its parent is there.
#pragma once

#include "cache/store/index.h"

#include <limits.h>
#include <pthread.h>
#include <stdatomic.h>

typedef struct {
    Key key;
    char model_name[STORE_NAME_SIZE], arithmetic_id[64];
} RootName;

typedef struct {
    Key key;
    bool demotes;
} Touch;

#define STALL_TEXT "the disk does not answer"

typedef struct {
    RecordHeader header;
    StoreEpoch epoch;
    StoreResult reason;
} Refusal;

struct Store {
    StoreOptions options;
    RecordFolder records;
    char records_path[PATH_MAX - 64], index_path[PATH_MAX], lock_path[PATH_MAX], gate_path[PATH_MAX],
        marks_path[PATH_MAX];
    Watchdog *watchdog;
    atomic_bool needs_rebuild, is_abandoned, is_measuring;

    pthread_mutex_t write_lock; // taken before read_lock; guards this group
    Watch change_watch;
    Index writer;
    int lock_file;
    int marks_failure; // a negative errno if this change does not know what has been cleared
    bool is_changing, is_audited, has_unsettled;
    bool gate_was_kept, lock_was_kept; // by another process, all through the last wait for it

    pthread_mutex_t read_lock; // guards this group
    Index reader;
    bool lacks_index;

    pthread_mutex_t state_lock; // taken last, and never held across a call to the disk; guards this group
    Buffer touched;             // Touch items
    Buffer refused;             // Refusal items
    Buffer roots;               // RootName items
    bool has_new_roots;
    Buffer marks; // store_marks.c's
    _Atomic StoreEpoch epoch;
    StoreStats stats;
    double complaint_times[STORE_UNREADABLE + 1];
};

// Each file calls only those that are listed before it. store_read.c, store_write.c and store_open.c come last.

// store_state.c

RootName store_root_name(Key root, const char *model_name, const char *arithmetic_id);
double store_time(const Store *store);
void store_count(Store *store, uint64_t *counter, uint64_t amount); // one of `stats`
void store_note_used_bytes(Store *store, uint64_t bytes);
void store_complain(Store *store, StoreResult result, const char *cause);

// Takes a lock whose holder may be waiting for the disk. The holder is watched, so this wait counts as no stall.
void store_lock(pthread_mutex_t *lock);

// As watchdog_run, and logs a stall.
bool store_run_read(Store *store, const ErrandKind *kind, void *arguments, size_t size);

// store_marks.c

// Learns of clears, which begin an epoch unless they `are_old`. Returns 0 or a negative errno.
int store_read_marks(Store *store, bool are_old);
int store_write_marks(Store *store, const Buffer *roots); // within a change; returns the same
bool store_keys_hold(const Buffer *keys, Key key);

// store_folder.c

// A server gives up on another process's lock within STALL_SECONDS, and does not wait again until it has had it.
typedef enum { LOCK_WAITS_BRIEFLY, LOCK_WAITS_LONG } LockWait;

// A change holds both the write lock and the folder's. store_begin_change opens the index, or builds it, if need be,
// and fails, with STORE_BUSY or STORE_FAILED, only with no lock held. store_end_change reports any failure of the index
// meanwhile.
StoreResult store_begin_change(Store *store, LockWait wait, Error *error);
bool store_end_change(Store *store, Error *error);

void store_open_reader(Store *store); // with the write lock

// Within a change: makes the index afresh from the files whose header is sound, and removes the rest, or if it
// `empties` them all. Counts both.
uint64_t store_rebuild(Store *store, bool empties);

// Within a change: rebuilds an index with damage that ordinary use would not show, and takes in files that it lacks.
void store_audit(Store *store);

// Within a transaction: removes the files of the rows that are WRITING or REMOVING. False, which `has_unsettled` keeps,
// if some remain.
bool store_settle(Store *store);

// The arguments of a change that its caller waits for only while the disk answers.
typedef struct {
    Store *store;
    Record record; // without its piece, if one is to be written
    Buffer data;
    StoreResult result;
    Error error;
} StoreChange;

// Runs the errand with a copy of `data`. Its kind has store_discard_change for `discard`.
void store_run_change(const ErrandKind *kind, StoreChange *change, Str data);
void store_discard_change(void *arguments);

// store_find.c has only public functions.

// store_remove.c

// Outside a change: says what a read's failure means, and removes the record if it is damaged.
StoreResult store_judge(Store *store, Key key, int cause);
