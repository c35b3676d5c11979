#include "backend/cuda/matmul/gemm_plan.h"

#include <math.h>

enum {
    LINE_BYTES = 128,
    INPUT_STAGE_BYTES = GEMM_TILE_ROWS_MAX * LINE_BYTES,
    INPUT_STAGES_MIN = 3,
    SHARE_VALUES_MAX = 3 << 19, // of a slice. More would not stay in L2
    GROUP_TILES_MAX = 16,
    EARLY_BYTES = 8 << 20,
    OTHERS_SHARED_BYTES = 3 << 10, // left to the small kernels that start beside a block
};

static int total_strips(const Matmul *matmul) {
    int strips = 0;
    for (int i = 0; i < matmul->part_count; i++) strips += strip_count(&matmul->parts[i].matrix);
    return strips;
}

static size_t slice_values(const Matmul *matmul, int rows) {
    return (size_t)rows * (size_t)matmul->parts[0].matrix.outputs;
}

size_t gemm_share_bytes(const Matmul *matmul, int rows) {
    return (size_t)(matmul->slice_count - 1) * MIN(slice_values(matmul, rows), (size_t)SHARE_VALUES_MAX) *
           sizeof(float);
}

// A matmul that never has two strips for each block does as well without.
size_t gemm_carry_bytes(const Launch *launch, const Matmul *matmul, int rows) {
    size_t strips = (size_t)total_strips(matmul) * (size_t)CEIL_DIV(rows, GEMM_TILE_ROWS_MAX);
    size_t blocks = (size_t)launch->multiprocessors;
    return strips * (size_t)matmul->slice_count > 2 * blocks ? blocks * GEMM_CARRY_BYTES : 0;
}

static GemmPlan cut_items(const Launch *launch, const Matmul *matmul, int row_class, int strips, bool has_shares,
                          bool carries) {
    GemmPlan plan = {.row_tiles = CEIL_DIV(matmul->row_count, row_class),
                     .strips = strips,
                     .bands = CEIL_DIV(total_strips(matmul), strips),
                     .band_tiles = strips * STRIP_TILES,
                     .item_records = has_shares ? matmul->slice_records : matmul->records,
                     .item_slices = has_shares ? matmul->slice_count : 1,
                     .has_shares = has_shares};
    plan.tile_rows = MAX(ROUND_UP(CEIL_DIV(matmul->row_count, plan.row_tiles), 16), row_class > 64 ? 80 : row_class);
    plan.group_tiles = CEIL_DIV(plan.row_tiles, CEIL_DIV(plan.row_tiles, GROUP_TILES_MAX));
    int blocks = launch->multiprocessors, band_items = plan.row_tiles * plan.item_slices;
    if (matmul->kind == MATMUL_ADD && plan.bands * band_items < blocks) {
        int tiles = tile_count(&matmul->parts[0].matrix);
        plan.band_tiles = MAX(CEIL_DIV(tiles, blocks / band_items), plan.band_tiles - STRIP_TILES + 1);
        plan.bands = CEIL_DIV(tiles, plan.band_tiles);
    }
    plan.item_count = plan.bands * band_items;
    plan.block_count = MAX(MIN(plan.item_count, blocks), 1);
    plan.whole_rounds = CEIL_DIV(plan.item_count, blocks);
    if (carries && plan.item_count % plan.block_count) plan.whole_rounds -= 2;
    return plan;
}

// In cycles, as measured with 4-bit weights on an H100.
static double estimate(const Matmul *matmul, const GemmPlan *plan) {
    double rows = plan->tile_rows, strips = plan->strips;
    double multiplying = 170 + strips * fmax(1.8 * rows, 45 + 1.35 * rows);
    double fetching = (rows * LINE_BYTES + strips * matmul->parts[0].matrix.record_bytes) / 38;
    double record = 4 * fmax(multiplying, fetching), store = 1000 + 10 * rows * strips;
    int rounds = CEIL_DIV(plan->item_count, plan->block_count), stores = matmul->slice_count / plan->item_slices;
    double cycles = rounds * stores * store;
    if (plan->whole_rounds == rounds)
        cycles += rounds * plan->item_records * record;
    else
        cycles += ceil((double)plan->item_count * plan->item_records / plan->block_count) * record + store + 3000;
    return plan->has_shares ? cycles + 1000 + (double)slice_values(matmul, matmul->row_count) / 150 : cycles;
}

// Both rings reach about as many columns ahead.
static void lay_out_rings(const Launch *launch, const Matmul *matmul, GemmPlan *plan) {
    int quarters = 4, record_bytes = 1, row_class = gemm_row_class(plan->tile_rows);
    for (int i = 0; i < matmul->part_count; i++) {
        int bytes = matmul->parts[i].matrix.record_bytes;
        if (bytes * gemm_chunk_quarters(bytes) / 4 > plan->slot_bytes) quarters = gemm_chunk_quarters(bytes);
        plan->slot_bytes = MAX(plan->slot_bytes, bytes * gemm_chunk_quarters(bytes) / 4);
        record_bytes = MAX(record_bytes, bytes);
    }
    int room = launch->shared_bytes_max - OTHERS_SHARED_BYTES - GEMM_HEADER_BYTES;
    int weight_bytes = plan->strips * STRIP_TILES * plan->slot_bytes, input_bytes = quarters * row_class * LINE_BYTES;
    int most = MIN((room - INPUT_STAGES_MIN * INPUT_STAGE_BYTES) / weight_bytes, (int)GEMM_WEIGHT_STAGES_MAX);
    plan->weight_stages = MAX(2, MIN(room / (weight_bytes + input_bytes), most));
    room -= plan->weight_stages * weight_bytes;
    plan->input_stages = MIN(room / INPUT_STAGE_BYTES, (int)GEMM_INPUT_STAGES_MAX);
    plan->shared_bytes =
        GEMM_HEADER_BYTES + plan->weight_stages * weight_bytes + plan->input_stages * INPUT_STAGE_BYTES;
    int streams = CEIL_DIV(plan->block_count * plan->band_tiles, plan->group_tiles);
    plan->early_records = MIN((EARLY_BYTES / streams + record_bytes / 2) / record_bytes, plan->item_records);
}

GemmPlan gemm_plan(const Launch *launch, const Matmul *matmul) {
    bool may_share = matmul->slice_count > 1 && slice_values(matmul, matmul->row_count) <= SHARE_VALUES_MAX;
    GemmPlan best = {0};
    double least = INFINITY;
    for (int row_class = gemm_row_class(matmul->row_count); row_class >= 32; row_class /= 2) {
        for (int strips = GEMM_STRIPS_MAX; strips > 0; strips -= pass_count(matmul)) {
            for (int choice = 0; choice < 4; choice++) {
                bool has_shares = choice & 1, carries = choice & 2;
                if ((has_shares && !may_share) || (carries && !matmul->carries)) continue;
                GemmPlan plan = cut_items(launch, matmul, row_class, strips, has_shares, carries);
                double cycles = estimate(matmul, &plan);
                if (cycles < least) best = plan, least = cycles;
            }
        }
    }
    lay_out_rings(launch, matmul, &best);
    return best;
}
