// The ring in shared memory through which gemv.cu's workers get their records, and the warps that fill it.
//
// Weights wait for nothing but room, so they run ahead: before the kernel before has ended, and into the next links
// while blocks still wait for each other. Inputs follow once the link before has ended everywhere.
#pragma once

#include "backend/cuda/matmul/matmul.cuh"

extern "C" {
#include "backend/cuda/matmul/gemv_plan.h"
}

constexpr int STAGES_LEFT_AT_PREFETCH = 2; // sooner, the next weights would compete with the last of these
constexpr unsigned STAGES_HELD_BACK = 2;
static_assert(SLICES_MAX == 4 && GEMV_STAGES_MAX == 32);

// What a worker does in an item.
struct Task {
    int part, tile, slice;
    int place;   // among its tile's workers
    int records; // 0 if it is idle
    int slot;    // the place of its weights in a stage
};

// A stage's inputs are [slice][row][quarter] of the operand's lines.
constexpr int INPUT_ROW_BYTES = 4 * OPERAND_LINE_BYTES;

__device__ __forceinline__ int slice_input_bytes(const Matmul &matmul) {
    return matmul.row_count * INPUT_ROW_BYTES;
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
            slices * slice_input_bytes(matmul) + worker * plan.parts[part].slot_bytes};
}

// A place in the ring, whose stages each have three barriers. Each link's stages have a size of their own, and one that
// would cross the end starts a new lap.
struct StageRing {
    static constexpr int BARRIER_BYTES = 24; // of a stage
    uint32_t barriers, start, end;
    uint32_t stage = start;
    unsigned count = 0; // of the stages before this one

    __device__ __forceinline__ Barrier has_weights(unsigned index) const {
        return {barriers + index % GEMV_STAGES_MAX * BARRIER_BYTES};
    }

    __device__ __forceinline__ Barrier has_inputs(unsigned index) const {
        return {has_weights(index).address + 8};
    }

    __device__ __forceinline__ Barrier spent(unsigned index) const {
        return {has_weights(index).address + 16};
    }

    __device__ __forceinline__ static uint32_t parity(unsigned index) {
        return index / GEMV_STAGES_MAX % 2;
    }

    // Returns whether it starts a lap.
    __device__ __forceinline__ bool fit(int bytes) {
        bool wraps = stage + bytes > end;
        if (wraps) stage = start;
        return wraps;
    }

    __device__ __forceinline__ void advance(int bytes) {
        stage += bytes, count++;
    }

    // Hopper tests both barriers in the time of one.
    __device__ __forceinline__ void await_data(unsigned index) const {
#if __CUDA_ARCH__ >= 900
        asm volatile("{\n.reg .pred done, too;\nagain:\nmbarrier.try_wait.parity.shared.b64 done, [%0], %2;\n"
                     "mbarrier.try_wait.parity.shared.b64 too, [%1], %2;\nand.pred done, done, too;\n"
                     "@!done bra again;\n}" ::"r"(has_weights(index).address),
                     "r"(has_inputs(index).address), "r"(parity(index))
                     : "memory");
#else
        has_weights(index).await(parity(index));
        has_inputs(index).await(parity(index));
#endif
    }

    __device__ __forceinline__ void await_data() const {
        await_data(count);
    }

    // By a whole warp, which counts as one spender. As in Ring, a plain arrival could overtake the warp's last loads.
    __device__ __forceinline__ void release(int bytes, int lane) {
        __syncwarp();
        if (lane == 0) spent(count).arrive_after_copies();
        advance(bytes);
    }
};

// The place of a warp that fills. Addresses here count on through the laps.
struct Filler {
    // The weights' fetcher also waits on the inputs' barriers. Together the two may not lead by a whole round of those,
    // or it would miss a phase.
    static constexpr unsigned STAGES_AHEAD_MAX = GEMV_STAGES_MAX / 2;
    StageRing ring;
    int lane;
    unsigned oldest = 0;     // the first stage that may be in use
    uint32_t lap_offset = 0; // from an address in shared memory to one of those
    uint32_t lane_stage = 0; // where the last stage with this lane's barriers lies

    // Calls `before_waiting` if the stage's room may be in use.
    template <typename Body> __device__ __forceinline__ void await_room(int bytes, Body before_waiting) {
        uint32_t capacity = ring.end - ring.start;
        if (ring.fit(bytes)) lap_offset += capacity;
        uint32_t address = ring.stage + lap_offset;
        for (; oldest != ring.count; oldest++) {
            bool overlaps = address + bytes - __shfl_sync(~0U, lane_stage, oldest % GEMV_STAGES_MAX) > capacity;
            if (!overlaps && ring.count - oldest < STAGES_AHEAD_MAX) break;
            before_waiting();
            ring.spent(oldest).await(ring.parity(oldest));
        }
        if (lane == ring.count % GEMV_STAGES_MAX) lane_stage = address;
    }
};

