// Small device helpers of attention, the delta rule and the draw.
#pragma once

#include "backend/cuda/launch.cuh"

constexpr unsigned ALL_LANES = 0xffffffffU;

// Every lane gets the same bits.
__device__ __forceinline__ float sum_over_warp(float value) {
#pragma unroll
    for (int distance = 16; distance > 0; distance /= 2) value += __shfl_xor_sync(ALL_LANES, value, distance);
    return value;
}

__device__ __forceinline__ float logistic(float x) {
    return __fdividef(1, 1 + __expf(-x));
}

__device__ __forceinline__ uint32_t shared_offset(const void *pointer) {
    return (uint32_t)__cvta_generic_to_shared(pointer);
}

// Starts copying 16 bytes to shared memory, or zeros where `present` is false.
__device__ __forceinline__ void start_copy(void *to, const void *from, bool present = true) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_offset(to)), "l"(from),
                 "r"(present ? 16 : 0)
                 : "memory");
}

// Every thread's copies are then visible to the whole block.
__device__ __forceinline__ void finish_copies() {
    asm volatile("cp.async.wait_all;" ::: "memory");
    __syncthreads();
}

// Hands out consecutive parts of a scratch buffer. Without a buffer it only adds up their sizes.
struct ScratchParts {
    void *buffer;
    size_t bytes = 0;

    template <typename T> T *take(size_t count) {
        T *part = buffer ? (T *)((char *)buffer + bytes) : nullptr;
        bytes += ROUND_UP(count * sizeof(T), 256);
        return part;
    }
};
