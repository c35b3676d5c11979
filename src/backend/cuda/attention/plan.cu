// Lists a step's attention work on the device, so that one graph serves every depth.
#include "backend/cuda/attention/job.cuh"

namespace {

constexpr int THREADS = 256;
constexpr int NO_WINDOW = 1 << 30;

// A window up to this long has only the shortest segments, since deep in a sequence one or two would cover it.
constexpr int SHORT_WINDOW = SEGMENTS_PER_LENGTH * SEGMENT_SHORTEST;

struct Policy {
    int window;
    bool sees_ahead, in_window_pages;
    int longest_split; // in rows
    int widest_band;   // in tiles

    __device__ int start_of(int segment) const {
        return window <= SHORT_WINDOW ? segment * SEGMENT_SHORTEST : segment_start(segment);
    }

    __device__ int segment_of(int position) const {
        return window <= SHORT_WINDOW ? position / SEGMENT_SHORTEST : segments_through(position) - 1;
    }
};

// Segments count from the first that the span sees. Pages that a query does not see leave its sums as they are, so
// it makes no difference where that is.
struct SpanPlan {
    Policy policy;
    DeviceSpan span;
    const DeviceRow *image_rows; // the span's, if the layer sees whole images
    int group, query_line;
    int query_count = span.row_count * group;
    int ahead = policy.sees_ahead ? span.first_position + span.row_count - 1 : 0;
    int first_key = first_key_of(0);
    int first_segment = policy.segment_of(first_key);

    // At the edge of a page.
    __device__ int first_key_of(int row) const {
        return max(span.first_position + row - policy.window + 1, 0) / PAGE_TOKENS * PAGE_TOKENS;
    }

    __device__ int start_of(int segment) const {
        return max(policy.start_of(first_segment + segment), first_key);
    }

    // It never falls from one row to the next.
    __device__ int last_key(int row) const {
        return max(span.first_position + row + (image_rows ? image_rows[row].rows_after : 0), ahead);
    }

    // How many rows stop short of a key that the last row sees.
    __device__ int rows_before_seeing(int key) const {
        int rows = policy.sees_ahead ? 0 : max(key - span.first_position, 0);
        for (int step = image_rows ? 1 << (31 - __clz(rows | 1)) : 0; step > 0; step /= 2)
            if (rows >= step && last_key(rows - step) >= key) rows -= step;
        return rows;
    }

    __device__ int segment_count(int row) const {
        return policy.segment_of(last_key(row)) - first_segment + 1;
    }

    __device__ int tile_count(const WorkList &list) const {
        return CEIL_DIV(query_count, list.tile_queries);
    }

    __device__ int last_row(const WorkList &list, int tile) const {
        return (min((tile + 1) * list.tile_queries, query_count) - 1) / group;
    }

    __device__ int first_row(const WorkList &list, int tile) const {
        return tile * list.tile_queries / group;
    }

    __device__ int first_segment_of(int row) const {
        return policy.segment_of(first_key_of(row)) - first_segment;
    }

    // How many tiles have a window that begins before the segment ends.
    __device__ int tiles_reaching(const WorkList &list, int segment) const {
        int rows = min(start_of(segment + 1) - span.first_position + policy.window - 1, span.row_count);
        return CEIL_DIV(rows * group, list.tile_queries);
    }

