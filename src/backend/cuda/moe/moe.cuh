// What the kernels of a MoE block share: choosing a row's experts, and finding them.
#pragma once

#include "backend/cuda/matmul/matmul.cuh"
#include "backend/cuda/moe/job.h"
#include "backend/cuda/weights/unpack_any.cuh"

// The two ways of moe_grouped to multiply. The second needs Hopper.
cudaError_t experts_by_bands(const Launch *launch, const MoeJob &job);
cudaError_t experts_by_wgmma(const Launch *launch, const MoeJob &job);

// 16 bytes, or zeros where `present` is false.
__device__ __forceinline__ void start_copy_or_zeros(uint32_t to, const void *from, bool present) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(present ? 16 : 0)
                 : "memory");
}

// From the first expert's bytes to this one's.
__device__ __forceinline__ ptrdiff_t expert_shift(const MoeJob &job, int expert) {
    return job.shifts ? __ldcg(job.shifts + expert) : (ptrdiff_t)(expert * job.expert_bytes);
}

__device__ __forceinline__ Matrix shifted(Matrix matrix, ptrdiff_t shift) {
    matrix.tiles += shift;
    matrix.output_scales = (float *)((uint8_t *)matrix.output_scales + shift);
    return matrix;
}

__device__ __forceinline__ uint16_t *gated_of(const MoeJob &job, int row, int slot) {
    return job.scratch.gated + (size_t)row * gated_columns(&job, job.slots) + gated_columns(&job, slot);
}

// As MoeScratch.members has it. The shared expert has the number job.count, and all rows.
__device__ __forceinline__ int member_of(const MoeJob &job, int expert, int place) {
    if (expert == job.count) return place * SLOTS_MAX + job.chosen;
    return __ldcg(job.scratch.members + (size_t)expert * job.row_count + place);
}

// The input of a member's down, or else of its gate and up.
__device__ __forceinline__ const uint16_t *member_source(const MoeJob &job, unsigned member, bool is_down) {
    size_t row = member / SLOTS_MAX;
    return is_down ? gated_of(job, row, member % SLOTS_MAX) : job.scratch.inputs + row * job.width;
}

__device__ __forceinline__ uint16_t *member_target(const MoeJob &job, unsigned member, bool is_down) {
    size_t row = member / SLOTS_MAX, slot = member % SLOTS_MAX;
    return is_down ? job.scratch.results + (row * job.slots + slot) * job.width : gated_of(job, row, slot);
}

// Whoever has awaited a count sees what those who counted had written, or had seen.
__device__ __forceinline__ void count_up(int *counter) {
    asm volatile("red.release.gpu.global.add.s32 [%0], 1;" ::"l"(counter) : "memory");
}

__device__ __forceinline__ void await_count(const int *counter, int wanted) {
    for (int count = 0; count < wanted;)
        asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(count) : "l"(counter) : "memory");
}

// A warp's own ring of records has a barrier for each stage. The whole warp calls these three.
__device__ __forceinline__ void create_record_barriers(bool bulk_copies, uint32_t barriers, int stages) {
    unsigned lane = threadIdx.x % 32;
    if (lane < stages) Barrier{barriers + lane * (uint32_t)sizeof(uint64_t)}.create(bulk_copies ? 1 : 32);
#if __CUDA_ARCH__ >= 900
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
    __syncwarp();
}

// Before a stage is refilled, the warp's loads from it must have ended, which they have once the sums are there.
__device__ __forceinline__ void settle_sums(float (&sums)[4]) {
    asm volatile("" : "+f"(sums[0])::"memory");
    __syncwarp();
}

__device__ __forceinline__ void fetch_record(bool bulk_copies, Barrier barrier, uint8_t *stage, const uint8_t *from,
                                             int bytes) {
    uint32_t to = shared_offset(stage), lane = threadIdx.x % 32;
    if (!bulk_copies) {
#pragma unroll 1
        for (int offset = lane * 16; offset < bytes; offset += 32 * 16) start_copy(to + offset, from + offset);
        barrier.arrive_after_copies();
    } else if (lane == 0) {
        barrier.start_bulk_copy<true>(to, from, bytes);
        barrier.arrive();
    }
}

