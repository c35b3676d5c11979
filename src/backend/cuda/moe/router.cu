// Scoring the experts for each row, and choosing.
#include "backend/cuda/moe/moe.cuh"

#include <cuda_bf16.h>

namespace {

constexpr int ROUTER_THREADS = SLICE_SEGMENTS * 32, SEGMENT_STEPS = SEGMENT_COLUMNS / STEP_COLUMNS;
constexpr int CHOOSING_THREADS = 192;

// Two values, each as the sum of two bf16.
__device__ __forceinline__ void split_pair(float first, float second, uint32_t &larger, uint32_t &rest) {
    auto round = [](float low, float high) {
        __nv_bfloat162 pair = __floats2bfloat162_rn(low, high);
        return *(uint32_t *)&pair;
    };
    larger = round(first, second);
    rest = round(first - __uint_as_float(larger << 16), second - __uint_as_float(larger & 0xffff0000));
}

__device__ __forceinline__ void multiply_step(float4 &sums, uint4 weights, uint2 inputs) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
        "{%0, %1, %2, %3};"
        : "+f"(sums.x), "+f"(sums.y), "+f"(sums.z), "+f"(sums.w)
        : "r"(weights.x), "r"(weights.y), "r"(weights.z), "r"(weights.w), "r"(inputs.x), "r"(inputs.y));
}

template <int GROUPS> struct Partials {
    float4 scores[2][SLICE_SEGMENTS][GROUPS][32]; // tiles take the two in turn
    float squares[SLICE_SEGMENTS][GROUPS * 8];
};

