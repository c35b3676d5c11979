// Norms rows into a matmul's operand. A workgroup takes a row.
#include "backend/portable/kernels/prelude.h"

#include "backend/portable/kernels/matmul/arguments.h"
#include "backend/portable/kernels/operand.h"
#include "backend/portable/kernels/spans.h"

CONSTANT(0, WIDTH, 5120u); // a multiple of 4
CONSTANT(1, ONLY_SAMPLES, 0u);

struct Shared {
    float sums[SUBGROUPS];
};

KERNEL_BEGIN(NormArguments, Shared)
#include "backend/portable/kernels/matmul/norm.h"

void run() {
    uint target = ONLY_SAMPLES != 0u ? load_row_sample(args.step_rows, group_id.x) : group_id.x;
    if (target == NO_SAMPLE) return;
    Address row = args.rows + Address(group_id.x) * Address(WIDTH * 4u);
    Held values, weights;
    hold(values, weights, row, args.weight);
    norm_row(values, weights, row, args.weight, target);
}

KERNEL_END
