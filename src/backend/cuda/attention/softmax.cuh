// Attention's arithmetic outside the tensor cores: the running softmax within a segment, and the merge of segments.
//
// Arrays are tensor-core accumulators. A warp holds 16 queries; a thread has, of queries lane / 4 and lane / 4 + 8,
// columns 8j + 2 (lane % 4) and the next, as elements 4j, 4j + 1 and 4j + 2, 4j + 3.
#pragma once

#include "backend/cuda/attention/job.cuh"

constexpr float NO_REFERENCE = -1e30F; // finite, so that a query that sees no key gets weights of zero

// A reference moves only when a score passes it by this much, so sums are seldom rescaled. Weights still fit f16.
constexpr float REFERENCE_SLACK = 8;

// Merges flush subnormals, because the memory system's own addition does.
__device__ __forceinline__ float merge_multiply(float a, float b) {
    float result;
    asm("mul.rn.ftz.f32 %0, %1, %2;" : "=f"(result) : "f"(a), "f"(b));
    return result;
}

__device__ __forceinline__ float merge_add(float a, float b) {
    float result;
    asm("add.rn.ftz.f32 %0, %1, %2;" : "=f"(result) : "f"(a), "f"(b));
    return result;
}

struct Merge {
    float earlier, later; // factors

    __device__ __forceinline__ Merge(float earlier, float later) : earlier(earlier), later(later) {
    }

    // Advances `merged` past one more segment.
    __device__ __forceinline__ Merge(Weighting &merged, Weighting segment) {
        float reference = segment.reference > merged.reference + REFERENCE_SLACK ? segment.reference : merged.reference;
        earlier = power_of_two(merged.reference - reference);
        later = power_of_two(segment.reference - reference);
        merged = {reference, apply(merged.total, segment.total)};
    }

    __device__ __forceinline__ float apply(float total, float sum) const {
        return merge_add(merge_multiply(total, earlier), merge_multiply(sum, later));
    }
};

struct Softmax {
    Weighting weighting[2] = {{NO_REFERENCE, 0}, {NO_REFERENCE, 0}}; // totals are the thread's share until finish()
    float rescale[2];
    int first_key[2], last_key[2]; // that each query sees, counted from the item's first
    int all_see_from, all_see_before;

    // Of a warp's queries from this position on, which see all keys up to their own or up to `ahead`.
    __device__ __forceinline__ Softmax(int position, int ahead) {
        for (int i = 0; i < 2; i++) {
            first_key[i] = 0;
            last_key[i] = max(position + (int)threadIdx.x % 32 / 4 + 8 * i, ahead);
        }
        all_see_from = 0;
        all_see_before = max(position, ahead) + 1;
    }

    __device__ __forceinline__ Softmax(const AttentionJob &job, const Item &item, int warp_query) {
        int group = job.group;
        for (int i = 0; i < 2; i++) {
            int query = warp_query + (int)threadIdx.x % 32 / 4 + 8 * i, position = (item.query_origin + query) / group;
            first_key[i] = position - item.window + 1 - item.first_key;
            if (job.rows_after) position += __ldcg(job.rows_after + item.query_line + min(query, item.query_count - 1));
            last_key[i] = max(position, item.ahead) - item.first_key;
        }
        all_see_from = (item.query_origin + item.query_count - 1) / group - item.window + 1 - item.first_key;
        all_see_before = max(item.query_origin / group, item.ahead) + 1 - item.first_key;
    }

    // Turns the scores of the keys from `key` on into weights.
    template <int N> __device__ __forceinline__ void weigh(float (&scores)[N], int key, float scale) {
        if (key < all_see_from || key + 2 * N > all_see_before) {
            int own_key = key + (int)threadIdx.x % 4 * 2;
#pragma unroll
            for (int i = 0; i < N; i++) {
                int offset = i / 4 * 8 + i % 2, query = i / 2 % 2;
                if (offset < first_key[query] - own_key || offset > last_key[query] - own_key) scores[i] = -INFINITY;
            }
        }
#pragma unroll
        for (int query = 0; query < 2; query++) {
            float *own = scores + 2 * query, even = own[0], odd = own[1];
#pragma unroll
            for (int i = 4; i < N; i += 4) even = fmaxf(even, own[i]), odd = fmaxf(odd, own[i + 1]);
            float greatest = fmaxf(even, odd);
            greatest = fmaxf(greatest, __shfl_xor_sync(ALL_LANES, greatest, 1));
            greatest = fmaxf(greatest, __shfl_xor_sync(ALL_LANES, greatest, 2)) * scale;

            float before = weighting[query].reference;
            float reference = greatest > before + REFERENCE_SLACK ? greatest : before, total = 0;
            rescale[query] = power_of_two(before - reference);
#pragma unroll
            for (int i = 0; i < N; i += 4) {
                own[i] = power_of_two(fmaf(own[i], scale, -reference));
                own[i + 1] = power_of_two(fmaf(own[i + 1], scale, -reference));
                total += own[i] + own[i + 1];
            }
            weighting[query] = {reference, fmaf(weighting[query].total, rescale[query], total)};
        }
    }

    // Brings the sums so far to the reference of the latest weights.
    template <int N> __device__ __forceinline__ void follow_reference(float (&sums)[N]) const {
        if (!__any_sync(ALL_LANES, rescale[0] != 1 || rescale[1] != 1)) return;
#pragma unroll
        for (int i = 0; i < N; i++) sums[i] *= rescale[i / 2 % 2];
    }

