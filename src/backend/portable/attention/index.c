#include "backend/portable/attention/index.h"

#include "backend/portable/rows.h"
#include "backend/program/side_state.h"

_Static_assert(BLOCK_KEYS == INDEX_BLOCK && INDEX_QUERY_HEADS == INDEX_HEADS && 4 * INDEX_QUADS == INDEX_HEAD_SIZE &&
                   4 * INDEX_SLOT_QUADS == INDEX_SLOT_FLOATS,
               "as the kernels have them");

#define SCORES_BYTES (32 * MIB) // more rows than fit are scored in turns

enum { PREPARE_THREADS = 192, SCORE_THREADS = 128, SCORE_GROUPS = 1024, CHOOSE_THREADS = 256 };

static uint32_t score_stride(uint32_t max_positions) {
    return CEIL_DIV(max_positions, PAGE_TOKENS) * INDEX_PAGE_BLOCKS;
}

static uint32_t turn_rows(uint32_t max_rows, uint32_t max_positions) {
    size_t windows = SCORES_BYTES / sizeof(float) / INDEX_WINDOW_ROWS / score_stride(max_positions);
    return (uint32_t)MIN(MAX(windows, 1) * INDEX_WINDOW_ROWS, max_rows);
}

static size_t slots_bytes(uint32_t max_rows) {
    return sizeof(float) * INDEX_SLOT_FLOATS * max_rows;
}

size_t portable_index_scratch_bytes(uint32_t max_rows, uint32_t max_positions) {
    return slots_bytes(max_rows) + sizeof(float) * turn_rows(max_rows, max_positions) * score_stride(max_positions);
}

void launch_index(GpuCommands *commands, const SpanTables *step, IndexArguments arguments,
                  const AttentionScratch *scratch) {
    arguments.rows = step->rows;
    arguments.spans = step->spans;
    arguments.slots = scratch->address;
    arguments.scores = scratch->address + slots_bytes(scratch->max_rows);
    arguments.score_stride = score_stride(scratch->max_positions);
    launch(commands, &(Kernel){"index_prepare", PREPARE_THREADS, {arguments.most != 0}},
           &(Dispatch){{step->row_count}, &arguments, sizeof arguments, 1e5 * step->row_count});
    launch_barrier(commands);
    launch_row_remember(commands, step, arguments.slots, INDEX_SLOT_FLOATS, arguments.ring_offset);

    uint32_t blocks = MAX(step->position_limit / INDEX_BLOCK, 1);
    for (; arguments.most && arguments.first_row < step->row_count; arguments.first_row = arguments.end_row) {
        uint32_t count =
            MIN(turn_rows(scratch->max_rows, scratch->max_positions), step->row_count - arguments.first_row);
        uint32_t windows = CEIL_DIV(count, INDEX_WINDOW_ROWS);
        arguments.end_row = arguments.first_row + count;
        arguments.stripes = MIN(CEIL_DIV(blocks, SCORE_THREADS), CEIL_DIV(SCORE_GROUPS, windows));
        if (arguments.first_row) launch_barrier(commands);
        launch(commands, &(Kernel){.name = "index_score", .threads = SCORE_THREADS},
               &(Dispatch){{arguments.stripes, windows}, &arguments, sizeof arguments, 2048.0 * count * blocks});
        launch_barrier(commands);
        launch(commands, &(Kernel){.name = "index_choose", .threads = CHOOSE_THREADS},
               &(Dispatch){{count}, &arguments, sizeof arguments, 512.0 * count * blocks});
    }
}
