#include "backend/cuda/matmul/gemv_plan.h"

#include "backend/cuda/weights/repack.h"

enum {
    LINE_BYTES = 128,
    SHARE_BYTES_A_ROW = TILE_OUTPUTS * sizeof(float),
    SHARED_BYTES = 140 << 10,      // leaves room for the kernels of experts
    DEEP_SHARED_BYTES = 190 << 10, // for chains and long slices; the delta rule fits beside it
    LONG_SLICE_RECORDS = 8,
    USUAL_WORKERS = 12,
    QUICK_RECORD_BYTES = 2048, // 4 bits a weight; smaller records are read faster than they are unpacked
    UPCOMING_BYTES = 8 << 20,
    RECORDS_PAST_RING = 4,
    SHORT_RUN_RECORDS = 12,
    SHORT_RUN_FLIGHT_BYTES = 30 << 10,
    LONG_RUN_FLIGHT_BYTES = 60 << 10,
};

static int shares_start(int workers, int links) {
    return ROUND_UP(GEMV_HEADER_BYTES + workers * links * GEMV_ORDER_BYTES, LINE_BYTES);
}

// Where a tile has several workers, each has room to hand over its values.
static int share_bytes(const Matmul *matmul, const GemvPlan *plan, int workers) {
    return plan->tile_workers > 1 ? workers * ROUND_UP(matmul->row_count, 8) * SHARE_BYTES_A_ROW : 0;
}

// Rows are read in groups of eight, and those that the step lacks may lie past the ring.
static int overread_bytes(const Matmul *matmul) {
    return (ROUND_UP(matmul->row_count, 8) - matmul->row_count) * RECORD_COLUMNS * 2;
}

static int slot_bytes(const Matmul *matmul, int part) {
    const MatmulPart *parts = matmul->parts + part;
    return MAX(parts[0].matrix.record_bytes, parts[pass_count(matmul) - 1].matrix.record_bytes);
}

