// RowMix, and the staging of the rows that it writes. They have at most ROW_SUM_RUN_MAX columns.
#pragma once

#include "backend/cuda/matmul/matmul.h"

// `staging` may be NULL. It stages as row_sum.h says.
LAUNCHER row_mix_launch(const Launch *launch, const DeviceStep *step, const RowMix *mix, const Staging *staging);
