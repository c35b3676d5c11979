// FP8 matmuls for few rows, which are bound by reading the weights.
//
// A warpgroup takes a tile of outputs, with the weights as the tensor cores' first factor, so that it holds totals only
// for the rows that there are. A thread of its own keeps its ring in shared memory full, and starts on the weights
// before the kernel before has ended. So that all end together, every multiprocessor that works has one block, with
// the same number of warpgroups.
#include "backend/cuda/fp8/tensor.cuh"

namespace {

constexpr int TILE_THREADS = GROUP_THREADS + 32, GROUPS_MAX = 3;
constexpr int SHARED_BYTES = 224 << 10;       // the rounding kernels fit beside it
constexpr int PLAIN_SHARED_BYTES = 190 << 10; // and beside this, the delta rule

struct Plan {
    int groups, group_bytes, stages;
    int working; // of the blocks
};

// A stage has two slots of weights: one block of a gate and of its up, or else two blocks of one matrix, whose chains
// on the tensor cores then overlap. The inputs' lines and scales lie as they do in the device's memory.
template <int ROWS, bool PAIRED> struct Layout {
    static constexpr int BLOCKS = PAIRED ? 1 : 2, MATRICES = 2 / BLOCKS;
    struct Lines {
        uint8_t weights[2][TILE_BYTES], inputs[BLOCKS * ROWS * FP8_BLOCK];
    };
    struct Scales {
        float inputs[BLOCKS * ROWS];
    };
    static constexpr int STAGE_BYTES = sizeof(Lines) + sizeof(Scales) + Ring::BARRIER_BYTES;

    Lines *lines;
    Scales *scales;
    uint8_t *barriers;
    float *weight_scales; // [block][matrix]

    __device__ __forceinline__ Layout(uint8_t *shared, int stages) {
        lines = (Lines *)shared;
        scales = (Scales *)(lines + stages);
        barriers = (uint8_t *)(scales + stages);
        weight_scales = (float *)(barriers + stages * Ring::BARRIER_BYTES);
    }
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

// By one thread.
template <typename Shared>
__device__ __forceinline__ void fetch(const Fp8Matmul &matmul, OutputRun at, const Shared &shared, Ring ring) {
    const uint8_t *codes[2] = {run_codes(matmul, at),
                               run_codes(matmul, {at.part + Shared::MATRICES - 1, at.first_output})};
    const Fp8Rows &input = run_input(matmul, at);
    int blocks = run_weights(matmul, at).blocks;
    auto count_from = [&](int block) { return min(Shared::BLOCKS, blocks - block); };
    auto fetch_weights = [&](const Ring &place, int block) {
        int count = count_from(block);
        place.full().arrive_expecting(count *
                                      (Shared::MATRICES * TILE_BYTES + input.capacity * (FP8_BLOCK + sizeof(float))));
#pragma unroll
        for (int i = 0; i < Shared::MATRICES; i++)
            place.full().start_expected_copy<true>(shared_offset(shared.lines[place.stage].weights[i]),
                                                   codes[i] + block * TILE_BYTES, count * TILE_BYTES);
    };
#pragma unroll 1
    for (Ring early = ring; !early.lap && early.stage * Shared::BLOCKS < blocks; early.advance())
        fetch_weights(early, early.stage * Shared::BLOCKS);
    wait_for_earlier_kernels();
#pragma unroll 1
    for (int block = 0; block < blocks; block += Shared::BLOCKS, ring.advance()) {
        if (block >= ring.stages * Shared::BLOCKS) {
            ring.await_room();
            fetch_weights(ring, block);
        }
        int first = block * input.capacity, lines = count_from(block) * input.capacity;
        ring.full().start_expected_copy(shared_offset(shared.lines[ring.stage].inputs), input.codes + first * FP8_BLOCK,
                                        lines * FP8_BLOCK);
        ring.full().start_expected_copy(shared_offset(shared.scales + ring.stage), input.scales + first,
                                        lines * sizeof(float));
    }
}

// The last factor and the bias of an output.
struct Finish {
    float scale, bias;

    // Those that stand in for none leave a total's bits as they are.
    __device__ __forceinline__ void load(const Fp8Part &part, int output) {
        bool exists = output < part.weights.outputs;
        scale = exists && part.weights.output_scales ? __ldg(part.weights.output_scales + output) : 1;
        bias = exists && part.bias ? __ldg(part.bias + output) : -0.0F;
    }

    __device__ __forceinline__ float operator()(float total) const {
        return total * scale + bias;
    }
};

template <bool BF16, int BLOCKS, int COUNT>
__device__ __forceinline__ void find_dots(float (&dots)[BLOCKS][COUNT], SharedLines weights, SharedLines inputs,
                                          int capacity) {
#pragma unroll
    for (int j = 0; j < BLOCKS; j++)
        start_dots<BF16>(dots[j], weights + j * TILE_BYTES, inputs + j * capacity * FP8_BLOCK);
#pragma unroll
    for (int j = 0; j < BLOCKS; j++) await_dots(dots[j]);
}

// Rows past the step's last are computed from whatever follows it.
template <int ROWS, bool PAIRED>
__device__ __forceinline__ void multiply(const Fp8Matmul &matmul, OutputRun at, const Layout<ROWS, PAIRED> &shared,
                                         Ring ring) {
    constexpr int BLOCKS = Layout<ROWS, PAIRED>::BLOCKS, MATRICES = 2 / BLOCKS;
    int thread = threadIdx.x % GROUP_THREADS, lane = thread % 32, capacity = matmul.input.capacity, outputs[2];
    int blocks = run_weights(matmul, at).blocks;
    bool is_bf16 = !PAIRED && run_weights(matmul, at).is_bf16;
    Finish finishes[MATRICES][2];
#pragma unroll
    for (int i = 0; i < MATRICES; i++) {
#pragma unroll 1
        for (int block = thread; block < blocks; block += GROUP_THREADS)
            shared.weight_scales[MATRICES * block + i] =
                __ldg(run_scales(matmul, {at.part + i, at.first_output}) + block);
#pragma unroll
        for (int lower = 0; lower < 2; lower++) {
            outputs[lower] = at.first_output + fp8_line_output(thread / 32 * 16 + lane / 4 + 8 * lower);
            finishes[i][lower].load(matmul.parts[at.part + i], outputs[lower]);
        }
    }
    asm volatile("barrier.sync %0, %1;" ::"r"(1 + threadIdx.x / GROUP_THREADS), "n"(GROUP_THREADS) : "memory");
    wait_for_earlier_kernels();

    float totals[MATRICES][ROWS / 2] = {}, dots[BLOCKS][ROWS / 2];
#pragma unroll 1
    for (int block = 0; block < blocks; block += BLOCKS) {
        auto &lines = shared.lines[ring.stage];
        ring.await_data();
#pragma unroll
        for (int i = 0; i < MATRICES; i++) {
            SharedLines weights = SharedLines::at(shared_offset(lines.weights[i]));
            SharedLines inputs = SharedLines::at(shared_offset(lines.inputs));
            if (is_bf16)
                find_dots<true>(dots, weights, inputs, capacity);
            else
                find_dots<false>(dots, weights, inputs, capacity);
#pragma unroll
            for (int j = 0; j < BLOCKS; j++) {
                if (j > 0 && block + j == blocks) break;
                float weight_scale = shared.weight_scales[MATRICES * block + i + j];
                const float *input_scales = shared.scales[ring.stage].inputs + j * capacity + lane % 4 * 2;
#pragma unroll
                for (int k = 0; k < ROWS / 2; k++) {
                    float2 pair = *(const float2 *)(input_scales + k / 4 * 8);
                    totals[i][k] = fmaf(dots[j][k], (k % 2 ? pair.y : pair.x) * weight_scale, totals[i][k]);
                }
            }
        }
        ring.release();
    }

    const Fp8Part &part = matmul.parts[at.part];
#pragma unroll
    for (int k = 0; k < ROWS / 2; k++) {
        int lower = k / 2 % 2, row = k / 4 * 8 + lane % 4 * 2 + k % 2, output = outputs[lower];
        if (row >= matmul.row_count || output >= part.weights.outputs) continue;
        float x = finishes[0][lower](totals[0][k]), *to = part.output + (size_t)row * part.weights.outputs + output;
        if (PAIRED || matmul.kind == FP8_GATED) {
            float factor =
                PAIRED ? finishes[MATRICES - 1][lower](totals[MATRICES - 1][k]) : lone_gate_factor(matmul, row, output);
            operand_store<1>(matmul.gated, row, output, {activate_quickly(matmul.activation, x) * factor});
        } else if (matmul.kind == FP8_ADD) {
            asm volatile("red.global.add.f32 [%0], %1;" ::"l"(to), "f"(x) : "memory");
        } else {
            *to = x;
        }
    }
}

#endif

// The warps that fetch follow all those that multiply. Idle blocks lie evenly among the others, and hold their
// multiprocessors until those have theirs, since a group of multiprocessors that all work cannot read as fast.
template <int ROWS, bool PAIRED>
__global__ void __launch_bounds__(GROUPS_MAX *TILE_THREADS, 1)
    gemv_kernel(const __grid_constant__ Fp8Matmul matmul, Plan plan) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    extern __shared__ __align__(LINES_ALIGNMENT) uint8_t bytes[];
    int warp = warp_index(), fetcher = warp - 4 * plan.groups, group = fetcher < 0 ? warp / 4 : fetcher;
    bool fetches = fetcher >= 0 && threadIdx.x % 32 == 0;
    Layout<ROWS, PAIRED> shared(bytes + group * plan.group_bytes, plan.stages);
    Ring ring = {shared_offset(shared.barriers), plan.stages};
    if (fetches) ring.create(1, GROUP_THREADS / 32);
    __syncthreads();
    let_next_kernel_start();
    unsigned place = blockIdx.x * plan.working / gridDim.x;
    OutputRun at = run_at(matmul, FP8_TILE, place * plan.groups + group);
    if (at.is_empty || place == (blockIdx.x + 1) * plan.working / gridDim.x) return wait_for_earlier_kernels();
    if (fetcher < 0)
        multiply(matmul, at, shared, ring);
    else if (fetches)
        fetch(matmul, at, shared, ring);
#endif
}

template <int ROWS, bool PAIRED> cudaError_t launch_layout(const Launch *launch, const Fp8Matmul &matmul) {
    using Shared = Layout<ROWS, PAIRED>;
    int tiles = run_count(matmul, FP8_TILE), rounds = CEIL_DIV(tiles, GROUPS_MAX * launch->multiprocessors);
    Plan plan = {CEIL_DIV(tiles, rounds * launch->multiprocessors)};
    plan.working = CEIL_DIV(tiles, plan.groups);
    plan.group_bytes = (matmul.kind == FP8_PLAIN ? PLAIN_SHARED_BYTES : SHARED_BYTES) / plan.groups / LINES_ALIGNMENT *
                       LINES_ALIGNMENT;
    int scale_bytes = Shared::MATRICES * matmul.parts[0].weights.blocks * sizeof(float);
    plan.stages = (plan.group_bytes - scale_bytes) / Shared::STAGE_BYTES;
    Grid grid = {(unsigned)MAX(plan.working, launch->multiprocessors), (unsigned)plan.groups * TILE_THREADS,
                 (size_t)plan.groups * plan.group_bytes};
    return launch_kernel<gemv_kernel<ROWS, PAIRED>>(launch, grid, matmul, plan);
}

template <int ROWS> cudaError_t launch_rows(const Launch *launch, const Fp8Matmul &matmul) {
    return fp8_is_paired(&matmul) ? launch_layout<ROWS, true>(launch, matmul)
                                  : launch_layout<ROWS, false>(launch, matmul);
}

} // namespace

LAUNCHER fp8_gemv(const Launch *launch, const Fp8Matmul *matmul) {
    if (matmul->row_count <= 8) return launch_rows<8>(launch, *matmul);
    if (matmul->row_count <= 16) return launch_rows<16>(launch, *matmul);
    return matmul->row_count <= 32 ? launch_rows<32>(launch, *matmul) : launch_rows<FP8_FEW_ROWS_MAX>(launch, *matmul);
}