// The workers and the inputs' fetchers meet twice between two links: once the block has written its results, and once
// all blocks have.
__device__ __forceinline__ void meet_between_links(const GemvChain &chain) {
    asm volatile("barrier.sync.aligned 2, %0;" ::"r"((chain.workers + GEMV_FETCHERS) * 32) : "memory");
}

// Each of its first lanes serves one worker.
struct WeightFetcher {
    static constexpr int SERVED = CEIL_DIV(GEMV_WORKERS_MAX, GEMV_FETCHERS);
    const GemvChain &chain;
    Filler filler;
    int index, lane;
    const uint8_t *weights;
    int weights_left; // records
    int record_bytes, weight_slot;
    int records_past_ring = chain.records_past_ring;
    bool starts_link;
    uint32_t link_starts = 0; // a bit for each stage's barriers

    __device__ __forceinline__ void copy_weights(uint32_t stage) const {
#pragma unroll 3
        for (int served = 0; served < SERVED && served * GEMV_FETCHERS < chain.workers; served++) {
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

    // Until fewer than `stages` are on their way. More would only queue, and delay what other warps and kernels wait
    // for.
    __device__ __forceinline__ void await_weights(unsigned stages) const {
        const StageRing &ring = filler.ring;
        if (ring.count - filler.oldest >= stages)
            ring.has_weights(ring.count - stages).await(ring.parity(ring.count - stages));
    }

    // The ring is full while the first stages wait for their inputs, and this keeps memory busy meanwhile.
    __device__ __forceinline__ void prefetch_past_ring() {
        if (!records_past_ring) return;
        wait_for_earlier_kernels();
        if (weights_left > 0) prefetch_to_l2(weights, min(weights_left, records_past_ring) * record_bytes);
        records_past_ring = 0;
    }

    // The fence at a link's end takes microseconds while the multiprocessor has copies on their way. So the room of
    // its last stages is filled only once the next link has begun.
    __device__ __forceinline__ void hold_back() const {
        const StageRing &ring = filler.ring;
        unsigned next = filler.oldest + 1, distance = __ffs(rotate_right(link_starts, next)) - 1;
        if (distance < min(STAGES_HELD_BACK, ring.count - next))
            ring.has_inputs(next + distance).await(ring.parity(next + distance));
    }

    __device__ __forceinline__ void fetch_pass(const GemvLink &link, int item, int pass) {
        const Matmul &matmul = link.matmul;
        Task task = task_of(matmul, link.plan, item, index + lane * GEMV_FETCHERS);
        const Matrix &matrix = matmul.parts[task.part + pass].matrix;
        record_bytes = matrix.record_bytes;
        weights = matrix.tiles + task.tile * matrix.tile_bytes + task.slice * matmul.slice_records * record_bytes;
        weights_left = task.records, weight_slot = task.slot;
        StageRing &ring = filler.ring;
        int stage_bytes = link.plan.stage_bytes;
#pragma unroll 1
        for (int left = matmul.slice_records; left > 0; left--, weights += record_bytes, weights_left--) {
            filler.await_room(stage_bytes, [&] { prefetch_past_ring(), hold_back(); });
            await_weights(link.plan.stages_in_flight);
            Barrier arrived = ring.has_weights(ring.count);
            if (chain.bulk_copies) {
                if (weights_left > 0) arrived.start_bulk_copy<true>(ring.stage + weight_slot, weights, record_bytes);
                __syncwarp();
                if (lane == 0) arrived.arrive();
            } else {
                copy_weights(ring.stage);
                arrived.arrive_after_copies();
            }
            uint32_t bit = 1U << ring.count % GEMV_STAGES_MAX;
            link_starts = starts_link ? link_starts | bit : link_starts & ~bit;
            starts_link = false;
            ring.advance(stage_bytes);
        }
    }

    __device__ __forceinline__ void prefetch_upcoming() const {
#pragma unroll 1
        for (int i = 0; i < chain.upcoming_count; i++) {
            const Upcoming &next = chain.upcoming[i];
            int run = blockIdx.x + gridDim.x * (index + GEMV_FETCHERS * lane);
            if (run >= next.run_count) continue;
            const uint8_t *from =
                next.tiles + run / next.slice_count * next.tile_bytes + run % next.slice_count * next.slice_bytes;
            prefetch_to_l2(from, next.run_bytes);
        }
    }

    __device__ __forceinline__ void run() {
#pragma unroll 1
        for (int i = 0; i < chain.link_count; i++) {
            const GemvLink &link = chain.links[i];
            starts_link = i > 0;
#pragma unroll 1
            for (int item = blockIdx.x; item < link.plan.item_count; item += gridDim.x)
#pragma unroll 1
                for (int pass = 0; pass < link.plan.passes; pass++) fetch_pass(link, item, pass);
        }
        wait_for_earlier_kernels();
        const StageRing &ring = filler.ring;
        unsigned late = ring.count - 1 - STAGES_LEFT_AT_PREFETCH;
        if (ring.count - filler.oldest > STAGES_LEFT_AT_PREFETCH) ring.await_data(late);
        prefetch_upcoming();
        asm volatile("cp.async.wait_all;" ::: "memory"); // a thread may not end before its copies
    }
};

// It copies two quarters of each record's inputs: eight lanes to a line, of four slices at once, or else of four rows.
template <int GROUPS> struct InputFetcher {
    static constexpr int QUARTERS = 4 / GEMV_FETCHERS;
    const GemvChain &chain;
    Filler filler;
    int index, lane;

    // Blocks count themselves at the end of each link. After its last wait a block counts once more, so that the last
    // to do so leaves a zero. All that other blocks wrote is read from L2, so the wait need not empty L1.
    __device__ __forceinline__ void await_other_blocks(int link) const {
        unsigned last = chain.link_count * gridDim.x - 1, seen;
        asm volatile("red.release.gpu.global.inc.u32 [%0], %1;" ::"l"(chain.arrivals), "r"(last) : "memory");
        do asm volatile("ld.relaxed.gpu.global.u32 %0, [%1];" : "=r"(seen) : "l"(chain.arrivals) : "memory");
        while (seen < link * gridDim.x);
        if (link + 1 == chain.link_count)
            asm volatile("red.relaxed.gpu.global.inc.u32 [%0], %1;" ::"l"(chain.arrivals), "r"(last) : "memory");
    }

    __device__ __forceinline__ void await_link(int link) {
        if (link == 0) {
            wait_for_earlier_kernels();
            let_next_kernel_start();
            return;
        }
        meet_between_links(chain);
        if (index == 0 && lane == 0) await_other_blocks(link);
        __syncwarp();
        meet_between_links(chain);
        filler.oldest = filler.ring.count;
    }

    template <bool SLICED> __device__ __forceinline__ void fetch_link(int link) {
        constexpr int ROW_STEP = SLICED ? 1 : 4;
        const Matmul &matmul = chain.links[link].matmul;
        const GemvPlan &plan = chain.links[link].plan;
        int slice = SLICED ? lane / 8 : 0, first_row = SLICED ? 0 : lane / 8, quarter = index * QUARTERS;
        int offset = first_row * OPERAND_LINE_BYTES + lane % 8 * 16, rows = matmul.row_count - first_row;
        int stage_bytes = plan.stage_bytes;
        int slot = slice * slice_input_bytes(matmul) + first_row * INPUT_ROW_BYTES + quarter * OPERAND_LINE_BYTES +
                   lane % 8 * 16;
        int records = matmul.slice_records, own_records = slice_length(matmul, slice);
        size_t step = (size_t)matmul.input.capacity * OPERAND_LINE_BYTES;
        const uint8_t *first = (const uint8_t *)matmul.input.data + (slice * records * 4 + quarter) * step + offset;
        int passes = CEIL_DIV(max(plan.item_count - (int)blockIdx.x, 0), (int)gridDim.x) * plan.passes;
        await_link(link);
#pragma unroll 1
        for (; passes > 0; passes--) {
            const uint8_t *inputs = first;
#pragma unroll 1
            for (int record = 0; record < records; record++, inputs += 4 * step) {
                filler.await_room(stage_bytes, [] {});
                int wanted = record < own_records ? rows : 0;
#pragma unroll
                for (int row = 0; row < GROUPS * 8; row += ROW_STEP) {
                    if (SLICED && (row == 1 || row == 4) && row >= rows) break;
#pragma unroll
                    for (int q = 0; q < QUARTERS; q++)
                        start_copy_if(row < wanted,
                                      filler.ring.stage + slot + q * OPERAND_LINE_BYTES + row * INPUT_ROW_BYTES,
                                      inputs + q * step + row * OPERAND_LINE_BYTES);
                }
                filler.ring.has_inputs(filler.ring.count).arrive_after_copies();
                filler.ring.advance(stage_bytes);
            }
        }
    }

    __device__ __forceinline__ void run() {
#pragma unroll 1
        for (int link = 0; link < chain.link_count; link++) {
            if (chain.links[link].matmul.kind == MATMUL_ADD)
                fetch_link<true>(link);
            else
                fetch_link<false>(link);
        }
        asm volatile("cp.async.wait_all;" ::: "memory"); // a thread may not end before its copies
    }
};
