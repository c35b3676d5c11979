// The state that indexers and the n-gram convolution keep beside the layers' own. Its size and place are the same on
// every back end: the model's ends the model's part of a slab, and a drafter's ends the drafter's part.
//
// Rings need no journal. They keep position p in slot p % RING_POSITIONS, tentative rows too, and reach further back
// than the rejected drafts and the rows that an op reads together.
#pragma once

#include "backend/program/workload.h"

enum {
    INDEX_PAGE_BLOCKS = PAGE_TOKENS / INDEX_BLOCK,
    INDEX_PAGE_BYTES = INDEX_PAGE_BLOCKS * INDEX_HEAD_SIZE * sizeof(uint16_t), // in the back end's own order
    // A slot of an indexer's ring is a position's key, and then where it is rotated to on each of three axes.
    INDEX_SLOT_FLOATS = INDEX_HEAD_SIZE + 4,
    INDEX_RING_BYTES = RING_POSITIONS * INDEX_SLOT_FLOATS * sizeof(float),
};

static inline size_t side_state_bytes(const Workload *workload, SlabKind kind, bool of_drafter) {
    size_t layers = (size_t)(of_drafter ? workload->drafter.index_layers : workload->index_layers);
    if (kind == SLAB_PAGE) return layers * INDEX_PAGE_BYTES;
    if (kind != SLAB_STATE) return 0;
    return layers * INDEX_RING_BYTES + (of_drafter ? 0 : workload->state_bytes[STATE_HISTORY]);
}

// Where the model's part of a page and of a state ends, or the drafter's.
typedef struct {
    size_t page, state;
} SlabOffsets;

// Where an indexer has its keys and its ring.
static inline SlabOffsets side_state_of_indexer(const Workload *workload, const Indexer *indexer, SlabOffsets ends) {
    size_t layer = (size_t)indexer->layer;
    return (SlabOffsets){
        ends.page - side_state_bytes(workload, SLAB_PAGE, indexer->is_drafters) + layer * INDEX_PAGE_BYTES,
        ends.state - side_state_bytes(workload, SLAB_STATE, indexer->is_drafters) + layer * INDEX_RING_BYTES};
}

// Where the n-gram convolution's ring is, as f32 [RING_POSITIONS][channel].
static inline size_t side_state_of_ngrams(const Workload *workload, size_t state_end) {
    return state_end - workload->state_bytes[STATE_HISTORY];
}
