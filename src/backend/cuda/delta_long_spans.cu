// The delta rule over long spans. Only the recurrence goes row by row, so what comes before and after it has kernels
// of its own, and the recurrence is spread over the whole GPU by the rows of the state.
#include "backend/cuda/delta_math.cuh"

namespace {

constexpr int WARPS = 4, THREADS = 32 * WARPS;
constexpr int MIX_ROWS = 8;
static_assert(MIX_ROWS <= SHORT_SPAN_ROWS, "a run of rows may meet a long span only with its first or last row");

__device__ __forceinline__ void mix_rows(const DeltaJob &job, const DeviceSpan &span, const Mixer &mixer, int head,
                                         int run_start) {
    if (span.row_count <= SHORT_SPAN_ROWS) return;
    int lane = threadIdx.x % 32, first = max(run_start, span.first_row);
    int count = min(run_start + MIX_ROWS, span.first_row + span.row_count) - first;
    float4 raw[HISTORY + MIX_ROWS];
#pragma unroll
    for (int t = 0; t < HISTORY + MIX_ROWS; t++) {
        int row = first + min(t - HISTORY, count - 1);
        bool in_span = t >= HISTORY || row >= span.first_row;
        const float4 *from =
            in_span ? job.qkv + job.at(row, head) : job.history(span) + job.at(row - span.first_row + HISTORY, head);
        raw[t] = in_span || span.first_position > 0 ? from[lane] : float4{};
    }
#pragma unroll
    for (int t = 0; t < MIX_ROWS; t++)
        if (t < count)
            job.mixed[job.at(first + t, head) + lane] = mixer.mix(raw[t], raw[t + 1], raw[t + 2], raw[t + 3]);

    int value_head = head - 2 * job.key_heads, index = (first + lane) * job.value_heads + value_head;
    if (value_head >= 0 && lane < count)
        job.gates[index] = gates_of(job.a[index], job.b[index], job.decay_rate[value_head], job.decay_bias[value_head]);
}

// A warp takes one head of qkv over a run of the step's rows. The recurrence may not start early: its few blocks would
// crowd onto the multiprocessors that finish first.
__global__ void __launch_bounds__(THREADS) mix_kernel(DeviceStep step, DeltaJob job) {
    int head = blockIdx.x * WARPS + threadIdx.x / 32, run_start = blockIdx.y * MIX_ROWS;
    if (head >= job.row_heads()) return;
    int first_span = step.rows[run_start].span;
    int last_span = step.rows[min(run_start + MIX_ROWS, step.shape.row_count) - 1].span;
    Mixer mixer(job, head);
    wait_for_earlier_kernels();
    for (int span = first_span; span <= last_span; span += max(last_span - first_span, 1))
        mix_rows(job, step.spans[span], mixer, head, run_start);
}

constexpr int STAGE_ROWS = 16, BLOCK_VALUES = 4 * WARPS;

// A block takes BLOCK_VALUES rows of the matrices of HEADS value heads, which share one key head. A thread so uses
// each key and query that it reads HEADS times.
template <int HEADS> struct Recurrence {
    struct alignas(16) PerHead {
        float at[4];
    };

    struct Stage {
        float4 queries[STAGE_ROWS][HEAD_QUADS];
        float4 keys[STAGE_ROWS + 1][HEAD_QUADS]; // the loop reads one ahead
        float values[STAGE_ROWS][HEADS][BLOCK_VALUES];
        alignas(16) float2 gates[STAGE_ROWS][4];
    };

    struct Shared {
        Stage stages[2];
        PerHead result_shares[WARPS][1 + STAGE_ROWS][32 + 4]; // from index 1, since the loop writes one behind
    };

    const DeltaJob &job;
    Shared &shared;
    int key_head, first_member, first_value;
    int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    Share state[HEADS];

    __device__ __forceinline__ int head(int i) const {
        return job.value_head(key_head, first_member + i);
    }

    __device__ __forceinline__ float *values(int row, int i) const {
        return (float *)(job.mixed + job.at(row, 2 * job.key_heads + head(i))) + first_value;
    }

    __device__ __forceinline__ void fetch(Stage &stage, int row, int count) {
#pragma unroll
        for (int first = 0; first < STAGE_ROWS; first += WARPS) {
            int t = first + warp;
            const float4 *query = job.mixed + job.at(row + min(t, count - 1), key_head) + lane;
            start_copy(&stage.queries[t][lane], query);
            start_copy(&stage.keys[t][lane], query + job.key_heads * HEAD_QUADS);
        }
        int t = threadIdx.x / 8, piece = threadIdx.x % 4;
        if (t >= count) return;
        if (threadIdx.x & 4) {
#pragma unroll
            for (int i = 0; i < HEADS; i++) start_copy(&stage.values[t][i][4 * piece], values(row + t, i) + 4 * piece);
        } else if (piece < HEADS) {
            asm volatile("cp.async.ca.shared.global [%0], [%1], 8;" ::"r"(shared_offset(&stage.gates[t][piece])),
                         "l"(job.gates + (size_t)(row + t) * job.value_heads + head(piece))
                         : "memory");
        }
    }

    __device__ __forceinline__ PerHead dots(const Share &vector) const {
        PerHead result = {};
#pragma unroll
        for (int i = 0; i < HEADS; i++) result.at[i] = state[i].dot(vector);
        return result;
    }

    // Each row's result is computed one row late, while the shuffles that the next update waits for are under way.
    __device__ __forceinline__ void recur(const Stage &stage, int count) {
        Share key = Share::load(stage.keys[0]), query = {};
#pragma unroll 2
        for (int t = 0; t < count; t++) {
            PerHead recalled = dots(key);
#pragma unroll
            for (int i = 0; i < HEADS; i++) recalled.at[i] = sum_over_shares(recalled.at[i]);
            PerHead results = dots(query);
            Share next_key = Share::load(stage.keys[t + 1]);
            query = Share::load(stage.queries[t]);
#pragma unroll
            for (int i = 0; i < HEADS; i++)
                state[i].update(key, recalled.at[i], stage.values[t][i][4 * warp + lane % 4], stage.gates[t][i]);
            shared.result_shares[warp][t][lane] = results;
            key = next_key;
        }
        shared.result_shares[warp][count][lane] = dots(query);
    }

    __device__ __forceinline__ void store_results(int row, int count) {
        __syncwarp();
#pragma unroll
        for (int first = 0; first < STAGE_ROWS; first += 8) {
            int t = first + lane / 4;
            if (t >= count) break;
            float shares[HEADS][8];
#pragma unroll
            for (int share = 0; share < 8; share++) {
                PerHead loaded = shared.result_shares[warp][1 + t][4 * share + lane % 4];
#pragma unroll
                for (int i = 0; i < HEADS; i++) shares[i][share] = loaded.at[i];
            }
#pragma unroll
            for (int i = 0; i < HEADS; i++) values(row + t, i)[4 * warp + lane % 4] = sum_of_shares(shares[i]);
        }
    }

    __device__ __forceinline__ void run(const DeviceSpan &span) {
        int state_row = (first_value + 4 * warp + lane % 4) * HEAD_QUADS, end = span.first_row + span.row_count;
        fetch(shared.stages[0], span.first_row, STAGE_ROWS);
#pragma unroll
        for (int i = 0; i < HEADS; i++)
            state[i] = span.first_position > 0 ? Share::load(job.matrix(span, head(i)) + state_row) : Share{};
        for (int row = span.first_row, stage = 0; row < end; row += STAGE_ROWS, stage ^= 1) {
            int count = min(STAGE_ROWS, end - row), next = row + STAGE_ROWS;
            finish_copies();
            if (next < end) fetch(shared.stages[stage ^ 1], next, end - next);
            recur(shared.stages[stage], count);
            store_results(row, count);
        }
#pragma unroll
        for (int i = 0; i < HEADS; i++) state[i].store(job.matrix(span, head(i)) + state_row);
    }
};

template <int HEADS>
__global__ void __launch_bounds__(THREADS) recurrence_kernel(DeviceStep step, const __grid_constant__ DeltaJob job) {
    extern __shared__ __align__(16) char recurrence_shared[];
    DeviceSpan span = step.spans[blockIdx.z];
    wait_for_earlier_kernels();
    if (span.row_count <= SHORT_SPAN_ROWS) return;
    int first_head = blockIdx.y * HEADS;
    Recurrence<HEADS>{job, *(typename Recurrence<HEADS>::Shared *)recurrence_shared, first_head / job.ratio,
                      first_head % job.ratio, (int)blockIdx.x * BLOCK_VALUES}
        .run(span);
}

// A warp takes one value head of one row. A span's last rows also become its history.
__global__ void __launch_bounds__(THREADS) output_kernel(DeviceStep step, DeltaJob job) {
    let_next_kernel_start();
    int lane = threadIdx.x % 32, head = blockIdx.x * WARPS + threadIdx.x / 32, row = blockIdx.y;
    DeviceSpan span = step.spans[step.rows[row].span];
    wait_for_earlier_kernels();
    if (head >= job.value_heads) return;
    float4 result = job.mixed[job.at(row, 2 * job.key_heads + head) + lane];
    float4 z = job.z[((size_t)row * job.value_heads + head) * HEAD_QUADS + lane];
    if (span.row_count <= SHORT_SPAN_ROWS) return;
    store_output(job, row, head, result, load_norm_weight(job), z);

    int age = row - (span.first_row + span.row_count - HISTORY);
    for (int i = head; i < job.row_heads() && age >= 0; i += job.value_heads)
        job.history(span)[job.at(age, i) + lane] = job.qkv[job.at(row, i) + lane];
}

template <int HEADS> cudaError_t launch_recurrence(const Launch *launch, const DeviceStep &step, const DeltaJob &job) {
    Grid grid = {dim3(HEAD / BLOCK_VALUES, job.value_heads / HEADS, step.shape.span_count), THREADS,
                 sizeof(typename Recurrence<HEADS>::Shared)};
    return launch_kernel<recurrence_kernel<HEADS>>(launch, grid, step, job);
}

} // namespace

cudaError_t delta_long_spans_launch(const Launch *launch, const DeviceStep &step, const DeltaJob &job) {
    int rows = step.shape.row_count, ratio = job.ratio;
    Grid mix_grid = {dim3(CEIL_DIV(job.row_heads(), WARPS), CEIL_DIV(rows, MIX_ROWS)), THREADS};
    Grid output_grid = {dim3(CEIL_DIV(job.value_heads, WARPS), rows), THREADS};
    auto recurrence = ratio % 4 == 0   ? launch_recurrence<4>
                      : ratio % 3 == 0 ? launch_recurrence<3>
                      : ratio % 2 == 0 ? launch_recurrence<2>
                                       : launch_recurrence<1>;
    cudaError_t status = launch_kernel<mix_kernel>(launch, mix_grid, step, job);
    if (!status) status = recurrence(launch, step, job);
    return status ? status : launch_kernel<output_kernel>(launch, output_grid, step, job);
}
