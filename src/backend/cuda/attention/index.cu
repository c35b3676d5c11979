// In a page, an indexer's keys are f16 [block][dimension]. A score is a chain of tensor-core steps for each head, in
// which no other row has a part, and choosing compares only bits. So a row chooses the same blocks in any step.
#include "backend/cuda/attention/index.h"
#include "backend/cuda/attention/mma.cuh"
#include "backend/cuda/attention/rotation.cuh"
#include "backend/cuda/warp.cuh"

#include <cuda_fp16.h>

namespace {

constexpr int HEAD_QUADS = INDEX_HEAD_SIZE / 4, HEAD_PIECES = INDEX_HEAD_SIZE / 8; // a piece is 16 bytes of f16
constexpr int WINDOW_ROWS = 32, GROUP_ROWS = 4, SCORE_WARPS = 8, WARP_PAGES = 2;
constexpr int CHOOSE_WARPS = 32, CHOOSE_THREADS = 32 * CHOOSE_WARPS;
constexpr size_t SCORES_BYTES = 64 * MIB; // more rows than fit are scored in turns
static_assert(HEAD_QUADS == 32 && INDEX_HEADS == 4 && INDEX_PAGE_BLOCKS == 16);

struct IndexJob {
    Inputs inputs;
    SlabOffsets place;
    __half *queries; // [row][head][dimension], normed and rotated
    float *scores;   // [row of the turn][score_stride]
    int score_stride;
    float *blocks; // NULL if the op only stores
    int most;      // that a row chooses
    int first_row, end_row;
};

__device__ __forceinline__ float *ring_slot(const IndexJob &job, void *state, int position) {
    return (float *)((char *)state + job.place.state) + position % RING_POSITIONS * INDEX_SLOT_FLOATS;
}

// The whole warp calls it, and `head` is its own shared memory.
__device__ __forceinline__ void store_normed(const Inputs &inputs, const HeadInput &input, const DeviceRow &place,
                                             float4 x, float *head, __half *to) {
    int lane = threadIdx.x % 32;
    ((float4 *)head)[lane] = x;
    __syncwarp();
    float squares = sum_over_warp(fmaf(x.x, x.x, fmaf(x.y, x.y, fmaf(x.z, x.z, x.w * x.w))));
    float scale = input.norm_weight ? inverse_root(squares / INDEX_HEAD_SIZE + input.epsilon) : 1;
#pragma unroll
    for (int dimension = lane; dimension < INDEX_HEAD_SIZE; dimension += 32) {
        Rotation turn = rotation_of(inputs, input.norm_weight, inputs.pair_count, place, dimension);
        to[dimension] = __float2half_rn(fmaf(turn.own, head[dimension], turn.other * head[turn.partner]) * scale);
    }
}

// A block takes a row. Its first warp makes the key of the block that the row completes, and the others the queries.
__global__ void __launch_bounds__(32 * (1 + INDEX_HEADS)) prepare_kernel(DeviceStep step, IndexJob job) {
    __shared__ __align__(16) float heads[1 + INDEX_HEADS][INDEX_HEAD_SIZE];
    let_next_kernel_start();
    int row = blockIdx.x, warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    DeviceRow place = step.rows[row];
    DeviceSpan span = step.spans[place.span];
    char *page = (char *)span.pages[place.position / PAGE_TOKENS];
    wait_for_earlier_kernels();
    if (warp > 0) {
        size_t line = (size_t)row * INDEX_HEADS + warp - 1;
        store_normed(job.inputs, job.inputs.queries, place,
                     __ldcg((const float4 *)job.inputs.queries.rows + line * HEAD_QUADS + lane), heads[warp],
                     job.queries + line * INDEX_HEAD_SIZE);
        return;
    }
    if ((place.position + 1) % INDEX_BLOCK != 0) return;
    float4 sum = {};
#pragma unroll
    for (int back = INDEX_BLOCK - 1; back >= 0; back--) {
        const float *raw = row - back >= span.first_row ? job.inputs.keys.rows + (size_t)(row - back) * INDEX_HEAD_SIZE
                                                        : ring_slot(job, span.state, place.position - back);
        float4 x = __ldcg((const float4 *)raw + lane);
        constexpr float SHARE = 1.F / INDEX_BLOCK;
        sum = {fmaf(x.x, SHARE, sum.x), fmaf(x.y, SHARE, sum.y), fmaf(x.z, SHARE, sum.z), fmaf(x.w, SHARE, sum.w)};
    }
    DeviceRow first = {};
    if (row - (INDEX_BLOCK - 1) >= span.first_row) {
        first = step.rows[row - (INDEX_BLOCK - 1)];
    } else {
        int4 kept = __ldcg((const int4 *)ring_slot(job, span.state, place.position - (INDEX_BLOCK - 1)) + HEAD_QUADS);
        first.position = kept.x, first.down = kept.y, first.across = kept.z;
    }
    store_normed(job.inputs, job.inputs.keys, first, sum, heads[0],
                 (__half *)(page + job.place.page) + place.position % PAGE_TOKENS / INDEX_BLOCK * INDEX_HEAD_SIZE);
}

// A line of queries in shared memory has 64 bytes to spare, which spreads a warp's reads over the banks.
using QueryLines = uint4[WINDOW_ROWS * INDEX_HEADS][HEAD_PIECES + 4];

// Lane 4g + t holds the pieces 4j + t of blocks 2g and 2g + 1. The dimensions' order is the same for the queries.
struct PageKeys {
    uint4 pieces[2][HEAD_PIECES / 4];
};

// Returns the scores of the lane's two blocks for row t of the group whose queries begin at `first_line`.
__device__ __forceinline__ void score_group(const PageKeys (&keys)[WARP_PAGES], const QueryLines &lines, int first_line,
                                            float2 (&scores)[WARP_PAGES]) {
    int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    float sums[WARP_PAGES][2][4] = {};
#pragma unroll
    for (int j = 0; j < HEAD_PIECES / 4; j++) {
#pragma unroll
        for (int pair = 0; pair < 2; pair++) {
            int line = min(first_line + g / 2 * INDEX_HEADS + 2 * pair + g % 2, WINDOW_ROWS * INDEX_HEADS - 1);
            uint4 query = lines[line][4 * j + t];
            const uint32_t right[] = {query.x, query.y, query.z, query.w};
#pragma unroll
            for (int p = 0; p < WARP_PAGES; p++) {
                uint4 even = keys[p].pieces[0][j], odd = keys[p].pieces[1][j];
                const uint32_t left[] = {even.x, odd.x, even.y, odd.y, even.z, odd.z, even.w, odd.w};
                multiply_add(sums[p][pair], left, right);
                multiply_add(sums[p][pair], left + 4, right + 2);
            }
        }
    }
    // The comparison makes zeros of NaN and of -0 too.
    auto positive = [](float x) { return x > 0 ? x : 0; };
#pragma unroll
    for (int p = 0; p < WARP_PAGES; p++) {
        auto total = [&](int i) {
            return (positive(sums[p][0][i]) + positive(sums[p][0][i + 1])) +
                   (positive(sums[p][1][i]) + positive(sums[p][1][i + 1]));
        };
        scores[p] = {total(0), total(2)};
    }
}

// A block takes a window of rows, and a share of the pages of each span that has rows in it.
__global__ void __launch_bounds__(32 * SCORE_WARPS, 2) score_kernel(DeviceStep step, IndexJob job) {
    __shared__ QueryLines lines;
    let_next_kernel_start();
    int window = job.first_row + blockIdx.y * WINDOW_ROWS, window_end = min(window + WINDOW_ROWS, job.end_row);
    int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    wait_for_earlier_kernels();
    for (int i = threadIdx.x; i < (window_end - window) * INDEX_HEADS * HEAD_PIECES; i += blockDim.x)
        start_copy(&lines[i / HEAD_PIECES][i % HEAD_PIECES],
                   (const uint4 *)job.queries + (size_t)window * INDEX_HEADS * HEAD_PIECES + i);
    finish_copies();
    for (int first = window, end; first < window_end; first = end) {
        const DeviceSpan &span = step.spans[step.rows[first].span];
        end = min(span.first_row + span.row_count, window_end);
        int whole = index_whole_blocks(span.first_position + end - 1 - span.first_row);
        int page_count = whole > job.most ? CEIL_DIV(whole, (int)INDEX_PAGE_BLOCKS) : 0;
        for (int page = (threadIdx.x / 32 * gridDim.x + blockIdx.x) * WARP_PAGES; page < page_count;
             page += gridDim.x * SCORE_WARPS * WARP_PAGES) {
            PageKeys keys[WARP_PAGES];
#pragma unroll
            for (int p = 0; p < WARP_PAGES; p++) {
                auto from = (const uint4 *)((const char *)span.pages[min(page + p, page_count - 1)] + job.place.page);
#pragma unroll
                for (int i = 0; i < 2 * (HEAD_PIECES / 4); i++)
                    keys[p].pieces[i % 2][i / 2] = __ldcg(from + (2 * g + i % 2) * HEAD_PIECES + i / 2 * 4 + t);
            }
            for (int row = first; row < end; row += GROUP_ROWS) {
                float2 scores[WARP_PAGES];
                score_group(keys, lines, (row - window) * INDEX_HEADS, scores);
                float *to = job.scores + (size_t)(row + t - job.first_row) * job.score_stride + 2 * g;
#pragma unroll
                for (int p = 0; p < WARP_PAGES; p++)
                    if (row + t < end && page + p < page_count)
                        *(float2 *)(to + (page + p) * INDEX_PAGE_BLOCKS) = scores[p];
            }
        }
    }
}

// By a warp. All reads of the rings are over by now, so a long span's rows may take the slots of those before it.
__device__ __forceinline__ void remember_row(const DeviceStep &step, const IndexJob &job, int row) {
    int lane = threadIdx.x % 32;
    DeviceRow place = step.rows[row];
    DeviceSpan span = step.spans[place.span];
    for (int i = 0; i <= span.snapshot_count; i++) {
        void *state = ring_owner(span, i, place.position);
        if (!state) continue;
        float *slot = ring_slot(job, state, place.position);
        ((float4 *)slot)[lane] = __ldcg((const float4 *)job.inputs.keys.rows + (size_t)row * HEAD_QUADS + lane);
        if (lane == 0)
            ((int4 *)slot)[HEAD_QUADS] = {place.position + place.rotation_offset, place.down, place.across, 0};
    }
}

__device__ __forceinline__ int sum_through_lane(int value) {
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
        int before = __shfl_up_sync(ALL_LANES, value, distance);
        if (threadIdx.x % 32 >= distance) value += before;
    }
    return value;
}

