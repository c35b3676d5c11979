// Attention within spans, which keeps no keys: that of encoders and towers.
#pragma once

#include "backend/backend.h"
#include "backend/cuda/launch.h"

#ifdef __cplusplus
extern "C" {
#endif

size_t span_attention_scratch_bytes(const Workload *workload, const Attention *attention);

// For an op that gpu_check_span_attention has accepted. The scratch may hold any bytes.
cudaError_t span_attention_launch(const Launch *launch, const DeviceStep *step, const Attention *attention,
                                  void *scratch);

#ifdef __cplusplus
}
#endif
