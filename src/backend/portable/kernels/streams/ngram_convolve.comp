// Adds the SiLU of the dilated convolution to the streams. A thread takes four channels.
#include "backend/portable/kernels/prelude.h"

#include "backend/portable/kernels/streams/shape.h"

#define RING_POSITIONS 32u
#define TAPS 4u
#define DILATION 3u

KERNEL_BEGIN(NgramArguments, Shared)
#include "backend/portable/kernels/streams/common.h"

void run() {
    uint row = group_id.x, whole = STREAMS * args.width, quad = group_id.y * THREADS + thread_index;
    if (quad >= whole / 4u) return;
    Row place = load_row(args.rows, row);
    Span span = load_span(args.spans, place.span);
    vec4 taps[4], sum = vec4(0.0f);
    UNROLL for (uint i = 0u; i < 4u; i++) taps[i] = load_vec4(args.taps, 4u * quad + i);
    UNROLL for (uint tap = 0u; tap < TAPS; tap++) {
        uint back = (TAPS - 1u - tap) * DILATION;
        Address from = back <= row - span.first_row ? row_at(args.keys, row - back, whole)
                                                    : row_at(span.state + args.ring_offset, (place.position - back) % RING_POSITIONS, whole);
        if (back <= place.position) sum = fma(load_vec4(from, quad), vec4(taps[0][tap], taps[1][tap], taps[2][tap], taps[3][tap]), sum);
    }
    Address streams = row_at(args.streams, row, whole);
    store_vec4(streams, quad, load_vec4(streams, quad) + sum * logistic(sum));
}

KERNEL_END
