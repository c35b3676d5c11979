// The experts of many rows, grouped by expert: all that Hopper's kernel and the portable one share.
//
// The kernel runs twice, for the gates and ups and then for the downs. A block stays on its multiprocessor and draws
// tickets. A ticket is up to ROWS members of one expert, and two passes over a band of 16 tiles: of the gate and then
// of the up, or two bands of the down. Four warps gather the members' inputs into a ring in shared memory, and each of
// sixteen takes one tile of weights from L2 to its registers, as in product_many.cuh.
#pragma once

#include "backend/cuda/mixture.cuh"
#include "backend/cuda/product_many.cuh"
#include "backend/cuda/product_wgmma.cuh"
#include "backend/cuda/unpack_any.cuh"

constexpr int GATHERERS = 128, GROUPED_THREADS = ITEM_WARPS * 32 + GATHERERS;
constexpr int BAND_TILES = ITEM_WARPS, TICKETS_AHEAD = 3;

template <int ROWS> struct Ticket {
    int rows; // 0 after the last
    int is_shared, band;
    ptrdiff_t shift;
    const uint16_t *sources[ROWS];
    uint16_t *targets[ROWS];
};

// Groups are the shared expert, whose tickets take longest, and then the routed ones.
template <int ROWS, int STAGES> struct GroupedShared {
    static constexpr int STAGE_BYTES = ROWS * OPERAND_LINE_BYTES;
    uint8_t stages[STAGES][STAGE_BYTES];
    uint64_t stage_barriers[STAGES][2], ticket_barriers[TICKETS_AHEAD][2];
    Ticket<ROWS> tickets[TICKETS_AHEAD];
    int members[EXPERTS_MAX + 1], ends[EXPERTS_MAX + 1]; // [group]: of its tickets
    int drawn[2];

    __device__ __forceinline__ Ring stage_ring() const {
        return {shared_offset(stage_barriers), STAGES};
    }

    __device__ __forceinline__ Ring ticket_ring() const {
        return {shared_offset(ticket_barriers), TICKETS_AHEAD};
    }
};

// What a ticket's pass multiplies. It has no tiles if a down ends within the ticket's first band.
struct Band {
    const Matrix &matrix;
    int first_tile, tiles = tile_count(&matrix) - first_tile;
    int records = CEIL_DIV(matrix.columns, RECORD_COLUMNS);
};

__device__ __forceinline__ Band band_of(const MixtureJob &job, bool is_down, int is_shared, int band, int pass) {
    return {job.parts[is_shared][is_down ? EXPERT_DOWN : pass], (is_down ? 2 * band + pass : band) * BAND_TILES};
}

