// Clamps a row, after its gates if it has any. A workgroup takes a row, and a thread writes only what it alone reads.
#include "backend/portable/kernels/prelude.h"

#include "backend/portable/kernels/activation.h"
#include "backend/portable/kernels/encoder/arguments.h"
#include "backend/portable/kernels/operand.h"

struct Shared {
    uint unused;
};

KERNEL_BEGIN(ClampArguments, Shared)

void run() {
    uint records = CEIL_DIV(args.width, RECORD_COLUMNS);
    Address offset = Address(group_id.x) * Address(4u * args.width);
    for (uint quad = thread_index; quad < args.width / 4u; quad += THREADS) {
        vec4 x;
        if (args.reads_operand != 0u) {
            uvec2 halves = load_uvec2(args.rows, OPERAND_INDEX(records, group_id.x, 4u * quad) / 4u);
            x = vec4_from_halves(halves.x, halves.y) * (1.0f / OPERAND_SCALE);
        } else {
            x = load_vec4(args.rows + offset, quad);
        }
        if (args.gates != Address(0u)) {
            vec4 gates = load_vec4(args.gates + offset, quad);
            UNROLL for (uint i = 0u; i < 4u; i++) x[i] *= silu_or_gelu(gates[i], true);
        }
        x = min(max(x, vec4(args.low)), vec4(args.high));
        if (args.writes_operand != 0u)
            store_operand4(args.results, records, group_id.x, 4u * quad, x);
        else
            store_vec4(args.results + offset, quad, x);
    }
}

KERNEL_END
