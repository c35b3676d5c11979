// The limits on ops that every GPU's kernels have. Each back end checks its own as it is prepared.
#pragma once

#include "backend/program/workload.h"

static inline bool gpu_attends_spans_with(int head_size) {
    return head_size <= 128 && head_size % 4 == 0;
}

bool gpu_check_ops(const Workload *workload, Error *error);
