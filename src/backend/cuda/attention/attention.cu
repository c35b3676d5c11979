// Attention's launcher, with the kernels before and after the tensor cores' work.
extern "C" {
#include "backend/program/side_state.h"
#include "base/error.h"
}

#include "backend/cuda/attention/attention.h"
#include "backend/cuda/attention/codes.cuh"
#include "backend/cuda/attention/rotation.cuh"
#include "backend/cuda/attention/softmax.cuh"
#include "backend/cuda/barrier.cuh"

#include <numeric>

namespace {

constexpr int GROUP_MAX = 64, HEAD_SIZE_MAX = 512;
constexpr int DRAFT_SPAN_ROWS_MAX = TENTATIVE_ROWS_MAX + 1;
constexpr int ALWAYS_SPLIT_ROWS = 32; // a step of so few rows has room for its sums at any depth
constexpr int SPLIT_SPAN_ROWS_MAX = 128;

constexpr int PREPARE_WARPS = 4, SHARED_SINES_ROWS = 256;
constexpr size_t PREFETCHED_BYTES_MAX = 6 * MIB;

template <int CHUNKS>
__device__ __forceinline__ void norm_and_rotate(HeadShare<CHUNKS> &result, const float *x,
                                                const Rotation (&rotations)[CHUNKS][2], const HeadInput &input) {
    float squares = 0;
#pragma unroll
    for (int chunk = 0; chunk < CHUNKS; chunk++) {
        float2 own = ((const float2 *)x)[chunk * 32 + threadIdx.x % 32];
        squares = fmaf(own.x, own.x, fmaf(own.y, own.y, squares));
        result[chunk][0] =
            fmaf(rotations[chunk][0].own, own.x, rotations[chunk][0].other * x[rotations[chunk][0].partner]);
        result[chunk][1] =
            fmaf(rotations[chunk][1].own, own.y, rotations[chunk][1].other * x[rotations[chunk][1].partner]);
    }
    float scale = input.norm_weight ? inverse_root(sum_over_warp(squares) / (CHUNKS * LINE_VALUES) + input.epsilon) : 1;
#pragma unroll
    for (float (&two)[2] : result) two[0] *= scale, two[1] *= scale;
}

template <int CHUNKS>
__device__ __forceinline__ void store_halves(const HeadShare<CHUNKS> &x, char *tile, size_t chunk_bytes, int line) {
#pragma unroll
    for (int chunk = 0; chunk < CHUNKS; chunk++)
        *(__half2 *)(tile + chunk * chunk_bytes + swizzled_offset(line, threadIdx.x % 32 * 4)) =
            __floats2half2_rn(x[chunk][0], x[chunk][1]);
}

// At small depths a few multiprocessors read all the keys, and would wait for memory more than they read. So the first
// row's warps ask L2 for them while the kernel before still runs.
__device__ __forceinline__ void prefetch_pages(const DeviceSpan &span, const AttentionJob &job) {
    int tiles = 2 * job.kv_heads, pages = span.first_position / PAGE_TOKENS + 1;
    if ((size_t)pages * tiles * job.tile_bytes > PREFETCHED_BYTES_MAX) return;
    int warps = gridDim.x * PREPARE_WARPS, warp = blockIdx.x * PREPARE_WARPS + threadIdx.x / 32;
    for (int tile = warp + threadIdx.x % 32 * warps; tile < pages * tiles; tile += 32 * warps)
        prefetch_to_l2((const char *)span.pages[tile / tiles] + job.layer_offset + tile % tiles * job.tile_bytes,
                       job.tile_bytes);
}

// A warp norms and rotates `warp_heads` heads of one row, and stores them among the queries or in a page. That count
// divides the KV heads.
template <int CHUNKS>
__global__ void __launch_bounds__(32 * PREPARE_WARPS)
    prepare_kernel(DeviceStep step, AttentionJob job, Inputs inputs, int warp_heads, bool prefetches) {
    let_next_kernel_start();
    int row = blockIdx.y, lane = threadIdx.x % 32, head = (blockIdx.x * PREPARE_WARPS + threadIdx.x / 32) * warp_heads;
    DeviceRow place = step.rows[row];
    int query_heads = job.kv_heads * job.group, position = place.position;
    if (prefetches && row == 0) prefetch_pages(step.spans[0], job);
    if (head >= query_heads + (inputs.keys.rows ? 2 * job.kv_heads : 0)) return;

    bool is_query = head < query_heads, is_value = head >= query_heads + job.kv_heads;
    HeadInput input = is_query ? inputs.queries : is_value ? inputs.values : inputs.keys;
    char *page = is_query ? nullptr : (char *)*page_entry(step.spans[place.span], job.in_window_pages, position);
    int first_line = is_query ? row_plan(job, row).query_line : position % PAGE_TOKENS;
    if (!is_query) head -= query_heads + is_value * job.kv_heads;
    Rotation rotations[CHUNKS][2];
#pragma unroll
    for (int i = 0; i < 2 * CHUNKS; i++)
        rotations[i / 2][i % 2] = rotation_of(inputs, input.norm_weight, is_value ? 0 : inputs.pair_count, place,
                                              i / 2 * LINE_VALUES + 2 * lane + i % 2);

    wait_for_earlier_kernels();
    if (is_query && row == 0 && head == 0 && lane == 0) *job.lists[SPLIT].tickets = *job.lists[CHAINED].tickets = 0;
#pragma unroll 1
    for (int end = head + warp_heads; head < end; head++) {
        HeadShare<CHUNKS> x;
        norm_and_rotate(x, input.rows + (size_t)row * input.row_width + head * input.head_stride, rotations, input);
        if (job.kv_type != KV_F16) rotate_head(x, is_value);
        if (is_query) {
            size_t kv_head = head / job.group, chunk_bytes = (size_t)job.query_lines * LINE_BYTES;
            int line = first_line + head % job.group;
            store_halves(x, job.queries + kv_head * CHUNKS * chunk_bytes, chunk_bytes, line);
            if (lane == 0) job.merged_segments[kv_head * job.query_lines + line] = 0;
            continue;
        }
        char *tile = page + job.layer_offset + (2 * head + is_value) * job.tile_bytes;
        if (job.kv_type == KV_F16)
            store_halves(x, tile, PAGE_CHUNK_BYTES, first_line);
        else
            store_codes(x, job.kv_type, tile, first_line);
    }
}

// What the segments have left for one head of one row.
struct Segments {
    const Weighting *weightings;
    const float *sums; // from the thread's first column
    int count, stride; // in lines
    int head_size;
};

// Merges four columns in order, and returns the weights' total.
__device__ __forceinline__ float merge_columns(const Segments &segments, float (&totals)[4]) {
    constexpr int BATCH = 4; // in flight
    Weighting merged = {NO_REFERENCE, 0};
    for (int first = 0; first < segments.count; first += BATCH) {
        Weighting weightings[BATCH];
        float4 sums[BATCH];
#pragma unroll
        for (int i = 0; i < BATCH; i++) {
            bool present = first + i < segments.count;
            size_t line = (size_t)(first + i) * segments.stride;
            weightings[i] = present ? segments.weightings[line] : Weighting{NO_REFERENCE, 0};
            sums[i] = present ? *(const float4 *)(segments.sums + line * segments.head_size) : float4{};
        }
#pragma unroll
        for (int i = 0; i < BATCH; i++) {
            Merge merge(merged, weightings[i]);
            totals[0] = merge.apply(totals[0], sums[i].x), totals[1] = merge.apply(totals[1], sums[i].y);
            totals[2] = merge.apply(totals[2], sums[i].z), totals[3] = merge.apply(totals[3], sums[i].w);
        }
    }
    return merged.total;
}

// Each lane has a segment. Advances `reference` past them all, and returns it as it stood before the lane's own.
__device__ __forceinline__ float reference_before(float &reference, float own) {
    float before = reference;
    while (unsigned movers = __ballot_sync(ALL_LANES, own > reference + REFERENCE_SLACK)) {
        unsigned mover = __ffs(movers) - 1;
        reference = __shfl_sync(ALL_LANES, own, mover);
        if (threadIdx.x % 32 > mover) before = reference;
    }
    return before;
}

// The same for one column, with less delay. The warp is within one head, and each lane finds one segment's factors.
__device__ __forceinline__ float merge_columns(const Segments &segments, float (&totals)[1]) {
    float reference = NO_REFERENCE, weight = 0;
    const float *next = segments.sums;
    for (int first = 0, lane = threadIdx.x % 32; first < segments.count; first += 32) {
        int left = segments.count - first;
        Weighting own = {NO_REFERENCE, 0};
        if (lane < left) own = segments.weightings[(size_t)(first + lane) * segments.stride];
        float sums[32];
#pragma unroll
        for (int i = 0; i < 32; i++, next += segments.stride * segments.head_size) {
            if (i % 8 == 0 && i >= left) break;
            sums[i] = i < left ? *next : 0;
        }
        Weighting before = {reference_before(reference, own.reference), 0};
        Merge factors(before, own);
#pragma unroll
        for (int i = 0; i < 32; i++) {
            if (i % 8 == 0 && i >= left) break;
            Merge merge(__shfl_sync(ALL_LANES, factors.earlier, i), __shfl_sync(ALL_LANES, factors.later, i));
            weight = merge.apply(weight, __shfl_sync(ALL_LANES, own.total, i));
            totals[0] = merge.apply(totals[0], sums[i]);
        }
    }
    return weight;
}

// Merges a row's sums, divides by the weights' total and applies the gate. A thread takes WIDTH columns.
template <int WIDTH>
__global__ void __launch_bounds__(HEAD_SIZE_MAX / WIDTH)
    finish_kernel(AttentionJob job, const float *gates, Rows output) {
    extern __shared__ float block_columns[];
    let_next_kernel_start();
    int row = blockIdx.y, index = (blockIdx.x * blockDim.x + threadIdx.x) * WIDTH;
    int head = index / job.head_size, column = sum_column(index % job.head_size);
    if (index >= output.width) return;
    RowPlan plan = row_plan(job, row);
    size_t line = (size_t)(head / job.group) * job.sum_lines + plan.sum_line + head % job.group;
    Segments segments = {job.weightings + line, job.sums + line * job.head_size + index % job.head_size, plan.sum_count,
                         plan.sum_stride, job.head_size};

    wait_for_earlier_kernels();
    float gate[WIDTH], total[WIDTH] = {};
#pragma unroll
    for (int i = 0; i < WIDTH; i++)
        gate[i] = gates ? gates[2 * ((size_t)row * output.width + head * job.head_size) + column + sum_column(i)] : 0;
    float weight = merge_columns(segments, total);
    int places[WIDTH];
#pragma unroll
    for (int i = 0; i < WIDTH; i++) {
        // Adding zero drops the sign of a zero, the only trace that merging an empty segment leaves.
        total[i] = fmaf(total[i], inverse(weight), 0);
        places[i] = sum_column(threadIdx.x * WIDTH + i);
    }
    if (job.kv_type != KV_F16) rotate_back(total, places, job.head_size, block_columns);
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
    return attention->is_drafters || attention->is_lent
               ? MIN(workload->max_rows, workload->max_spans * DRAFT_SPAN_ROWS_MAX)
               : workload->max_rows;
}

// Without queries a job needs no scratch.
AttentionJob storing_job(const Workload *workload, KvType kv_type, const Attention *attention) {
    AttentionKind kind = attention_kind(attention);
    AttentionJob job = {attention->kv_heads, 0, attention->head_size};
    job.in_window_pages = kind == ATTENTION_WINDOW;
    job.kv_type = type_of(kv_type, kind);
    job.tile_bytes = tile_bytes(job.kv_type, job.head_size);
    job.layer_offset = (kind == ATTENTION_DRAFTER ? attention_page_bytes(workload, kv_type, ATTENTION_GLOBAL) +
                                                        side_state_bytes(workload, SLAB_PAGE, false)
                                                  : 0) +
                       (size_t)attention->layer * job.kv_heads * 2 * job.tile_bytes;
    return job;
}

AttentionJob attending_job(const Workload *workload, KvType kv_type, const Attention *attention) {
    AttentionJob job = storing_job(workload, kv_type, attention);
    job.group = attention->query_heads / attention->kv_heads;
    job.score_scale = attention->scale * (float)M_LOG2E;
    return job;
}

void take_lines(AttentionJob &job, ScratchParts &parts) {
    size_t heads = job.kv_heads;
    job.queries = (char *)parts.take<__half>(heads * job.query_lines * job.head_size);
    job.sums = parts.take<float>(heads * job.sum_lines * job.head_size);
    job.weightings = parts.take<Weighting>(heads * job.sum_lines);
    job.merged_segments = parts.take<int>(heads * job.query_lines);
}

// A step's segments run side by side if there is room for their sums.
AttentionJob sparse_job(const Workload *workload, KvType kv_type, const Attention *attention, int step_rows,
                        ScratchParts &parts) {
    AttentionJob job = attending_job(workload, kv_type, attention);
    int most_seen = (attention->blocks->width + 1) * INDEX_BLOCK - 1,
        segments = CEIL_DIV(most_seen, SPARSE_SEGMENT_KEYS);
    int rows = row_capacity(workload, attention), sums = MAX(rows, MIN(rows, ALWAYS_SPLIT_ROWS) * segments);
    job.sparse_parts = step_rows * segments <= sums ? segments : 1;
    job.query_lines = rows * SPARSE_GROUP_MAX;
    job.sum_lines = sums * job.group;
    take_lines(job, parts);
    job.lists[SPLIT].tickets = job.lists[CHAINED].tickets = parts.take<int>(1);
    return job;
}

AttentionJob job_for(const Workload *workload, KvType kv_type, const Attention *attention, bool hopper,
                     ScratchParts &parts) {
    AttentionJob job = attending_job(workload, kv_type, attention);
    int rows = row_capacity(workload, attention), segments = segment_capacity(workload, attention);
    job.query_lines = ROUND_UP(rows * job.group, SWIZZLE_LINES) + workload->max_spans * SWIZZLE_LINES;
    int split_lines = MIN(rows, ALWAYS_SPLIT_ROWS) * job.group * segments;
    job.sum_lines = job.query_lines + split_lines;
    take_lines(job, parts);
    job.zeros = parts.take<char>(PAGE_CHUNK_BYTES);

    // A model's layers share one plan. A drafter's may differ in what they see, and have one each.
    size_t plans = attention->is_drafters ? workload->drafter.attention_layers : 1;
    size_t plan = attention->is_drafters ? attention->layer : 0;
    job.rows = parts.take<RowPlan>(plans * rows) + plan * rows;
    if (attention->sees_whole_images) {
        job.rows_after = parts.take<int>(job.query_lines);
        segments += CEIL_DIV(rows, SEGMENT_SHORTEST); // a chained tile may see on to the end of its span
    }
    for (Mode mode : {SPLIT, CHAINED}) {
        int smallest_tile = portable_tile_queries(mode, job.head_size);
        size_t lines = mode == SPLIT ? split_lines : (size_t)job.query_lines * segments;
        size_t items = lines / smallest_tile + (size_t)workload->max_spans * segments;
        job.lists[mode] = {parts.take<Item>(plans * items) + plan * items, parts.take<WorkTotals>(plans) + plan,
                           parts.take<int>(1), hopper ? hopper_tile_queries(mode, job.head_size) : smallest_tile};
    }
    return job;
}

cudaError_t launch_prepare(const Launch *launch, const DeviceStep &step, const AttentionJob &job,
                           const Attention *attention) {
    Inputs inputs = inputs_of(attention);
    // With many rows the sines cost more than the bytes, so a warp uses them for several heads.
    int warp_heads = step.shape.row_count < SHARED_SINES_ROWS ? 1 : std::gcd(job.kv_heads, 4);
    int warps = (job.group + (attention->keys ? 2 : 0)) * job.kv_heads / warp_heads;
    Grid grid = {dim3(CEIL_DIV(warps, PREPARE_WARPS), step.shape.row_count), 32 * PREPARE_WARPS};
    bool prefetches = launch->hopper && job.group && !job.sparse_parts && !attention->window &&
                      step.shape.span_count == 1 && step.shape.row_count <= ALWAYS_SPLIT_ROWS;
    switch (job.head_size) {
    case 64: return launch_kernel<prepare_kernel<1>>(launch, grid, step, job, inputs, warp_heads, prefetches);
    case 128: return launch_kernel<prepare_kernel<2>>(launch, grid, step, job, inputs, warp_heads, prefetches);
    case 256: return launch_kernel<prepare_kernel<4>>(launch, grid, step, job, inputs, warp_heads, prefetches);
    default: return launch_kernel<prepare_kernel<8>>(launch, grid, step, job, inputs, warp_heads, prefetches);
    }
}

cudaError_t launch_finish(const Launch *launch, int rows, const AttentionJob &job, const Attention *attention) {
    const float *gates = attention->gated ? (const float *)attention->queries->data + job.head_size : nullptr;
    Rows output = *attention->output;
    bool few = rows <= 8, rotates_back = job.kv_type != KV_F16;
    unsigned columns = !few ? HEAD_SIZE_MAX : rotates_back ? job.head_size : 64; // of a block
    Grid grid = {dim3(CEIL_DIV(output.width, columns), rows), few ? columns : columns / 4,
                 rotates_back ? columns * sizeof(float) : 0};
    return few ? launch_kernel<finish_kernel<1>>(launch, grid, job, gates, output)
               : launch_kernel<finish_kernel<4>>(launch, grid, job, gates, output);
}

} // namespace

