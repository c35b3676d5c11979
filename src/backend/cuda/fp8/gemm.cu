// FP8 matmuls for many rows, which are bound by the tensor cores and by the card's power.
//
// A block stays on its multiprocessor and works through items: 128 rows times one or two strips. Each of two warpgroups
// has 64 of the rows, and scales one block's dots while the tensor cores find the other's. The two blocks of a cluster
// have neighbouring rows and the same strips, so each fetches half of the weights for both.
#include "backend/cuda/fp8/tensor.cuh"

namespace {

constexpr int GROUPS = 2, TILE_ROWS = GROUPS * GROUP_LINES, THREADS = (GROUPS + 1) * GROUP_THREADS;
constexpr int STRIP_BYTES = 2 * TILE_BYTES, CLUSTER_MAX = 2, STAGES = 4;
static_assert(CLUSTER_MAX * TILE_ROWS == FP8_CAPACITY_UNIT);

struct Shared {
    struct {
        uint8_t inputs[TILE_ROWS * FP8_BLOCK], weights[2][STRIP_BYTES];
    } lines[STAGES];
    struct {
        float inputs[TILE_ROWS];
        alignas(16) float weights[2];
    } scales[STAGES];
    uint8_t barriers[STAGES * Ring::BARRIER_BYTES];
};

// A band is a cluster's rows, and a cell is a band times two strips. The cells after the first `whole_cells` are two
// items each, so that a last round which would leave half of the clusters idle takes half as long.
struct Schedule {
    int cluster, bands, pairs, whole_cells, item_count;
};

Schedule schedule_items(const Launch &launch, const Fp8Matmul &matmul) {
    int cluster = matmul.row_count > TILE_ROWS ? CLUSTER_MAX : 1;
    int clusters = launch.multiprocessors / cluster;
    int bands = CEIL_DIV(matmul.row_count, cluster * TILE_ROWS), strips = run_count(matmul, FP8_STRIP);
    int pairs = matmul.kind == FP8_GATED ? strips : CEIL_DIV(strips, 2), cells = bands * pairs, last = cells % clusters;
    int halved = matmul.kind != FP8_GATED && 2 * last <= clusters ? last : 0;
    return {cluster, bands, pairs, cells - halved, cells + halved};
}

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

constexpr int DOTS = FP8_STRIP / 2; // of a thread
constexpr int SWEEP_BANDS = 8;      // their inputs stay in L2 while all weights pass

struct Item {
    int first_row, strip_count; // it may have no strips
    OutputRun strips[2];
};

__device__ __forceinline__ Item item_at(const Fp8Matmul &matmul, const Schedule &schedule, int index) {
    int past = max(index - schedule.whole_cells, 0), cell = index - past + past / 2;
    int first_band = cell / (SWEEP_BANDS * schedule.pairs) * SWEEP_BANDS;
    int bands = min(SWEEP_BANDS, schedule.bands - first_band), place = cell - first_band * schedule.pairs;
    int band = first_band + place % bands, pair = place / bands;
    int first_row = (band * schedule.cluster + blockIdx.x % schedule.cluster) * TILE_ROWS;
    if (matmul.kind == FP8_GATED)
        return {first_row, matmul.part_count, {{0, pair * FP8_STRIP}, {matmul.part_count - 1, pair * FP8_STRIP}}};
    int first = 2 * pair + past % 2;
    OutputRun strips[2] = {run_at(matmul, FP8_STRIP, first), run_at(matmul, FP8_STRIP, first + 1)};
    bool is_whole = index < schedule.whole_cells && !strips[1].is_empty;
    return {first_row, strips[0].is_empty ? 0 : 1 + is_whole, {strips[0], is_whole ? strips[1] : strips[0]}};
}

template <typename Body>
__device__ __forceinline__ void for_each_item(const Fp8Matmul &matmul, const Schedule &schedule, Body body) {
#pragma unroll 1
    for (int index = blockIdx.x / schedule.cluster; index < schedule.item_count;
         index += gridDim.x / schedule.cluster) {
        Item item = item_at(matmul, schedule, index);
        if (item.strip_count) body(item);
    }
}

__device__ __forceinline__ void meet_cluster() {
    asm volatile("barrier.cluster.arrive;\nbarrier.cluster.wait;" ::: "memory");
}

// It goes to the same place in both blocks, and counts at the same barrier of each.
__device__ __forceinline__ void share_tile(Barrier barrier, uint32_t to, const uint8_t *from) {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster "
                 "[%0], [%1], %2, [%3], %4;" ::"r"(to),
                 "l"(from), "n"(TILE_BYTES), "r"(barrier.address), "h"((uint16_t)3)
                 : "memory");
}

