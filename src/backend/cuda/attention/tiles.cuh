// Attention to one tile of keys with mma.sync: its shared memory, its scores and its sums.
#pragma once

#include "backend/cuda/attention/codes.cuh"
#include "backend/cuda/attention/mma.cuh"
#include "backend/cuda/attention/softmax.cuh"

constexpr int WARPS = 4, THREADS = 32 * WARPS;

// Warps divide a tile's queries by 16, and those that share queries divide the values' columns. If all share them,
// they divide the keys too, and exchange scores.
template <int HEAD_SIZE, Mode MODE> struct Shape {
    static constexpr int CHUNKS = HEAD_SIZE / LINE_VALUES;
    static constexpr int QUERIES = portable_tile_queries(MODE, HEAD_SIZE);
    static constexpr int KEYS = HEAD_SIZE > 256 ? 32 : 64; // at a time; the same in both modes
    static constexpr int COLUMN_WARPS = WARPS * 16 / QUERIES, WARP_COLUMNS = HEAD_SIZE / COLUMN_WARPS;
    static constexpr bool EXCHANGES = COLUMN_WARPS == WARPS;
    static constexpr int WARP_KEYS = EXCHANGES ? KEYS / WARPS : KEYS;

    struct Tile {
        char lines[CHUNKS][KEYS * LINE_BYTES];
        __half scales[PAGE_TOKENS]; // of lossy lines
    };

    struct alignas(128) Shared {
        char queries[CHUNKS][QUERIES * LINE_BYTES];
        Tile keys, values;
        float4 scores[EXCHANGES ? KEYS / 8 : 1][32];
        int ticket;
    };
    static_assert(sizeof(Shared) <= 99 * KIB);
};

// Lines from `line_count` on become zeros: they may hold NaN, which a weight of zero would not cancel.
template <int CHUNKS, int BYTES>
__device__ __forceinline__ void start_tile(char (&tile)[CHUNKS][BYTES], const char *from, size_t chunk_stride,
                                           int line_count) {
#pragma unroll
    for (int chunk = 0; chunk < CHUNKS; chunk++) {
#pragma unroll
        for (int first = 0; first < BYTES; first += 16 * THREADS) {
            int byte = first + 16 * threadIdx.x;
            bool present = byte / LINE_BYTES < line_count;
            start_copy(tile[chunk] + byte, from + chunk * chunk_stride + (present ? byte : 0), present);
        }
    }
}

// Expands lossy lines, once they have arrived.
template <typename S>
__device__ __forceinline__ void expand_lines(typename S::Tile &tile, KvType type, int line_count) {
    if (type == KV_F16) return;
    with_codes(type, [&](auto codes) {
        char *lines = (char *)tile.lines;
#pragma unroll 2
        for (unsigned unit = threadIdx.x; unit < sizeof tile.lines / (codes.PIECES * UNIT_BYTES); unit += THREADS) {
            int line = codes.template line_of<S::KEYS>(unit);
            codes.expand(lines, unit, *(const uint4 *)(lines + codes.offset_of(unit)),
                         line < line_count ? tile.scales[line] : __half{});
        }
    });
    __syncthreads();
}

template <bool TRANSPOSED, int CHUNKS, int BYTES>
__device__ __forceinline__ void load_matrices(uint32_t (&to)[4], const char (&tile)[CHUNKS][BYTES], int line,
                                              int column) {
    uint32_t from = shared_offset(tile[column / LINE_VALUES] + swizzled_offset(line, column % LINE_VALUES * 2));
    ::load_matrices<TRANSPOSED>(to, from);
}

template <typename S>
__device__ __forceinline__ void score(float (&scores)[S::WARP_KEYS / 2], const typename S::Shared &shared,
                                      int warp_query, int warp_key) {
    unsigned lane = threadIdx.x % 32;
#pragma unroll
    for (int column = 0; column < S::CHUNKS * LINE_VALUES; column += 32) {
        uint32_t queries[2][4], keys[4];
        load_matrices<false>(queries[0], shared.queries, warp_query + lane % 16, column + lane / 16 * 8);
        load_matrices<false>(queries[1], shared.queries, warp_query + lane % 16, column + 16 + lane / 16 * 8);
#pragma unroll
        for (int key = 0; key < S::WARP_KEYS; key += 8) {
            load_matrices<false>(keys, shared.keys.lines, warp_key + key + lane % 8, column + lane / 8 * 8);
            multiply_add(scores + key / 2, queries[0], keys);
            multiply_add(scores + key / 2, queries[1], keys + 2);
        }
    }
}

// Gives a warp its queries' scores for all the keys, once the values have arrived too.
template <typename S>
__device__ __forceinline__ void score_all(float (&scores)[S::KEYS / 2], typename S::Shared &shared, int warp_query) {
    if constexpr (S::EXCHANGES) {
        int lane = threadIdx.x % 32, warp_key = threadIdx.x / 32 * S::WARP_KEYS;
        float own[S::WARP_KEYS / 2] = {};
        score<S>(own, shared, warp_query, warp_key);
#pragma unroll
        for (int i = 0; i < S::WARP_KEYS / 2; i += 4)
            shared.scores[warp_key / 8 + i / 4][lane] = {own[i], own[i + 1], own[i + 2], own[i + 3]};
        finish_copies();
#pragma unroll
        for (int i = 0; i < S::KEYS / 2; i += 4) {
            float4 four = shared.scores[i / 4][lane];
            scores[i] = four.x, scores[i + 1] = four.y, scores[i + 2] = four.z, scores[i + 3] = four.w;
        }
    } else {
        score<S>(scores, shared, warp_query, 0);
        finish_copies();
    }
}

template <typename S>
__device__ __forceinline__ void add_values(float (&sums)[S::WARP_COLUMNS / 2], const uint32_t (&weights)[S::KEYS / 4],
                                           const typename S::Shared &shared, unsigned warp_column) {
    unsigned lane = threadIdx.x % 32;
#pragma unroll
    for (int key = 0; key < S::KEYS; key += 16) {
#pragma unroll
        for (int column = 0; column < S::WARP_COLUMNS; column += 16) {
            uint32_t values[4];
            load_matrices<true>(values, shared.values.lines, key + lane % 16, warp_column + column + lane / 16 * 8);
            multiply_add(sums + column / 2, weights + key / 4, values);
            multiply_add(sums + column / 2 + 4, weights + key / 4, values + 2);
        }
    }
}
