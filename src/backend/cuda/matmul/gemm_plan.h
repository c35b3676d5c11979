// How matmul_gemm_hopper divides a matmul among blocks and lays out their shared memory. None of it affects any bits.
#pragma once

#include "backend/cuda/matmul/matmul.h"

enum {
    GEMM_STRIPS_MAX = 4, // of a block
    GEMM_WORKERS_MAX = GEMM_STRIPS_MAX * STRIP_TILES,
    GEMM_TILE_ROWS_MAX = 128,
    GEMM_INPUT_STAGES_MAX = 12,
    GEMM_WEIGHT_STAGES_MAX = 10,
    GEMM_HEADER_BYTES = 1024, // of shared memory: the barriers, then the counts of stored gates
    GEMM_CARRY_BYTES = GEMM_WORKERS_MAX * TILE_OUTPUTS * GEMM_TILE_ROWS_MAX * 4, // of a block
};

// An item is a tile of rows times a band of strips, over all columns or, with shares, over one slice. Gates and ups
// alternate as strips. The blocks take an item each for some rounds, and then cut the rest into equal runs of records.
// A run is longer than an item, so a block can begin a chain first of all, and the next block end it last of all.
typedef struct {
    int tile_rows, row_tiles, group_tiles; // the items of a group of row tiles come together, so that L2 holds them
    int strips, bands, band_tiles;         // a matmul that adds may leave a band's last tiles out
    int item_records, item_slices;         // `item_slices` is 1 without shares
    int item_count, block_count, whole_rounds;
    bool has_shares;
    int input_stages, weight_stages, slot_bytes, shared_bytes;
    int early_records; // that the matmul before this one asks L2 for
} GemmPlan;

// There is a kernel for each of these.
PORTABLE_INLINE int gemm_row_class(int tile_rows) {
    return tile_rows <= 32 ? 32 : tile_rows <= 64 ? 64 : GEMM_TILE_ROWS_MAX;
}

#ifdef __CUDACC__
extern "C" {
#endif

// In a stage of inputs.
PACKING_INLINE int gemm_stage_quarters(int row_class) {
    return GEMM_TILE_ROWS_MAX / row_class;
}

// Of a tile's weights, in a stage. No unit is cut.
PACKING_INLINE int gemm_chunk_quarters(int record_bytes) {
    return record_bytes < 4096 ? 4 : record_bytes < 8192 ? 2 : 1;
}

// The scratch that a matmul can use with up to this many rows.
size_t gemm_share_bytes(const Matmul *matmul, int rows);
size_t gemm_carry_bytes(const Launch *launch, const Matmul *matmul, int rows);

GemmPlan gemm_plan(const Launch *launch, const Matmul *matmul);

#ifdef __CUDACC__
}
#endif

// `next` is the matmul after this one, or NULL. If the plan has shares, add_shares must follow.
LAUNCHER matmul_gemm_hopper(const Launch *launch, const Matmul *matmul, const GemmPlan *plan, const Matmul *next);
