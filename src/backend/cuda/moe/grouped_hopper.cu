// The experts of a step in which each has many members, on Hopper: wgmma, as narrow as the ticket's rows allow.
//
// The choice of packing is inside the loop, so that the rest is compiled once however many packings there are.
#include "backend/cuda/matmul/wgmma.cuh"
#include "backend/cuda/moe/tickets.cuh"

namespace {

constexpr int THREADS = (WARPS + GATHERING_WARPS + 1) * 32;

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

constexpr int WARPGROUPS = WARPS / 4;

// Warpgroups multiply in turn. Left alone they fall into step, and all unpack while the tensor cores idle.
struct Turn {
    int warpgroup;

    __device__ __forceinline__ void await() const {
        asm volatile("barrier.sync %0, 256;" ::"r"(1 + warpgroup) : "memory");
    }

    __device__ __forceinline__ void pass_on() const {
        asm volatile("barrier.arrive %0, 256;" ::"r"(1 + (warpgroup + 1) % WARPGROUPS) : "memory");
    }
};

// The turn passes a few steps before the end, so that the tensor cores do not run dry.
template <int GROUPS = ROWS / 8>
__device__ __forceinline__ void multiply_stage(float (*sums)[4], const uint32_t (*fragments)[4][4], uint32_t lines,
                                               int rows, Turn turn) {
    if constexpr (GROUPS > ROW_UNIT / 8)
        if (rows <= GROUPS * 8 - ROW_UNIT)
            return multiply_stage<GROUPS - ROW_UNIT / 8>(sums, fragments, lines, rows, turn);
    constexpr uint64_t SHAPE = 1ULL << 62 | (uint64_t)(SWIZZLE_BYTES / 16) << 32; // as in multiply_described
    uint32_t start = describe_lines(lines);
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
    for (int step = 0; step < 4 * STAGE_QUARTERS; step++) {
        if (step == 5) turn.pass_on();
        start_step<GROUPS>(sums, fragments[step / 4][step % 4],
                           SHAPE | (start + step / 4 * QUARTER_INPUT_BYTES / 16 + step % 4 * 2));
    }
    asm volatile("wgmma.commit_group.sync.aligned;\nwgmma.wait_group.sync.aligned 0;" ::: "memory");
#pragma unroll
    for (int group = 0; group < GROUPS; group++) asm volatile("" : SUMS_1(group)); // read only after the wait
}

// The gate waits for its factor in the output's own place.
__device__ __forceinline__ void store_members(const MoeJob &job, bool is_down, int pass, const Ticket &ticket, int rows,
                                              int output, float2 scales, const float (&sums)[ROWS / 8][4]) {
    int first_row = threadIdx.x % 4 * 2;
    auto row_of = [&](int i) { return first_row + i / 2 * 8 + i % 2; };
    auto target_of = [&](int i) { return (uint32_t *)(ticket.targets[row_of(i)] + output); };
    auto store = [&](auto pair_of) {
#pragma unroll
        for (int i = 0; i < ROWS / 4; i++) {
            if (i % 4 == 0 && i * 4 >= rows) break;
            uint32_t pair = pair_of(i, pair_values(sums[i / 2], i % 2, scales)), *to = target_of(i);
            asm volatile(
                "{\n.reg .pred wanted;\nsetp.lt.s32 wanted, %2, %3;\n@wanted st.global.cg.u32 [%0], %1;\n}" ::"l"(to),
                "r"(pair), "r"(row_of(i) - first_row), "r"(rows - first_row));
        }
    };
    if (is_down) return store([](int, float2 values) { return operand_pair(values.x, values.y); });
    if (pass == 0 && job.activation == ACTIVATION_SILU)
        return store([](int, float2 values) { return gate_pair(ACTIVATION_SILU, values, 1); });
    if (pass == 0) return store([&](int, float2 values) { return gate_pair(job.activation, values, 1); });
    uint32_t gates[ROWS / 4];
#pragma unroll
    for (int i = 0; i < ROWS / 4; i++) gates[i] = row_of(i) < rows ? __ldcg(target_of(i)) : 0;
    store([&](int i, float2 values) { return gated_pair(gates[i], values, 1); });
}

// A warp that has no tile works on whatever its slot holds, and stores nothing. A warpgroup without any only keeps
// step.
__device__ __forceinline__ void multiply_bands(Rings rings, int warp) {
    const MoeJob &job = rings.job;
    int lane = rings.lane;
    Turn turn = {warp / 4};
    if (turn.warpgroup == WARPGROUPS - 1) turn.pass_on();
    // With all packings in it, this is too large for the compiler to inline by itself, and a call would serialize
    // wgmma.
    rings.for_each_pass([&](const Ticket &ticket, int rows, int pass, const Band &band) __attribute__((always_inline)) {
        int output = (band.first_tile + min(warp, band.tiles - 1)) * TILE_OUTPUTS + lane / 4 * 2;
        float2 scales = __ldcg((const float2 *)(shifted(band.matrix, ticket.shift).output_scales + output));
        float sums[ROWS / 8][4] = {};
        int stage = 0;
#pragma unroll 1
        for (; turn.warpgroup * 4 >= band.tiles && stage < band.stages; stage++) {
            if (stage % 2 == 0) rings.weights.await_data(), rings.weights.release();
            rings.inputs.await_data(), rings.inputs.release();
            turn.await(), turn.pass_on();
        }
#pragma unroll 1
        for (; stage < band.stages; stage++) {
            bool begins_record = stage % 2 == 0;
            uint32_t fragments[STAGE_QUARTERS][4][4];
            if (begins_record) rings.weights.await_data();
            with_packing(band.matrix.packing, [&](auto weights) {
                unsigned lane = fresh_lane();
                auto unpack = [&](const uint8_t *record, int first) {
#pragma unroll
                    for (int i = 0; i < STAGE_QUARTERS; i++) {
                        weights.load(record, first + i, lane);
                        weights.expand(first + i, fragments[i]);
                    }
                };
                const uint8_t *record = rings.weight_slot(warp);
                if constexpr (weights.UNIT_QUARTERS <= STAGE_QUARTERS)
                    unpack(record + stage % 2 * (weights.RECORD_BYTES / 2), 0);
                else
                    begins_record ? unpack(record, 0) : unpack(record, STAGE_QUARTERS);
            });
#pragma unroll
            for (auto &quarter : fragments) settle_fragments(quarter);
            if (!begins_record || stage + 1 == band.stages) rings.weights.release();
            rings.inputs.await_data();
            turn.await();
            multiply_stage(sums, fragments, rings.input_lines(), rows, turn);
            rings.inputs.release();
        }
        if (warp < band.tiles) store_members(job, ticket.is_down, pass, ticket, rows, output, scales, sums);
        bool is_last = pass == 1 || job.activation == ACTIVATION_RELU_SQUARED;
        __syncwarp();
        if (lane == 0 && !ticket.is_down && is_last) count_up(ticket.gated_counter);
        __syncwarp();
    });
    if (turn.warpgroup == 0) turn.await();
}

#endif

__global__ void __launch_bounds__(THREADS, 1)
    grouped_experts_kernel(const __grid_constant__ MoeJob job, const __grid_constant__ TicketPlan plan) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    extern __shared__ uint8_t bytes[];
    // Through a shuffle, so that the compiler keeps the address and does not work it out for each stage.
    uint32_t start = __shfl_sync(~0U, ROUND_UP(shared_offset(bytes), (uint32_t)alignof(Table)), 0);
    Rings rings = {job, plan, *(Table *)__cvta_shared_to_generic(start)};
    if (threadIdx.x == 0) rings.create();
    let_next_kernel_start();
    wait_for_earlier_kernels();
    for (int group = threadIdx.x; group <= job.count; group += blockDim.x)
        rings.table.members[group] =
            group ? __ldcg(job.scratch.counters + group - 1) : (job.slots - job.chosen) * job.row_count;
    __syncthreads();
    int warp = warp_index();
    if (warp < WARPS) {
        asm volatile("setmaxnreg.inc.sync.aligned.u32 112;");
        multiply_bands(rings, warp);
    } else {
        asm volatile("setmaxnreg.dec.sync.aligned.u32 32;");
        if (warp < WARPS + GATHERING_WARPS)
            gather_inputs(rings, threadIdx.x - WARPS * 32);
        else
            Dealer{rings}.run();
    }
#endif
}

} // namespace

// Large records take the room of one stage of inputs.
cudaError_t experts_by_wgmma(const Launch *launch, const MoeJob &job) {
    TicketPlan plan = {INPUT_STAGES_MAX, 0, largest_record_bytes(&job)};
    int stage_bytes = WARPS * plan.slot_bytes,
        fixed = alignof(Table) + sizeof(Table) + plan.input_stages * STAGE_INPUT_BYTES;
    if (fixed + 2 * stage_bytes > launch->shared_bytes_max) plan.input_stages--, fixed -= STAGE_INPUT_BYTES;
    plan.weight_stages = MIN((launch->shared_bytes_max - fixed) / stage_bytes, WEIGHT_STAGES_MAX);
    Grid grid = {(unsigned)launch->multiprocessors, THREADS, (size_t)(fixed + plan.weight_stages * stage_bytes)};
    return launch_kernel<grouped_experts_kernel>(launch, grid, job, plan);
}
