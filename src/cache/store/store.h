// The cache on disk: checksummed records in one folder, which several models and processes may share.
// Every function is safe from any thread, and look-ups and reads never wait for a write to reach the disk.
// No fault is fatal: a record is either served as it was written, or is a miss. A disk that stalls holds up a caller
// for STALL_SECONDS at most, but in store_write, store_get and the calls for `hearth cache`.
#pragma once

#include "backend/step.h"
#include "base/buffer.h"
#include "base/os/file_system.h"
#include "cache/store/watchdog.h"
#include "cache/tree/departure.h"
#include "cache/tree/key.h"

typedef struct Store Store;

typedef struct {
    const char *folder;
    uint64_t cap_bytes;         // on all that the folder holds
    uint64_t free_floor_bytes;  // of its file system, never taken
    uint64_t daily_write_bytes; // over any 24 hours, restarts included; 0 for no limit
    const FileSystem *files;    // NULL for the real one; any other is used only on the calling thread
} StoreOptions;

// A folder that cannot be written opens read-only, and a damaged index is rebuilt; the log says so.
Store *store_open(const StoreOptions *options, Error *error);
bool store_exists(const char *folder); // on the real file system
void store_close(Store *store);        // takes NULL

bool store_is_stalled(Store *store, DiskWork work);
void store_abandon(Store *store); // a thread has been left behind in it, so it is never freed

// Counts, from 1, the clears that this process has noticed. All that is made or read is stamped with the epoch in
// which that began, and is dropped once its root has been cleared since. 0 is no stamp, and is never dropped.
typedef uint64_t StoreEpoch;

// These take NULL. Only the first reads the disk.
StoreEpoch store_notice_clears(Store *store);
StoreEpoch store_epoch(Store *store);
bool store_was_cleared(Store *store, Key root, StoreEpoch since);

Key store_model_root(const char *model_name); // of its notes. It is cleared whenever one of the model's chains is

// A payload is the concatenation of its pieces.
typedef struct {
    void *data;
    size_t size;
} RecordPiece;

enum { RECORD_PIECES_MAX = 4, NOTE_KEPT_DAYS = 30 };

typedef struct {
    RecordKind kind;
    Key key;
    // The first page's parent is the root, in its scope. A note has its root for a parent, or none if it is to be kept
    // for NOTE_KEPT_DAYS after its last use.
    Key root, parent;
    StoreEpoch epoch;
    const int32_t *tokens;
    int token_count;
    int end_position; // the tokens in the chain, up to this record's last
    RecordPiece pieces[RECORD_PIECES_MAX];
    int piece_count;

    // How a write competes for room.
    const Key *spared; // the records of the deepest resume point above it, which it does not displace
    int spared_count;
    bool replaces_spared; // unless it is a resume point by itself, and nothing else makes room
    bool is_optional;     // it displaces no snapshot or note that is worth more
    int worth_position;   // that is reckoned as if it ended here
    double idle_seconds;  // since it was last used
} Record;

typedef enum {
    STORE_OK,          // the values are stored
    STORE_MISSING,     // not in the index
    STORE_DAMAGED,     // in the index, but its bytes were gone or wrong. It has been removed
    STORE_NO_ROOM,     // the cap or the floor leaves none, even after evicting
    STORE_OVER_BUDGET, // the day's writes are used up
    STORE_FAILED,      // a write met an I/O error, which has been logged
    STORE_BUSY,        // not written: another process keeps the folder's lock, or the disk stalls
    STORE_CLEARED,     // not written: its root has been cleared since its epoch
    STORE_UNREADABLE,  // the record or the index cannot be read for now, so it may well be there, and sound
} StoreResult;

// Writes, in order, the records that are not there whole already, and returns once they are durable and can be found.
// It makes room by evicting chains from their ends, and notes last. The least recently used goes first, but a long
// chain counts as used later, so that side requests displace each other. A chain's record is refused unless its parent
// is there. Notes count toward the day's writes, but are never refused for them. The first write of a chain audits the
// index.
void store_write(Store *store, const Record *records, size_t count, StoreResult *results);