    // It leaves out the pages that `from_row` no longer sees. Its key_count is not positive if the tile ends before
    // the segment.
    __device__ Item item(const WorkList &list, int tile, int segment, int from_row, int span_sum_line) const {
        int first_query = tile * list.tile_queries, start = max(start_of(segment), first_key_of(from_row));
        return {page_entry(span, policy.in_window_pages, start),
                segment - first_segment_of(from_row),
                start,
                min(start_of(segment + 1), last_key(last_row(list, tile)) + 1) - start,
                max(span.first_position - start, 0) / PAGE_TOKENS,
                query_line + first_query,
                min(list.tile_queries, query_count - first_query),
                span.first_position * group + first_query,
                span_sum_line + first_query,
                ahead,
                policy.window};
    }
};

// The longest segments come first, so that the short ones fill the gaps at the end.
__device__ void list_split(const SpanPlan &plan, const WorkList &list, WorkTotals &totals, int segments, int sum_line) {
    int tiles = plan.tile_count(list);
    for (int i = threadIdx.x; i < tiles * segments; i += THREADS) {
        int segment = segments - 1 - i / tiles;
        list.items[totals.items + i] = plan.item(list, i % tiles, segment, 0, sum_line + segment * plan.query_count);
    }
    totals.items += tiles * segments;
    totals.keys += tiles * (plan.last_key(plan.span.row_count - 1) + 1 - plan.first_key);
}

// A band of tiles goes through the segments together, so that its totals and each segment's pages stay in L2.
__device__ void list_chained(const SpanPlan &plan, const WorkList &list, WorkTotals &totals) {
    int tiles = plan.tile_count(list), bands = CEIL_DIV(tiles, plan.policy.widest_band);
    for (int band = 0; band < bands; band++) {
        int first = band * tiles / bands, end = (band + 1) * tiles / bands;
        int segments = plan.segment_count(plan.last_row(list, end - 1));
        for (int segment = plan.first_segment_of(plan.first_row(list, first)); segment < segments; segment++) {
            first = max(first, plan.rows_before_seeing(plan.start_of(segment)) * plan.group / list.tile_queries);
            int reaching = min(end, plan.tiles_reaching(list, segment));
            for (int tile = first + threadIdx.x; tile < reaching; tile += THREADS)
                list.items[totals.items + tile - first] =
                    plan.item(list, tile, segment, plan.first_row(list, tile), plan.query_line);
            totals.items += reaching - first;
        }
    }
}

__global__ void __launch_bounds__(THREADS) plan_kernel(DeviceStep step, AttentionJob job, Policy policy) {
    WorkTotals split_totals = {}, chained_totals = {};
    int query_line = 0, split_line = job.query_lines;
    for (int i = 0; i < step.shape.span_count; i++) {
        const DeviceRow *image_rows = job.rows_after ? step.rows + step.spans[i].first_row : nullptr;
        SpanPlan plan = {policy, step.spans[i], image_rows, job.group, query_line};
        int rows = plan.span.row_count, segments = plan.segment_count(rows - 1);
        bool split = rows <= policy.longest_split && segments * plan.query_count <= job.sum_lines - split_line;
        for (int row = threadIdx.x; row < rows; row += THREADS)
            job.rows[plan.span.first_row + row] = {query_line + row * job.group,
                                                   (split ? split_line : query_line) + row * job.group,
                                                   split ? plan.segment_count(row) : 1, plan.query_count};
        for (int query = threadIdx.x; image_rows && query < plan.query_count; query += THREADS)
            job.rows_after[query_line + query] = image_rows[query / job.group].rows_after;
        if (split) {
            list_split(plan, job.lists[SPLIT], split_totals, segments, split_line);
            split_line += segments * plan.query_count;
        } else {
            list_chained(plan, job.lists[CHAINED], chained_totals);
        }
        query_line += ROUND_UP(plan.query_count, SWIZZLE_LINES);
    }
    if (threadIdx.x == 0) {
        *job.lists[SPLIT].totals = split_totals;
        *job.lists[CHAINED].totals = chained_totals;
    }
    // Later kernels read the plan as soon as they start, so none may start sooner.
    __threadfence();
    __syncthreads();
    let_next_kernel_start();
    wait_for_earlier_kernels();
}

} // namespace

cudaError_t attention_plan_launch(const Launch *launch, const DeviceStep &step, const Attention *attention,
                                  const AttentionJob &job, int longest_split) {
    Policy policy = {attention->window > 0 ? MIN(attention->window, NO_WINDOW) : NO_WINDOW, attention->sees_ahead,
                     job.in_window_pages, longest_split, CEIL_DIV(launch->multiprocessors, job.kv_heads)};
    return launch_kernel<plan_kernel>(launch, {1, THREADS}, step, job, policy);
}
