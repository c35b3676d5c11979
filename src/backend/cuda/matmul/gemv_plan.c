#include "backend/cuda/matmul/gemv_plan.h"

enum {
    LINE_BYTES = 128,
    SHARE_BYTES_A_ROW = TILE_OUTPUTS * sizeof(float),
    SHARED_BYTES = 140 << 10,      // the delta rule fits beside it
    DEEP_SHARED_BYTES = 200 << 10, // for long slices, whose stages are the largest
    LONG_SLICE_RECORDS = 8,
    USUAL_WORKERS = 12,
    QUICK_RECORD_BYTES = 2304, // 4.5 bits a weight; smaller records are read faster than they are unpacked
    UPCOMING_BYTES = 8 << 20,
};

// All of shared memory but the ring. Where a tile has several workers, each has room to hand over its values.
static int fixed_bytes(const Matmul *matmul, const GemvPlan *plan, int workers) {
    int shares = plan->tile_workers > 1 ? workers * ROUND_UP(matmul->row_count, 8) * SHARE_BYTES_A_ROW : 0;
    return GEMV_HEADER_BYTES + shares;
}

static int slot_bytes(const Matmul *matmul, int part) {
    const MatmulPart *parts = matmul->parts + part;
    return MAX(parts[0].matrix.record_bytes, parts[pass_count(matmul) - 1].matrix.record_bytes);
}

// Gives an item up to `item_tiles` tiles, and fewer where `stages` stages of them would not fit in `budget`.
static bool cut_items(const Matmul *matmul, int item_tiles, int stages, int budget, GemvPlan *plan) {
    int input_bytes = matmul->slice_count * matmul->row_count * RECORD_COLUMNS * 2;
    int ring_bytes = budget - fixed_bytes(matmul, plan, item_tiles * plan->tile_workers);
    int weight_room = ring_bytes / stages / LINE_BYTES * LINE_BYTES - input_bytes;
    for (int i = 0; i < output_part_count(matmul); i++) {
        struct GemvPart *part = &plan->parts[i];
        int tiles = tile_count(&matmul->parts[i].matrix);
        part->slot_bytes = slot_bytes(matmul, i);
        part->item_tiles = MIN(MIN(item_tiles, tiles), weight_room / (plan->tile_workers * part->slot_bytes));
        if (part->item_tiles < 1) return false;
        part->end_item = plan->item_count += CEIL_DIV(tiles, part->item_tiles);
        int workers = part->item_tiles * plan->tile_workers;
        plan->workers = MAX(plan->workers, workers);
        plan->stage_bytes = MAX(plan->stage_bytes, ROUND_UP(input_bytes + workers * part->slot_bytes, LINE_BYTES));
    }
    return plan->item_count > 0 && plan->stage_bytes > 0;
}

// A gate and its up go side by side if one round then takes all tiles. Where unpacking takes longer than reading, that
// is worth more workers than usual, as it evens out the load of a multiprocessor's four schedulers.
static int side_by_side_workers(const Launch *launch, const Matmul *matmul) {
    if (pass_count(matmul) == 1) return 0;
    int workers = slot_bytes(matmul, 0) < QUICK_RECORD_BYTES ? GEMV_WORKERS_MAX : USUAL_WORKERS;
    return 2 * tile_count(&matmul->parts[0].matrix) <= launch->multiprocessors * workers ? workers : 0;
}

// Of the cuts that take the fewest rounds of all multiprocessors, takes the one with the smallest items.
static bool choose_items(const Launch *launch, const Matmul *matmul, GemvPlan *plan) {
    int fewest = INT32_MAX, workers = side_by_side_workers(launch, matmul);
    GemvPlan empty = {.tile_workers = workers ? 2 : matmul->slice_count, .passes = workers ? 1 : pass_count(matmul)};
    for (int item_tiles = 1; item_tiles * empty.tile_workers <= MAX(workers, USUAL_WORKERS); item_tiles++) {
        GemvPlan trial = empty;
        if (!cut_items(matmul, item_tiles, 2, launch->shared_bytes_max, &trial)) break;
        int rounds = CEIL_DIV(trial.item_count, launch->multiprocessors);
        if (rounds < fewest) *plan = trial, fewest = rounds;
    }
    return fewest < INT32_MAX;
}

// Memory would idle from this kernel's last read to the next one's first, so L2 is asked for the next weights then.
static void plan_upcoming(const Launch *launch, const Matmul *next, Upcoming *upcoming) {
    int runs = 0, runs_max = launch->multiprocessors * USUAL_WORKERS;
    for (int i = 0; i < output_part_count(next); i++) {
        const Matrix *matrix = &next->parts[i].matrix;
        upcoming[i] = (Upcoming){matrix->tiles,
                                 matrix->tile_bytes,
                                 next->slice_records * matrix->record_bytes,
                                 next->slice_count,
                                 MIN(tile_count(matrix) * next->slice_count, runs_max),
                                 0};
        runs += upcoming[i].run_count;
    }
    for (int i = 0; i < output_part_count(next); i++) {
        int last_slice_bytes = (int)upcoming[i].tile_bytes - (next->slice_count - 1) * upcoming[i].slice_bytes;
        upcoming[i].run_bytes = MIN(ROUND_UP(UPCOMING_BYTES / MAX(runs, 1), LINE_BYTES), last_slice_bytes);
    }
}

bool gemv_plan(const Launch *launch, const Matmul *matmul, const Matmul *next, GemvPlan *plan) {
    if (matmul->row_count > GEMV_ROWS_MAX || matmul->kind == MATMUL_GELU || !choose_items(launch, matmul, plan))
        return false;
    plan->block_count = MAX(MIN(plan->item_count, launch->multiprocessors), 1);
    int steps = CEIL_DIV(plan->item_count, plan->block_count) * plan->passes * matmul->slice_records;
    int fixed = fixed_bytes(matmul, plan, plan->workers);
    bool is_deep = matmul->kind == MATMUL_ADD && matmul->slice_records > LONG_SLICE_RECORDS;
    int wanted = is_deep ? DEEP_SHARED_BYTES : SHARED_BYTES;
    int stages = MAX(2, (MIN(launch->shared_bytes_max, wanted) - fixed) / plan->stage_bytes);
    plan->stages = MIN(MIN(stages, steps), GEMV_STAGES_MAX);
    plan->shared_bytes = MAX(fixed + plan->stages * plan->stage_bytes, lone_block_bytes(launch));
    plan->bulk_copies = launch->hopper;
    if (next && launch->hopper) plan_upcoming(launch, next, plan->upcoming);
    return true;
}
