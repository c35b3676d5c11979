// The sample. The first kernel sums up each chunk of a row's logits; the second, one block a sample, then reads only
// the chunks that hold a candidate. Every filter keeps the tokens down to some rank, so it is one number: the lowest
// rank kept. Sums of floats have a fixed order.
#include "backend/cuda/sample/sample.h"

#include "backend/cuda/warp.cuh"
#include "backend/noise.h"
#include "base/half.h"

#include <float.h>

namespace {

constexpr int BIN_BITS = 10;
constexpr int CHUNKS_MAX = 1 << BIN_BITS; // one to a thread of the second kernel
constexpr int LANE_TOKENS = 8;            // in flight
constexpr int SURVEY_WARPS = 8;           // one to a chunk
constexpr float COLDEST = 0x1p-64F; // below this temperature logits would overflow, and the noise counts for nothing

// Orders tokens by logit, then by lower id. A token that cannot be sampled has rank 0.
using Rank = unsigned long long;

__device__ __forceinline__ Rank rank_of(float logit, int token) {
    uint32_t bits = float_bits(logit + 0.0F);
    bits ^= bits >> 31 ? ~0U : 1U << 31;
    return logit > -INFINITY ? (Rank)bits << 32 | (INT32_MAX - token) : 0;
}

__device__ __forceinline__ int token_of(Rank rank) {
    return INT32_MAX - (uint32_t)rank;
}

__device__ __forceinline__ float logit_of(Rank rank) {
    uint32_t bits = rank >> 32;
    return rank ? float_from_bits(bits ^ (bits >> 31 ? 1U << 31 : ~0U)) : -INFINITY;
}

__device__ __forceinline__ Rank greatest_over_warp(Rank rank) {
    uint32_t high = __reduce_max_sync(ALL_LANES, (uint32_t)(rank >> 32));
    return (Rank)high << 32 | __reduce_max_sync(ALL_LANES, rank >> 32 == high ? (uint32_t)rank : 0);
}

struct Chunk {
    Rank raw_best, best;
    Rank winner;          // by logit plus noise; unset with top-k
    float raw_mass, mass; // as a multiple of the best's
    bool finite;
};

struct SampleJob {
    const float *logits; // [sample][vocabulary]
    float *edited;       // the same, for samples with edits or a mask
    Chunk *chunks;       // [sample][CHUNKS_MAX]
    int vocabulary, chunk_tokens, chunk_count;
};

struct Row {
    const float *logits;
    int vocabulary, chunk_tokens;

    // The warp calls visit(logit, token) for each token of a chunk.
    template <typename Visit> __device__ __forceinline__ void each(int chunk, Visit visit) const {
        int end = min((chunk + 1) * chunk_tokens, vocabulary);
        for (int first = chunk * chunk_tokens + threadIdx.x % 32; first < end; first += 32 * LANE_TOKENS) {
            float own[LANE_TOKENS];
#pragma unroll
            for (int i = 0; i < LANE_TOKENS; i++) own[i] = first + 32 * i < end ? logits[first + 32 * i] : 0;
#pragma unroll
            for (int i = 0; i < LANE_TOKENS; i++)
                if (first + 32 * i < end) visit(own[i], first + 32 * i);
        }
    }
};

// One sample, as both kernels see it.
struct SampleWork {
    Sample sample;
    Row raw, edited;
    uint64_t key = 0;
    bool samples, has_top_k;

    __device__ __forceinline__ SampleWork(const DeviceStep &step, const SampleJob &job, int index)
        : sample(step.samples[index]) {
        raw = edited = {job.logits + (size_t)index * job.vocabulary, job.vocabulary, job.chunk_tokens};
        if (sample.edit_count > 0 || sample.allowed) edited.logits = job.edited + (size_t)index * job.vocabulary;
        samples = sample.temperature > COLDEST;
        has_top_k = sample.top_k > 0 && sample.top_k < job.vocabulary;
        for (int i = 0; i < step.shape.span_count && samples; i++) {
            const DeviceSpan &span = step.spans[i];
            index -= span.sample_count;
            if (index >= 0) continue;
            key = noise_key(sample.seed, span.first_position + span.row_count + index + 1);
            break;
        }
    }

