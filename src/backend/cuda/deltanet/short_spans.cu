// The delta rule over short spans, in one kernel where a block takes one value head of one span at a time. It computes
// the open chunk anew from its raw rows, and writes the matrix only when a chunk ends.
#include "backend/cuda/deltanet/hopper.cuh"

namespace {

static_assert(SHORT_SPAN_ROWS <= INLINE_SNAPSHOT_ROWS_MIN, "this kernel takes no inline snapshots");
constexpr int WARPS = HEAD_WARPS, THREADS = 32 * WARPS, RESIDENT_BLOCKS = 2;
constexpr int SLOTS = HISTORY + ROUND_UP(CHUNK - 1 + TENTATIVE_ROWS_MAX + SHORT_SPAN_ROWS, CHUNK);
constexpr int KEPT_SLOTS = KEPT_ROWS + TENTATIVE_ROWS_MAX;
// All warps multiply by the matrix. Before that the last ones compute the Gram matrix, and afterwards the first solves.
constexpr int FIRST_GRAM_WARP = WARPS - GRAM_WARPS;

// It is small enough to fit beside a matmul's block.
struct Staged {
    KeyTile tile;
    union {
        PaddedRow window[WINDOW], results[CHUNK];
        float4 solvers_cells[Cells::TILES][32];
    };
    union {
        Gram gram;
        ChunkWeights weights;
    };
    float4 value_taps[HEAD], norm_weights[HEAD_QUADS];
    float2 gates[CHUNK];
    // Slot 0 is of the row HISTORY before the first chunk.
    const float4 *sources[PART_COUNT][SLOTS];
    const float *gate_sources[2][SLOTS];
    // Where the last rows are to be kept, if anywhere.
    float4 *targets[PART_COUNT][KEPT_SLOTS];
    float2 *gate_targets[KEPT_SLOTS];
    DeviceSpan spans[2]; // of this item and the next
    bool is_last_reader;
};

template <typename T> __device__ __forceinline__ T load_global(const T *from) {
    __builtin_assume(__isGlobal(from));
    return *from;
}

// Some of a block's warps meet at a barrier of their own. Those that only arrive go on at once.
template <int BARRIER, int COUNT> __device__ __forceinline__ void meet(bool waits = true) {
    if (waits)
        asm volatile("barrier.sync %0, %1;" ::"n"(BARRIER), "n"(32 * COUNT) : "memory");
    else
        asm volatile("barrier.arrive %0, %1;" ::"n"(BARRIER), "n"(32 * COUNT) : "memory");
}

// One value head of one span.
struct Item {
    int span, member;
    Heads heads;

    __device__ __forceinline__ Item(const DeltaJob &job, unsigned index) {
        unsigned group = index / job.ratio;
        span = group / job.key_heads, member = index - group * job.ratio;
        heads = job.heads(group - span * job.key_heads, member);
    }

