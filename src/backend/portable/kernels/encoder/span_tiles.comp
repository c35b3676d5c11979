// Attention within spans on a matrix unit. A subgroup holds TILE_M queries and their sums. The device does not say which
// lane has which element of a tile, so whatever lanes need of one passes through the query's row of scores.
#define USES_TILES
#include "backend/portable/kernels/prelude.h"

#include "backend/portable/kernels/encoder/span_shape.h"

CONSTANT(2, RUN_KEYS, 32u); // that are scored side by side; a software device compiles fewer much sooner

DERIVED uint RUN_TILES = CEIL_DIV(RUN_KEYS, TILE_N);
DERIVED uint STEPS = 8u * OCTETS / TILE_K;
DERIVED uint KEY_TILES = KEYS / TILE_N;
DERIVED uint SUM_TILES = 8u * OCTETS / TILE_N;

KERNEL_BEGIN(SpanAttentionArguments, Shared)

// Each thread has its own.
TileA held[STEPS];
TileC sums[SUM_TILES];
vec4 octets[2u * ROUNDS];
float factors[ROUNDS];

uint first_score(uint tile) {
    return subgroup * TILE_M * SCORE_STRIDE + tile * TILE_N / 4u;
}

uint own_score(uint quad) {
    return OWN_QUERY(quad / 2u) * SCORE_STRIDE + lane % 4u * 2u + quad % 2u;
}

void read_octets() {
    subgroup_barrier();
    UNROLL for (uint i = 0u; i < 2u * ROUNDS; i++) octets[i] = group.scores[own_score(i)];
}

void begin_tile(Address queries, uint first_query, uint last_row) {
    UNROLL for (uint k = 0u; k < STEPS; k++)
        tile_load_shared(held[k], group.vectors, subgroup * TILE_M * VECTOR_STRIDE + k * TILE_K / 8u, VECTOR_STRIDE, BY_ROWS);
    UNROLL for (uint n = 0u; n < SUM_TILES; n++) sums[n] = tile_zero();
}

void score_batch() {
    NO_UNROLL for (uint first = 0u; first < KEY_TILES; first += RUN_TILES) {
        TileC scores[RUN_TILES];
        UNROLL for (uint n = 0u; n < RUN_TILES; n++) scores[n] = tile_zero();
        UNROLL for (uint k = 0u; k < STEPS; k++) {
            UNROLL for (uint n = 0u; n < RUN_TILES; n++) {
                TileB b;
                tile_load_shared(b, group.vectors, (first + n) * TILE_N * VECTOR_STRIDE + k * TILE_K / 8u, VECTOR_STRIDE, BY_COLUMNS);
                tile_multiply_add(scores[n], held[k], b);
            }
        }
        UNROLL for (uint n = 0u; n < RUN_TILES; n++) tile_store_shared(scores[n], group.scores, first_score(first + n), SCORE_STRIDE, BY_ROWS);
    }
    read_octets();
}

void rescale_sums() {
    bool moved = false;
    UNROLL for (uint turn = 0u; turn < ROUNDS; turn++) {
        if (factors[turn] != 1.0f) moved = true;
    }
    moved = subgroup_any(moved);
    if (moved) {
        UNROLL for (uint i = 0u; i < 2u * ROUNDS; i++) group.scores[own_score(i)] = vec4(factors[i / 2u]);
    }
    subgroup_barrier();
    if (!moved) return;
    TileC spread;
    tile_load_shared(spread, group.scores, first_score(0u), SCORE_STRIDE, BY_ROWS);
    UNROLL for (uint i = 0u; i < tile_length(spread); i++) {
        UNROLL for (uint n = 0u; n < SUM_TILES; n++) tile_element(sums[n], i) *= tile_element(spread, i);
    }
}

void accumulate_batch() {
    NO_UNROLL for (uint key = 0u; key < KEYS; key += TILE_K) {
        TileA a;
        tile_load_shared(a, group.weights, subgroup * TILE_M * WEIGHT_STRIDE + key / 8u, WEIGHT_STRIDE, BY_ROWS);
        UNROLL for (uint n = 0u; n < SUM_TILES; n++) {
            TileB b;
            tile_load_shared(b, group.vectors, (KEYS + key) * VECTOR_STRIDE + n * TILE_N / 8u, VECTOR_STRIDE, BY_ROWS);
            tile_multiply_add(sums[n], a, b);
        }
    }
}

// A part of a head is as wide as a row of scores. The last may be only half there.
void take_sums(uint part) {
    subgroup_barrier();
    UNROLL for (uint n = 0u; n < KEY_TILES; n++)
        tile_store_shared(sums[min(part * KEY_TILES + n, SUM_TILES - 1u)], group.scores, first_score(n), SCORE_STRIDE, BY_ROWS);
    read_octets();
}

#include "backend/portable/kernels/encoder/span_loop.h"
KERNEL_END
