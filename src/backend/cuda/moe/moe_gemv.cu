// The experts of a few rows, which are bound by reading the weights and by the latency of each link in the chain.
//
// A warp multiplies one tile by one row, from a ring of its own in shared memory. The kernel runs twice. In the first
// run a block has some pairs of a gate's tile and an up's. In the second a block has one tile of the down of each slot,
// and fetches those while the first still runs. Where experts have no up, the first run's warps each take a gate.
// Each block ranks the row's scores for itself, which is sooner done than a kernel for that.
#include "backend/cuda/matmul/staging.cuh"
#include "backend/cuda/moe/moe.cuh"

namespace {

// With deeper rings, the warps that start last would wait behind whole tiles of the others for their first record.
constexpr int STAGES_MAX = 4, STAGES_LEAST = 3;
// On a multiprocessor, where both runs are to fit at once.
constexpr int GATED_RING_BYTES = 112 << 10, DOWN_RING_BYTES = 84 << 10;
constexpr int ROWS_MAX = 4, ALL_SLOTS_MAX = 36; // more are quicker in groups
constexpr int RECORD_INPUT_BYTES = RECORD_COLUMNS * sizeof(__half);

struct Exchange {
    uint64_t barriers[SLOTS_MAX][STAGES_MAX];
    uint32_t pairs[SLOTS_MAX][TILE_OUTPUTS / 2];
    float weights[SLOTS_MAX];
    RowScores scores;
};

// Shared memory holds the inputs, which in the second run are each warp's own, and then the rings.
struct Plan {
    bool is_down, bulk_copies;
    int pair_count; // of a row, in the first run
    int pair_warps; // 2, or 1 without ups
    int input_bytes;
    int ring_bytes;   // of a warp. In the second run the last ring, which is the shared expert's, may be longer
    int stages[2][2]; // [is_shared][is_up]
    Grid grid;
};

struct Warp {
    const MoeJob &job;
    const Plan &plan;
    Exchange &exchange;
    int index, lane, row;
    uint8_t *inputs, *ring;
    uint32_t barriers = __shfl_sync(~0U, shared_offset(exchange.barriers[index]), 0); // or the loop would work it out
    int records, record_bytes, packing, stages;
    const uint8_t *weights;
    float2 scales;

    __device__ __forceinline__ Barrier barrier(int stage) const {
        return {barriers + stage * (uint32_t)sizeof(uint64_t)};
    }

    __device__ __forceinline__ uint8_t *stage_at(int stage) const {
        return ring + stage * record_bytes;
    }

    __device__ __forceinline__ void fetch(int record, int stage) const {
        fetch_record(plan.bulk_copies, barrier(stage), stage_at(stage), weights + record * record_bytes, record_bytes);
    }

    __device__ __forceinline__ void start_weights(const Matrix &matrix, ptrdiff_t shift, int tile) {
        weights = matrix.tiles + shift + tile * matrix.tile_bytes;
#pragma unroll 1
        for (int record = 0; record < min(records, stages); record++) fetch(record, record);
        scales = __ldcg((const float2 *)(shifted(matrix, shift).output_scales + tile * TILE_OUTPUTS) + lane / 4);
    }

    // It does not wait for copies of weights.
    __device__ __forceinline__ void load_gated(const uint16_t *from, int columns) const {
#pragma unroll 1
        for (int column = lane * 8; column < ROUND_UP(columns, RECORD_COLUMNS); column += 32 * 8)
            start_copy_or_zeros(shared_offset(inputs) + 2 * column, from + column, column < columns);
        asm volatile("cp.async.commit_group;\ncp.async.wait_group 0;" ::: "memory");
        __syncwarp();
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
                settle_sums(sums);
                if (record + stages < records) fetch(record + stages, stage);
                if (++stage == stages) stage = 0, lap ^= 1;
            }
        });
        return pair_values(sums, 0, scales);
    }

    __device__ __forceinline__ int expert_of(int slot) const {
        bool weighs = plan.is_down && index == 0;
        Ranking ranking = {job, exchange.scores};
        ranking.fill_slots(weighs ? job.chosen : slot + 1);
        if (weighs) {
            float weight = ranking.weight();
            if (lane < job.slots) exchange.weights[lane] = weight;
        }
        return __shfl_sync(~0U, ranking.expert, slot);
    }

    __device__ __forceinline__ void finish_gated(float2 values, int pair) const {
        uint32_t &gate = exchange.pairs[index / 2][lane / 4];
        uint32_t *gated = (uint32_t *)(gated_of(job, row, 0) + pair * TILE_OUTPUTS);
        bool holds_values = records > 0 && lane % 4 == 0;
        if (plan.pair_warps == 1) {
            if (holds_values) gated[lane / 4] = gate_pair(job.activation, values, 1);
            return;
        }
        if (index % 2 == EXPERT_GATE && lane % 4 == 0) gate = gate_pair(job.activation, values, 1);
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
        // The pairs that some blocks have more than others are the shared expert's, which can start soonest.
        int tiles = tile_count(&job.parts[0][EXPERT_GATE]);
        int pair = blockIdx.x + (index >> (plan.pair_warps - 1)) * gridDim.x;
        int slot = plan.is_down ? index : min(pair / tiles, job.chosen);
        int tile = plan.is_down ? blockIdx.x : pair - slot * tiles;
        bool is_shared = slot == job.chosen, works = plan.is_down || pair < plan.pair_count;
        const Matrix &matrix = job.parts[is_shared][plan.is_down ? EXPERT_DOWN : index & (plan.pair_warps - 1)];
        records = works ? CEIL_DIV(matrix.columns, RECORD_COLUMNS) : 0;
        record_bytes = matrix.record_bytes, packing = matrix.packing;
        stages = plan.stages[is_shared][!plan.is_down && index & (plan.pair_warps - 1)];
        create_record_barriers(plan.bulk_copies, barriers, stages);
        if (works && is_shared) start_weights(matrix, 0, tile);
        float2 before = {}, weight = {1, 1};
        RowInput<3> input = {job, row, (int)blockDim.x};
        if (plan.is_down) {
            if (index == 0 && job.staging.weight)
                weight = __ldg((const float2 *)(job.staging.weight + tile * TILE_OUTPUTS) + lane / 4);
            if (index == 0 && job.output == job.input) before = __ldcg((const float2 *)(job.input + output_index()));
        } else {
            input.load_weights();
            wait_for_earlier_kernels();
            input.load();
        }
        exchange.scores.load(job, row);
        __syncthreads();
        let_next_kernel_start();
        if (works && !is_shared) start_weights(matrix, expert_shift(job, expert_of(slot)), tile);
        if (plan.is_down) {
            const uint16_t *gated = gated_of(job, row, slot);
            wait_for_earlier_kernels();
            load_gated(gated, ROUND_UP(matrix.columns, TILE_OUTPUTS));
        } else {
            input.store(exchange.scores.input_scale, (uint2 *)inputs, ROUND_UP(job.width, RECORD_COLUMNS));
            __syncthreads();
        }
        float2 values = works ? multiply() : float2{};
        if (plan.is_down)
            finish_down(values, before, weight);
        else
            finish_gated(values, pair);
    }
};