__device__ __forceinline__ float2 add_result(float2 sum, float weight, uint32_t result) {
    float2 pair = __half22float2(as_halves(result));
    return {fmaf(weight, pair.x, sum.x), fmaf(weight, pair.y, sum.y)};
}

// `sum` is of all the row's results, and `before` is zero unless the MoE block adds to its input.
__device__ __forceinline__ float2 moe_output(float2 before, float2 sum) {
    return {fmaf(sum.x, 1 / OPERAND_SCALE, before.x), fmaf(sum.y, 1 / OPERAND_SCALE, before.y)};
}

__device__ __forceinline__ float warp_total(float value) {
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) value += __shfl_xor_sync(~0U, value, distance);
    return value;
}

__device__ __forceinline__ float4 times(float4 a, float4 b) {
    return {a.x * b.x, a.y * b.y, a.z * b.z, a.w * b.w};
}

__device__ __forceinline__ float sigmoid(float score) {
    return __fdividef(1, 1 + __expf(-score));
}

__device__ __forceinline__ float norm_factor(const MoeJob::MoeNorm &norm, float mean_square) {
    return norm.weight ? rsqrtf(mean_square + norm.epsilon) : 1;
}

// No load is under a condition of its own, so that all are in flight together.
__device__ __forceinline__ float4 unscaled_scores(const MoeJob &job, int row, int quad) {
    constexpr int BATCH = 5;
    const float4 *quads =
        (const float4 *)(job.scratch.scores + (size_t)row * job.score_slices * job.router_stride) + quad;
    float4 sums = {};
#pragma unroll 1
    for (int first = 0; first < job.score_slices; first += BATCH) {
        float4 loaded[BATCH];
#pragma unroll
        for (int i = 0; i < BATCH; i++)
            loaded[i] = first + i < job.score_slices ? __ldcg(quads + (first + i) * (job.router_stride / 4)) : float4{};
#pragma unroll
        for (float4 four : loaded) sums = {sums.x + four.x, sums.y + four.y, sums.z + four.z, sums.w + four.w};
    }
    return sums;
}

// By a whole warp.
__device__ __forceinline__ float row_mean_square(const MoeJob &job, int row) {
    int slice = threadIdx.x % 32;
    float square = slice < job.score_slices ? __ldcg(job.scratch.squares + row * job.score_slices + slice) : 0;
    return __fdividef(warp_total(square), (float)job.width);
}

// By a whole warp.
__device__ __forceinline__ float shared_expert_weight(const MoeJob &job, int row) {
    if (!job.has_shared_gate) return 1;
    float4 four = unscaled_scores(job, row, job.count / 4);
    float score = job.count % 4 == 0 ? four.x : job.count % 4 == 1 ? four.y : job.count % 4 == 2 ? four.z : four.w;
    return sigmoid(score * norm_factor(job.router_norm, row_mean_square(job, row)));
}

// In shared memory. A block reads each byte once, since L2 serves the reads of one line in turn.
struct alignas(16) RowScores {
    float unscaled[EXPERTS_MAX + TILE_OUTPUTS];
    float scale, input_scale;

    // By a whole block of at least two warps, which must then meet.
    __device__ __forceinline__ void load(const MoeJob &job, int row) {
        int quad_threads = blockDim.x - 32;
        if (threadIdx.x >= quad_threads) {
            float mean = row_mean_square(job, row);
            if (threadIdx.x == quad_threads)
                scale = norm_factor(job.router_norm, mean), input_scale = norm_factor(job.norm, mean);
            return;
        }
#pragma unroll 1
        for (int quad = threadIdx.x; quad < job.router_stride / 4; quad += quad_threads)
            ((float4 *)unscaled)[quad] = unscaled_scores(job, row, quad);
    }

    __device__ __forceinline__ float of(int output) const {
        return unscaled[output] * scale;
    }
};

