// Norms and rotates heads, and stores them among the prepared queries or in a page. A team takes one head of one row.
#include "backend/portable/kernels/prelude.h"

#include "backend/portable/kernels/attention/arguments.h"
#include "backend/portable/kernels/spans.h"

CONSTANT(0, HEAD_SIZE, 256u);
CONSTANT(1, KV_BITS, 16u);
DERIVED uint TEAM = HEAD_SIZE / 4u;

#include "backend/portable/kernels/attention/pages.h"
#include "backend/portable/kernels/attention/rotation.h"

struct Shared {
    vec4 quads[THREADS];
    float partials[SUBGROUPS];
};

KERNEL_BEGIN(AttentionPrepareArguments, Shared)
#include "backend/portable/kernels/attention/hadamard.h"
#include "backend/portable/kernels/teams.h"

vec4 rotate(vec4 x, uint pair_count, Row row) {
    group.quads[thread_index] = x;
    group_barrier();
    bool adjacent = (args.flags & ATTENTION_ADJACENT_PAIRS) != 0u;
    UNROLL for (uint i = 0u; i < 4u; i++) {
        uint dimension = thread_index % TEAM * 4u + i;
        if (dimension < 2u * pair_count) {
            Pairing pairing = pairing_of(dimension, pair_count, adjacent);
            float other = group.quads[thread_index / TEAM * TEAM + pairing.partner / 4u][pairing.partner % 4u];
            float position = rotated_position(row, args.flags, pairing.pair, pair_count);
            vec2 rotation = cosine_and_sine(position * load_float(args.frequencies, pairing.pair)) * args.magnitude;
            x[i] = fma(x[i], rotation.x, (pairing.is_second ? other : -other) * rotation.y);
        }
    }
    return x;
}

// As kv_nearest_code, or for q8 the level plus 128.
uint nearest_code(float scaled) {
    if (KV_BITS == 8u) return uint(clamp(floor(scaled + 0.5f), -127.0f, 127.0f) + 128.0f);
    uint code = scaled < 0.0f ? 8u : 0u;
    UNROLL for (uint i = 0u; i < 7u; i++) code += 2.0f * abs(scaled) > turbo4_level(i) + turbo4_level(i + 1u) ? 1u : 0u;
    return code;
}

float scale_of(vec4 x) {
    float scale = KV_BITS == 8u ? team_combine(max(max(abs(x.x), abs(x.y)), max(abs(x.z), abs(x.w))), true) / 127.0f
                                : sqrt(team_squares(x) / float(HEAD_SIZE)) / 46.5f;
    // The least normal f16 is the floor, since a device may flush what is smaller.
    return clamp(scale, 6.103515625e-5f, 512.0f);
}

void store_codes(Address block, uint key, vec4 x, float scale) {
    uint quad = thread_index % TEAM, octet = quad / 2u, stored_scale = bits_from_floats(scale, 0.0f);
    if (quad == 0u) store_ushort(block + Address(PAGE_KEYS * VECTOR_BYTES), key, stored_scale);
    x = x / float(halves_from_bits(stored_scale).x);
    uvec4 codes = uvec4(nearest_code(x.x), nearest_code(x.y), nearest_code(x.z), nearest_code(x.w));
    Address chunk = block + Address(key * VECTOR_BYTES + octet % VECTOR_CHUNKS * 16u);
    uint place = octet / VECTOR_CHUNKS * 2u + quad % 2u;
    if (KV_BITS == 8u)
        store_uint(chunk, place, codes.x | codes.z << 8 | codes.y << 16 | codes.w << 24);
    else
        store_ushort(chunk, place, codes.x | codes.y << 4 | codes.z << 8 | codes.w << 12);
}

void run() {
    uint index = group_id.x * (THREADS / TEAM) + thread_index / TEAM, quad = thread_index % TEAM;
    uint query_heads = args.kv_heads * args.group_size, head = min(index, args.head_count - 1u);
    bool is_query = head < query_heads, is_value = head >= query_heads + args.kv_heads;
    if (!is_query) head -= query_heads + (is_value ? args.kv_heads : 0u);
    Row row = load_row(args.rows, group_id.y);

    uint place = is_query ? (group_id.y * query_heads + head) * ((args.flags & ATTENTION_GATED) != 0u ? 2u : 1u) : group_id.y * args.kv_heads + head;
    vec4 x = load_vec4(is_query ? args.queries : is_value ? args.values : args.keys, place * TEAM + quad);
    Address weights = is_query ? args.query_norm : is_value ? args.value_norm : args.key_norm;
    Address block = key_block(load_span(args.spans, row.span), args.flags, args.layer_offset, is_query ? 0u : head, row.position);
    float epsilon = is_query ? args.query_epsilon : is_value ? args.value_epsilon : args.key_epsilon;
    float factor = inverse_sqrt(team_squares(x) / float(HEAD_SIZE) + epsilon);
    if (weights != Address(0)) x = x * factor * load_vec4(weights, quad);
    x = rotate(x, is_value ? 0u : args.pair_count, row);
    float scale = 1.0f;
    if (KV_BITS != 16u) {
        x = hadamard(flip_signs(x, is_value));
        scale = scale_of(x);
    }

    if (index >= args.head_count) return;
    if (is_value) block += Address(BLOCK_BYTES);
    uvec2 halves = uvec2(bits_from_floats(x.x, x.y), bits_from_floats(x.z, x.w));
    if (is_query) {
        uint line = head / args.group_size * args.query_lines + group_id.y * args.group_size + head % args.group_size;
        store_uvec2(args.prepared, line * TEAM + quad, halves);
    } else if (KV_BITS == 16u) {
        store_uvec2(block, row.position % PAGE_KEYS * TEAM + quad, halves);
    } else {
        store_codes(block, row.position % PAGE_KEYS, x, scale);
    }
}

KERNEL_END
