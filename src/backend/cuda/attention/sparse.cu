// Attention to the blocks that a row has chosen, with mma.sync. The keys that a row sees are numbered from 0 and cut
// into segments of one length. A thread block takes the query heads of one row and one KV head. With few rows it runs
// one segment, and with many it runs them all and merges them as the last kernel would.
#include "backend/cuda/attention/tiles.cuh"

namespace {

constexpr int BLOCK_THREADS = THREADS * INDEX_BLOCK / PAGE_TOKENS; // that copy one chosen block
static_assert(BLOCK_THREADS * UNIT_BYTES == LINE_BYTES);

// Where a thread's block of a tile is.
struct Source {
    const char *page;
    int block;
};

// Starts on the thread's share of a block's keys or values. Lines from `line_count` on become zeros.
template <typename S>
__device__ __forceinline__ void start_block(typename S::Tile &tile, KvType type, Source source, size_t offset,
                                            int line_count) {
    const char *head = source.page + offset;
    int piece = threadIdx.x % BLOCK_THREADS, to_line = threadIdx.x / BLOCK_THREADS * INDEX_BLOCK;
    int from_line = source.block * INDEX_BLOCK % PAGE_TOKENS;
    if (type == KV_F16) {
#pragma unroll
        for (int i = 0; i < S::CHUNKS * INDEX_BLOCK; i++) {
            int chunk = i / INDEX_BLOCK, line = i % INDEX_BLOCK;
            start_copy(tile.lines[chunk] + swizzled_offset(to_line + line, piece * UNIT_BYTES),
                       head + chunk * PAGE_CHUNK_BYTES + swizzled_offset(from_line + line, piece * UNIT_BYTES),
                       to_line + line < line_count);
        }
        return;
    }
    with_codes(type, [&](auto codes) {
        auto first_unit = [&](int line) {
            return line / SWIZZLE_LINES * codes.GROUP_UNITS + line % SWIZZLE_LINES + piece % INDEX_BLOCK;
        };
        constexpr int LINE_UNITS = codes.GROUP_UNITS / SWIZZLE_LINES;
#pragma unroll 2
        for (int i = piece / INDEX_BLOCK; i < S::CHUNKS * LINE_UNITS; i += BLOCK_THREADS / INDEX_BLOCK) {
            int rest = i / LINE_UNITS * codes.CHUNK_UNITS + i % LINE_UNITS * SWIZZLE_LINES;
            start_copy((char *)tile.lines + codes.offset_of(first_unit(to_line) + rest),
                       (const uint4 *)head + first_unit(from_line) + rest);
        }
        const __half *scales = (const __half *)(head + S::CHUNKS * codes.CHUNK_UNITS * UNIT_BYTES) + from_line;
        if (piece == 0) *(uint2 *)(tile.scales + to_line) = __ldcg((const uint2 *)scales);
    });
}

template <int HEAD_SIZE>
__global__ void __launch_bounds__(THREADS)
    sparse_kernel(DeviceStep step, AttentionJob job, const float *blocks, int most) {
    using S = Shape<HEAD_SIZE, SPLIT>;
    static_assert(S::KEYS == PAGE_TOKENS && S::QUERIES == SPARSE_GROUP_MAX);
    extern __shared__ __align__(128) char sparse_shared[];
    auto &shared = *(typename S::Shared *)sparse_shared;
    let_next_kernel_start();
    int row = blockIdx.x, head = blockIdx.y, warp_column = threadIdx.x / 32 * S::WARP_COLUMNS;
    DeviceRow place = step.rows[row];
    void *const *pages = step.spans[place.span].pages;
    int seen = index_seen_count(place.position, most), first = blockIdx.z * SPARSE_SEGMENT_KEYS;
    int end = gridDim.z > 1 ? min(first + SPARSE_SEGMENT_KEYS, seen) : seen;
    size_t keys_offset = job.layer_offset + (size_t)2 * head * job.tile_bytes;
    auto block_at = [&](int key) {
        int slot = min(key / INDEX_BLOCK + (int)threadIdx.x / BLOCK_THREADS, (seen - 1) / INDEX_BLOCK);
        return index_seen_block(blocks + (size_t)row * most, most, place.position, slot);
    };
    auto source_of = [&](int block) { return Source{(const char *)pages[block * INDEX_BLOCK / PAGE_TOKENS], block}; };

    wait_for_earlier_kernels();
    RowPlan plan = row_plan(job, row);
    // A block's number is looked up two tiles ahead, and its page one.
    int now_block = block_at(first), next_block = block_at(first + S::KEYS);
    Source now = source_of(now_block), next = source_of(next_block);
    int later_block = block_at(first + 2 * S::KEYS);
    if (first < end) {
        size_t query_stride = (size_t)job.query_lines * LINE_BYTES;
        start_tile(shared.queries, job.queries + head * S::CHUNKS * query_stride + plan.query_line * LINE_BYTES,
                   query_stride, job.group);
        start_block<S>(shared.keys, job.kv_type, now, keys_offset, end - first);
    }

    const Softmax fresh(-S::QUERIES, seen - 1);
    Softmax merged = fresh;
    float totals[S::WARP_COLUMNS / 2] = {};
    for (int key = first; key < end;) {
        Softmax softmax = fresh;
        float sums[S::WARP_COLUMNS / 2] = {};
        for (int segment_end = min(key + SPARSE_SEGMENT_KEYS, end); key < segment_end; key += S::KEYS) {
            finish_copies();
            start_block<S>(shared.values, job.kv_type, now, keys_offset + job.tile_bytes, end - key);
            expand_lines<S>(shared.keys, job.kv_type, end - key);
            float scores[S::KEYS / 2] = {};
            score_all<S>(scores, shared, 0);
            now = next;
            if (key + S::KEYS < end) start_block<S>(shared.keys, job.kv_type, now, keys_offset, end - key - S::KEYS);
            next = source_of(later_block), later_block = block_at(key + 3 * S::KEYS);
            expand_lines<S>(shared.values, job.kv_type, end - key);

            uint32_t weights[S::KEYS / 4];
            softmax.weigh(scores, key, job.score_scale);
            softmax.follow_reference(sums);
            pack_weights(weights, scores);
            add_values<S>(sums, weights, shared, warp_column);
        }
        softmax.finish();
        Merge merges[] = {{merged.weighting[0], softmax.weighting[0]}, {merged.weighting[1], softmax.weighting[1]}};
#pragma unroll
        for (int i = 0; i < S::WARP_COLUMNS / 2; i++) totals[i] = merges[i / 2 % 2].apply(totals[i], sums[i]);
    }
    Item item = {};
    item.query_count = job.group, item.sum_line = plan.sum_line + blockIdx.z * plan.sum_stride;
    Destination(job, item, head, 0, warp_column).store(totals, merged);
}

template <int HEAD_SIZE>
cudaError_t launch_size(const Launch *launch, const DeviceStep &step, const AttentionJob &job, const Rows *blocks) {
    Grid grid = {dim3(step.shape.row_count, job.kv_heads, job.sparse_parts), THREADS,
                 sizeof(typename Shape<HEAD_SIZE, SPLIT>::Shared)};
    return launch_kernel<sparse_kernel<HEAD_SIZE>>(launch, grid, step, job, (const float *)blocks->data, blocks->width);
}

} // namespace

cudaError_t attention_sparse_launch(const Launch *launch, const DeviceStep &step, const AttentionJob &job,
                                    const Rows *blocks) {
    switch (job.head_size) {
    case 64: return launch_size<64>(launch, step, job, blocks);
    case 128: return launch_size<128>(launch, step, job, blocks);
    default: return launch_size<256>(launch, step, job, blocks);
    }
}
