// Writes a step's tables as the host layer does, for the tests and benchmarks of attention and the delta rule.
#pragma once

#include "rig.h"

#include "backend/portable/span_tables.h"

#include <stdlib.h>

// These two are DeviceSpan and InlineSnapshot, with numbers for their pointers.
typedef struct {
    Address pages, state;
    int32_t first_row, row_count, first_position, sample_count, tentative_count, unfolded_count;
    Address journal, window_pages;
    int32_t first_window_page, snapshot_count;
    Address snapshots;
} TableSpan;

typedef struct {
    int32_t row_count;
    Address state;
} TableSnapshot;

// Fills in each span's first row. The tables stay until the rig closes.
static inline SpanTables rig_tables(TableSpan *spans, uint32_t count, int32_t (*rotation_offset)(int32_t position)) {
    SpanTables step = {.span_count = count, .shortest_span = UINT32_MAX};
    for (TableSpan *span = spans; span < spans + count; span++) {
        span->first_row = (int32_t)step.row_count;
        step.row_count += (uint32_t)span->row_count;
        step.longest_span = MAX(step.longest_span, (uint32_t)span->row_count);
        step.shortest_span = MIN(step.shortest_span, (uint32_t)span->row_count);
        step.position_limit = MAX(step.position_limit, (uint32_t)(span->first_position + span->row_count));
        step.uses_journal |= span->unfolded_count || span->tentative_count;
    }
    DeviceRow *rows = calloc(MAX(step.row_count, 1), sizeof *rows), *row = rows;
    if (!rows) abort();
    for (int32_t i = 0; i < (int32_t)count; i++)
        for (int32_t at = spans[i].first_position; at < spans[i].first_position + spans[i].row_count; at++)
            *row++ = (DeviceRow){0, at, i, -1, .rotation_offset = rotation_offset ? rotation_offset(at) : 0};
    step.rows = rig_copy(rows, step.row_count * sizeof *rows).address;
    step.spans = rig_copy(spans, count * sizeof *spans).address;
    free(rows);
    return step;
}

static inline Address rig_random_vector(Random *random, size_t count, float centre, float spread) {
    float *values = rig_random_floats(random, count, centre, spread);
    Address address = rig_copy(values, count * sizeof *values).address;
    free(values);
    return address;
}
