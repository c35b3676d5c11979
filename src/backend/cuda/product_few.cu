// Products for up to 16 rows, which are bound by reading the weights.
//
// A warp streams one tile (or one slice of it) through a ring of its own in shared memory, a record a step; the block
// shares a ring of inputs. A block takes under half a multiprocessor, so that the next kernel fills its rings while
// this one ends.
#include "backend/cuda/product.cuh"

namespace {

constexpr int WARPS_MAX = 12, STAGES_MAX = 4;
constexpr int ROW_SCALE_BYTES = 128;

struct PartPlan {
    int end_block, block_tiles;
    int stages, slot_bytes;
};

struct Plan {
    PartPlan parts[PROJECTION_PARTS_MAX];
    int warps, shared_bytes;
    int early_records; // how many beyond its ring a warp asks L2 for while it waits to start
    int lead_steps;    // how long before its end a block lets the next kernel start
};

// A warp's weights: the records of its slice, or those of a gate tile and then of an up tile.
struct WeightRing {
    const uint8_t *next;
    int record_bytes;
    int fetched, count;

    __device__ __forceinline__ void fetch(const Product &product, int tile, uint32_t slot, int lane) {
        if (fetched == count) return;
        if (fetched++ == product.records) {
            const Matrix &up = product.parts[1].matrix;
            next = up.tiles + tile * up.tile_bytes + lane * 16;
            record_bytes = up.record_bytes;
        }
        slot += lane * 16;
#pragma unroll
        for (int offset = 0; offset < 2048; offset += 512) start_copy(slot + offset, next + offset);
#pragma unroll 1
        for (int offset = 2048; offset < record_bytes - lane * 16; offset += 512)
            start_copy(slot + offset, next + offset);
        next += record_bytes;
    }

    __device__ __forceinline__ void prefetch(int records, int lane) const {
#if __CUDA_ARCH__ >= 900
        if (lane == 0 && records > 0)
            asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(next), "r"(records * record_bytes));
#endif
    }
};

// A slice's inputs. Its warps share out the four quarters of each record.
template <int ROWS> struct InputRing {
    int record, first_record, end_record, count;
    int first_quarter, quarter_stride;

    __device__ __forceinline__ void fetch(const Product &product, uint32_t slot, int lane) {
        if (count-- <= 0) return;
        int bytes = product.row_count * OPERAND_LINE_BYTES;
#pragma unroll 1
        for (int quarter = first_quarter; quarter < 4; quarter += quarter_stride) {
            const uint8_t *from = (const uint8_t *)product.input.data + lane * 16 +
                                  (size_t)((record * 4 + quarter) * product.input.capacity) * OPERAND_LINE_BYTES;
#pragma unroll
            for (int offset = 0; offset < ROWS * OPERAND_LINE_BYTES; offset += 512)
                if (offset + lane * 16 < bytes) start_copy(slot + quarter * bytes + offset + lane * 16, from + offset);
        }
        if (++record == end_record) record = first_record;
    }
};

template <int GROUPS>
__device__ __forceinline__ void multiply_record(int packing, const uint8_t *weights, uint32_t inputs, int row_count,
                                                unsigned lane, float (&sums)[GROUPS][4]) {
    with_packing(packing, [&](auto quarter) {
#pragma unroll
        for (int q = 0; q < 4; q++) {
            uint32_t fragments[4][4];
            quarter.load(weights, q, lane);
#pragma unroll
            for (int step = 0; step < 4; step++) quarter.expand(q, step, fragments[step]);
#pragma unroll
            for (int group = 0; group < GROUPS; group++) {
                uint32_t offset = input_fragment_offset(min(group * 8 + (int)lane % 8, row_count - 1), lane);
                uint32_t lines = inputs + q * row_count * OPERAND_LINE_BYTES;
                multiply_two_steps(sums[group], fragments, lines + offset);
                multiply_two_steps(sums[group], fragments + 2, lines + (offset ^ 64));
            }
        }
    });
}

