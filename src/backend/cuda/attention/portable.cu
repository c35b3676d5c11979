// Attention's items with mma.sync, for sm_80 and later, within 99 KB of shared memory.
#include "backend/cuda/attention/tiles.cuh"

namespace {

// Starts on a tile of a head's keys or values, from line `first` of their page. A unit of codes waits in the room of
// the first piece that it expands to.
template <typename S>
__device__ __forceinline__ void start_lines(typename S::Tile &tile, KvType type, const char *head, int first,
                                            int line_count) {
    if (type == KV_F16) return start_tile(tile.lines, head + first * LINE_BYTES, PAGE_CHUNK_BYTES, line_count);
    with_codes(type, [&](auto codes) {
        constexpr int UNITS = S::KEYS / SWIZZLE_LINES * codes.GROUP_UNITS; // of a chunk
        const uint4 *units = (const uint4 *)head + first / SWIZZLE_LINES * codes.GROUP_UNITS;
#pragma unroll 1
        for (unsigned unit = threadIdx.x; unit < S::CHUNKS * UNITS; unit += THREADS)
            start_copy((char *)tile.lines + codes.offset_of(unit),
                       units + unit / UNITS * codes.CHUNK_UNITS + unit % UNITS);
        const __half *scales = (const __half *)(head + S::CHUNKS * codes.CHUNK_UNITS * UNIT_BYTES) + first;
        if (threadIdx.x < S::KEYS / 8) start_copy(tile.scales + 8 * threadIdx.x, scales + 8 * threadIdx.x);
    });
}

template <typename S, Mode MODE>
__device__ __forceinline__ void run_item(const AttentionJob &job, const Item &item, int head,
                                         typename S::Shared &shared) {
    int warp = threadIdx.x / 32, warp_query = warp / S::COLUMN_WARPS * 16;
    int warp_column = warp % S::COLUMN_WARPS * S::WARP_COLUMNS;
    auto keys_at = [&](int key) {
        return (const char *)item.pages[key / PAGE_TOKENS] + job.layer_offset + 2 * head * job.tile_bytes;
    };
    size_t query_stride = (size_t)job.query_lines * LINE_BYTES;
    start_tile(shared.queries, job.queries + head * S::CHUNKS * query_stride + item.query_line * LINE_BYTES,
               query_stride, item.query_count);
    const char *keys = keys_at(0);
    start_lines<S>(shared.keys, job.kv_type, keys, 0, item.key_count);

    Softmax softmax(job, item, warp_query);
    float sums[S::WARP_COLUMNS / 2] = {};
    for (int key = 0; key < item.key_count; key += S::KEYS) {
        int keys_after = item.key_count - key - S::KEYS;
        finish_copies();
        start_lines<S>(shared.values, job.kv_type, keys + job.tile_bytes, key % PAGE_TOKENS, item.key_count - key);
        if (keys_after > 0) keys = keys_at(key + S::KEYS);
        expand_lines<S>(shared.keys, job.kv_type, item.key_count - key);
        float scores[S::KEYS / 2] = {};
        score_all<S>(scores, shared, warp_query);
        if (keys_after > 0) start_lines<S>(shared.keys, job.kv_type, keys, (key + S::KEYS) % PAGE_TOKENS, keys_after);
        expand_lines<S>(shared.values, job.kv_type, item.key_count - key);

        uint32_t weights[S::KEYS / 4];
        softmax.weigh(scores, key, job.score_scale);
        softmax.follow_reference(sums);
        pack_weights(weights, scores);
        add_values<S>(sums, weights, shared, warp_column);
    }
    softmax.finish();

    Destination destination(job, item, head, warp_query, warp_column);
    int *merged_segments = job.merged_segments + head * job.query_lines + item.query_line;
    if (MODE == SPLIT || item.segment == 0) {
        destination.store(sums, softmax);
    } else {
        Weighting merged[2] = {};
        wait_for_segments(merged_segments, item.segment);
        destination.load_weightings(merged);
        __syncthreads();
        destination.merge<false>(sums, softmax, merged);
    }
    if (MODE == CHAINED) {
        __syncthreads();
        if (threadIdx.x == 0) publish_segments(merged_segments, item.segment + 1);
    }
}

template <int HEAD_SIZE, Mode MODE> __global__ void __launch_bounds__(THREADS) items_kernel(AttentionJob job) {
    using S = Shape<HEAD_SIZE, MODE>;
    extern __shared__ __align__(128) char portable_shared[];
    auto &shared = *(typename S::Shared *)portable_shared;
    const WorkList &list = job.lists[MODE];
    let_next_kernel_start();
    wait_for_earlier_kernels();
    for (int tickets = list.totals->items * job.kv_heads;;) {
        __syncthreads();
        if (threadIdx.x == 0) shared.ticket = atomicAdd(list.tickets, 1);
        __syncthreads();
        if (shared.ticket >= tickets) return;
        Item item = list.items[shared.ticket / job.kv_heads];
        if (item.key_count > 0) run_item<S, MODE>(job, item, shared.ticket % job.kv_heads, shared);
    }
}

template <int HEAD_SIZE, Mode MODE> cudaError_t launch_items(const Launch *launch, const AttentionJob &job) {
    constexpr size_t bytes = sizeof(typename Shape<HEAD_SIZE, MODE>::Shared);
    unsigned blocks = launch->multiprocessors * (HEAD_SIZE < 256 ? 4 : 2); // those that do not fit find no work left
    return launch_kernel<items_kernel<HEAD_SIZE, MODE>>(launch, {blocks, THREADS, bytes}, job);
}

template <Mode MODE> cudaError_t launch_mode(const Launch *launch, const AttentionJob &job) {
    switch (job.head_size) {
    case 64: return launch_items<64, MODE>(launch, job);
    case 128: return launch_items<128, MODE>(launch, job);
    case 256: return launch_items<256, MODE>(launch, job);
    default: return launch_items<512, MODE>(launch, job);
    }
}

} // namespace

cudaError_t attention_portable_launch(const Launch *launch, const AttentionJob &job, Mode mode) {
    return mode == SPLIT ? launch_mode<SPLIT>(launch, job) : launch_mode<CHAINED>(launch, job);
}