// By one thread.
__device__ __forceinline__ void fetch_item(const Fp8Matmul &matmul, const Item &item, int cluster, Shared &shared,
                                           Ring &ring) {
    const uint8_t *codes[2] = {run_codes(matmul, item.strips[0]), run_codes(matmul, item.strips[1])};
    const float *scales[2] = {run_scales(matmul, item.strips[0]), run_scales(matmul, item.strips[1])};
    const Fp8Rows &input = run_input(matmul, item.strips[0]);
    int blocks = run_weights(matmul, item.strips[0]).blocks;
#pragma unroll 1
    for (int block = 0; block < blocks; block++, ring.advance()) {
        float2 weight_scales = {__ldg(scales[0] + block), __ldg(scales[1] + block)};
        auto &lines = shared.lines[ring.stage];
        auto &stage_scales = shared.scales[ring.stage];
        size_t line = line_index(input, block, item.first_row);
        Barrier full = ring.full();
        ring.await_room();
#pragma unroll
        for (int i = 0; i < 2; i++) {
            if (i == item.strip_count) break;
            auto to = [&](int tile) { return shared_offset(lines.weights[i]) + tile * TILE_BYTES; };
            auto from = [&](int tile) { return codes[i] + (tile * blocks + block) * TILE_BYTES; };
            if (cluster > 1) {
                share_tile(full, to(blockIdx.x % CLUSTER_MAX), from(blockIdx.x % CLUSTER_MAX));
            } else {
                full.start_expected_copy(to(0), from(0), TILE_BYTES);
                full.start_expected_copy(to(1), from(1), TILE_BYTES);
            }
        }
        full.start_expected_copy(shared_offset(lines.inputs), input.codes + line * FP8_BLOCK, sizeof lines.inputs);
        full.start_expected_copy(shared_offset(stage_scales.inputs), input.scales + line, sizeof stage_scales.inputs);
        *(float2 *)stage_scales.weights = weight_scales;
        full.arrive_expecting(sizeof lines.inputs + sizeof stage_scales.inputs + item.strip_count * STRIP_BYTES);
    }
}

// A thread has two rows, 8 apart. Of each run of 16 outputs it has four neighbours.
struct Worker {
    static constexpr int RUNS = FP8_STRIP / 16;
    const Fp8Matmul &matmul;
    Shared &shared;
    Ring ring;
    int cluster, warp, lane;
    uint32_t to_told;                        // from this block's shared memory to that of block number `lane`
    SharedLines first_inputs, first_weights; // of stage 0
    float totals[2][DOTS];

    __device__ __forceinline__ float &total(int strip, int lower, int run, int i) {
        return totals[strip][8 * run + i / 2 * 4 + 2 * lower + i % 2];
    }

    __device__ __forceinline__ int tile_row(int lower) const {
        return 16 * warp + lane / 4 + 8 * lower;
    }

    __device__ __forceinline__ int strip_output(int run) const {
        return 16 * run + lane % 4 * 4;
    }

    // A stage is written by both blocks, so each is told. An arrival could overtake the loads of the stage's scales, so
    // it depends on a value that was computed from them, in a way that changes nothing.
    __device__ __forceinline__ void release(float from_scales) {
        asm volatile("{\n.reg .s32 lane;\n.reg .pred tells;\nmin.s32 lane, %1, 0;\nmax.s32 lane, lane, %2;\n"
                     "setp.lt.s32 tells, lane, %3;\n@tells mbarrier.arrive.shared::cluster.b64 _, [%0];\n}" ::"r"(
                         ring.spent().address + to_told),
                     "r"(__float_as_int(from_scales)), "r"(lane), "r"(cluster)
                     : "memory");
        ring.advance();
    }

