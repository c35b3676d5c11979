// The matmuls of ordinary matrices, wherever their tiles are.
#pragma once

#include "backend/cuda/int8/weights.h"

// Completes a call that has its input and its projection, and adds what it needs to the context's needs.
void int8_plan_matmul(Int8Call *call);

// For any call but a MoE block's. Of a sample it finds only the logits.
cudaError_t int8_launch(const Int8Call *call, GpuEncoder *encoder, const DeviceStep *step);

// Returns the operand that suits these panels. If the rows have none yet, they get one at `*room`, which moves past it.
const uint8_t *int8_operand_for(Int8Rows *rows, const Panels *panels, uint8_t **room);

// Launches gemv or gemm for each part.
cudaError_t int8_multiply(const Launch *launch, const Int8Matmul *matmul, int expert_count);
