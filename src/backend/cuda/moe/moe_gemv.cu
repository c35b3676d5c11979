// The experts of a few rows, which are bound by reading the weights and by the latency of each link in the chain.
//
// A warp multiplies one tile by one row, from a ring of its own in shared memory. The kernel runs twice. In the first
// run a block has some pairs of a gate's tile and an up's. In the second a block has one tile of the down of each slot,
// and fetches those while the first still runs. Where experts have no up, the first run's warps each take a gate.
// Each block ranks the row's scores for itself, which is sooner done than
// a kernel for that.
#include "backend/cuda/matmul/staging.cuh"
#include "backend/cuda/moe/moe.cuh"

namespace {

// With deeper rings, the warps that start last would wait behind whole tiles of the others for their first record.
constexpr int STAGES_MAX = 4, STAGES_LEAST = 3;
// On a multiprocessor, where both runs are to fit at once.
constexpr int GATED_RING_BYTES = 112 << 10, DOWN_RING_BYTES = 84 << 10;
constexpr int RECORD_INPUT_BYTES = RECORD_COLUMNS * sizeof(__half);

struct Exchange {
    uint64_t barriers[SLOTS_MAX][STAGES_MAX];
    uint32_t pairs[SLOTS_MAX][TILE_OUTPUTS / 2];
    ptrdiff_t shifts[SLOTS_MAX];
    float weights[SLOTS_MAX];
};

// Shared memory holds the inputs, which in the second run are each warp's own, and then the rings.
struct Plan {
    bool is_down, bulk_copies;
    int pair_count; // of a row, in the first run
    int pair_warps; // 2, or 1 without ups
    int input_bytes, stages, stage_bytes;
    Grid grid;
};

struct Warp {
    const MoeJob &job;
    const Plan &plan;
    Exchange &exchange;
    int index, lane, row;
    uint8_t *inputs, *ring;
    uint32_t barriers = __shfl_sync(~0U, shared_offset(exchange.barriers[index]), 0); // or the loop would work it out
    int records, record_bytes, packing;
    const uint8_t *weights;
    float2 scales;

    __device__ __forceinline__ Barrier barrier(int stage) const {
        return {barriers + stage * (uint32_t)sizeof(uint64_t)};
    }

    __device__ __forceinline__ uint8_t *stage_at(int stage) const {
        return ring + stage * plan.stage_bytes;
    }

    __device__ __forceinline__ void create_barriers() const {
        if (lane < plan.stages) barrier(lane).create(plan.bulk_copies ? 1 : 32);
#if __CUDA_ARCH__ >= 900
        asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
        __syncwarp();
    }

    __device__ __forceinline__ void fetch(int record, int stage) const {
        uint32_t to = shared_offset(stage_at(stage));
        const uint8_t *from = weights + record * record_bytes;
        if (!plan.bulk_copies) {
#pragma unroll 1
            for (int offset = lane * 16; offset < record_bytes; offset += 32 * 16)
                start_copy(to + offset, from + offset);
            barrier(stage).arrive_after_copies();
        } else if (lane == 0) {
            barrier(stage).start_bulk_copy<true>(to, from, record_bytes);
            barrier(stage).arrive();
        }
    }

    __device__ __forceinline__ void start_weights(const Matrix &matrix, int tile) {
        records = CEIL_DIV(matrix.columns, RECORD_COLUMNS), record_bytes = matrix.record_bytes;
        packing = matrix.packing, weights = matrix.tiles + tile * matrix.tile_bytes;
#pragma unroll 1
        for (int record = 0; record < min(records, plan.stages); record++) fetch(record, record);
        scales = __ldcg((const float2 *)(matrix.output_scales + tile * TILE_OUTPUTS) + lane / 4);
    }

    // By `threads` threads, of which this is `thread`.
    __device__ __forceinline__ void start_inputs(const uint16_t *from, int columns, int thread, int threads) const {
#pragma unroll 1
        for (int column = thread * 8; column < ROUND_UP(columns, RECORD_COLUMNS); column += threads * 8)
            start_copy_or_zeros(shared_offset(inputs) + 2 * column, from + column, column < columns);
        asm volatile("cp.async.commit_group;" ::: "memory");
    }

    // It does not wait for copies of weights that began later.
    __device__ __forceinline__ static void await_inputs() {
        asm volatile("cp.async.wait_group 0;" ::: "memory");
    }