// The sum over the warps before this one, of a value that their last lanes hold.
__device__ __forceinline__ int sum_before_warp(int value, int (&of_warps)[CHOOSE_WARPS]) {
    unsigned lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    if (lane == 31) of_warps[warp] = value;
    __syncthreads();
    return __reduce_add_sync(ALL_LANES, lane < warp ? of_warps[lane] : 0);
}

// A row's scores as bits, which order as the scores do, since none is negative. Each warp has a run of them.
struct Scores {
    const uint4 *quads;
    int count, first, end; // the last two are the warp's, in quads

    __device__ __forceinline__ Scores(const float *scores, int count) : quads((const uint4 *)scores), count(count) {
        int share = ROUND_UP(CEIL_DIV(count, 4 * CHOOSE_WARPS), 32);
        first = threadIdx.x / 32 * share, end = min(first + share, CEIL_DIV(count, 4));
    }

    // Calls body(first block, its four scores) with the whole warp, in order. A block that is not there scores -1.
    template <typename Body> __device__ __forceinline__ void for_each(Body body) const {
        constexpr int IN_FLIGHT = 4;
        for (int at = first + threadIdx.x % 32; at - (int)threadIdx.x % 32 < end; at += 32 * IN_FLIGHT) {
            uint4 loaded[IN_FLIGHT];
#pragma unroll
            for (int i = 0; i < IN_FLIGHT; i++) loaded[i] = at + 32 * i < end ? __ldcg(quads + at + 32 * i) : uint4{};
#pragma unroll
            for (int i = 0; i < IN_FLIGHT; i++) {
                int block = 4 * (at + 32 * i), left = at + 32 * i < end ? count - block : 0;
                if (at + 32 * i - (int)threadIdx.x % 32 >= end) break;
                const int bits[4] = {left > 0 ? (int)loaded[i].x : -1, left > 1 ? (int)loaded[i].y : -1,
                                     left > 2 ? (int)loaded[i].z : -1, left > 3 ? (int)loaded[i].w : -1};
                body(block, bits);
            }
        }
    }
};

