// The convolution, norms and gates of long spans. A workgroup takes one head of qkv, and a team one row.
#include "backend/portable/kernels/prelude.h"

#include "backend/portable/kernels/delta/shape.h"

struct Shared {
    float partials[SUBGROUPS];
};

KERNEL_BEGIN(DeltaArguments, Shared)
#include "backend/portable/kernels/delta/rule.h"

void run() {
    Span span = load_span(args.spans, group_id.z);
    if (span.row_count <= DELTA_SHORT_ROWS || group_id.y * TEAMS >= span.row_count) return;
    span.unfolded_count = 0u; // delta_short has folded them in
    uint wanted = group_id.y * TEAMS + thread_index / TEAM, row = min(wanted, span.row_count - 1u);
    uint part = min(group_id.x / KEY_HEADS, 2u), head = group_id.x - part * KEY_HEADS;
    if (part < 2u && TILED_HEADS == 0u) head *= VALUE_HEADS / KEY_HEADS;
    vec4 x = convolve(load_window(span, int(row), head, part));
    if (part < 2u) x = norm_part(x, part);
    if (wanted != row) return;
    store_vec4(qkv_row(args.mixed, span, row), group_id.x * TEAM + thread_index % TEAM, x);
    if (part == 2u && thread_index % TEAM == 0u)
        store_vec2(args.gates, (span.first_row + row) * VALUE_HEADS + head, gates_of(raw_gates(span, int(row), head), load_decay(head)));
}

KERNEL_END
