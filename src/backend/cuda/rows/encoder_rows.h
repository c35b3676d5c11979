// The row ops of encoders and towers.
#pragma once

#include "backend/cuda/matmul/matmul.h"

// Up to ROW_SUM_RUN_MAX columns. It also stages its result as a sum would, unless `staging` is NULL.
LAUNCHER rows_layer_norm(const Launch *launch, const DeviceStep *step, const LayerNorm *norm, const Rows *rows,
                         const Staging *staging);

LAUNCHER rows_look_up(const Launch *launch, const DeviceStep *step, const RowLookup *lookup, const Rows *rows);
LAUNCHER rows_clamp(const Launch *launch, const DeviceStep *step, const RowClamp *clamp, const Rows *input,
                    const Rows *output);
