// In a page, an indexer's keys are f16 [dimension][block], so a lane scores one block.
#include "backend/cpu/sparse/index.h"

#include "backend/cpu/ops/rotation.h"
#include "backend/program/side_state.h"
#include "base/half.h"

enum {
    TILE_ROWS_MAX = 16, // whose scores are held at once
    ITEM_PAGES = 64,
    DIGIT_BITS = 8,
};

_Static_assert((int)INDEX_PAGE_BLOCKS == (int)STRIP, "a page's blocks are one strip");

typedef struct {
    const CpuPass *pass;
    const Indexer *indexer;
    SlabOffsets place;
    int first_row, row_count; // of the tile
} Indexing;

static size_t score_stride(const Cpu *cpu) {
    return (size_t)CEIL_DIV(cpu->workload.max_positions, PAGE_TOKENS) * INDEX_PAGE_BLOCKS;
}

Needs cpu_index_needs(const Cpu *cpu) {
    return (Needs){.shared = TILE_ROWS_MAX * score_stride(cpu) * sizeof(float)};
}

static float *ring_slot(const Indexing *work, const Slab *state, int position) {
    return (float *)((char *)state->bytes + work->place.state) + position % RING_POSITIONS * INDEX_SLOT_FLOATS;
}

static uint16_t *page_keys(const Indexing *work, const Span *span, int page) {
    return (uint16_t *)((char *)span->pages[page]->bytes + work->place.page);
}

static void norm_and_rotate(const Indexing *work, Norm norm, const Rotation *rotation, float *head) {
    apply_norm(work->pass->cpu, norm, head, INDEX_HEAD_SIZE, head);
    rotation_apply(&work->indexer->rope, rotation, head);
}

// Of the block that this row completes. Its first positions may be those of earlier steps.
static void store_block_key(const Indexing *work, int row, SpanRow at) {
    int position = at.span->first_position + at.index;
    float key[INDEX_HEAD_SIZE] = {0};
    RopePlace place = {0};
    for (int back = INDEX_BLOCK - 1; back >= 0; back--) {
        bool is_in_span = back <= at.index;
        const float *raw =
            is_in_span ? row_at(work->indexer->keys, row - back) : ring_slot(work, at.span->state, position - back);
        work->pass->cpu->kernels->add_scaled(key, raw, 1.F / INDEX_BLOCK, INDEX_HEAD_SIZE);
        if (back < INDEX_BLOCK - 1) continue;
        if (is_in_span)
            place = rope_place_of((SpanRow){at.span, at.index - back});
        else
            memcpy(&place, raw + INDEX_HEAD_SIZE, sizeof place);
    }
    Rotation rotation;
    rotation_find(&work->indexer->rope, place, &rotation);
    norm_and_rotate(work, work->indexer->key_norm, &rotation, key);
    uint16_t *keys = page_keys(work, at.span, position / PAGE_TOKENS) + position % PAGE_TOKENS / INDEX_BLOCK;
    for (int i = 0; i < INDEX_HEAD_SIZE; i++) keys[i * INDEX_PAGE_BLOCKS] = f16_from_float(key[i]);
}

static void prepare_rows(void *context, __attribute__((unused)) int thread, int begin, int end) {
    const Indexing *work = context;
    const Indexer *indexer = work->indexer;
    for (int row = begin; row < end; row++) {
        SpanRow at = locate_row(work->pass, row);
        if ((at.span->first_position + at.index + 1) % INDEX_BLOCK == 0) store_block_key(work, row, at);
        if (!indexer->queries) continue;
        Rotation rotation;
        rotation_find(&indexer->rope, rope_place_of(at), &rotation);
        for (int head = 0; head < INDEX_HEADS; head++)
            norm_and_rotate(work, indexer->query_norm, &rotation,
                            row_at(indexer->queries, row) + head * INDEX_HEAD_SIZE);
    }
}

// This comes after all reads of the rings, since a long span's rows take the slots of those before it.
static void remember_rows(const Indexing *work) {
    for (int row = 0; row < work->pass->step->row_count; row++) {
        SpanRow at = locate_row(work->pass, row);
        float slot[INDEX_SLOT_FLOATS] = {0};
        RopePlace place = rope_place_of(at);
        memcpy(slot, row_at(work->indexer->keys, row), INDEX_HEAD_SIZE * sizeof(float));
        memcpy(slot + INDEX_HEAD_SIZE, &place, sizeof place);
        cpu_store_in_rings(at, work->place.state, slot, sizeof slot);
    }
}

