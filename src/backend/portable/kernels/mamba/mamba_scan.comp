// The scan. A thread holds one share of the cells of two values, and leaves its parts of their results in shared memory,
// where they are added after each batch. A workgroup fetches each batch of rows while it runs the one before.
#include "backend/portable/kernels/prelude.h"

#include "backend/portable/kernels/mamba/shape.h"

#define SHARES 8u
#define BATCH 8u
DERIVED uint CELL_QUADS = CELLS / 4u;
DERIVED uint SHARE_QUADS = CELL_QUADS / SHARES;
// A staged row is B, C, x, and the gates of each half of the values.
DERIVED uint X = 2u * CELL_QUADS;
DERIVED uint GATES = X + MAMBA_VALUES / 4u;
DERIVED uint ROW_QUADS = GATES + 2u;
DERIVED uint FETCHED = CEIL_DIV(BATCH * ROW_QUADS, MAMBA_THREADS);

struct Shared {
    vec4 rows[BATCH * ROW_QUADS];
    vec2 parts[BATCH * MAMBA_THREADS];
};

struct Cells {
    vec4 quads[2u * SHARE_QUADS];
};

KERNEL_BEGIN(MambaArguments, Shared)

uint cell_quad(uint i) {
    uint value = group_id.x * MAMBA_VALUES + thread_index / SHARES * 2u + i / SHARE_QUADS;
    return value * CELL_QUADS + i % SHARE_QUADS * SHARES + thread_index % SHARES;
}

// Where a staged quad lies in a mixed row.
uint source_of(uint quad) {
    uint first_value = group_id.x * MAMBA_VALUES;
    if (quad < X) return WIDTH / 4u + (quad / CELL_QUADS * GROUPS + first_value / (WIDTH / GROUPS)) * CELL_QUADS + quad % CELL_QUADS;
    if (quad < GATES) return first_value / 4u + quad - X;
    return CHANNELS / 4u + (first_value + (quad - GATES) * (MAMBA_VALUES / 2u)) / HEAD_SIZE;
}

vec2 staged_pair(uint row, uint pair) {
    vec4 four = group.rows[row * ROW_QUADS + X + pair / 2u];
    return pair % 2u == 0u ? vec2(four.x, four.y) : vec2(four.z, four.w);
}

void advance(INOUT(Cells) cells, uint row) {
    uint pair = thread_index / SHARES;
    vec4 gates = group.rows[row * ROW_QUADS + GATES + pair / (MAMBA_VALUES / 4u)], sums = vec4(0.0f);
    vec2 changes = staged_pair(row, pair) * gates.x;
    UNROLL for (uint i = 0u; i < SHARE_QUADS; i++) {
        uint at = row * ROW_QUADS + i * SHARES + thread_index % SHARES;
        vec4 b = group.rows[at], c = group.rows[at + CELL_QUADS];
        vec4 s = fma(vec4(changes.x), b, cells.quads[i] * gates.y), t = fma(vec4(changes.y), b, cells.quads[SHARE_QUADS + i] * gates.y);
        sums = fma(vec4(s.z, s.w, t.z, t.w), vec4(c.z, c.w, c.z, c.w), fma(vec4(s.x, s.y, t.x, t.y), vec4(c.x, c.y, c.x, c.y), sums));
        cells.quads[i] = s;
        cells.quads[SHARE_QUADS + i] = t;
    }
    group.parts[row * MAMBA_THREADS + thread_index] = vec2(sums.x + sums.y, sums.z + sums.w);
}

// A thread takes two values of one row.
void store_results(int first_row, uint count, float skip) {
    uint row = thread_index / (MAMBA_VALUES / 2u), pair = thread_index % (MAMBA_VALUES / 2u);
    if (row >= count) return;
    vec2 sum = vec2(0.0f);
    UNROLL for (uint i = 0u; i < SHARES; i++) sum += group.parts[thread_index * SHARES + i];
    store_vec2(mixed_row(args.mixed, group_id.y, first_row + int(row)), group_id.x * (MAMBA_VALUES / 2u) + pair,
               fma(vec2(skip), staged_pair(row, pair), sum));
}

void run() {
    Span span = load_span(args.spans, group_id.y);
    int start = -int(span.unfolded_count), end = int(span.row_count), next_store = int(snapshot_rows(args.spans, span, 0u));
    uint snapshot = 0u;
    float skip = load_float(args.skip, (group_id.x * MAMBA_VALUES + 2u * thread_index % MAMBA_VALUES) / HEAD_SIZE);
    Cells cells;
    UNROLL for (uint i = 0u; i < 2u * SHARE_QUADS; i++)
        cells.quads[i] = span.first_position > 0u ? load_vec4(span.state + Address(args.state_offset), cell_quad(i)) : vec4(0.0f);

    // The first round only fetches.
    vec4 fetched[FETCHED];
    NO_UNROLL for (int first = start - int(BATCH); first < end; first += int(BATCH)) {
        uint count = first < start ? 0u : min(BATCH, uint(end - first));
        UNROLL for (uint i = 0u; i < FETCHED; i++) {
            uint at = i * MAMBA_THREADS + thread_index;
            int row = first + int(BATCH + at / ROW_QUADS);
            if (at < count * ROW_QUADS) group.rows[at] = fetched[i];
            if (at < BATCH * ROW_QUADS && row < end)
                fetched[i] = load_vec4(mixed_row(args.mixed, group_id.y, int(span.first_row) + min(row, end - 1)), source_of(at % ROW_QUADS));
        }
        group_barrier();
        NO_UNROLL for (uint row = 0u; row < count; row++) {
            advance(cells, row);
            while (snapshot <= span.snapshot_count && first + int(row) + 1 == next_store) {
                Address to = snapshot_state(args.spans, span, snapshot) + Address(args.state_offset);
                UNROLL for (uint i = 0u; i < 2u * SHARE_QUADS; i++) store_vec4(to, cell_quad(i), cells.quads[i]);
                snapshot++;
                next_store = int(snapshot_rows(args.spans, span, snapshot));
            }
        }
        group_barrier();
        store_results(int(span.first_row) + first, count, skip);
        group_barrier();
    }
}

KERNEL_END