// Calls body(group, odd_row, row) for each row that this lane holds sums of, be it in the step or not.
template <int GROUPS, typename Body> __device__ __forceinline__ void for_each_row(int lane, Body body) {
#pragma unroll
    for (int i = 0; i < 2 * GROUPS; i++) body(i / 2, i % 2, i / 2 * 8 + lane % 4 * 2 + i % 2);
}

// Stores two outputs of a residual row, and stages them for the next product. The whole warp calls it.
__device__ __forceinline__ void store_residual(const Product &product, int row, int output, float2 x, float2 weight) {
    const Staging &staging = product.staging;
    float square = pair_square(x.x, x.y);
#pragma unroll
    for (int distance = 4; distance < 32; distance *= 2) square += __shfl_xor_sync(~0U, square, distance);
    if (row >= product.row_count) return;
    *(float2 *)(product.parts[0].output + row * product.parts[0].matrix.outputs + output) = x;
    if (!staging.operand.data) return;
    operand_store<2>(staging.operand, row, output, {x.x * weight.x, x.y * weight.y});
    if (output % TILE_OUTPUTS == 0) staging.squares[row * staging.square_stride + output / TILE_OUTPUTS] = square;
}

template <int ROWS, ProductKind KIND>
__global__ void __launch_bounds__(WARPS_MAX * 32, 2)
    few_kernel(const __grid_constant__ Product product, const __grid_constant__ Plan plan) {
    constexpr int GROUPS = ROWS / 8;
    extern __shared__ __align__(128) uint8_t shared[];
    int warp = warp_index(), lane = threadIdx.x % 32, row_count = product.row_count;
    int part_index = 0, first_block = 0;
    while (KIND == PRODUCT_PLAIN && blockIdx.x >= plan.parts[part_index].end_block)
        first_block = plan.parts[part_index++].end_block;
    const ProductPart &part = product.parts[part_index];
    const PartPlan layout = plan.parts[part_index];

    int slices = KIND == PRODUCT_ADD ? product.slice_count : 1, slice = warp % slices, block_tile = warp / slices;
    int tile = (blockIdx.x - first_block) * layout.block_tiles + block_tile, output = tile * TILE_OUTPUTS + lane / 4 * 2;
    bool active = block_tile < layout.block_tiles && tile < tile_count(part.matrix);
    int passes = KIND == PRODUCT_GATED ? 2 : 1, steps = passes * product.slice_records;
    int first_record = slice * product.slice_records;
    int records = min(product.slice_records, product.records - first_record);

    float *row_scales = (float *)shared;
    int input_bytes = 4 * row_count * OPERAND_LINE_BYTES, ring_bytes = layout.stages * layout.slot_bytes;
    uint32_t input_slots = shared_offset(shared) + ROW_SCALE_BYTES + slice * (layout.stages + 1) * input_bytes;
    uint8_t *weight_slots = shared + ROW_SCALE_BYTES + slices * (layout.stages + 1) * input_bytes + warp * ring_bytes;

    const Matrix &matrix = part.matrix;
    WeightRing weights = {matrix.tiles + tile * matrix.tile_bytes + first_record * matrix.record_bytes + lane * 16,
                          matrix.record_bytes, 0, active ? passes * records : 0};
    InputRing<ROWS> inputs = {first_record,     first_record, first_record + records,
                              passes * records, block_tile,   plan.warps / slices};
    float2 scales = {}, second = {}; // the bias, the up matrix's scales or the next norm's weights
    if (active) {
        scales = sum_scales(matrix, output);
        if (KIND == PRODUCT_PLAIN) second = bias_pair(part, output);
        if (KIND == PRODUCT_GATED) second = sum_scales(product.parts[1].matrix, output);
        if (KIND == PRODUCT_ADD)
            second = product.staging.weight ? __ldg((const float2 *)(product.staging.weight + output)) : float2{1, 1};
    }
#pragma unroll 1
    for (int stage = 0; stage < layout.stages; stage++)
        weights.fetch(product, tile, shared_offset(weight_slots) + stage * layout.slot_bytes, lane);
    if (active) weights.prefetch(min(plan.early_records, records - layout.stages), lane);
    if (steps <= plan.lead_steps) let_next_kernel_start();

    wait_for_earlier_kernels();
#pragma unroll 1
    for (int stage = 0; stage < layout.stages; stage++) {
        inputs.fetch(product, input_slots + stage * input_bytes, lane);
        close_copy_group();
    }
    float2 residuals[GROUPS][2] = {};
    if constexpr (KIND == PRODUCT_ADD) {
        for_each_row<GROUPS>(lane, [&](int group, int odd, int row) {
            if (active && slice == 0 && row < row_count)
                residuals[group][odd] = __ldcg((const float2 *)(part.output + row * matrix.outputs + output));
        });
    } else {
        for (int row = plan.warps - 1 - warp; row < row_count; row += plan.warps) {
            float scale = staged_row_scale(product.staging, row, lane);
            if (lane == 0) row_scales[row] = scale;
        }
    }

    // The inputs have one slot more than the weights: the one that every warp left before the last barrier.
    float sums[GROUPS][4] = {};
    uint32_t gates[GROUPS][2] = {};
    int packing = matrix.packing, weight_slot = 0, input_slot = 0, free_slot = layout.stages * input_bytes;
#pragma unroll 1
    for (int step = 0; step < steps; step++) {
        if (layout.stages == 4) await_copy_groups<3>();
        else if (layout.stages == 3) await_copy_groups<2>();
        else await_copy_groups<1>();
        __syncthreads();
        if (step == steps - plan.lead_steps) let_next_kernel_start();
        if (KIND == PRODUCT_GATED && step == records) {
            for_each_row<GROUPS>(lane, [&](int group, int odd, int row) {
                gates[group][odd] = gate_pair(pair_values(sums[group], odd, scales), row_scales[row]);
                sums[group][odd] = sums[group][2 + odd] = 0;
            });
            packing = product.parts[1].matrix.packing;
        }
        if (step < weights.count)
            multiply_record(packing, weight_slots + weight_slot, input_slots + input_slot, row_count, lane, sums);
        __syncwarp();
        inputs.fetch(product, input_slots + free_slot, lane);
        weights.fetch(product, tile, shared_offset(weight_slots) + weight_slot, lane);
        close_copy_group();
        free_slot = input_slot;
        input_slot = input_slot == layout.stages * input_bytes ? 0 : input_slot + input_bytes;
        weight_slot = weight_slot + layout.slot_bytes == ring_bytes ? 0 : weight_slot + layout.slot_bytes;
    }

    if constexpr (KIND == PRODUCT_ADD) {
        float2 *shares = (float2 *)weight_slots + lane; // the spent ring carries a slice's values to its first warp
        for_each_row<GROUPS>(lane, [&](int group, int odd, int) {
            if (active) shares[(2 * group + odd) * 32] = pair_values(sums[group], odd, scales);
        });
        __syncthreads();
        if (!active || slice != 0) return;
        for_each_row<GROUPS>(lane, [&](int group, int odd, int row) {
            float2 x = residuals[group][odd];
#pragma unroll 4
            for (int i = 0; i < slices; i++) {
                float2 share = shares[i * (ring_bytes / 8) + (2 * group + odd) * 32];
                x = {add_to_residual(x.x, share.x), add_to_residual(x.y, share.y)};
            }
            store_residual(product, row, output, x, second);
        });
    } else {
        for_each_row<GROUPS>(lane, [&](int group, int odd, int row) {
            if (!active || row >= row_count) return;
            if constexpr (KIND == PRODUCT_PLAIN)
                store_plain(part, row, output, pair_values(sums[group], odd, scales), row_scales[row], second);
            else
                *(uint32_t *)operand_address(product.gated, row, output) =
                    gated_pair(gates[group][odd], pair_values(sums[group], odd, second), row_scales[row]);
        });
    }
}

