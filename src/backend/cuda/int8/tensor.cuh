// The tensor cores' instructions. Of 16 outputs by 8 rows, lane 4g + t holds lines g and g + 8 for rows 2t and 2t + 1.
#pragma once

#include "backend/cuda/warp.cuh"

#include <cuda_fp16.h>

// This keeps the compiler from holding a value's parts, or what follows from it, in other registers.
__device__ __forceinline__ unsigned opaque(unsigned value) {
    asm volatile("" : "+r"(value));
    return value;
}

__device__ __forceinline__ void load_matrices(uint32_t *to, const void *line) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(shared_offset(line))
                 : "memory");
}

// 16 outputs by 8 rows, over 32 columns.
__device__ __forceinline__ void multiply_unit(int (&dots)[4], const uint32_t *a, const uint32_t *b) {
    asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
        "{%0, %1, %2, %3};"
        : "+r"(dots[0]), "+r"(dots[1]), "+r"(dots[2]), "+r"(dots[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

// Over 16.
__device__ __forceinline__ void multiply_group(int (&dots)[4], const uint32_t *a, uint32_t b) {
    asm("mma.sync.aligned.m16n8k16.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
        : "+r"(dots[0]), "+r"(dots[1]), "+r"(dots[2]), "+r"(dots[3])
        : "r"(a[0]), "r"(a[1]), "r"(b));
}

// Suboffsets times sums of codes. All are small integers, so this is exact too.
__device__ __forceinline__ void multiply_halves(float (&sums)[4], const uint32_t *a, const uint32_t *b) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
        "{%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

// Each half of the word is a number below 1024, and 1024 + n has the bits of 1024 and of n.
__device__ __forceinline__ uint32_t small_halves(uint32_t numbers) {
    numbers |= 0x64006400;
    __half2 halves = __hsub2(*(__half2 *)&numbers, __float2half2_rn(1024));
    return *(uint32_t *)&halves;
}
