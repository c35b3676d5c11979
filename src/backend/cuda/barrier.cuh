// Rings in shared memory that some warps fill and others empty, and the copies that fill them.
#pragma once

#include "backend/cuda/launch.cuh"
#include "backend/cuda/thread.cuh"

// 16 bytes.
__device__ __forceinline__ void start_copy(uint32_t to, const void *from) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to), "l"(from) : "memory");
}

// Without a branch.
__device__ __forceinline__ void start_copy_if(bool wanted, uint32_t to, const void *from) {
    asm volatile("{\n.reg .pred wanted;\nsetp.ne.s32 wanted, %2, 0;\n"
                 "@wanted cp.async.cg.shared.global [%0], [%1], 16;\n}" ::"r"(to),
                 "l"(from), "r"((int)wanted)
                 : "memory");
}

// A hint, which only Hopper's copy engine takes. `bytes` is a multiple of 16.
__device__ __forceinline__ void prefetch_to_l2(const void *from, int bytes) {
#if __CUDA_ARCH__ >= 900
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes));
#endif
}

// True in one lane of a whole warp. The compiler knows that, and keeps what the lane does free of loops over lanes.
__device__ __forceinline__ bool is_elected() {
    int elected = threadIdx.x % 32 == 0;
#if __CUDA_ARCH__ >= 900
    asm volatile("{\n.reg .pred one;\nelect.sync _|one, 0xffffffff;\nselp.s32 %0, 1, 0, one;\n}" : "=r"(elected));
#endif
    return elected;
}

struct Barrier {
    uint32_t address;

    __device__ __forceinline__ void create(int arrivals) const {
        asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(address), "r"(arrivals) : "memory");
    }

    __device__ __forceinline__ void arrive() const {
        asm volatile("{\n.reg .b64 state;\nmbarrier.arrive.shared.b64 state, [%0];\n}" ::"r"(address) : "memory");
    }

    // Once all of this thread's start_copy calls so far are done.
    __device__ __forceinline__ void arrive_after_copies() const {
        asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(address) : "memory");
    }

    __device__ __forceinline__ void await(uint32_t parity) const {
#if __CUDA_ARCH__ >= 900
        asm volatile("{\n.reg .pred done;\nagain:\nmbarrier.try_wait.parity.shared.b64 done, [%0], %1;\n"
                     "@!done bra again;\n}" ::"r"(address),
                     "r"(parity)
                     : "memory");
#else
        asm volatile("{\n.reg .pred done;\nagain:\nmbarrier.test_wait.parity.shared.b64 done, [%0], %1;\n"
                     "@!done nanosleep.u32 32;\n@!done bra again;\n}" ::"r"(address),
                     "r"(parity)
                     : "memory");
#endif
    }

    // By a whole warp, which counts as one arrival.
    __device__ __forceinline__ void arrive_once() const {
#if __CUDA_ARCH__ >= 900
        asm volatile(
            "{\n.reg .pred one;\nelect.sync _|one, 0xffffffff;\n@one mbarrier.arrive.shared.b64 _, [%0];\n}" ::"r"(
                address)
            : "memory");
#endif
    }

    // Hopper's copy engine. The phase waits for these bytes too, so call it before the last arrival.
    // Bytes that are READ_ONCE leave L2 first, and so do not push out the activations and the prefetched weights.
    template <bool READ_ONCE = false>
    __device__ __forceinline__ void start_bulk_copy(uint32_t to, const void *from, int bytes) const {
#if __CUDA_ARCH__ >= 900
        asm volatile("mbarrier.expect_tx.shared.b64 [%0], %1;" ::"r"(address), "r"(bytes) : "memory");
        start_expected_copy<READ_ONCE>(to, from, bytes);
#endif
    }

    // The same for several copies, whose bytes are announced together.
    __device__ __forceinline__ void arrive_expecting(int bytes) const {
#if __CUDA_ARCH__ >= 900
        asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(address), "r"(bytes) : "memory");
#endif
    }

    template <bool READ_ONCE = false>
    __device__ __forceinline__ void start_expected_copy(uint32_t to, const void *from, int bytes) const {
#if __CUDA_ARCH__ >= 900
#define BULK_COPY "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"
#define OPERANDS "r"(to), "l"(from), "r"(bytes), "r"(address)
        if constexpr (READ_ONCE)
            asm volatile("{\n.reg .b64 policy;\ncreatepolicy.fractional.L2::evict_first.b64 policy;\n" BULK_COPY
                         ".L2::cache_hint [%0], [%1], %2, [%3], policy;\n}" ::OPERANDS
                         : "memory");
        else
            asm volatile(BULK_COPY " [%0], [%1], %2, [%3];" ::OPERANDS : "memory");
#undef BULK_COPY
#undef OPERANDS
#endif
    }
};

// A place in a ring. Each stage has a barrier that says it is full, and one that says it is spent.
struct Ring {
    static constexpr int BARRIER_BYTES = 16; // of a stage
    uint32_t barriers;
    int stages;
    int stage = 0;
    uint32_t lap = 0; // modulo 2

    // By one thread, before a __syncthreads().
    __device__ __forceinline__ void create(int fillers, int spenders) const {
        for (Ring ring = *this; !ring.lap; ring.advance()) {
            ring.full().create(fillers);
            ring.spent().create(spenders);
        }
#if __CUDA_ARCH__ >= 900
        asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
    }

    __device__ __forceinline__ Barrier full() const {
        return {barriers + stage * BARRIER_BYTES};
    }

    __device__ __forceinline__ Barrier spent() const {
        return {full().address + 8};
    }

    __device__ __forceinline__ void advance() {
        if (++stage == stages) stage = 0, lap ^= 1;
    }

    // The place up to a lap ago. Before the first, there is no data to wait for.
    __device__ __forceinline__ Ring back(int steps) const {
        return {barriers, stages, stage - steps + (stage < steps ? stages : 0), lap ^ (stage < steps)};
    }

    __device__ __forceinline__ void await_room() const {
        spent().await(lap ^ 1);
    }

    __device__ __forceinline__ void await_data() const {
        full().await(lap);
    }

    // By a whole warp, which counts as one spender. Its last loads from the stage may still be queued behind another
    // block's misses. A plain arrival would overtake them, and so could the next bulk copy. This one queues behind
    // them.
    __device__ __forceinline__ void release() {
        __syncwarp();
        if (threadIdx.x % 32 == 0) spent().arrive_after_copies();
        advance();
    }
};