    // All eight rows of the tensor cores' step are the one row. Returns the values of outputs 2 * (lane / 4) and the
    // next.
    __device__ __forceinline__ float2 multiply() const {
        float sums[4] = {};

        with_packing(packing, [&](auto quarter) {
            int lane = fresh_lane();
            uint32_t line = shared_offset(inputs) + lane / 8 * 16, lap = 0;
#pragma unroll 1
            for (int record = 0, stage = 0; record < records; record++, line += RECORD_INPUT_BYTES) {
                barrier(stage).await(lap);
#pragma unroll
                for (int q = 0; q < 4; q++) {
                    uint32_t fragments[4][4];
                    quarter.load(stage_at(stage), q, lane);
                    quarter.expand(q, fragments);
                    multiply_two_steps(sums, fragments, line + q * OPERAND_LINE_BYTES);
                    multiply_two_steps(sums, fragments + 2, line + q * OPERAND_LINE_BYTES + 64);
                }
                __syncwarp();
                if (record + plan.stages < records) fetch(record + plan.stages, stage);
                if (++stage == plan.stages) stage = 0, lap ^= 1;
            }
        });
        return pair_values(sums, 0, scales);
    }

    __device__ __forceinline__ void rank(int slots) const {
        with_ranking(job, row, slots, [&](const auto &ranking) {
            if (lane < slots) exchange.shifts[lane] = expert_shift(job, ranking.expert);
            if (!plan.is_down) return;
            float weight = ranking.weight();
            if (lane < job.slots) exchange.weights[lane] = weight;
        });
    }

    __device__ __forceinline__ void finish_gated(float2 values, int pair) const {
        uint32_t &gate = exchange.pairs[index / 2][lane / 4];
        uint32_t *gated = (uint32_t *)(gated_of(job, row, 0) + pair * TILE_OUTPUTS);
        bool holds_values = records > 0 && lane % 4 == 0;
        if (plan.pair_warps == 1) {
            if (holds_values) gated[lane / 4] = gate_pair(job.activation, values, 1);
            return;
        }
        if (index % 2 == EXPERT_GATE && holds_values) gate = gate_pair(job.activation, values, 1);
        __syncthreads();
        if (index % 2 == EXPERT_UP && holds_values) gated[lane / 4] = gated_pair(gate, values, 1);
    }

    __device__ __forceinline__ size_t output_index() const {
        return (size_t)row * job.width + blockIdx.x * TILE_OUTPUTS + lane / 4 * 2;
    }

    __device__ __forceinline__ void finish_down(float2 values, float2 before, float2 weight) const {
        if (lane % 4 == 0) exchange.pairs[index][lane / 4] = operand_pair(values.x, values.y);
        __syncthreads();
        if (index > 0) return;
        float2 sum = {};
#pragma unroll 3
        for (int slot = 0; slot < job.slots; slot++)
            sum = add_result(sum, exchange.weights[slot], exchange.pairs[slot][lane / 4]);
        float2 x = moe_output(before, sum);
        float square = tile_square(x);
        if (lane % 4 != 0) return;
        *(float2 *)(job.output + output_index()) = x;
        stage_pair(job.staging, row, blockIdx.x * TILE_OUTPUTS + lane / 4 * 2, x, weight, square);
    }

