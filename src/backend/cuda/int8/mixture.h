// A MoE block. An expert is three int8 matmuls with f32 between them, and the CPU's activation, so it has the same bits
// in the cache, over the link and on the CPU.
#pragma once

#include "backend/cuda/int8/seats.h"
#include "backend/cuda/int8/weights.h"
#include "backend/cuda/moe/moe.h"

// Completes the call, and adds what it needs to the context's needs.
void int8_plan_mixture(Int8Call *call);

// In place of moe_launch. The routed experts may be floats, if the shared one is apart.
cudaError_t int8_mix(const Int8Call *call, const MoeCall *moe, const MoeJob *job, const MoeStreaming *streaming);