// A block scores some tiles of experts for GROUPS groups of 8 rows, over one slice. Each warp keeps one segment of the
// rows in its registers, and the tiles pass by.
template <int GROUPS> struct Scorer {
    const MoeJob &job;
    Partials<GROUPS> &partials;
    int warp = warp_index(), lane = threadIdx.x % 32;
    int first_row = blockIdx.x * GROUPS * 8, slice = blockIdx.y, segment = slice * SLICE_SEGMENTS + warp;
    int summed_row = first_row + warp * 8 + lane % 4 * 2; // and the next are those whose scores this lane stores
    float *scores =
        job.scratch.scores + ((size_t)summed_row * job.score_slices + slice) * job.router_stride + lane / 4 * 2;
    uint2 inputs[GROUPS][SEGMENT_STEPS][2]; // the larger parts, and the rest

    // A warp that is past the last column multiplies the last segment by zeros.
    __device__ __forceinline__ const RouterBlock &block_of(int tile) const {
        return job.router[min(segment, (job.width - 1) / SEGMENT_COLUMNS) * (job.router_stride / TILE_OUTPUTS) + tile];
    }

    __device__ __forceinline__ void load_weights(int tile, uint4 (&weights)[SEGMENT_STEPS][2]) const {
#pragma unroll
        for (int i = 0; i < 2 * SEGMENT_STEPS; i++)
            weights[i / 2][i % 2] = __ldg((const uint4 *)block_of(tile).halves[i / 2][i % 2][lane]);
    }

    __device__ __forceinline__ int quad_of(int step) const {
        return (segment * SEGMENT_STEPS + step) * 4 + lane % 4;
    }

    __device__ __forceinline__ void load_norm(float4 (&norm)[SEGMENT_STEPS]) const {
#pragma unroll
        for (int step = 0; step < SEGMENT_STEPS; step++) {
            const float4 *weight = (const float4 *)job.router_norm.weight;
            norm[step] = weight && 4 * quad_of(step) < job.width ? __ldg(weight + quad_of(step)) : float4{1, 1, 1, 1};
        }
    }

    // It waits for the earlier kernels, once it has worked out its addresses. No load is under a condition of its own,
    // so that all are in flight together.
    __device__ __forceinline__ void load_inputs(const float4 (&norm)[SEGMENT_STEPS]) {
        const float4 *rows[GROUPS];
#pragma unroll
        for (int group = 0; group < GROUPS; group++) {
            size_t row = min(first_row + group * 8 + lane / 4, job.row_count - 1);
            rows[group] = (const float4 *)(job.input + row * job.width);
            asm volatile("" : "+l"(rows[group]));
        }
        wait_for_earlier_kernels();
        float4 loaded[GROUPS][SEGMENT_STEPS];
#pragma unroll
        for (int i = 0; i < GROUPS * SEGMENT_STEPS; i++)
            loaded[i / SEGMENT_STEPS][i % SEGMENT_STEPS] =
                __ldcg(rows[i / SEGMENT_STEPS] + min(quad_of(i % SEGMENT_STEPS), job.width / 4 - 1));
        if (blockIdx.x + blockIdx.y + blockIdx.z == 0) {
#pragma unroll
            for (int first = 0; first < MOE_COUNTERS; first += ROUTER_THREADS)
                if (first + threadIdx.x < MOE_COUNTERS) job.scratch.counters[first + threadIdx.x] = 0;
        }
#pragma unroll
        for (int group = 0; group < GROUPS; group++) {
            float square = 0;
#pragma unroll
            for (int step = 0; step < SEGMENT_STEPS; step++) {
                float4 x = 4 * quad_of(step) < job.width ? loaded[group][step] : float4{}, y = times(x, norm[step]);
                square += pair_square(x.x, x.y) + pair_square(x.z, x.w);
                split_pair(y.x, y.y, inputs[group][step][0].x, inputs[group][step][1].x);
                split_pair(y.z, y.w, inputs[group][step][0].y, inputs[group][step][1].y);
            }
            square += __shfl_xor_sync(~0U, square, 1);
            square += __shfl_xor_sync(~0U, square, 2);
            if (lane % 4 == 0) partials.squares[warp][group * 8 + lane / 4] = square;
        }
    }

    // The product of the two rests is too small to count.
    __device__ __forceinline__ void multiply(int tile, const uint4 (&weights)[SEGMENT_STEPS][2]) const {
        float4 sums[GROUPS] = {};
#pragma unroll
        for (int i = 0; i < 3 * SEGMENT_STEPS; i++)
#pragma unroll
            for (int group = 0; group < GROUPS; group++)
                multiply_step(sums[group], weights[i / 3][i % 3 == 0], inputs[group][i / 3][i % 3 == 1]);
#pragma unroll
        for (int group = 0; group < GROUPS; group++) partials.scores[tile % 2][warp][group][lane] = sums[group];
    }

    // A warp adds up a group.
    __device__ __forceinline__ void store_scores(int tile) const {
        float4 sums = {};
#pragma unroll
        for (const auto &of_segment : partials.scores[tile % 2]) {
            float4 four = of_segment[warp][lane];
            sums = {sums.x + four.x, sums.y + four.y, sums.z + four.z, sums.w + four.w};
        }
#pragma unroll
        for (int odd = 0; odd < 2; odd++) {
            float *to = scores + odd * job.score_slices * job.router_stride + tile * TILE_OUTPUTS;
            if (summed_row + odd < job.row_count)
                __stcg((float2 *)to, odd ? float2{sums.y, sums.w} : float2{sums.x, sums.z});
        }
    }

    __device__ __forceinline__ void store_squares(int place) const {
        float sum = 0;
#pragma unroll
        for (const auto &of_segment : partials.squares) sum += of_segment[place];
        if (first_row + place < job.row_count)
            job.scratch.squares[(first_row + place) * job.score_slices + slice] = sum;
    }

    __device__ __forceinline__ void run(int block_tiles) {
        int first_tile = blockIdx.z * block_tiles,
            end_tile = min(first_tile + block_tiles, job.router_stride / TILE_OUTPUTS);
        static_assert(sizeof(RouterBlock) == 32 * 128, "a lane asks for a line of each");
#pragma unroll 1
        for (int tile = first_tile; tile < end_tile; tile++)
            prefetch_line((const uint8_t *)&block_of(tile) + lane * 128);
        float4 norm[SEGMENT_STEPS];
        uint4 weights[SEGMENT_STEPS][2], next[SEGMENT_STEPS][2];
        load_norm(norm);
        load_weights(first_tile, next);
        asm volatile("" : "+l"(scores));
        load_inputs(norm);
#pragma unroll 1
        for (int tile = first_tile; tile < end_tile; tile++) {
            memcpy(weights, next, sizeof weights);
            if (tile + 1 < end_tile) load_weights(tile + 1, next);
            multiply(tile, weights);
            __syncthreads();
            if (warp < GROUPS) store_scores(tile);
        }
        int place = ROUTER_THREADS - 1 - threadIdx.x;
        if (first_tile == 0 && place < GROUPS * 8) store_squares(place);
    }
};