// The first `threads` of a block share a row of the input, BATCH quads each at a time.
template <int BATCH> struct RowInput {
    const MoeJob &job;
    int row, threads;
    float4 x[BATCH], weights[BATCH];

    __device__ __forceinline__ void load_weights(int first = threadIdx.x) {
#pragma unroll
        for (int i = 0, quad = first; i < BATCH; i++, quad += threads)
            weights[i] = job.norm.weight && 4 * quad < job.width ? __ldg((const float4 *)job.norm.weight + quad)
                                                                 : float4{1, 1, 1, 1};
    }

    __device__ __forceinline__ void load(int first = threadIdx.x) {
        const float4 *quads = (const float4 *)(job.input + (size_t)row * job.width);
#pragma unroll
        for (int i = 0, quad = first; i < BATCH; i++, quad += threads)
            x[i] = 4 * quad < job.width ? __ldcg(quads + quad) : float4{};
    }

    // After both loads, writes the row as the experts' input, with zeros up to `columns`. The norm is applied in full,
    // so no size of the residual can overflow.
    __device__ __forceinline__ void store(float scale, uint2 *input, int columns) {
#pragma unroll 1
        for (int quad = threadIdx.x;; load_weights(quad), load(quad)) {
#pragma unroll
            for (int i = 0; i < BATCH; i++, quad += threads) {
                float4 y = times(times(x[i], {scale, scale, scale, scale}), weights[i]);
                if (4 * quad < columns) input[quad] = {operand_pair(y.x, y.y), operand_pair(y.z, y.w)};
            }
            if (4 * quad >= columns) return;
        }
    }
};

// A warp ranks one row's scores. Each lane ends with the expert of the slot that has its number.
struct Ranking {
    static constexpr uint32_t PLACE_MASK = EXPERTS_MAX / 32 - 1;
    const MoeJob &job;
    const RowScores &scores;
    int lane = threadIdx.x % 32, expert = 0;

    // Keys sort as the scores do, with a NaN last, but their last bits give way to the expert's place among the lane's.
    // So no two of a lane's are equal, and a tie goes to the lower id. 0 stands for no expert.
    __device__ __forceinline__ uint32_t key_of(float score, int place) const {
        uint32_t bits = __float_as_uint(score + 0.0F); // zeros of either sign tie
        uint32_t key = score != score ? PLACE_MASK + 1 : bits >> 31 ? ~bits : bits | 1U << 31;
        return place * 32 + lane < job.count ? (key | PLACE_MASK) ^ place : 0;
    }

    template <int HELD> __device__ __forceinline__ void fill_slots_from(int count) {
        float values[HELD];
#pragma unroll
        for (int i = 0; i < HELD; i++) values[i] = scores.of(i * 32 + lane);
        if (job.choice_bias) {
#pragma unroll
            for (int i = 0; i < HELD; i++)
                values[i] = sigmoid(values[i]) + __ldg(job.choice_bias + min(i * 32 + lane, job.count - 1));
        }
        uint32_t keys[HELD], best = 0;
#pragma unroll
        for (int i = 0; i < HELD; i++) best = max(best, keys[i] = key_of(values[i], i));
        uint32_t own_key = 0, own_holders = 1;
#pragma unroll 1
        for (int slot = 0; slot < count; slot++) {
            uint32_t top = __reduce_max_sync(~0U, best), gap = -best;
#pragma unroll
            for (uint32_t key : keys) gap = max(gap, key - best); // the keys below the best wrap around
            uint32_t holders = __ballot_sync(~0U, best == top);
            if (holders << (31 - lane) == 1U << 31) best += gap;
            if (lane == slot) own_key = top, own_holders = holders;
        }
        if (lane < count) expert = (~own_key & PLACE_MASK) * 32 + __ffs(own_holders) - 1;
    }

    __device__ __forceinline__ void fill_slots(int count) {
        job.count <= 32 * 8 ? fill_slots_from<8>(count) : fill_slots_from<EXPERTS_MAX / 32>(count);
    }

    // Of the lane's slot, once all are filled.
    __device__ __forceinline__ float weight() const {
        bool is_routed = lane < job.chosen;
        float factor = is_routed && job.expert_scales ? __ldg(job.expert_scales + expert) : 1;
        float score = scores.of(expert), top = __shfl_sync(~0U, score, 0);
        float own = !is_routed ? 0 : job.choice_bias ? sigmoid(score) : expf(score - top), total = own;
        if (!job.renormalizes && !job.choice_bias) {
            total = 0;
            for (int other = lane; other < job.count; other += 32) total += __expf(scores.of(other) - top);
        }
        total = warp_total(total);
        if (job.choice_bias) total = job.renormalizes ? total + 1e-20F : 1;
        if (is_routed) return __fdividef(own, total) * factor;
        return job.has_shared_gate ? sigmoid(scores.of(job.count)) : 1;
    }
};
