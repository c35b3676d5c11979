// The delta rule's launcher, and the one kernel that serves short spans.
extern "C" {
#include "base/error.h"
}

#include "backend/cuda/deltanet/delta_math.cuh"
#include "backend/cuda/deltanet/delta_rule.h"

namespace {

constexpr int WARPS = 8, THREADS = 32 * WARPS, THREAD_ROWS = HEAD / (4 * WARPS);

constexpr int BATCH = WARPS; // rows in shared memory at a time

// What a warp fetches and prepares; two warps take each part, on alternate rows.
enum Part { QUERY, KEY, VALUE, GATES, PART_COUNT };

// Small enough to fit beside a matmul's block.
struct Staged {
    float4 raw[HISTORY + BATCH][GATES][HEAD_QUADS];
    float4 mixed[BATCH][GATES][HEAD_QUADS]; // results replace the values
    float2 gates[BATCH];
    bool last_reader;
};

// Sums each of four rows over its shares, in the usual order. A lane gets that of row lane / 4 % 4.
__device__ __forceinline__ float sum_four_over_shares(const float (&own)[4]) {
    auto trade = [](float first, float second, int distance) {
        bool keeps_second = threadIdx.x & distance;
        return (keeps_second ? second : first) + __shfl_xor_sync(ALL_LANES, keeps_second ? first : second, distance);
    };
    float sum = trade(trade(own[0], own[1], 4), trade(own[2], own[3], 4), 8);
    return sum + __shfl_xor_sync(ALL_LANES, sum, 16);
}

// A block takes one value head of one span. It fetches its state, and folds in the unfolded rows, while the kernel
// before it still runs.
struct Block {
    const DeltaJob &job;
    Staged &staged;
    DeviceSpan span;
    int lane = threadIdx.x % 32, warp = warp_index(), part = warp % PART_COUNT, parity = warp / PART_COUNT;
    int key_head = blockIdx.y, head = job.value_head(key_head, blockIdx.x);
    int qkv_head = part < VALUE ? part * job.key_heads + key_head : 2 * job.key_heads + head;
    int quad = qkv_head * HEAD_QUADS + lane;
    int first_value = warp * 4 * THREAD_ROWS + lane % 4;
    int firm_rows = span.row_count - span.tentative_count;
    bool keeps_history = part < GATES && parity == 0;
    Share state[THREAD_ROWS];

    __device__ __forceinline__ float4 *state_row(int i) const {
        return job.matrix(span, head) + (first_value + 4 * i) * HEAD_QUADS;
    }

    __device__ __forceinline__ void load_state() {
        bool continues = span.first_position > 0;
        for (int t = 0; t < HISTORY && keeps_history; t++)
            start_copy(&staged.raw[t][part][lane], job.history(span) + job.at(t, 0) + quad, continues);
#pragma unroll
        for (int i = 0; i < THREAD_ROWS; i++) state[i] = continues ? Share::load(state_row(i)) : Share{};
        // Constants are read when they are used, for want of registers.
        prefetch(job.convolution + 4 * quad);
        prefetch(job.decay_rate + head);
        prefetch(job.decay_bias + head);
        if (job.norm_weight) prefetch(job.norm_weight + lane);
        finish_copies();
    }

    // A key head's history is read by several blocks, so the last to have read it writes it.
    __device__ __forceinline__ void store_state(int firm_staged) const {
#pragma unroll
        for (int i = 0; i < THREAD_ROWS; i++) state[i].store(state_row(i));
        if (keeps_history && (part == VALUE || staged.last_reader))
            for (int t = 0; t < HISTORY; t++)
                job.history(span)[job.at(t, 0) + quad] = staged.raw[firm_staged + t][part][lane];
    }

    __device__ __forceinline__ void stage(int first, int count) {
        for (int t = parity; t < count && part < GATES; t += 2) {
            const float4 *row =
                first < 0 ? job.journal_row(span, first + t) : job.qkv + job.at(span.first_row + first + t, 0);
            start_copy(&staged.raw[HISTORY + t][part][lane], row + quad);
        }
        bool has_gates = warp == GATES && lane < count;
        float2 raw_gates = has_gates ? job.raw_gates(span, first + lane, head) : float2{};
        float decay_rate = job.decay_rate[head], decay_bias = job.decay_bias[head];
        Mixer mixer(job, qkv_head, lane);
        finish_copies();

        if (has_gates) staged.gates[lane] = gates_of(raw_gates, decay_rate, decay_bias);
        if (has_gates && first + lane >= firm_rows) job.journal_gates(span, first + lane)[head] = raw_gates;
        for (int t = parity; t < count && part < GATES; t += 2) {
            float4 raw = staged.raw[t + HISTORY][part][lane];
            float4 mixed =
                mixer.mix(staged.raw[t][part][lane], staged.raw[t + 1][part][lane], staged.raw[t + 2][part][lane], raw);
            staged.mixed[t][part][lane] = part == VALUE ? mixed : mixer.normed(mixed);
            if (first + t >= firm_rows && (part == VALUE || blockIdx.x == 0))
                job.journal_row(span, first + t)[quad] = raw;
        }
    }