    template <int STRIPS, bool BF16 = false> __device__ __forceinline__ void multiply(int blocks) {
#pragma unroll
        for (int i = 0; i < 2 * DOTS; i++) totals[i / DOTS][i % DOTS] = 0;
        float dots[DOTS];
#pragma unroll 2
        for (int left = blocks; left > 0; left--) {
            uint32_t stage = ring.stage * (sizeof *shared.lines / 16);
            SharedLines inputs = {first_inputs.start + stage}, weights = {first_weights.start + stage};
            const auto &scales = shared.scales[ring.stage];
            ring.await_data();
            float row_scales[2] = {scales.inputs[tile_row(0)], scales.inputs[tile_row(1)]};
            float weight_scales[2] = {scales.weights[0], scales.weights[1]};
#pragma unroll
            for (int strip = 0; strip < STRIPS; strip++) {
                start_dots<BF16>(dots, inputs, weights + strip * STRIP_BYTES);
                float both[2] = {row_scales[0] * weight_scales[strip], row_scales[1] * weight_scales[strip]};
                await_dots(dots);
                if (strip == STRIPS - 1) release(both[0] + both[1]);
#pragma unroll
                for (int i = 0; i < DOTS; i++) totals[strip][i] = fmaf(dots[i], both[i / 2 % 2], totals[strip][i]);
            }
        }
    }

    // Calls change(total, the output's constant) for all of a strip's totals, unless there are no constants.
    template <typename Change>
    __device__ __forceinline__ void apply(int strip, OutputRun at, const float *constants, Change change) {
        if (!constants) return;
#pragma unroll
        for (int run = 0; run < RUNS; run++) {
            int output = at.first_output + strip_output(run);
            if (output >= matmul.parts[at.part].weights.outputs) break;
            alignas(16) float four[4];
            *(float4 *)four = __ldg((const float4 *)(constants + output));
#pragma unroll
            for (int i = 0; i < 8; i++) change(total(strip, i / 4, run, i % 4), four[i % 4]);
        }
    }

    __device__ __forceinline__ void store(int strip, OutputRun at, int first_row) {
        const Fp8Part &part = matmul.parts[at.part];
        int outputs = part.weights.outputs;
#pragma unroll
        for (int lower = 0; lower < 2; lower++) {
            int row = first_row + tile_row(lower);
            if (row >= matmul.row_count) break;
            float *to = part.output + (size_t)row * outputs + at.first_output;
#pragma unroll
            for (int run = 0; run < RUNS; run++) {
                if (at.first_output + 16 * run >= outputs) break;
                auto x = [&](int i) { return total(strip, lower, run, i); };
                if (matmul.kind == FP8_ADD)
                    asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(to + strip_output(run)),
                                 "f"(x(0)), "f"(x(1)), "f"(x(2)), "f"(x(3))
                                 : "memory");
                else
                    __stcg((float4 *)(to + strip_output(run)), float4{x(0), x(1), x(2), x(3)});
            }
        }
    }

    template <Activation ACTIVATION> __device__ __forceinline__ void activate_gates() {
#pragma unroll
        for (float &gate : totals[0]) gate = activate_quickly(ACTIVATION, gate);
    }

    __device__ __forceinline__ void store_gated(const Item &item) {
        int first_output = item.strips[0].first_output;
        if (matmul.activation == ACTIVATION_SILU)
            activate_gates<ACTIVATION_SILU>();
        else if (matmul.activation == ACTIVATION_GELU_TANH)
            activate_gates<ACTIVATION_GELU_TANH>();
        else
            activate_gates<ACTIVATION_RELU_SQUARED>();
#pragma unroll
        for (int lower = 0; lower < 2; lower++) {
            int row = item.first_row + tile_row(lower);
            if (item.strip_count == 1) {
#pragma unroll
                for (int i = 0; i < 4 * RUNS; i++)
                    total(1, lower, i / 4, i % 4) =
                        lone_gate_factor(matmul, row, first_output + strip_output(i / 4) + i % 4);
            }
            alignas(8) __half2 pairs[2 * RUNS];
#pragma unroll
            for (int i = 0; i < 2 * RUNS; i++) {
                auto x = [&](int j) {
                    return total(0, lower, i / 2, i % 2 * 2 + j) * total(1, lower, i / 2, i % 2 * 2 + j);
                };
                *(uint32_t *)&pairs[i] = operand_pair(x(0), x(1));
            }
            BlockRounding rounding(peak_of<4>(pairs));
            if (row >= matmul.row_count) continue;
            const Fp8Rows &rounded = matmul.rounded;
            int block = first_output / FP8_BLOCK;
            if (rounded.codes) {
                if (lane % 4 == 0) rounded.scales[line_index(rounded, block, row)] = rounding.operand_scale();
#pragma unroll
                for (int run = 0; run < RUNS; run++)
                    __stcg((uint32_t *)code_address(rounded, block, row, strip_output(run)),
                           rounding.codes(pairs[2 * run], pairs[2 * run + 1]));
            } else {
#pragma unroll
                for (int run = 0; run < RUNS; run++)
                    __stcg((uint2 *)operand_address(matmul.gated, row, first_output + strip_output(run)),
                           *(uint2 *)&pairs[2 * run]);
            }
        }
    }

    __device__ __forceinline__ void work(const Item &item) {
        const Fp8Weights &weights = run_weights(matmul, item.strips[0]);
        if (item.strip_count == 2)
            multiply<2>(weights.blocks);
        else if (weights.is_bf16)
            multiply<1, true>(weights.blocks);
        else
            multiply<1>(weights.blocks);
#pragma unroll
        for (int strip = 0; strip < 2; strip++) {
            if (strip == item.strip_count) break;
            OutputRun at = item.strips[strip];
            const Fp8Part &part = matmul.parts[at.part];
            apply(strip, at, part.weights.output_scales, [](float &x, float scale) { x *= scale; });
            apply(strip, at, part.bias, [](float &x, float bias) { x += bias; });
            if (matmul.kind != FP8_GATED) store(strip, at, item.first_row);
        }
        if (matmul.kind == FP8_GATED) store_gated(item);
    }
};

