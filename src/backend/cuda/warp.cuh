// Small device helpers of attention, the delta rule and the sample.
#pragma once

#include "backend/cuda/launch.cuh"
#include "backend/cuda/thread.cuh"

constexpr unsigned ALL_LANES = 0xffffffffU;

// Every lane gets the same bits.
__device__ __forceinline__ float sum_over_warp(float value) {
#pragma unroll
    for (int distance = 16; distance > 0; distance /= 2) value += __shfl_xor_sync(ALL_LANES, value, distance);
    return value;
}

// These flush subnormals, and so take one instruction each.
__device__ __forceinline__ float power_of_two(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

__device__ __forceinline__ float inverse(float x) {
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

__device__ __forceinline__ float inverse_root(float x) {
    asm("rsqrt.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

__device__ __forceinline__ float logistic(float x) {
    return inverse(1 + power_of_two(x * (float)-M_LOG2E));
}

__device__ __forceinline__ void prefetch(const void *address) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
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

// A span's snapshots are numbered from 0, and after them comes its own state. Returns that one if its rings keep this
// position, which is among its last, and otherwise NULL.
__device__ __forceinline__ void *ring_owner(const DeviceSpan &span, int index, int position) {
    InlineSnapshot snapshot =
        index < span.snapshot_count ? span.snapshots[index] : InlineSnapshot{span.row_count, (Slab *)span.state};
    int distance = span.first_position + snapshot.row_count - position;
    return distance > 0 && distance <= RING_POSITIONS ? snapshot.state : nullptr;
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
