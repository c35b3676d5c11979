// Dealing out the work of experts that have many members, and bringing its weights and inputs into shared memory.
//
// A block stays on its multiprocessor and takes tickets. A ticket is up to ROWS members of one expert, and two passes
// over a band of tiles, one tile for each working warp: of the gate and then of the up, or two bands of the down. All
// gates come before all downs, so whoever waits for a gate knows that it is under way. One warp deals the tickets and
// fetches their weights, a record a stage. Three gather the members' inputs, half a record a stage.
#pragma once

#include "backend/cuda/moe/moe.cuh"

constexpr int ROWS = 96, ROW_UNIT = 16, WARPS = 16, GATHERING_WARPS = 3;
constexpr int TICKET_STAGES = 3, INPUT_STAGES_MAX = 4, WEIGHT_STAGES_MAX = 6;
constexpr int STAGE_QUARTERS = 2, STAGE_COLUMNS = STAGE_QUARTERS * QUARTER_COLUMNS;
constexpr int QUARTER_INPUT_BYTES = ROWS * OPERAND_LINE_BYTES, STAGE_INPUT_BYTES = STAGE_QUARTERS * QUARTER_INPUT_BYTES;

struct TicketPlan {
    int input_stages, weight_stages;
    int slot_bytes; // a stage of weights has a slot for each working warp
};

struct Ticket {
    int rows; // 0 after the last
    int is_shared, is_down, band;
    int *gated_counter, gated_total; // the warps that have stored a band of the expert's gates and ups
    ptrdiff_t shift;
    const uint16_t *sources[ROWS];
    alignas(16) uint16_t *targets[ROWS];
};

// What a ticket's pass multiplies. It has no tiles if a down ends within the ticket's first band.
struct Band {
    const Matrix &matrix;
    int first_tile, tiles = tile_count(&matrix) - first_tile;
    int records = CEIL_DIV(matrix.columns, RECORD_COLUMNS), stages = CEIL_DIV(matrix.columns, STAGE_COLUMNS);
};

// In a block's shared memory, the rings of inputs and of weights follow it. Groups are the shared expert, whose tickets
// take longest, and then the routed ones.
struct alignas(8 * OPERAND_LINE_BYTES) Table {
    uint64_t input_barriers[INPUT_STAGES_MAX][2], weight_barriers[WEIGHT_STAGES_MAX][2];
    uint64_t ticket_barriers[TICKET_STAGES][2];
    Ticket tickets[TICKET_STAGES];
    int members[EXPERTS_MAX + 1], ends[EXPERTS_MAX + 1]; // [group]: of the shares into which its members are cut
};

// Each role's view of the three rings.
struct Rings {
    const MoeJob &job;
    const TicketPlan &plan;
    Table &table;
    int lane = threadIdx.x % 32;
    Ring tickets = {shared_offset(table.ticket_barriers), TICKET_STAGES};
    Ring inputs = {shared_offset(table.input_barriers), plan.input_stages};
    Ring weights = {shared_offset(table.weight_barriers), plan.weight_stages};

    __device__ __forceinline__ void create() const {
        tickets.create(32, WARPS + GATHERING_WARPS);
        inputs.create(GATHERING_WARPS * 32, WARPS);
        weights.create(32, WARPS);
    }

    __device__ __forceinline__ uint32_t input_lines() const {
        return shared_offset(&table + 1) + inputs.stage * STAGE_INPUT_BYTES;
    }

    __device__ __forceinline__ uint8_t *weight_slot(int warp) const {
        return (uint8_t *)(&table + 1) + plan.input_stages * STAGE_INPUT_BYTES +
               (weights.stage * WARPS + warp) * plan.slot_bytes;
    }

    __device__ __forceinline__ Band band_of(int is_shared, int is_down, int band, int pass) const {
        return {job.parts[is_shared][is_down ? EXPERT_DOWN : pass], (is_down ? 2 * band + pass : band) * WARPS};
    }

    // Calls body(ticket, its rows, pass, band) until the tickets end. The shuffles tell the compiler that the lanes
    // agree.
    template <typename Body> __device__ __forceinline__ void for_each_pass(Body body) {
#pragma unroll 1
        for (;; tickets.release()) {
            tickets.await_data();
            const auto &ticket = table.tickets[tickets.stage];
            int rows = __shfl_sync(~0U, ticket.rows, 0);
            if (rows == 0) return;
#pragma unroll 1
            for (int pass = 0; pass < 2; pass++) {
                Band band = band_of(__shfl_sync(~0U, ticket.is_shared, 0), __shfl_sync(~0U, ticket.is_down, 0),
                                    __shfl_sync(~0U, ticket.band, 0), pass);
                if (band.tiles > 0) body(ticket, rows, pass, band);
            }
        }
    }
};

// Sixteen threads copy a member's two lines, into the tensor cores' swizzled tiles. A stage is announced once the next
// is under way, since wgmma needs a fence between the copies and the announcement.
__device__ __forceinline__ void gather_inputs(Rings rings, unsigned thread) {
    constexpr int PIECES = STAGE_COLUMNS / 8, ROW_STEP = GATHERING_WARPS * 32 / PIECES;
    rings.for_each_pass([&](const auto &ticket, int rows, int, const Band &band) {
        int columns = ROUND_UP(band.matrix.columns, TILE_OUTPUTS);
        Barrier pending = {0};
        auto announce = [&] {
            asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
            pending.arrive();
        };
#pragma unroll 1
        for (int column = thread % PIECES * 8; column < band.stages * STAGE_COLUMNS; column += STAGE_COLUMNS) {
            rings.inputs.await_room();
            uint32_t lines = rings.input_lines() + thread % PIECES / 8 * QUARTER_INPUT_BYTES;
#pragma unroll 4
            for (unsigned row = thread / PIECES; row < rows; row += ROW_STEP)
                start_copy_or_zeros(lines + row * OPERAND_LINE_BYTES + (thread ^ row) % 8 * 16,
                                    ticket.sources[row] + column, column < columns);
            asm volatile("cp.async.commit_group;\ncp.async.wait_group 1;" ::: "memory");
            if (pending.address) announce();
            pending = rings.inputs.full();
            rings.inputs.advance();
        }
        asm volatile("cp.async.wait_group 0;" ::: "memory");
        announce();
    });
}

