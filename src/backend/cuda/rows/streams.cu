// Where a norm needs a whole stream, a block takes one. A thread always takes eight columns.
#include "backend/cuda/matmul/activation.cuh"
#include "backend/cuda/rows/streams.cuh"

namespace {

constexpr int PLAIN_THREADS = 64, MANY_ROWS_THREADS = 256;
constexpr int BLOCKS_A_MULTIPROCESSOR = 3;

// The weights outweigh a row, so a block keeps them for several.
__global__ void __launch_bounds__(STREAM_THREADS_MAX) write_and_norm_kernel(StreamJob job) {
    __shared__ float of_warps[2][1 + STREAM_COUNT][32];
    let_next_kernel_start();
    int stream = blockIdx.x, own = threadIdx.x * COLUMNS, column = stream * job.width + own;
    size_t whole = STREAM_COUNT * job.width;
    bool present = own < job.width;
    Eight weight = load_or(present && job.weight, job.weight + column, 0), inject[STREAM_COUNT];
#pragma unroll
    for (int t = 0; t < STREAM_COUNT; t++)
        inject[t] = load_or(present && job.inject, job.inject + t * whole + column, 0);

    wait_for_earlier_kernels();
    for (int row = blockIdx.y, side = 0; row < job.row_count; row += gridDim.y, side ^= 1) {
        float *values = job.streams + row * whole + column;
        if (present && row + gridDim.y < job.row_count) {
            prefetch(values + gridDim.y * whole);
            if (job.branch) prefetch(job.branch + (size_t)(row + gridDim.y) * job.width + own);
        }
        Eight x = load_or(present, values, 0);
        if (job.branch) {
            BranchPart(job, row, stream, present).add_to(x);
            if (present) store(values, x);
        }
        if (!job.weight) continue;
        float sums[1 + STREAM_COUNT] = {x.squares()};
        x.multiply(weight);
#pragma unroll
        for (int t = 0; t < STREAM_COUNT; t++) sums[1 + t] = dot(x, inject[t]);
        sum_over_block(sums, of_warps[side]);
        float scale = stream_scale(job, sums[0]);
        if (present) operand_store(job.normed, row, column, scaled(x, scale).at);
        if (threadIdx.x == 0 && job.new_shares)
            ((float4 *)job.new_shares)[row * STREAM_COUNT + stream] = {sums[1] * scale, sums[2] * scale,
                                                                       sums[3] * scale, sums[4] * scale};
    }
}

__device__ __forceinline__ Eight load_any(const Rows &rows, int row, int column) {
    if (rows.role != ROWS_OPERAND)
        return load_or(true, (const float *)rows.data + (size_t)row * rows.width + column, 0);
    uint4 bits = __ldcg((const uint4 *)operand_address(rows, row, column));
    Eight x;
#pragma unroll
    for (int i = 0; i < COLUMNS; i++) x.at[i] = __half2float(((const __half *)&bits)[i]) * (1 / OPERAND_SCALE);
    return x;
}

// The place of a thread in a kernel that takes each eight columns by themselves.
struct Place {
    int row, column;

