// The delta rule over long spans. One kernel prepares all chunks side by side, as far as they do not depend on the
// matrices. In a second, the scan, each value head goes through them in order.
#include "backend/cuda/deltanet/hopper.cuh"

namespace {

// Calls body(span, first_chunk, chunk_count) for each long span, whose chunks are numbered through. By a whole warp.
template <typename Body> __device__ __forceinline__ void for_each_long_span(const DeviceStep &step, Body body) {
    int first_chunk = 0;
#pragma unroll 1
    for (int first = 0; first < step.shape.span_count; first += 32) {
        int own = first + threadIdx.x % 32;
        bool is_long = own < step.shape.span_count && step.spans[own].row_count > SHORT_SPAN_ROWS;
#pragma unroll 1
        for (unsigned left = __ballot_sync(ALL_LANES, is_long); left; left &= left - 1) {
            DeviceSpan span = step.spans[first + __ffs(left) - 1];
            int chunk_count = CEIL_DIV(span.row_count - first_chunk_start(span), CHUNK);
            body(span, first_chunk, chunk_count);
            first_chunk += chunk_count;
        }
    }
}

// A block takes one key head of one chunk. Each warp makes half of its keys or queries, and then the weights of every
// fourth member.
__device__ __forceinline__ void prepare_chunk(const DeltaJob &job, const DeviceSpan &span, int start) {
    constexpr int ROWS = 2 * CHUNK / GRAM_WARPS;
    __shared__ __align__(128) KeyTile tile;
    __shared__ Gram gram;
    __shared__ __align__(16) float2 gates[GRAM_WARPS][CHUNK];
    int lane = threadIdx.x % 32, warp = warp_index(), part = warp % 2 ? QUERY : KEY, first = warp / 2 * ROWS;
    Heads heads = job.heads(blockIdx.x, min(warp, job.ratio - 1));
    KeyMixer mixer(job.taps(heads, part));
    wait_for_earlier_kernels();

    float4 raw[HISTORY + ROWS];
    int oldest = start + first - HISTORY;
    if (oldest >= 0 && oldest + HISTORY + ROWS <= span.row_count) {
        const float4 *from = job.own_row(span, oldest, heads, part) + lane;
#pragma unroll
        for (int i = 0; i < HISTORY + ROWS; i++) raw[i] = from[i * job.row_quads()];
    } else {
#pragma unroll
        for (int i = 0; i < HISTORY + ROWS; i++)
            raw[i] = job.has_row(span, oldest + i, part) ? job.raw_row(span, oldest + i, heads, part)[lane] : float4{};
    }
    float2 raw_gates = job.raw_gates(span, start + lane % CHUNK, heads.value);
#pragma unroll
    for (int i = 0; i < ROWS; i++) tile.store(part, first + i, mixer.mix(raw[i], raw[i + 1], raw[i + 2], raw[i + 3]));
    __syncthreads();

    gram.compute(tile, warp);
    uint4 *to = job.tiles[blockIdx.y * job.key_heads + heads.key].pieces + threadIdx.x;
#pragma unroll
    for (int i = 0; i < sizeof tile / sizeof *to; i += 32 * GRAM_WARPS) to[i] = tile.pieces[i + threadIdx.x];
    __syncthreads();

#pragma unroll 1
    for (int member = warp; member < job.ratio; member += GRAM_WARPS) {
        int head = job.heads(heads.key, member).value;
        if (member != warp) raw_gates = job.raw_gates(span, start + lane % CHUNK, head);
        if (lane < CHUNK) gates[warp][lane] = gates_of(raw_gates, job.decay_rate[head], job.decay_bias[head]);
        __syncwarp();
        job.chunk_weights[blockIdx.y * job.value_heads + head].solve(gram, gates[warp]);
    }
}

__global__ void __launch_bounds__(32 * GRAM_WARPS, 5)
    prepare_kernel(DeviceStep step, const __grid_constant__ DeltaJob job) {
    let_next_kernel_start();
    for_each_long_span(step, [&](const DeviceSpan &span, int first_chunk, int chunk_count) {
        int chunk = blockIdx.y - first_chunk;
        if (chunk >= 0 && chunk < chunk_count) prepare_chunk(job, span, first_chunk_start(span) + chunk * CHUNK);
    });
    wait_for_earlier_kernels();
}

// In the scan some warps keep the matrix, and do only what the next chunk must wait for. A team of four more serves
// them: it fetches the chunks ahead, and norms the results.
//
// On Hopper two blocks share a head. Each keeps half of its values, and norms half of a chunk's rows. Two teams
// take turns there.
template <bool HOPPER> struct Scan {
    static constexpr int BLOCKS = HOPPER ? 2 : 1, VALUES = HEAD / BLOCKS, NORMED_ROWS = CHUNK / BLOCKS;
    static constexpr int KEEPERS = HEAD_WARPS / BLOCKS, SERVERS = 4, TEAMS = BLOCKS;
    static constexpr int THREADS = 32 * (KEEPERS + TEAMS * SERVERS);
    static constexpr int STAGES = HOPPER ? 4 : 2, ALIGNMENT = HOPPER ? KeyTile::ALIGNMENT : KeyTile::LINE_BYTES;
    // A chunk is fetched once both blocks have computed the one that was in its stage. The other block has then normed
    // the one before that in the stage, so with twice as many places for results, none needs to be waited for.
    static constexpr int PLACES = BLOCKS * STAGES;

    struct alignas(ALIGNMENT) Stage {
        KeyTile tile;
        ChunkWeights weights;
        PaddedRow<VALUES> window[WINDOW];
        float4 z[NORMED_ROWS][HEAD_QUADS];
    };

    struct Shared {
        Stage stages[STAGES];
        PaddedRow<HEAD> results[PLACES][NORMED_ROWS];
        uint64_t fetched[STAGES], computed[PLACES];
    };

    const DeltaJob &job;
    Shared &shared;
    int lane = threadIdx.x % 32, warp = warp_index(), block = HOPPER ? blockIdx.x : 0;
    Heads heads = job.heads(blockIdx.y / job.ratio, blockIdx.y % job.ratio);

    // A turn counts the chunks that the block has taken, of all its spans.
    __device__ __forceinline__ Barrier fetched(unsigned turn) const {
        return {shared_offset(&shared.fetched[turn % STAGES])};
    }

    __device__ __forceinline__ Barrier computed(unsigned turn) const {
        return {shared_offset(&shared.computed[turn % PLACES])};
    }

    __device__ __forceinline__ void create_barriers() const {
        if (threadIdx.x < STAGES) fetched(threadIdx.x).create(32 * SERVERS);
        if (threadIdx.x < PLACES) computed(threadIdx.x).create(HOPPER ? 1 : 32 * KEEPERS);
        if constexpr (HOPPER) {
            asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
            meet_other_block();
        } else {
            __syncthreads();
        }
    }

    __device__ __forceinline__ ChunkRows await_values(unsigned turn, const ValueMixer &mixer) const {
        fetched(turn).await(turn / STAGES % 2);
        return mixer.mix(shared.stages[turn % STAGES].window, warp);
    }

    // Does `meanwhile` while the changes are added.
    template <typename Work>
    __device__ __forceinline__ ChunkRows advance(Cells &cells, const Stage &stage, ChunkRows values,
                                                 Work meanwhile) const {
        Recalled recalled;
        if constexpr (HOPPER)
            start_recall<false>(cells, stage.tile, recalled);
        else
            cells.recall(stage.tile, recalled);
        Surprises surprises(stage.weights);
        if constexpr (HOPPER) finish_products(recalled.tiles);
        surprises.compare(values, recalled);
        Halves changes = surprises.changes();
        ChunkRows results = surprises.results(recalled);
        cells.decay(stage.weights);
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

    // A block alone has read the old values that it replaces. The old keys, queries and gates were read by the kernel
    // before, and all that is kept of a long span is among its own rows.
    static_assert(INLINE_SNAPSHOT_ROWS_MIN >= KEPT_ROWS && SHORT_SPAN_ROWS + 1 - TENTATIVE_ROWS_MAX >= KEPT_ROWS);
    __device__ __forceinline__ void keep_inputs(const DeviceSpan &span) const {
        if (lane * BLOCKS / 32 != block) return;
#pragma unroll 1
        for (int index = 0; index <= span.snapshot_count; index++) {
            InlineSnapshot stop = stop_of(span, index);
            int first = stop.row_count - rows_open_at(span, stop.row_count) - HISTORY;
            int end = index < span.snapshot_count ? stop.row_count : span.row_count;
#pragma unroll 1
            for (int row = first + warp; row < end; row += KEEPERS) {
                float4 raw[PART_COUNT];
#pragma unroll
                for (int part = 0; part < PART_COUNT; part++) raw[part] = job.own_row(span, row, heads, part)[lane];
                float2 *gates = job.gates_target(span, stop, row, heads.value);
                if (lane == 0 && gates) *gates = job.raw_gates(span, row, heads.value);
#pragma unroll
                for (int part = 0; part < PART_COUNT; part++) {
                    float4 *to = job.row_target(span, stop, row, heads, part);
                    if (to && (part == VALUE || blockIdx.y % job.ratio == 0)) to[lane] = raw[part];
                }
            }
        }
    }

    __device__ __forceinline__ void compute(const DeviceSpan &span, unsigned turn) const {
        int head_warp = block * KEEPERS + warp, stops_passed = 0;
        ValueMixer mixer(job.taps(heads, VALUE), head_warp);
        Cells cells;
        cells.resume(Cells::place(job, span.state, heads.value, head_warp), span);
        InlineSnapshot stop = stop_of(span, 0);
        wait_for_earlier_kernels();
        ChunkRows values = await_values(turn, mixer);
#pragma unroll 1
        for (int start = first_chunk_start(span);; start += CHUNK, turn++) {
#pragma unroll 1
            for (; stop.row_count < start + CHUNK; stop = stop_of(span, ++stops_passed))
                cells.store(Cells::place(job, stop.state, heads.value, head_warp));
            if (start >= span.row_count) break;
            ChunkRows results = advance(cells, shared.stages[turn % STAGES], values, [&] {
                if (start + CHUNK < span.row_count) values = await_values(turn + 1, mixer);
            });
            hand_over(results, turn);
        }
        keep_inputs(span);
        __syncwarp();
    }

    // On Hopper the copy engine does it, at the word of one `server`.
    template <typename T>
    __device__ __forceinline__ void fetch_whole(T &to, const T &from, unsigned turn, int server) const {
        if constexpr (HOPPER) {
            if (warp % SERVERS == server && lane == 0) fetch_for_both(to, from, fetched(turn));
        } else {
#pragma unroll
            for (int first = 0; first < sizeof(T) / sizeof(uint4); first += 32 * SERVERS) {
                int i = first + threadIdx.x % (32 * SERVERS);
                if (i < sizeof(T) / sizeof(uint4)) start_copy((uint4 *)&to + i, (const uint4 *)&from + i);
            }
        }
    }

    template <typename Row>
    __device__ __forceinline__ void fetch_values(Stage &stage, const DeviceSpan &span, int start, Row row_at) const {
        constexpr int QUADS = VALUES / 4;
        unsigned thread = threadIdx.x % (32 * SERVERS), quad = thread % QUADS;
#pragma unroll
        for (int first = 0; first < WINDOW; first += 32 * SERVERS / QUADS) {
            int slot = first + thread / QUADS, row = start - HISTORY + slot;
            if (slot < WINDOW)
                start_copy(&stage.window[slot].quads[quad], row_at(row) + block * QUADS + quad,
                           job.has_row(span, row, VALUE));
        }
    }

    // Of those that the block norms, the first that this half of a server's warp does. It also fetches their z.
    __device__ __forceinline__ static int first_normed_row() {
        return threadIdx.x % (32 * SERVERS) / 16;
    }

    __device__ __forceinline__ void fetch(const DeviceSpan &span, int chunk, int start, unsigned turn) const {
        Stage &stage = shared.stages[turn % STAGES];
        fetch_whole(stage.tile, job.tiles[chunk * job.key_heads + heads.key], turn, 2);
        fetch_whole(stage.weights, job.chunk_weights[chunk * job.value_heads + heads.value], turn, 3);
        if (start >= HISTORY)
            fetch_values(stage, span, start, [&](int row) { return job.own_row(span, row, heads, VALUE); });
        else
            fetch_values(stage, span, start, [&](int row) { return job.raw_row(span, row, heads, VALUE); });
#pragma unroll
        for (int i = 0; i < NORMED_ROWS / SERVERS; i++) {
            int t = first_normed_row() + i / 2 * 2 * SERVERS, quad = i % 2 * 16 + lane % 16;
            int row = start + block * NORMED_ROWS + t;
            start_copy(&stage.z[t][quad], job.z_row(span.first_row + row, heads.value) + quad,
                       row >= 0 && row < span.row_count);
        }
        fetched(turn).arrive_after_copies();
    }

    __device__ __forceinline__ void norm(const DeviceSpan &span, int start, unsigned turn, OutputGate &gate) const {
        if constexpr (HOPPER)
            if (threadIdx.x % (32 * SERVERS) == 0)
                expect_bytes(computed(turn), NORMED_ROWS * HEAD * sizeof(float)), computed(turn).arrive();
        computed(turn).await(turn / PLACES % 2);
#pragma unroll
        for (int first = 0; first < NORMED_ROWS; first += 2 * SERVERS) {
            int t = first + first_normed_row(), row = start + block * NORMED_ROWS + t;
            gate.load_z(shared.stages[turn % STAGES].z[t]);
            gate.store(job, row >= 0 && row < span.row_count, span.first_row + row, heads.value,
                       shared.results[turn % PLACES][t].quads);
        }
    }

    __device__ __forceinline__ void serve(const DeviceSpan &span, int first_chunk, int chunk_count,
                                          unsigned turn) const {
        OutputGate gate;
        gate.load_weights(job, job.norm_weight);
        int start = first_chunk_start(span);
        wait_for_earlier_kernels();
#pragma unroll 1
        for (int i = (turn + warp / SERVERS) % TEAMS - STAGES; i < chunk_count; i += TEAMS) {
            int ahead = i + STAGES;
            if (i >= 0) norm(span, start + i * CHUNK, turn + i, gate);
            if (ahead < chunk_count) fetch(span, first_chunk + ahead, start + ahead * CHUNK, turn + ahead);
        }
    }

    template <bool KEEPS> __device__ __forceinline__ void take_spans(const DeviceStep &step) const {
        unsigned turn = 0, spans_passed = 0;
        for_each_long_span(step, [&](const DeviceSpan &span, int first_chunk, int chunk_count) {
            if (spans_passed++ % gridDim.z != blockIdx.z) return;
            if constexpr (KEEPS)
                compute(span, turn);
            else
                serve(span, first_chunk, chunk_count, turn);
            turn += chunk_count;
        });
    }

    __device__ __forceinline__ void run(const DeviceStep &step) const {
        create_barriers();
        if (warp < KEEPERS) {
            if constexpr (TEAMS > 1) asm volatile("setmaxnreg.inc.sync.aligned.u32 248;");
            take_spans<true>(step);
        } else {
            if constexpr (TEAMS > 1) asm volatile("setmaxnreg.dec.sync.aligned.u32 128;");
            take_spans<false>(step);
        }
        if (blockIdx.z == 0) wait_for_earlier_kernels();
        if constexpr (HOPPER) meet_other_block(); // what a block has sent must arrive before it ends
    }
};

template <bool HOPPER>
__global__ void __launch_bounds__(Scan<HOPPER>::THREADS, 1)
    scan_kernel(DeviceStep step, const __grid_constant__ DeltaJob job) {
    extern __shared__ uint8_t shared[];
    let_next_kernel_start();
    uint32_t padding = -shared_offset(shared) % Scan<HOPPER>::ALIGNMENT;
    if constexpr (COMPILES_HOPPER || !HOPPER)
        Scan<HOPPER>{job, *(typename Scan<HOPPER>::Shared *)(shared + padding)}.run(step);
}

// The shape does not say how many spans are long, so a few sets of blocks take turns at those that are.
template <bool HOPPER> cudaError_t launch_scan(const Launch *launch, const DeviceStep &step, const DeltaJob &job) {
    using Kernel = Scan<HOPPER>;
    constexpr int SETS_MAX = 4;
    Grid grid = {dim3(Kernel::BLOCKS, job.value_heads, MIN(step.shape.span_count, SETS_MAX)), Kernel::THREADS,
                 sizeof(typename Kernel::Shared) + Kernel::ALIGNMENT, Kernel::BLOCKS};
    return launch_kernel<scan_kernel<HOPPER>>(launch, grid, step, job);
}

} // namespace

cudaError_t delta_long_spans_launch(const Launch *launch, const DeviceStep &step, const DeltaJob &job) {
    Grid grid = {dim3(job.key_heads, long_span_chunks(step.shape.row_count, step.shape.span_count)), 32 * GRAM_WARPS};
    cudaError_t status = launch_kernel<prepare_kernel>(launch, grid, step, job);
    if (status) return status;
    return launch->hopper ? launch_scan<true>(launch, step, job) : launch_scan<false>(launch, step, job);
}
