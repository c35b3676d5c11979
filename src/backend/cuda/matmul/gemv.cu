// Matmuls for up to 16 rows, which are bound by reading the weights, and nearly so by unpacking them.
//
// One kernel runs a chain of them, with a block on each multiprocessor. Each working warp follows one tile, or one
// slice of it, a record a stage of the ring.
#include "backend/cuda/matmul/gemv_ring.cuh"
#include "backend/cuda/matmul/staging.cuh"
#include "backend/cuda/weights/unpack_any.cuh"

namespace {

constexpr int TILE_PAIRS = TILE_OUTPUTS / 2;

// All that a worker needs for an item. Finding it takes a microsecond of loads that depend on each other, so it is
// found for every link's first item while the kernel before still runs, and waits in shared memory.
struct Order {
    struct alignas(16) Loop {
        int records, stages; // the worker only releases the stages past its records
        int stage_bytes, input_slot;
        int weight_slot, passes;
        int packings[2];
    } loop;
    struct alignas(16) Start {
        float *output;
        int outputs, tile;
        int has_item, needs_row_scales, loads_residual, loads_factors;
    } start;
    struct alignas(16) End {
        void *operand; // the gated result, or the staged one
        float *squares;
        int capacity, square_stride;
        int kind, activation, tile_workers;
        int ends_tile, applies_silu, has_more_items;
    } end;
    float2 scales[2][TILE_PAIRS]; // of each pass
    float2 constants[TILE_PAIRS]; // the outputs' biases, or their weights in the next norm
};

struct Header {
    uint8_t barriers[GEMV_STAGES_MAX][StageRing::BARRIER_BYTES];
    float row_scales[GEMV_ROWS_MAX];
};

static_assert(sizeof(Order) == GEMV_ORDER_BYTES && sizeof(Header) <= GEMV_HEADER_BYTES);

// By eight lanes, one for each pair of outputs.
__device__ __forceinline__ void write_order(const GemvLink &link, int item, int worker, int pair, Order &order) {
    const Matmul &matmul = link.matmul;
    const GemvPlan &plan = link.plan;
    order.start.has_item = item < plan.item_count;
    if (item >= plan.item_count) return;
    Task task = task_of(matmul, plan, item, worker);
    const MatmulPart &part = matmul.parts[task.part], &last = matmul.parts[task.part + plan.passes - 1];
    const Staging &staging = matmul.staging;
    bool adds = matmul.kind == MATMUL_ADD, ends_tile = task.records && task.place == 0;
    int output = task.tile * TILE_OUTPUTS + 2 * pair;
    float2 scales[2] = {}, constants = {1, 1};
    if (task.records) {
        scales[0] = __ldg((const float2 *)(part.matrix.output_scales + output));
        scales[1] = __ldg((const float2 *)(last.matrix.output_scales + output));
        if (matmul.kind == MATMUL_PLAIN) constants = bias_pair(part, output);
        if (adds && staging.weight) constants = __ldg((const float2 *)(staging.weight + output));
    }
    const Rows &operand = adds ? staging.operand : matmul.gated;
    order.loop = {.records = task.records,
                  .stages = matmul.slice_records,
                  .stage_bytes = plan.stage_bytes,
                  .input_slot = task.slice * slice_input_bytes(matmul),
                  .weight_slot = task.slot,
                  .passes = plan.passes,
                  .packings = {part.matrix.packing, last.matrix.packing}};
    order.start = {.output = part.output,
                   .outputs = part.matrix.outputs,
                   .tile = task.tile,
                   .has_item = true,
                   .needs_row_scales = !adds && item == blockIdx.x,
                   .loads_residual = adds && ends_tile && !matmul.replaces,
                   .loads_factors = matmul.factors && ends_tile};
    order.end = {.operand = operand.data,
                 .squares = staging.squares,
                 .capacity = operand.capacity,
                 .square_stride = staging.square_stride,
                 .kind = matmul.kind,
                 .activation = matmul.activation,
                 .tile_workers = plan.tile_workers,
                 .ends_tile = ends_tile,
                 .applies_silu = staging.applies_silu,
                 .has_more_items = item + (int)gridDim.x < plan.item_count};
    order.scales[0][pair] = scales[0], order.scales[1][pair] = scales[1], order.constants[pair] = constants;
}

template <typename T> __device__ __forceinline__ T &shared_at(uint32_t address) {
    asm("" : "+r"(address)); // nvcc 13.0 never ends if it can see how the address changes from link to link
    return *(T *)__cvta_shared_to_generic(address);
}

// Calls body(group, odd_row, row) for each row that this lane holds sums of, be it in the step or not.
template <int GROUPS, typename Body> __device__ __forceinline__ void for_each_row(unsigned lane, Body body) {
#pragma unroll
    for (int i = 0; i < 2 * GROUPS; i++) body(i / 2, i % 2, (int)(i / 2 * 8 + lane % 4 * 2 + i % 2));
}

// Holds sums for GROUPS groups of 8 rows. Rows past the step's last are computed from the bytes that follow it.
template <int GROUPS> struct Worker {
    using Share = float2[GROUPS][2][32];
    const GemvChain &chain;
    StageRing ring;
    int index;
    uint32_t order; // of this link
    float2 values[GROUPS][2];
    float2 held[GROUPS][2]; // the residuals, the factors, or the gate's values

    __device__ __forceinline__ int row_count() const {
        return chain.links[0].matmul.row_count;
    }

    __device__ __forceinline__ void meet_other_workers() const {
        asm volatile("barrier.sync.aligned 1, %0;" ::"r"(chain.workers * 32) : "memory");
    }

    __device__ __forceinline__ float *row_scales() const {
        return shared_at<Header>(ring.barriers).row_scales;
    }

    // Of this worker, and then of those after it.
    __device__ __forceinline__ Share *shares() const {
        return &shared_at<Share>(ring.barriers + chain.shares_start) + index;
    }

    // Each load comes half a quarter before its use, also across records, so that a warp need not wait for it.
    template <typename Weights>
    __device__ __forceinline__ void multiply_records(const Order::Loop &loop, float (&sums)[GROUPS][4]) {
        unsigned lane = fresh_lane();
        uint32_t offset = loop.input_slot + lane % 8 * INPUT_ROW_BYTES + (lane / 8 ^ lane % 8) * 16;
        Weights weights[2];
        uint32_t inputs[2][GROUPS][4], fragments[4][4];
        const uint8_t *record;
        auto load = [&](int half) { // of a quarter
            if (half % 2 == 0) weights[half / 2 % 2].load(record, half / 2, lane);
#pragma unroll
            for (int group = 0; group < GROUPS; group++)
                load_two_steps(inputs[half % 2][group], ring.stage + (offset ^ half % 2 * 64) +
                                                            half / 2 * OPERAND_LINE_BYTES +
                                                            group * 8 * INPUT_ROW_BYTES);
        };
        auto begin_record = [&] {
            ring.fit(loop.stage_bytes);
            ring.await_data();
            record = &shared_at<uint8_t>(ring.stage + loop.weight_slot);
            load(0);
        };
        begin_record();
#pragma unroll 1
        for (int left = loop.records; left > 0; left--) {
#pragma unroll
            for (int half = 0; half < 8; half++) {
                if (half == 7) {
                    ring.release(loop.stage_bytes, lane);
                    if (left > 1) begin_record();
                } else {
                    load(half + 1);
                }
                if (half % 2 == 0) weights[half / 2 % 2].expand(half / 2, fragments);
#pragma unroll
                for (int group = 0; group < GROUPS; group++)
                    multiply_loaded_steps(sums[group], fragments + half % 2 * 2, inputs[half % 2][group]);
            }
        }
    }

    // Returns whether it was the last pass.
    __device__ __forceinline__ bool multiply(int pass) {
        Order::Loop loop = shared_at<Order>(order).loop;
        float sums[GROUPS][4] = {};
        if (loop.records)
            with_packing(pass ? loop.packings[1] : loop.packings[0],
                         [&](auto empty) { multiply_records<decltype(empty)>(loop, sums); });
        unsigned lane = fresh_lane();
        float2 scales = shared_at<Order>(order).scales[pass][lane / 4];
#pragma unroll 1
        for (int left = loop.stages - loop.records; left > 0; left--) {
            ring.fit(loop.stage_bytes);
            ring.await_data();
            ring.release(loop.stage_bytes, lane);
        }
        for_each_row<GROUPS>(
            lane, [&](int group, int odd, int) { values[group][odd] = pair_values(sums[group], odd, scales); });
        return pass + 1 == loop.passes;
    }

    // Starts the loads that the item's end needs. The last workers find the rows' scales, as they are often idle.
    __device__ __forceinline__ void begin_item(const Order::Start &start, const Matmul &matmul) {
        unsigned lane = fresh_lane();
        int output = start.tile * TILE_OUTPUTS + lane / 4 * 2;
        for_each_row<GROUPS>(lane, [&](int group, int odd, int row) {
            held[group][odd] = {};
            if (start.loads_residual && row < row_count())
                held[group][odd] = __ldcg((const float2 *)(start.output + row * start.outputs + output));
        });
        if (start.loads_factors)
            for_each_row<GROUPS>(lane, [&](int group, int odd, int row) {
                if (row < row_count()) held[group][odd] = factor_pair(matmul, row, output);
            });
#pragma unroll 1
        for (int row = chain.workers - 1 - index; start.needs_row_scales && row < row_count(); row += chain.workers)
            row_scales()[row] = staged_row_scale(matmul.staging, row, lane);
    }

    __device__ __forceinline__ void end_plain(const Order::Start &start, unsigned lane, int output, float2 bias) const {
        MatmulPart part = {};
        part.output = start.output, part.matrix.outputs = start.outputs;
        for_each_row<GROUPS>(lane, [&](int group, int odd, int row) {
            if (row < row_count()) store_plain(part, row, output, values[group][odd], row_scales()[row], bias);
        });
    }

    __device__ __forceinline__ void end_gated(const Order::Start &start, const Order::End &end, const Rows &gated,
                                              unsigned lane, int output, bool has_two_passes) const {
        auto activation = (Activation)end.activation;
        for_each_row<GROUPS>(lane, [&](int group, int odd, int row) {
            float2 gate = values[group][odd], factor = held[group][odd];
            if (has_two_passes) gate = factor, factor = values[group][odd];
            if (end.tile_workers > 1) factor = shares()[1][group][odd][lane];
            float scale = row_scales()[row];
            uint32_t pair = gate_pair(activation, gate, scale);
            if (activation != ACTIVATION_RELU_SQUARED) pair = gated_pair(pair, factor, start.loads_factors ? 1 : scale);
            if (row < row_count()) *(uint32_t *)operand_address(gated, row, output) = pair;
        });
    }

    // Stores the residual's rows, and stages them for the next matmul.
    __device__ __forceinline__ void end_add(const Order::Start &start, const Order::End &end, const Rows &operand,
                                            unsigned lane, int output, float2 weight) {
        Staging staging = {};
        staging.operand = operand, staging.applies_silu = end.applies_silu;
        staging.squares = end.squares, staging.square_stride = end.square_stride;
        float squares[GROUPS][2];
        for_each_row<GROUPS>(lane, [&](int group, int odd, int) {
            float2 &x = held[group][odd];
#pragma unroll
            for (int slice = 0; slice < SLICES_MAX; slice++) {
                float2 share = slice ? shares()[slice][group][odd][lane] : values[group][odd];
                if (slice < end.tile_workers) x = {add_to_residual(x.x, share.x), add_to_residual(x.y, share.y)};
            }
            squares[group][odd] = tile_square(x);
        });
        for_each_row<GROUPS>(lane, [&](int group, int odd, int row) {
            if (row >= row_count()) return;
            *(float2 *)(start.output + row * start.outputs + output) = held[group][odd];
            stage_pair(staging, row, output, held[group][odd], weight, squares[group][odd]);
        });
    }

    // The first of a tile's workers ends it. Returns whether the block has another item.
    __device__ __forceinline__ bool end_item(bool has_two_passes) {
        unsigned lane = fresh_lane();
        Order::Start start = shared_at<Order>(order).start;
        Order::End end = shared_at<Order>(order).end;
        float2 constants = shared_at<Order>(order).constants[lane / 4];
        if (end.tile_workers > 1)
            for_each_row<GROUPS>(lane,
                                 [&](int group, int odd, int) { shares()[0][group][odd][lane] = values[group][odd]; });
        if (end.tile_workers > 1 || start.needs_row_scales) meet_other_workers();
        if (end.ends_tile) {
            int output = start.tile * TILE_OUTPUTS + lane / 4 * 2;
            __builtin_assume(output >= 0);
            Rows operand = {};
            operand.data = end.operand, operand.capacity = end.capacity;
            if (end.kind == MATMUL_ADD)
                end_add(start, end, operand, lane, output, constants);
            else if (end.kind == MATMUL_GATED)
                end_gated(start, end, operand, lane, output, has_two_passes);
            else
                end_plain(start, lane, output, constants);
        }
        if (end.has_more_items && end.tile_workers > 1) meet_other_workers();
        return end.has_more_items;
    }

    // Every link's first order is written at once, by eight lanes each. A block's further items get theirs as they
    // come. All links and kinds share one call of write_order, and one of multiply, which holds the code of every
    // packing.
    __device__ __forceinline__ void run() {
        static_assert(GEMV_LINKS_MAX * TILE_PAIRS == 32);
        order = ring.barriers + GEMV_HEADER_BYTES + index * chain.link_count * sizeof(Order);
#pragma unroll 1
        for (int link = 0, item = blockIdx.x; link < chain.link_count;) {
            bool is_first = item == blockIdx.x;
            if (link == 0 || !is_first) {
                unsigned lane = fresh_lane(), ahead = lane / TILE_PAIRS;
                __syncwarp();
                if (is_first ? ahead < chain.link_count : ahead == 0)
                    write_order(chain.links[link + ahead], item, index, lane % TILE_PAIRS,
                                (&shared_at<Order>(order))[ahead]);
                __syncwarp();
            }
            if (is_first && link > 0) meet_between_links(chain);
            Order::Start start = shared_at<Order>(order).start;
            if (is_first && link > 0) meet_between_links(chain);
            if (is_first && link == 0) wait_for_earlier_kernels();
            if (start.has_item) {
                begin_item(start, chain.links[link].matmul);
                int pass = 0;
#pragma unroll 1
                for (; !multiply(pass); pass++)
                    for_each_row<GROUPS>(0, [&](int group, int odd, int) { held[group][odd] = values[group][odd]; });
                item += gridDim.x;
                if (end_item(pass > 0)) continue;
            }
            link++, item = blockIdx.x, order += sizeof(Order);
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
    gemv_kernel(const __grid_constant__ GemvChain chain) {
    extern __shared__ __align__(128) uint8_t shared[];
    // Through a shuffle, or the compiler would read it from a slow special register for each record.
    uint32_t base = __shfl_sync(~0U, shared_offset(shared), 0);
    StageRing ring = {base, base + chain.ring_start, base + chain.ring_end};
    int warp = warp_index(), lane = threadIdx.x % 32, fetcher = warp - chain.workers;
    if (lane == 0) { // a warp would create its lanes' barriers one by one
#pragma unroll 1
        for (int i = warp; i < GEMV_STAGES_MAX; i += blockDim.x / 32) {
            ring.has_weights(i).create(GEMV_FETCHERS * (chain.bulk_copies ? 1 : 32));
            ring.has_inputs(i).create(GEMV_FETCHERS * 32);
            ring.spent(i).create(chain.workers);
        }
#if __CUDA_ARCH__ >= 900
        asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
    }
    __syncthreads();
    if (fetcher >= GEMV_FETCHERS) return WeightFetcher{chain, {ring, lane}, fetcher - GEMV_FETCHERS, lane}.run();
    if (fetcher >= 0) return InputFetcher<GROUPS>{chain, {ring, lane}, fetcher, lane}.run();
    Worker<GROUPS>{chain, ring, warp}.run();
}

} // namespace

LAUNCHER matmul_gemv(const Launch *launch, const GemvChain *chain) {
    Grid grid = {(unsigned)chain->block_count, (chain->workers + 2 * GEMV_FETCHERS) * 32U, (size_t)chain->shared_bytes};
    return chain->links[0].matmul.row_count <= 8 ? launch_kernel<gemv_kernel<1>>(launch, grid, *chain)
                                                 : launch_kernel<gemv_kernel<2>>(launch, grid, *chain);
}
