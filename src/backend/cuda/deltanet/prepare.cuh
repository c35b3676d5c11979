// What can be known of a long span's chunks without the matrices: their keys, queries and weights.
#pragma once

#include "backend/cuda/deltanet/chunk.cuh"

// Calls body(span, first_chunk, chunk_count) for each long span, whose chunks are numbered through. By a whole warp.
template <typename Body> __device__ __forceinline__ void for_each_long_span(const DeviceStep &step, Body body) {
    int first_chunk = 0;
#pragma unroll 1
    for (int first = 0; first < step.shape.span_count; first += 32) {
        int own = first + threadIdx.x % 32;
        bool is_long = own < step.shape.span_count && step.spans[own].row_count > short_span_rows(step.shape);
#pragma unroll 1
        for (unsigned left = __ballot_sync(ALL_LANES, is_long); left; left &= left - 1) {
            DeviceSpan span = step.spans[first + __ffs(left) - 1];
            int chunk_count = CEIL_DIV(span.row_count - first_chunk_start(span), CHUNK);
            body(span, first_chunk, chunk_count);
            first_chunk += chunk_count;
        }
    }
}

constexpr int PREPARER_THREADS = 32 * GRAM_WARPS;

// A team of GRAM_WARPS takes one key head of one chunk. Each warp makes half of its keys or queries, and then the
// weights of every fourth member.
template <int BLOCK_TEAMS> struct Preparer {
    static constexpr int THREADS = PREPARER_THREADS, ROWS = 2 * CHUNK / GRAM_WARPS;
    alignas(KeyTile::LINE_BYTES) KeyTile tile;
    Gram gram;
    alignas(16) float2 gates[GRAM_WARPS][CHUNK];

    __device__ __forceinline__ static void meet_team() {
        asm volatile("barrier.sync %0, %1;" ::"r"(BLOCK_TEAMS > 1 ? 1 + threadIdx.x / THREADS : 0), "n"(THREADS)
                     : "memory");
    }

    // `chunk` counts through the step, and `start` is its first row.
    __device__ __forceinline__ void run(const DeltaJob &job, const DeviceSpan &span, int key_head, int chunk,
                                        int start) {
        int lane = threadIdx.x % 32, warp = warp_index() % GRAM_WARPS, thread = threadIdx.x % THREADS;
        int part = warp % 2 ? QUERY : KEY, first = warp / 2 * ROWS, oldest = start + first - HISTORY;
        Heads heads = job.heads(key_head, min(warp, job.ratio - 1));
        KeyMixer mixer(job.taps(heads, part));
        float decay_rate = job.decay_rate[heads.value], decay_bias = job.decay_bias[heads.value];
        wait_for_earlier_kernels();

        float4 raw[HISTORY + ROWS];
        if (oldest >= 0 && oldest + HISTORY + ROWS <= span.row_count) {
            const float4 *from = job.own_row(span, oldest, heads, part) + lane;
#pragma unroll
            for (int i = 0; i < HISTORY + ROWS; i++) raw[i] = from[i * job.row_quads()];
        } else {
            uintptr_t own = (uintptr_t)job.raw_row(span, oldest + lane, heads, part); // a lane finds each address
#pragma unroll
            for (int i = 0; i < HISTORY + ROWS; i++) raw[i] = ((const float4 *)__shfl_sync(ALL_LANES, own, i))[lane];
        }
        float2 raw_gates = job.raw_gates(span, start + lane % CHUNK, heads.value);
#pragma unroll
        for (int i = 0; i < ROWS; i++)
            tile.store(part, first + i, mixer.mix(raw[i], raw[i + 1], raw[i + 2], raw[i + 3]));
        float2 own_gates = gates_of(raw_gates, decay_rate, decay_bias);
        meet_team();

        gram.compute(tile, warp);
        uint4 *to = job.tiles[chunk * job.key_heads + key_head].pieces + thread;
#pragma unroll
        for (int i = 0; i < sizeof tile / sizeof *to; i += THREADS) to[i] = tile.pieces[i + thread];
        meet_team();

#pragma unroll 1
        for (int member = warp; member < job.ratio; member += GRAM_WARPS) {
            int head = job.heads(key_head, member).value;
            if (member != warp)
                own_gates = gates_of(job.raw_gates(span, start + lane % CHUNK, head), job.decay_rate[head],
                                     job.decay_bias[head]);
            if (lane < CHUNK) gates[warp][lane] = own_gates;
            __syncwarp();
            job.chunk_weights[chunk * job.value_heads + head].solve(gram, gates[warp]);
        }
    }
};