struct Threshold {
    int bits; // of the lowest score that is chosen
    int ties; // how many of the blocks with that very score are
};

// Finds it digit by digit. A thread looks after two values of a digit, from the greatest down.
__device__ __forceinline__ Threshold find_threshold(const Scores &scores, int wanted) {
    constexpr int DIGIT_BITS = 11, DIGITS = 1 << DIGIT_BITS;
    static_assert(DIGITS == 2 * CHOOSE_THREADS);
    __shared__ int tally[DIGITS], of_warps[CHOOSE_WARPS];
    __shared__ Threshold found;
    Threshold known = {0, wanted};
    int digit = DIGITS - 1 - 2 * threadIdx.x;
    for (int above = 31; above > 0;) {
        int shift = max(above - DIGIT_BITS, 0);
        tally[digit] = tally[digit - 1] = 0;
        __syncthreads();
        scores.for_each([&](int, const int (&bits)[4]) {
#pragma unroll
            for (int each : bits)
                if (each >> above == known.bits >> above) atomicAdd(&tally[(each ^ known.bits) >> shift], 1);
        });
        __syncthreads();
        int high = tally[digit], low = tally[digit - 1], through = sum_through_lane(high + low);
        int left = known.ties - (sum_before_warp(through, of_warps) + through - high - low);
        if (left > 0 && left <= high + low)
            found = left <= high ? Threshold{known.bits | digit << shift, left}
                                 : Threshold{known.bits | (digit - 1) << shift, left - high};
        __syncthreads();
        known = found, above = shift;
    }
    return known;
}

