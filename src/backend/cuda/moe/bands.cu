// The experts of a step in which each has few members, so that reading the weights is what takes the time.
//
// A few blocks stay on each multiprocessor and take items in turn, so that one's start hides behind the others' work.
// An item is a ticket, which is up to GROUPS * 8 members of one expert, times a band of tiles: of the gate and the up
// side by side, or of the down. Each warp follows its tiles through a ring of its own, and the block shares the
// members' inputs, a record at a time. All gates come before all downs, so whoever waits for a gate knows that it is
// under way.
#include "backend/cuda/moe/moe.cuh"

namespace {

constexpr int WARPS = 8, THREADS = WARPS * 32, STAGES_MAX = 8, THREAD_EXPERTS = EXPERTS_MAX / THREADS;
constexpr int BLOCKS_MAX = 3;                                    // on a multiprocessor
constexpr int LINE_BYTES = RECORD_COLUMNS * sizeof(__half) + 16; // so that rows start in different banks

struct Plan {
    bool bulk_copies;
    int shared_bytes;            // for two stages of inputs, and then the rings
    int gated_tiles;             // of a band: WARPS, or half as many if they have ups
    int gated_bands[2];          // of a routed expert, and of the shared one
    int down_rounds, down_bands; // a warp takes a tile in each round
};

struct Item {
    int expert; // job.count for the shared one, and -1 after the last item
    int first_member, rows, tickets;
    int is_down, band;
};

struct Exchange {
    uint64_t barriers[WARPS][STAGES_MAX];
    int warp_tickets[WARPS], number;
    Item item;
};

// Finds the item of a number. A thread knows the tickets of a few experts.
template <int ROWS> struct Directory {
    const MoeJob &job;
    const Plan &plan;
    Exchange &exchange;
    int members[THREAD_EXPERTS], first_ticket, routed_tickets;

    __device__ __forceinline__ void count_tickets() {
        int own = 0, lane = threadIdx.x % 32, warp = threadIdx.x / 32;
#pragma unroll
        for (int i = 0; i < THREAD_EXPERTS; i++) {
            members[i] = __ldcg(job.scratch.counters + threadIdx.x * THREAD_EXPERTS + i);
            own += CEIL_DIV(members[i], ROWS);
        }
        int end = own;
#pragma unroll
        for (int distance = 1; distance < 32; distance *= 2) {
            int lower = __shfl_up_sync(~0U, end, distance);
            if (lane >= distance) end += lower;
        }
        if (lane == 31) exchange.warp_tickets[warp] = end;
        __syncthreads();
        int of_warp = lane < WARPS ? exchange.warp_tickets[lane] : 0;
        routed_tickets = __reduce_add_sync(~0U, of_warp);
        first_ticket = __reduce_add_sync(~0U, lane < warp ? of_warp : 0) + end - own;
    }

    __device__ __forceinline__ void describe(int expert, int member_count, int ticket, bool is_down, int band) const {
        int tickets = CEIL_DIV(member_count, ROWS);
        if (ticket < 0 || ticket >= tickets) return;
        int first = ticket * ROWS;
        exchange.item = {expert, first, min(member_count - first, ROWS), tickets, is_down, band};
    }

    // The block must then meet. The shared expert's tickets come first, and count up to -1.
    __device__ __forceinline__ void find(int number) const {
        int shared_rows = (job.slots - job.chosen) * job.row_count, shared_tickets = CEIL_DIV(shared_rows, ROWS);
        int shared_items = shared_tickets * plan.gated_bands[1];
        int gated_items = shared_items + routed_tickets * plan.gated_bands[0];
        bool is_down = number >= gated_items, is_routed_gate = !is_down && number >= shared_items;
        unsigned place = number - (is_down ? gated_items : is_routed_gate ? shared_items : 0);
        unsigned bands = is_down ? plan.down_bands : plan.gated_bands[!is_routed_gate];
        int ticket = place / bands - (is_routed_gate ? 0 : shared_tickets), band = place % bands;
        if (threadIdx.x == 0 && ticket >= routed_tickets) exchange.item.expert = -1;
        if (threadIdx.x == 0) describe(job.count, shared_rows, ticket + shared_tickets, is_down, band);
        ticket -= first_ticket;
#pragma unroll
        for (int i = 0; i < THREAD_EXPERTS; ticket -= CEIL_DIV(members[i], ROWS), i++)
            describe(threadIdx.x * THREAD_EXPERTS + i, members[i], ticket, is_down, band);
    }
};

// One warp's work on an item.
template <int GROUPS> struct Worker {
    const MoeJob &job;
    const Plan &plan;
    const Item &item;
    uint8_t *shared;
    uint32_t barriers, &laps; // a bit for each stage
    int warp, lane = threadIdx.x % 32;
    int rows = __shfl_sync(~0U, item.rows, 0), is_down = __shfl_sync(~0U, item.is_down, 0);
    int is_shared = __shfl_sync(~0U, item.expert == job.count, 0);
    const Matrix &matrix = job.parts[is_shared][is_down ? EXPERT_DOWN : warp >= plan.gated_tiles];
    int records = CEIL_DIV(matrix.columns, RECORD_COLUMNS), rounds = is_down ? plan.down_rounds : 1;
    int first_tile =
        is_down ? (item.band * WARPS + warp) * rounds : item.band * plan.gated_tiles + (warp & (plan.gated_tiles - 1));
    int tiles = min(tile_count(&matrix) - first_tile, rounds); // it may have none
    int input_bytes = GROUPS == 1 ? 8 * LINE_BYTES : ROUND_UP(rows, 8) * LINE_BYTES;
    int stages;
    uint8_t *ring;
    const uint8_t *weights; // the next record to fetch
    int unfetched, unfetched_of_tile;
    const uint16_t *source; // of the member with this lane's number, as is the target
    uint16_t *target;
    float sums[GROUPS][4];

    __device__ __forceinline__ Barrier barrier(int stage) const {
        return {barriers + stage * (uint32_t)sizeof(uint64_t)};
    }

    __device__ __forceinline__ void fetch_weights(int stage) {
        if (unfetched-- <= 0) return;
        fetch_record(plan.bulk_copies, barrier(stage), ring + stage * matrix.record_bytes, weights,
                     matrix.record_bytes);
        weights += matrix.record_bytes;
        if (--unfetched_of_tile > 0) return;
        weights += (int)matrix.tile_bytes - records * matrix.record_bytes;
        unfetched_of_tile = records;
    }

    __device__ __forceinline__ void start_weights(ptrdiff_t shift) {
        int ring_bytes = (plan.shared_bytes - 2 * input_bytes) / (WARPS * 16) * 16;
        ring = shared + 2 * input_bytes + warp * ring_bytes;
        weights = matrix.tiles + shift + first_tile * matrix.tile_bytes;
        unfetched = tiles * records, unfetched_of_tile = records;
#pragma unroll 1
        for (stages = 0; stages < STAGES_MAX && (stages + 1) * matrix.record_bytes <= ring_bytes; stages++)
            fetch_weights(stages);
    }

    __device__ __forceinline__ int *gated_counter() const {
        return job.scratch.counters + GATED_COUNTERS + item.expert;
    }

    __device__ __forceinline__ void fetch_inputs(int record, int stage) const {
        int column = record * RECORD_COLUMNS + lane * 8;
#pragma unroll
        for (int group = 0; group < GROUPS; group++) {
            int row = group * 8 + warp;
            if (row >= rows) break;
            auto from = (const uint16_t *)__shfl_sync(~0U, (uint64_t)source, row);
            start_copy_or_zeros(shared_offset(shared) + stage * input_bytes + row * LINE_BYTES + lane * 16,
                                from + column, column < ROUND_UP(matrix.columns, TILE_OUTPUTS));
        }
        asm volatile("cp.async.commit_group;" ::: "memory");
    }

    __device__ __forceinline__ void multiply_record(const uint8_t *record, uint32_t inputs) {
        with_packing(matrix.packing, [&](auto quarter) {
            unsigned lane = fresh_lane();
            uint32_t line = inputs + lane % 8 * LINE_BYTES + lane / 8 * 16;
#pragma unroll
            for (int q = 0; q < 4; q++) {
                uint32_t fragments[4][4];
                quarter.load(record, q, lane);
                quarter.expand(q, fragments);
#pragma unroll
                for (int group = 0; group < GROUPS; group++) {
                    if (group > 0 && group * 8 >= rows) break;
                    uint32_t start = line + group * 8 * LINE_BYTES + q * OPERAND_LINE_BYTES;
                    multiply_two_steps(sums[group], fragments, start);
                    multiply_two_steps(sums[group], fragments + 2, start + 64);
                }
            }
        });
    }

    // Stores pair_of(i, values) for each i of the lane's rows.
    template <typename Pair> __device__ __forceinline__ void store(int tile, float2 scales, Pair pair_of) const {
#pragma unroll
        for (int i = 0; i < 2 * GROUPS; i++) {
            if (i / 2 * 8 >= rows) break;
            int row = i / 2 * 8 + lane % 4 * 2 + i % 2;
            auto to = (uint32_t *)__shfl_sync(~0U, (uint64_t)(target + tile * TILE_OUTPUTS), row) + lane / 4;
            uint32_t pair = pair_of(i, pair_values(sums[i / 2], i % 2, scales));
            if (row < rows) __stcg(to, pair);
        }
    }

    // A gate goes to its up's warp through the stage of inputs that the last record has not used.
    __device__ __forceinline__ void finish_gated(float2 scales, uint8_t *spare) const {
        auto gates = (uint32_t (*)[WARPS / 2][32]) spare;
        auto gate_of = [&](int, float2 values) { return gate_pair(job.activation, values, 1); };
        if (plan.gated_tiles == WARPS) {
            if (tiles > 0) store(first_tile, scales, gate_of);
            return;
        }
#pragma unroll
        for (int i = 0; i < 2 * GROUPS; i++)
            if (warp < WARPS / 2 && i / 2 * 8 < rows)
                gates[i][warp][lane] = gate_of(i, pair_values(sums[i / 2], i % 2, scales));
        __syncthreads();
        if (warp >= WARPS / 2 && tiles > 0)
            store(first_tile, scales,
                  [&](int i, float2 values) { return gated_pair(gates[i][warp - WARPS / 2][lane], values, 1); });
    }

    // Calls `near_end` as the last record begins.
    template <typename NearEnd> __device__ __forceinline__ void run(NearEnd near_end) {
        int member = member_of(job, item.expert, item.first_member + min(lane, rows - 1));
        ptrdiff_t shift = is_shared ? 0 : expert_shift(job, item.expert);
        start_weights(shift);
        source = member_source(job, member, is_down), target = member_target(job, member, is_down);
        if (is_down) {
            if (threadIdx.x == 0) await_count(gated_counter(), item.tickets * plan.gated_bands[is_shared]);
            __syncthreads();
        }
        fetch_inputs(0, 0);
        const float2 *output_scales =
            (const float2 *)(shifted(matrix, shift).output_scales + first_tile * TILE_OUTPUTS);
        int stage = 0, input_stage = 0;
#pragma unroll 1
        for (int round = 0; round < rounds; round++) {
            float2 scales = round < tiles ? __ldcg(output_scales + round * TILE_OUTPUTS / 2 + lane / 4) : float2{};
            memset(sums, 0, sizeof sums);
#pragma unroll 1
            for (int record = 1; record <= records; record++, input_stage ^= 1) {
                asm volatile("cp.async.wait_group 0;" ::: "memory");
                __syncthreads();
                if (record < records || round + 1 < rounds)
                    fetch_inputs(record < records ? record : 0, input_stage ^ 1);
                else
                    near_end();
                if (round >= tiles) continue;
                barrier(stage).await(laps >> stage & 1);
                laps ^= 1 << stage;
                multiply_record(ring + stage * matrix.record_bytes, shared_offset(shared) + input_stage * input_bytes);
                settle_sums(sums[0]);
                fetch_weights(stage);
                if (++stage == stages) stage = 0;
            }
            if (!is_down)
                finish_gated(scales, shared + input_stage * input_bytes);
            else if (round < tiles)
                store(first_tile + round, scales, [](int, float2 values) { return operand_pair(values.x, values.y); });
        }
    }
};

template <int GROUPS>
__global__ void __launch_bounds__(THREADS, BLOCKS_MAX)
    bands_kernel(const __grid_constant__ MoeJob job, const __grid_constant__ Plan plan) {
    extern __shared__ __align__(128) uint8_t shared[];
    __shared__ Exchange exchange;
    int warp = warp_index(), number = 0;
    uint32_t barriers = shared_offset(exchange.barriers[warp]), laps = 0;
    create_record_barriers(plan.bulk_copies, barriers, STAGES_MAX);
    let_next_kernel_start();
    wait_for_earlier_kernels();
    auto take_number = [&] {
        if (threadIdx.x == 0) number = atomicAdd(job.scratch.counters + TAKEN_COUNTER, 1);
    };
    take_number();
    Directory<GROUPS * 8> directory = {job, plan, exchange};
    directory.count_tickets();
#pragma unroll 1
    for (int *finished = nullptr;;) {
        if (threadIdx.x == 0) exchange.number = number;
        __syncthreads();
        directory.find(exchange.number);
        __syncthreads();
        if (finished && threadIdx.x == THREADS - 1) count_up(finished);
        if (exchange.item.expert < 0) return;
        Worker<GROUPS> worker = {job, plan, exchange.item, shared, barriers, laps, warp};
        worker.run(take_number);
        finished = worker.is_down ? nullptr : worker.gated_counter();
    }
}

template <int GROUPS> cudaError_t launch_bands(const Launch *launch, const MoeJob &job) {
    constexpr int OTHER_BYTES = 1024 + ROUND_UP(sizeof(Exchange), 128); // the driver keeps 1 KiB of each block's
    Plan plan = {launch->hopper};
    int largest = largest_record_bytes(&job);
    int least_bytes = 2 * GROUPS * 8 * LINE_BYTES + WARPS * MAX(largest, 2 * job.parts[0][EXPERT_GATE].record_bytes);
    int all_bytes = launch->shared_bytes_max + 1024,
        blocks = MAX(MIN(all_bytes / (least_bytes + OTHER_BYTES), BLOCKS_MAX), 1);
    plan.shared_bytes = (all_bytes / blocks - OTHER_BYTES) / 128 * 128;
    plan.gated_tiles = job.activation == ACTIVATION_RELU_SQUARED ? WARPS : WARPS / 2;
    for (int i = 0; i < 2; i++)
        plan.gated_bands[i] = CEIL_DIV(tile_count(&job.parts[i][EXPERT_GATE]), plan.gated_tiles);
    plan.down_rounds = job.row_count <= 12 ? 1 : job.row_count <= 48 ? 2 : 4; // fewer items need to be smaller
    plan.down_bands = CEIL_DIV(job.width, plan.down_rounds * WARPS * TILE_OUTPUTS);
    Grid grid = {(unsigned)(blocks * launch->multiprocessors), THREADS, (size_t)plan.shared_bytes};
    return launch_kernel<bands_kernel<GROUPS>>(launch, grid, job, plan);
}

} // namespace

cudaError_t experts_by_bands(const Launch *launch, const MoeJob &job) {
    return job.row_count * job.chosen <= 3 * job.count ? launch_bands<1>(launch, job) : launch_bands<4>(launch, job);
}
