// The instructions and the arithmetic that the two FP8 matmul kernels share.
//
// Of 64 lines times N, lane 4g + t of warp w holds the dots [4j] and [4j + 1] for line 16w + g, and [4j + 2] and
// [4j + 3] for line 16w + g + 8. The even ones are with the other side's line 8j + 2t, and the odd ones with the next.
#pragma once

#include "backend/cuda/barrier.cuh"
#include "backend/cuda/fp8/round.cuh"
#include "backend/cuda/matmul/activation.cuh"

constexpr int LINES_ALIGNMENT = 8 * FP8_BLOCK; // the swizzle repeats after this
constexpr int GROUP_LINES = 64, GROUP_THREADS = 128;
constexpr int STEP_BYTES = 32, BLOCK_STEPS = FP8_BLOCK / STEP_BYTES;

// A part's outputs in runs of `size`, numbered through all parts that write outputs. A run in BF16 is twice the work,
// so an empty one follows it.
struct OutputRun {
    int part, first_output;
    bool is_empty;
};

__host__ __device__ __forceinline__ int run_count(const Fp8Weights &weights, int size) {
    return CEIL_DIV(weights.outputs, size) << weights.is_bf16;
}

__host__ __device__ __forceinline__ int run_count(const Fp8Matmul &matmul, int size) {
    int count = 0;
    for (int i = 0; i < fp8_output_parts(&matmul); i++) count += run_count(matmul.parts[i].weights, size);
    return count;
}

// Those past the last are empty too.
__device__ __forceinline__ OutputRun run_at(const Fp8Matmul &matmul, int size, int index) {
#pragma unroll 1
    for (int part = 0; part < fp8_output_parts(&matmul); part++) {
        const Fp8Weights &weights = matmul.parts[part].weights;
        if (index < run_count(weights, size))
            return {part, (index >> weights.is_bf16) * size, weights.is_bf16 && index % 2};
        index -= run_count(weights, size);
    }
    return {0, 0, true};
}

__device__ __forceinline__ const Fp8Weights &run_weights(const Fp8Matmul &matmul, OutputRun run) {
    return matmul.parts[run.part].weights;
}

__device__ __forceinline__ const Fp8Rows &run_input(const Fp8Matmul &matmul, OutputRun run) {
    return run_weights(matmul, run).is_bf16 ? matmul.bf16_input : matmul.input;
}

constexpr int TILE_BYTES = FP8_TILE * FP8_BLOCK; // of one block

// For the first block. The next one's are TILE_BYTES on.
__device__ __forceinline__ const uint8_t *run_codes(const Fp8Matmul &matmul, OutputRun run) {
    return run_weights(matmul, run).codes + (size_t)run.first_output * run_weights(matmul, run).blocks * FP8_BLOCK;
}

__device__ __forceinline__ const float *run_scales(const Fp8Matmul &matmul, OutputRun run) {
    return run_weights(matmul, run).block_scales + run.first_output / FP8_STRIP * run_weights(matmul, run).blocks;
}

// What stands in for an up's product, where a gate has none.
__device__ __forceinline__ float lone_gate_factor(const Fp8Matmul &matmul, int row, int output) {
    if (!matmul.factors || row >= matmul.row_count || output >= matmul.parts[0].weights.outputs) return 1;
    return __ldcg(matmul.factors + (size_t)row * matmul.factor_stride + output);
}

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

// With one special function where activate() has two. Its error, of x / 4,000, vanishes in the rounding to FP8.
__device__ __forceinline__ float activate_quickly(Activation activation, float x) {
    if (activation == ACTIVATION_RELU_SQUARED) return activate(activation, x);
    float half = x / 2, tanh;
    asm("tanh.approx.f32 %0, %1;" : "=f"(tanh) : "f"(activation_logit(activation, x) / 2));
    return fmaf(half, tanh, half);
}

// Lines in shared memory, as a factor of each step.
struct SharedLines {
    uint32_t start; // the low word of a descriptor, in units of 16 bytes

    __device__ __forceinline__ static SharedLines at(uint32_t lines) {
        return {1 << 16 | (lines / 16 & 0x3fff)};
    }

    __device__ __forceinline__ SharedLines operator+(uint32_t bytes) const {
        return {start + bytes / 16};
    }

    // The high word has the 128-byte swizzle, and the stride between groups of 8 lines.
    __device__ __forceinline__ uint64_t operator[](int step) const {
        return (uint64_t)(1 << 30 | LINES_ALIGNMENT / 16) << 32 | (*this + step * STEP_BYTES).start;
    }
};

#define DOTS_4(i) "+f"(dots[i]), "+f"(dots[i + 1]), "+f"(dots[i + 2]), "+f"(dots[i + 3])
#define DOTS_8(i) DOTS_4(i), DOTS_4(i + 4)
#define DOTS_16(i) DOTS_8(i), DOTS_8(i + 8)
#define DOTS_32(i) DOTS_16(i), DOTS_16(i + 16)
#define LIST_4 "%0, %1, %2, %3"
#define LIST_8 LIST_4 ", %4, %5, %6, %7"
#define LIST_16 LIST_8 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define LIST_32 LIST_16 ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define LIST_48 LIST_32 ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47"
#define LIST_64 LIST_48 ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define WGMMA(n, shape, dot_list, factor_list, ending)                                                                 \
    "wgmma.mma_async.sync.aligned.m64n" #n shape " {" dot_list "}, " factor_list ending
#define START_STEP(n, dot_list, factor_list, ...)                                                                      \
    if constexpr (COUNT == n / 2 && BF16)                                                                              \
        asm volatile(WGMMA(n, "k16.f32.bf16.bf16", dot_list, factor_list, ", 1, 1, 0, 0;")                             \
                     : __VA_ARGS__                                                                                     \
                     : "l"(a), "l"(b), "n"((int)ADDS));                                                                \
    if constexpr (COUNT == n / 2 && !BF16)                                                                             \
    asm volatile(WGMMA(n, "k32.f32.e4m3.e4m3", dot_list, factor_list, ", 1, 1;")                                       \
                 : __VA_ARGS__                                                                                         \
                 : "l"(a), "l"(b), "n"((int)ADDS))

template <bool BF16, bool ADDS, int COUNT>
__device__ __forceinline__ void start_step(float (&dots)[COUNT], uint64_t a, uint64_t b) {
    START_STEP(8, LIST_4, "%4, %5, %6", DOTS_4(0));
    START_STEP(16, LIST_8, "%8, %9, %10", DOTS_8(0));
    START_STEP(32, LIST_16, "%16, %17, %18", DOTS_16(0));
    START_STEP(64, LIST_32, "%32, %33, %34", DOTS_32(0));
    START_STEP(128, LIST_64, "%64, %65, %66", DOTS_32(0), DOTS_32(32));
}

template <int COUNT> __device__ __forceinline__ void pin(float (&dots)[COUNT]) {
#pragma unroll
    for (float &dot : dots) asm volatile("" : "+f"(dot)::"memory");
}

// Starts on one block's dots, of the 64 lines of `first` with the 2 * COUNT lines of `second`.
template <bool BF16, int COUNT>
__device__ __forceinline__ void start_dots(float (&dots)[COUNT], SharedLines first, SharedLines second) {
    pin(dots);
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
    start_step<BF16, false>(dots, first[0], second[0]);
#pragma unroll
    for (int step = 1; step < BLOCK_STEPS; step++) start_step<BF16, true>(dots, first[step], second[step]);
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int COUNT> __device__ __forceinline__ void await_dots(float (&dots)[COUNT]) {
    asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
    pin(dots);
}

#endif