// A block takes a row.
__global__ void __launch_bounds__(CHOOSE_THREADS) choose_kernel(DeviceStep step, IndexJob job) {
    __shared__ int of_warps[2][CHOOSE_WARPS];
    let_next_kernel_start();
    int row = job.first_row + blockIdx.x, whole = index_whole_blocks(step.rows[row].position);
    wait_for_earlier_kernels();
    if (threadIdx.x >= blockDim.x - 32) remember_row(step, job, row);
    if (!job.blocks) return;
    float *chosen = job.blocks + (size_t)row * job.most;
    if (whole <= job.most) {
        for (int i = threadIdx.x; i < whole; i += CHOOSE_THREADS) chosen[i] = (float)i;
        return;
    }
    Scores scores(job.scores + (size_t)blockIdx.x * job.score_stride, whole);
    Threshold threshold = find_threshold(scores, job.most);

    // Each warp learns how many blocks above the threshold, and how many at it, come before its own.
    int above = 0, ties = 0;
    scores.for_each([&](int, const int (&bits)[4]) {
#pragma unroll
        for (int each : bits) above += each > threshold.bits, ties += each == threshold.bits;
    });
    above = sum_before_warp(__reduce_add_sync(ALL_LANES, above), of_warps[0]);
    ties = sum_before_warp(__reduce_add_sync(ALL_LANES, ties), of_warps[1]);
    scores.for_each([&](int block, const int (&bits)[4]) {
        int own = 0; // those above the threshold in the low half, and those at it in the high half
#pragma unroll
        for (int each : bits) own += (each > threshold.bits) + ((each == threshold.bits) << 16);
        if (!__any_sync(ALL_LANES, own)) return;
        int through = sum_through_lane(own), all = __shfl_sync(ALL_LANES, through, 31);
        int own_above = above + ((through - own) & 0xffff), own_ties = ties + ((through - own) >> 16);
#pragma unroll
        for (int i = 0; i < 4; i++) {
            bool is_tie = bits[i] == threshold.bits;
            if (bits[i] > threshold.bits || (is_tie && own_ties < threshold.ties))
                chosen[own_above + min(own_ties, threshold.ties)] = (float)(block + i);
            own_above += bits[i] > threshold.bits, own_ties += is_tie;
        }
        above += all & 0xffff, ties += all >> 16;
    });
}

