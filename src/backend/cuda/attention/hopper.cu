// Attention's items with wgmma. One warp takes items and feeds a ring of key and value tiles by bulk copies; each of
// one or two warpgroups takes 64 queries. A head of size 512 is too wide for one, so two take a half each of the same
// queries, with tiles of their own, and add up their scores. Lossy tiles arrive as codes, which one more
// warpgroup expands in place. Two more warps wait for a chained item's turn and pass it on, as each takes a trip to L2.
#include "backend/cuda/attention/codes.cuh"
#include "backend/cuda/attention/softmax.cuh"
#include "backend/cuda/attention/wgmma.cuh"

#ifndef __CUDA_ARCH_FEAT_SM90_ALL
#pragma nv_diag_suppress declared_but_not_referenced // the kernels are empty there, and leave most of a shape unused
#endif

namespace {

template <int HEAD_SIZE, Mode MODE, bool LOSSY> struct Shape {
    static constexpr bool CHAINS = MODE == CHAINED;
    static constexpr int EXPANDERS = LOSSY ? 4 : 0; // warps
    // A head has one part or two, and a tile has the chunks of a part.
    static constexpr int PARTS = HEAD_SIZE > 256 ? 2 : 1;
    static constexpr int CHUNKS = HEAD_SIZE / PARTS / LINE_VALUES, TILE_BYTES = CHUNKS * PAGE_CHUNK_BYTES;
    static constexpr int QUERIES = hopper_tile_queries(MODE, HEAD_SIZE);
    static constexpr int PART_WARPS = QUERIES / 16, WARPS = PARTS * PART_WARPS;
    static constexpr bool MOVES_REGISTERS = WARPS + EXPANDERS > 4; // which only whole warpgroups can
    static constexpr int CONSUMER_REGISTERS = WARPS + EXPANDERS > 8 ? 216 : 232;
    static constexpr int THREADS = 32 * (WARPS + EXPANDERS) + (MOVES_REGISTERS ? 128 : 32);
    static constexpr int SLOTS = PARTS > 1 ? 4
                                           : MIN(224 * (int)KIB / TILE_BYTES - QUERIES / 64, LOSSY &&CHAINS ? 11 : 12);

    struct Shared {
        char queries[PARTS * CHUNKS][QUERIES * LINE_BYTES];
        char slots[SLOTS][TILE_BYTES];
        float4 scores[PARTS > 1 ? WARPS : 1][PARTS > 1 ? PAGE_TOKENS / 8 : 1][PARTS > 1 ? 32 : 1];
        Barrier slot_filled[SLOTS], slot_free[SLOTS], item_ready, queries_free;
        Item items[2]; // by the item's parity; no queries means the end
        int heads[2];
        Weighting merged[2][CHAINS ? QUERIES : 1]; // of the segments before the item
        Barrier turn_come[2], turn_done[2];
        struct alignas(16) {
            __half scales[PAGE_TOKENS];
            Barrier arrived;
            int key_count; // none means the end
        } codes[LOSSY ? SLOTS : 1];
    };
    static_assert(sizeof(Shared) <= 227 * KIB);
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

template <int SLOTS> struct RingPlace {
    unsigned slot = 0, lap = 0;

    __device__ __forceinline__ RingPlace advance(unsigned steps = 1) {
        RingPlace before = *this;
        if ((slot += steps) >= SLOTS) slot -= SLOTS, lap++;
        return before;
    }

    __device__ __forceinline__ RingPlace back(unsigned steps) const {
        return slot >= steps ? RingPlace{slot - steps, lap} : RingPlace{slot + SLOTS - steps, lap - 1};
    }
};

// Blocks share the memory's bandwidth by the bytes that they have in flight. An item that is longer than a block's fair
// share of all the keys would end last, so the others give way to it by keeping to this many.
constexpr int GIVING_WAY_BYTES = 64 * KIB;

// Each expander has a share of a tile, and takes it in rounds of a unit for each lane. The codes lie at the end of the
// share's room, so that what the warp writes never overtakes what it has yet to read.
template <typename S, typename C> struct Share {
    static constexpr int BYTES = S::TILE_BYTES / S::EXPANDERS, CODE_BYTES = BYTES / C::PIECES;
    static constexpr int UNITS = CODE_BYTES / UNIT_BYTES, ROUNDS = UNITS / 32;
};

template <typename S, typename C>
__device__ __forceinline__ void expand_share(char *room, const __half *scales, int first_line, int key_count) {
    using Own = Share<S, C>;
    constexpr int AHEAD = MIN(Own::ROUNDS, 3), ROUND_LINES = 32 / C::GROUP_UNITS * SWIZZLE_LINES;
    unsigned lane = threadIdx.x % 32;
    uint4 codes[Own::ROUNDS];
    __half own_scales[Own::ROUNDS];
#pragma unroll
    for (int round = 0; round < Own::ROUNDS + AHEAD; round++) {
        if (int ready = round - AHEAD; ready >= 0) {
            __syncwarp();
            C::expand(room + ready * Own::BYTES / Own::ROUNDS, lane, codes[ready], own_scales[ready]);
        }
        if (round >= Own::ROUNDS) continue;
        int line = first_line + round * ROUND_LINES;
        codes[round] = ((const uint4 *)(room + Own::BYTES - Own::CODE_BYTES))[32 * round + lane];
        own_scales[round] = line < key_count ? scales[line] : __half{};
    }
}

// Run by each expander.
template <typename S, typename C>
__device__ __forceinline__ void expand_tiles(typename S::Shared &shared, int expander) {
    int first_line = C::template line_of<PAGE_TOKENS>(expander * Share<S, C>::UNITS + threadIdx.x % 32);
    for (RingPlace<S::SLOTS> place;; place.advance()) {
        auto &codes = shared.codes[place.slot];
        codes.arrived.wait(place.lap);
        int key_count = __shfl_sync(ALL_LANES, codes.key_count, 0);
        if (key_count == 0) return;
        expand_share<S, C>(shared.slots[place.slot] + expander * Share<S, C>::BYTES, codes.scales, first_line,
                           key_count);
        asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
        __syncwarp();
        if (threadIdx.x % 32 == 0) shared.slot_filled[place.slot].arrive();
    }
}

// Run by one whole warp.
template <typename S> struct Feeder {
    const AttentionJob &job;
    typename S::Shared &shared;
    const int lane = threadIdx.x % 32;
    RingPlace<S::SLOTS> place;
    unsigned items_fed = 0;

    __device__ __forceinline__ unsigned take_slot() {
        auto [slot, lap] = place.advance();
        shared.slot_free[slot].wait(lap - 1);
        __syncwarp();
        return slot;
    }

    template <typename C> __device__ __forceinline__ void feed_codes(const char *head, int part, int key_count) {
        using Own = Share<S, C>;
        constexpr int BYTES = S::EXPANDERS * Own::CODE_BYTES;
        unsigned slot = take_slot();
        if (lane != 0) return;
        auto &codes = shared.codes[slot];
        codes.key_count = key_count;
        codes.arrived.arrive_expecting(BYTES + SCALES_BYTES);
        codes.arrived.copy(codes.scales, head + S::PARTS * BYTES, SCALES_BYTES);
#pragma unroll
        for (int i = 0; i < S::EXPANDERS; i++)
            codes.arrived.copy(shared.slots[slot] + (i + 1) * Own::BYTES - Own::CODE_BYTES,
                               head + part * BYTES + i * Own::CODE_BYTES, Own::CODE_BYTES);
    }

    __device__ __forceinline__ void dismiss_expanders() {
        unsigned slot = take_slot();
        if (lane != 0) return;
        shared.codes[slot].key_count = 0;
        shared.codes[slot].arrived.arrive();
    }

    // Lines from `key_count` on become zeros: they may hold NaN, which a weight of zero would not cancel.
    __device__ __forceinline__ void feed_tile(const char *from, int key_count) {
        unsigned slot = take_slot();
        if (lane != 0) return;
        Barrier &filled = shared.slot_filled[slot];
        filled.arrive_expecting(S::TILE_BYTES);
        if (key_count >= PAGE_TOKENS) return filled.copy(shared.slots[slot], from, S::TILE_BYTES);
        int bytes = key_count * LINE_BYTES;
        for (int offset = 0; offset < S::TILE_BYTES; offset += PAGE_CHUNK_BYTES) {
            filled.copy(shared.slots[slot] + offset, from + offset, bytes);
            filled.copy(shared.slots[slot] + offset + bytes, job.zeros, PAGE_CHUNK_BYTES - bytes);
        }
    }

    __device__ __forceinline__ void feed_queries(const Item &item, int head) {
        wait_for_earlier_kernels();
        unsigned index = items_fed++;
        shared.queries_free.wait(index - 1);
        __syncwarp();
        if (lane != 0) return;
        shared.items[index % 2] = item;
        shared.heads[index % 2] = head;
        int bytes = item.query_count * LINE_BYTES;
        constexpr int CHUNKS = S::PARTS * S::CHUNKS;
        shared.item_ready.arrive_expecting(CHUNKS * bytes);
        for (int chunk = 0; chunk < CHUNKS && bytes > 0; chunk++) {
            size_t line = (size_t)(head * CHUNKS + chunk) * job.query_lines + item.query_line;
            shared.item_ready.copy(shared.queries[chunk], job.queries + line * LINE_BYTES, bytes);
        }
    }

    // Tiles go in the order of their use: K0, K1, V0, K2, V1 and so on. Those of settled pages go before the queries,
    // which must wait for the kernel or the item before.
    __device__ __forceinline__ void feed_item(const Item &item, int head, bool gives_way) {
        static_assert(SEGMENT_LONGEST <= 32 * PAGE_TOKENS, "a lane holds one page's address");
        int pages = CEIL_DIV(item.key_count, PAGE_TOKENS), tiles = 2 * pages;
        uintptr_t own_page = (uintptr_t)item.pages[min(lane, pages - 1)];

        int settled_tiles = item.settled_pages >= pages ? tiles : max(2 * item.settled_pages - 1, 0);
        int before_queries = min(settled_tiles, items_fed == 0 ? S::SLOTS / S::PARTS : max(S::SLOTS / S::PARTS - 3, 1));
        for (int tile = 0; tile <= tiles; tile++) {
            if (tile == before_queries) feed_queries(item, head);
            if (tile == tiles) break;
            bool is_values = tile == tiles - 1 || (tile > 0 && tile % 2 == 0);
            int page = (tile + 1) / 2 - is_values;
            const char *from = (const char *)__shfl_sync(ALL_LANES, own_page, page) + job.layer_offset +
                               (2 * head + is_values) * job.tile_bytes;
            int key_count = item.key_count - page * PAGE_TOKENS;
            for (int part = 0; part < S::PARTS; part++) {
                if constexpr (S::EXPANDERS > 0) {
                    with_codes(job.kv_type, [&](auto codes) { feed_codes<decltype(codes)>(from, part, key_count); });
                    continue;
                }
                if (gives_way) {
                    auto [slot, lap] = place.back(GIVING_WAY_BYTES / S::TILE_BYTES);
                    shared.slot_filled[slot].wait(lap);
                }
                feed_tile(from + part * S::TILE_BYTES, key_count);
            }
        }
    }

    __device__ __forceinline__ int take_ticket(const WorkList &list) {
        wait_for_earlier_kernels();
        return __shfl_sync(ALL_LANES, lane == 0 ? atomicAdd(list.tickets, 1) : 0, 0);
    }

    // A split block's first ticket is its own number, so that it can fetch pages at once. Chained items must be taken
    // in order by blocks that are running.
    __device__ __forceinline__ void run(const WorkList &list, WorkTotals totals) {
        int tickets = totals.items * job.kv_heads, ticket = S::CHAINS ? take_ticket(list) : blockIdx.x;
        while (ticket < tickets) {
            Item item = load_planned(list.items + ticket / job.kv_heads);
            bool gives_way = !S::CHAINS && item.key_count <= totals.keys * job.kv_heads / gridDim.x;
            if (item.key_count > 0) feed_item(item, ticket % job.kv_heads, gives_way);
            ticket = S::CHAINS ? take_ticket(list) : tickets <= gridDim.x ? tickets : gridDim.x + take_ticket(list);
        }
        feed_queries({}, 0);
        if (S::EXPANDERS) dismiss_expanders();
    }
};

// Calls body(index, the line of its first query's sums, its counter, item) for each item, by a whole warp.
template <typename S, typename Body>
__device__ __forceinline__ void follow_items(const AttentionJob &job, typename S::Shared &shared, Body body) {
    for (unsigned index = 0;; index++) {
        shared.item_ready.wait(index);
        Item item = shared.items[index % 2];
        int head = shared.heads[index % 2];
        if (item.query_count == 0) return;
        shared.queries_free.arrive();
        body(index, (size_t)head * job.sum_lines + item.sum_line,
             job.merged_segments + head * job.query_lines + item.query_line, item);
    }
}

template <typename S> __device__ __forceinline__ void await_turns(const AttentionJob &job, typename S::Shared &shared) {
    follow_items<S>(job, shared, [&](unsigned index, size_t line, const int *merged_segments, const Item &item) {
        if (item.segment > 0) {
            wait_for_segments(merged_segments, item.segment);
            Weighting merged[S::QUERIES / 32];
#pragma unroll
            for (int i = 0; i < S::QUERIES / 32; i++)
                merged[i] =
                    load_weighting(job.weightings + line + min(32 * i + (int)threadIdx.x % 32, item.query_count - 1));
#pragma unroll
            for (int i = 0; i < S::QUERIES / 32; i++) shared.merged[index % 2][32 * i + threadIdx.x % 32] = merged[i];
        }
        shared.turn_come[index % 2].arrive();
    });
}

template <typename S> __device__ __forceinline__ void pass_turns(const AttentionJob &job, typename S::Shared &shared) {
    follow_items<S>(job, shared, [&](unsigned index, size_t, int *merged_segments, const Item &item) {
        shared.turn_done[index % 2].wait(index / 2);
        if (threadIdx.x % 32 == 0) publish_segments(merged_segments, item.segment + 1);
        __syncwarp();
    });
}

// Run by each warpgroup.
template <typename S> struct Consumer {
    const AttentionJob &job;
    typename S::Shared &shared;
    const int block_warp = warp_index();
    const int warp = S::PARTS > 1 ? block_warp % S::PART_WARPS : block_warp; // in its part
    const int part = S::PARTS > 1 ? block_warp / S::PART_WARPS : 0;
    RingPlace<S::SLOTS> place = {(unsigned)part};
    int outbox = block_warp; // among `shared.scores`
    float scores[PAGE_TOKENS / 2], sums[S::CHUNKS * LINE_VALUES / 2];
    uint32_t weights[PAGE_TOKENS / 4];

    __device__ __forceinline__ void release(Barrier &barrier) {
        if (threadIdx.x % 32 == 0) barrier.arrive();
    }

    __device__ __forceinline__ unsigned next_tile() {
        auto [slot, lap] = place.advance(S::PARTS);
        shared.slot_filled[slot].wait(lap);
        return slot;
    }

    __device__ __forceinline__ void start_scoring(unsigned slot) {
        uint32_t queries = shared_offset(shared.queries[part * S::CHUNKS]) + warp / 4 * 64 * LINE_BYTES;
        uint64_t left = tile_descriptor(queries), right = tile_descriptor(shared_offset(shared.slots[slot]));
        matmuls_begin();
#pragma unroll
        for (int step = 0; step < 4 * S::CHUNKS; step++)
            start_scores(scores, left + (step / 4 * S::QUERIES * LINE_BYTES + step % 4 * 32) / 16,
                         right + (step / 4 * PAGE_CHUNK_BYTES + step % 4 * 32) / 16, step > 0);
        matmuls_commit();
    }

    __device__ __forceinline__ void start_summing(unsigned slot) {
        uint64_t values = tile_descriptor(shared_offset(shared.slots[slot]));
        pin(sums);
        pin(weights);
        matmuls_begin();
#pragma unroll
        for (int key = 0; key < PAGE_TOKENS; key += 16) {
            // An instruction must fit in the registers that the kernel starts with.
            constexpr int CHUNKS = MIN(S::CHUNKS, S::THREADS > 384 ? 2 : 4), SUMS = CHUNKS * LINE_VALUES / 2;
#pragma unroll
            for (int i = 0; i < S::CHUNKS / CHUNKS; i++)
                start_sums((float (&)[SUMS])sums[i * SUMS], weights + key / 4,
                           values + (i * CHUNKS * PAGE_CHUNK_BYTES + key * LINE_BYTES) / 16);
        }
        matmuls_commit();
    }

    __device__ __forceinline__ void finish_summing(unsigned slot) {
        matmuls_wait<0>();
        pin(sums);
        pin(weights);
        release(shared.slot_free[slot]);
    }

    // With the warp that has the other part of the same queries.
    __device__ __forceinline__ void meet_partner() const {
        if constexpr (S::PARTS > 1) asm volatile("bar.sync %0, 64;" ::"r"(1 + warp) : "memory");
    }

    // Each warp next writes where it has just read, so one barrier is enough.
    __device__ __forceinline__ void add_partners_scores() {
        constexpr int FOURS = PAGE_TOKENS / 8;
        int lane = threadIdx.x % 32;
#pragma unroll
        for (int i = 0; i < FOURS; i++)
            shared.scores[outbox][i][lane] = {scores[4 * i], scores[4 * i + 1], scores[4 * i + 2], scores[4 * i + 3]};
        meet_partner();
        outbox ^= S::PART_WARPS;
#pragma unroll
        for (int i = 0; i < FOURS; i++) {
            float4 four = shared.scores[outbox][i][lane];
            scores[4 * i] += four.x, scores[4 * i + 1] += four.y;
            scores[4 * i + 2] += four.z, scores[4 * i + 3] += four.w;
        }
    }

    __device__ __forceinline__ void weigh(Softmax &softmax, unsigned slot, int key, int key_count) {
        pin(scores);
        release(shared.slot_free[slot]);
        if (key + PAGE_TOKENS >= key_count) shared.queries_free.arrive();
        if constexpr (S::PARTS > 1) add_partners_scores();
        softmax.weigh(scores, key, job.score_scale);
        pin(scores);
    }

    // A page's softmax runs beside the sums of the page before it.
    __device__ __forceinline__ void run_item(unsigned index) {
        const Item &item = shared.items[index % 2];
        Softmax softmax(job, item, 16 * warp);
        int key_count = __shfl_sync(ALL_LANES, item.key_count, 0);
        unsigned keys = next_tile();
        start_scoring(keys);
#pragma unroll
        for (float &sum : sums) sum = 0;
        matmuls_wait<0>();
        weigh(softmax, keys, 0, key_count);
        pack_weights(weights, scores);
        for (int key = PAGE_TOKENS; key < key_count; key += PAGE_TOKENS) {
            keys = next_tile();
            start_scoring(keys);
            unsigned values_lap = place.lap, values = next_tile();
            start_summing(values);
            matmuls_wait<1>();
            weigh(softmax, keys, key, key_count);
            // This returns at once, but its branch keeps the compiler from waiting for the sums before the softmax.
            shared.slot_filled[values].wait(values_lap);
            finish_summing(values);
            softmax.follow_reference(sums);
            pack_weights(weights, scores);
        }
        unsigned values = next_tile();
        start_summing(values);
        softmax.finish();

        Destination destination(job, item, shared.heads[index % 2], 16 * warp, part * S::CHUNKS * LINE_VALUES);
        bool merges = S::CHAINS && item.segment > 0;
        Weighting merged[2] = {};
        if constexpr (S::CHAINS) {
            shared.turn_come[index % 2].wait(index / 2);
            for (int i = 0; i < 2; i++) merged[i] = shared.merged[index % 2][16 * warp + threadIdx.x % 32 / 4 + 8 * i];
        }
        finish_summing(values);
        if (merges)
            destination.merge<true>(sums, softmax, merged);
        else
            destination.store(sums, softmax);
        __syncwarp();
        if (S::CHAINS) release(shared.turn_done[index % 2]);
    }

    __device__ __forceinline__ void run() {
        for (unsigned index = 0;; index++) {
            shared.item_ready.wait(index);
            if (__all_sync(ALL_LANES, shared.items[index % 2].query_count == 0)) break;
            run_item(index);
        }
    }
};

#endif

template <typename S>
__global__ void __launch_bounds__(S::THREADS, 1) items_kernel(const __grid_constant__ AttentionJob job) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    constexpr Mode MODE = S::CHAINS ? CHAINED : SPLIT;
    extern __shared__ __align__(1024) char hopper_shared[];
    auto &shared = *(typename S::Shared *)hopper_shared;
    let_next_kernel_start();
    WorkTotals totals = load_planned(job.lists[MODE].totals);
    if (blockIdx.x > 0 && blockIdx.x >= totals.items * job.kv_heads) return;

    if (threadIdx.x == 0) {
        for (auto &codes : shared.codes) codes.arrived.init(1);
        for (Barrier &barrier : shared.slot_filled) barrier.init(MAX(S::EXPANDERS, 1));
        for (Barrier &barrier : shared.slot_free) barrier.init(S::PART_WARPS);
        shared.item_ready.init(1);
        for (Barrier &barrier : shared.turn_come) barrier.init(32);
        for (Barrier &barrier : shared.turn_done) barrier.init(S::WARPS);
        shared.queries_free.init(32 * (S::WARPS + (S::CHAINS ? 2 : 0))); // every thread reads the items
        asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    }
    __syncthreads();
    if (threadIdx.x >= 32 * S::WARPS) {
        if (S::MOVES_REGISTERS) asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
        int helper = warp_index() - S::WARPS;
        if (helper == S::EXPANDERS) Feeder<S>{job, shared}.run(job.lists[MODE], totals);
        if constexpr (S::CHAINS) {
            if (helper == S::EXPANDERS + 1) await_turns<S>(job, shared);
            if (helper == S::EXPANDERS + 2) pass_turns<S>(job, shared);
        }
        if constexpr (S::EXPANDERS > 0) {
            if (helper < S::EXPANDERS)
                with_codes(job.kv_type, [&](auto codes) { expand_tiles<S, decltype(codes)>(shared, helper); });
        }
    } else {
        if (S::MOVES_REGISTERS) asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(S::CONSUMER_REGISTERS));
        Consumer<S>{job, shared}.run();
    }
#endif
}

template <typename S> cudaError_t launch_shape(const Launch *launch, const AttentionJob &job) {
    Grid grid = {(unsigned)launch->multiprocessors, S::THREADS, sizeof(typename S::Shared)};
    return launch_kernel<items_kernel<S>>(launch, grid, job);
}

template <int HEAD_SIZE, Mode MODE> cudaError_t launch_items(const Launch *launch, const AttentionJob &job) {
    return job.kv_type == KV_F16 ? launch_shape<Shape<HEAD_SIZE, MODE, false>>(launch, job)
                                 : launch_shape<Shape<HEAD_SIZE, MODE, true>>(launch, job);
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

cudaError_t attention_hopper_launch(const Launch *launch, const AttentionJob &job, Mode mode) {
    return mode == SPLIT ? launch_mode<SPLIT>(launch, job) : launch_mode<CHAINED>(launch, job);
}
