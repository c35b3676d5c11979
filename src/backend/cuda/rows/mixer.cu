// With few rows a mixer is bound by latency: of its kernels' starts, and of the down's long chains. So each block has
// all its weights in shared memory before the kernel before has ended, and makes its own inputs.
//
// The down's slices are the streams. A block of its kernel takes one stream and one tile, and a block of the up's takes
// one tile of all streams. Many blocks read each stream, so the first kernel leaves the written ones in scratch.
#include "backend/cuda/rows/mixer.cuh"

namespace {

constexpr int ROWS_MAX = 4;   // each block norms every row, so with more the separate kernels are faster
constexpr int GROUP_ROWS = 8; // of one tensor-core instruction
constexpr int UP_THREADS = STREAM_COUNT * 32, SHARED_RESERVE = 4096;

struct MixerJob {
    StreamJob streams;
    Matrix down, up;
    float *slices;  // of the down: [row][stream][rank]
    float *written; // as the streams
    MixerOutput output;
};

// Shared memory holds the block's tiles, and then its inputs. Rows past the step's last read what follows those.
__host__ __device__ constexpr int shared_bytes(int tiles, int columns, int rows) {
    return tiles * tile_bytes(columns) + (columns / QUARTER_COLUMNS * rows + GROUP_ROWS) * OPERAND_LINE_BYTES;
}

__device__ __forceinline__ Rows inputs_at(uint8_t *lines, int row_count) {
    Rows rows = {};
    rows.data = lines, rows.capacity = row_count;
    return rows;
}

// By one warp. Lane 4g + t gets outputs 2g and 2g + 1 of rows 2t and 2t + 1.
__device__ __forceinline__ void multiply_tile(const uint8_t *tile, int columns, const Rows &inputs, float (&sums)[4]) {
    unsigned lane = threadIdx.x % 32;
    uint32_t lines = shared_offset(inputs.data), offset = input_fragment_offset(lane % 8, lane);
    Floats weights;
    weights.load(tile, 0, lane);
#pragma unroll 4
    for (int q = 0; q < columns / QUARTER_COLUMNS; q++, lines += inputs.capacity * OPERAND_LINE_BYTES) {
        uint32_t fragments[4][4];
        weights.expand(0, fragments);
        weights.load(tile, min(q + 1, columns / QUARTER_COLUMNS - 1), lane);
        multiply_two_steps(sums, fragments, lines + offset);
        multiply_two_steps(sums, fragments + 2, lines + (offset ^ 64));
    }
}

__global__ void __maxnreg__(88) down_kernel(const __grid_constant__ MixerJob mixer) {
    extern __shared__ __align__(128) uint8_t shared[];
    __shared__ float of_warps[2][2][32];
    const StreamJob &job = mixer.streams;
    int tile = blockIdx.x, stream = blockIdx.y, own = threadIdx.x * COLUMNS, column = stream * job.width + own;
    int whole = STREAM_COUNT * job.width, bytes = tile_bytes(job.width);
    const uint8_t *weights = mixer.down.tiles + tile * mixer.down.tile_bytes + stream * bytes;
    for (int at = threadIdx.x * 16; at < bytes; at += blockDim.x * 16) start_copy(shared + at, weights + at);
    // The first tiles' blocks each find one of the stream's shares.
    bool finds_share = job.inject && tile < STREAM_COUNT;
    Eight weight = load_or(true, job.weight + column, 0);
    Eight inject = load_or(finds_share, job.inject + tile * whole + column, 0);
    int output = tile * TILE_OUTPUTS + threadIdx.x % 32 / 4 * 2;
    float2 scales = __ldg((const float2 *)(mixer.down.output_scales + output));
    Rows inputs = inputs_at(shared + bytes, job.row_count);

    wait_for_earlier_kernels();
    Eight next = load_or(true, job.streams + column, 0);
    BranchPart branch(job, 0, stream, job.branch);
    for (int row = 0; row < job.row_count; row++) {
        Eight x = next;
        if (job.branch) branch.add_to(x);
        if (row + 1 < job.row_count) {
            next = load_or(true, job.streams + (row + 1) * whole + column, 0);
            branch = BranchPart(job, row + 1, stream, job.branch);
        }
        if (job.branch && tile == 1) store(mixer.written + row * whole + column, x);
        float sums[2] = {x.squares()};
        x.multiply(weight);
        sums[1] = dot(x, inject);
        sum_over_block(sums, of_warps[row % 2]);
        float scale = stream_scale(job, sums[0]);
        x = scaled(x, scale);
        operand_store(inputs, row, own, x.at);
        if (tile == 0) operand_store(job.normed, row, column, x.at);
        if (finds_share && threadIdx.x == 0)
            job.new_shares[(row * STREAM_COUNT + stream) * STREAM_COUNT + tile] = sums[1] * scale;
    }
    finish_copies();
    let_next_kernel_start(); // sooner, its weights would hold up these rows
    if (warp_index() != 0) return;
    float sums[4] = {};
    multiply_tile(shared, job.width, inputs, sums);
#pragma unroll
    for (int odd = 0; odd < 2; odd++) {
        int row = threadIdx.x % 4 * 2 + odd;
        if (row < job.row_count)
            *(float2 *)(mixer.slices + (row * STREAM_COUNT + stream) * mixer.down.outputs + output) =
                pair_values(sums, odd, scales);
    }
}

// Adds the down's slices, and leaves their SiLU as the up's inputs.
__device__ __forceinline__ void activate_slices(const MixerJob &mixer, const Rows &inputs) {
    int rank = mixer.down.outputs;
#pragma unroll 2
    for (int at = threadIdx.x * 4; at < inputs.capacity * rank; at += UP_THREADS * 4) {
        int row = at / rank, column = at % rank;
        float x[4] = {};
#pragma unroll
        for (int s = 0; s < STREAM_COUNT; s++) {
            float4 slice = __ldcg((const float4 *)(mixer.slices + (row * STREAM_COUNT + s) * rank + column));
#pragma unroll
            for (int i = 0; i < 4; i++) x[i] = add_to_residual(x[i], (&slice.x)[i]);
        }
#pragma unroll
        for (float &value : x) value = activate(ACTIVATION_SILU, value);
        operand_store(inputs, row, column, x);
    }
}

__global__ void __launch_bounds__(UP_THREADS) up_kernel(const __grid_constant__ MixerJob mixer) {
    extern __shared__ __align__(128) uint8_t shared[];
    __shared__ float2 gated[2][32][STREAM_COUNT];
    const StreamJob &job = mixer.streams;
    int stream = warp_index(), lane = threadIdx.x % 32, rank = mixer.down.outputs;
    int own = blockIdx.x * TILE_OUTPUTS + lane / 4 * 2, column = stream * job.width + own;
    int whole = STREAM_COUNT * job.width, bytes = tile_bytes(rank);
    uint8_t *tile = shared + stream * bytes;
    const uint8_t *weights = mixer.up.tiles + column / TILE_OUTPUTS * mixer.up.tile_bytes;
    for (int at = lane * 16; at < bytes; at += 32 * 16) start_copy(tile + at, weights + at);
    float2 scales = __ldg((const float2 *)(mixer.up.output_scales + column));
    Rows inputs = inputs_at(shared + STREAM_COUNT * bytes, job.row_count);

    wait_for_earlier_kernels();
    let_next_kernel_start();
    uint32_t normed[2] = {};
    float2 written[2] = {};
#pragma unroll
    for (int odd = 0; odd < 2; odd++) {
        int row = lane % 4 * 2 + odd;
        if (row >= job.row_count) continue;
        normed[odd] = __ldcg((const uint32_t *)operand_address(job.normed, row, column));
        if (job.branch) written[odd] = __ldcg((const float2 *)(mixer.written + row * whole + column));
    }
    activate_slices(mixer, inputs);
    finish_copies();
    float sums[4] = {};
    multiply_tile(tile, rank, inputs, sums);
#pragma unroll
    for (int odd = 0; odd < 2; odd++) {
        int row = lane % 4 * 2 + odd;
        if (job.branch && row < job.row_count) *(float2 *)(job.streams + row * whole + column) = written[odd];
        gated[odd][lane][stream] = gate_normed(normed[odd], pair_values(sums, odd, scales));
    }
    __syncthreads();
    int odd = warp_index(), row = lane % 4 * 2 + odd;
    if (odd < 2 && row < job.row_count) mixer.output.store(row, own, gated[odd][lane]);
}

} // namespace

