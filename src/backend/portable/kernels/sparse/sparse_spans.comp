// Gives each row a span of its own for attention, whose positions count only the keys that the row sees. In it the
// journal is the row's chosen blocks, the tentative count is how many there are, and the unfolded count is the number
// of the block that is not whole yet.
#include "backend/portable/kernels/prelude.h"

#include "backend/portable/kernels/sparse/arguments.h"
#include "backend/portable/kernels/spans.h"

struct Shared {
    uint unused;
};

KERNEL_BEGIN(SparseSpanArguments, Shared)

void run() {
    uint row = group_id.x * THREADS + thread_index;
    if (row >= args.row_count) return;
    Row place = load_row(args.rows, row);
    Span span = load_span(args.spans, place.span);
    span.journal = args.blocks + Address(4u * row * args.most);
    span.unfolded_count = (place.position + 1u) / BLOCK_KEYS;
    span.tentative_count = min(span.unfolded_count, args.most);
    span.first_position = span.tentative_count * BLOCK_KEYS + (place.position + 1u) % BLOCK_KEYS - 1u;
    span.first_row = row;
    span.row_count = 1u;
    store_span(args.results, row, span);
}

KERNEL_END
