// Norms a stream into an operand, and finds its shares. A workgroup takes one stream of one row.
#include "backend/portable/kernels/prelude.h"

#include "backend/portable/kernels/streams/shape.h"

CONSTANT(0, INJECTS, 1u);

KERNEL_BEGIN(StreamArguments, Shared)
#include "backend/portable/kernels/streams/common.h"

void run() {
    uint row = group_id.x, quads = args.width / 4u, first = group_id.y * quads;
    Address values = row_at(args.streams, row, STREAMS * args.width);
    vec4 squares = vec4(0.0f), shares = vec4(0.0f);
    for (uint quad = first + thread_index; quad < first + quads; quad += THREADS) {
        vec4 x = load_vec4(values, quad), weighted = x * load_vec4(args.weight, quad);
        squares = fma(x, x, squares);
        UNROLL for (uint t = 0u; t < STREAMS * INJECTS; t++) shares[t] += sum_of(weighted * load_vec4(args.inject, t * STREAMS * quads + quad));
    }
    float scale = inverse_sqrt(sum_of(group_sums(squares)) / float(args.width) + args.epsilon) / float(STREAMS);
    uint records = CEIL_DIV(STREAMS * args.width, RECORD_COLUMNS);
    for (uint quad = first + thread_index; quad < first + quads; quad += THREADS)
        store_operand4(args.results, records, row, 4u * quad, load_vec4(values, quad) * load_vec4(args.weight, quad) * scale);
    if (INJECTS == 0u) return;
    shares = group_sums(shares);
    if (thread_index == 0u) store_vec4(args.shares, row * STREAMS + group_id.y, shares * scale);
}

KERNEL_END
