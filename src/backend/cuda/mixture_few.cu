// The experts of a few rows, which are bound by reading the weights and by the latency of each link in the chain.
//
// A warp multiplies one tile by one row, from a ring of its own in shared memory. The kernel runs twice. In the first
// run a block has a tile of an expert's gate and the same of its up. In the second a block has one tile of the down of
// each slot, and fetches those while the first still runs. Each warp ranks the row's scores for itself, which is sooner
// done than a kernel for that.
#include "backend/cuda/mixture.cuh"
#include "backend/cuda/staging.cuh"

namespace {

constexpr int STAGES_MAX = 8, STAGES_LEAST = 4;
constexpr int RING_BYTES = 96 << 10; // of all the blocks on a multiprocessor, so that both runs fit at once
constexpr int RECORD_INPUT_BYTES = RECORD_COLUMNS * sizeof(__half);

struct Exchange {
    uint64_t barriers[SLOTS_MAX][STAGES_MAX];
    uint32_t pairs[SLOTS_MAX][TILE_OUTPUTS / 2];
    float weights[SLOTS_MAX];
};

// Each warp has its row's inputs in shared memory, and then its ring.
struct Plan {
    bool is_down, bulk_copies;
    int input_bytes, stages, stage_bytes;
    Grid grid;
};

struct Warp {
    const MixtureJob &job;
    const Plan &plan;
    Exchange &exchange;
    int index, lane, row;
    uint8_t *inputs;
    uint32_t barriers = __shfl_sync(~0U, shared_offset(exchange.barriers[index]), 0); // or the loop would work it out
    int records, record_bytes, packing;
    const uint8_t *weights;
    float2 scales;

    __device__ __forceinline__ Barrier barrier(int stage) const {
        return {barriers + stage * (uint32_t)sizeof(uint64_t)};
    }