int shared_bytes(const Product &product, const PartPlan &part) {
    int inputs = (part.stages + 1) * 4 * product.row_count * OPERAND_LINE_BYTES;
    return ROW_SCALE_BYTES + product.slice_count * (inputs + part.block_tiles * part.stages * part.slot_bytes);
}

// Gives each block up to `block_tiles` tiles and then as many stages as fit. Returns the block count, or 0.
int plan_blocks(const Product &product, int block_tiles, int budget, Plan &plan) {
    int blocks = 0;
    plan = {};
    for (int i = 0; i < output_part_count(product); i++) {
        const Matrix &matrix = product.parts[i].matrix;
        PartPlan &part = plan.parts[i];
        part = {0, MIN(block_tiles, tile_count(matrix)), STAGES_MAX, matrix.record_bytes};
        if (product.kind == PRODUCT_GATED) part.slot_bytes = MAX(part.slot_bytes, product.parts[1].matrix.record_bytes);
        while (shared_bytes(product, part) > budget) {
            if (part.stages > 2) part.stages--;
            else if (--part.block_tiles == 0) return 0;
        }
        part.end_block = blocks += CEIL_DIV(tile_count(matrix), part.block_tiles);
        plan.warps = MAX(plan.warps, part.block_tiles * product.slice_count);
        plan.shared_bytes = MAX(plan.shared_bytes, shared_bytes(product, part));
    }
    return blocks;
}