// Gives an item up to `item_tiles` tiles, and fewer where `stages` stages of them would not fit in `budget`.
static bool cut_items(const Matmul *matmul, int item_tiles, int stages, int budget, GemvPlan *plan) {
    int input_bytes = matmul->slice_count * matmul->row_count * RECORD_COLUMNS * 2;
    int most = item_tiles * plan->tile_workers;
    int ring_bytes = budget - shares_start(most, 1) - share_bytes(matmul, plan, most) - overread_bytes(matmul);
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
    Codebook codebook = packing_numbered(matmul->parts[0].matrix.packing).codebook;
    bool is_slow = slot_bytes(matmul, 0) < QUICK_RECORD_BYTES || codebook == CODEBOOK_IQ4;
    int workers = is_slow ? GEMV_WORKERS_MAX : USUAL_WORKERS;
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

static bool plan_link(const Launch *launch, const Matmul *matmul, GemvPlan *plan) {
    return matmul->row_count <= GEMV_ROWS_MAX && matmul->kind != MATMUL_GELU && choose_items(launch, matmul, plan);
}

bool gemv_fits(const Launch *launch, const Matmul *matmul) {
    GemvPlan plan;
    return plan_link(launch, matmul, &plan);
}

// Short runs are bound by the delays between links, and long ones by memory.
static int stages_in_flight(const GemvLink *link) {
    int wanted = link->matmul.slice_records > SHORT_RUN_RECORDS ? LONG_RUN_FLIGHT_BYTES : SHORT_RUN_FLIGHT_BYTES;
    int stage_weights = MAX(link->plan.workers * link->plan.parts[0].slot_bytes, 1);
    return MAX(2, (wanted + stage_weights / 2) / stage_weights);
}

// Sizes the grid and the ring for the first `count` links. The ring is no larger than all that passes through it.
static bool lay_out(const Launch *launch, GemvChain *chain, int count) {
    int workers = count > 1 ? USUAL_WORKERS : 0; // idle ones find the rows' scales
    int blocks = 1, shares = 0, largest = 0;
    int wanted = count > 1 ? DEEP_SHARED_BYTES : SHARED_BYTES;
    int64_t passing = 0;
    for (const GemvLink *link = chain->links; link < chain->links + count; link++) {
        const Matmul *matmul = &link->matmul;
        const GemvPlan *plan = &link->plan;
        blocks = MAX(blocks, MIN(plan->item_count, launch->multiprocessors));
        workers = MAX(workers, plan->workers);
        shares = MAX(shares, share_bytes(matmul, plan, 1));
        largest = MAX(largest, plan->stage_bytes);
        int stages = CEIL_DIV(plan->item_count, launch->multiprocessors) * plan->passes * matmul->slice_records;
        passing += (int64_t)stages * plan->stage_bytes;
        if (matmul->kind == MATMUL_ADD && matmul->slice_records > LONG_SLICE_RECORDS) wanted = DEEP_SHARED_BYTES;
    }
    int start = shares_start(workers, count) + workers * shares;
    int overread = overread_bytes(&chain->links->matmul), fixed = start + overread;
    if (fixed + 2 * largest > launch->shared_bytes_max) return false;

    int room = MAX(MIN(launch->shared_bytes_max, wanted) - fixed, 2 * largest);
    chain->link_count = count, chain->block_count = blocks, chain->workers = workers;
    chain->shares_start = shares_start(workers, count);
    chain->ring_start = start, chain->ring_end = start + (int)MIN(passing, room);
    chain->shared_bytes = MAX(chain->ring_end + overread, lone_block_bytes(launch));
    chain->bulk_copies = launch->hopper;
    chain->records_past_ring = launch->hopper && count == 1 ? RECORDS_PAST_RING : 0;
    for (GemvLink *link = chain->links; link < chain->links + count; link++)
        link->plan.stages_in_flight = launch->hopper && count > 1 ? stages_in_flight(link) : GEMV_STAGES_MAX;
    return true;
}

bool gemv_chain_add(const Launch *launch, GemvChain *chain, const Matmul *matmul) {
    if (chain->link_count == (launch->is_shared ? 1 : GEMV_LINKS_MAX)) return false;
    GemvLink *link = &chain->links[chain->link_count];
    link->matmul = *matmul;
    return plan_link(launch, matmul, &link->plan) && lay_out(launch, chain, chain->link_count + 1);
}

// Memory would idle from this kernel's last read to the next one's first, so L2 is asked for the next weights then.
bool gemv_chain_look_ahead(const Launch *launch, GemvChain *chain, const Matmul *later) {
    if (!launch->hopper || chain->upcoming_count + later->part_count > GEMV_UPCOMING_MAX) return false;
    Upcoming *first = chain->upcoming + chain->upcoming_count;
    int runs = 0, runs_max = launch->multiprocessors * USUAL_WORKERS;
    for (int i = 0; i < later->part_count; i++) {
        const Matrix *matrix = &later->parts[i].matrix;
        first[i] = (Upcoming){.tiles = matrix->tiles,
                              .tile_bytes = matrix->tile_bytes,
                              .slice_bytes = later->slice_records * matrix->record_bytes,
                              .slice_count = later->slice_count,
                              .run_count = MIN(tile_count(matrix) * later->slice_count, runs_max)};
        runs += first[i].run_count;
    }
    int share = ROUND_UP((UPCOMING_BYTES - chain->upcoming_bytes) / MAX(runs, 1), LINE_BYTES);
    for (Upcoming *next = first; next < first + later->part_count; next++) {
        next->run_bytes = MIN(share, (int)next->tile_bytes - (next->slice_count - 1) * next->slice_bytes);
        chain->upcoming_bytes += next->run_count * next->run_bytes;
    }
    chain->upcoming_count += later->part_count;
    return chain->link_count > 1 && chain->upcoming_bytes < UPCOMING_BYTES / 8 * 7;
}
