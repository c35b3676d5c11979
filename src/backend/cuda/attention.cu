// Attention's launcher, with the kernels before and after the tensor cores' work.
extern "C" {
#include "base/error.h"
}

#include "backend/cuda/attention.h"
#include "backend/cuda/attention_codes.cuh"
#include "backend/cuda/attention_softmax.cuh"

namespace {

constexpr int GROUP_MAX = 64, HEAD_SIZE_MAX = 512;
constexpr int DRAFT_SPAN_ROWS_MAX = TENTATIVE_ROWS_MAX + 1;
constexpr int ALWAYS_SPLIT_ROWS = 32; // a step of so few rows has room for its sums at any depth
constexpr int SPLIT_SPAN_ROWS_MAX = 128;

struct HeadInput {
    const float *rows, *norm_weight;
    int row_width, head_stride;
    float epsilon;
};

struct Inputs {
    HeadInput queries, keys, values;
    const float *frequencies;
    int pair_count;
    bool adjacent_pairs;
    float magnitude;
};

// A value after the norm's weight and the rotation is own * x[dimension] + other * x[partner].
struct Turn {
    float own, other;
    int partner;
};

__device__ __forceinline__ Turn turn_of(const Inputs &inputs, const float *weight, int pair_count, int position,
                                        int dimension) {
    float own_weight = weight ? weight[dimension] : 1;
    if (dimension >= 2 * pair_count) return {own_weight, 0, dimension};

    bool second = inputs.adjacent_pairs ? dimension % 2 : dimension >= pair_count;
    int pair = inputs.adjacent_pairs ? dimension / 2 : dimension - second * pair_count;
    int partner = dimension + (second ? -1 : 1) * (inputs.adjacent_pairs ? 1 : pair_count);
    // Whole turns come off in double: at position 262,144 there are 40,000 of them.
    double turns = (double)((float)position * inputs.frequencies[pair]) * (0.5 / M_PI);
    float sine, cosine;
    sincospif(2 * (float)(turns - rint(turns)), &sine, &cosine);
    return {cosine * inputs.magnitude * own_weight,
            (second ? sine : -sine) * inputs.magnitude * (weight ? weight[partner] : 1), partner};
}

constexpr int PREPARE_WARPS = 4;

// A warp norms and rotates one head of one row, and stores it among the queries or in a page.
template <int CHUNKS>
__global__ void __launch_bounds__(32 * PREPARE_WARPS) prepare_kernel(DeviceStep step, AttentionJob job, Inputs inputs) {
    let_next_kernel_start();
    int row = blockIdx.y, lane = threadIdx.x % 32, head = blockIdx.x * PREPARE_WARPS + threadIdx.x / 32;
    DeviceRow place = step.rows[row];
    int query_heads = job.kv_heads * job.group, position = place.position;
    if (head >= query_heads + (inputs.keys.rows ? 2 * job.kv_heads : 0)) return;

    bool is_query = head < query_heads, is_value = head >= query_heads + job.kv_heads;
    HeadInput input = is_query ? inputs.queries : is_value ? inputs.values : inputs.keys;
    char *tile;
    int line;
    if (is_query) {
        tile = job.queries + (size_t)(head / job.group) * CHUNKS * job.query_lines * LINE_BYTES;
        line = __ldcg(&job.rows[row].query_line) + head % job.group;
    } else {
        head -= query_heads + is_value * job.kv_heads;
        tile = (char *)*page_entry(step.spans[place.span], job.in_window_pages, position) + job.layer_offset +
               (2 * head + is_value) * job.tile_bytes;
        line = position % PAGE_TOKENS;
    }
    Turn turns[CHUNKS][2];
#pragma unroll
    for (int i = 0; i < 2 * CHUNKS; i++)
        turns[i / 2][i % 2] = turn_of(inputs, input.norm_weight, is_value ? 0 : inputs.pair_count,
                                      position + place.rotation_offset, i / 2 * LINE_VALUES + 2 * lane + i % 2);

    wait_for_earlier_kernels();
    const float *x = input.rows + (size_t)row * input.row_width + head * input.head_stride;
    float turned[CHUNKS][2], squares = 0;
#pragma unroll
    for (int chunk = 0; chunk < CHUNKS; chunk++) {
        float2 own = ((const float2 *)x)[chunk * 32 + lane];
        squares = fmaf(own.x, own.x, fmaf(own.y, own.y, squares));
        turned[chunk][0] = fmaf(turns[chunk][0].own, own.x, turns[chunk][0].other * x[turns[chunk][0].partner]);
        turned[chunk][1] = fmaf(turns[chunk][1].own, own.y, turns[chunk][1].other * x[turns[chunk][1].partner]);
    }
    float scale = input.norm_weight ? inverse_root(sum_over_warp(squares) / (CHUNKS * LINE_VALUES) + input.epsilon) : 1;
#pragma unroll
    for (float (&two)[2] : turned) two[0] *= scale, two[1] *= scale;
    if (job.kv_type != KV_F16) turn_head(turned, is_value);
    if (job.kv_type != KV_F16 && !is_query) return store_codes(turned, job.kv_type, tile, line);

    size_t chunk_bytes = is_query ? (size_t)job.query_lines * LINE_BYTES : PAGE_CHUNK_BYTES;
#pragma unroll
    for (int chunk = 0; chunk < CHUNKS; chunk++)
        *(__half2 *)(tile + chunk * chunk_bytes + swizzled_offset(line, 4 * lane)) =
            __floats2half2_rn(turned[chunk][0], turned[chunk][1]);
    if (is_query && lane == 0) job.merged_segments[head / job.group * job.query_lines + line] = 0;
    if (is_query && row == 0 && head == 0 && lane == 0) *job.lists[SPLIT].tickets = *job.lists[CHAINED].tickets = 0;
}

template <int COUNT> struct alignas(4 * COUNT) Floats {
    float at[COUNT];
};

// Merges a row's sums in order, divides by the weights' total and applies the gate. A thread takes WIDTH columns, and
// has BATCH segments in flight.
template <int WIDTH, int BATCH>
__global__ void __launch_bounds__(HEAD_SIZE_MAX / WIDTH)
    finish_kernel(AttentionJob job, const float *gates, Rows output) {
    extern __shared__ float block_columns[];
    let_next_kernel_start();
    int row = blockIdx.y, index = (blockIdx.x * blockDim.x + threadIdx.x) * WIDTH;
    int head = index / job.head_size, column = sum_column(index % job.head_size);
    if (index >= output.width) return;
    RowPlan plan = load_planned(job.rows + row);
    size_t line = (size_t)(head / job.group) * job.sum_lines + plan.sum_line + head % job.group;
    const Weighting *weightings = job.weightings + line;
    const float *sums = job.sums + line * job.head_size + index % job.head_size;

    wait_for_earlier_kernels();
    float gate[WIDTH], total[WIDTH] = {};
#pragma unroll
    for (int i = 0; i < WIDTH; i++)
        gate[i] = gates ? gates[2 * ((size_t)row * output.width + head * job.head_size) + column + sum_column(i)] : 0;
    Weighting merged = {NO_REFERENCE, 0};
    for (int first = 0; first < plan.sum_count; first += BATCH) {
        Weighting weighting[BATCH];
        Floats<WIDTH> sum[BATCH];
#pragma unroll
        for (int i = 0; i < BATCH; i++) {
            bool present = first + i < plan.sum_count;
            size_t offset = (size_t)(first + i) * plan.sum_stride;
            weighting[i] = present ? weightings[offset] : Weighting{NO_REFERENCE, 0};
            sum[i] = present ? *(const Floats<WIDTH> *)(sums + offset * job.head_size) : Floats<WIDTH>{};
        }
#pragma unroll
        for (int i = 0; i < BATCH; i++) {
            if (i % 8 == 0 && first + i >= plan.sum_count) break;
            Merge merge(merged, weighting[i]);
#pragma unroll
            for (int j = 0; j < WIDTH; j++) total[j] = merge.apply(total[j], sum[i].at[j]);
        }
    }
    int places[WIDTH];
#pragma unroll
    for (int i = 0; i < WIDTH; i++) {
        // Adding zero drops the sign of a zero, the only trace that merging an empty segment leaves.
        total[i] = fmaf(total[i], inverse(merged.total), 0);
        places[i] = sum_column(threadIdx.x * WIDTH + i);
    }
    if (job.kv_type != KV_F16) turn_back(total, places, job.head_size, block_columns);
    constexpr int ADJACENT = MIN(WIDTH, 2);
#pragma unroll
    for (int i = 0; i < WIDTH; i += ADJACENT) {
        float result[ADJACENT];
        for (int j = 0; j < ADJACENT; j++) result[j] = total[i + j] * (gates ? logistic(gate[i + j]) : 1);
        operand_store(output, row, head * job.head_size + column + sum_column(i), result);
    }
}

KvType type_of(KvType kv_type, AttentionKind kind) {
    return kind == ATTENTION_GLOBAL ? kv_type : KV_F16;
}

size_t tile_bytes(KvType type, int head_size) {
    return PAGE_TOKENS * kv_vector_bytes(type, head_size);
}

struct Layers {
    int count, kv_heads, head_size;
};

Layers layers_of(const Workload *workload, AttentionKind kind) {
    switch (kind) {
    case ATTENTION_GLOBAL: return {workload->attention_layers, workload->kv_heads, workload->head_size};
    case ATTENTION_WINDOW: return {workload->window.layers, workload->window.kv_heads, workload->window.head_size};
    default: return {workload->drafter.attention_layers, workload->drafter.kv_heads, workload->drafter.head_size};
    }
}

// The most that one tile, or one split span, can meet.
int segment_capacity(const Workload *workload, const Attention *attention) {
    static_assert(SPLIT_SPAN_ROWS_MAX <= TILE_QUERIES_MAX);
    int all = segments_through(workload->max_positions + DRAFT_SPAN_ROWS_MAX);
    if (attention_kind(attention) != ATTENTION_WINDOW) return all;
    return MIN(all, attention->window / SEGMENT_SHORTEST + CEIL_DIV(TILE_QUERIES_MAX, SEGMENT_SHORTEST) + 2);
}

int row_capacity(const Workload *workload, const Attention *attention) {
    return attention->is_drafters ? MIN(workload->max_rows, workload->max_spans * DRAFT_SPAN_ROWS_MAX)
                                  : workload->max_rows;
}

// Without queries a job needs no scratch.
AttentionJob storing_job(const Workload *workload, KvType kv_type, const Attention *attention) {
    AttentionKind kind = attention_kind(attention);
    AttentionJob job = {attention->kv_heads, 0, attention->head_size};
    job.in_window_pages = kind == ATTENTION_WINDOW;
    job.kv_type = type_of(kv_type, kind);
    job.tile_bytes = tile_bytes(job.kv_type, job.head_size);
    job.layer_offset = (kind == ATTENTION_DRAFTER ? attention_page_bytes(workload, kv_type, ATTENTION_GLOBAL) : 0) +
                       (size_t)attention->layer * job.kv_heads * 2 * job.tile_bytes;
    return job;
}

AttentionJob job_for(const Workload *workload, KvType kv_type, const Attention *attention, bool hopper,
                     ScratchParts &parts) {
    AttentionJob job = storing_job(workload, kv_type, attention);
    job.group = attention->query_heads / attention->kv_heads;
    job.score_scale = attention->scale * (float)M_LOG2E;
    int rows = row_capacity(workload, attention), segments = segment_capacity(workload, attention);
    job.query_lines = ROUND_UP(rows * job.group, SWIZZLE_LINES) + workload->max_spans * SWIZZLE_LINES;
    int split_lines = MIN(rows, ALWAYS_SPLIT_ROWS) * job.group * segments;
    job.sum_lines = job.query_lines + split_lines;

    size_t heads = job.kv_heads;
    job.queries = (char *)parts.take<__half>(heads * job.query_lines * job.head_size);
    job.sums = parts.take<float>(heads * job.sum_lines * job.head_size);
    job.weightings = parts.take<Weighting>(heads * job.sum_lines);
    job.merged_segments = parts.take<int>(heads * job.query_lines);
    job.zeros = parts.take<char>(PAGE_CHUNK_BYTES);

    // A model's layers share one plan. A drafter's may differ in what they see, and have one each.
    size_t plans = attention->is_drafters ? workload->drafter.attention_layers : 1;
    size_t plan = attention->is_drafters ? attention->layer : 0;
    job.rows = parts.take<RowPlan>(plans * rows) + plan * rows;
    for (Mode mode : {SPLIT, CHAINED}) {
        int smallest_tile = portable_tile_queries(mode, job.head_size);
        size_t lines = mode == SPLIT ? split_lines : (size_t)job.query_lines * segments;
        size_t items = lines / smallest_tile + (size_t)workload->max_spans * segments;
        job.lists[mode] = {parts.take<Item>(plans * items) + plan * items, parts.take<WorkTotals>(plans) + plan,
                           parts.take<int>(1), hopper ? hopper_tile_queries(mode, job.head_size) : smallest_tile};
    }
    return job;
}

HeadInput head_input(const Rows *rows, int head_stride, Norm norm) {
    if (!rows) return {};
    return {(const float *)rows->data, norm.weight ? norm.weight->values : nullptr, rows->width, head_stride,
            norm.epsilon};
}

cudaError_t launch_prepare(const Launch *launch, const DeviceStep &step, const AttentionJob &job,
                           const Attention *attention) {
    const Rope &rope = attention->rope;
    int query_stride = job.head_size * (attention->gated ? 2 : 1);
    Inputs inputs = {attention->only_stores ? HeadInput{}
                                            : head_input(attention->queries, query_stride, attention->query_norm),
                     head_input(attention->keys, job.head_size, attention->key_norm),
                     head_input(attention->values, job.head_size, attention->value_norm),
                     rope.pair_count ? rope.frequencies->values : nullptr,
                     rope.pair_count,
                     rope.adjacent_pairs,
                     rope.magnitude};
    int heads = (job.group + (attention->keys ? 2 : 0)) * job.kv_heads;
    Grid grid = {dim3(CEIL_DIV(heads, PREPARE_WARPS), step.shape.row_count), 32 * PREPARE_WARPS};
    switch (job.head_size) {
    case 64: return launch_kernel<prepare_kernel<1>>(launch, grid, step, job, inputs);
    case 128: return launch_kernel<prepare_kernel<2>>(launch, grid, step, job, inputs);
    case 256: return launch_kernel<prepare_kernel<4>>(launch, grid, step, job, inputs);
    default: return launch_kernel<prepare_kernel<8>>(launch, grid, step, job, inputs);
    }
}

cudaError_t launch_finish(const Launch *launch, int rows, const AttentionJob &job, const Attention *attention) {
    const float *gates = attention->gated ? (const float *)attention->queries->data + job.head_size : nullptr;
    Rows output = *attention->output;
    bool few = rows <= 8, turns_back = job.kv_type != KV_F16;
    unsigned columns = !few ? HEAD_SIZE_MAX : turns_back ? job.head_size : 64; // of a block
    Grid grid = {dim3(CEIL_DIV(output.width, columns), rows), few ? columns : columns / 4,
                 turns_back ? columns * sizeof(float) : 0};
    return few ? launch_kernel<finish_kernel<1, 32>>(launch, grid, job, gates, output)
               : launch_kernel<finish_kernel<4, 4>>(launch, grid, job, gates, output);
}

} // namespace

