// Sums a row's streams. A thread takes four columns.
#include "backend/portable/kernels/prelude.h"

#include "backend/portable/kernels/streams/shape.h"

CONSTANT(0, READS_OPERAND, 1u);
CONSTANT(1, HAS_GATES, 1u);

KERNEL_BEGIN(StreamArguments, Shared)
#include "backend/portable/kernels/streams/common.h"

vec4 load_stream(uint row, uint quad) {
    if (READS_OPERAND == 0u) return load_vec4(row_at(args.streams, row, STREAMS * args.width), quad);
    uint records = CEIL_DIV(STREAMS * args.width, RECORD_COLUMNS);
    uvec2 halves = load_uvec2(args.streams, OPERAND_INDEX(records, row, 4u * quad) / 4u);
    return vec4_from_halves(halves.x, halves.y) * (1.0f / OPERAND_SCALE);
}

void run() {
    uint row = group_id.x, quads = args.width / 4u, quad = group_id.y * THREADS + thread_index;
    if (quad >= quads) return;
    vec4 sum = vec4(0.0f), scales = vec4(args.scale_0, args.scale_1, args.scale_2, args.scale_3);
    UNROLL for (uint s = 0u; s < STREAMS; s++) {
        vec4 x = load_stream(row, s * quads + quad);
        if (HAS_GATES != 0u) x = x * logistic(load_vec4(row_at(args.gates, row, STREAMS * args.width), s * quads + quad));
        sum = fma(x, vec4(scales[s]), sum);
    }
    store_vec4(row_at(args.results, row, args.width), quad, sum);
}

KERNEL_END
