// Matmuls for many rows on Hopper. A block stays on its multiprocessor and works through the pieces that the plan
// gives it. Its first warpgroup feeds the others, each of which multiplies one strip by the tile of rows.
//
// A warpgroup unpacks a quarter, multiplies it and waits, in turn; the others keep the tensor cores busy meanwhile.
#include "backend/cuda/matmul/gemm_feed.cuh"
#include "backend/cuda/matmul/tile_store.cuh"
#include "backend/cuda/matmul/wgmma.cuh"
#include "backend/cuda/weights/unpack_any.cuh"

namespace {

constexpr int FEEDERS = 4; // warps: those for the weights, one for the inputs, and one for the rest

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

// Sets of PACKINGS. Only the commonest have a loop of their own, as each costs the compiler seconds. Those of Q4_K,
// Q5_K, Q6_K and Q8_0 can leave rows out; the others are F16, Q4_0, MLX's and AWQ's 4 bits, and IQ4_XS.
constexpr uint64_t TRIMMING_LOOPS = 1 << 1 | 1 << 2 | 1 << 3 | 1 << 6;
constexpr uint64_t OWN_LOOPS = TRIMMING_LOOPS | 1 << 0 | 1 << 4 | 1 << 8 | 1 << 9 | 1 << 13;

// The workers only arrive, and so do not wait for their sums to reach L2. A block hands on one piece at most.
__device__ __forceinline__ void publish_carries(const Schedule &schedule) {
    Piece piece;
    if (!schedule.find_piece(schedule.plan.whole_rounds, piece) || !piece.hands_on) return;
    int workers = schedule.plan.strips * STRIP_TILES, lane = threadIdx.x % 32;
    asm volatile("barrier.sync 1, %0;" ::"r"(32 * (workers + 1)) : "memory");
    if (lane < workers) release_value(schedule.matmul.carry_flags + blockIdx.x * GEMM_WORKERS_MAX + lane, 1);
}

template <int ROWS> struct Worker {
    static constexpr int GROUPS = ROWS / 8, STAGE_QUARTERS = gemm_stage_quarters(ROWS);
    const Schedule &schedule;
    Layout layout;
    int index;
    const Matmul &matmul = schedule.matmul;
    Ring inputs = layout.inputs(), weights = layout.weights(index / STRIP_TILES);
    float sums[GROUPS][4];

    // Only once the tensor cores or a store have used what was read, since an arrival can overtake a load.
    __device__ __forceinline__ static void release(Ring &ring) {
        ring.spent().arrive_once();
        ring.advance();
    }

    // Leaves out rows in steps of 16, down to those of the next smaller kernel.
    template <bool TRIMS, int USED = GROUPS>
    __device__ __forceinline__ void multiply_quarter(const uint32_t (&fragments)[4][4], uint32_t lines) {
        if constexpr (TRIMS && USED > 10)
            if (schedule.plan.tile_rows < USED * 8) return multiply_quarter<TRIMS, USED - 2>(fragments, lines);
        multiply_described<USED>(sums, &fragments, lines);
    }

    template <int PACKING> __device__ __forceinline__ void multiply_records(Quarter<PACKING> loaded, int records) {
        constexpr int CHUNK_QUARTERS = gemm_chunk_quarters(Quarter<PACKING>::RECORD_BYTES);
        unsigned lane = fresh_lane();
        // Through shuffles, so that the compiler keeps these and does not work them out for each quarter.
        uint32_t first_slot = __shfl_sync(~0U, layout.weight_slot(index, 0), 0);
        uint32_t first_lines = __shfl_sync(~0U, describe_lines(layout.input_slot(0)), 0);
        uint32_t stage_bytes = layout.weight_slot(0, 1) - layout.weight_slot(0, 0);
#pragma unroll 1
        do {
            const uint8_t *chunk;
#pragma unroll
            for (int q = 0; q < 4; q++) {
                if (q % CHUNK_QUARTERS == 0) {
                    chunk = (const uint8_t *)__cvta_shared_to_generic(first_slot + weights.stage * stage_bytes);
                    weights.await_data();
                    loaded.load(chunk, 0, lane);
                }
                // Within a stage this returns at once. But its branch keeps the compiler from unpacking a quarter
                // beside the one before it, for which the registers would not suffice.
                if (STAGE_QUARTERS > 1) inputs.await_data();
                uint32_t fragments[4][4];
                loaded.expand(q, fragments);
                settle_fragments(fragments);
                if ((q + 1) % CHUNK_QUARTERS != 0) loaded.load(chunk, (q + 1) % CHUNK_QUARTERS, lane);
                if (STAGE_QUARTERS == 1) inputs.await_data();
                int offset =
                    inputs.stage * (INPUT_STAGE_BYTES / 16) + q % STAGE_QUARTERS * ROWS * OPERAND_LINE_BYTES / 16;
                multiply_quarter<(TRIMMING_LOOPS >> PACKING & 1)>(fragments, first_lines + offset);
                if ((q + 1) % CHUNK_QUARTERS == 0) release(weights);
                if ((q + 1) % STAGE_QUARTERS == 0) release(inputs);
            }
        } while (--records > 0);
        settle_sums<GROUPS>(sums);
    }

    // With the choice of packing inside the loop, so that the rest is compiled once.
    __device__ __forceinline__ void multiply_any(const Matrix &matrix, int records) {
        int packing = matrix.packing, last_place = gemm_chunk_quarters(matrix.record_bytes) - 1;
        uint32_t first_slot = __shfl_sync(~0U, layout.weight_slot(index, 0), 0);
        uint32_t first_lines = __shfl_sync(~0U, describe_lines(layout.input_slot(0)), 0);
        uint32_t stage_bytes = layout.weight_slot(0, 1) - layout.weight_slot(0, 0);
        unsigned quarter = -4 * records;
#pragma unroll 1
        do {
            auto chunk = (const uint8_t *)__cvta_shared_to_generic(first_slot + weights.stage * stage_bytes);
            unsigned place = quarter & last_place;
            if (place == 0) weights.await_data();
            uint32_t fragments[4][4];
            unpack_any<OWN_LOOPS>(packing, chunk, place, fragments);
            settle_fragments(fragments);
            inputs.await_data();
            multiply_quarter<true>(fragments, first_lines + inputs.stage * (INPUT_STAGE_BYTES / 16) +
                                                  quarter % STAGE_QUARTERS * (ROWS * OPERAND_LINE_BYTES / 16));
            if (place == last_place) release(weights);
            if (++quarter % STAGE_QUARTERS == 0) release(inputs);
        } while (quarter != 0);
        settle_sums<GROUPS>(sums);
    }

    __device__ __forceinline__ void multiply(const Matrix &matrix, int records) {
        if (!(OWN_LOOPS >> matrix.packing & 1)) return multiply_any(matrix, records);
        with_packing(matrix.packing, [&](auto empty) {
            if constexpr (OWN_LOOPS >> PACKING_OF<decltype(empty)> & 1) multiply_records(empty, records);
        });
    }

    __device__ __forceinline__ void clear_sums() {
#pragma unroll
        for (int i = 0; i < 4 * GROUPS; i++) sums[i / 4][i % 4] = 0;
    }

    __device__ __forceinline__ float4 *carry(int block) const {
        return (float4 *)matmul.carries + (block * GEMM_WORKERS_MAX + index) * GROUPS * 32 + fresh_lane();
    }

    __device__ __forceinline__ void resume() {
        int block = blockIdx.x - 1, *flag = matmul.carry_flags + block * GEMM_WORKERS_MAX + index;
        await_value(flag, 1);
        const float4 *from = carry(block);
#pragma unroll
        for (int i = 0; i < GROUPS; i++) {
            float4 four = __ldcg(from + 32 * i);
            sums[i][0] = four.x, sums[i][1] = four.y, sums[i][2] = four.z, sums[i][3] = four.w;
        }
        __syncwarp();
        if (threadIdx.x % 32 == 0) *(volatile int *)flag = 0;
    }

    __device__ __forceinline__ void hand_on() {
        float4 *to = carry(blockIdx.x);
#pragma unroll
        for (int i = 0; i < GROUPS; i++) __stcg(to + 32 * i, float4{sums[i][0], sums[i][1], sums[i][2], sums[i][3]});
        asm volatile("barrier.arrive 1, %0;" ::"r"(32 * (schedule.plan.strips * STRIP_TILES + 1)) : "memory");
    }

    // An up waits until the strip before it has stored the gates of the same piece.
    __device__ __forceinline__ void store(const TilePlace &place, bool exists, float2 scales, int pieces) {
        bool is_paired = pass_count(&matmul) > 1, is_scaled = matmul.kind != MATMUL_ADD;
        auto row_scales = (const float *)__cvta_shared_to_generic(layout.input_slot(inputs.stage));
        if (is_scaled) inputs.await_data();
        for (int stored = 0; is_paired && place.part == 1 && stored < pieces;)
            asm volatile("ld.acquire.cta.shared.s32 %0, [%1];"
                         : "=r"(stored)
                         : "r"(layout.stored_gates(index - STRIP_TILES))
                         : "memory");
        if (exists) TileStore<GROUPS>{matmul, place, sums, scales, row_scales, (int)fresh_lane()}.run();
        __syncwarp();
        if (is_paired && place.part == 0 && threadIdx.x % 32 == 0)
            asm volatile("st.release.cta.shared.s32 [%0], %1;" ::"r"(layout.stored_gates(index)), "r"(pieces)
                         : "memory");
        if (is_scaled) release(inputs);
    }

    __device__ __forceinline__ void run() {
        Piece piece;
#pragma unroll 1
        for (int number = 0; schedule.find_piece(number, piece); number++) {
            Strip strip = schedule.find_strip(piece.band, index / STRIP_TILES);
            const Matrix &matrix = matmul.parts[strip.part].matrix;
            int tile = strip.first_tile + index % STRIP_TILES;
            bool exists = index % STRIP_TILES < strip.tiles;
            float2 scales = output_scale_pair(matrix, exists ? tile : 0, fresh_lane());
            wait_for_earlier_kernels();
            piece.resumes ? resume() : clear_sums();
#pragma unroll 1
            for (int slice = (unsigned)(piece.begin - piece.resumes) / matmul.slice_records;; slice++) {
                int end = min((slice + 1) * matmul.slice_records, piece.end), records = end - piece.begin;
                if (records > 0) multiply(matrix, records);
                if (end == piece.end && piece.hands_on) break;
                TilePlace place = {strip.part, tile, slice, piece.first_row, piece.rows, schedule.plan.has_shares};
                store(place, exists, scales, number + 1);
                clear_sums();
                if ((piece.begin = end) == piece.end) break;
            }
            if (piece.hands_on) hand_on();
        }
    }
};

// A warp for each ring, with a lane for each stage.
__device__ __forceinline__ void create_barriers(Layout layout, int warp, int lane) {
    if (warp > layout.plan.strips) return;
    Ring ring = warp ? layout.weights(warp - 1) : layout.inputs();
    ring.stage = lane;
    if (lane < ring.stages) {
        ring.full().create(1);
        ring.spent().create(warp ? STRIP_TILES : STRIP_TILES * layout.plan.strips);
    }
    if (warp == 0 && lane < GEMM_WORKERS_MAX) *(int *)__cvta_shared_to_generic(layout.stored_gates(lane)) = 0;
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

#endif

// With few rows the blocks leave registers for add_shares beside them. With many, the workers take the feeders'.
template <int ROWS> constexpr int REGISTERS = ROWS == 32 ? 72 : ROWS == 64 ? 88 : 96;

template <int ROWS>
__global__ void __maxnreg__(REGISTERS<ROWS>)
    hopper_kernel(const __grid_constant__ Schedule schedule, const __grid_constant__ Schedule next) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    extern __shared__ __align__(SWIZZLE_BYTES) uint8_t shared[];
    Layout layout = {schedule.plan, shared_offset(shared)};
    int warp = warp_index();
    create_barriers(layout, warp, threadIdx.x % 32);
    __syncthreads();
    let_next_kernel_start();
    if (warp >= FEEDERS) {
        if (ROWS > 64) asm volatile("setmaxnreg.inc.sync.aligned.u32 112;");
        Worker<ROWS>{schedule, layout, warp - FEEDERS}.run();
    } else {
        if (ROWS > 64) asm volatile("setmaxnreg.dec.sync.aligned.u32 32;");
        if (warp < WEIGHT_FEEDERS) {
            feed_weights(schedule, layout, warp);
            prefetch_weights(next, warp);
        } else if (warp == WEIGHT_FEEDERS) {
            feed_inputs<ROWS>(schedule, layout);
        } else {
            wait_for_earlier_kernels();
            if (schedule.matmul.kind != MATMUL_ADD) finish_row_scales(schedule.matmul);
            publish_carries(schedule);
        }
    }
#endif
}

} // namespace

LAUNCHER matmul_gemm_hopper(const Launch *launch, const Matmul *matmul, const GemmPlan *plan, const Matmul *next) {
    Schedule own = {*matmul, *plan}, after = {};
    if (next) after = {*next, gemm_plan(launch, next)};
    Grid grid = {(unsigned)plan->block_count, 32U * (FEEDERS + plan->strips * STRIP_TILES), (size_t)plan->shared_bytes};
    switch (gemm_row_class(plan->tile_rows)) {
    case 32: return launch_kernel<hopper_kernel<32>>(launch, grid, own, after);
    case 64: return launch_kernel<hopper_kernel<64>>(launch, grid, own, after);
    default: return launch_kernel<hopper_kernel<128>>(launch, grid, own, after);
    }
}
