// What the store's files share. Its folder holds, under the format's version:
//
//     index.sqlite   what is there, and what was lost
//     records/KEY    one file a record
//     lock           held by whichever process is changing the others
//     gate           held by the process that is next
#pragma once

#include "cache/index.h"

#include <limits.h>
#include <pthread.h>
#include <stdatomic.h>

typedef struct {
    Key key;
    char model_name[256], arithmetic_id[64];
} RootName;

typedef struct {
    Key key;
    bool demotes;
} Touch;

struct Store {
    StoreOptions options;
    RecordFolder records;
    char records_path[PATH_MAX - 64], index_path[PATH_MAX], lock_path[PATH_MAX], gate_path[PATH_MAX];
    atomic_bool needs_rebuild;

    pthread_mutex_t write_lock; // taken before read_lock; guards this group
    Index writer;
    int lock_file;
    bool is_audited;

    pthread_mutex_t read_lock; // guards this group
    Index reader;
    Buffer touched; // Touch items
    Buffer roots;   // RootName items
    bool has_new_roots;
    StoreStats stats;
    double complaint_times[STORE_FAILED + 1];
};

// A change holds both the write lock and the folder's. store_begin_change opens the index, or builds it, if need be,
// and fails only with no lock held. store_end_change reports any failure of the index meanwhile.
bool store_begin_change(Store *store, Error *error);
bool store_end_change(Store *store, Error *error);

// Within a change: makes the index afresh from the files whose header is sound, and removes the rest. Counts both.
uint64_t store_rebuild(Store *store);

// Within a change: rebuilds an index with damage that ordinary use would not show, and takes in files that it lacks.
void store_audit(Store *store);

// Within a transaction: removes the files of the rows that are WRITING or REMOVING. False if some remain.
bool store_settle(Store *store);

double store_time(const Store *store);
void store_count(Store *store, uint64_t *counter, uint64_t amount); // one of `stats`

// Outside a change: reads a listed record whole, and removes it if it is damaged.
StoreResult store_check(Store *store, Key key);

// Removes a record, and remembers why.
void store_remove_as(Store *store, Key key, StoreResult loss);