#endif

__global__ void __launch_bounds__(THREADS, 1)
    gemm_kernel(const __grid_constant__ Fp8Matmul matmul, const __grid_constant__ Schedule schedule) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    extern __shared__ __align__(LINES_ALIGNMENT) uint8_t bytes[];
    Shared &shared = *(Shared *)bytes;
    Ring ring = {shared_offset(shared.barriers), STAGES};
    if (threadIdx.x == 0) ring.create(1, 4 * GROUPS * schedule.cluster);
    meet_cluster();
    let_next_kernel_start();
    wait_for_earlier_kernels();
    int warp = warp_index();
    if (warp >= 4 * GROUPS) {
        asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
        if (threadIdx.x == GROUPS * GROUP_THREADS) {
            for_each_item(matmul, schedule,
                          [&](const Item &item) { fetch_item(matmul, item, schedule.cluster, shared, ring); });
            // The block must outlast the other one's arrivals at its barriers.
            for (int i = 0; i < STAGES; i++, ring.advance()) ring.await_room();
        }
    } else {
        asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
        // Through a shuffle, since the compiler would otherwise find it anew between the tensor cores' steps.
        uint32_t start = __shfl_sync(~0U, shared_offset(bytes), 0), told;
        asm volatile("mapa.shared::cluster.u32 %0, %1, %2;"
                     : "=r"(told)
                     : "r"(start), "r"(threadIdx.x % 32 % schedule.cluster));
        ring.barriers = start + offsetof(Shared, barriers);
        Worker worker = {matmul,
                         shared,
                         ring,
                         schedule.cluster,
                         warp,
                         (int)threadIdx.x % 32,
                         told - start,
                         SharedLines::at(start + warp / 4 * TILE_BYTES),
                         SharedLines::at(start + STRIP_BYTES)};
        for_each_item(matmul, schedule, [&](const Item &item) { worker.work(item); });
    }
#endif
}

} // namespace

LAUNCHER fp8_gemm(const Launch *launch, const Fp8Matmul *matmul) {
    Schedule schedule = schedule_items(*launch, *matmul);
    int clusters = MIN(schedule.item_count, launch->multiprocessors / schedule.cluster);
    Grid grid = {(unsigned)(clusters * schedule.cluster), THREADS, sizeof(Shared), (unsigned)schedule.cluster};
    return launch_kernel<gemm_kernel>(launch, grid, *matmul, schedule);
}
