// What the kernels of a MoE block share: choosing a row's experts, and finding them.
#pragma once

#include "backend/cuda/matmul/matmul.cuh"
#include "backend/cuda/moe/job.h"
#include "backend/cuda/weights/unpack_any.cuh"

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

// A warp ranks one row's scores, of which each lane holds HELD, in runs of four. Keys sort as the scores do, with a NaN
// last; 0 stands for an expert that is absent or already taken.
template <int HELD> struct Ranking {
    const MoeJob &job;
    int row, lane;
    float scale;
    uint32_t keys[HELD];
    int expert; // of the slot with this lane's number, as is the key
    uint32_t key;

    __device__ __forceinline__ static uint32_t key_of(float score) {
        uint32_t bits = __float_as_uint(score + 0.0F); // zeros of either sign tie
        return score != score ? 1 : bits >> 31 ? ~bits : bits | 1U << 31;
    }

    __device__ __forceinline__ static float score_of(uint32_t key) {
        return __uint_as_float(key >> 31 ? key ^ 1U << 31 : ~key);
    }

    __device__ __forceinline__ static float sigmoid(float score) {
        return __fdividef(1, 1 + __expf(-score));
    }

    __device__ __forceinline__ int expert_at(int i) const {
        return i / 4 * 128 + lane * 4 + i % 4;
    }

    __device__ __forceinline__ const float *scores(int slice) const {
        return job.scratch.scores + ((size_t)slice * job.row_count + row) * job.router_stride;
    }

    __device__ __forceinline__ void load() {
        float sums[HELD] = {};
        scale = __ldcg(job.scratch.scales + row);
#pragma unroll 1
        for (int slice = 0; slice < job.score_slices; slice++) {
#pragma unroll
            for (int i = 0; i < HELD; i += 4) {
                float4 four = __ldcg((const float4 *)(scores(slice) + min(expert_at(i), job.router_stride - 4)));
                sums[i] += four.x, sums[i + 1] += four.y, sums[i + 2] += four.z, sums[i + 3] += four.w;
            }
        }
#pragma unroll
        for (float &sum : sums) sum *= scale;
        if (job.choice_bias) {
#pragma unroll
            for (int i = 0; i < HELD; i++)
                sums[i] = sigmoid(sums[i]) + __ldg(job.choice_bias + min(expert_at(i), job.count - 1));
        }
#pragma unroll
        for (int i = 0; i < HELD; i++) keys[i] = expert_at(i) < job.count ? key_of(sums[i]) : 0;
    }

    __device__ __forceinline__ void fill_slots(int count) {
#pragma unroll 1
        for (int slot = 0; slot < count; slot++) {
            uint32_t best = keys[0];
            int first = 0;
#pragma unroll
            for (int i = 1; i < HELD; i++) best = max(best, keys[i]);
            uint32_t top = __reduce_max_sync(~0U, best);
#pragma unroll
            for (int i = HELD - 1; i >= 0; i--) first = keys[i] == best ? expert_at(i) : first;
            int winner = __reduce_min_sync(~0U, best == top ? first : EXPERTS_MAX);
#pragma unroll
            for (int i = 0; i < HELD; i++) keys[i] = expert_at(i) == winner ? 0 : keys[i];
            if (lane == slot) expert = winner, key = top;
        }
    }

    __device__ __forceinline__ float sigmoid_at(int output) const {
        float sum = 0;
#pragma unroll 4
        for (int slice = 0; slice < job.score_slices; slice++) sum += __ldcg(scores(slice) + output);
        return sigmoid(sum * scale);
    }

    __device__ __forceinline__ float shared_weight() const {
        return job.has_shared_gate ? sigmoid_at(job.count) : 1;
    }

    // Of the lane's slot, once all are filled.
    __device__ __forceinline__ float weight() const {
        bool is_routed = lane < job.chosen;
        float factor = is_routed && job.expert_scales ? __ldg(job.expert_scales + expert) : 1;
        if (job.choice_bias) {
            float own = is_routed ? sigmoid_at(expert) : 0, total = warp_total(own) + 1e-20F;
            return is_routed ? __fdividef(own, job.renormalizes ? total : 1) * factor : shared_weight();
        }
        float top = score_of(__shfl_sync(~0U, key, 0)), own = is_routed ? expf(score_of(key) - top) : 0, total = own;
        if (!job.renormalizes) {
#pragma unroll
            for (uint32_t other : keys) total += other ? __expf(score_of(other) - top) : 0;
        }
        total = warp_total(total);
        return is_routed ? __fdividef(own, total) * factor : shared_weight();
    }
};

// Calls `body` with the row's Ranking, of which the first `slots` are filled.
template <typename Body>
__device__ __forceinline__ void with_ranking(const MoeJob &job, int row, int slots, Body body) {
    auto rank = [&](auto ranking) {
        ranking.load();
        ranking.fill_slots(slots);
        body(ranking);
    };
    int lane = threadIdx.x % 32;
    if (job.count <= 32 * 8)
        rank(Ranking<8>{job, row, lane});
    else
        rank(Ranking<EXPERTS_MAX / 32>{job, row, lane});
}