    __device__ __forceinline__ void advance(int t) {
        Share key = Share::load(staged.mixed[t][KEY]);
        float *values = (float *)staged.mixed[t][VALUE] + first_value, dots[THREAD_ROWS];
#pragma unroll
        for (int i = 0; i < THREAD_ROWS; i++) dots[i] = sum_over_shares(state[i].dot(key));
#pragma unroll
        for (int i = 0; i < THREAD_ROWS; i++) state[i].update(key, dots[i], values[4 * i], staged.gates[t]);
        Share query = Share::load(staged.mixed[t][QUERY]);
#pragma unroll
        for (int i = 0; i < THREAD_ROWS; i++) dots[i] = state[i].dot(query);
        float result = sum_four_over_shares(dots);
        __syncwarp();
        if (lane < 16) values[lane / 4 * 4] = result;
    }

    __device__ __forceinline__ void run_batch(int first, int count) {
        unsigned *readers = job.history_readers + blockIdx.z * job.key_heads + key_head;
        bool counts_readers = first == 0 && threadIdx.x == THREADS - 1, outputs = first >= 0 && warp < count;
        unsigned earlier_readers = counts_readers ? atomicInc(readers, gridDim.x - 1) : 0;
        int row = span.first_row + first + warp;
        float4 z = outputs ? job.z[((size_t)row * job.value_heads + head) * HEAD_QUADS + lane] : float4{};
        stage(first, count);
        if (counts_readers) staged.last_reader = earlier_readers == gridDim.x - 1;
        __syncthreads();

        for (int t = 0; t < count; t++) {
            advance(t);
            if (first + t + 1 == firm_rows) store_state(t + 1);
        }
        float4 norm_weight = load_norm_weight(job);
        for (int t = 0; t < HISTORY && keeps_history; t++)
            staged.raw[t][part][lane] = staged.raw[count + t][part][lane];
        __syncthreads();
        if (outputs) store_output(job, row, head, staged.mixed[warp][VALUE][lane], norm_weight, z);
    }

    __device__ __forceinline__ void run() {
        load_state();
        for (int first = -span.unfolded_count, count; first < span.row_count; first += count) {
            if (first == 0) wait_for_earlier_kernels();
            count = min(BATCH, (first < 0 ? 0 : span.row_count) - first);
            run_batch(first, count);
        }
    }
};

__global__ void __launch_bounds__(THREADS, 2) short_span_kernel(DeviceStep step, const __grid_constant__ DeltaJob job) {
    __shared__ Staged staged;
    let_next_kernel_start();
    Block block = {job, staged, step.spans[blockIdx.z]};
    if (block.span.row_count > SHORT_SPAN_ROWS) return wait_for_earlier_kernels();
    block.run();
}

DeltaJob heads_of(const Workload *workload) {
    return {workload->delta_key_heads, workload->delta_value_heads};
}

DeltaJob job_for(const Workload *workload, ScratchParts &parts) {
    DeltaJob job = heads_of(workload);
    job.history_readers = parts.take<unsigned>((size_t)workload->max_spans * job.key_heads);
    job.results = parts.take<float4>((size_t)workload->max_rows * job.value_heads * HEAD_QUADS);
    return job;
}

} // namespace

size_t delta_rule_state_bytes(const Workload *workload) {
    return workload->delta_layers * heads_of(workload).state_quads() * sizeof(float4);
}

size_t delta_rule_journal_bytes(const Workload *workload) {
    return workload->delta_layers * heads_of(workload).journal_row_quads() * RING_POSITIONS * sizeof(float4);
}

size_t delta_rule_scratch_bytes(const Workload *workload) {
    ScratchParts parts = {};
    job_for(workload, parts);
    return parts.bytes;
}

cudaError_t delta_rule_launch(const Launch *launch, const DeviceStep *step, const Workload *workload,
                              const DeltaRule *rule, void *scratch) {
    ScratchParts parts = {scratch};
    DeltaJob job = job_for(workload, parts);
    job.ratio = job.value_heads / job.key_heads;
    job.key_head_stride = rule->tiled_heads ? 1 : job.ratio;
    job.member_stride = rule->tiled_heads ? job.key_heads : 1;
    job.layer = rule->layer;
    job.convolution = (const float4 *)rule->convolution->values;
    job.norm_weight = rule->output_norm.weight ? (const float4 *)rule->output_norm.weight->values : nullptr;
    job.epsilon = rule->output_norm.epsilon;
    job.gates_by_sigmoid = rule->gates_by_sigmoid;
    job.decay_rate = rule->decay_rate->values;
    job.decay_bias = rule->decay_bias->values;
    job.qkv = (const float4 *)rule->qkv->data;
    job.z = (const float4 *)rule->z->data;
    job.a = (const float *)rule->a->data;
    job.b = (const float *)rule->b->data;
    job.output = *rule->output;

    cudaError_t status = cudaSuccess;
    if (step->shape.shortest_span <= SHORT_SPAN_ROWS) {
        Grid grid = {dim3(job.ratio, job.key_heads, step->shape.span_count), THREADS};
        status = launch_kernel<short_span_kernel>(launch, grid, *step, job);
    }
    if (!status && step->shape.longest_span > SHORT_SPAN_ROWS) status = delta_long_spans_launch(launch, *step, job);
    return status;
}
