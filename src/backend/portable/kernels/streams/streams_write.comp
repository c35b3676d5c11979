// Adds a sublayer's result to each stream. A thread takes four columns of them all.
#include "backend/portable/kernels/prelude.h"

#include "backend/portable/kernels/streams/shape.h"

CONSTANT(0, HAS_SHARES, 1u);

KERNEL_BEGIN(StreamArguments, Shared)
#include "backend/portable/kernels/streams/common.h"

void run() {
    uint row = group_id.x, quads = args.width / 4u, quad = group_id.y * THREADS + thread_index;
    if (quad >= quads) return;
    vec4 weights = vec4(0.0f), branch = load_vec4(row_at(args.branch, row, args.width), quad);
    UNROLL for (uint s = 0u; s < STREAMS * HAS_SHARES; s++) weights += load_vec4(args.shares, row * STREAMS + s);
    weights = HAS_SHARES != 0u ? 2.0f * logistic(weights) : vec4(1.0f);
    Address values = row_at(args.streams, row, STREAMS * args.width);
    vec4 old[STREAMS];
    UNROLL for (uint s = 0u; s < STREAMS; s++) old[s] = load_vec4(values, s * quads + quad);
    UNROLL for (uint s = 0u; s < STREAMS; s++) store_vec4(values, s * quads + quad, fma(branch, vec4(weights[s]), old[s]));
}

KERNEL_END
