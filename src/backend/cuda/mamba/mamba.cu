// Three kernels serve spans of any length: the convolution, the scan, and the gated norm. Only the first touches the
// history and the journal, and only the second the matrices.
//
// A layer's state is f32 { matrices [value][cell], history [HISTORY][channel], oldest first }. Rows count from a span's
// first, and those that it folds in are negative.
extern "C" {
#include "base/error.h"
}

#include "backend/cuda/deltanet/recurrent.cuh"
#include "backend/cuda/mamba/mamba.h"
#include "backend/program/mamba_shape.h"

namespace {

constexpr int THREADS = 128;
constexpr int MIX_ROWS = 8;                    // that a thread of the convolution takes
constexpr int VALUES = MAMBA_GROUP_WIDTH_UNIT; // of a block of the scan, in one or two heads
constexpr int SHARES = 8, BATCH = 8;
static_assert(VALUES / 2 * SHARES == THREADS && MIX_ROWS >= HISTORY);

struct MambaJob {
    MambaShape shape;
    int width, channels, input_stride, mixed_stride, record_floats;
    size_t matrices, history, journal; // the layer's first floats in its slabs
    const float4 *convolution;
    const float *convolution_bias, *decay_rate, *step_bias, *skip, *norm_weight;
    float epsilon;
    const float *input;
    float *mixed;
    Rows output;

    __device__ float *mixed_row(int span, int step_row) const {
        return mixed + (size_t)(step_row + (span + 1) * TENTATIVE_ROWS_MAX) * mixed_stride;
    }

    __device__ float *record(const DeviceSpan &span, int row) const {
        unsigned slot = (unsigned)(span.first_position + row) % RING_POSITIONS;
        return (float *)span.journal + journal + slot * record_floats;
    }

