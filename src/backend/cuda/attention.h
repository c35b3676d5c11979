// Paged causal attention. docs/cuda-attention.md explains its arithmetic.
#pragma once

#include "backend/backend.h"
#include "backend/cuda/launch.h"

#ifdef __cplusplus
extern "C" {
#endif

bool attention_check(const Attention *attention, Error *error);
size_t attention_page_bytes(const Workload *workload); // without the drafter's part
size_t attention_scratch_bytes(const Workload *workload, const Attention *attention);

// The model's layers share one scratch buffer, zeroed once, and have the same head counts and size; so do the
// drafter's, with another. The model's layer 0 comes first in a step: it plans the work of all.
cudaError_t attention_launch(const Launch *launch, const DeviceStep *step, const Workload *workload,
                             const Attention *attention, void *scratch);

#ifdef __cplusplus
}
#endif
