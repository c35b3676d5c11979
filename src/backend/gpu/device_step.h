// A step as kernels see it. Every pointer here is a device address, which the host must not follow.
#pragma once

#include "backend/step.h"

typedef struct {
    int32_t token, position;
    int32_t span;
    int32_t sample;          // index among the step's samples, or -1
    int32_t rotation_offset; // from its position to the one that it is rotated to
    int32_t down, across;    // as in ImageRow
    int32_t rows_after;
} DeviceRow;

// The fields mean what those of a Span do.
typedef struct {
    void *const *pages; // up to the last row's page
    void *state;
    int32_t first_row, row_count, first_position;
    int32_t sample_count;
    int32_t tentative_count, unfolded_count;
    void *journal;
    void *const *window_pages; // as `pages`, but its first entry is that of `first_window_page`
    int32_t first_window_page;
    int32_t snapshot_count;
    const InlineSnapshot *snapshots;
} DeviceSpan;

// All that a choice of kernel, grid and arguments may depend on. Steps of one shape replay the same commands, so
// positions and samples' settings are known only to the kernels, through the tables.
typedef struct {
    int row_count, span_count, sample_count;
    int longest_span, shortest_span; // bounds, in rows
    int program;                     // a ProgramKind
    int uses_journal;                // some span has unfolded or tentative rows
    int weighed_keys;                // 0 unless the step asks for key weights
} StepShape;

// These addresses depend on the shape alone. The tables are on the device before the step's first kernel starts.
typedef struct {
    StepShape shape;
    const DeviceRow *rows;
    const DeviceSpan *spans;
    const Sample *samples; // the host sees to `raw_logits` and `features`
    Sampled *sampled;      // in pinned host memory: write each field once, and do not read it
    float *key_weights;    // [1 + query heads][weighed_keys]: the result, and then scratch
    int position_limit;    // every row's position is below this; commands that replay cannot rely on it
} DeviceStep;