// The smallest blocks of which each multiprocessor gets at most one, or else the largest.
int plan_within(const Launch &launch, const Product &product, int budget, Plan &plan) {
    for (int block_tiles = 1;; block_tiles++) {
        int blocks = plan_blocks(product, block_tiles, budget, plan);
        if (blocks <= launch.multiprocessors * hearth_tune[4] || (block_tiles + 1) * product.slice_count > WARPS_MAX) return blocks;
    }
}

int plan_product(const Launch &launch, const Product &product, Plan &plan) {
    int half = launch.hopper ? hearth_tune[3] * 1024 : launch.shared_bytes_max;
    int blocks = plan_within(launch, product, half, plan);
    if (blocks == 0 || (product.row_count > 8 && blocks > launch.multiprocessors))
        blocks = plan_within(launch, product, launch.shared_bytes_max, plan);
    plan.lead_steps = hearth_tune[0];
    plan.early_records = hearth_tune[product.kind == PRODUCT_ADD ? 2 : 1];
    return blocks;
}

template <int ROWS> cudaError_t launch_rows(const Launch *launch, Grid grid, const Product &product, const Plan &plan) {
    switch (product.kind) {
    case PRODUCT_PLAIN: return launch_kernel<few_kernel<ROWS, PRODUCT_PLAIN>>(launch, grid, product, plan);
    case PRODUCT_GATED: return launch_kernel<few_kernel<ROWS, PRODUCT_GATED>>(launch, grid, product, plan);
    default: return launch_kernel<few_kernel<ROWS, PRODUCT_ADD>>(launch, grid, product, plan);
    }
}

} // namespace

extern "C" bool product_is_few(const Launch *launch, const Product *product) {
    Plan plan;
    return product->row_count <= FEW_ROWS_MAX && plan_blocks(*product, 1, launch->shared_bytes_max, plan) > 0;
}

LAUNCHER product_few(const Launch *launch, const Product *product) {
    Plan plan;
    unsigned blocks = plan_product(*launch, *product, plan);
    Grid grid = {blocks, plan.warps * 32U, (size_t)plan.shared_bytes};
    return (product->row_count <= 8 ? launch_rows<8> : launch_rows<16>)(launch, grid, *product, plan);
}
