// Copies the row of the position before each: the previous row, or the ring's slot, or zeros.
#include "backend/portable/kernels/prelude.h"

#include "backend/portable/kernels/rows/arguments.h"
#include "backend/portable/kernels/spans.h"

struct Shared {
    float sums[SUBGROUPS];
};

KERNEL_BEGIN(RowArguments, Shared)
#include "backend/portable/kernels/rows/normed.h"

void run() {
    Row row = load_row(args.step_rows, group_id.x);
    Span span = load_span(args.spans, row.span);
    Address before = row.position > span.first_position ? row_at(args.first.rows, group_id.x - 1u, args.width)
                                                        : ring_slot(span.state, row.position - args.distance);
    Normed normed = normed_run(before, row.position >= args.distance, args.first);
    for (uint quad = thread_index; quad < args.width / 4u; quad += THREADS)
        store_vec4(row_at(args.results, group_id.x, args.results_stride), quad, normed_quad(normed, quad));
}

KERNEL_END
