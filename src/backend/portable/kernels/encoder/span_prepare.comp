// Norms and rotates the heads of a row, for attention within spans. A workgroup takes a row, and four lanes a head.
#include "backend/portable/kernels/prelude.h"

#include "backend/portable/kernels/attention/arguments.h"
#include "backend/portable/kernels/encoder/arguments.h"
#include "backend/portable/kernels/spans.h"

#include "backend/portable/kernels/attention/rotation.h"

CONSTANT(0, HEAD_SIZE, 72u); // a multiple of 4
DERIVED uint QUADS = 2u * SPAN_OCTETS(HEAD_SIZE);

struct Shared {
    vec2 rotations[HEAD_SIZE / 2u];
};

KERNEL_BEGIN(AttentionPrepareArguments, Shared)

// Without a norm, `weights` is the head itself, so that its address is valid.
vec4 rotated_quad(Address head, Address weights, bool has_norm, uint pair_count, uint quad) {
    vec4 x = load_vec4(head, quad);
    if (has_norm) x *= load_vec4(weights, quad);
    bool adjacent = (args.flags & ATTENTION_ADJACENT_PAIRS) != 0u;
    UNROLL for (uint i = 0u; i < 4u; i++) {
        if (4u * quad + i < 2u * pair_count) {
            Pairing pairing = pairing_of(4u * quad + i, pair_count, adjacent);
            float other = load_float(head, pairing.partner);
            if (has_norm) other *= load_float(weights, pairing.partner);
            vec2 rotation = group.rotations[pairing.pair];
            x[i] = fma(x[i], rotation.x, (pairing.is_second ? other : -other) * rotation.y);
        }
    }
    return x;
}

void run() {
    Row row = load_row(args.rows, group_id.x);
    for (uint pair = thread_index; pair < args.pair_count; pair += THREADS)
        group.rotations[pair] = cosine_and_sine(rotated_position(row, args.flags, pair, args.pair_count) * load_float(args.frequencies, pair)) * args.magnitude;
    group_barrier();

    uint query_heads = args.kv_heads * args.group_size;
    NO_UNROLL for (uint first = 0u; first < args.head_count; first += THREADS / 4u) {
        uint index = first + thread_index / 4u, own = min(index, args.head_count - 1u);
        bool is_query = own < query_heads, is_value = own >= query_heads + args.kv_heads;
        uint place = is_query ? group_id.x * query_heads + own : group_id.x * args.kv_heads + (own - query_heads) % args.kv_heads;
        Address head = (is_query ? args.queries : is_value ? args.values : args.keys) + Address(place) * Address(4u * HEAD_SIZE);
        Address weights = is_query ? args.query_norm : is_value ? args.value_norm : args.key_norm;
        bool has_norm = weights != Address(0u);
        vec4 squares = vec4(0.0f);
        for (uint quad = lane % 4u; has_norm && quad < HEAD_SIZE / 4u; quad += 4u) {
            vec4 x = load_vec4(head, quad);
            squares = fma(x, x, squares);
        }
        float sum = lanes_sum((squares.x + squares.y) + (squares.z + squares.w), 4u);
        float epsilon = is_query ? args.query_epsilon : is_value ? args.value_epsilon : args.key_epsilon;
        float scale = has_norm ? inverse_sqrt(sum / float(HEAD_SIZE) + epsilon) : 1.0f;
        Address to = args.prepared + Address(own * args.query_lines + group_id.x) * Address(8u * QUADS);
        for (uint quad = lane % 4u; index < args.head_count && quad < QUADS; quad += 4u) {
            vec4 x = rotated_quad(head, has_norm ? weights : head, has_norm, is_value ? 0u : args.pair_count, min(quad, HEAD_SIZE / 4u - 1u)) * scale;
            if (quad >= HEAD_SIZE / 4u) x = vec4(0.0f);
            store_uvec2(to, quad, uvec2(bits_from_floats(x.x, x.y), bits_from_floats(x.z, x.w)));
        }
    }
}

KERNEL_END
