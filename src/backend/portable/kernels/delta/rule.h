// The delta rule's arithmetic. The kernels for short and for long spans both use it, and so give the same bits.
// Include this inside the kernel. Rows count from the span's first, and a part is 0, 1 or 2 for q, k or v.
#include "backend/portable/kernels/teams.h"

uint qkv_head_of(uint head, uint part) {
    uint key_head = TILED_HEADS != 0u ? head % KEY_HEADS : head / (VALUE_HEADS / KEY_HEADS);
    return part * KEY_HEADS + (part == 2u ? head : key_head);
}

Address qkv_row(Address rows, Span span, uint row) {
    return rows + Address(span.first_row + row) * Address(DELTA_QKV_BYTES(KEY_HEADS, VALUE_HEADS));
}

Address matrix_of(Address state, uint head) {
    return state + Address(args.state_offset + head * DELTA_HEAD_STATE_BYTES);
}

Address history_of(Address state, uint head, uint row, uint part) {
    return matrix_of(state, head) + Address(DELTA_MATRIX_BYTES + (3u * row + part) * 4u * DELTA_HEAD);
}

Address journal_row(Span span, int row) {
    uint slot = uint(int(span.first_position) + row) % DELTA_RING;
    return span.journal + Address(args.journal_offset + slot * DELTA_JOURNAL_ROW_BYTES(KEY_HEADS, VALUE_HEADS));
}

Address journal_gates(Span span, int row, uint head) {
    return journal_row(span, row) + Address(DELTA_QKV_BYTES(KEY_HEADS, VALUE_HEADS) + 8u * head);
}

// The thread's four channels of a row. The unfolded rows before the span are in the journal, and those before them in
// the history.
vec4 raw_quad(Span span, int row, uint head, uint part) {
    Address from = (row >= 0 ? qkv_row(args.qkv, span, uint(row)) : journal_row(span, row)) + Address(qkv_head_of(head, part) * 4u * DELTA_HEAD);
    if (row < -int(span.unfolded_count)) from = history_of(span.state, head, uint(row + int(span.unfolded_count + DELTA_HISTORY)), part);
    vec4 raw = load_vec4(from, thread_index % TEAM);
    return row >= 0 || span.first_position > 0u ? raw : vec4(0.0f);
}

vec2 raw_gates(Span span, int row, uint head) {
    Address offset = Address(4u * ((span.first_row + uint(max(row, 0))) * VALUE_HEADS + head));
    return vec2(load_float(row >= 0 ? args.a + offset : journal_gates(span, row, head), 0u),
                load_float(row >= 0 ? args.b + offset : journal_gates(span, row, head) + Address(4), 0u));
}

// What the convolution reads for the thread's four channels: `raw` by row, and `taps` by channel.
struct Window {
    vec4 raw[DELTA_HISTORY + 1u], taps[4];
};

Window load_window(Span span, int row, uint head, uint part) {
    Window window;
    UNROLL for (uint i = 0u; i <= DELTA_HISTORY; i++) window.raw[i] = raw_quad(span, row + int(i) - int(DELTA_HISTORY), head, part);
    UNROLL for (uint i = 0u; i < 4u; i++)
        window.taps[i] = load_vec4(args.convolution, qkv_head_of(head, part) * DELTA_HEAD + thread_index % TEAM * 4u + i);
    return window;
}

// The convolution and SiLU.
vec4 convolve(Window window) {
    vec4 x;
    UNROLL for (uint i = 0u; i < 4u; i++) {
        vec4 taps = window.taps[i];
        x[i] = fma(taps.w, window.raw[3][i], fma(taps.z, window.raw[2][i], fma(taps.y, window.raw[1][i], taps.x * window.raw[0][i])));
    }
    return x * sigmoid(x);
}

// Of a query or a key, by the whole workgroup.
vec4 norm_part(vec4 x, uint part) {
    return x * (inverse_sqrt(team_squares(x) + 1e-6f) * (part == 0u ? 0.088388347648f : 1.0f));
}

vec2 load_decay(uint head) {
    return vec2(load_float(args.decay_rate, head), load_float(args.decay_bias, head));
}

// The state's decay, and the strength of the update.
vec2 gates_of(vec2 raw, vec2 rate_and_bias) {
    return vec2(exp(rate_and_bias.x * softplus(raw.x + rate_and_bias.y)), sigmoid(vec4(raw.y)).x);
}

// The value heads of one key head all write the same queries and keys, so only one of them does.
void write_journal(Span span, uint row, uint head) {
    bool is_first = TILED_HEADS != 0u ? head < KEY_HEADS : head % (VALUE_HEADS / KEY_HEADS) == 0u;
    UNROLL for (uint part = 0u; part < 3u; part++) {
        if (part == 2u || is_first)
            store_vec4(journal_row(span, int(row)), qkv_head_of(head, part) * TEAM + thread_index % TEAM, raw_quad(span, int(row), head, part));
    }
    if (thread_index % TEAM == 0u) store_vec2(journal_gates(span, int(row), head), 0u, raw_gates(span, int(row), head));
}

vec4 load_z(Span span, uint row, uint head) {
    return load_vec4(args.z, ((span.first_row + row) * VALUE_HEADS + head) * TEAM + thread_index % TEAM);
}

vec4 load_norm_weight() {
    return args.norm_weight != Address(0) ? load_vec4(args.norm_weight, thread_index % TEAM) : vec4(1.0f);
}

// The gated norm, by the whole workgroup.
void finish_row(Span span, uint row, uint head, vec4 x, vec4 weight, vec4 z, bool stores) {
    float factor = inverse_sqrt(team_squares(x) / float(DELTA_HEAD) + args.epsilon);
    if (args.norm_weight != Address(0)) x = x * factor * weight;
    uint records = CEIL_DIV(VALUE_HEADS * DELTA_HEAD, RECORD_COLUMNS);
    if (stores) store_operand4(args.results, records, span.first_row + row, head * DELTA_HEAD + thread_index % TEAM * 4u, x * (GATES_BY_SIGMOID != 0u ? sigmoid(z) : z * sigmoid(z)));
}