template <int ROWS, int STAGES> struct Gatherer {
    using Shared = GroupedShared<ROWS, STAGES>;
    const MixtureJob &job;
    bool is_down;
    Shared &shared;
    int index = threadIdx.x % GATHERERS, lane = threadIdx.x % 32;
    Ring stages = shared.stage_ring(), tickets = shared.ticket_ring();

    __device__ __forceinline__ static void meet() {
        asm volatile("barrier.sync 1, %0;" ::"n"(GATHERERS) : "memory");
    }

    __device__ __forceinline__ int band_count(int is_shared) const {
        return is_down ? CEIL_DIV(job.width, 2 * BAND_TILES * TILE_OUTPUTS)
                       : CEIL_DIV(tile_count(&job.parts[is_shared][EXPERT_GATE]), BAND_TILES);
    }

    __device__ __forceinline__ void count_tickets() const {
        for (int group = index; group <= job.count; group += GATHERERS)
            shared.members[group] =
                group ? __ldcg(job.scratch.counters + group - 1) : (job.slots - job.chosen) * job.row_count;
        meet();
#pragma unroll 1
        for (int group = lane, before = 0; index < 32 && group - lane <= job.count; group += 32) {
            int end = group <= job.count ? CEIL_DIV(shared.members[group], ROWS) * band_count(group == 0) : 0;
#pragma unroll
            for (int distance = 1; distance < 32; distance *= 2) {
                int lower = __shfl_up_sync(~0U, end, distance);
                if (lane >= distance) end += lower;
            }
            if (group <= job.count) shared.ends[group] = before + end;
            before += __shfl_sync(~0U, end, 31);
        }
        meet();
    }

    __device__ __forceinline__ void prefetch_weights(int is_shared, int band_index, ptrdiff_t shift) const {
        Band band = band_of(job, is_down, is_shared, band_index, lane / BAND_TILES);
        const uint8_t *tile =
            band.matrix.tiles + shift + (band.first_tile + lane % BAND_TILES) * band.matrix.tile_bytes;
        if (lane % BAND_TILES < band.tiles)
            prefetch_to_l2(tile, min(band.records, RECORDS_AHEAD) * band.matrix.record_bytes);
    }

    __device__ __forceinline__ void describe(int number, Ticket<ROWS> &ticket) const {
        int earlier = 0;
#pragma unroll 1
        for (int group = lane; group <= job.count; group += 32) earlier += shared.ends[group] <= number;
        int group = __reduce_add_sync(~0U, earlier), is_shared = group == 0;
        if (group > job.count) {
            ticket.rows = 0;
            return;
        }
        number -= is_shared ? 0 : shared.ends[group - 1];
        int bands = band_count(is_shared), first = number / bands * ROWS, band = number % bands;
        int rows = min(shared.members[group] - first, ROWS);
        if (index >= GATHERERS - 32) {
            ptrdiff_t shift = is_shared ? 0 : expert_shift(job, group - 1);
            prefetch_weights(is_shared, band, shift);
            ticket.rows = rows, ticket.is_shared = is_shared, ticket.band = band, ticket.shift = shift;
        }
        if (index >= rows) return;
        int member = is_shared ? (first + index) * SLOTS_MAX + job.chosen
                               : __ldcg(job.scratch.members + (size_t)(group - 1) * job.row_count + first + index);
        int row = member / SLOTS_MAX, slot = member % SLOTS_MAX;
        uint16_t *gated = gated_of(job, row, slot);
        ticket.sources[index] = is_down ? gated : job.scratch.inputs + (size_t)row * job.width;
        ticket.targets[index] = is_down ? job.scratch.results + ((size_t)row * job.slots + slot) * job.width : gated;
    }

    // Eight threads copy a member's line, into the tensor cores' swizzled tile.
    __device__ __forceinline__ void gather(const Ticket<ROWS> &ticket, const Band &band) {
        constexpr int ROW_STEP = GATHERERS / 8;
        int columns = ROUND_UP(band.matrix.columns, TILE_OUTPUTS), first_row = index / 8, rows = ticket.rows;
        uint32_t place =
            shared_offset(shared.stages) + first_row * OPERAND_LINE_BYTES + (index % 8 ^ first_row % 8) * 16;
#pragma unroll 1
        for (int column = index % 8 * 8; column < band.records * RECORD_COLUMNS; column += QUARTER_COLUMNS) {
            stages.await_room();
            uint32_t to = place + stages.stage * Shared::STAGE_BYTES;
#pragma unroll 2
            for (int row = first_row; row < rows; row += ROW_STEP, to += ROW_STEP * OPERAND_LINE_BYTES)
                start_copy_or_zeros(to, ticket.sources[row] + column, column < columns);
            stages.full().arrive_after_copies();
            stages.advance();
        }
    }

    __device__ __forceinline__ void run() {
        count_tickets();
#pragma unroll 1
        for (int number = blockIdx.x, turn = 0;; turn ^= 1) {
            Ticket<ROWS> &ticket = shared.tickets[tickets.stage];
            tickets.await_room();
            describe(number, ticket);
            meet();
            tickets.full().arrive();
            tickets.advance();
            if (ticket.rows == 0) break;
#pragma unroll 1
            for (int pass = 0; pass < 2; pass++) {
                Band band = band_of(job, is_down, ticket.is_shared, ticket.band, pass);
                if (band.tiles > 0) gather(ticket, band);
            }
            if (index == 0) shared.drawn[turn] = gridDim.x + atomicAdd(job.scratch.counters + EXPERTS_MAX + is_down, 1);
            meet();
            number = shared.drawn[turn];
        }
        asm volatile("cp.async.wait_all;" ::: "memory"); // a thread may not end before its copies
    }
};

