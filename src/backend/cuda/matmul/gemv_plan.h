// How matmul_gemv divides matmuls among blocks and lays out their shared memory. None of it affects any bits.
#pragma once

#include "backend/cuda/matmul/matmul.h"

enum {
    GEMV_LINKS_MAX = 4,    // matmuls in one kernel
    GEMV_WORKERS_MAX = 18, // warps that multiply
    GEMV_FETCHERS = 2,     // warps that copy weights; as many copy inputs
    GEMV_STAGES_MAX = 32,  // in the ring at once
    // Of shared memory:
    GEMV_HEADER_BYTES = 896, // the barriers, then the rows' scales
    GEMV_ORDER_BYTES = 304,  // for each worker and link
    GEMV_UPCOMING_MAX = 6,
};

// The first bytes of each run of weights of a matrix that a later kernel reads.
typedef struct {
    const uint8_t *tiles;
    size_t tile_bytes;
    int slice_bytes, slice_count;
    int run_count, run_bytes;
} Upcoming;

// An item is some tiles of one part, with a worker for each slice of each tile. A gate and its up take a pass each, or
// if there are workers to spare, a worker each. A stage of the ring holds a record of inputs for each slice, and then
// a record of weights for each worker.
typedef struct {
    struct GemvPart {
        int end_item, item_tiles;
        int slot_bytes; // of a worker in a stage
    } parts[PROJECTION_PARTS_MAX];
    int item_count, workers;
    int tile_workers, passes;
    int stage_bytes, stages_in_flight;
} GemvPlan;

typedef struct {
    Matmul matmul;
    GemvPlan plan;
} GemvLink;

// Matmuls of one row count that one kernel runs in turn. Each sees all that those before it wrote. Shared memory holds
// the header, the workers' orders, their shares, then the ring.
typedef struct {
    int link_count, block_count, workers;
    int shares_start, ring_start, ring_end, shared_bytes;
    bool bulk_copies;
    int records_past_ring; // that L2 is asked for, of each run
    unsigned *arrivals;    // of blocks at the ends of links; zero between kernels
    int upcoming_count, upcoming_bytes;
    GemvLink links[GEMV_LINKS_MAX];
    Upcoming upcoming[GEMV_UPCOMING_MAX];
} GemvChain;

// False if there are too many rows, or two stages do not fit in shared memory.
bool gemv_fits(const Launch *launch, const Matmul *matmul);

// Returns false, and changes nothing, if the chain has no room for it. An empty one has room for any that fits.
bool gemv_chain_add(const Launch *launch, GemvChain *chain, const Matmul *matmul);

// Call it on the finished chain with the matmuls that follow, in order, until it returns false.
bool gemv_chain_look_ahead(const Launch *launch, GemvChain *chain, const Matmul *later);

// It reads staging.squares, where the kernels for many rows read staging.row_scales.
LAUNCHER matmul_gemv(const Launch *launch, const GemvChain *chain);
