// Mamba-2, token by token, with the same bits for any chunking.
#pragma once

#include "backend/backend.h"
#include "backend/cuda/launch.h"

#ifdef __cplusplus
extern "C" {
#endif

size_t mamba_journal_bytes(const Workload *workload);
size_t mamba_scratch_bytes(const Workload *workload); // a step's layers share it

cudaError_t mamba_launch(const Launch *launch, const DeviceStep *step, const Mamba *mamba, void *scratch);

#ifdef __cplusplus
}
#endif