struct Dealer : Rings {
    __device__ __forceinline__ int gated_bands(int is_shared) const {
        return CEIL_DIV(tile_count(&job.parts[is_shared][EXPERT_GATE]), WARPS);
    }

    // Once the members are in the table.
    __device__ __forceinline__ void count_tickets() const {
#pragma unroll 1
        for (int group = lane, before = 0; group - lane <= job.count; group += 32) {
            int end = group <= job.count ? CEIL_DIV(table.members[group], ROWS) : 0;
#pragma unroll
            for (int distance = 1; distance < 32; distance *= 2) {
                int lower = __shfl_up_sync(~0U, end, distance);
                if (lane >= distance) end += lower;
            }
            if (group <= job.count) table.ends[group] = before + end;
            before += __shfl_sync(~0U, end, 31);
        }
        __syncwarp();
    }

    __device__ __forceinline__ void list_members(int expert, bool is_down, int first, int rows, Ticket &ticket) const {
        int members[CEIL_DIV(ROWS, 32)];
#pragma unroll
        for (int i = 0; i * 32 < ROWS; i++) members[i] = member_of(job, expert, first + min(i * 32 + lane, rows - 1));
#pragma unroll
        for (int i = 0, place = lane; i * 32 < ROWS && place < rows; i++, place += 32) {
            ticket.sources[place] = member_source(job, members[i], is_down);
            ticket.targets[place] = member_target(job, members[i], is_down);
        }
    }

    __device__ __forceinline__ void describe(int number, Ticket &ticket) const {
        int shared_end = table.ends[0] * gated_bands(true);
        int gated_end = shared_end + (table.ends[job.count] - table.ends[0]) * gated_bands(false);
        bool is_down = number >= gated_end, is_routed_gate = !is_down && number >= shared_end;
        unsigned place = number - (is_down ? gated_end : is_routed_gate ? shared_end : 0);
        unsigned bands = is_down ? CEIL_DIV(job.width, 2 * WARPS * TILE_OUTPUTS) : gated_bands(!is_routed_gate);
        int share = place / bands + (is_routed_gate ? table.ends[0] : 0), earlier = 0;
#pragma unroll 3
        for (int group = lane; group <= job.count; group += 32) earlier += table.ends[group] <= share;
        int group = __reduce_add_sync(~0U, earlier), is_shared = group == 0;
        if (group > job.count) {
            if (lane == 0) ticket.rows = 0;
            return;
        }
        share -= is_shared ? 0 : table.ends[group - 1];
        int members = table.members[group], expert = is_shared ? job.count : group - 1;
        // The shares are about equal, since one with few rows would be bound by unpacking.
        unsigned shares = CEIL_DIV(members, ROWS), units = CEIL_DIV(members, ROW_UNIT);
        int first = units * share / shares * ROW_UNIT,
            rows = min(units * (share + 1) / shares * ROW_UNIT, members) - first;
        if (lane == 0) {
            ticket.rows = rows, ticket.is_shared = is_shared, ticket.is_down = is_down, ticket.band = place % bands;
            ticket.shift = is_shared ? 0 : expert_shift(job, expert);
            ticket.gated_counter = job.scratch.counters + GATED_COUNTERS + expert;
            ticket.gated_total = shares * gated_bands(is_shared) * WARPS;
        }
        list_members(expert, is_down, first, rows, ticket);
        if (is_down && lane == 0) await_count(ticket.gated_counter, ticket.gated_total);
    }

    __device__ __forceinline__ void fetch_weights(const Band &band, ptrdiff_t shift) {
        const Matrix &matrix = band.matrix;
        const uint8_t *first = matrix.tiles + shift + band.first_tile * matrix.tile_bytes;
        int tiles = min(band.tiles, WARPS);
#pragma unroll 1
        for (int record = 0; record < band.records; record++, first += matrix.record_bytes, weights.advance()) {
            weights.await_room();
            if (lane < tiles)
                weights.full().start_bulk_copy(shared_offset(weight_slot(lane)), first + lane * matrix.tile_bytes,
                                               matrix.record_bytes);
            weights.full().arrive();
        }
    }

    __device__ __forceinline__ void run() {
        count_tickets();
#pragma unroll 1
        for (int number = blockIdx.x;; tickets.advance()) {
            Ticket &ticket = table.tickets[tickets.stage];
            tickets.await_room();
            describe(number, ticket);
            __syncwarp();
            tickets.full().arrive();
            if (ticket.rows == 0) break;
#pragma unroll 1
            for (int pass = 0; pass < 2; pass++) {
                // The next ticket is taken late, so that the blocks end together, but not so late as to be waited
                // for.
                if (pass == 1 && lane == 0) number = atomicAdd(job.scratch.counters + TAKEN_COUNTER, 1);
                Band band = band_of(ticket.is_shared, ticket.is_down, ticket.band, pass);
                if (band.tiles > 0) fetch_weights(band, ticket.shift);
            }
            number = gridDim.x + __shfl_sync(~0U, number, 0);
        }
    }
};
