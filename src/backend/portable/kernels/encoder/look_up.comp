// Adds weighted entries of a table to a row. A workgroup takes a row.
#include "backend/portable/kernels/prelude.h"

#include "backend/portable/kernels/encoder/arguments.h"

CONSTANT(0, TAPS, 4u);

struct Shared {
    uint unused;
};

KERNEL_BEGIN(LookUpArguments, Shared)

void run() {
    uint quads = args.width / 4u;
    Address row = args.rows + Address(group_id.x) * Address(4u * args.width);
    for (uint quad = thread_index; quad < quads; quad += THREADS) {
        vec4 x = load_vec4(row, quad);
        UNROLL for (uint k = 0u; k < TAPS; k++) {
            vec2 tap = load_vec2(args.taps, group_id.x * (args.taps_width / 2u) + k);
            uint entry = min(uint(max(tap.x, 0.0f)), args.entries - 1u);
            x = fma(load_vec4(args.table, entry * quads + quad), vec4(tap.y), x);
        }
        store_vec4(row, quad, x);
    }
}

KERNEL_END
