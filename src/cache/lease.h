// A running sequence's hold on the cache: the pages and state that it computes with.
// Its life: begin, load until ready, then reserve, step and advance for each step, and end.
#pragma once

#include "cache/cache.h"
#include "cache/lease_request.h"

typedef struct Lease Lease;

// Finds the resume point and pins it. This is quick, and moves no content.
Lease *lease_begin(Cache *cache, const LeaseRequest *request, Error *error);

// Whether every lease, this one too, has room for its prompt and one more token.
bool lease_fits(const Lease *lease);

typedef enum { LEASE_READY, LEASE_LOADING, LEASE_FAILED } LeaseLoad;

// Brings the resume point into slabs without waiting for the disk; call it again after each cache_advance. If a record
// is bad it falls back to an earlier point. Fails with STATUS_BUSY while other leases hold the room.
LeaseLoad lease_load(Lease *lease, Error *error);

CacheReport lease_report(const Lease *lease);
int lease_position(const Lease *lease); // the tokens that have been computed

// Asks for a snapshot at a position ahead, for another sequence to resume from. False if there are too many.
bool lease_add_fork(Lease *lease, int position);

// The most rows that the next step may have, since it must end at a snapshot that cannot be taken in passing.
int lease_row_limit(const Lease *lease);

// Makes room for the rows, and sets the span's position, pages and state, but not its inputs, which the cache does not
// know. Fails with STATUS_BUSY as lease_load does.
bool lease_reserve(Lease *lease, int row_count, Span *span, Error *error);
// The same for a step with drafts, whose span begins `unfolded_count` rows past the lease's position and has a journal.
bool lease_reserve_with_drafts(Lease *lease, int unfolded_count, int row_count, Span *span, Error *error);

// For a step with more drafts than a journal holds. They run as firm rows, and the state from before is set aside until
// it is known whether all were right. Fails as lease_reserve does. Without a state there is nothing to set aside.
bool lease_save_state(Lease *lease, Error *error);
void lease_drop_saved_state(Lease *lease);
void lease_restore_state(Lease *lease); // in place of lease_advance: the lease is as it was before the step

// Has a span without drafts take, inline, the snapshots that it passes. Call it once every span has its
// room.
void lease_add_inline_snapshots(Lease *lease, Span *span);

// After a step, by the rows that the state has passed. With drafts that may be past the limit.
void lease_advance(Lease *lease, int row_count);

typedef enum {
    LEASE_KEEP,       // all that it computed
    LEASE_STATE_LOST, // a step failed: only what came before that is kept
    LEASE_TAINTED,    // its numbers went wrong: nothing on its path is kept
} LeaseEnd;

void lease_end(Lease *lease, LeaseEnd end); // takes NULL