    __device__ __forceinline__ uint8_t *stage_at(int stage) const {
        return inputs + plan.input_bytes + stage * plan.stage_bytes;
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

    __device__ __forceinline__ void load_inputs(const uint16_t *from, int columns) const {
#pragma unroll 2
        for (int column = lane * 8; column < ROUND_UP(columns, RECORD_COLUMNS); column += 32 * 8)
            start_copy_or_zeros(shared_offset(inputs) + 2 * column, from + column, column < columns);
        asm volatile("cp.async.wait_all;" ::: "memory");
        __syncwarp();
    }

    // All eight rows of the tensor cores' step are the one row. Returns the values of outputs 2 * (lane / 4) and the
    // next.
    __device__ __forceinline__ float2 multiply() const {
        float sums[4] = {};

        with_packing(packing, [&](auto quarter) {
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

    // The last routed warp of a down block ranks all the slots anyway, and so weighs them.
    __device__ __forceinline__ void start_routed(int slot, int part, int tile) {
        with_ranking(job, row, slot + 1, [&](const auto &ranking) {
            int expert = __shfl_sync(~0U, ranking.expert, slot);
            start_weights(shifted(job.parts[0][part], expert_shift(job, expert)), tile);
            if (!plan.is_down || slot + 1 < job.chosen) return;
            float weight = ranking.weight();
            if (lane < job.slots) exchange.weights[lane] = weight;
        });
    }

    __device__ __forceinline__ void finish_gated(float2 values) const {
        bool holds_pair = lane % 4 == 0;
        if (index == EXPERT_GATE && holds_pair) exchange.pairs[0][lane / 4] = gate_pair(job.activation, values, 1);
        __syncthreads();
        uint32_t *gated = (uint32_t *)(gated_of(job, row, 0) + blockIdx.x * TILE_OUTPUTS);
        if (index == EXPERT_UP && holds_pair) gated[lane / 4] = gated_pair(exchange.pairs[0][lane / 4], values, 1);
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
        float2 x = mixture_output(before, sum);
        float square = tile_square(x);
        if (lane % 4 != 0) return;
        *(float2 *)(job.output + output_index()) = x;
        stage_pair(job.staging, row, blockIdx.x * TILE_OUTPUTS + lane / 4 * 2, x, weight, square);
    }

    // The second run starts once the first has waited for the scores, and so may read them at once.
    __device__ __forceinline__ void run() {
        int tiles = tile_count(&job.parts[0][EXPERT_GATE]);
        int slot = plan.is_down ? index : min((int)blockIdx.x / tiles, job.chosen);
        int part = plan.is_down ? EXPERT_DOWN : index, tile = plan.is_down ? blockIdx.x : blockIdx.x - slot * tiles;
        bool is_shared = slot == job.chosen;
        create_barriers();
        if (is_shared) start_weights(job.parts[1][part], tile);
        if (!plan.is_down) wait_for_earlier_kernels();
        let_next_kernel_start();
        if (!is_shared) start_routed(slot, part, tile);

        float2 before = {}, weight = {1, 1};
        if (plan.is_down) {
            if (job.staging.weight)
                weight = __ldg((const float2 *)(job.staging.weight + tile * TILE_OUTPUTS) + lane / 4);
            if (job.output == job.input) before = __ldcg((const float2 *)(job.input + output_index()));
        }
        const uint16_t *from = plan.is_down ? gated_of(job, row, slot) : job.scratch.inputs + (size_t)row * job.width;
        int columns = ROUND_UP(job.parts[is_shared][part].columns, TILE_OUTPUTS);
        wait_for_earlier_kernels();
        load_inputs(from, columns);
        float2 values = multiply();
        if (plan.is_down)
            finish_down(values, before, weight);
        else
            finish_gated(values);
    }
};

__global__ void __maxnreg__(72)
    few_experts_kernel(const __grid_constant__ MixtureJob job, const __grid_constant__ Plan plan) {
    extern __shared__ __align__(128) uint8_t shared[];
    __shared__ Exchange exchange;
    int warp = warp_index(), lane = threadIdx.x % 32;
    uint8_t *own = shared + warp * (plan.input_bytes + plan.stages * plan.stage_bytes);
    Warp{job, plan, exchange, warp, lane, (int)blockIdx.y, own}.run();
}

// It has no stages if not even one fits.
Plan plan_run(const Launch &launch, const MixtureJob &job, bool is_down) {
    Plan plan = {is_down, launch.hopper};
    int records = 0, warps = is_down ? job.slots : 2;
    for (int is_shared = 0; is_shared <= job.slots - job.chosen; is_shared++) {
        for (int part = 0; part < EXPERT_PARTS; part++) {
            const Matrix &matrix = job.parts[is_shared][part];
            if ((part == EXPERT_DOWN) != is_down) continue;
            records = MAX(records, CEIL_DIV(matrix.columns, RECORD_COLUMNS));
            plan.stage_bytes = MAX(plan.stage_bytes, matrix.record_bytes);
        }
    }
    plan.input_bytes = records * RECORD_INPUT_BYTES;
    int tiles = (is_down ? job.width : gated_columns(&job, job.slots)) / TILE_OUTPUTS;
    int shares = RING_BYTES / plan.stage_bytes * launch.multiprocessors / (tiles * job.row_count * warps);
    int fitting = ((launch.shared_bytes_max - (int)ROUND_UP(sizeof(Exchange), 128)) / warps - plan.input_bytes) /
                  plan.stage_bytes;
    plan.stages = MIN(MIN(MAX(shares, STAGES_LEAST), STAGES_MAX), MIN(records, fitting));
    plan.grid = {dim3(tiles, job.row_count), warps * 32U,
                 (size_t)warps * (plan.input_bytes + plan.stages * plan.stage_bytes)};
    return plan;
}

} // namespace

bool mixture_few_fits(const Launch *launch, const MixtureJob *job) {
    return job->row_count <= FEW_ROWS_MAX && plan_run(*launch, *job, false).stages > 0 &&
           plan_run(*launch, *job, true).stages > 0;
}

LAUNCHER mixture_few(const Launch *launch, const MixtureJob *job) {
    Plan gated = plan_run(*launch, *job, false), down = plan_run(*launch, *job, true);
    cudaError_t status = launch_kernel<few_experts_kernel>(launch, gated.grid, *job, gated);
    return status ? status : launch_kernel<few_experts_kernel>(launch, down.grid, *job, down);
}