    // The second run starts once the first has waited for the scores, and so may read them at once.
    __device__ __forceinline__ void run() {
        // The blocks that have a pair more take those that can start soonest: the shared expert's, then the first
        // slots'.
        int tiles = tile_count(&job.parts[0][EXPERT_GATE]), shared_tiles = plan.pair_count - job.chosen * tiles;
        int block = blockIdx.x, even = plan.pair_count / gridDim.x, wide = plan.pair_count % gridDim.x;
        auto first_of = [&](int i) { return i * even + min(i, wide) - shared_tiles; };
        int place = first_of(block) + (index >> (plan.pair_warps - 1)),
            pair = place < 0 ? place + plan.pair_count : place;
        int slot = plan.is_down ? index : min(pair / tiles, job.chosen);
        int ranked_slots = plan.is_down ? job.chosen : CEIL_DIV(first_of(block + 1), tiles);
        int part = plan.is_down ? EXPERT_DOWN : index & (plan.pair_warps - 1),
            tile = plan.is_down ? block : pair - slot * tiles;
        bool is_shared = slot == job.chosen, works = plan.is_down || place < first_of(block + 1);
        create_barriers();
        if (works && is_shared) start_weights(job.parts[1][part], tile);
        if (!plan.is_down) {
            wait_for_earlier_kernels();
            if (index > 0)
                start_inputs(job.scratch.inputs + (size_t)row * job.width, job.width, threadIdx.x - 32,
                             blockDim.x - 32);
        }
        let_next_kernel_start();
        if (index == 0 && ranked_slots > 0) rank(ranked_slots);
        await_inputs();
        __syncthreads();
        if (works && !is_shared) start_weights(shifted(job.parts[0][part], exchange.shifts[slot]), tile);

        float2 before = {}, weight = {1, 1};
        if (plan.is_down) {
            if (index == 0 && job.staging.weight)
                weight = __ldg((const float2 *)(job.staging.weight + tile * TILE_OUTPUTS) + lane / 4);
            if (index == 0 && job.output == job.input) before = __ldcg((const float2 *)(job.input + output_index()));
            const uint16_t *gated = gated_of(job, row, slot);
            wait_for_earlier_kernels();
            start_inputs(gated, ROUND_UP(job.parts[is_shared][part].columns, TILE_OUTPUTS), lane, 32);
            await_inputs();
            __syncwarp();
        }
        float2 values = works ? multiply() : float2{};
        if (plan.is_down)
            finish_down(values, before, weight);
        else
            finish_gated(values, pair);
    }
};

__global__ void __maxnreg__(64)
    gemv_experts_kernel(const __grid_constant__ MoeJob job, const __grid_constant__ Plan plan) {
    extern __shared__ __align__(128) uint8_t shared[];
    __shared__ Exchange exchange;
    int warp = warp_index(), lane = threadIdx.x % 32;
    uint8_t *inputs = shared + (plan.is_down ? warp : 0) * plan.input_bytes;
    uint8_t *rings = shared + (plan.is_down ? job.slots : 1) * plan.input_bytes;
    Warp{job, plan, exchange, warp, lane, (int)blockIdx.y, inputs, rings + warp * plan.stages * plan.stage_bytes}.run();
}

int pair_warps(const MoeJob &job) {
    return job.activation == ACTIVATION_RELU_SQUARED ? 1 : 2;
}

// It has no stages if not even one fits. A block has at least two warps, since one ranks while others fetch the inputs.
Plan plan_run(const Launch &launch, const MoeJob &job, bool is_down, int row_blocks) {
    Plan plan = {is_down, launch.hopper, gated_columns(&job, job.slots) / TILE_OUTPUTS, pair_warps(job)};
    int columns = is_down ? MAX(job.parts[0][EXPERT_DOWN].columns, job.parts[1][EXPERT_DOWN].columns) : job.width;
    int records = CEIL_DIV(columns, RECORD_COLUMNS),
        warps = is_down ? job.slots : MAX(plan.pair_warps * CEIL_DIV(plan.pair_count, row_blocks), 2);
    plan.stage_bytes = largest_record_bytes(&job, is_down);
    plan.input_bytes = records * RECORD_INPUT_BYTES;
    int all_inputs = (is_down ? warps : 1) * plan.input_bytes, all_stages = warps * plan.stage_bytes;
    int rounds = CEIL_DIV(row_blocks * job.row_count, launch.multiprocessors);
    int wanted = MAX((is_down ? DOWN_RING_BYTES : GATED_RING_BYTES) / rounds / all_stages, STAGES_LEAST);
    int fitting = (launch.shared_bytes_max - (int)ROUND_UP(sizeof(Exchange), 128) - all_inputs) / all_stages;
    plan.stages = MIN(MIN(wanted, STAGES_MAX), MIN(records, fitting));
    int shared_bytes = all_inputs + plan.stages * all_stages;
    // The first run leaves no room for a second block of its own, and beside it for only one of the second run.
    if (rounds == 1) shared_bytes = MAX(shared_bytes, lone_block_bytes(&launch) / (is_down ? 2 : 1));
    plan.grid = {dim3(row_blocks, job.row_count), warps * 32U, (size_t)shared_bytes};
    return plan;
}

// A block on each multiprocessor if that can hold all the pairs, and otherwise many small ones.
Plan plan_gated(const Launch &launch, const MoeJob &job) {
    int pairs = gated_columns(&job, job.slots) / TILE_OUTPUTS,
        row_blocks = MIN(launch.multiprocessors / job.row_count, pairs);
    if (row_blocks * (SLOTS_MAX / pair_warps(job)) >= pairs) {
        Plan plan = plan_run(launch, job, false, row_blocks);
        if (plan.stages >= STAGES_LEAST) return plan;
    }
    return plan_run(launch, job, false, CEIL_DIV(pairs * pair_warps(job), 4));
}

Plan plan_down(const Launch &launch, const MoeJob &job) {
    return plan_run(launch, job, true, job.width / TILE_OUTPUTS);
}

} // namespace

bool moe_gemv_fits(const Launch *launch, const MoeJob *job) {
    return job->row_count <= GEMV_ROWS_MAX && plan_gated(*launch, *job).stages > 0 &&
           plan_down(*launch, *job).stages > 0;
}

LAUNCHER moe_gemv(const Launch *launch, const MoeJob *job) {
    Plan gated = plan_gated(*launch, *job), down = plan_down(*launch, *job);
    cudaError_t status = launch_kernel<gemv_experts_kernel>(launch, gated.grid, *job, gated);
    return status ? status : launch_kernel<gemv_experts_kernel>(launch, down.grid, *job, down);
}
