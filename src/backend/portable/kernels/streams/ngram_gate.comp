// Adds the gated value to a stream, and leaves the convolution's input in place of its key. A workgroup takes one stream
// of one row.
#include "backend/portable/kernels/prelude.h"

#include "backend/portable/kernels/streams/shape.h"

KERNEL_BEGIN(NgramArguments, Shared)
#include "backend/portable/kernels/streams/common.h"

void run() {
    uint row = group_id.x, quads = args.width / 4u, first = group_id.y * quads;
    Address keys = row_at(args.keys, row, STREAMS * args.width), streams = row_at(args.streams, row, STREAMS * args.width);
    Address values = row_at(args.value, row, args.width);
    vec4 sums = vec4(0.0f);
    for (uint quad = first + thread_index; quad < first + quads; quad += THREADS) {
        vec4 key = load_vec4(keys, quad), query = load_vec4(streams, quad), value = load_vec4(values, quad - first);
        vec4 matches = key * load_vec4(args.key_weight, quad) * (query * load_vec4(args.query_weight, quad));
        sums += vec4(sum_of(key * key), sum_of(query * query), sum_of(value * value), sum_of(matches));
    }
    sums = group_sums(sums);
    float width = float(args.width);
    float match = sums.w * inverse_sqrt(sums.x / width + args.key_epsilon) * inverse_sqrt(sums.y / width + args.query_epsilon) * inverse_sqrt(width);
    float root = sqrt(max(abs(match), 1e-6f));
    float gate = logistic(vec4(match > 0.0f ? root : match < 0.0f ? -root : 0.0f)).x;
    float scale = gate * inverse_sqrt(sums.z * gate * gate / width + args.convolution_epsilon);
    for (uint quad = first + thread_index; quad < first + quads; quad += THREADS) {
        vec4 value = load_vec4(values, quad - first);
        store_vec4(streams, quad, fma(value, vec4(gate), load_vec4(streams, quad)));
        store_vec4(keys, quad, value * load_vec4(args.convolution_weight, quad) * scale);
    }
}

KERNEL_END
