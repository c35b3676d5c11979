// The delta rule's launcher, and the one kernel that serves short spans.
extern "C" {
#include "base/error.h"
}

#include "backend/cuda/delta_math.cuh"
#include "backend/cuda/delta_rule.h"

namespace {

constexpr int WARPS = 8, THREADS = 32 * WARPS, THREAD_ROWS = HEAD / (4 * WARPS);
constexpr int BATCH = 8; // rows in shared memory at a time

// What a warp fetches and prepares; two warps take each part, on alternate rows.
enum Part { QUERY, KEY, VALUE, GATES, PART_COUNT };

struct Staged {
    float4 raw[HISTORY + BATCH][GATES][HEAD_QUADS];
    float4 mixed[BATCH][GATES][HEAD_QUADS];
    float4 z[BATCH][HEAD_QUADS];
    float results[BATCH][HEAD];
    float2 gates[BATCH];
    Mixer mixers[GATES][32];
    float4 norm_weight[HEAD_QUADS];
    bool last_reader;
};

__device__ __forceinline__ void recur(Share (&state)[THREAD_ROWS], Staged &staged, int count, int first_value) {
    for (int t = 0; t < count; t++) {
        Share key = Share::load(staged.mixed[t][KEY]);
        const float *values = (const float *)staged.mixed[t][VALUE] + first_value;
        float dots[THREAD_ROWS];
#pragma unroll
        for (int i = 0; i < THREAD_ROWS; i++) dots[i] = sum_over_shares(state[i].dot(key));
#pragma unroll
        for (int i = 0; i < THREAD_ROWS; i++) state[i].update(key, dots[i], values[4 * i], staged.gates[t]);
        Share query = Share::load(staged.mixed[t][QUERY]);
#pragma unroll
        for (int i = 0; i < THREAD_ROWS; i++) dots[i] = sum_over_shares(state[i].dot(query));
#pragma unroll
        for (int i = 0; i < THREAD_ROWS; i++)
            if (threadIdx.x % 32 < 4) staged.results[t][first_value + 4 * i] = dots[i];
    }
}

// A block takes one value head of one span. It fetches its state while the kernel before it still runs.
__global__ void __launch_bounds__(THREADS, 2) short_span_kernel(DeviceStep step, DeltaJob job) {
    __shared__ Staged staged;
    let_next_kernel_start();
    DeviceSpan span = step.spans[blockIdx.z];
    if (span.row_count > SHORT_SPAN_ROWS) return wait_for_earlier_kernels();

    int lane = threadIdx.x % 32, warp = threadIdx.x / 32, part = warp % PART_COUNT, parity = warp / PART_COUNT;
    int key_head = blockIdx.y, head = job.value_head(key_head, blockIdx.x);
    int qkv_head = part < VALUE ? part * job.key_heads + key_head : 2 * job.key_heads + head;
    bool continues = span.first_position > 0, keeps_history = part < GATES && parity == 0;
    float4 *history = job.history(span) + lane, *matrix = job.matrix(span, head);
    for (int t = 0; t < HISTORY && keeps_history; t++)
        start_copy(&staged.raw[t][part][lane], history + job.at(t, qkv_head), continues);
    int first_value = warp * 4 * THREAD_ROWS + lane % 4;
    Share state[THREAD_ROWS];
#pragma unroll
    for (int i = 0; i < THREAD_ROWS; i++)
        state[i] = continues ? Share::load(matrix + (first_value + 4 * i) * HEAD_QUADS) : Share{};
    if (keeps_history) staged.mixers[part][lane] = Mixer(job, qkv_head);
    if (warp == GATES) staged.norm_weight[lane] = load_norm_weight(job);
    float decay_rate = job.decay_rate[head], decay_bias = job.decay_bias[head];

    wait_for_earlier_kernels();
    unsigned earlier_readers = 0;
    for (int first = 0; first < span.row_count; first += BATCH) {
        int count = min(BATCH, span.row_count - first), row = span.first_row + first;
        for (int t = parity; t < count; t += 2) {
            if (part < GATES)
                start_copy(&staged.raw[HISTORY + t][part][lane], job.qkv + job.at(row + t, qkv_head) + lane);
            else
                start_copy(&staged.z[t][lane],
                           job.z + ((size_t)(row + t) * job.value_heads + head) * HEAD_QUADS + lane);
        }
        bool has_gates = warp == GATES && lane < count;
        int gate_index = (row + lane) * job.value_heads + head;
        float a = has_gates ? job.a[gate_index] : 0, b = has_gates ? job.b[gate_index] : 0;
        finish_copies();

        // A key head's history is read by several blocks, so the last to have read it writes it.
        if (first == 0 && threadIdx.x == THREADS - 1)
            earlier_readers = atomicInc(job.history_readers + blockIdx.z * job.key_heads + key_head, gridDim.x - 1);
        if (has_gates) staged.gates[lane] = gates_of(a, b, decay_rate, decay_bias);
        for (int t = parity; t < count && part < GATES; t += 2)
            staged.mixed[t][part][lane] =
                staged.mixers[part][lane].mix(staged.raw[t][part][lane], staged.raw[t + 1][part][lane],
                                              staged.raw[t + 2][part][lane], staged.raw[t + 3][part][lane]);
        __syncthreads();

        for (int t = 0; t < HISTORY && keeps_history; t++)
            staged.raw[t][part][lane] = staged.raw[count + t][part][lane];
        recur(state, staged, count, first_value);
        if (threadIdx.x == THREADS - 1) staged.last_reader = earlier_readers == gridDim.x - 1;
        __syncthreads();

        if (warp < count)
            store_output(job, row + warp, head, ((float4 *)staged.results[warp])[lane], staged.norm_weight[lane],
                         staged.z[warp][lane]);
        if (first + BATCH < span.row_count) __syncthreads();
    }
#pragma unroll
    for (int i = 0; i < THREAD_ROWS; i++) state[i].store(matrix + (first_value + 4 * i) * HEAD_QUADS);
    if (keeps_history && (part == VALUE || staged.last_reader))
        for (int t = 0; t < HISTORY; t++) history[job.at(t, qkv_head)] = staged.raw[t][part][lane];
}

size_t layer_bytes(const Workload *workload) {
    size_t row_heads = 2 * workload->delta_key_heads + workload->delta_value_heads;
    return (workload->delta_value_heads * HEAD + HISTORY * row_heads) * HEAD * sizeof(float);
}

DeltaJob job_for(const Workload *workload, ScratchParts &parts) {
    DeltaJob job = {workload->delta_key_heads, workload->delta_value_heads};
    job.history_readers = parts.take<unsigned>((size_t)workload->max_spans * job.key_heads);
    job.mixed = parts.take<float4>((size_t)workload->max_rows * job.row_heads() * HEAD_QUADS);
    job.gates = parts.take<float2>((size_t)workload->max_rows * job.value_heads);
    return job;
}

} // namespace

bool delta_rule_check(const DeltaRule *rule, Error *error) {
    if (rule->key_heads < 1 || rule->value_heads < rule->key_heads || rule->value_heads % rule->key_heads)
        return FAIL(error, STATUS_UNSUPPORTED, "the delta rule's %d value heads are no multiple of its %d key heads",
                    rule->value_heads, rule->key_heads);
    return true;
}

size_t delta_rule_state_bytes(const Workload *workload) {
    return workload->delta_layers * layer_bytes(workload);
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
    job.layer_offset = rule->layer * layer_bytes(workload);
    job.convolution = (const float4 *)rule->convolution->values;
    job.norm_weight = rule->output_norm.weight ? (const float4 *)rule->output_norm.weight->values : nullptr;
    job.epsilon = rule->output_norm.epsilon;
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
