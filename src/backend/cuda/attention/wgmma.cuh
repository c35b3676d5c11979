// Hopper's instructions as attention uses them: barriers in shared memory, bulk copies and warpgroup matmuls.
#pragma once

#include "backend/cuda/attention/job.cuh"

struct alignas(8) Barrier {
    uint64_t state;

    __device__ __forceinline__ void init(int arrivals) {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_offset(this)), "r"(arrivals) : "memory");
    }

    __device__ __forceinline__ void arrive() {
        asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_offset(this)) : "memory");
    }

    __device__ __forceinline__ void arrive_expecting(int bytes) {
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_offset(this)), "r"(bytes)
                     : "memory");
    }

    // Phases count from 0. Waiting for phase -1 returns at once.
    __device__ __forceinline__ void wait(unsigned phase) {
        asm volatile("{ .reg .pred done;\n"
                     "again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
                     "@!done bra again; }" ::"r"(shared_offset(this)),
                     "r"(phase & 1)
                     : "memory");
    }

    __device__ __forceinline__ void copy(void *to, const void *from, int bytes) {
        asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
                         shared_offset(to)),
                     "l"(from), "r"(bytes), "r"(shared_offset(this))
                     : "memory");
    }
};

// Describes a swizzled tile. Adding bytes / 16 moves it. Where lines are the summed dimension, as for values, its
// columns continue a page's chunk further on.
__device__ __forceinline__ uint64_t tile_descriptor(uint32_t address) {
    constexpr uint64_t SWIZZLE_128_BYTES = 1ULL << 62;
    constexpr uint64_t LINE_GROUP_STRIDE = (uint64_t)(SWIZZLE_LINES * LINE_BYTES / 16) << 32;
    constexpr uint32_t CHUNK_STRIDE = PAGE_CHUNK_BYTES / 16 << 16;
    return SWIZZLE_128_BYTES | LINE_GROUP_STRIDE | (CHUNK_STRIDE + address / 16);
}

// Keeps the compiler from moving uses of registers across the start or end of an asynchronous matmul.
template <int N> __device__ __forceinline__ void pin(float (&values)[N]) {
#pragma unroll
    for (float &value : values) asm volatile("" : "+f"(value)::"memory");
}

template <int N> __device__ __forceinline__ void pin(uint32_t (&values)[N]) {
#pragma unroll
    for (uint32_t &value : values) asm volatile("" : "+r"(value)::"memory");
}

__device__ __forceinline__ void matmuls_begin() {
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

__device__ __forceinline__ void matmuls_commit() {
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int STILL_RUNNING> __device__ __forceinline__ void matmuls_wait() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(STILL_RUNNING) : "memory");
}

// clang-format off
#define SUMS_4(c, a, i) c(a[i]), c(a[i + 1]), c(a[i + 2]), c(a[i + 3])
#define SUMS_16(c, a, i) SUMS_4(c, a, i), SUMS_4(c, a, i + 4), SUMS_4(c, a, i + 8), SUMS_4(c, a, i + 12)
#define SUMS_32(c, a, i) SUMS_16(c, a, i), SUMS_16(c, a, i + 16)
#define TEN(d) ", %" #d "0, %" #d "1, %" #d "2, %" #d "3, %" #d "4, %" #d "5, %" #d "6, %" #d "7, %" #d "8, %" #d "9"
#define FIRST_10 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9"
#define FIRST_30 FIRST_10 TEN(1) TEN(2)
#define FIRST_60 FIRST_30 TEN(3) TEN(4) TEN(5)
#define FIRST_120 FIRST_60 TEN(6) TEN(7) TEN(8) TEN(9) TEN(10) TEN(11)
#define WGMMA(n) "wgmma.mma_async.sync.aligned.m64n" #n "k16.f32.f16.f16 "
#define WEIGHTS_AND_VALUES "r"(weights[0]), "r"(weights[1]), "r"(weights[2]), "r"(weights[3]), "l"(values)

// 64 queries times 64 keys, over 16 dimensions.
__device__ __forceinline__ void start_scores(float (&scores)[32], uint64_t queries, uint64_t keys, bool adds) {
    if (adds)
        asm volatile(WGMMA(64) "{" FIRST_30 ", %30, %31}, %32, %33, 1, 1, 1, 0, 0;"
                     : SUMS_32("+f", scores, 0) : "l"(queries), "l"(keys));
    else
        asm volatile(WGMMA(64) "{" FIRST_30 ", %30, %31}, %32, %33, 0, 1, 1, 0, 0;"
                     : SUMS_32("=f", scores, 0) : "l"(queries), "l"(keys));
}

// 64 queries' weights times the values of 16 keys.
__device__ __forceinline__ void start_sums(float (&sums)[16], const uint32_t *weights, uint64_t values) {
    asm volatile(WGMMA(32) "{" FIRST_10 ", %10, %11, %12, %13, %14, %15}, {%16, %17, %18, %19}, %20, 1, 1, 1, 1;"
                 : SUMS_16("+f", sums, 0) : WEIGHTS_AND_VALUES);
}

__device__ __forceinline__ void start_sums(float (&sums)[40], const uint32_t *weights, uint64_t values) {
    asm volatile(WGMMA(80) "{" FIRST_30 TEN(3) "}, {%40, %41, %42, %43}, %44, 1, 1, 1, 1;"
                 : SUMS_32("+f", sums, 0), SUMS_4("+f", sums, 32), SUMS_4("+f", sums, 36) : WEIGHTS_AND_VALUES);
}

__device__ __forceinline__ void start_sums(float (&sums)[32], const uint32_t *weights, uint64_t values) {
    asm volatile(WGMMA(64) "{" FIRST_30 ", %30, %31}, {%32, %33, %34, %35}, %36, 1, 1, 1, 1;"
                 : SUMS_32("+f", sums, 0) : WEIGHTS_AND_VALUES);
}

__device__ __forceinline__ void start_sums(float (&sums)[64], const uint32_t *weights, uint64_t values) {
    asm volatile(WGMMA(128) "{" FIRST_60 ", %60, %61, %62, %63}, {%64, %65, %66, %67}, %68, 1, 1, 1, 1;"
                 : SUMS_32("+f", sums, 0), SUMS_32("+f", sums, 32) : WEIGHTS_AND_VALUES);
}

__device__ __forceinline__ void start_sums(float (&sums)[128], const uint32_t *weights, uint64_t values) {
    asm volatile(WGMMA(256) "{" FIRST_120 ", %120, %121, %122, %123, %124, %125, %126, %127}, "
                 "{%128, %129, %130, %131}, %132, 1, 1, 1, 1;"
                 : SUMS_32("+f", sums, 0), SUMS_32("+f", sums, 32), SUMS_32("+f", sums, 64), SUMS_32("+f", sums, 96)
                 : WEIGHTS_AND_VALUES);
}
// clang-format on
