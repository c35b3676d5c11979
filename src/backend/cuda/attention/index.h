// The indexer, which chooses the blocks that each row attends to.
#pragma once

#include "backend/cuda/launch.h"

#ifdef __cplusplus
extern "C" {
#endif

#include "backend/program/side_state.h"

size_t index_scratch_bytes(const Workload *workload);

// `place` is where this indexer's keys and ring lie in their slabs. The scratch may hold any bytes.
cudaError_t index_launch(const Launch *launch, const DeviceStep *step, const Workload *workload, const Indexer *indexer,
                         SlabOffsets place, void *scratch);

#ifdef __cplusplus
}
#endif
