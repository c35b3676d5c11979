// Lists a step's attention work on the device, so that one graph serves every depth.
#include "backend/cuda/attention_job.cuh"

namespace {

constexpr int THREADS = 256;

struct SpanPlan {
    DeviceSpan span;
    int group, query_count, query_line;

    __device__ int tile_count(const WorkList &list) const {
        return CEIL_DIV(query_count, list.tile_queries);
    }

    // The position of the last row that has a query in the first `tiles`.
    __device__ int last_position(const WorkList &list, int tiles) const {
        return span.first_position + (min(tiles * list.tile_queries, query_count) - 1) / group;
    }

    // Its key_count is not positive if the tile ends before the segment.
    __device__ Item item(const WorkList &list, int tile, int segment, int span_sum_line) const {
        int first_query = tile * list.tile_queries, first_key = segment_start(segment);
        return {span.pages + first_key / PAGE_TOKENS,
                segment,
                first_key,
                min(segment_start(segment + 1), last_position(list, tile + 1) + 1) - first_key,
                max(span.first_position - first_key, 0) / PAGE_TOKENS,
                query_line + first_query,
                min(list.tile_queries, query_count - first_query),
                span.first_position * group + first_query,
                span_sum_line + first_query};
    }
};

// The longest segments come first, so that the short ones fill the gaps at the end.
__device__ int list_split(const SpanPlan &plan, const WorkList &list, int listed, int segments, int sum_line) {
    int tiles = plan.tile_count(list);
    for (int i = threadIdx.x; i < tiles * segments; i += THREADS) {
        int segment = segments - 1 - i / tiles;
        list.items[listed + i] = plan.item(list, i % tiles, segment, sum_line + segment * plan.query_count);
    }
    return listed + tiles * segments;
}

// A band of tiles goes through the segments together, so that its totals and each segment's pages stay in L2.
__device__ int list_chained(const SpanPlan &plan, const WorkList &list, int listed, int widest_band) {
    int tiles = plan.tile_count(list), bands = CEIL_DIV(tiles, widest_band);
    for (int band = 0; band < bands; band++) {
        int first = band * tiles / bands, end = (band + 1) * tiles / bands;
        int segments = segments_through(plan.last_position(list, end));
        for (int segment = 0; segment < segments; segment++) {
            int earlier_queries = (segment_start(segment) - plan.span.first_position) * plan.group;
            if (earlier_queries > first * list.tile_queries) first = earlier_queries / list.tile_queries;
            for (int tile = first + threadIdx.x; tile < end; tile += THREADS)
                list.items[listed + tile - first] = plan.item(list, tile, segment, plan.query_line);
            listed += end - first;
        }
    }
    return listed;
}

__global__ void __launch_bounds__(THREADS) plan_kernel(DeviceStep step, AttentionJob job, int longest_split, int band) {
    int split_items = 0, chained_items = 0, query_line = 0, split_line = job.query_lines;
    for (int i = 0; i < step.shape.span_count; i++) {
        DeviceSpan span = step.spans[i];
        SpanPlan plan = {span, job.group, span.row_count * job.group, query_line};
        int segments = segments_through(span.first_position + span.row_count - 1);
        bool split = span.row_count <= longest_split && segments * plan.query_count <= job.sum_lines - split_line;
        for (int row = threadIdx.x; row < span.row_count; row += THREADS)
            job.rows[span.first_row + row] = {
                query_line + row * job.group, (split ? split_line : query_line) + row * job.group,
                split ? segments_through(span.first_position + row) : 1, plan.query_count};
        if (split) {
            split_items = list_split(plan, job.lists[SPLIT], split_items, segments, split_line);
            split_line += segments * plan.query_count;
        } else {
            chained_items = list_chained(plan, job.lists[CHAINED], chained_items, band);
        }
        query_line += ROUND_UP(plan.query_count, SWIZZLE_LINES);
    }
    if (threadIdx.x == 0) {
        *job.lists[SPLIT].item_count = split_items;
        *job.lists[CHAINED].item_count = chained_items;
    }
    // Later kernels read the plan as soon as they start, so none may start sooner.
    __threadfence();
    __syncthreads();
    let_next_kernel_start();
    wait_for_earlier_kernels();
}

} // namespace

cudaError_t attention_plan_launch(const Launch *launch, const DeviceStep &step, const AttentionJob &job,
                                  int longest_split) {
    int band = CEIL_DIV(launch->multiprocessors, job.kv_heads);
    return launch_kernel<plan_kernel>(launch, {1, THREADS}, step, job, longest_split, band);
}
