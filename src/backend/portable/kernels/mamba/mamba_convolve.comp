// The convolution and the gates. A thread takes one column of [x | B | C | dt] in some rows. Rows count from the span's
// first, and those that it folds in are negative. The thread with the first rows alone reads the history and the
// journal, and afterwards writes them.
#include "backend/portable/kernels/prelude.h"

#include "backend/portable/kernels/mamba/shape.h"
#include "backend/portable/kernels/softplus.h"

DERIVED uint RECORD_BYTES = 4u * (CHANNELS + (HEADS + 15u) / 16u * 16u);

struct Shared {
    uint unused;
};

KERNEL_BEGIN(MambaArguments, Shared)

Address history_row(Address state, uint row) {
    return state + Address(args.state_offset + 4u * (WIDTH * CELLS + row * CHANNELS));
}

Address journal_row(Span span, int row) {
    return span.journal + Address(args.journal_offset + uint(int(span.first_position) + row) % MAMBA_RING * RECORD_BYTES);
}

float raw(Span span, int row, uint column) {
    Address from = args.rows + Address(span.first_row + uint(max(row, 0))) * Address(INPUT_BYTES) + Address(4u * WIDTH);
    if (row < 0) from = journal_row(span, row);
    if (row < -int(span.unfolded_count)) from = history_row(span.state, uint(row + int(span.unfolded_count + MAMBA_HISTORY)));
    float value = load_float(from, column);
    return row >= 0 || span.first_position > 0u ? value : 0.0f;
}

void convolve(Span span, int first, int end, uint column) {
    vec4 taps = load_vec4(args.convolution, column);
    float bias = load_float(args.convolution_bias, column);
    vec4 x = vec4(0.0f, raw(span, first - 3, column), raw(span, first - 2, column), raw(span, first - 1, column));
    for (int row = first; row < end; row++) {
        x = vec4(x.y, x.z, x.w, raw(span, row, column));
        float sum = fma(taps.w, x.w, fma(taps.z, x.z, fma(taps.y, x.y, fma(taps.x, x.x, bias))));
        store_float(mixed_row(args.mixed, group_id.z, int(span.first_row) + row), column, sum / (1.0f + exp(min(-sum, 80.0f))));
    }
    for (uint snapshot = 0u; group_id.y == 0u && snapshot <= span.snapshot_count; snapshot++) {
        int stop = int(snapshot_rows(args.spans, span, snapshot));
        x = vec4(raw(span, stop - 3, column), raw(span, stop - 2, column), raw(span, stop - 1, column), 0.0f);
        Address state = snapshot_state(args.spans, span, snapshot);
        UNROLL for (uint i = 0u; i < MAMBA_HISTORY; i++) store_float(history_row(state, i), column, x[i]);
    }
}

void make_gates(Span span, int first, int end, uint head) {
    for (int row = first; row < end; row++) {
        float time_step = softplus(raw(span, row, CHANNELS + head) + load_float(args.step_bias, head));
        store_vec4(mixed_row(args.mixed, group_id.z, int(span.first_row) + row), CHANNELS / 4u + head,
                   vec4(time_step, exp(load_float(args.decay_rate, head) * time_step), 0.0f, 0.0f));
    }
}

void run() {
    Span span = load_span(args.spans, group_id.z);
    uint column = group_id.x * THREADS + thread_index;
    int first = group_id.y > 0u ? int(group_id.y * MAMBA_MIX_ROWS) : -int(span.unfolded_count);
    int end = int(min((group_id.y + 1u) * MAMBA_MIX_ROWS, span.row_count));
    if (column >= CHANNELS + HEADS || first >= end) return;
    if (column < CHANNELS)
        convolve(span, first, end, column);
    else
        make_gates(span, first, end, column - CHANNELS);
    for (uint row = span.row_count - span.tentative_count; group_id.y == 0u && row < span.row_count; row++)
        store_float(journal_row(span, int(row)), column, raw(span, int(row), column));
}

KERNEL_END
