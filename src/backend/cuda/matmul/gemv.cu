// Matmuls for up to 16 rows, which are bound by reading the weights.
//
// Four fetching warps keep a ring in shared memory full, and start on the weights before the kernel before has ended.
// Each working warp follows one tile, or one slice of it, a record a stage.
#include "backend/cuda/matmul/matmul.cuh"
#include "backend/cuda/matmul/staging.cuh"
#include "backend/cuda/weights/unpack_any.cuh"

extern "C" {
#include "backend/cuda/matmul/gemv_plan.h"
}

namespace {

constexpr int STAGES_LEFT_AT_PREFETCH = 2; // sooner, the next weights would compete with the last of these
constexpr int RECORDS_PAST_RING = 4;       // keep memory busy while the first stages wait for their inputs
constexpr int ROW_SCALES_OFFSET = GEMV_STAGES_MAX * Ring::BARRIER_BYTES;
static_assert(SLICES_MAX == 4 && GEMV_FETCHERS == 4);
static_assert(ROW_SCALES_OFFSET + GEMV_ROWS_MAX * sizeof(float) <= GEMV_HEADER_BYTES);

// What a worker does in an item.
struct Task {
    int part, tile, slice;
    int place;   // among its tile's workers
    int records; // 0 if it is idle
    int slot;    // the place of its weights in a stage
};

__device__ __forceinline__ int quarter_bytes(const Matmul &matmul) {
    return matmul.row_count * OPERAND_LINE_BYTES;
}

__device__ __forceinline__ int slice_length(const Matmul &matmul, int slice) {
    return min(matmul.slice_records, matmul.records - slice * matmul.slice_records);
}

__device__ __forceinline__ Task task_of(const Matmul &matmul, const GemvPlan &plan, int item, int worker) {
    int part = 0, first_item = 0, slices = matmul.slice_count;
    while (item >= plan.parts[part].end_item) first_item = plan.parts[part++].end_item;
    int item_tile = worker / plan.tile_workers, place = worker - item_tile * plan.tile_workers;
    int slice = slices > 1 ? place : 0, item_tiles = plan.parts[part].item_tiles;
    int tile = (item - first_item) * item_tiles + item_tile;
    bool active = item_tile < item_tiles && tile < tile_count(&matmul.parts[part].matrix);
    return {part + place - slice,
            tile,
            slice,
            place,
            active ? slice_length(matmul, slice) : 0,
            4 * slices * quarter_bytes(matmul) + worker * plan.parts[part].slot_bytes};
}

// A fetcher's first lanes each serve one of every fourth worker. All its lanes copy one quarter of the inputs: eight
// lanes to a line, of four slices at once, or else of four rows.
template <int GROUPS, bool SLICED> struct Fetcher {
    static constexpr int SERVED = CEIL_DIV(GEMV_WORKERS_MAX, GEMV_FETCHERS), ROW_STEP = SLICED ? 1 : 4;
    const Matmul &matmul;
    const GemvPlan &plan;
    uint32_t first_stage;
    int index, lane;
    const uint8_t *weights, *inputs;
    int weights_left, inputs_left; // records
    int record_bytes, weight_slot, input_slot, rows;

    __device__ __forceinline__ void begin(int item, int pass) {
        Task task = task_of(matmul, plan, item, index + lane * GEMV_FETCHERS);
        const Matrix &matrix = matmul.parts[task.part + pass].matrix;
        record_bytes = matrix.record_bytes;
        weights = matrix.tiles + task.tile * matrix.tile_bytes + task.slice * matmul.slice_records * record_bytes;
        weights_left = task.records, weight_slot = task.slot;

        int slice = ROW_STEP == 1 ? lane / 8 : 0, row = ROW_STEP == 1 ? 0 : lane / 8;
        int offset = row * OPERAND_LINE_BYTES + lane % 8 * 16;
        size_t line = (slice * matmul.slice_records * 4 + index) * matmul.input.capacity;
        inputs = (const uint8_t *)matmul.input.data + line * OPERAND_LINE_BYTES + offset;
        inputs_left = slice_length(matmul, slice), rows = matmul.row_count - row;
        input_slot = (slice * 4 + index) * quarter_bytes(matmul) + offset;
    }

    __device__ __forceinline__ void copy_weights(uint32_t stage) const {
#pragma unroll
        for (int served = 0; served < SERVED; served++) {
            auto from = (const uint8_t *)__shfl_sync(~0U, (uint64_t)weights, served) + lane * 16;
            uint32_t to = stage + __shfl_sync(~0U, weight_slot, served) + lane * 16;
            int bytes = __shfl_sync(~0U, weights_left > 0 ? record_bytes : 0, served) - lane * 16;
#pragma unroll
            for (int offset = 0; offset < 2048; offset += 512)
                start_copy_if(offset < bytes, to + offset, from + offset);
#pragma unroll 1
            for (int offset = 2048; offset < bytes; offset += 512) start_copy(to + offset, from + offset);
        }
    }

    __device__ __forceinline__ void fetch_weights(const Ring &ring) {
        uint32_t stage = first_stage + ring.stage * plan.stage_bytes;
        if (!plan.bulk_copies)
            copy_weights(stage);
        else if (weights_left > 0)
            ring.full().template start_bulk_copy<true>(stage + weight_slot, weights, record_bytes);
        __syncwarp();
        weights += record_bytes, weights_left--;
    }

    __device__ __forceinline__ void fetch_inputs(const Ring &ring) {
        uint32_t to = first_stage + ring.stage * plan.stage_bytes + input_slot;
        int wanted = inputs_left-- > 0 ? rows : 0;
#pragma unroll
        for (int row = 0; row < GROUPS * 8; row += ROW_STEP)
            start_copy_if(row < wanted, to + row * OPERAND_LINE_BYTES, inputs + row * OPERAND_LINE_BYTES);
        ring.full().arrive_after_copies();
        inputs += (size_t)matmul.input.capacity * 4 * OPERAND_LINE_BYTES;
    }

    __device__ __forceinline__ void prefetch_upcoming() const {
#pragma unroll 1
        for (const Upcoming &next : plan.upcoming) {
            int run = blockIdx.x + gridDim.x * (index + GEMV_FETCHERS * lane);
            if (run >= next.run_count) continue;
            const uint8_t *from =
                next.tiles + run / next.slice_count * next.tile_bytes + run % next.slice_count * next.slice_bytes;
            prefetch_to_l2(from, next.run_bytes);
        }
    }

    __device__ __forceinline__ void run(Ring ring) {
        int first_record = min(plan.stages, matmul.slice_records);
        begin(blockIdx.x, 0);
#pragma unroll 1
        for (Ring early = ring; early.stage < first_record; early.stage++) fetch_weights(early);
        wait_for_earlier_kernels();
#pragma unroll 1
        for (int record = 0; record < first_record; record++, ring.advance()) fetch_inputs(ring);
        if (plan.bulk_copies && weights_left > 0)
            prefetch_to_l2(weights, min(weights_left, RECORDS_PAST_RING) * record_bytes);
#pragma unroll 1
        for (int item = blockIdx.x; item < plan.item_count; item += gridDim.x) {
#pragma unroll 1
            for (int pass = 0; pass < plan.passes; pass++, first_record = 0) {
                if (first_record == 0) begin(item, pass);
#pragma unroll 1
                for (int record = first_record; record < matmul.slice_records; record++, ring.advance()) {
                    ring.await_room();
                    fetch_weights(ring);
                    fetch_inputs(ring);
                }
            }
        }
        for (int i = 0; i < plan.stages - STAGES_LEFT_AT_PREFETCH; i++, ring.advance()) ring.await_room();
        let_next_kernel_start();
        prefetch_upcoming();
        asm volatile("cp.async.wait_all;" ::: "memory"); // a thread may not end before its copies
    }
};

// Calls body(group, odd_row, row) for each row that this lane holds sums of, be it in the step or not.
template <int GROUPS, typename Body> __device__ __forceinline__ void for_each_row(int lane, Body body) {
#pragma unroll
    for (int i = 0; i < 2 * GROUPS; i++) body(i / 2, i % 2, i / 2 * 8 + lane % 4 * 2 + i % 2);
}

// Stores two outputs of a residual row, and stages them for the next matmul. The whole warp calls it.
__device__ __forceinline__ void store_residual(const Matmul &matmul, int row, int output, float2 x, float2 weight) {
    float square = tile_square(x);
    if (row >= matmul.row_count) return;
    *(float2 *)(matmul.parts[0].output + row * matmul.parts[0].matrix.outputs + output) = x;
    stage_pair(matmul.staging, row, output, x, weight, square);
}

// Holds sums for GROUPS groups of 8 rows. Rows past the step's last are computed from the bytes that follow it.
template <int GROUPS> struct Worker {
    const Matmul &matmul;
    const GemvPlan &plan;
    uint8_t *shared;
    Ring ring;
    int index, lane;
    Task task;
    int output;
    float sums[GROUPS][4];
    float2 constants;       // the outputs' biases, or their weights in the next norm
    float2 held[GROUPS][2]; // the residuals, the factors, or the gate's values

    __device__ __forceinline__ void meet_other_workers() const {
        asm volatile("barrier.sync 1, %0;" ::"r"(plan.workers * 32) : "memory");
    }

    __device__ __forceinline__ float *row_scales() const {
        return (float *)(shared + ROW_SCALES_OFFSET);
    }

    template <typename Weights> __device__ __forceinline__ void multiply_record(const uint8_t *stage) {
        uint32_t lines = shared_offset(stage) + task.slice * 4 * quarter_bytes(matmul);
        uint32_t offset = input_fragment_offset(lane % 8, lane);
#pragma unroll
        for (int q = 0; q < 4; q++, lines += quarter_bytes(matmul)) {
            Weights weights;
            uint32_t fragments[4][4];
            weights.load(stage + task.slot, q, lane);
            weights.expand(q, fragments);
#pragma unroll
            for (int i = 0; i < 2 * GROUPS; i++)
                multiply_two_steps(sums[i % GROUPS], fragments + i / GROUPS * 2,
                                   lines + (offset ^ i / GROUPS * 64) + i % GROUPS * 8 * OPERAND_LINE_BYTES);
        }
    }

    // Leaves values in `sums`.
    __device__ __forceinline__ void multiply(const Matrix &matrix) {
        float2 scales = task.records ? __ldg((const float2 *)(matrix.output_scales + output)) : float2{};
        for_each_row<GROUPS>(lane, [&](int group, int odd, int) { sums[group][odd] = sums[group][2 + odd] = 0; });
        with_packing(matrix.packing, [&](auto empty) {
            lane = fresh_lane();
#pragma unroll 1
            for (int left = task.records; left > 0; left--) {
                ring.await_data();
                multiply_record<decltype(empty)>(shared + GEMV_HEADER_BYTES + ring.stage * plan.stage_bytes);
                ring.release();
            }
        });
#pragma unroll 1
        for (int left = matmul.slice_records - task.records; left > 0; left--) {
            ring.await_data();
            ring.release();
        }
        lane = fresh_lane();
        for_each_row<GROUPS>(lane, [&](int group, int odd, int) {
            float2 values = pair_values(sums[group], odd, scales);
            sums[group][odd] = values.x, sums[group][2 + odd] = values.y;
        });
    }

    __device__ __forceinline__ float2 values(int group, int odd) const {
        return {sums[group][odd], sums[group][2 + odd]};
    }

    __device__ __forceinline__ void prefetch_constants() const {
        int first = task.tile * TILE_OUTPUTS + lane % 2 * 8;
        if (lane < 2 * plan.passes)
            prefetch_line((const uint8_t *)(matmul.parts[task.part + lane / 2].matrix.output_scales + first));
        if (lane < 2 && matmul.kind == MATMUL_ADD && matmul.staging.weight)
            prefetch_line((const uint8_t *)(matmul.staging.weight + first));
    }

    // Starts the loads that the task's end needs.
    __device__ __forceinline__ void begin_task() {
        const MatmulPart &part = matmul.parts[task.part];
        output = task.tile * TILE_OUTPUTS + lane / 4 * 2;
        constants = matmul.kind == MATMUL_PLAIN ? bias_pair(part, output) : float2{1, 1};
        bool adds = matmul.kind == MATMUL_ADD && task.records && task.slice == 0;
        if (adds && matmul.staging.weight) constants = __ldg((const float2 *)(matmul.staging.weight + output));
        for_each_row<GROUPS>(lane, [&](int group, int odd, int row) {
            held[group][odd] = {};
            if (row >= matmul.row_count) return;
            if (adds && !matmul.replaces)
                held[group][odd] = __ldcg((const float2 *)(part.output + row * part.matrix.outputs + output));
            if (matmul.factors) held[group][odd] = factor_pair(matmul, row, output);
        });
    }

    __device__ __forceinline__ void end_plain() {
        for_each_row<GROUPS>(lane, [&](int group, int odd, int row) {
            if (task.records && row < matmul.row_count)
                store_plain(matmul.parts[task.part], row, output, values(group, odd), row_scales()[row], constants);
        });
    }

    // Of this worker, and then of those after it.
    __device__ __forceinline__ auto shares() const {
        return (float2(*)[GROUPS][2][32])(shared + GEMV_HEADER_BYTES + plan.stages * plan.stage_bytes) + index;
    }

    __device__ __forceinline__ void end_gated() {
        for_each_row<GROUPS>(lane, [&](int group, int odd, int row) {
            if (!task.records || task.place != 0 || row >= matmul.row_count) return;
            float2 gate = values(group, odd), factor = held[group][odd];
            if (plan.passes > 1) gate = factor, factor = values(group, odd);
            if (plan.tile_workers > 1) factor = shares()[1][group][odd][lane];
            float scale = row_scales()[row];
            uint32_t pair = gate_pair(matmul.activation, gate, scale);
            if (matmul.activation != ACTIVATION_RELU_SQUARED)
                pair = gated_pair(pair, factor, matmul.factors ? 1 : scale);
            *(uint32_t *)operand_address(matmul.gated, row, output) = pair;
        });
    }

    __device__ __forceinline__ void end_add() {
        for_each_row<GROUPS>(lane, [&](int group, int odd, int row) {
            if (!task.records || task.place != 0) return;
            float2 x = held[group][odd];
#pragma unroll
            for (int slice = 0; slice < SLICES_MAX; slice++) {
                if (slice >= matmul.slice_count) break;
                float2 share = slice ? shares()[slice][group][odd][lane] : values(group, odd);
                x = {add_to_residual(x.x, share.x), add_to_residual(x.y, share.y)};
            }
            store_residual(matmul, row, output, x, constants);
        });
    }

    // All kinds share one call of multiply, which holds the code of every packing.
    __device__ __forceinline__ void run() {
        task = task_of(matmul, plan, blockIdx.x, index);
        if (task.records) prefetch_constants();
        wait_for_earlier_kernels();
        let_next_kernel_start();
        if (matmul.kind != MATMUL_ADD) {
            for (int row = index; row < matmul.row_count; row += plan.workers) {
                float scale = staged_row_scale(matmul.staging, row, lane);
                if (lane == 0) row_scales()[row] = scale;
            }
            meet_other_workers();
        }
#pragma unroll 1
        for (int item = blockIdx.x;;) {
            begin_task();
#pragma unroll 1
            for (int pass = 0;;) {
                multiply(matmul.parts[task.part + pass].matrix);
                if (++pass == plan.passes) break;
                for_each_row<GROUPS>(lane, [&](int group, int odd, int) { held[group][odd] = values(group, odd); });
            }
            if (plan.tile_workers > 1) { // the first ends the task
                for_each_row<GROUPS>(
                    lane, [&](int group, int odd, int) { shares()[0][group][odd][lane] = values(group, odd); });
                meet_other_workers();
            }
            if (matmul.kind == MATMUL_PLAIN)
                end_plain();
            else if (matmul.kind == MATMUL_GATED)
                end_gated();
            else
                end_add();
            if ((item += gridDim.x) >= plan.item_count) break;
            if (plan.tile_workers > 1) meet_other_workers();
            task = task_of(matmul, plan, item, index);
        }
    }
};

// Where kernels overlap, the usual 16 warps for up to 8 rows leave half of a multiprocessor's registers to the others.
#if __CUDA_ARCH__ >= 900
constexpr int ONE_GROUP_REGISTERS = 64;
#else
constexpr int ONE_GROUP_REGISTERS = 80;
#endif

template <int GROUPS>
__global__ void __maxnreg__(GROUPS == 1 ? ONE_GROUP_REGISTERS : 80)
    gemv_kernel(const __grid_constant__ Matmul matmul, const __grid_constant__ GemvPlan plan) {
    extern __shared__ __align__(128) uint8_t shared[];
    Ring ring = {shared_offset(shared), plan.stages};
    if (threadIdx.x == 0) ring.create(GEMV_FETCHERS * 32, plan.workers);
    __syncthreads();
    int warp = warp_index(), lane = threadIdx.x % 32;
    uint32_t first_stage = ring.barriers + GEMV_HEADER_BYTES;
    if (warp < plan.workers)
        Worker<GROUPS>{matmul, plan, shared, ring, warp, lane}.run();
    else if (matmul.kind == MATMUL_ADD)
        Fetcher<GROUPS, true>{matmul, plan, first_stage, warp - plan.workers, lane}.run(ring);
    else
        Fetcher<GROUPS, false>{matmul, plan, first_stage, warp - plan.workers, lane}.run(ring);
}

} // namespace

LAUNCHER matmul_gemv(const Launch *launch, const Matmul *matmul, const GemvPlan *plan) {
    Grid grid = {(unsigned)plan->block_count, (plan->workers + GEMV_FETCHERS) * 32U, (size_t)plan->shared_bytes};
    return matmul->row_count <= 8 ? launch_kernel<gemv_kernel<1>>(launch, grid, *matmul, *plan)
                                  : launch_kernel<gemv_kernel<2>>(launch, grid, *matmul, *plan);
}