bool attention_check(const Attention *attention, Error *error) {
    int size = attention->head_size, heads = attention->query_heads, kv_heads = attention->kv_heads;
    if (size != 64 && size != 128 && size != 256 && size != 512)
        return FAIL(error, STATUS_UNSUPPORTED, "attention on the GPU needs heads of size 64, 128, 256 or 512, not %d",
                    size);
    if (attention->only_stores) return true;
    if (!attention->is_drafters && attention->sees_ahead)
        return FAIL(error, STATUS_UNSUPPORTED, "on the GPU only a drafter's attention may see ahead");
    if (heads / kv_heads > GROUP_MAX)
        return FAIL(error, STATUS_UNSUPPORTED,
                    "attention on the GPU needs 1 to %d query heads for each KV head, not %d for %d", GROUP_MAX, heads,
                    kv_heads);
    if (attention->blocks && (heads / kv_heads > SPARSE_GROUP_MAX || size > 256))
        return FAIL(
            error, STATUS_UNSUPPORTED,
            "sparse attention on the GPU takes up to %d query heads of up to 256 for each KV head, not %d of %d",
            SPARSE_GROUP_MAX, heads / kv_heads, size);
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
    if (attention->blocks)
        sparse_job(workload, KV_F16, attention, 1, parts);
    else if (!attention->only_stores)
        job_for(workload, KV_F16, attention, false, parts);
    return parts.bytes;
}

