// The ops on f32 rows that involve no matrix, as operations.h describes them. Widths, runs and first columns are
// multiples of 4, and rings lie at multiples of 16 bytes.
#pragma once

#include "backend/portable/driver.h"
#include "backend/portable/kernels/rows/arguments.h"
#include "backend/portable/span_tables.h"

// Each run of `run` columns, which divides the width, is normed by itself in both terms. The second term may be `{0}`,
// and the results may be either's rows.
void launch_row_sum(GpuCommands *commands, uint32_t row_count, const RowTerm terms[2], uint32_t width, uint32_t run,
                    Address results);

typedef struct {
    Address rows;   // [row][width]
    Address weight; // of their norm, or 0
    float epsilon;
    uint32_t width;
} NormedRows;

// `to` is the address of the first column that is written. If `from->rows` is 0, `from->width` columns become zeros.
void launch_row_copy(GpuCommands *commands, uint32_t row_count, const NormedRows *from, Address to, uint32_t to_width);

// A ring is f32 [RING_POSITIONS][width], `ring_offset` bytes into a state.
// With a distance of 0 and spans of one row, it takes the slot of the row's own position instead.
void launch_row_recall(GpuCommands *commands, const SpanTables *tables, const NormedRows *from, size_t ring_offset,
                       uint32_t distance, Address to, uint32_t to_width);
void launch_row_remember(GpuCommands *commands, const SpanTables *tables, Address rows, uint32_t width,
                         size_t ring_offset);

typedef struct {
    NormedRows input;
    Address kernels, base, results;
    uint32_t kernels_width, side;
} PortableRowMix;

void launch_row_mix(GpuCommands *commands, const SpanTables *tables, const PortableRowMix *mix);
