// Merges a pass's segments in order. After a row's last segment it divides by the weights' total, applies the gate and
// writes the result; before that it leaves a running merge for the next pass. A team takes one head of one row.
#include "backend/portable/kernels/prelude.h"

#include "backend/portable/kernels/attention/arguments.h"
#include "backend/portable/kernels/operand.h"
#include "backend/portable/kernels/spans.h"

CONSTANT(0, HEAD_SIZE, 256u);
CONSTANT(1, KV_BITS, 16u);
CONSTANT(2, IN_FLIGHT, 16u); // segments that are loaded together
CONSTANT(3, RUN_COLUMNS, 8u); // of a tile, if the sums are stored in runs; otherwise 0
DERIVED uint TEAM = HEAD_SIZE / 4u;

struct Shared {
    vec4 quads[THREADS];
    float partials[SUBGROUPS];
};

KERNEL_BEGIN(AttentionArguments, Shared)
#include "backend/portable/kernels/attention/hadamard.h"
#include "backend/portable/kernels/attention/segments.h"
#include "backend/portable/kernels/teams.h"

void run() {
    uint heads = args.kv_heads * args.group_size, index = group_id.x * (THREADS / TEAM) + thread_index / TEAM;
    uint head = min(index, heads - 1u), quad = thread_index % TEAM, span_index = load_row(args.rows, group_id.y).span;
    if ((args.flags & ATTENTION_SPAN_A_ROW) != 0u) span_index = group_id.y;
    Span span = load_span(args.spans, span_index);
    uint row = group_id.y - span.first_row, running = running_line(span, row, head);
    uint own_first = segment_of(span, first_key_of(span, row)), own_end = segment_of(span, last_key_of(span, row)) + 1u;
    uint first = max(own_first, args.first_segment), end = min(own_end, args.end_segment);
    bool is_chained = args.slot_count == 0u;
    if (!is_in_pass(span) || (!is_chained && first >= end)) return;

    vec4 gate = vec4(0.0f), sum = vec4(0.0f);
    vec2 merged = vec2(NO_REFERENCE, 0.0f);
    if ((args.flags & ATTENTION_GATED) != 0u) gate = load_vec4(args.gates, (2u * running + 1u) * TEAM + quad);
    if (is_chained || own_first < first) {
        merged = load_vec2(args.weightings, running);
        sum = load_vec4(sums_of(running), quad);
    }
    NO_UNROLL for (uint segment = first; segment < end && !is_chained; segment += IN_FLIGHT) {
        vec2 weightings[IN_FLIGHT];
        vec4 sums[IN_FLIGHT];
        uint first_line = split_line(span, span_index, segment, row, head);
        UNROLL for (uint i = 0u; i < IN_FLIGHT; i++) {
            uint line = first_line + min(i, end - 1u - segment) * args.slot_count * heads;
            weightings[i] = load_vec2(args.weightings, line);
            sums[i] = load_vec4(sums_of(line), quad);
        }
        subgroup_barrier(); // or else the compiler puts each load off until it is needed
        UNROLL for (uint i = 0u; i < IN_FLIGHT; i++) {
            vec2 factors = merge_weightings(merged, segment + i < end ? weightings[i] : vec2(NO_REFERENCE, 0.0f));
            sum = sum * factors.x + sums[i] * factors.y;
        }
    }
    group_memory_barrier(); // the whole team has read the weighting that is replaced here
    if (index < heads && quad == 0u) store_vec2(args.weightings, running, merged);
    if (!is_chained && end < own_end) {
        if (index < heads) store_vec4(sums_of(running), quad, sum);
        return;
    }

    if (RUN_COLUMNS != 0u) {
        group.quads[thread_index] = sum;
        group_barrier();
        uint columns = MAX(RUN_COLUMNS, 1u), within = 4u * (thread_index % columns);
        UNROLL for (uint i = 0u; i < 4u; i++)
            sum[i] = group.quads[thread_index / columns * columns + RUN_OF_COLUMN(columns, within % columns + i)][within / columns];
    }
    sum = sum * (1.0f / merged.y);
    if (KV_BITS != 16u) sum = flip_signs(hadamard(sum), true);
    if ((args.flags & ATTENTION_GATED) != 0u) sum = sum * sigmoid(gate);
    if (index < heads) store_operand4(args.results, CEIL_DIV(heads * HEAD_SIZE, RECORD_COLUMNS), group_id.y, head * HEAD_SIZE + 4u * quad, sum);
}

KERNEL_END
