// The gated norm. A workgroup takes one group of one row.
#include "backend/portable/kernels/prelude.h"

#include "backend/portable/kernels/mamba/shape.h"
#include "backend/portable/kernels/operand.h"

DERIVED uint TEAM = THREADS;
DERIVED uint GROUP_QUADS = WIDTH / GROUPS / 4u;
DERIVED uint HELD = CEIL_DIV(GROUP_QUADS, THREADS);

struct Shared {
    float partials[SUBGROUPS];
};

KERNEL_BEGIN(MambaArguments, Shared)
#include "backend/portable/kernels/teams.h"

void run() {
    uint row = group_id.x, first = group_id.y * GROUP_QUADS;
    Address y = mixed_row(args.mixed, load_row(args.step_rows, row).span, int(row)), z = args.rows + Address(row) * Address(INPUT_BYTES);
    vec4 gated[HELD], squares = vec4(0.0f);
    UNROLL for (uint i = 0u; i < HELD; i++) {
        uint quad = i * THREADS + thread_index, at = first + min(quad, GROUP_QUADS - 1u);
        vec4 gate = load_vec4(z, at);
        gated[i] = load_vec4(y, at) * (gate * sigmoid(gate));
        if (quad < GROUP_QUADS) squares = fma(gated[i], gated[i], squares);
    }
    float sum = team_combine((squares.x + squares.y) + (squares.z + squares.w), false);
    float scale = inverse_sqrt(sum / float(4u * GROUP_QUADS) + args.epsilon);
    UNROLL for (uint i = 0u; i < HELD; i++) {
        uint quad = i * THREADS + thread_index, at = first + min(quad, GROUP_QUADS - 1u);
        vec4 result = gated[i] * scale * load_vec4(args.norm_weight, at);
        if (quad < GROUP_QUADS) store_operand4(args.results, CEIL_DIV(WIDTH, RECORD_COLUMNS), row, 4u * at, result);
    }
}

KERNEL_END
