// Attention within spans with plain FMA. A score is one chain over the dimensions, and a sum is one over the keys.
#include "backend/portable/kernels/prelude.h"

#include "backend/portable/kernels/encoder/span_shape.h"

KERNEL_BEGIN(SpanAttentionArguments, Shared)

// Each thread has its own.
Address own_queries[ROUNDS];
vec4 sums[2u * ROUNDS * PARTS];
vec4 octets[2u * ROUNDS];
float factors[ROUNDS];

void begin_tile(Address queries, uint first_query, uint last_row) {
    UNROLL for (uint turn = 0u; turn < ROUNDS; turn++)
        own_queries[turn] = queries + Address(min(first_query + OWN_QUERY(turn), last_row) * 16u * OCTETS);
    UNROLL for (uint i = 0u; i < 2u * ROUNDS * PARTS; i++) sums[i] = vec4(0.0f);
}

void score_batch() {
    UNROLL for (uint i = 0u; i < 2u * ROUNDS; i++) octets[i] = vec4(0.0f);
    NO_UNROLL for (uint octet = 0u; octet < CEIL_DIV(HEAD_SIZE, 8u); octet++) {
        uvec4 queries[ROUNDS];
        UNROLL for (uint turn = 0u; turn < ROUNDS; turn++) queries[turn] = load_uvec4(own_queries[turn], octet);
        UNROLL for (uint side = 0u; side < 2u; side++) {
            uvec4 keys[4];
            UNROLL for (uint key = 0u; key < 4u; key++) keys[key] = group.vectors[(lane % 4u * 8u + 4u * side + key) * VECTOR_STRIDE + octet];
            UNROLL for (uint i = 0u; i < 8u; i++) {
                vec4 terms;
                UNROLL for (uint key = 0u; key < 4u; key++) terms[key] = float(halves_from_bits(keys[key][i / 2u])[i % 2u]);
                UNROLL for (uint turn = 0u; turn < ROUNDS; turn++)
                    octets[2u * turn + side] = fma(vec4(float(halves_from_bits(queries[turn][i / 2u])[i % 2u])), terms, octets[2u * turn + side]);
            }
        }
    }
}

void rescale_sums() {
    UNROLL for (uint i = 0u; i < 2u * ROUNDS * PARTS; i++) sums[i] *= factors[i / 2u % ROUNDS];
    subgroup_barrier();
}

void accumulate_batch() {
    NO_UNROLL for (uint first = 0u; first < KEYS; first += 2u) {
        vec2 weights[ROUNDS];
        UNROLL for (uint turn = 0u; turn < ROUNDS; turn++)
            weights[turn] = vec2(halves_from_bits(group.weights[OWN_QUERY(turn) * WEIGHT_STRIDE + first / 8u][first / 2u % 4u]));
        UNROLL for (uint i = 0u; i < 2u * PARTS; i++) {
            uint key = i / PARTS, part = i % PARTS;
            uvec4 value = group.vectors[(KEYS + first + key) * VECTOR_STRIDE + min(4u * part + lane % 4u, OCTETS - 1u)];
            vec4 low = vec4_from_halves(value.x, value.y), high = vec4_from_halves(value.z, value.w);
            UNROLL for (uint turn = 0u; turn < ROUNDS; turn++) {
                uint at = 2u * (part * ROUNDS + turn);
                sums[at] = fma(vec4(weights[turn][key]), low, sums[at]);
                sums[at + 1u] = fma(vec4(weights[turn][key]), high, sums[at + 1u]);
            }
        }
    }
}

void take_sums(uint part) {
    UNROLL for (uint i = 0u; i < 2u * ROUNDS; i++) octets[i] = sums[2u * ROUNDS * min(part, PARTS - 1u) + i];
}

#include "backend/portable/kernels/encoder/span_loop.h"
KERNEL_END