// How many blocks compete for a row's choice: none if it can take them all.
static int competing_blocks(const Indexing *work, SpanRow at) {
    int whole = index_whole_blocks(at.span->first_position + at.index);
    return whole > work->indexer->blocks->width ? whole : 0;
}

static float *scores_of(const Indexing *work, int row) {
    return (float *)work->pass->cpu->shared + (size_t)(row - work->first_row) * score_stride(work->pass->cpu);
}

// An item is a run of pages, which stays in the cache for all rows of the tile.
static void score_pages(void *context, __attribute__((unused)) int thread, int begin, int end) {
    const Indexing *work = context;
    for (int item = begin; item < end; item++) {
        for (int row = work->first_row; row < work->first_row + work->row_count; row++) {
            SpanRow at = locate_row(work->pass, row);
            int end_page = MIN((item + 1) * ITEM_PAGES, CEIL_DIV(competing_blocks(work, at), INDEX_PAGE_BLOCKS));
            for (int page = item * ITEM_PAGES; page < end_page; page++)
                work->pass->cpu->kernels->score_blocks(row_at(work->indexer->queries, row),
                                                       page_keys(work, at.span, page),
                                                       scores_of(work, row) + page * INDEX_PAGE_BLOCKS);
        }
    }
}

// Scores are never negative, so their bits order as they do. Finds those of the lowest score that is chosen, digit by
// digit, and leaves in `wanted` how many of the blocks that have that very score are.
static uint32_t find_threshold(const float *scores, int count, int *wanted) {
    uint32_t threshold = 0, known = 0;
    for (int shift = 32 - DIGIT_BITS; shift >= 0; shift -= DIGIT_BITS) {
        int tally[1 << DIGIT_BITS] = {0};
        uint32_t digit = COUNT_OF(tally) - 1;
        for (int i = 0; i < count; i++)
            if ((float_bits(scores[i]) & known) == threshold) tally[float_bits(scores[i]) >> shift & digit]++;
        known |= digit << shift;
        for (; tally[digit] < *wanted; digit--) *wanted -= tally[digit];
        threshold |= digit << shift;
    }
    return threshold;
}

static void choose_blocks(void *context, __attribute__((unused)) int thread, int begin, int end) {
    const Indexing *work = context;
    for (int row = work->first_row + begin; row < work->first_row + end; row++) {
        float *chosen = row_at(work->indexer->blocks, row);
        const float *scores = scores_of(work, row);
        int count = competing_blocks(work, locate_row(work->pass, row)), ties = work->indexer->blocks->width;
        if (count == 0) {
            for (int i = 0; i < ties; i++) chosen[i] = (float)i;
            continue;
        }
        uint32_t threshold = find_threshold(scores, count, &ties);
        for (int i = 0; i < count; i++)
            if (float_bits(scores[i]) > threshold || (float_bits(scores[i]) == threshold && ties-- > 0))
                *chosen++ = (float)i;
    }
}

void cpu_index(CpuPass *pass, const Indexer *indexer) {
    Cpu *cpu = pass->cpu;
    SlabOffsets ends = {cpu_part_end(cpu, SLAB_PAGE, indexer->is_drafters),
                        cpu_part_end(cpu, SLAB_STATE, indexer->is_drafters)};
    Indexing work = {pass, indexer, .place = side_state_of_indexer(&cpu->workload, indexer, ends)};
    pool_run(cpu->pool, pass->step->row_count, prepare_rows, &work);
    remember_rows(&work);
    for (; indexer->queries && work.first_row < pass->step->row_count; work.first_row += TILE_ROWS_MAX) {
        work.row_count = MIN(TILE_ROWS_MAX, pass->step->row_count - work.first_row);
        int most = 0;
        for (int i = 0; i < work.row_count; i++)
            most = MAX(most, competing_blocks(&work, locate_row(pass, work.first_row + i)));
        pool_run(cpu->pool, CEIL_DIV(most, ITEM_PAGES * INDEX_PAGE_BLOCKS), score_pages, &work);
        pool_run(cpu->pool, work.row_count, choose_blocks, &work);
    }
}
