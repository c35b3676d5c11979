// The small operations that drafters add, on f32 rows whose widths and columns are multiples of 4.
#pragma once

#include "backend/cuda/launch.h"

// A ring is f32 [RING_POSITIONS][width], at `ring_offset` bytes into a span's state.
LAUNCHER rows_copy(const Launch *launch, const DeviceStep *step, const RowCopy *copy);
// The distance is 1 for a shift, and 0 for a recall.
LAUNCHER rows_shift(const Launch *launch, const DeviceStep *step, const RowCopy *copy, size_t ring_offset,
                    int distance);
LAUNCHER rows_store_ring(const Launch *launch, const DeviceStep *step, const Rows *rows, size_t ring_offset);
