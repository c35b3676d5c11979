// Reads the step's tables, which have the layouts of the host's DeviceRow, DeviceSpan and InlineSnapshot.
struct Row {
    uint position, span;
    int rotation_offset, down, across;
};

struct Span {
    Address pages, state, journal, window_pages, snapshots;
    uint first_row, row_count, first_position, tentative_count, unfolded_count, first_window_page, snapshot_count;
};

Row load_row(Address rows, uint index) {
    Row row;
    row.position = load_uint(rows, 8u * index + 1u);
    row.span = load_uint(rows, 8u * index + 2u);
    row.rotation_offset = load_int(rows, 8u * index + 4u);
    row.down = load_int(rows, 8u * index + 5u);
    row.across = load_int(rows, 8u * index + 6u);
    return row;
}

uint load_rows_after(Address rows, uint index) {
    return load_uint(rows, 8u * index + 7u);
}

#define NO_SAMPLE 0xffffffffu

uint load_row_sample(Address rows, uint index) {
    return load_uint(rows, 8u * index + 3u);
}

Span load_span(Address spans, uint index) {
    Address at = spans + Address(index * 72u);
    Span span;
    span.pages = load_address(at, 0u);
    span.state = load_address(at, 1u);
    span.first_row = load_uint(at, 4u);
    span.row_count = load_uint(at, 5u);
    span.first_position = load_uint(at, 6u);
    span.tentative_count = load_uint(at, 8u);
    span.unfolded_count = load_uint(at, 9u);
    span.journal = load_address(at, 5u);
    span.window_pages = load_address(at, 6u);
    span.first_window_page = load_uint(at, 14u);
    span.snapshot_count = load_uint(at, 15u);
    span.snapshots = load_address(at, 8u);
    return span;
}

void store_span(Address spans, uint index, Span span) {
    Address at = spans + Address(index * 72u);
    store_address(at, 0u, span.pages);
    store_address(at, 1u, span.state);
    store_uvec2(at, 2u, uvec2(span.first_row, span.row_count));
    store_uvec2(at, 3u, uvec2(span.first_position, 0u));
    store_uvec2(at, 4u, uvec2(span.tentative_count, span.unfolded_count));
    store_address(at, 5u, span.journal);
    store_address(at, 6u, span.window_pages);
    store_uvec2(at, 7u, uvec2(span.first_window_page, span.snapshot_count));
    store_address(at, 8u, span.snapshots);
}

// A span's snapshots are numbered from 0, and after them comes its own state, which stops before the tentative rows.
// The spans' table stands in for the snapshots there, so that the address is always valid.
uint snapshot_rows(Address spans, Span span, uint index) {
    uint rows = load_uint(index < span.snapshot_count ? span.snapshots + Address(16u * index) : spans, 0u);
    return index < span.snapshot_count ? rows : span.row_count - span.tentative_count;
}

Address snapshot_state(Address spans, Span span, uint index) {
    Address state = load_address(index < span.snapshot_count ? span.snapshots + Address(16u * index) : spans, 1u);
    return index < span.snapshot_count ? state : span.state;
}