bool attention_check(const Workload *workload, const Attention *attention, Error *error) {
    int size = attention->head_size, heads = attention->query_heads, kv_heads = attention->kv_heads;
    if (size != 64 && size != 128 && size != 256 && size != 512)
        return FAIL(error, STATUS_UNSUPPORTED, "attention on the GPU needs heads of size 64, 128, 256 or 512, not %d",
                    size);
    if (2 * attention->rope.pair_count > size)
        return FAIL(error, STATUS_INVALID, "%d rotated pairs do not fit a head of size %d", attention->rope.pair_count,
                    size);
    AttentionKind kind = attention_kind(attention);
    Layers layers = layers_of(workload, kind);
    if (attention->layer >= layers.count || kv_heads != layers.kv_heads || size != layers.head_size ||
        (kind == ATTENTION_WINDOW && attention->window != workload->window.size))
        return FAIL(error, STATUS_INVALID, "attention layer %d, with %d KV heads of size %d, does not fit its pages",
                    attention->layer, kv_heads, size);
    if (attention->only_stores) return true;
    if (kind != ATTENTION_DRAFTER && attention->sees_ahead)
        return FAIL(error, STATUS_UNSUPPORTED, "on the GPU only a drafter's attention may see ahead");
    if (kv_heads < 1 || heads < kv_heads || heads % kv_heads || heads / kv_heads > GROUP_MAX)
        return FAIL(error, STATUS_UNSUPPORTED,
                    "attention on the GPU needs 1 to %d query heads for each KV head, not %d for %d", GROUP_MAX, heads,
                    kv_heads);
    if (!(attention->scale > 0))
        return FAIL(error, STATUS_INVALID, "the attention scale must be positive, not %g", attention->scale);
    return true;
}