// Remembers, with the next write, a record that was not offered since its parent had been refused for this reason, so
// that a later process knows how far its text was seen. It needs no pieces. False if too many are waiting.
bool store_remember_refusal(Store *store, const Record *record, StoreResult reason);

// Fills the pieces of the record with `record->key`, and checks them.
StoreResult store_get(Store *store, const Record *record);
StoreResult store_get_note(Store *store, Key key, Buffer *out); // appends
StoreResult store_put_note(Store *store, Key key, Str content); // of no model

// A leaf stands alone below its root, and is evicted as a snapshot is. It displaces nothing that is worth more.
StoreResult store_put_leaf(Store *store, Key key, Key root, StoreEpoch epoch, Str content);
StoreResult store_get_leaf(Store *store, Key key, Buffer *out); // appends

StoreResult store_find(Store *store, Key key); // or why it is gone, as in StoreMatch
bool store_has(Store *store, Key key);
void store_touch(Store *store, Key key);  // marks it as used, and so the chain above it; stored with the next write
void store_demote(Store *store, Key key); // the same, as the first to be evicted
bool store_remove(Store *store, const Key *keys, size_t count, Error *error); // durably, whether there or not

// What is known below one page, for the tokens that a prompt has there. The index remembers, for a while, records that
// it has lost or refused, so that a miss can be explained: their result says why (STORE_NO_ROOM for an evicted one).
typedef struct {
    StoreResult page;                   // of exactly these PAGE_TOKENS tokens; STORE_UNREADABLE if nothing is known
    StoreResult snapshots[PAGE_TOKENS]; // [n]: the one after the first n tokens
    int common;                         // the most leading tokens that any record here shares
    Departure departure;                // from such records
} StoreMatch;

StoreMatch store_match(Store *store, Key parent, const int32_t *tokens, int token_count); // up to PAGE_TOKENS

typedef struct {
    Key root;
    int limit;
    double age_seconds_max; // since its last use; 0 for any
    bool with_pages;        // that have nothing below them
} TipQuery;

// Appends the keys of the snapshots at which a model's conversations end, the newest first.
void store_append_tips(Store *store, const TipQuery *query, Buffer *keys);

// Appends the roots that have records under the model's name but under another arithmetic id, the last used first.
void store_append_other_roots(Store *store, const char *model_name, const char *arithmetic_id, Buffer *keys);

// Whether the day's writes would stay within this share of their budget with `bytes` more.
bool store_budget_covers(Store *store, uint64_t bytes, double share);

// Fills `tokens` with all that lead to a record, and gives the root above them. False if the chain is broken.
bool store_trace(Store *store, Key key, Buffer *tokens, Key *root);

// Names a chain's root for `hearth cache`. A drafter's name is its model's, DRAFTER_JOINT and its own.
#define DRAFTER_JOINT " + "
enum { STORE_NAME_SIZE = 320 };
void store_name_root(Store *store, Key root, const char *model_name, const char *arithmetic_id);

typedef struct {
    uint64_t used_bytes, cap_bytes;
    uint64_t written_bytes, read_bytes, damaged_records, evicted_records; // by this process
} StoreStats;

StoreStats store_stats(Store *store);

// What one model, under one arithmetic, has stored. Its notes are listed apart.
typedef struct {
    const char *model_name, *arithmetic_id;
    uint64_t pages, snapshots, notes, bytes;
    int longest;      // in tokens
    double last_used; // Unix time
} StoreListing;

bool store_list(Store *store, void (*visit)(void *context, const StoreListing *listing), void *context, Error *error);

// Checks the index and reads every record, removing the bad ones. Servers may be running meanwhile. Fails if any
// cannot be read.
bool store_verify(Store *store, uint64_t *good_records, uint64_t *bad_records, Error *error);

// Removes all of one model, or with NULL everything, and has running processes forget it.
bool store_clear(Store *store, const char *model_name, Error *error);