template <int GROUPS>
__global__ void __launch_bounds__(ROUTER_THREADS, GROUPS == 1 ? 2 : 1)
    router_kernel(const __grid_constant__ MoeJob job, int block_tiles) {
    extern __shared__ float4 shared[];
    let_next_kernel_start();
    Scorer<GROUPS>{job, *(Partials<GROUPS> *)shared}.run(block_tiles);
}

// The tiles are shared out so that the last round of blocks ends soonest.
template <int GROUPS> cudaError_t launch_router(const Launch *launch, const MoeJob &job) {
    constexpr int INPUT_TILES = 5; // take as long as a block's inputs
    int row_tiles = CEIL_DIV(job.row_count, GROUPS * 8), tiles = job.router_stride / TILE_OUTPUTS;
    int places = launch->multiprocessors * (GROUPS == 1 ? 2 : 1);
    int block_tiles = tiles, least = INT32_MAX;
    for (int trial = tiles; trial > 0; trial--) {
        int rounds = CEIL_DIV(row_tiles * job.score_slices * CEIL_DIV(tiles, trial), places);
        if (rounds * (trial + INPUT_TILES) < least) least = rounds * (trial + INPUT_TILES), block_tiles = trial;
    }
    Grid grid = {dim3(row_tiles, job.score_slices, CEIL_DIV(tiles, block_tiles)), ROUTER_THREADS,
                 sizeof(Partials<GROUPS>)};
    return launch_kernel<router_kernel<GROUPS>>(launch, grid, job, block_tiles);
}

__global__ void __launch_bounds__(CHOOSING_THREADS, 6) choose_kernel(const __grid_constant__ MoeJob job) {
    __shared__ RowScores scores;
    let_next_kernel_start();
    int row = blockIdx.x, slot = threadIdx.x;
    RowInput<3> input = {job, row, CHOOSING_THREADS};
    input.load_weights();
    wait_for_earlier_kernels();
    input.load();
    scores.load(job, row);
    __syncthreads();
    input.store(scores.input_scale, (uint2 *)(job.scratch.inputs + (size_t)row * job.width), job.width);
    if (threadIdx.x >= 32) return;
    Ranking ranking = {job, scores};
    ranking.fill_slots(job.chosen);
    int place = slot < job.chosen ? atomicAdd(job.scratch.counters + ranking.expert, 1) : 0;
    float weight = ranking.weight();
    if (slot < job.slots) job.scratch.weights[row * job.slots + slot] = weight;
    if (slot < job.chosen) job.scratch.members[(size_t)ranking.expert * job.row_count + place] = row * SLOTS_MAX + slot;
}

} // namespace

LAUNCHER moe_route(const Launch *launch, const MoeJob *job) {
    if (job->row_count <= 24) return launch_router<1>(launch, *job);
    return job->row_count <= 768 ? launch_router<4>(launch, *job) : launch_router<8>(launch, *job);
}

LAUNCHER choose_experts(const Launch *launch, const MoeJob *job) {
    return launch_kernel<choose_kernel>(launch, {(unsigned)job->row_count, CHOOSING_THREADS}, *job);
}