    __device__ __forceinline__ void finish() {
        for (Weighting &own : weighting) {
            own.total += __shfl_xor_sync(ALL_LANES, own.total, 1);
            own.total += __shfl_xor_sync(ALL_LANES, own.total, 2);
        }
    }
};

// Words 4k to 4k + 3 are then the tensor cores' left operand for keys 16k on.
template <int N> __device__ __forceinline__ void pack_weights(uint32_t (&packed)[N / 2], const float (&weights)[N]) {
#pragma unroll
    for (int i = 0; i < N / 2; i++)
        asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(packed[i]) : "f"(weights[2 * i + 1]), "f"(weights[2 * i]));
}

__device__ __forceinline__ Weighting load_weighting(const Weighting *from) {
    float2 loaded = __ldcg((const float2 *)from);
    return {loaded.x, loaded.y};
}

// Where a thread's part of an item's result goes.
struct Destination {
    float4 *sums;
    Weighting *weighting;
    int query_stride; // from its first query's sums to its second's
    bool present[2], keeps_weighting;

    __device__ __forceinline__ Destination(const AttentionJob &job, const Item &item, int head, int warp_query,
                                           int first_column) {
        int lane = threadIdx.x % 32, query = warp_query + lane / 4;
        size_t line = (size_t)head * job.sum_lines + item.sum_line + query;
        sums = (float4 *)(job.sums + line * job.head_size + first_column) + lane % 4;
        weighting = job.weightings + line;
        query_stride = 8 * job.head_size / 4;
        present[0] = query < item.query_count;
        present[1] = query + 8 < item.query_count;
        keeps_weighting = first_column == 0 && lane % 4 == 0;
    }

    // A query's sums come in fours, one for each 16 columns.
    __device__ __forceinline__ static float4 four(const float *own, int query, int index) {
        own += 8 * index + 2 * query;
        return {own[0], own[1], own[4], own[5]};
    }

    __device__ __forceinline__ float4 *place(int query, int index) const {
        return sums + query * query_stride + 4 * index;
    }

    template <int N> __device__ __forceinline__ void store(const float (&own)[N], const Softmax &softmax) const {
#pragma unroll
        for (int query = 0; query < 2; query++) {
            if (!present[query]) continue;
#pragma unroll
            for (int i = 0; i < N / 8; i++) __stcg(place(query, i), four(own, query, i));
            if (keeps_weighting) weighting[8 * query] = softmax.weighting[query];
        }
    }

    __device__ __forceinline__ void load_weightings(Weighting (&merged)[2]) const {
#pragma unroll
        for (int query = 0; query < 2; query++)
            if (present[query]) merged[query] = load_weighting(weighting + 8 * query);
    }

    template <int N>
    __device__ __forceinline__ void add_in_memory(const float (&own)[N], int query, float factor) const {
#pragma unroll
        for (int i = 0; i < N / 8; i++) {
            float4 sum = four(own, query, i);
            asm volatile("red.relaxed.gpu.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(place(query, i)),
                         "f"(merge_multiply(sum.x, factor)), "f"(merge_multiply(sum.y, factor)),
                         "f"(merge_multiply(sum.z, factor)), "f"(merge_multiply(sum.w, factor))
                         : "memory");
        }
    }

    template <int N> __device__ __forceinline__ void read_and_add(const float (&own)[N], int query, Merge merge) const {
        constexpr int IN_FLIGHT = MIN(N / 8, 8);
#pragma unroll
        for (int first = 0; first < N / 8; first += IN_FLIGHT) {
            float4 totals[IN_FLIGHT];
#pragma unroll
            for (int i = 0; i < IN_FLIGHT; i++) totals[i] = __ldcg(place(query, first + i));
#pragma unroll
            for (int i = 0; i < IN_FLIGHT; i++) {
                float4 total = totals[i], sum = four(own, query, first + i);
                *place(query, first + i) = {merge.apply(total.x, sum.x), merge.apply(total.y, sum.y),
                                            merge.apply(total.z, sum.z), merge.apply(total.w, sum.w)};
            }
        }
    }

    // On Hopper the L2 cache can do the addition, which spares reading the total back.
    template <bool HOPPER, int N>
    __device__ __forceinline__ void merge(const float (&own)[N], const Softmax &softmax, Weighting (&merged)[2]) const {
#pragma unroll
        for (int query = 0; query < 2; query++) {
            if (!present[query]) continue;
            Merge merge(merged[query], softmax.weighting[query]);
            if constexpr (HOPPER) {
                if (merge.earlier == 1) add_in_memory(own, query, merge.later);
            }
            if (!HOPPER || merge.earlier != 1) read_and_add(own, query, merge);
            if (keeps_weighting) weighting[8 * query] = merged[query];
        }
    }
};

// Items are taken in order, so the one waited for is always running or done.
__device__ __forceinline__ void wait_for_segments(const int *merged_segments, int count) {
    int merged;
    do asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(merged) : "l"(merged_segments) : "memory");
    while (merged != count);
}

__device__ __forceinline__ void publish_segments(int *merged_segments, int count) {
    asm volatile("st.release.gpu.global.s32 [%0], %1;" ::"l"(merged_segments), "r"(count) : "memory");
}