size_t attention_page_bytes(const Workload *workload, KvType kv_type, AttentionKind kind) {
    Layers layers = layers_of(workload, kind);
    return (size_t)layers.count * layers.kv_heads * 2 * tile_bytes(type_of(kv_type, kind), layers.head_size);
}

size_t attention_scratch_bytes(const Workload *workload, const Attention *attention) {
    ScratchParts parts = {};
    if (!attention->only_stores) job_for(workload, KV_F16, attention, false, parts);
    return parts.bytes;
}

cudaError_t attention_launch(const Launch *launch, const DeviceStep *step, const Workload *workload, KvType kv_type,
                             const Attention *attention, void *scratch) {
    if (attention->only_stores)
        return launch_prepare(launch, *step, storing_job(workload, kv_type, attention), attention);
    if (step->shape.row_count > row_capacity(workload, attention)) return cudaErrorInvalidValue;

    bool hopper = launch->hopper;
    ScratchParts parts = {scratch};
    AttentionJob job = job_for(workload, kv_type, attention, hopper, parts);
    auto launch_items = hopper ? attention_hopper_launch : attention_portable_launch;
    int longest_split = MAX(ALWAYS_SPLIT_ROWS, hopper ? SPLIT_SPAN_ROWS_MAX : 0);

    bool plans = (attention->layer == 0 && attention->keys) || attention->is_drafters;
    cudaError_t status = plans ? attention_plan_launch(launch, *step, attention, job, longest_split) : cudaSuccess;
    if (!status) status = launch_prepare(launch, *step, job, attention);
    if (!status && step->shape.shortest_span <= longest_split) status = launch_items(launch, job, SPLIT);
    if (!status && step->shape.row_count > ALWAYS_SPLIT_ROWS) status = launch_items(launch, job, CHAINED);
    return status ? status : launch_finish(launch, step->shape.row_count, job, attention);
}
