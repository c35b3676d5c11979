// The SiLU of the branch's rows, into an operand. A thread takes four columns.
#include "backend/portable/kernels/prelude.h"

#include "backend/portable/kernels/streams/shape.h"

KERNEL_BEGIN(StreamArguments, Shared)
#include "backend/portable/kernels/streams/common.h"

void run() {
    uint row = group_id.x, quad = group_id.y * THREADS + thread_index;
    if (quad >= args.width / 4u) return;
    vec4 x = load_vec4(row_at(args.branch, row, args.width), quad);
    store_operand4(args.results, CEIL_DIV(args.width, RECORD_COLUMNS), row, 4u * quad, x * logistic(x));
}

KERNEL_END
