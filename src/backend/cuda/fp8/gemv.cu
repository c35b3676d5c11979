// FP8 matmuls for few rows, which are bound by reading the weights.
//
// A block takes a tile of outputs, and all blocks run at once where they fit. One thread keeps a ring in shared memory
// full, and starts on the weights before the kernel before has ended. A warpgroup multiplies, with the weights as the
// tensor cores' first factor, so that it holds totals only for the rows that there are.
#include "backend/cuda/fp8/tensor.cuh"

namespace {

constexpr int THREADS = GROUP_THREADS + 32, RESIDENT_BLOCKS_MAX = 3;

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

// Weights leave L2 first, and so do not push out the activations.
__device__ __forceinline__ void copy_once(Barrier barrier, uint32_t to, const void *from, int bytes) {
    asm volatile("{\n.reg .b64 policy;\ncreatepolicy.fractional.L2::evict_first.b64 policy;\n"
                 "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
                 "[%0], [%1], %2, [%3], policy;\n}" ::"r"(to),
                 "l"(from), "r"(bytes), "r"(barrier.address)
                 : "memory");
}

// By one thread.
template <typename Shared>
__device__ __forceinline__ void fetch(const Fp8Matmul &matmul, OutputRun at, const Shared &shared, Ring ring) {
    const uint8_t *codes[2] = {run_codes(matmul, at),
                               run_codes(matmul, {at.part + Shared::MATRICES - 1, at.first_output})};
    const Fp8Rows &input = matmul.input;
    auto count_from = [&](int block) { return min(Shared::BLOCKS, matmul.blocks - block); };
    auto fetch_weights = [&](const Ring &place, int block) {
        int count = count_from(block);
        arrive_expecting(place.full(),
                         count * (Shared::MATRICES * TILE_BYTES + input.capacity * (FP8_BLOCK + sizeof(float))));
#pragma unroll
        for (int i = 0; i < Shared::MATRICES; i++)
            copy_once(place.full(), shared_offset(shared.lines[place.stage].weights[i]), codes[i] + block * TILE_BYTES,
                      count * TILE_BYTES);
    };
#pragma unroll 1
    for (Ring early = ring; !early.lap; early.advance()) fetch_weights(early, early.stage * Shared::BLOCKS);
    wait_for_earlier_kernels();
#pragma unroll 1
    for (int block = 0; block < matmul.blocks; block += Shared::BLOCKS, ring.advance()) {
        if (block >= ring.stages * Shared::BLOCKS) {
            ring.await_room();
            fetch_weights(ring, block);
        }
        int first = block * input.capacity, lines = count_from(block) * input.capacity;
        copy_expected(ring.full(), shared_offset(shared.lines[ring.stage].inputs), input.codes + first * FP8_BLOCK,
                      lines * FP8_BLOCK);
        copy_expected(ring.full(), shared_offset(shared.scales + ring.stage), input.scales + first,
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

// Rows past the step's last are computed from whatever follows it.
template <int ROWS, bool PAIRED>
__device__ __forceinline__ void multiply(const Fp8Matmul &matmul, OutputRun at, const Layout<ROWS, PAIRED> &shared,
                                         Ring ring) {
    constexpr int BLOCKS = Layout<ROWS, PAIRED>::BLOCKS, MATRICES = 2 / BLOCKS;
    int lane = threadIdx.x % 32, capacity = matmul.input.capacity, outputs[2];
    Finish finishes[MATRICES][2];
#pragma unroll
    for (int i = 0; i < MATRICES; i++) {
#pragma unroll 1
        for (int block = threadIdx.x; block < matmul.blocks; block += GROUP_THREADS)
            shared.weight_scales[MATRICES * block + i] =
                __ldg(run_scales(matmul, {at.part + i, at.first_output}) + block);
#pragma unroll
        for (int lower = 0; lower < 2; lower++) {
            outputs[lower] = at.first_output + fp8_line_output(threadIdx.x / 32 * 16 + lane / 4 + 8 * lower);
            finishes[i][lower].load(matmul.parts[at.part + i], outputs[lower]);
        }
    }
    asm volatile("barrier.sync 1, %0;" ::"n"(GROUP_THREADS) : "memory");
    wait_for_earlier_kernels();

    float totals[MATRICES][ROWS / 2] = {}, dots[BLOCKS][ROWS / 2];
#pragma unroll 1
    for (int block = 0; block < matmul.blocks; block += BLOCKS) {
        auto &lines = shared.lines[ring.stage];
        ring.await_data();
#pragma unroll
        for (int i = 0; i < MATRICES; i++) {
#pragma unroll
            for (int j = 0; j < BLOCKS; j++)
                start_dots(dots[j], SharedLines::at(shared_offset(lines.weights[i + j])),
                           SharedLines::at(shared_offset(lines.inputs) + j * capacity * FP8_BLOCK));
#pragma unroll
            for (int j = 0; j < BLOCKS; j++) await_dots(dots[j]);
#pragma unroll
            for (int j = 0; j < BLOCKS; j++) {
                if (j > 0 && block + j == matmul.blocks) break;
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

template <int ROWS, bool PAIRED>
__global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS_MAX)
    gemv_kernel(const __grid_constant__ Fp8Matmul matmul, int stages) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    extern __shared__ __align__(LINES_ALIGNMENT) uint8_t bytes[];
    Layout<ROWS, PAIRED> shared(bytes, stages);
    Ring ring = {shared_offset(shared.barriers), stages};
    if (threadIdx.x == 0) ring.create(1, GROUP_THREADS / 32);
    __syncthreads();
    let_next_kernel_start();
    OutputRun at = run_at(matmul, FP8_TILE, blockIdx.x);
    if (__shfl_sync(~0U, threadIdx.x, 0) < GROUP_THREADS)
        multiply(matmul, at, shared, ring);
    else if (threadIdx.x == GROUP_THREADS)
        fetch(matmul, at, shared, ring);
#endif
}

// The blocks that must share a multiprocessor take all of its shared memory, so that no more pile up there.
template <int ROWS, bool PAIRED> cudaError_t launch_layout(const Launch *launch, const Fp8Matmul &matmul) {
    using Shared = Layout<ROWS, PAIRED>;
    constexpr int RESERVED_BYTES = 1024; // by the driver, for each block
    int tiles = run_count(matmul, FP8_TILE),
        resident = MIN(CEIL_DIV(tiles, launch->multiprocessors), RESIDENT_BLOCKS_MAX);
    int scale_bytes = Shared::MATRICES * matmul.blocks * sizeof(float);
    int room = launch->shared_bytes_max / resident - RESERVED_BYTES - scale_bytes;
    int stages = MIN(MAX(room / Shared::STAGE_BYTES, 2), CEIL_DIV(matmul.blocks, Shared::BLOCKS));
    Grid grid = {(unsigned)tiles, THREADS, (size_t)stages * Shared::STAGE_BYTES + scale_bytes};
    return launch_kernel<gemv_kernel<ROWS, PAIRED>>(launch, grid, matmul, stages);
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