// Returns the rows of a turn.
int lay_out_scratch(const Workload *workload, IndexJob &job, ScratchParts &parts) {
    job.score_stride = CEIL_DIV(workload->max_positions, (int)PAGE_TOKENS) * INDEX_PAGE_BLOCKS;
    int windows = MAX((int)(SCORES_BYTES / sizeof(float) / WINDOW_ROWS / job.score_stride), 1);
    int turn_rows = MIN(windows * WINDOW_ROWS, workload->max_rows);
    job.queries = parts.take<__half>((size_t)workload->max_rows * INDEX_HEADS * INDEX_HEAD_SIZE);
    job.scores = parts.take<float>((size_t)turn_rows * job.score_stride);
    return turn_rows;
}

} // namespace

size_t index_scratch_bytes(const Workload *workload) {
    IndexJob job = {};
    ScratchParts parts = {};
    lay_out_scratch(workload, job, parts);
    return parts.bytes;
}

cudaError_t index_launch(const Launch *launch, const DeviceStep *step, const Workload *workload, const Indexer *indexer,
                         SlabOffsets place, void *scratch) {
    Attention heads = {};
    heads.head_size = INDEX_HEAD_SIZE, heads.rope = indexer->rope;
    heads.queries = indexer->queries, heads.query_norm = indexer->query_norm;
    heads.keys = indexer->keys, heads.key_norm = indexer->key_norm;
    IndexJob job = {inputs_of(&heads), place};
    ScratchParts parts = {scratch};
    int turn_rows = lay_out_scratch(workload, job, parts);
    unsigned rows = step->shape.row_count;
    bool chooses = indexer->blocks;
    cudaError_t status =
        launch_kernel<prepare_kernel>(launch, {rows, 32U * (chooses ? 1 + INDEX_HEADS : 1)}, *step, job);
    if (!chooses) return status ? status : launch_kernel<choose_kernel>(launch, {rows, 32}, *step, job);

    job.blocks = (float *)indexer->blocks->data, job.most = indexer->blocks->width;
    for (; !status && job.first_row < (int)rows; job.first_row = job.end_row) {
        job.end_row = MIN(job.first_row + turn_rows, (int)rows);
        unsigned count = job.end_row - job.first_row, windows = CEIL_DIV(count, WINDOW_ROWS);
        Grid grid = {dim3(MAX(2 * launch->multiprocessors / windows, 1U), windows), 32 * SCORE_WARPS};
        status = launch_kernel<score_kernel>(launch, grid, *step, job);
        if (!status) status = launch_kernel<choose_kernel>(launch, {count, CHOOSE_THREADS}, *step, job);
    }
    return status;
}