__global__ void __maxnreg__(96)
    gemv_experts_kernel(const __grid_constant__ MoeJob job, const __grid_constant__ Plan plan) {
    extern __shared__ __align__(128) uint8_t shared[];
    __shared__ Exchange exchange;
    int warp = warp_index(), lane = threadIdx.x % 32;
    uint8_t *inputs = shared + (plan.is_down ? warp : 0) * plan.input_bytes;
    uint8_t *rings = shared + (plan.is_down ? job.slots : 1) * plan.input_bytes;
    Warp{job, plan, exchange, warp, lane, (int)blockIdx.y, inputs, rings + warp * plan.ring_bytes}.run();
}

int pair_warps(const MoeJob &job) {
    return job.activation == ACTIVATION_RELU_SQUARED ? 1 : 2;
}

// It has no rings if not even one stage fits. A block has at least two warps, as RowScores needs.
Plan plan_run(const Launch &launch, const MoeJob &job, bool is_down, int row_blocks) {
    Plan plan = {is_down, launch.hopper, gated_columns(&job, job.slots) / TILE_OUTPUTS, pair_warps(job)};
    int columns = is_down ? MAX(job.parts[0][EXPERT_DOWN].columns, job.parts[1][EXPERT_DOWN].columns) : job.width;
    int records = CEIL_DIV(columns, RECORD_COLUMNS),
        warps = is_down ? job.slots : MAX(plan.pair_warps * CEIL_DIV(plan.pair_count, row_blocks), 2);
    plan.input_bytes = records * RECORD_INPUT_BYTES;
    int all_inputs = (is_down ? warps : 1) * plan.input_bytes, largest = 0;
    for (const auto &parts : job.parts)
        largest = MAX(largest, is_down ? parts[EXPERT_DOWN].record_bytes
                                       : MAX(parts[EXPERT_GATE].record_bytes, parts[EXPERT_UP].record_bytes));
    int rounds = CEIL_DIV(row_blocks * job.row_count, launch.multiprocessors);
    int wanted = MAX((is_down ? DOWN_RING_BYTES : GATED_RING_BYTES) / rounds / warps, STAGES_LEAST * largest);
    int room = MIN(wanted, (launch.shared_bytes_max - (int)ROUND_UP(sizeof(Exchange), 128) - all_inputs) / warps);
    int last_ring_bytes = 0;
    for (int i = 0; i < 4 && room >= largest; i++) {
        const Matrix &matrix = job.parts[i / 2][is_down ? EXPERT_DOWN : i % 2];
        if (!matrix.outputs) continue;
        int stages = MIN(MIN(room / matrix.record_bytes, CEIL_DIV(matrix.columns, RECORD_COLUMNS)), STAGES_MAX);
        plan.stages[i / 2][i % 2] = stages;
        last_ring_bytes = MAX(last_ring_bytes, stages * matrix.record_bytes);
        if (!is_down || i < 2) plan.ring_bytes = last_ring_bytes;
    }
    int shared_bytes = all_inputs + (warps - 1) * plan.ring_bytes + last_ring_bytes;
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
        if (plan.stages[0][0] >= STAGES_LEAST) return plan;
    }
    return plan_run(launch, job, false, CEIL_DIV(pairs * pair_warps(job), 4));
}

Plan plan_down(const Launch &launch, const MoeJob &job) {
    return plan_run(launch, job, true, job.width / TILE_OUTPUTS);
}

} // namespace

// A block of the downs has a warp for each slot, and one warp is too few to load the scores.
bool moe_gemv_fits(const Launch *launch, const MoeJob *job) {
    return job->slots > 1 && job->row_count <= ROWS_MAX && job->row_count * job->slots <= ALL_SLOTS_MAX &&
           plan_gated(*launch, *job).ring_bytes > 0 && plan_down(*launch, *job).ring_bytes > 0;
}

LAUNCHER moe_gemv(const Launch *launch, const MoeJob *job) {
    Plan gated = plan_gated(*launch, *job), down = plan_down(*launch, *job);
    cudaError_t status = launch_kernel<gemv_experts_kernel>(launch, gated.grid, *job, gated);
    return status ? status : launch_kernel<gemv_experts_kernel>(launch, down.grid, *job, down);
}