    __device__ __forceinline__ Rank noisy_rank(float logit, int token) const {
        if (logit == -INFINITY) return 0;
        return rank_of(fmaxf(logit / sample.temperature, -FLT_MAX) - logf(-logf(noise_uniform(key, token))), token);
    }
};

__device__ __forceinline__ float mass_of(float logit, Rank best, float temperature) {
    return logit > -INFINITY ? expf(__fdividef(logit - logit_of(best), temperature)) : 0;
}

__device__ __forceinline__ Rank chunk_best(const Row &row, int chunk, bool &finite) {
    Rank best = 0;
    row.each(chunk, [&](float logit, int token) {
        best = max(best, rank_of(logit, token));
        finite &= isfinite(logit);
    });
    return greatest_over_warp(best);
}

__device__ __forceinline__ float chunk_mass(const Row &row, int chunk, Rank best, float temperature) {
    float mass = 0;
    row.each(chunk, [&](float logit, int) { mass += mass_of(logit, best, temperature); });
    return sum_over_warp(mass);
}

__device__ __forceinline__ void apply_edits(const SampleWork &work, int chunk) {
    const Sample &sample = work.sample;
    float *edited = const_cast<float *>(work.edited.logits);
    work.raw.each(chunk, [&](float logit, int token) {
        edited[token] = !sample.allowed || sample.allowed[token / 32] >> token % 32 & 1 ? logit : -INFINITY;
    });
    __syncthreads();
    int block_tokens = SURVEY_WARPS * work.raw.chunk_tokens;
    int first = blockIdx.x * block_tokens, end = min(first + block_tokens, work.raw.vocabulary);
    for (int i = threadIdx.x; i < sample.edit_count; i += 32 * SURVEY_WARPS) {
        LogitEdit edit = sample.edits[i];
        if (edit.token < first || edit.token >= end) continue;
        float logit = edited[edit.token],
              result = (logit > 0 ? logit / edit.penalty : logit * edit.penalty) + edit.bias;
        edited[edit.token] = logit > -INFINITY && result > -INFINITY ? fminf(result, FLT_MAX) : -INFINITY;
    }
    __syncthreads();
}

__global__ void __launch_bounds__(32 * SURVEY_WARPS) survey_kernel(DeviceStep step, SampleJob job) {
    let_next_kernel_start();
    SampleWork work(step, job, blockIdx.y);
    int index = blockIdx.x * SURVEY_WARPS + threadIdx.x / 32;
    wait_for_earlier_kernels();

    Chunk chunk = {};
    bool finite = true;
    chunk.best = chunk.raw_best = chunk_best(work.raw, index, finite);
    chunk.finite = __all_sync(ALL_LANES, finite);
    if (work.sample.wants_logprobs) chunk.raw_mass = chunk_mass(work.raw, index, chunk.raw_best, 1);
    if (work.edited.logits != work.raw.logits) {
        apply_edits(work, index);
        chunk.best = chunk_best(work.edited, index, finite);
    }
    if (work.samples && !work.has_top_k) {
        chunk.mass = chunk_mass(work.edited, index, chunk.best, work.sample.temperature);
        Rank winner = 0;
        work.edited.each(index, [&](float logit, int token) { winner = max(winner, work.noisy_rank(logit, token)); });
        chunk.winner = greatest_over_warp(winner);
    }
    if (threadIdx.x % 32 == 0) job.chunks[blockIdx.y * CHUNKS_MAX + index] = chunk;
}

// Reduces over a block of 32 warps; every thread gets the result.
template <typename T, typename Reduce> __device__ __forceinline__ T over_block(T own, Reduce over_warp) {
    __shared__ T of_warps[32];
    own = over_warp(own);
    __syncthreads();
    if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = own;
    __syncthreads();
    return over_warp(of_warps[threadIdx.x % 32]);
}

__device__ Rank greatest_over_block(Rank own) {
    return over_block(own, [](Rank rank) { return greatest_over_warp(rank); });
}

__device__ float sum_over_block(float own) {
    return over_block(own, [](float value) { return sum_over_warp(value); });
}

// The greatest rank from `low` on that `wanted` tokens reach, or else any that the same tokens reach; `low` if too few.
// each_from(lowest, visit) visits the ranks from `lowest` on. A pass counts them in a bin for each thread, and the next
// one divides the bin in which the count is reached.
template <typename Each> __device__ __forceinline__ Rank select_rank(Rank low, Rank best, int wanted, Each each_from) {
    __shared__ int bins[CHUNKS_MAX], of_warps[32], found_bin, found_count;
    int lane = threadIdx.x % 32, warp = threadIdx.x / 32, own_bin = CHUNKS_MAX - 1 - threadIdx.x;
    for (int shift = max(64 - __clzll(best - low) - BIN_BITS, 0);; shift = max(shift - BIN_BITS, 0)) {
        bins[own_bin] = 0;
        __syncthreads();
        each_from(low, [&](Rank rank) { atomicAdd(&bins[min((rank - low) >> shift, (Rank)CHUNKS_MAX - 1)], 1); });
        __syncthreads();
        int own = bins[own_bin], reached = own; // the count from this bin on
#pragma unroll
        for (int distance = 1; distance < 32; distance *= 2) {
            int higher = __shfl_up_sync(ALL_LANES, reached, distance);
            reached += lane >= distance ? higher : 0;
        }
        if (lane == 31) of_warps[warp] = reached;
        __syncthreads();
        reached += __reduce_add_sync(ALL_LANES, lane < warp ? of_warps[lane] : 0);
        if (reached - own < wanted && (reached >= wanted || own_bin == 0)) found_bin = own_bin, found_count = reached;
        __syncthreads();
        low += (Rank)found_bin << shift;
        if (found_count <= wanted) return low;
    }
}

// A row as the second kernel's block searches it. Neighbouring chunks belong to different warps.
struct Search {
    Row row;
    Rank own_best; // of this thread's chunk
    Rank best = greatest_over_block(own_best);

