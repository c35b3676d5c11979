// What the launchers of attention and the delta rule know of a step. Commands that were recorded for one of these
// replay for any tables that it describes.
#pragma once

#include "backend/gpu/device_step.h"
#include "backend/portable/kernels/arguments.h"

#include <stddef.h>

#define READ_AT(Table, field, offset)                                                                                  \
    _Static_assert(offsetof(Table, field) == (offset), "kernels/spans.h reads it there")
_Static_assert(sizeof(DeviceRow) == 32 && sizeof(DeviceSpan) == 72 && sizeof(InlineSnapshot) == 16,
               "as in kernels/spans.h");
READ_AT(DeviceRow, position, 4);
READ_AT(DeviceRow, span, 8);
READ_AT(DeviceRow, sample, 12);
READ_AT(DeviceRow, rotation_offset, 16);
READ_AT(DeviceRow, down, 20);
READ_AT(DeviceRow, across, 24);
READ_AT(DeviceRow, rows_after, 28);
READ_AT(DeviceSpan, pages, 0);
READ_AT(DeviceSpan, state, 8);
READ_AT(DeviceSpan, first_row, 16);
READ_AT(DeviceSpan, row_count, 20);
READ_AT(DeviceSpan, first_position, 24);
READ_AT(DeviceSpan, tentative_count, 32);
READ_AT(DeviceSpan, unfolded_count, 36);
READ_AT(DeviceSpan, journal, 40);
READ_AT(DeviceSpan, window_pages, 48);
READ_AT(DeviceSpan, first_window_page, 56);
READ_AT(DeviceSpan, snapshot_count, 60);
READ_AT(DeviceSpan, snapshots, 64);
READ_AT(InlineSnapshot, row_count, 0);
READ_AT(InlineSnapshot, state, 8);
#undef READ_AT

typedef struct {
    Address rows, spans; // DeviceRow [row_count] and DeviceSpan [span_count]
    uint32_t row_count, span_count;
    uint32_t longest_span, shortest_span; // in rows
    uint32_t position_limit;              // every row's position is below this; a closer limit saves empty dispatches
    bool uses_journal;                    // some span has unfolded or tentative rows
} SpanTables;