    __device__ __forceinline__ explicit Place(int width) {
        int index = blockIdx.x * blockDim.x + threadIdx.x;
        row = index / (width / COLUMNS), column = index % (width / COLUMNS) * COLUMNS;
    }
};

__global__ void __launch_bounds__(MANY_ROWS_THREADS)
    read_kernel(int row_count, Rows streams, const float *gates, float4 scales, Rows output, Staging staging) {
    let_next_kernel_start();
    auto [row, column] = Place(output.width);
    wait_for_earlier_kernels();
    if (row >= row_count) return;
    Eight sum = {}, x[STREAM_COUNT], gate[STREAM_COUNT];
#pragma unroll
    for (int s = 0; s < STREAM_COUNT; s++) {
        x[s] = load_any(streams, row, s * output.width + column);
        gate[s] = load_or(gates, gates + (size_t)row * streams.width + s * output.width + column, 0);
    }
    const float factors[STREAM_COUNT] = {scales.x, scales.y, scales.z, scales.w};
#pragma unroll
    for (int s = 0; s < STREAM_COUNT; s++) {
#pragma unroll
        for (int i = 0; i < COLUMNS; i++) x[s].at[i] *= gates ? logistic(gate[s].at[i]) : 1;
        add_scaled(sum, x[s], factors[s]);
    }
    store((float *)output.data + (size_t)row * output.width + column, sum);
    if (!staging.operand.data) return;
    operand_store(staging.operand, row, column, sum.at);
    if (column == 0) staging.row_scales[row] = 1;
}

__global__ void __launch_bounds__(MANY_ROWS_THREADS) silu_kernel(int row_count, Rows input, Rows output) {
    let_next_kernel_start();
    auto [row, column] = Place(output.width);
    wait_for_earlier_kernels();
    if (row >= row_count) return;
    Eight x = load_any(input, row, column);
#pragma unroll
    for (float &value : x.at) value = activate(ACTIVATION_SILU, value);
    operand_store(output, row, column, x.at);
}

struct NgramJob {
    float *keys, *streams;
    const float *value, *key_weight, *query_weight, *convolution_weight;
    float key_epsilon, query_epsilon, convolution_epsilon;
    int width;
    const float4 *taps;
    size_t ring_offset;
};

// Adds the gated value to a stream, and leaves the convolution's input in place of its key.
__global__ void __launch_bounds__(STREAM_THREADS_MAX) gate_ngrams_kernel(NgramJob job) {
    __shared__ float of_warps[4][32];
    let_next_kernel_start();
    int own = threadIdx.x * COLUMNS, column = blockIdx.y * job.width + own;
    size_t at = (size_t)blockIdx.x * STREAM_COUNT * job.width + column;
    bool present = own < job.width;
    Eight weights = load_or(present, job.key_weight + column, 0);
    weights.multiply(load_or(present, job.query_weight + column, 0));
    Eight convolution_weight = load_or(present, job.convolution_weight + column, 0);

    wait_for_earlier_kernels();
    Eight key = load_or(present, job.keys + at, 0), stream = load_or(present, job.streams + at, 0);
    Eight value = load_or(present, job.value + (size_t)blockIdx.x * job.width + own, 0);
    weights.multiply(key);
    float sums[4] = {key.squares(), stream.squares(), value.squares(), dot(weights, stream)};
    sum_over_block(sums, of_warps);
    float match = sums[3] * inverse_rms(sums[0], job.width, job.key_epsilon) *
                  inverse_rms(sums[1], job.width, job.query_epsilon) * rsqrtf((float)job.width);
    float gate = logistic(match == 0 ? 0 : copysignf(sqrtf(fmaxf(fabsf(match), NGRAM_MATCH_MIN)), match));
    if (!present) return;
    add_scaled(stream, value, gate);
    store(job.streams + at, stream);
    value.multiply(convolution_weight);
    store(job.keys + at, scaled(value, gate * inverse_rms(sums[2] * gate * gate, job.width, job.convolution_epsilon)));
}

__global__ void __launch_bounds__(MANY_ROWS_THREADS) convolve_ngrams_kernel(DeviceStep step, NgramJob job) {
    static_assert(NGRAM_TAPS == 4);
    let_next_kernel_start();
    size_t whole = STREAM_COUNT * job.width;
    auto [row, column] = Place(whole);
    wait_for_earlier_kernels();
    if (row >= step.shape.row_count) return;
    DeviceRow place = step.rows[row];
    const DeviceSpan &span = step.spans[place.span];
    const float *ring = (const float *)((const char *)span.state + job.ring_offset);
    Eight x[NGRAM_TAPS], stream = load_or(true, job.streams + row * whole + column, 0);
#pragma unroll
    for (int tap = 0; tap < NGRAM_TAPS; tap++) {
        int back = (NGRAM_TAPS - 1 - tap) * NGRAM_DILATION, position = place.position - back;
        const float *from = position >= span.first_position ? job.keys + (row - back) * whole
                                                            : ring + (unsigned)position % RING_POSITIONS * whole;
        x[tap] = load_or(position >= 0, from + column, 0);
    }
#pragma unroll
    for (int i = 0; i < COLUMNS; i++) {
        float4 taps = job.taps[column + i];
        float sum = fmaf(taps.w, x[3].at[i], fmaf(taps.z, x[2].at[i], fmaf(taps.y, x[1].at[i], taps.x * x[0].at[i])));
        stream.at[i] += activate(ACTIVATION_SILU, sum);
    }
    store(job.streams + row * whole + column, stream);
}

// Few rows are spread over many multiprocessors, since each can fetch only so fast.
Grid plain_grid(const DeviceStep *step, int width) {
    unsigned threads = step->shape.row_count <= GEMV_ROWS_MAX ? PLAIN_THREADS : MANY_ROWS_THREADS;
    return {CEIL_DIV((unsigned)step->shape.row_count * (width / COLUMNS), threads), threads};
}

} // namespace

LAUNCHER streams_write_and_norm(const Launch *launch, const DeviceStep *step, const StreamWrite *write,
                                const StreamNorm *norm) {
    StreamJob job = stream_job(step, write, norm);
    unsigned most = launch->multiprocessors * BLOCKS_A_MULTIPROCESSOR / STREAM_COUNT;
    Grid grid = {dim3(STREAM_COUNT, MIN((unsigned)job.row_count, most)), stream_threads(job.width)};
    return launch_kernel<write_and_norm_kernel>(launch, grid, job);
}

LAUNCHER streams_read_and_stage(const Launch *launch, const DeviceStep *step, const StreamRead *read,
                                const Staging *staging) {
    float4 scales = {read->scales[0], read->scales[1], read->scales[2], read->scales[3]};
    return launch_kernel<read_kernel>(launch, plain_grid(step, read->output->width), step->shape.row_count,
                                      *read->streams, (const float *)floats_of(read->gates), scales, *read->output,
                                      staging ? *staging : Staging{});
}

LAUNCHER rows_silu(const Launch *launch, const DeviceStep *step, const Rows *residual, const Rows *operand) {
    return launch_kernel<silu_kernel>(launch, plain_grid(step, operand->width), step->shape.row_count, *residual,
                                      *operand);
}

LAUNCHER streams_mix_ngrams(const Launch *launch, const DeviceStep *step, const NgramMix *mix, size_t ring_offset) {
    NgramJob job = {floats_of(mix->keys),
                    floats_of(mix->streams),
                    floats_of(mix->value),
                    mix->key_norm.weight->values,
                    mix->query_norm.weight->values,
                    mix->convolution_norm.weight->values,
                    mix->key_norm.epsilon,
                    mix->query_norm.epsilon,
                    mix->convolution_norm.epsilon,
                    mix->value->width,
                    (const float4 *)mix->convolution->values,
                    ring_offset};
    Grid grid = {dim3(step->shape.row_count, STREAM_COUNT), stream_threads(job.width)};
    cudaError_t status = launch_kernel<gate_ngrams_kernel>(launch, grid, job);
    if (status != cudaSuccess) return status;
    return launch_kernel<convolve_ngrams_kernel>(launch, plain_grid(step, mix->streams->width), *step, job);
}
