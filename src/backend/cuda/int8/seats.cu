#include "backend/cuda/int8/mail.cuh"
#include "backend/cuda/int8/round.cuh"
#include "backend/cuda/int8/seats.h"
#include "backend/cuda/moe/moe.cuh"
#include "backend/gpu/expert_stream.h"

namespace {

constexpr int ADDING_THREADS = 128;

// A row has two blocks. One rounds it, and the first warp of the other ranks it.
__global__ void __launch_bounds__(ROUND_THREADS)
    int8_choose_kernel(const __grid_constant__ MoeJob job, Seats seats, const __grid_constant__ Int8Rows rows) {
    let_next_kernel_start();
    wait_for_earlier_kernels();
    int row = blockIdx.x, rank = threadIdx.x;
    if (blockIdx.y)
        return round_row(rows, row, row, 0, ROUND_WARPS, [&] {
            return norm_scale(mean_square(job.input + (size_t)row * job.width, job.width), job.norm.epsilon);
        });
    __shared__ RowScores scores;
    scores.load(job, row);
    __syncthreads();
    if (rank >= 32) return;
    Ranking ranking = {job, scores};
    ranking.fill_slots(job.chosen);
    float weight = ranking.weight();
    if (rank >= job.chosen) return;
    int seat = row * job.chosen + rank, place = atomicAdd(job.scratch.counters + ranking.expert, 1);
    job.scratch.weights[seat] = weight;
    job.scratch.members[(size_t)ranking.expert * job.row_count + place] = seat;
    if (place == 0) seats.used[atomicAdd(job.scratch.counters + EXPERTS_MAX, 1)] = ranking.expert;
    if (seats.host_places) seats.host_places[seat] = -1;
}

// Returns how many misses the CPU takes, so that the later side ends soonest. A side that gets none saves up a part of
// its due in `remainder`, since the CPU's rate must stay known and the cache must be able to change.
__device__ __forceinline__ int divide_misses(int count, int share, int &remainder) {
    constexpr int SAVED_ONE_IN = 4;
    int given = min((count + 1) * share / WHOLE_SHARE, count);
    if (given > 0 && given < count) return given;
    remainder += (count * share - given * WHOLE_SHARE) / SAVED_ONE_IN;
    int moved = remainder / WHOLE_SHARE;
    remainder %= WHOLE_SHARE;
    return given + moved;
}

// A thread stands for an expert. The CPU gets the oldest of the misses, so that the link brings those into the cache
// that are most likely to be wanted again.
__global__ void __launch_bounds__(EXPERTS_MAX) share_kernel(const __grid_constant__ MoeJob job, Seats seats) {
    __shared__ struct {
        int age, seat_count;
    } misses[EXPERTS_MAX];
    __shared__ int miss_count, share, remainder;
    let_next_kernel_start();
    int expert = threadIdx.x;
    if (expert == 0) miss_count = 0, share = mail_read_share(seats.mailbox, MAIL_EXPERTS, job.row_count);
    wait_for_earlier_kernels();
    int known = min(expert, job.count - 1), age = __ldcg(seats.ages + known), slot = __ldcg(seats.slot_of + known);
    int seat_count = expert < job.count ? __ldcg(job.scratch.counters + expert) : 0;
    const int *own_seats = job.scratch.members + (size_t)known * job.row_count;
    int first_seat = __ldcg(own_seats);
    if (expert == 0) remainder = __ldcg(&seats.exchange->remainder);
    __syncthreads();
    int place = seat_count && slot < 0 ? atomicAdd(&miss_count, 1) : -1;
    if (place >= 0) misses[place] = {age, seat_count};
    __syncthreads();
    int left = remainder, given = divide_misses(miss_count, share, left), rank = 0, first = 0;
    for (int other = 0; other < miss_count && place >= 0; other++) {
        bool is_before = misses[other].age == age ? other < place : misses[other].age > age;
        rank += is_before, first += is_before ? misses[other].seat_count : 0;
    }
    if (place >= 0 && rank < given) {
        seats.misses->experts[rank] = {expert, seat_count};
        for (int i = 0; i < seat_count; i++) {
            int seat = i ? __ldcg(own_seats + i) : first_seat;
            seats.misses->rows[first + i] = seat / job.chosen;
            seats.host_places[seat] = first + i;
        }
        job.scratch.counters[expert] = 0;
        seats.ages[expert] = expert_next_age(age, true) - 1; // the cache will take it for unchosen, and add one
    }
    __syncthreads();
    if (expert > 0) return;
    seats.misses->count = given;
    mail_post(seats.exchange, seats.mailbox, seats.task, job.row_count, share);
    seats.exchange->remainder = left;
    for (uint64_t *bytes : {&seats.traffic->used_bytes, &seats.traffic->missed_bytes, &seats.traffic->read_bytes})
        atomicAdd((unsigned long long *)bytes, given * job.expert_bytes);
}

__device__ __forceinline__ float4 add_scaled(float4 total, float4 values, float weight) {
    return {fmaf(values.x, weight, total.x), fmaf(values.y, weight, total.y), fmaf(values.z, weight, total.z),
            fmaf(values.w, weight, total.w)};
}

// A thread takes four columns of a row.
__global__ void __launch_bounds__(ADDING_THREADS) int8_add_kernel(const __grid_constant__ MoeJob job, Seats seats) {
    constexpr int BATCH = 8;
    if (!seats.exchange) let_next_kernel_start();
    wait_for_earlier_kernels();
    int row = blockIdx.x, column = min((int)(blockIdx.y * ADDING_THREADS + threadIdx.x) * 4, job.width);
    auto quad = [&](const float *rows, int index) {
        return (const float4 *)(rows + (size_t)index * job.width + column);
    };
    float shared_weight = shared_expert_weight(job, row);
    if (seats.exchange) mail_await(seats.exchange, seats.mailbox), let_next_kernel_start();
    if (column == job.width) return;
    float4 total = {}, before = {}, shared = {};
    if (job.output == job.input || !seats.results) before = __ldcg(quad(job.output, row));
    if (seats.shared) shared = __ldcg(quad(seats.shared, row));
    for (int first = 0; first < job.chosen && seats.results; first += BATCH) {
        float4 results[BATCH];
        float weights[BATCH];
        int places[BATCH];
#pragma unroll
        for (int i = 0; i < BATCH; i++) {
            int seat = row * job.chosen + min(first + i, job.chosen - 1);
            places[i] = seats.host_places ? __ldcg(seats.host_places + seat) : -1;
            weights[i] = __ldcg(job.scratch.weights + seat);
        }
#pragma unroll
        for (int i = 0; i < BATCH; i++) {
            int seat = row * job.chosen + min(first + i, job.chosen - 1);
            results[i] = __ldcv(places[i] < 0 ? quad(seats.results, seat) : quad(seats.host_results, places[i]));
        }
#pragma unroll
        for (int i = 0; i < BATCH; i++)
            if (first + i < job.chosen) total = add_scaled(total, results[i], weights[i]);
    }
    if (seats.shared) total = add_scaled(total, shared, shared_weight);
    *(float4 *)quad(job.output, row) = add_scaled(before, total, 1);
}

} // namespace

LAUNCHER int8_choose(const Launch *launch, const MoeJob *job, const Seats *seats, const Int8Rows *rows) {
    return launch_kernel<int8_choose_kernel>(launch, {dim3(job->row_count, 2), ROUND_THREADS}, *job, *seats, *rows);
}

LAUNCHER int8_share_misses(const Launch *launch, const MoeJob *job, const Seats *seats) {
    return launch_kernel<share_kernel>(launch, {1, (unsigned)ROUND_UP(job->count, 32)}, *job, *seats);
}

LAUNCHER int8_add_results(const Launch *launch, const MoeJob *job, const Seats *seats) {
    dim3 blocks(job->row_count, CEIL_DIV(job->width, 4 * ADDING_THREADS));
    return launch_kernel<int8_add_kernel>(launch, {blocks, ADDING_THREADS}, *job, *seats);
}
