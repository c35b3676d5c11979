// The gated delta rule, in chunks that are aligned to absolute positions, with the same bits for any spans.
#pragma once

#include "backend/backend.h"
#include "backend/cuda/launch.h"

#ifdef __cplusplus
extern "C" {
#endif

size_t delta_rule_state_bytes(const Workload *workload);
size_t delta_rule_journal_bytes(const Workload *workload);
size_t delta_rule_scratch_bytes(const Workload *workload);

// A step's layers share one scratch buffer, zeroed once.
cudaError_t delta_rule_launch(const Launch *launch, const DeviceStep *step, const Workload *workload,
                              const DeltaRule *rule, void *scratch);

#ifdef __cplusplus
}
#endif