cudaError_t attention_launch(const Launch *launch, const DeviceStep *step, const Workload *workload, KvType kv_type,
                             const Attention *attention, void *scratch) {
    if (attention->only_stores)
        return launch_prepare(launch, *step, storing_job(workload, kv_type, attention), attention);
    if (step->shape.row_count > row_capacity(workload, attention)) return cudaErrorInvalidValue;

    ScratchParts parts = {scratch};
    if (attention->blocks) {
        AttentionJob job = sparse_job(workload, kv_type, attention, step->shape.row_count, parts);
        cudaError_t status = launch_prepare(launch, *step, job, attention);
        if (!status) status = attention_sparse_launch(launch, *step, job, attention->blocks);
        return status ? status : launch_finish(launch, step->shape.row_count, job, attention);
    }

    bool hopper = launch->hopper;
    AttentionJob job = job_for(workload, kv_type, attention, hopper, parts);
    auto launch_items = hopper ? attention_hopper_launch : attention_portable_launch;
    int longest_split = MAX(ALWAYS_SPLIT_ROWS, hopper ? SPLIT_SPAN_ROWS_MAX : 0);

    bool plans = (attention->layer == 0 && attention->keys) || attention->is_drafters || attention->is_lent;
    cudaError_t status = plans ? attention_plan_launch(launch, *step, attention, job, longest_split) : cudaSuccess;
    if (!status) status = launch_prepare(launch, *step, job, attention);
    if (!status && step->shape.shortest_span <= longest_split) status = launch_items(launch, job, SPLIT);
    if (!status && step->shape.row_count > ALWAYS_SPLIT_ROWS) status = launch_items(launch, job, CHAINED);
    if (!status) status = launch_finish(launch, step->shape.row_count, job, attention);
    if (status || !step->shape.weighed_keys || attention->window) return status;
    return attention_weigh_keys(launch, *step, job, attention->layer == 0 && attention->keys);
}