    __device__ __forceinline__ void prefetch_state(const DeltaJob &job, const DeviceSpan &of) const {
        int kept_bytes = (HISTORY + rows_open_at(of, -of.unfolded_count)) * HEAD * sizeof(float);
        prefetch_to_l2(job.kept_rows(of.state, heads, VALUE), kept_bytes);
        if (member == 0) {
            prefetch_to_l2(job.kept_rows(of.state, heads, KEY), kept_bytes);
            prefetch_to_l2(job.kept_rows(of.state, heads, QUERY), HISTORY * HEAD * sizeof(float));
        }
        prefetch_to_l2(job.kept_gates(of.state, heads.value), CHUNK * sizeof(float2));
        prefetch_to_l2(job.matrix(of.state, heads.value), HEAD * HEAD * sizeof(float));
    }
};

// Rows are known by their slots here, and a chunk by its first slot less HISTORY.
template <bool HOPPER> struct Block {
    const DeltaJob &job;
    Staged &staged;
    Item item;
    int lane = threadIdx.x % 32, warp = warp_index();
    int order = (warp + WARPS - 1) % WARPS; // in which warps take rows, with the solver last
    Heads heads = item.heads;
    int first_own, end_own, step_row_offset; // from a slot to a row of the step
    int first_kept, stored_after;            // the chunk after which the matrix is stored, if there is one
    void *state;
    Cells cells;
    Recalled recalled;
    ChunkRows values;

    __device__ __forceinline__ void start_constants() const {
        int quad = threadIdx.x - HEAD;
        if (quad < 0) {
            start_copy(&staged.value_taps[threadIdx.x], job.taps(heads, VALUE) + threadIdx.x);
        } else if (quad < HEAD_QUADS) {
            if (job.norm_weight) start_copy(&staged.norm_weights[quad], job.norm_weight + quad);
        }
    }

    // Finds all addresses at once, with a thread for each, so that no later row waits for one. While the state stays in
    // the chunk that it was in, it only gains rows.
    __device__ __forceinline__ void plan(const DeviceSpan &span) {
        int start = first_chunk_start(span), oldest = start - HISTORY, part = warp / 2;
        InlineSnapshot stop = {span.row_count - span.tentative_count, (Slab *)span.state};
        int next_start = stop.row_count - rows_open_at(span, stop.row_count);
        first_own = -oldest, end_own = span.row_count - oldest, step_row_offset = span.first_row + oldest;
        first_kept = (next_start == start ? -span.unfolded_count : next_start - HISTORY) - oldest;
        stored_after = next_start - start - CHUNK, state = span.state;
#pragma unroll 1
        for (int first = warp % 2 * 32; first < min(end_own + CHUNK, SLOTS); first += 64) {
            int slot = min(first + lane, SLOTS - 1), row = oldest + slot;
            bool is_kept = slot >= first_kept && slot < end_own;
            if (part < PART_COUNT) {
                staged.sources[part][slot] = job.raw_row(span, row, heads, part);
                if (is_kept) staged.targets[part][slot - first_kept] = job.row_target(span, stop, row, heads, part);
            } else {
                GateSources sources = job.gate_sources(span, max(row, start), heads.value);
                staged.gate_sources[0][slot] = sources.a, staged.gate_sources[1][slot] = sources.b;
                if (is_kept) staged.gate_targets[slot - first_kept] = job.gates_target(span, stop, row, heads.value);
            }
        }
        // The keys and gates of the rows that a chunk lacks must be finite.
        for (int t = warp; t < CHUNK; t += WARPS) staged.tile.store(KEY, t, {});
        if (threadIdx.x < CHUNK) staged.gates[threadIdx.x] = {};
    }

    __device__ __forceinline__ float4 raw_quad(int part, int slot) const {
        return load_global(staged.sources[part][slot] + lane);
    }

    // Prepares the keys, queries and gates of some of a chunk's rows, two to a warp. Only the span's own need queries.
    // With the chunk's last rows come the raw values of all.
    __device__ __forceinline__ void take_rows(int chunk, int first, int end) const {
        int gate_slot = chunk + HISTORY + lane, query_count = end - max(first, first_own);
        bool has_gates = warp == 0 && gate_slot >= first && gate_slot < end;
        int query_warps = query_count > 2 ? WARPS / 2 : query_count > 0, part = order < query_warps ? QUERY : KEY;
        int stride = 2 * (part == QUERY ? query_warps : WARPS - query_warps);
        first = part == QUERY ? end - query_count + 2 * order : first + 2 * (order - query_warps);
        KeyMixer mixer(job.taps(heads, part));
        float decay_rate = job.decay_rate[heads.value], decay_bias = job.decay_bias[heads.value];
        if (query_count > 0) wait_for_earlier_kernels();

        float4 raw[HISTORY + 2] = {};
        auto load_pair = [&] {
#pragma unroll
            for (int i = 0; i < HISTORY + 2; i++) raw[i] = raw_quad(part, min(first - HISTORY + i, end - 1));
        };
        if (first < end) load_pair();
        float2 gates = {};
        if (has_gates)
            gates = {load_global(staged.gate_sources[0][gate_slot]), load_global(staged.gate_sources[1][gate_slot])};
        if (query_count > 0 || end == chunk + WINDOW)
#pragma unroll
            for (int i = 0, slot = warp; i < CEIL_DIV(WINDOW, WARPS); i++, slot += WARPS)
                if (slot < WINDOW)
                    start_copy(&staged.window[slot].quads[lane], staged.sources[VALUE][chunk + slot] + lane);

        if (has_gates) staged.gates[lane] = gates_of(gates, decay_rate, decay_bias);
        auto mix = [&](int i) { return mixer.mix(raw[i], raw[i + 1], raw[i + 2], raw[i + 3]); };
#pragma unroll 1
        while (first + 1 < end) {
            float4 mixed[2] = {mix(0), mix(1)};
            int t = first - HISTORY - chunk;
            first += stride;
            if (first < end) load_pair();
            staged.tile.store(part, t, mixed[0]);
            staged.tile.store(part, t + 1, mixed[1]);
        }
        if (first < end) staged.tile.store(part, first - HISTORY - chunk, mix(0));
        if constexpr (HOPPER) show_to_matmuls();
    }

    // All of a chunk that does not need its weights.
    __device__ __forceinline__ void multiply(bool is_whole) {
        finish_copies();
        if (warp >= FIRST_GRAM_WARP) {
            staged.gram.compute(staged.tile, warp - FIRST_GRAM_WARP);
            if (!is_whole) meet<1, GRAM_WARPS + 1>(false);
        }
        recalled = {};
        if constexpr (HOPPER)
            start_recall<true>(cells, staged.tile, recalled), finish_products(recalled.tiles);
        else
            cells.recall(staged.tile, recalled);
        int value = ChunkRows::first_value(warp);
        RawValues raw;
        raw.load([&](int slot) { return staged.window[slot].pair(value); });
        values = raw.mix(staged.value_taps[value], staged.value_taps[value + 1]);
    }

    // Calls `meanwhile` while z is on its way, and after that the chunk's weights are there.
    template <typename Work> __device__ __forceinline__ Surprises store_outputs(int chunk, int end, Work meanwhile) {
        int slot = max(chunk + HISTORY, first_own) + 2 * order;
        bool has_output = slot < end;
        slot += lane / 16;
        OutputGate gate = {};
        if (has_output) gate.load_z(job.z_row(step_row_offset + min(slot, end - 1), heads.value));
        meanwhile();
        __syncthreads();

        Surprises surprises(staged.weights);
        surprises.compare(values, recalled);
        ChunkRows results = surprises.results(recalled);
#pragma unroll
        for (int i = 0; i < 4; i++)
            staged.results[results.row(i / 2, i % 2)].pair(results.first_value(warp)) = results.pair(i / 2, i % 2);
        __syncthreads();
        if (has_output) {
            gate.load_weights(job, staged.norm_weights);
            gate.store(job, slot < end, step_row_offset + slot, heads.value,
                       staged.results[(slot - HISTORY) % CHUNK].quads);
        }
        return surprises;
    }

    // The solver needs the registers that its cells are in, and so lays them where the values were.
    __device__ __forceinline__ void end_chunk(int chunk) {
        meet<2, WARPS>(warp == 0);
        Surprises surprises = store_outputs(chunk, chunk + WINDOW, [&] {
            if (warp > 0) return;
            cells.store(&staged.solvers_cells[0][lane]);
            staged.weights.solve(staged.gram, staged.gates);
            cells.load(&staged.solvers_cells[0][lane]);
        });
        Halves changes = surprises.changes();
        cells.decay(staged.weights);
        if constexpr (HOPPER)
            pin(cells.tiles), start_product(cells.tiles, changes, staged.tile, 0), finish_products(cells.tiles);
        else
            cells.add(changes, staged.tile);
        if (chunk == stored_after) wait_for_earlier_kernels(), cells.store(Cells::place(job, state, heads.value, warp));
        __syncthreads();
    }

    // By all but the solver. Rows may take each other's places, so all are read before any is written. A key head's
    // old rows are needed by several blocks, so the last to come here writes the new ones.
    __device__ __forceinline__ void keep_rows() const {
        constexpr int KEEPERS = WARPS - 1, ROUNDS = CEIL_DIV(KEPT_SLOTS, KEEPERS);
        float4 raw[ROUNDS][PART_COUNT] = {};
        float gates[ROUNDS] = {};
#pragma unroll
        for (int i = 0, slot = first_kept + order; i < ROUNDS; i++, slot += KEEPERS) {
            if (slot >= end_own) break;
#pragma unroll
            for (int part = 0; part < PART_COUNT; part++) raw[i][part] = raw_quad(part, slot);
            gates[i] = load_global(staged.gate_sources[lane % 2][slot]);
        }
        unsigned *readers = job.history_readers + (item.span * job.key_heads + heads.key);
        if (threadIdx.x == 32 * GRAM_WARPS - 1)
            staged.is_last_reader = atomicInc(readers, job.ratio - 1) == job.ratio - 1;
        meet<3, KEEPERS>();
        bool keeps_shared = staged.is_last_reader;
#pragma unroll
        for (int i = 0, index = order; i < ROUNDS; i++, index += KEEPERS) {
            if (first_kept + index >= end_own) break;
#pragma unroll
            for (int part = 0; part < PART_COUNT; part++) {
                float4 *to = staged.targets[part][index];
                if (to && (part == VALUE || keeps_shared)) __stcg(to + lane, raw[i][part]);
            }
            float *to = (float *)staged.gate_targets[index];
            if (to && lane < 2) __stcg(to + lane, gates[i]);
        }
    }

    // A block that `starts_early` takes the rows before the span apart, while the kernel before it still runs.
    // It does `midway` once it has all its rows.
    template <typename Work> __device__ __forceinline__ void run(bool starts_early, Work midway) {
        int chunk = 0;
#pragma unroll 1
        for (int first = HISTORY, end;; first = end) {
            end = min(chunk + WINDOW, starts_early && first < first_own ? first_own : end_own);
            take_rows(chunk, first, end);
            if (end < min(chunk + WINDOW, end_own)) continue;
            if (end == end_own) midway();
            multiply(end == chunk + WINDOW);
            if (end < chunk + WINDOW) break;
            end_chunk(chunk);
            chunk += CHUNK;
            if (end < end_own) continue;
            if (warp > 0) keep_rows();
            return;
        }
        store_outputs(chunk, end_own, [&] {
            if (warp > 0) return keep_rows();
            meet<1, GRAM_WARPS + 1>();
            staged.weights.solve(staged.gram, staged.gates);
        });
    }
};

// A block takes every so many items. Loads that wait for memory hold up all others of their multiprocessor, so each
// state is brought to L2 first: the first item's while the block sleeps, and the others' during the item before.
template <bool HOPPER>
__global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS)
    short_span_kernel(DeviceStep step, const __grid_constant__ DeltaJob job) {
    constexpr int PREFETCH_NANOSECONDS = 1000;
    __shared__ __align__(KeyTile::ALIGNMENT) Staged staged;
    let_next_kernel_start();
    unsigned item_count = step.shape.span_count * job.value_heads;
    auto start_span = [&](unsigned index, int place) {
        if (threadIdx.x < sizeof(DeviceSpan) / 8 && index < item_count)
            asm volatile(
                "cp.async.ca.shared.global [%0], [%1], 8;" ::"r"(shared_offset(&staged.spans[place]) + 8 * threadIdx.x),
                "l"((const uint64_t *)&step.spans[index / job.value_heads] + threadIdx.x)
                : "memory");
    };
    start_span(blockIdx.x, 0);
    start_span(blockIdx.x + gridDim.x, 1);
    if constexpr (COMPILES_HOPPER || !HOPPER)
#pragma unroll 1
        for (unsigned index = blockIdx.x, place = 0; index < item_count; index += gridDim.x, place ^= 1) {
            finish_copies();
            Block<HOPPER> block = {job, staged, Item(job, index)};
            const DeviceSpan &span = staged.spans[place];
            bool is_first = index == blockIdx.x, is_short = __any_sync(ALL_LANES, span.row_count <= SHORT_SPAN_ROWS);
            bool continues = has_matrices(span);
            if (HOPPER && is_first && threadIdx.x == 32) block.item.prefetch_state(job, span);
            if (is_short) block.start_constants(), block.plan(span);
            __syncthreads();
            start_span(index + 2 * gridDim.x, place);
            if (!is_short) continue;
            if (HOPPER && is_first) __nanosleep(PREFETCH_NANOSECONDS);
            block.cells.resume(Cells::place(job, block.state, block.heads.value, block.warp), continues);
            block.run(is_first, [&] {
                if (HOPPER && block.warp == 3 && block.lane == 0 && index + gridDim.x < item_count)
                    Item(job, index + gridDim.x).prefetch_state(job, staged.spans[place ^ 1]);
            });
        }
    wait_for_earlier_kernels();
}

} // namespace

cudaError_t delta_short_spans_launch(const Launch *launch, const DeviceStep &step, const DeltaJob &job) {
    Grid grid = {(unsigned)MIN(step.shape.span_count * job.value_heads, RESIDENT_BLOCKS * launch->multiprocessors),
                 THREADS};
    return launch->hopper ? launch_kernel<short_span_kernel<true>>(launch, grid, step, job)
                          : launch_kernel<short_span_kernel<false>>(launch, grid, step, job);
}