    // A column of [x | B | C | dt]. The rows before those in the journal are in the history, which has no dt.
    __device__ float raw(const DeviceSpan &span, int row, int column) const {
        if (row >= 0) return __ldcg(input + (size_t)(span.first_row + row) * input_stride + width + column);
        if (span.first_position == 0) return 0;
        if (row >= -span.unfolded_count) return record(span, row)[column];
        return ((const float *)span.state)[history + (row + span.unfolded_count + HISTORY) * channels + column];
    }
};

// A thread takes one column of some rows. The one with the first rows alone reads the history and the journal, and
// afterwards writes them.
__global__ void __launch_bounds__(THREADS) convolve_kernel(DeviceStep step, const __grid_constant__ MambaJob job) {
    let_next_kernel_start();
    DeviceSpan span = step.spans[blockIdx.z];
    int column = blockIdx.x * THREADS + threadIdx.x, head = column - job.channels;
    int first = blockIdx.y ? blockIdx.y * MIX_ROWS : -span.unfolded_count;
    int end = min((blockIdx.y + 1) * MIX_ROWS, span.row_count);
    if (head >= job.shape.heads || first >= end) return wait_for_earlier_kernels();
    float4 taps = head < 0 ? job.convolution[column] : float4{job.decay_rate[head]};
    float bias = head < 0 ? job.convolution_bias[column] : job.step_bias[head], before[HISTORY] = {};
    if (blockIdx.y) wait_for_earlier_kernels();
#pragma unroll
    for (int i = 0; i < HISTORY; i++)
        if (head < 0) before[i] = job.raw(span, first - HISTORY + i, column);
    if (!blockIdx.y) wait_for_earlier_kernels();

#pragma unroll 1
    for (; first < end; first += MIX_ROWS) {
        float raw[MIX_ROWS];
#pragma unroll
        for (int i = 0; i < MIX_ROWS; i++) raw[i] = first + i < end ? job.raw(span, first + i, column) : 0;
#pragma unroll
        for (int i = 0; i < MIX_ROWS; i++) {
            if (first + i >= end) break;
            float *mixed = job.mixed_row(blockIdx.z, span.first_row + first + i), x = raw[i];
            if (head < 0) {
                mixed[column] = silu(
                    fmaf(taps.w, x, fmaf(taps.z, before[2], fmaf(taps.y, before[1], fmaf(taps.x, before[0], bias)))));
                before[0] = before[1], before[1] = before[2], before[2] = x;
            } else {
                x += bias;
                float time_step = x > 20 ? x : log1pf(expf(x));
                ((float4 *)(mixed + job.channels))[head] = {time_step, expf(taps.x * time_step)};
            }
        }
    }
    if (blockIdx.y) return;
    for (int index = 0; head < 0 && index <= span.snapshot_count; index++) {
        InlineSnapshot stop = stop_of(span, index);
#pragma unroll
        for (int i = 0; i < HISTORY; i++)
            if (stop.row_count != end) before[i] = job.raw(span, stop.row_count - HISTORY + i, column);
#pragma unroll
        for (int i = 0; i < HISTORY; i++) ((float *)stop.state)[job.history + i * job.channels + column] = before[i];
    }
    for (int row = span.row_count - span.tentative_count; row < span.row_count; row++)
        job.record(span, row)[column] = job.raw(span, row, column);
}

// A thread holds one share of the cells of two values. It leaves its parts of their results in shared memory, where
// they are added after each batch, so that no row waits for the one before it.
template <int CELLS> struct ScanBlock {
    static constexpr int CELL_QUADS = CELLS / 4, SHARE_QUADS = CELL_QUADS / SHARES;
    static constexpr int X = 2 * CELL_QUADS, GATES = X + VALUES / 4, ROW_QUADS = GATES + 2;

    struct Staged {
        float4 rows[2][BATCH][ROW_QUADS]; // B, C, x, and the gates of each half of the values
        float parts[BATCH][2][THREADS];
    };

    const MambaJob &job;
    Staged &staged;
    DeviceSpan span;
    int first_value = blockIdx.x * VALUES, pair = threadIdx.x / SHARES, share = threadIdx.x % SHARES;
    float4 cells[2][SHARE_QUADS];

    __device__ __forceinline__ float4 *cell_quad(void *state, int i) const {
        float4 *row =
            (float4 *)((float *)state + job.matrices) + (first_value + 2 * pair + i / SHARE_QUADS) * CELL_QUADS;
        return row + i % SHARE_QUADS * SHARES + share;
    }

    // Where a staged quad lies in a mixed row.
    __device__ __forceinline__ int column_of(int quad) const {
        int group = first_value / (job.width / job.shape.groups);
        if (quad < X) return job.width + (quad / CELL_QUADS * job.shape.groups + group) * CELLS + quad % CELL_QUADS * 4;
        if (quad < GATES) return first_value + (quad - X) * 4;
        return job.channels + (first_value + (quad - GATES) * VALUES / 2) / job.shape.head_size * 4;
    }

    __device__ __forceinline__ void fetch(int first, int buffer, const int *columns) const {
#pragma unroll
        for (int t = 0; t < BATCH; t++) {
            const float *row = job.mixed_row(blockIdx.y, span.first_row + first + t);
#pragma unroll
            for (int i = 0, quad = threadIdx.x; i * THREADS < ROW_QUADS; i++, quad += THREADS)
                if (quad < ROW_QUADS && first + t < span.row_count)
                    start_copy(&staged.rows[buffer][t][quad], row + columns[i]);
        }
    }

    __device__ __forceinline__ float2 advance(const float4 *row) {
        float2 gates = *(const float2 *)&row[GATES + pair / (VALUES / 4)], x = ((const float2 *)(row + X))[pair];
        float changes[2] = {gates.x * x.x, gates.x * x.y}, decay = gates.y;
        float2 sums[2] = {};
#pragma unroll
        for (int i = 0; i < SHARE_QUADS; i++) {
            float4 b = row[i * SHARES + share], c = row[CELL_QUADS + i * SHARES + share];
#pragma unroll
            for (int v = 0; v < 2; v++) {
                float4 &s = cells[v][i];
                s = {fmaf(changes[v], b.x, decay * s.x), fmaf(changes[v], b.y, decay * s.y),
                     fmaf(changes[v], b.z, decay * s.z), fmaf(changes[v], b.w, decay * s.w)};
                sums[v] = {fmaf(s.z, c.z, fmaf(s.x, c.x, sums[v].x)), fmaf(s.w, c.w, fmaf(s.y, c.y, sums[v].y))};
            }
        }
        return {sums[0].x + sums[0].y, sums[1].x + sums[1].y};
    }

    __device__ __forceinline__ void keep(int t, float2 parts) const {
        staged.parts[t][0][threadIdx.x] = parts.x, staged.parts[t][1][threadIdx.x] = parts.y;
    }

    __device__ __forceinline__ void store_results(int first, int count, int buffer, float skip) const {
#pragma unroll
        for (int t = threadIdx.x / VALUES, value = threadIdx.x % VALUES; t < BATCH; t += THREADS / VALUES) {
            const float4 *parts = (const float4 *)&staged.parts[t][value % 2][value / 2 * SHARES];
            float4 a = parts[0], b = parts[1];
            float sum = ((a.x + a.y) + (a.z + a.w)) + ((b.x + b.y) + (b.z + b.w));
            float y = fmaf(skip, ((const float *)&staged.rows[buffer][t][X])[value], sum);
            if (t < count) job.mixed_row(blockIdx.y, span.first_row + first + t)[first_value + value] = y;
        }
    }

    __device__ __forceinline__ void run() {
#pragma unroll
        for (int i = 0; i < 2 * SHARE_QUADS; i++)
            cells[i / SHARE_QUADS][i % SHARE_QUADS] = span.first_position > 0 ? *cell_quad(span.state, i) : float4{};
        int columns[2] = {column_of(threadIdx.x), column_of(THREADS + threadIdx.x)}, stops = 0;
        float skip = job.skip[(first_value + threadIdx.x % VALUES) / job.shape.head_size];
        InlineSnapshot stop = stop_of(span, 0);
        wait_for_earlier_kernels();
        fetch(-span.unfolded_count, 0, columns);
#pragma unroll 1
        for (int first = -span.unfolded_count, buffer = 0; first < span.row_count; first += BATCH, buffer ^= 1) {
            finish_copies();
            int count = min(BATCH, span.row_count - first);
            if (first + BATCH < span.row_count) fetch(first + BATCH, buffer ^ 1, columns);
            if (count == BATCH && stop.row_count > first + BATCH) {
                float2 parts[BATCH];
#pragma unroll
                for (int t = 0; t < BATCH; t++) parts[t] = advance(staged.rows[buffer][t]);
#pragma unroll
                for (int t = 0; t < BATCH; t++) keep(t, parts[t]);
            } else {
#pragma unroll 1
                for (int t = 0; t < count; t++) {
                    keep(t, advance(staged.rows[buffer][t]));
                    for (; stop.row_count == first + t + 1; stop = stop_of(span, ++stops)) {
#pragma unroll
                        for (int i = 0; i < 2 * SHARE_QUADS; i++)
                            *cell_quad(stop.state, i) = cells[i / SHARE_QUADS][i % SHARE_QUADS];
                    }
                }
            }
            __syncthreads();
            store_results(first, count, buffer, skip);
        }
    }
};

template <int CELLS>
__global__ void __launch_bounds__(THREADS) scan_kernel(DeviceStep step, const __grid_constant__ MambaJob job) {
    __shared__ typename ScanBlock<CELLS>::Staged staged;
    let_next_kernel_start();
    ScanBlock<CELLS>{job, staged, step.spans[blockIdx.y]}.run();
}

// A block takes one group of one row.
__global__ void __launch_bounds__(THREADS) gated_norm_kernel(DeviceStep step, const __grid_constant__ MambaJob job) {
    __shared__ float warp_squares[THREADS / 32];
    let_next_kernel_start();
    int row = blockIdx.x, group_quads = job.width / job.shape.groups / 4;
    int first = blockIdx.y * group_quads + threadIdx.x, end = (blockIdx.y + 1) * group_quads;
    const float4 *y = (const float4 *)job.mixed_row(step.rows[row].span, row);
    const float4 *z = (const float4 *)(job.input + (size_t)row * job.input_stride);
    auto gated = [&](int quad) {
        float4 x = __ldcg(y + quad), gate = __ldcg(z + quad);
        return float4{x.x * silu(gate.x), x.y * silu(gate.y), x.z * silu(gate.z), x.w * silu(gate.w)};
    };
    float4 weight = ((const float4 *)job.norm_weight)[min(first, end - 1)];
    wait_for_earlier_kernels();
    float4 x = first < end ? gated(first) : float4{};
    float squares = squares_over_warp(x);
    for (int quad = first + THREADS; quad - (int)threadIdx.x < end; quad += THREADS)
        squares += squares_over_warp(quad < end ? gated(quad) : float4{});
    warp_squares[threadIdx.x / 32] = squares;
    __syncthreads();
    squares = (warp_squares[0] + warp_squares[1]) + (warp_squares[2] + warp_squares[3]);
    float scale = inverse_root(squares / (float)(4 * group_quads) + job.epsilon);
    for (int quad = first; quad < end; quad += THREADS) {
        if (quad != first) x = gated(quad), weight = ((const float4 *)job.norm_weight)[quad];
        float result[4] = {x.x * scale * weight.x, x.y * scale * weight.y, x.z * scale * weight.z,
                           x.w * scale * weight.w};
        operand_store(job.output, row, 4 * quad, result);
    }
}

} // namespace

