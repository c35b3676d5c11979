// Hopper's wgmma for quarters of a warpgroup's four tiles, with the inputs in shared memory.
#pragma once

#include "backend/cuda/matmul/matmul.cuh"

constexpr int SWIZZLE_BYTES = 8 * OPERAND_LINE_BYTES; // the swizzle repeats after this, and slots are aligned to it

// Keeps their unpacking from sinking past the fence in multiply_described.
__device__ __forceinline__ void settle_fragments(uint32_t (&fragments)[4][4]) {
#pragma unroll
    for (int i = 0; i < 16; i++) asm volatile("" : "+r"(fragments[i / 4][i % 4]));
}

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

#define SUMS_1(i) "+f"(sums[i][0]), "+f"(sums[i][1]), "+f"(sums[i][2]), "+f"(sums[i][3])
#define SUMS_2(i) SUMS_1(i), SUMS_1(i + 1)
#define SUMS_4(i) SUMS_2(i), SUMS_2(i + 2)
#define SUMS_8(i) SUMS_4(i), SUMS_4(i + 4)
#define FACTORS "r"(weights[0]), "r"(weights[1]), "r"(weights[2]), "r"(weights[3]), "l"(inputs)
#define FIRST_8 "%0, %1, %2, %3, %4, %5, %6, %7"
#define FIRST_16 FIRST_8 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define FIRST_24 FIRST_16 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define FIRST_32 FIRST_24 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define FIRST_40 FIRST_32 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define FIRST_48 FIRST_40 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define FIRST_56 FIRST_48 ", %48, %49, %50, %51, %52, %53, %54, %55"
#define FIRST_64 FIRST_56 ", %56, %57, %58, %59, %60, %61, %62, %63"
#define WGMMA(rows, sum_list, factor_list)                                                                             \
    "wgmma.mma_async.sync.aligned.m64n" #rows "k16.f32.f16.f16 {" sum_list "}, " factor_list ", 1, 1, 1, 0;"

template <int GROUPS>
__device__ __forceinline__ void start_step(float (*sums)[4], const uint32_t (&weights)[4], uint64_t inputs) {
    if constexpr (GROUPS == 2)
        asm volatile(WGMMA(16, FIRST_8, "{%8, %9, %10, %11}, %12") : SUMS_2(0) : FACTORS);
    else if constexpr (GROUPS == 4)
        asm volatile(WGMMA(32, FIRST_16, "{%16, %17, %18, %19}, %20") : SUMS_4(0) : FACTORS);
    else if constexpr (GROUPS == 6)
        asm volatile(WGMMA(48, FIRST_24, "{%24, %25, %26, %27}, %28") : SUMS_4(0), SUMS_2(4) : FACTORS);
    else if constexpr (GROUPS == 8)
        asm volatile(WGMMA(64, FIRST_32, "{%32, %33, %34, %35}, %36") : SUMS_8(0) : FACTORS);
    else if constexpr (GROUPS == 10)
        asm volatile(WGMMA(80, FIRST_40, "{%40, %41, %42, %43}, %44") : SUMS_8(0), SUMS_2(8) : FACTORS);
    else if constexpr (GROUPS == 12)
        asm volatile(WGMMA(96, FIRST_48, "{%48, %49, %50, %51}, %52") : SUMS_8(0), SUMS_4(8) : FACTORS);
    else if constexpr (GROUPS == 14)
        asm volatile(WGMMA(112, FIRST_56, "{%56, %57, %58, %59}, %60") : SUMS_8(0), SUMS_4(8), SUMS_2(12) : FACTORS);
    else
        asm volatile(WGMMA(128, FIRST_64, "{%64, %65, %66, %67}, %68") : SUMS_8(0), SUMS_8(8) : FACTORS);
}

// The low word of a matrix descriptor. Adding bytes / 16 moves it.
__device__ __forceinline__ uint32_t describe_lines(uint32_t lines) {
    return (lines / 16 & 0x3fff) | 1 << 16;
}

// Adds to the sums of the first GROUPS groups of 8 rows, and waits for them.
template <int GROUPS, int QUARTERS = 1, int QUARTER_BYTES = 0>
__device__ __forceinline__ void multiply_described(float (*sums)[4], const uint32_t (*fragments)[4][4],
                                                   uint32_t start) {
    // The high word: a 128-byte swizzle, and the stride between groups of 8 rows.
    constexpr uint64_t SHAPE = 1ULL << 62 | (uint64_t)(SWIZZLE_BYTES / 16) << 32;
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
    for (int step = 0; step < 4 * QUARTERS; step++)
        start_step<GROUPS>(sums, fragments[step / 4][step % 4],
                           SHAPE | (start + step / 4 * QUARTER_BYTES / 16 + step % 4 * 2));
    asm volatile("wgmma.commit_group.sync.aligned;\nwgmma.wait_group.sync.aligned 0;" ::: "memory");
}

// Keeps whatever reads them after the last wait.
template <int GROUPS> __device__ __forceinline__ void settle_sums(float (*sums)[4]) {
#pragma unroll
    for (int group = 0; group < GROUPS; group++) asm volatile("" : SUMS_1(group));
}

#endif
