// A mixture of experts in a step: its checks, its scratch, and the kernels that it takes.
#pragma once

#include "backend/cuda/moe/expert_moves.h"
#include "backend/cuda/moe/job.h"
#include "backend/gpu/expert_stream.h"

typedef struct {
    const Moe *moe;
    StreamUse use; // if its experts stream
} MoeCall;

bool moe_check(const Moe *moe, const Rows *residual, Error *error);

size_t moe_scratch_bytes(const Moe *moe, int max_rows);

// One `scratch` may serve every MoE block.
MoeJob moe_job(const Moe *moe, const Rows *residual, int row_count, void *scratch);

// What only a layer whose experts stream needs.
typedef struct {
    ExpertStream *stream;
    ExpertMoves *moves;
    GpuEncoder *encoder;
} MoeStreaming;

// The parts of moe_launch that go around the matmuls of experts that stream, in either arithmetic, once the job's
// counters say which are chosen.
cudaError_t moe_fetch(const Launch *launch, const StreamUse *use, const MoeJob *job, const MoeStreaming *streaming);
void moe_release(const StreamUse *use, const MoeJob *job, const MoeStreaming *streaming);

// The job may have a staging only if moe_gemv_fits accepts it.
cudaError_t moe_launch(const Launch *launch, const MoeCall *call, const MoeJob *job, const MoeStreaming *streaming);