extern "C" bool mixer_fits(const Launch *launch, const Mixer *mixer, int row_count) {
    const Matrix &down = mixer->down->parts[0].matrix;
    int width = down.columns / STREAM_COUNT, rank = down.outputs;
    int most_bytes = MAX(shared_bytes(1, width, row_count), shared_bytes(STREAM_COUNT, rank, row_count));
    return row_count <= ROWS_MAX && down.packing == 0 && is_one_float_chain(mixer->up) &&
           mixer->down->slice_records * RECORD_COLUMNS == width &&
           most_bytes + SHARED_RESERVE <= launch->shared_bytes_max;
}

LAUNCHER mixer_launch(const Launch *launch, const DeviceStep *step, const Mixer *mixer) {
    MixerJob job = {stream_job(step, mixer->write, mixer->norm),
                    mixer->down->parts[0].matrix,
                    mixer->up->parts[0].matrix,
                    mixer->down->parts[0].output,
                    mixer->up->parts[0].output,
                    MixerOutput(mixer->read, mixer->staging)};
    int width = job.streams.width, rank = job.down.outputs, rows = job.streams.row_count;
    Grid down = {dim3(rank / TILE_OUTPUTS, STREAM_COUNT), stream_threads(width), (size_t)shared_bytes(1, width, rows)};
    Grid up = {(unsigned)width / TILE_OUTPUTS, UP_THREADS, (size_t)shared_bytes(STREAM_COUNT, rank, rows)};
    cudaError_t status = launch_kernel<down_kernel>(launch, down, job);
    return status != cudaSuccess ? status : launch_kernel<up_kernel>(launch, up, job);
}
