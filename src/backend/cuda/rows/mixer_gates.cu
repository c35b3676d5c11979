// A mixer's up and its read in one kernel, so that the gates of many rows never reach memory.
//
// A block holds the up's weights for two tiles of columns in all streams. Each warp takes 32 rows at a time, and brings
// in their inputs for itself, a quarter ahead.
#include "backend/cuda/rows/mixer.cuh"

namespace {

constexpr int TILES = 2, GROUPS = 4, WARPS = 8, WARP_ROWS = GROUPS * 8, BLOCK_ROWS = WARPS * WARP_ROWS;
constexpr int STAGE_BYTES = WARP_ROWS * OPERAND_LINE_BYTES;
constexpr int ROW_PARTS_MAX = 8; // each block loads its weights anew

using Sums = float[STREAM_COUNT][TILES][GROUPS][4];

constexpr int shared_bytes(int rank) {
    return STREAM_COUNT * TILES * tile_bytes(rank) + WARPS * 2 * STAGE_BYTES;
}

__device__ __forceinline__ void fetch_inputs(uint32_t stage, const Rows &inputs, int first_row, int quarter, int lane) {
    auto from = (const uint8_t *)operand_address(inputs, first_row, quarter * QUARTER_COLUMNS);
#pragma unroll
    for (int at = 0; at < STAGE_BYTES; at += 32 * 16) start_copy(stage + at + lane * 16, from + at + lane * 16);
}

__device__ __forceinline__ void multiply_quarter(Sums &sums, const uint8_t *weights, int rank, uint32_t stage,
                                                 int lane) {
#pragma unroll
    for (int half = 0; half < 2; half++) {
        uint32_t inputs[GROUPS][4];
#pragma unroll
        for (int group = 0; group < GROUPS; group++)
            load_two_steps(inputs[group], stage + (input_fragment_offset(group * 8 + lane % 8, lane) ^ half * 64));
#pragma unroll
        for (int i = 0; i < STREAM_COUNT * TILES; i++) {
            Floats quarter;
            uint32_t fragments[4][4];
            quarter.load(weights + i * tile_bytes(rank), 0, lane);
            quarter.expand(0, fragments);
#pragma unroll
            for (int group = 0; group < GROUPS; group++)
                multiply_loaded_steps(sums[i / TILES][i % TILES][group], fragments + 2 * half, inputs[group]);
        }
    }
}

__global__ void __launch_bounds__(WARPS * 32, 1)
    gates_kernel(int row_count, Rows inputs, Matrix up, Rows normed, const __grid_constant__ MixerOutput output) {
    extern __shared__ __align__(128) uint8_t shared[];
    int lane = threadIdx.x % 32, rank = up.columns, first_column = blockIdx.x * TILES * TILE_OUTPUTS;
    auto column_of = [&](int i) { return i / TILES * output.width + first_column + i % TILES * TILE_OUTPUTS; };
    static_assert(WARPS == STREAM_COUNT * TILES);
    const uint8_t *weights = up.tiles + column_of(warp_index()) / TILE_OUTPUTS * up.tile_bytes;
    for (int at = lane * 16; at < tile_bytes(rank); at += 32 * 16)
        start_copy(shared + warp_index() * tile_bytes(rank) + at, weights + at);
    let_next_kernel_start();
    finish_copies();
    wait_for_earlier_kernels();

    uint32_t stages = shared_offset(shared) + WARPS * tile_bytes(rank) + warp_index() * 2 * STAGE_BYTES, side = 0;
    int first_row = blockIdx.y * BLOCK_ROWS + warp_index() * WARP_ROWS, row_step = gridDim.y * BLOCK_ROWS;
    if (first_row < row_count) fetch_inputs(stages, inputs, first_row, 0, lane);
    for (; first_row < row_count; first_row += row_step) {
        auto row_of = [&](int j) { return first_row + j / 2 * 8 + lane % 4 * 2 + j % 2; };
        uint32_t values[STREAM_COUNT * TILES][2 * GROUPS];
#pragma unroll
        for (int i = 0; i < STREAM_COUNT * TILES; i++) {
#pragma unroll
            for (int j = 0; j < 2 * GROUPS; j++) {
                auto at = (const uint32_t *)operand_address(normed, row_of(j % 2), column_of(i) + lane / 4 * 2);
                values[i][j] = __ldcg(at + j / 2 * 8 * OPERAND_LINE_BYTES / 4);
            }
        }
        Sums sums = {};
#pragma unroll 1
        for (int q = 0; q < rank / QUARTER_COLUMNS; q++, side ^= STAGE_BYTES) {
            asm volatile("cp.async.wait_all;" ::: "memory");
            __syncwarp();
            bool is_last = q + 1 == rank / QUARTER_COLUMNS;
            int next_row = is_last ? first_row + row_step : first_row;
            if (next_row < row_count)
                fetch_inputs(stages + (side ^ STAGE_BYTES), inputs, next_row, is_last ? 0 : q + 1, lane);
            multiply_quarter(sums, shared + q * Floats::UNIT_BYTES, rank, stages + side, lane);
        }
#pragma unroll
        for (int tile = 0; tile < TILES; tile++) {
            float2 scales[STREAM_COUNT];
#pragma unroll
            for (int s = 0; s < STREAM_COUNT; s++)
                scales[s] = __ldg((const float2 *)(up.output_scales + column_of(s * TILES + tile)) + lane / 4);
#pragma unroll
            for (int j = 0; j < 2 * GROUPS; j++) {
                float2 gated[STREAM_COUNT];
#pragma unroll
                for (int s = 0; s < STREAM_COUNT; s++)
                    gated[s] =
                        gate_normed(values[s * TILES + tile][j], pair_values(sums[s][tile][j / 2], j % 2, scales[s]));
                if (row_of(j) < row_count) output.store(row_of(j), column_of(tile) + lane / 4 * 2, gated);
            }
        }
    }
}

} // namespace

extern "C" bool mixer_gates_fit(const Launch *launch, const Matmul *up, const StreamRead *read, int row_count) {
    return row_count > GEMV_ROWS_MAX && is_one_float_chain(up) && read->streams->role == ROWS_OPERAND &&
           read->output->width % (TILES * TILE_OUTPUTS) == 0 &&
           shared_bytes(up->parts[0].matrix.columns) <= launch->shared_bytes_max;
}

LAUNCHER mixer_gates_launch(const Launch *launch, const DeviceStep *step, const Matmul *up, const StreamRead *read,
                            const Staging *staging) {
    const Matrix &matrix = up->parts[0].matrix;
    int rows = step->shape.row_count;
    dim3 blocks(read->output->width / (TILES * TILE_OUTPUTS), MIN(CEIL_DIV(rows, BLOCK_ROWS), ROW_PARTS_MAX));
    return launch_kernel<gates_kernel>(launch, {blocks, WARPS * 32, (size_t)shared_bytes(matrix.columns)}, rows,
                                       up->input, matrix, *read->streams, MixerOutput(read, staging));
}
