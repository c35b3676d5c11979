// What a row sees, and how the sums of segments merge. Include this inside a kernel that takes AttentionArguments.

// References are whole numbers, so every change of reference is an exact multiplication.
#define NO_REFERENCE -1e30f

float power_of_two(float exponent) {
    return float_from_bits(uint(max(exponent, -127.0f) + 127.0f) << 23);
}

// Advances (reference, total) over a later segment's. Returns the factors of the earlier and the later sums.
vec2 merge_weightings(INOUT(vec2) merged, vec2 later) {
    float reference = max(merged.x, later.x);
    vec2 factors = vec2(power_of_two(merged.x - reference), power_of_two(later.x - reference));
    merged = vec2(reference, merged.y * factors.x + later.y * factors.y);
    return factors;
}

bool is_in_pass(Span span) {
    return span.row_count >= args.least_rows && span.row_count <= args.most_rows;
}

// From here on, rows count from the span's first.
uint first_key_of(Span span, uint row) {
    return max(span.first_position + row + 1u, args.window) - args.window;
}

uint last_key_of(Span span, uint row) {
    if ((args.flags & ATTENTION_SEES_WHOLE_IMAGES) != 0u) row += load_rows_after(args.rows, span.first_row + min(row, span.row_count - 1u));
    return span.first_position + ((args.flags & ATTENTION_SEES_AHEAD) != 0u ? span.row_count - 1u : row);
}

uint segment_of(Span span, uint key) {
    uint first = first_key_of(span, 0u);
    return SEGMENT_OF(args.window, key) - SEGMENT_OF(args.window, first);
}

uint segment_start(Span span, uint segment) {
    uint first = first_key_of(span, 0u), absolute = SEGMENT_OF(args.window, first) + segment;
    return SEGMENT_START(args.window, absolute);
}

uint running_line(Span span, uint row, uint head) {
    return (span.first_row + row) * args.kv_heads * args.group_size + head;
}

uint split_line(Span span, uint span_index, uint segment, uint row, uint head) {
    uint slot = (args.span_slots != 0u ? span_index * args.span_slots : span.first_row) + row;
    return args.first_split_line + ((segment - args.first_segment) * args.slot_count + slot) * args.kv_heads * args.group_size + head;
}

Address sums_of(uint line) {
    return args.sums + Address(line) * Address(4u * HEAD_SIZE);
}
