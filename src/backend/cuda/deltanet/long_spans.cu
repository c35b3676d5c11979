// The delta rule over long spans. All chunks are prepared side by side, and in the scan each value head goes through
// them in order. Where the scan leaves enough multiprocessors free, those prepare the chunks just ahead of it.
// Otherwise a kernel before it does.
#include "backend/cuda/deltanet/hopper.cuh"
#include "backend/cuda/deltanet/prepare.cuh"

namespace {

__global__ void __launch_bounds__(PREPARER_THREADS, 5)
    prepare_kernel(DeviceStep step, const __grid_constant__ DeltaJob job) {
    __shared__ Preparer<1> preparer;
    let_next_kernel_start();
    for_each_long_span(step, [&](const DeviceSpan &span, int first_chunk, int chunk_count) {
        int chunk = blockIdx.y - first_chunk;
        if (chunk >= 0 && chunk < chunk_count)
            preparer.run(job, span, blockIdx.x, blockIdx.y, first_chunk_start(span) + chunk * CHUNK);
    });
    wait_for_earlier_kernels();
}

// The scan's blocks along y. First come those that prepare chunks, if any, so that they run whenever others wait for
// them. The shape does not say how many spans are long, so a few sets of the others take turns at those that are.
struct ScanGrid {
    int preparers, sets;
};

// In the scan some warps keep the matrix, and do only what the next chunk must wait for. A team of four more serves
// them: it fetches the chunks ahead, convolves their values, and norms the results.
//
// On Hopper two blocks share a head. Each keeps half of its values, and norms half of a chunk's rows. Two teams
// take turns there.
template <bool HOPPER> struct Scan {
    static constexpr int BLOCKS = HOPPER ? 2 : 1, NORMED_ROWS = CHUNK / BLOCKS;
    static constexpr int KEEPERS = HEAD_WARPS / BLOCKS, SERVERS = 4, TEAMS = BLOCKS;
    static constexpr int THREADS = 32 * (KEEPERS + TEAMS * SERVERS);
    static constexpr int STAGES = HOPPER ? 4 : 2, ALIGNMENT = HOPPER ? KeyTile::ALIGNMENT : KeyTile::LINE_BYTES;
    // A chunk is fetched once both blocks have computed the one that was in its stage. The other block has then normed
    // the one before that in the stage, so with twice as many places for results, none needs to be waited for.
    static constexpr int PLACES = BLOCKS * STAGES;

    struct alignas(ALIGNMENT) Stage {
        KeyTile tile;
        ChunkWeights weights;
        float4 values[KEEPERS][2][32]; // the tiles of ChunkRows
    };

    struct Shared {
        Stage stages[STAGES];
        PaddedRow results[PLACES][NORMED_ROWS];
        uint64_t fetched[STAGES], computed[PLACES];
    };

    const DeltaJob &job;
    Shared &shared;
    ScanGrid grid;
    int lane = threadIdx.x % 32, warp = warp_index(), block = HOPPER ? blockIdx.x : 0;
    unsigned place = blockIdx.y - grid.preparers, set = place / job.value_heads, member = place % job.ratio;
    Heads heads = job.heads(place % job.value_heads / job.ratio, member);

    // A turn counts the chunks that the block has taken, of all its spans.
    __device__ __forceinline__ Barrier fetched(unsigned turn) const {
        return {shared_offset(&shared.fetched[turn % STAGES])};
    }

    __device__ __forceinline__ Barrier computed(unsigned turn) const {
        return {shared_offset(&shared.computed[turn % PLACES])};
    }

    __device__ __forceinline__ void create_barriers() const {
        if (threadIdx.x < STAGES) fetched(threadIdx.x).create(32 * SERVERS * (HOPPER ? 1 : 2));
        if (threadIdx.x < PLACES) computed(threadIdx.x).create(HOPPER ? 1 : 32 * KEEPERS);
        if constexpr (HOPPER) {
            asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
            meet_other_block();
        } else {
            __syncthreads();
        }
    }

    __device__ __forceinline__ void await_chunk(unsigned turn) const {
        fetched(turn).await(turn / STAGES % 2);
    }

    // Does `meanwhile` while the changes are added.
    template <typename Work>
    __device__ __forceinline__ ChunkRows advance(Cells &cells, const Stage &stage, Work meanwhile) const {
        Recalled recalled;
        if constexpr (HOPPER)
            start_recall<false>(cells, stage.tile, recalled);
        else
            cells.recall(stage.tile, recalled);
        Surprises surprises(stage.weights);
        ChunkRows values;
#pragma unroll
        for (int i = 0; i < 2; i++) *(float4 *)values.tiles[i] = stage.values[warp][i][lane];
        cells.decay(stage.weights);
        if constexpr (HOPPER) finish_products(recalled.tiles);
        surprises.compare(values, recalled);
        Halves changes = surprises.changes();
        ChunkRows results = surprises.results(recalled);
        if constexpr (HOPPER)
            pin(cells.tiles), start_product(cells.tiles, changes, stage.tile, 0);
        else
            cells.add(changes, stage.tile);
        meanwhile();
        if constexpr (HOPPER) finish_products(cells.tiles);
        return results;
    }

    // This also says that the warp has done with the stage.
    __device__ __forceinline__ void hand_over(const ChunkRows &results, unsigned turn) const {
#pragma unroll
        for (int i = 0; i < 4; i++) {
            int tile = i / 2, row = results.row(HOPPER ? 0 : tile, i % 2);
            float2 &to = shared.results[turn % PLACES][row].pair(results.first_value(block * KEEPERS + warp));
            if constexpr (HOPPER)
                send_pair(tile, to, results.pair(tile, i % 2), computed(turn));
            else
                to = results.pair(tile, i % 2);
        }
        if (!HOPPER) computed(turn).arrive();
    }

    // A block alone has read the old values that it replaces, and the old keys, queries and gates were read as the
    // chunks were prepared. A row may take the place of the one CHUNK or RING_POSITIONS before it, which the same
    // thread has read by then.
    __device__ __forceinline__ void keep_inputs(const DeviceSpan &span) const {
        constexpr int QUADS = HEAD_QUADS / BLOCKS, ROWS = 32 * KEEPERS / QUADS, BATCH = CEIL_DIV(KEPT_ROWS, ROWS);
        static_assert(CHUNK % ROWS == 0 && RING_POSITIONS % ROWS == 0);
        int quad = block * QUADS + threadIdx.x % QUADS;
#pragma unroll 1
        for (int index = 0; index <= span.snapshot_count; index++) {
            InlineSnapshot stop = stop_of(span, index);
            int first = stop.row_count - rows_open_at(span, stop.row_count) - HISTORY + threadIdx.x / QUADS;
            int end = index < span.snapshot_count ? stop.row_count : span.row_count;
#pragma unroll 1
            for (; first < end; first += BATCH * ROWS) {
                float4 raw[BATCH][PART_COUNT];
                float2 raw_gates[BATCH];
#pragma unroll
                for (int i = 0; i < BATCH; i++) {
                    int row = min(first + i * ROWS, end - 1);
                    for (int part = 0; part < PART_COUNT; part++)
                        raw[i][part] = job.raw_row(span, row, heads, part)[quad];
                    raw_gates[i] = job.raw_gates(span, row, heads.value);
                }
#pragma unroll
                for (int i = 0, row = first; i < BATCH && row < end; i++, row += ROWS) {
                    float2 *gates = job.gates_target(span, stop, row, heads.value);
                    if (quad == 0 && gates) *gates = raw_gates[i];
                    for (int part = 0; part < PART_COUNT; part++) {
                        float4 *to = job.row_target(span, stop, row, heads, part);
                        if (to && (part == VALUE || member == 0)) to[quad] = raw[i][part];
                    }
                }
            }
        }
    }

    __device__ __forceinline__ void compute(const DeviceSpan &span, unsigned turn) const {
        int head_warp = block * KEEPERS + warp, stops_passed = 0;
        Cells cells;
        cells.resume(Cells::place(job, span.state, heads.value, head_warp), has_matrices(span));
        InlineSnapshot stop = stop_of(span, 0);
        wait_for_earlier_kernels();
        await_chunk(turn);
#pragma unroll 1
        for (int start = first_chunk_start(span);; start += CHUNK, turn++) {
#pragma unroll 1
            for (; stop.row_count < start + CHUNK; stop = stop_of(span, ++stops_passed))
                cells.store(Cells::place(job, stop.state, heads.value, head_warp));
            if (start >= span.row_count) break;
            ChunkRows results = advance(cells, shared.stages[turn % STAGES], [&] {
                if (start + CHUNK < span.row_count) await_chunk(turn + 1);
            });
            hand_over(results, turn);
        }
        keep_inputs(span);
        __syncwarp();
    }

    template <typename T> __device__ __forceinline__ static void copy_whole(T &to, const T &from) {
#pragma unroll
        for (int first = 0; first < sizeof(T) / sizeof(uint4); first += 32 * SERVERS) {
            int i = first + threadIdx.x % (32 * SERVERS);
            if (i < sizeof(T) / sizeof(uint4)) start_copy((uint4 *)&to + i, (const uint4 *)&from + i);
        }
    }

    // The copy engine reads from L2, where a chunk is once it has readers.
    __device__ __forceinline__ int readers_of(int chunk) const {
        return grid.preparers ? *(volatile int *)&job.chunk_readers[chunk * job.key_heads + heads.key] : 1;
    }

    // `readers` is from an earlier look, so that this one is seldom needed.
    __device__ __forceinline__ void fetch(int chunk, int readers, unsigned turn) const {
        Stage &stage = shared.stages[turn % STAGES];
        const KeyTile &tile = job.tiles[chunk * job.key_heads + heads.key];
        const ChunkWeights &weights = job.chunk_weights[chunk * job.value_heads + heads.value];
        if constexpr (HOPPER) {
            if (warp % SERVERS != SERVERS - 1) return;
            while (__any_sync(ALL_LANES, readers == 0)) readers = readers_of(chunk);
            if (lane == 0) {
                fetch_for_both(stage.tile, tile, fetched(turn));
                fetch_for_both(stage.weights, weights, fetched(turn));
                if (grid.preparers) atomicSub(&job.chunk_readers[chunk * job.key_heads + heads.key], 1);
            }
            __syncwarp();
        } else {
            copy_whole(stage.tile, tile);
            copy_whole(stage.weights, weights);
            fetched(turn).arrive_after_copies();
        }
    }

    __device__ __forceinline__ void await_results(unsigned turn) const {
        if constexpr (HOPPER)
            if (threadIdx.x % (32 * SERVERS) == 0)
                expect_bytes(computed(turn), NORMED_ROWS * HEAD * sizeof(float)), computed(turn).arrive();
        computed(turn).await(turn / PLACES % 2);
    }

    // Of the tasks that a server has in each chunk, the keeper whose values it convolves.
    __device__ __forceinline__ int keeper_of(int task) const {
        return task * SERVERS + warp % SERVERS;
    }

    // And the row that this half of its warp norms, among the block's.
    __device__ __forceinline__ int row_of(int task) const {
        return 2 * keeper_of(task) + lane / 16;
    }

    __device__ __forceinline__ void load_values(RawValues &raw, const DeviceSpan &span, int start, int value) const {
        if (start >= HISTORY && start + CHUNK <= span.row_count) {
            const float2 *first = (const float2 *)job.own_row(span, start - HISTORY, heads, VALUE) + value / 2;
            return raw.load([&](int slot) { return first[slot * 2 * job.row_quads()]; });
        }
        // A lane finds each row's address.
        uintptr_t own = (uintptr_t)job.raw_row(span, start - HISTORY + lane, heads, VALUE);
        raw.load([&](int slot) { return ((const float2 *)__shfl_sync(ALL_LANES, own, slot))[value / 2]; });
    }

    // Asks L2 for the z of one chunk and the values of another, with a thread for each line.
    __device__ __forceinline__ void prefetch_rows(const DeviceSpan &span, int z_start, int value_start) const {
        constexpr unsigned LINE_QUADS = 8, ROW_LINES = HEAD_QUADS / LINE_QUADS, LINES = NORMED_ROWS * ROW_LINES;
        unsigned line = threadIdx.x % (32 * SERVERS);
        if (line < LINES) {
            int row = z_start + block * NORMED_ROWS + line / ROW_LINES;
            if (row >= 0 && row < span.row_count)
                prefetch(job.z_row(span.first_row + row, heads.value) + line % ROW_LINES * LINE_QUADS);
        } else if (line < 2 * LINES) {
            int row = value_start + line % LINES / (ROW_LINES / BLOCKS);
            if (row >= 0 && row < span.row_count)
                prefetch(job.own_row(span, row, heads, VALUE) + block * HEAD_QUADS / BLOCKS +
                         line % (ROW_LINES / BLOCKS) * LINE_QUADS);
        }
    }

    // A round norms chunk `i`, and gives its stage to the one STAGES on. Its loads start before it waits.
    __device__ __forceinline__ void serve(const DeviceSpan &span, int first_chunk, int chunk_count,
                                          unsigned first_turn) const {
        constexpr int TASKS = KEEPERS / SERVERS;
        OutputGate gate;
        gate.load_weights(job, job.norm_weight);
        int values[TASKS];
        float4 taps[TASKS][2];
#pragma unroll
        for (int task = 0; task < TASKS; task++) {
            values[task] = ChunkRows::first_value(block * KEEPERS + keeper_of(task));
            for (int k = 0; k < 2; k++) taps[task][k] = job.taps(heads, VALUE)[values[task] + k];
        }
        wait_for_earlier_kernels();
#pragma unroll 1
        for (int i = (first_turn + warp / SERVERS) % TEAMS - STAGES; i < chunk_count; i += TEAMS) {
            int start = first_chunk_start(span) + i * CHUNK, ahead = first_chunk + i + STAGES;
            bool fetches = i + STAGES < chunk_count;
            unsigned turn = first_turn + i;
            Stage &stage = shared.stages[turn % STAGES];
            int readers = HOPPER && fetches && warp % SERVERS == SERVERS - 1 ? readers_of(ahead) : 0;
            RawValues raw[TASKS] = {};
            OutputGate gates[TASKS];
#pragma unroll
            for (int task = 0; task < TASKS; task++) {
                int row = min(max(start + block * NORMED_ROWS + row_of(task), 0), span.row_count - 1);
                gates[task] = gate;
                gates[task].load_z(job.z_row(span.first_row + row, heads.value));
                if (fetches) load_values(raw[task], span, start + STAGES * CHUNK, values[task]);
            }
            prefetch_rows(span, start + 2 * TEAMS * CHUNK, start + (STAGES + 2 * TEAMS) * CHUNK);
            if (i >= 0) await_results(turn);
            if (fetches) fetch(ahead, readers, turn);
#pragma unroll
            for (int task = 0; task < TASKS && i >= 0; task++) {
                int row = start + block * NORMED_ROWS + row_of(task);
                gates[task].store(job, row >= 0 && row < span.row_count, span.first_row + row, heads.value,
                                  shared.results[turn % PLACES][row_of(task)].quads);
            }
            if (!fetches) continue;
#pragma unroll
            for (int task = 0; task < TASKS; task++) {
                ChunkRows mixed = raw[task].mix(taps[task][0], taps[task][1]);
                for (int k = 0; k < 2; k++) stage.values[keeper_of(task)][k][lane] = *(float4 *)mixed.tiles[k];
            }
            fetched(turn).arrive();
        }
    }

    template <bool KEEPS> __device__ __forceinline__ void take_spans(const DeviceStep &step) const {
        unsigned turn = 0, spans_passed = 0;
        for_each_long_span(step, [&](const DeviceSpan &span, int first_chunk, int chunk_count) {
            if (spans_passed++ % grid.sets != set) return;
            if constexpr (KEEPS)
                compute(span, turn);
            else
                serve(span, first_chunk, chunk_count, turn);
            turn += chunk_count;
        });
    }

    // Each team of the block takes every so many of the key heads' chunks, in the order in which they are needed.
    __device__ __forceinline__ void prepare(const DeviceStep &step) const {
        constexpr int OWN_TEAMS = THREADS / PREPARER_THREADS;
        static_assert(OWN_TEAMS * sizeof(Preparer<OWN_TEAMS>) <= sizeof(Shared));
        auto &preparer = ((Preparer<OWN_TEAMS> *)&shared)[warp / GRAM_WARPS];
        unsigned item = warp / GRAM_WARPS * grid.preparers * BLOCKS + blockIdx.y * BLOCKS + block;
        for_each_long_span(step, [&](const DeviceSpan &span, int first_chunk, int chunk_count) {
#pragma unroll 1
            for (; item < (first_chunk + chunk_count) * job.key_heads; item += grid.preparers * BLOCKS * OWN_TEAMS) {
                int chunk = item / job.key_heads;
                preparer.run(job, span, item % job.key_heads, chunk,
                             first_chunk_start(span) + (chunk - first_chunk) * CHUNK);
                preparer.meet_team();
                if (threadIdx.x % PREPARER_THREADS == PREPARER_THREADS - 1)
                    asm volatile("st.release.gpu.global.s32 [%0], %1;" ::"l"(job.chunk_readers + item),
                                 "r"(BLOCKS * job.ratio)
                                 : "memory");
                __syncwarp();
            }
        });
    }

    __device__ __forceinline__ void run(const DeviceStep &step) const {
        if (HOPPER && blockIdx.y < grid.preparers) return prepare(step);
        create_barriers();
        if (warp < KEEPERS) {
            if constexpr (TEAMS > 1) asm volatile("setmaxnreg.inc.sync.aligned.u32 248;");
            take_spans<true>(step);
        } else {
            if constexpr (TEAMS > 1) asm volatile("setmaxnreg.dec.sync.aligned.u32 128;");
            take_spans<false>(step);
        }
        if (set == 0) wait_for_earlier_kernels();
        if constexpr (HOPPER) meet_other_block(); // what a block has sent must arrive before it ends
    }
};

template <bool HOPPER>
__global__ void __launch_bounds__(Scan<HOPPER>::THREADS, 1)
    scan_kernel(DeviceStep step, const __grid_constant__ DeltaJob job, ScanGrid grid) {
    extern __shared__ uint8_t shared[];
    let_next_kernel_start();
    uint32_t padding = -shared_offset(shared) % Scan<HOPPER>::ALIGNMENT;
    if constexpr (COMPILES_HOPPER || !HOPPER)
        Scan<HOPPER>{job, *(typename Scan<HOPPER>::Shared *)(shared + padding), grid}.run(step);
}

// A pair of blocks can prepare one key head as fast as the scan goes through one span.
template <bool HOPPER> cudaError_t launch_kernels(const Launch *launch, const DeviceStep &step, const DeltaJob &job) {
    using Kernel = Scan<HOPPER>;
    constexpr int SETS_MAX = 4;
    const StepShape &shape = step.shape;
    int spare = launch->multiprocessors / Kernel::BLOCKS - job.value_heads;
    bool prepares = HOPPER && spare >= job.key_heads && 2 * shape.longest_span > shape.row_count;
    if (!prepares) {
        Grid chunks = {dim3(job.key_heads, long_span_chunks(shape.row_count, shape.span_count)), PREPARER_THREADS};
        if (cudaError_t status = launch_kernel<prepare_kernel>(launch, chunks, step, job)) return status;
    }
    ScanGrid own = {prepares ? spare : 0, MIN(shape.span_count, SETS_MAX)};
    Grid grid = {dim3(Kernel::BLOCKS, own.preparers + own.sets * job.value_heads), Kernel::THREADS,
                 sizeof(typename Kernel::Shared) + Kernel::ALIGNMENT, Kernel::BLOCKS};
    return launch_kernel<scan_kernel<HOPPER>>(launch, grid, step, job, own);
}

} // namespace

cudaError_t delta_long_spans_launch(const Launch *launch, const DeviceStep &step, const DeltaJob &job) {
    return launch->hopper ? launch_kernels<true>(launch, step, job) : launch_kernels<false>(launch, step, job);
}