    __device__ __forceinline__ static int chunk_of(int lane) {
        return lane * 32 + threadIdx.x / 32;
    }

    template <typename Visit> __device__ __forceinline__ void each_from(Rank lowest, Visit visit) const {
        float least = logit_of(lowest); // NaN for a rank that lies below all logits
        for (unsigned lanes = __ballot_sync(ALL_LANES, own_best >= lowest); lanes; lanes &= lanes - 1)
            row.each(chunk_of(__ffs(lanes) - 1), [&](float logit, int token) {
                if (!(logit < least) && rank_of(logit, token) >= lowest) visit(logit, token);
            });
    }

    __device__ float total_mass(float own_mass, float temperature) const {
        return sum_over_block(own_mass * mass_of(logit_of(own_best), best, temperature));
    }

    __device__ float mass_from(Rank lowest, float temperature) const {
        float mass = 0;
        each_from(lowest, [&](float logit, int) { mass += mass_of(logit, best, temperature); });
        return sum_over_block(mass);
    }

    __device__ int winner_from(Rank lowest, const SampleWork &work) const {
        Rank winner = 0;
        each_from(lowest, [&](float logit, int token) { winner = max(winner, work.noisy_rank(logit, token)); });
        return token_of(greatest_over_block(winner));
    }

    // The rank that keeps `wanted` tokens. They all lie in the `wanted` best chunks.
    __device__ Rank lowest_of(int wanted) const {
        Rank low = select_rank(1, best, wanted, [&](Rank lowest, auto visit) {
            if (own_best >= lowest) visit(own_best);
        });
        return select_rank(low, best, wanted, [&](Rank lowest, auto visit) {
            each_from(lowest, [&](float logit, int token) { visit(rank_of(logit, token)); });
        });
    }
};

// Top-p needs no sort. A winner is kept if the tokens above it fall short of the share. If they do not, all that are
// kept lie above it, and the race is run again among those.
__device__ int sample(const SampleWork &work, const Search &search, const Chunk &chunk) {
    const Sample &sample = work.sample;
    Rank lowest = work.has_top_k ? search.lowest_of(sample.top_k) : 1;
    double share = 0; // unrounded, since equal logits make whole-number masses
    if (sample.top_p < 1)
        share = (double)sample.top_p * (work.has_top_k ? search.mass_from(lowest, sample.temperature)
                                                       : search.total_mass(chunk.mass, sample.temperature));
    if (sample.min_p > 0) {
        float least = logit_of(search.best) + sample.temperature * logf(sample.min_p);
        lowest = min(max(lowest, rank_of(least, INT32_MAX)), search.best);
    }
    int token = work.has_top_k ? search.winner_from(lowest, work) : token_of(greatest_over_block(chunk.winner));
    for (;; token = search.winner_from(lowest, work)) {
        Rank rank = rank_of(search.row.logits[token], token);
        if (rank < lowest) continue;
        if (!(sample.top_p < 1) || rank == search.best || search.mass_from(rank + 1, sample.temperature) < share)
            return token;
        lowest = rank + 1;
    }
}

__device__ void store_top(const Search &search, int wanted, float log_mass, ScoredToken *top) {
    __shared__ Rank ranks[TOP_TOKENS_MAX];
    __shared__ int count;
    if (threadIdx.x == 0) count = 0;
    __syncthreads();
    search.each_from(search.lowest_of(wanted),
                     [&](float logit, int token) { ranks[atomicAdd(&count, 1)] = rank_of(logit, token); });
    __syncthreads();
    if (threadIdx.x >= count) return;
    Rank own = ranks[threadIdx.x];
    int place = 0;
    for (int i = 0; i < count; i++) place += ranks[i] > own;
    top[place] = {token_of(own), logit_of(own) - logit_of(search.best) - log_mass};
}

__global__ void __launch_bounds__(CHUNKS_MAX) choose_kernel(DeviceStep step, SampleJob job) {
    let_next_kernel_start();
    SampleWork work(step, job, blockIdx.x);
    Sampled &sampled = step.sampled[blockIdx.x];
    int index = Search::chunk_of(threadIdx.x % 32);
    wait_for_earlier_kernels();

    Chunk chunk = index < job.chunk_count ? job.chunks[blockIdx.x * CHUNKS_MAX + index] : Chunk{0, 0, 0, 0, 0, true};
    Search search = {work.edited, chunk.best};
    ScoredToken chosen = {token_of(search.best), 0};
    if (!__syncthreads_and(chunk.finite))
        chosen.token = SAMPLED_NOT_FINITE;
    else if (search.best == 0)
        chosen.token = SAMPLED_NOTHING_ALLOWED;
    else if (work.samples)
        chosen.token = sample(work, search, chunk);

    if (work.sample.wants_logprobs && chosen.token >= 0) {
        Search raw = {work.raw, chunk.raw_best};
        float log_mass = logf(raw.total_mass(chunk.raw_mass, 1));
        chosen.logprob = raw.row.logits[chosen.token] - logit_of(raw.best) - log_mass;
        int wanted = min(work.sample.top_count, TOP_TOKENS_MAX);
        if (wanted > 0) store_top(raw, wanted, log_mass, sampled.top);
    }
    if (threadIdx.x == 0) sampled.chosen = chosen;
}

constexpr int CAP_THREADS = 512;

__global__ void __launch_bounds__(CAP_THREADS) cap_kernel(float *logits, size_t count, float cap) {
    let_next_kernel_start();
    size_t i = (size_t)blockIdx.x * CAP_THREADS + threadIdx.x;
    wait_for_earlier_kernels();
    if (i < count && isfinite(logits[i])) logits[i] = cap * tanhf(logits[i] / cap);
}

SampleJob job_for(int samples, int vocabulary, ScratchParts &parts) {
    SampleJob job = {};
    job.chunks = parts.take<Chunk>((size_t)samples * CHUNKS_MAX);
    job.edited = parts.take<float>((size_t)samples * vocabulary);
    job.vocabulary = vocabulary;
    job.chunk_tokens = ROUND_UP(CEIL_DIV(vocabulary, CHUNKS_MAX), 32 * LANE_TOKENS);
    job.chunk_count = CEIL_DIV(vocabulary, job.chunk_tokens);
    return job;
}

} // namespace

size_t sample_scratch_bytes(const Workload *workload, int vocabulary) {
    ScratchParts parts = {};
    job_for(workload->max_samples, vocabulary, parts);
    return parts.bytes;
}

cudaError_t sample_cap_logits(const Launch *launch, float *logits, size_t count, float cap) {
    return launch_kernel<cap_kernel>(launch, {(unsigned)CEIL_DIV(count, CAP_THREADS), CAP_THREADS}, logits, count, cap);
}

cudaError_t sample_launch(const Launch *launch, const DeviceStep *step, const float *logits, int vocabulary,
                          void *scratch) {
    ScratchParts parts = {scratch};
    unsigned samples = step->shape.sample_count;
    SampleJob job = job_for(samples, vocabulary, parts);
    job.logits = logits;
    Grid survey = {dim3(CEIL_DIV(job.chunk_count, SURVEY_WARPS), samples), 32 * SURVEY_WARPS};
    cudaError_t status = launch_kernel<survey_kernel>(launch, survey, *step, job);
    return status ? status : launch_kernel<choose_kernel>(launch, {samples, CHUNKS_MAX}, *step, job);
}