size_t mamba_journal_bytes(const Workload *workload) {
    return sizeof(float) * workload->delta_layers * RING_POSITIONS * mamba_record_floats(workload->mamba);
}

size_t mamba_scratch_bytes(const Workload *workload) {
    return mamba_mixed_bytes(workload->mamba, workload->max_rows, workload->max_spans);
}

cudaError_t mamba_launch(const Launch *launch, const DeviceStep *step, const Mamba *mamba, void *scratch) {
    MambaShape shape = mamba->shape;
    size_t matrices = mamba->layer * mamba_state_floats(shape);
    MambaJob job = {shape,
                    mamba_width(shape),
                    mamba_channels(shape),
                    mamba_input_width(shape),
                    (int)mamba_mixed_floats(shape),
                    (int)mamba_record_floats(shape),
                    matrices,
                    matrices + mamba_matrix_floats(shape),
                    mamba->layer * RING_POSITIONS * mamba_record_floats(shape),
                    (const float4 *)mamba->convolution->values,
                    mamba->convolution_bias->values,
                    mamba->decay_rate->values,
                    mamba->step_bias->values,
                    mamba->skip->values,
                    mamba->output_norm.weight->values,
                    mamba->output_norm.epsilon,
                    (const float *)mamba->input->data,
                    (float *)scratch,
                    *mamba->output};
    int spans = step->shape.span_count;
    Grid columns = {
        dim3(CEIL_DIV(job.channels + shape.heads, THREADS), CEIL_DIV(step->shape.longest_span, MIX_ROWS), spans),
        THREADS};
    Grid values = {dim3(job.width / VALUES, spans), THREADS},
         groups = {dim3(step->shape.row_count, shape.groups), THREADS};
    cudaError_t status = launch_kernel<convolve_kernel>(launch, columns, *step, job);
    if (!status)
        status = shape.state_size == MAMBA_STATE_SIZE_MAX
                     ? launch_kernel<scan_kernel<MAMBA_STATE_SIZE_MAX>>(launch, values, *step, job)
                     : launch_kernel<scan_kernel<MAMBA_CHANNEL_UNIT>>(launch, values, *step, job);
    return status ? status : launch_kernel<gated_norm_kernel>(launch, groups, *step, job);
}