// The gate waits for its factor in the output's own place.
template <int ROWS>
__device__ __forceinline__ void store_members(const MixtureJob &job, bool is_down, int pass, const Ticket<ROWS> &ticket,
                                              int rows, int output, float2 scales, const float (&sums)[ROWS / 8][4]) {
    constexpr int BATCH = 8; // loads in flight before the stores that they may alias
    int first_row = threadIdx.x % 4 * 2;
#pragma unroll
    for (int first = 0; first < ROWS / 4; first += BATCH) {
        if (first * 4 >= rows) break;
        auto row_of = [&](int i) { return first_row + (first + i) / 2 * 8 + i % 2; };
        auto target_of = [&](int i) { return (uint32_t *)(ticket.targets[row_of(i)] + output); };
        auto values_of = [&](int i) { return pair_values(sums[(first + i) / 2], i % 2, scales); };
        uint32_t pairs[BATCH];
        if (is_down) {
#pragma unroll
            for (int i = 0; i < BATCH; i++) pairs[i] = operand_pair(values_of(i).x, values_of(i).y);
        } else if (pass == 0) {
#pragma unroll
            for (int i = 0; i < BATCH; i++) pairs[i] = gate_pair(job.activation, values_of(i), 1);
        } else {
#pragma unroll
            for (int i = 0; i < BATCH; i++) pairs[i] = row_of(i) < rows ? __ldcg(target_of(i)) : 0;
#pragma unroll
            for (int i = 0; i < BATCH; i++) pairs[i] = gated_pair(pairs[i], values_of(i), 1);
        }
#pragma unroll
        for (int i = 0; i < BATCH; i++)
            if (row_of(i) < rows) __stcg(target_of(i), pairs[i]);
    }
}

// The engine has the ring of stages, the count of rows, and multiply(fragments, sums) for each quarter.
template <typename Engine, int ROWS, int STAGES>
__device__ __forceinline__ void work_through_tickets(const MixtureJob &job, bool is_down,
                                                     const GroupedShared<ROWS, STAGES> &shared, int warp) {
    // Through shuffles, so that the compiler keeps the addresses and does not work them out for each quarter.
    Engine engine = {__shfl_sync(~0U, shared_offset(shared.stages), 0),
                     {__shfl_sync(~0U, shared.stage_ring().barriers, 0), STAGES}};
    int lane = threadIdx.x % 32;
#pragma unroll 1
    for (Ring tickets = shared.ticket_ring();; tickets.release()) {
        tickets.await_data();
        const Ticket<ROWS> &ticket = shared.tickets[tickets.stage];
        engine.rows = __shfl_sync(~0U, ticket.rows, 0);
        if (engine.rows == 0) return;
#pragma unroll 1
        for (int pass = 0; pass < 2; pass++) {
            Band band =
                band_of(job, is_down, __shfl_sync(~0U, ticket.is_shared, 0), __shfl_sync(~0U, ticket.band, 0), pass);
            if (band.tiles <= 0) break;
            if (warp / STRIP_TILES * STRIP_TILES >= band.tiles) {
#pragma unroll 1
                for (int quarter = 0; quarter < 4 * band.records; quarter++, engine.ring.release())
                    engine.ring.await_data();
                continue;
            }
            int tile = band.first_tile + min(warp, band.tiles - 1), output = tile * TILE_OUTPUTS + lane / 4 * 2;
            Matrix matrix = shifted(band.matrix, ticket.shift);
            float2 scales = __ldcg((const float2 *)(matrix.output_scales + output));
            float sums[ROWS / 8][4] = {};
            TileReader<> reader = {matrix.tiles + tile * matrix.tile_bytes, matrix.packing, 4U * band.records};
#pragma unroll 1
            for (reader.start(); reader.quarters_left > 0; engine.ring.release()) {
                uint32_t fragments[4][4];
                reader.read(fragments);
                engine.multiply(fragments, sums);
            }
            if (warp < band.tiles) store_members(job, is_down, pass, ticket, engine.rows, output, scales, sums);
        }
    }
}

// Every thread calls it. The kernel before has ended when it returns.
template <typename Shared> __device__ __forceinline__ Shared &start_grouped() {
    extern __shared__ uint8_t bytes[];
    Shared &shared = *(Shared *)(bytes + -shared_offset(bytes) % SWIZZLE_BYTES);
    if (threadIdx.x == 0) {
        shared.stage_ring().create(GATHERERS, ITEM_WARPS);
        shared.ticket_ring().create(GATHERERS, ITEM_WARPS);
    }
    __syncthreads();
    let_next_kernel_start();
    wait_for_earlier_kernels();
    return shared;
}

template <auto kernel, typename Shared> cudaError_t launch_grouped(const Launch *launch, const MixtureJob &job) {
    Grid grid = {(unsigned)launch->multiprocessors, GROUPED_THREADS, sizeof(Shared) + SWIZZLE_BYTES};
    cudaError_t status = launch_kernel<kernel>(launch, grid, job, false);
    return status ? status : launch_kernel<kernel>(launch, grid, job, true);
}

cudaError_t grouped_experts_hopper(const Launch *launch, const MixtureJob &job);
