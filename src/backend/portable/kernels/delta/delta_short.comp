// All of the delta rule for short spans. A workgroup takes one value head of one span, and a team one row of a batch.
// Of a long span it only folds in the unfolded rows, so that the other kernels find the state just before the span.
#include "backend/portable/kernels/prelude.h"

#include "backend/portable/kernels/delta/shape.h"

DERIVED uint VALUES = DELTA_HEAD;

struct Shared {
    vec4 queries[TEAMS * TEAM], keys[TEAMS * TEAM];
    float values[TEAMS * VALUES];
    vec2 gates[TEAMS];
    float partials[SUBGROUPS];
};

KERNEL_BEGIN(DeltaArguments, Shared)
#include "backend/portable/kernels/delta/recurrence.h"
#include "backend/portable/kernels/delta/rule.h"

void run() {
    Span span = load_span(args.spans, group_id.y);
    bool is_short = span.row_count <= DELTA_SHORT_ROWS;
    if (!is_short && span.unfolded_count == 0u) return;
    uint head = group_id.x, team = thread_index / TEAM;
    int end = is_short ? int(span.row_count) : 0, firm_end = is_short ? end - int(span.tentative_count) : 0;
    Matrix matrix;
    load_matrix(matrix, matrix_of(span.state, head), span.first_position > 0u);
    vec2 decay = load_decay(head);
    vec4 norm_weight = load_norm_weight(), history[3];
    UNROLL for (uint part = 0u; part < 3u; part++)
        history[part] = raw_quad(span, firm_end + int(team % DELTA_HISTORY) - int(DELTA_HISTORY), head, part);

    NO_UNROLL for (int first = -int(span.unfolded_count); first < end; first += int(TEAMS)) {
        // A team past the last row repeats it, since all must meet the barriers.
        int row = min(first + int(team), end - 1);
        bool has_result = row >= 0 && first + int(team) < end;
        vec4 z = load_z(span, uint(max(row, 0)), head), parts[3];
        vec2 raw = raw_gates(span, row, head);
        Window windows[3];
        UNROLL for (uint part = 0u; part < 3u; part++) windows[part] = load_window(span, row, head, part);
        subgroup_barrier(); // or else the compiler puts each load off until it is needed
        UNROLL for (uint part = 0u; part < 3u; part++) parts[part] = convolve(windows[part]);
        group.queries[thread_index] = norm_part(parts[0], 0u);
        group.keys[thread_index] = norm_part(parts[1], 1u);
        set_values(thread_index, parts[2]);
        if (thread_index % TEAM == 0u) group.gates[team] = gates_of(raw, decay);
        if (has_result && row >= firm_end) write_journal(span, uint(row), head);
        group_memory_barrier(); // only the first batch reads the old history
        if (first == -int(span.unfolded_count) && team < DELTA_HISTORY) {
            UNROLL for (uint part = 0u; part < 3u; part++) store_vec4(history_of(span.state, head, team, part), thread_index % TEAM, history[part]);
        }
        NO_UNROLL for (int i = 0; i < min(int(TEAMS), end - first); i++) {
            advance(matrix, uint(i));
            if (first + i + 1 == firm_end) store_matrix(matrix, matrix_of(span.state, head));
        }
        group_barrier();
        finish_row(span, uint(max(row, 0)), head, results_at(thread_index), norm_weight, z, has_result);
    }
}

KERNEL_END
