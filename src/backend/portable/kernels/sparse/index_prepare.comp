// A workgroup takes a row. Its first team makes the key of the block that the row completes, and the row's slot for the
// rings. The next four norm and rotate the queries.
#include "backend/portable/kernels/prelude.h"

#include "backend/portable/kernels/sparse/arguments.h"
#include "backend/portable/kernels/spans.h"

#include "backend/portable/kernels/attention/rotation.h"

#define RING_POSITIONS 32u

CONSTANT(0, HAS_QUERIES, 1u);
DERIVED uint TEAM = INDEX_QUADS;

struct Shared {
    vec4 quads[THREADS];
    float partials[SUBGROUPS];
};

KERNEL_BEGIN(IndexArguments, Shared)
#include "backend/portable/kernels/teams.h"

Address ring_slot(Span span, uint position) {
    return span.state + Address(args.ring_offset + position % RING_POSITIONS * INDEX_SLOT_QUADS * 16u);
}

vec4 mean_key(Span span, uint row, uint position) {
    vec4 sum = vec4(0.0f);
    UNROLL for (uint i = 0u; i < BLOCK_KEYS; i++) {
        uint back = BLOCK_KEYS - 1u - i;
        Address raw = back <= row - span.first_row ? args.keys + Address((row - back) * INDEX_QUADS * 16u) : ring_slot(span, position - back);
        sum = fma(load_vec4(raw, thread_index % TEAM), vec4(1.0f / float(BLOCK_KEYS)), sum);
    }
    return sum;
}

Row first_of_block(Span span, uint row, uint position) {
    bool is_in_span = BLOCK_KEYS - 1u <= row - span.first_row;
    Row first = load_row(args.rows, is_in_span ? row - (BLOCK_KEYS - 1u) : row);
    uvec4 kept = load_uvec4(ring_slot(span, position - (BLOCK_KEYS - 1u)), INDEX_QUADS);
    if (is_in_span) return first;
    first.position = kept.x;
    first.rotation_offset = 0;
    first.down = int(kept.y);
    first.across = int(kept.z);
    return first;
}

vec4 rotate(vec4 x, Row place) {
    group.quads[thread_index] = x;
    group_barrier();
    UNROLL for (uint i = 0u; i < 4u; i++) {
        uint dimension = thread_index % TEAM * 4u + i;
        if (dimension < 2u * args.pair_count) {
            Pairing pairing = pairing_of(dimension, args.pair_count, false);
            float other = group.quads[thread_index / TEAM * TEAM + pairing.partner / 4u][pairing.partner % 4u];
            float position = rotated_position(place, args.flags, pairing.pair, args.pair_count);
            vec2 rotation = cosine_and_sine(position * load_float(args.frequencies, pairing.pair)) * args.magnitude;
            x[i] = fma(x[i], rotation.x, (pairing.is_second ? other : -other) * rotation.y);
        }
    }
    return x;
}

void run() {
    uint row = group_id.x, team = thread_index / TEAM, quad = thread_index % TEAM;
    Row own = load_row(args.rows, row), place = own;
    Span span = load_span(args.spans, own.span);
    bool is_query = HAS_QUERIES != 0u && team >= 1u && team <= INDEX_QUERY_HEADS;
    bool is_key = team == 0u && (own.position + 1u) % BLOCK_KEYS == 0u;
    uint query_quad = (row * INDEX_QUERY_HEADS + team - 1u) * INDEX_QUADS + quad;
    vec4 x = vec4(0.0f);
    if (is_query) x = load_vec4(args.queries, query_quad);
    if (is_key) {
        x = mean_key(span, row, own.position);
        place = first_of_block(span, row, own.position);
    }
    float factor = inverse_sqrt(team_squares(x) / float(4u * INDEX_QUADS) + (is_query ? args.query_epsilon : args.key_epsilon));
    x = rotate(x * factor * load_vec4(is_query ? args.query_norm : args.key_norm, quad), place);

    if (is_query) store_vec4(args.queries, query_quad, x);
    Address keys = load_address(span.pages, own.position / PAGE_KEYS) + Address(args.page_offset);
    uint octet = quad / 2u * (PAGE_KEYS / BLOCK_KEYS) + own.position % PAGE_KEYS / BLOCK_KEYS;
    if (is_key) store_uvec2(keys, 2u * octet + quad % 2u, uvec2(bits_from_floats(x.x, x.y), bits_from_floats(x.z, x.w)));
    if (team != 0u) return;
    store_vec4(args.slots, row * INDEX_SLOT_QUADS + quad, load_vec4(args.keys, row * INDEX_QUADS + quad));
    if (quad == 0u)
        store_uvec4(args.slots, row * INDEX_SLOT_QUADS + INDEX_QUADS, uvec4(uint(int(own.position) + own.rotation_offset), uint(own.down), uint(own.across), 0u));
}

KERNEL_END
