// A first kernel norms and rotates the heads into tiles of f16. In the second a warp takes 16 queries of one head,
// and runs one softmax over its span's keys, 64 at a time from the first. Keys that a query does not
// see leave its sums as they are, so its bits depend on its own span alone.
//
// A tile is 64 rows of a head, as [8 rows][octet of dimensions][row][dimension]. Both kinds of matmul instruction read
// these matrices of 8 by 8 as they lie, and lane l's share of one is its word l. Heads are padded with zeros to a whole
// number of steps, and a span's last tile is filled up with its last row.
#include "backend/cuda/attention/mma.cuh"
#include "backend/cuda/attention/rotation.cuh"
#include "backend/cuda/attention/softmax.cuh"
#include "backend/cuda/attention/spans.h"
#include "backend/cuda/attention/wgmma.cuh"

#include <numeric>

#ifndef __CUDA_ARCH_FEAT_SM90_ALL
#pragma nv_diag_suppress declared_but_not_referenced // Hopper's kernels are empty there
#endif

namespace {

constexpr int TILE_ROWS = 64, MATRIX_BYTES = 128, WARP_QUERIES = 16, PREPARE_WARPS = 4;

// In multiply-adds. A slow card does these in about a tenth of a second, well within a display's watchdog.
constexpr double LAUNCH_WORK_MAX = 0x1p40;

struct SpanJob {
    const DeviceRow *rows;
    const DeviceSpan *spans;
    char *tiles; // [64 rows][each query head, and then each KV head's keys and values]
    int query_heads, kv_heads, head_size;
    float score_scale; // to powers of two
    bool sees_ahead;
    Rows output;
};

constexpr int octets_of(int head_size) {
    return head_size <= 32 ? 4 : head_size <= 64 ? 8 : head_size <= 80 ? 10 : 16;
}

template <int OCTETS> struct Tiles {
    static constexpr int GROUP_BYTES = OCTETS * MATRIX_BYTES, BYTES = TILE_ROWS / 8 * GROUP_BYTES;
    size_t stride; // from a head's tile to its next
    char *first;   // of the span

    // Each span may leave its last tile part empty.
    __device__ __forceinline__ Tiles(const SpanJob &job, int span_index)
        : stride((size_t)(job.query_heads + 2 * job.kv_heads) * BYTES),
          first(job.tiles + (job.spans[span_index].first_row / TILE_ROWS + span_index) * stride) {
    }

    // The matrices of the 8 rows that hold this one.
    __device__ __forceinline__ char *group(int place, int row) const {
        return first + row / TILE_ROWS * stride + place * BYTES + row % TILE_ROWS / 8 * GROUP_BYTES;
    }
};

// A warp takes 8 rows of `warp_heads` heads, which share its sines. That count divides the KV heads.
template <int OCTETS>
__global__ void __launch_bounds__(32 * PREPARE_WARPS) prepare_kernel(SpanJob job, Inputs inputs, int warp_heads) {
    let_next_kernel_start();
    const DeviceSpan &span = job.spans[blockIdx.z];
    int lane = threadIdx.x % 32, row = blockIdx.x * 8 * PREPARE_WARPS + threadIdx.x / 4, head = blockIdx.y * warp_heads;
    if (row >= ROUND_UP(span.row_count, TILE_ROWS)) return;
    int step_row = span.first_row + min(row, span.row_count - 1);
    bool is_query = head < job.query_heads, is_value = head >= job.query_heads + job.kv_heads;
    HeadInput input = is_query ? inputs.queries : is_value ? inputs.values : inputs.keys;
    if (!is_query) head -= job.query_heads + is_value * job.kv_heads;
    int pair_count = is_value ? 0 : inputs.pair_count;
    DeviceRow place = job.rows[step_row];
    Rotation rotations[OCTETS][2] = {};
#pragma unroll
    for (int i = 0; i < 2 * OCTETS; i++) {
        int dimension = i / 2 * 8 + lane % 4 * 2 + i % 2;
        if (dimension < job.head_size)
            rotations[i / 2][i % 2] = rotation_of(inputs, input.norm_weight, pair_count, place, dimension);
    }

    Tiles<OCTETS> tiles(job, blockIdx.z);
    wait_for_earlier_kernels();
#pragma unroll 1
    for (int end = head + warp_heads; head < end; head++) {
        const float *x = input.rows + (size_t)step_row * input.row_width + head * input.head_stride;
        float2 results[OCTETS];
        float squares = 0;
#pragma unroll
        for (int i = 0; i < OCTETS; i++) {
            int dimension = i * 8 + lane % 4 * 2;
            float2 own = dimension < job.head_size ? *(const float2 *)(x + dimension) : float2{}, other = {};
            if (pair_count) other = {x[rotations[i][0].partner], x[rotations[i][1].partner]};
            squares = fmaf(own.x, own.x, fmaf(own.y, own.y, squares));
            results[i] = {fmaf(rotations[i][0].own, own.x, rotations[i][0].other * other.x),
                          fmaf(rotations[i][1].own, own.y, rotations[i][1].other * other.y)};
        }
        squares += __shfl_xor_sync(ALL_LANES, squares, 1);
        squares += __shfl_xor_sync(ALL_LANES, squares, 2);
        float scale = input.norm_weight ? inverse_root(squares / job.head_size + input.epsilon) : 1;
        auto *to = (__half2 *)tiles.group(is_query ? head : job.query_heads + 2 * head + is_value, row);
#pragma unroll
        for (int i = 0; i < OCTETS; i++)
            to[32 * i + lane] = __floats2half2_rn(results[i].x * scale, results[i].y * scale);
    }
}

// What a block goes through. Each of `count` batches is a tile of keys and then one of values.
struct Batches {
    const char *first, *queries;
    size_t stride; // of both
    int count, query_count;
};

// An engine brings the batches into shared memory, and has the two matmuls. This one uses mma.sync.
template <int OCTETS> struct PortableEngine {
    using T = Tiles<OCTETS>;
    static constexpr bool IS_BUILT = true;
    static constexpr int STAGES = 2, UNIT_THREADS = 32, THREADS_MAX = 256, BLOCKS = OCTETS > 10 ? 1 : 2;
    static constexpr int SHARED_QUERY_BYTES = 0; // of a warpgroup
    char *stages;
    Batches batches;
    uint32_t queries[2 * OCTETS];

    __device__ __forceinline__ void fetch(int batch) const {
        if (batch >= batches.count) return;
        for (int byte = 16 * threadIdx.x; byte < 2 * T::BYTES; byte += 16 * blockDim.x)
            start_copy(stages + batch % STAGES * 2 * T::BYTES + byte, batches.first + batch * batches.stride + byte);
    }

    // Returns whether this warp takes part. Here all help with the copies.
    __device__ __forceinline__ bool begin() {
        fetch(0);
        int query = min(warp_index() * WARP_QUERIES, batches.query_count - 1) / WARP_QUERIES * WARP_QUERIES;
        const char *own = batches.queries + query / TILE_ROWS * batches.stride + query % TILE_ROWS / 8 * T::GROUP_BYTES;
#pragma unroll
        for (int i = 0; i < 2 * OCTETS; i++)
            queries[i] = __ldcg((const uint32_t *)own + (i % 2 * OCTETS + i / 2) * 32 + threadIdx.x % 32);
        return true;
    }

    __device__ __forceinline__ uint32_t await(int batch) const {
        finish_copies();
        fetch(batch + 1);
        return shared_offset(stages) + batch % STAGES * 2 * T::BYTES;
    }

    __device__ __forceinline__ void score(float (&scores)[TILE_ROWS / 2], uint32_t keys) const {
        keys += threadIdx.x % 32 / 16 * T::GROUP_BYTES + threadIdx.x % 16 * 16;
#pragma unroll
        for (float &score : scores) score = 0;
#pragma unroll
        for (int octet = 0; octet < OCTETS; octet += 2) {
#pragma unroll
            for (int key = 0; key < TILE_ROWS; key += 16) {
                uint32_t right[4];
                load_matrices<false>(right, keys + key / 8 * T::GROUP_BYTES + octet * MATRIX_BYTES);
                multiply_add(scores + key / 2, queries + 2 * octet, right);
                multiply_add(scores + key / 2 + 4, queries + 2 * octet, right + 2);
            }
        }
    }

    __device__ __forceinline__ void add_values(float (&sums)[4 * OCTETS], uint32_t (&weights)[TILE_ROWS / 4],
                                               uint32_t values, int) const {
        unsigned lane = threadIdx.x % 32;
        values += lane / 8 % 2 * T::GROUP_BYTES + lane / 16 * MATRIX_BYTES + lane % 8 * 16;
#pragma unroll
        for (int key = 0; key < TILE_ROWS; key += 16) {
#pragma unroll
            for (int octet = 0; octet < OCTETS; octet += 2) {
                uint32_t right[4];
                load_matrices<true>(right, values + key / 8 * T::GROUP_BYTES + octet * MATRIX_BYTES);
                multiply_add(sums + 4 * octet, weights + key / 4, right);
                multiply_add(sums + 4 * octet + 4, weights + key / 4, right + 2);
            }
        }
    }
};

// With wgmma. The warpgroups drift apart, so that the softmax of one runs beside the matmuls of another. The block's
// first thread also keeps the copy engine half a ring ahead. The queries stay in shared memory, since at head size 64
// the ptxas of CUDA 13.0 gives the weights the registers of queries that it still needs.
template <int OCTETS> struct HopperEngine {
    using T = Tiles<OCTETS>;
    static constexpr int STAGES = OCTETS > 10 ? 4 : 6, AHEAD = STAGES / 2, SHARED_QUERY_BYTES = T::BYTES;
    static constexpr int UNIT_THREADS = 128, THREADS_MAX = OCTETS > 10 ? 384 : 512, BLOCKS = 1;
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    static constexpr bool IS_BUILT = true;
    char *queries; // and after them the stages
    Batches batches;
    char *stages = queries + blockDim.x / UNIT_THREADS * T::BYTES;

    struct Stage {
        Barrier filled, free;
    };

    __device__ __forceinline__ static Stage &stage_of(unsigned batch) {
        __shared__ Stage ring[STAGES];
        return ring[batch % STAGES];
    }

    // Without swizzling, a descriptor has the bytes from one matrix to the next along the sum, and across it.
    __device__ __forceinline__ static uint64_t descriptor(uint32_t address, uint32_t along, uint64_t across) {
        return across / 16 << 32 | ((along / 16 << 16) + address / 16);
    }

    __device__ __forceinline__ void fetch(unsigned batch) const {
        if (threadIdx.x == 0 && batch < batches.count) {
            Stage &stage = stage_of(batch);
            stage.free.wait(batch / STAGES - 1);
            int query_tiles = batch == 0 ? CEIL_DIV(batches.query_count, TILE_ROWS) : 0;
            stage.filled.arrive_expecting((2 + query_tiles) * T::BYTES);
#pragma unroll 1
            for (int i = 0; i < query_tiles; i++)
                stage.filled.copy(queries + i * T::BYTES, batches.queries + i * batches.stride, T::BYTES);
            stage.filled.copy(stages + batch % STAGES * 2 * T::BYTES, batches.first + batch * batches.stride,
                              2 * T::BYTES);
        }
        __syncwarp();
    }

    __device__ __forceinline__ bool begin() const {
        int warps = ROUND_UP(batches.query_count, TILE_ROWS) / WARP_QUERIES;
        if (threadIdx.x < STAGES) {
            stage_of(threadIdx.x).filled.init(1);
            stage_of(threadIdx.x).free.init(warps);
            asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
        }
        __syncthreads();
        for (int batch = 0; batch < AHEAD; batch++) fetch(batch);
        return warp_index() < warps;
    }

    __device__ __forceinline__ uint32_t await(unsigned batch) const {
        fetch(batch + AHEAD);
        stage_of(batch).filled.wait(batch / STAGES);
        return shared_offset(stages) + batch % STAGES * 2 * T::BYTES;
    }

    __device__ __forceinline__ void score(float (&scores)[TILE_ROWS / 2], uint32_t keys) const {
        uint64_t left = descriptor(shared_offset(queries) + warp_index() / 4 * T::BYTES, MATRIX_BYTES, T::GROUP_BYTES);
        uint64_t right = descriptor(keys, MATRIX_BYTES, T::GROUP_BYTES);
        matmuls_begin();
#pragma unroll
        for (int octet = 0; octet < OCTETS; octet += 2)
            start_scores(scores, left + octet * MATRIX_BYTES / 16, right + octet * MATRIX_BYTES / 16, octet > 0);
        matmuls_commit();
        matmuls_wait<0>();
        pin(scores);
    }

    __device__ __forceinline__ void add_values(float (&sums)[4 * OCTETS], uint32_t (&weights)[TILE_ROWS / 4],
                                               uint32_t values, unsigned batch) const {
        uint64_t first = descriptor(values, T::GROUP_BYTES, MATRIX_BYTES);
        pin(sums);
        pin(weights);
        matmuls_begin();
#pragma unroll
        for (int key = 0; key < TILE_ROWS; key += 16)
            start_sums(sums, weights + key / 4, first + key / 8 * T::GROUP_BYTES / 16);
        matmuls_commit();
        matmuls_wait<0>();
        pin(sums);
        pin(weights);
        if (threadIdx.x % 32 == 0) stage_of(batch).free.arrive();
    }
#else
    static constexpr bool IS_BUILT = false;
#endif
};

template <int OCTETS>
__device__ __forceinline__ void store_results(const SpanJob &job, int head, int first_query, const Softmax &softmax,
                                              const float (&sums)[4 * OCTETS]) {
    const DeviceSpan &span = job.spans[blockIdx.z];
    int lane = threadIdx.x % 32;
#pragma unroll
    for (int half = 0; half < 2; half++) {
        int query = first_query + 8 * half + lane / 4;
        float factor = inverse(softmax.weighting[half].total);
#pragma unroll
        for (int octet = 0; octet < OCTETS; octet++) {
            int dimension = 8 * octet + lane % 4 * 2;
            const float *own = sums + 4 * octet + 2 * half;
            // Adding zero drops the sign of a zero, the only trace that an unseen key leaves.
            if (query < span.row_count && dimension < job.head_size)
                operand_store<2>(job.output, span.first_row + query, head * job.head_size + dimension,
                                 {fmaf(own[0], factor, 0), fmaf(own[1], factor, 0)});
        }
    }
}

template <int OCTETS, typename Engine>
__global__ void __launch_bounds__(Engine::THREADS_MAX, Engine::BLOCKS)
    attend_kernel(const __grid_constant__ SpanJob job, int first_head) {
    if constexpr (Engine::IS_BUILT) {
        extern __shared__ __align__(128) char span_stages[];
        let_next_kernel_start();
        int rows = job.spans[blockIdx.z].row_count, block_queries = blockDim.x / 32 * WARP_QUERIES;
        int head = first_head + blockIdx.y, kv_head = head / (job.query_heads / job.kv_heads);
        int block = CEIL_DIV(rows, block_queries) - 1 - (int)blockIdx.x; // the last queries may see the most keys
        if (block < 0) return;
        int first_query = block * block_queries, end_query = min(first_query + block_queries, rows);
        Tiles<OCTETS> tiles(job, blockIdx.z);
        Batches batches = {tiles.group(job.query_heads + 2 * kv_head, 0), tiles.group(head, first_query), tiles.stride,
                           CEIL_DIV(job.sees_ahead ? rows : end_query, TILE_ROWS), end_query - first_query};
        Engine engine = {span_stages, batches};
        wait_for_earlier_kernels();
        if (!engine.begin()) return;

        first_query += warp_index() * WARP_QUERIES;
        Softmax softmax(first_query, job.sees_ahead ? rows - 1 : 0);
        float sums[4 * OCTETS] = {};
#pragma unroll 1
        for (int batch = 0; batch < batches.count; batch++) {
            uint32_t keys = engine.await(batch), weights[TILE_ROWS / 4];
            float scores[TILE_ROWS / 2];
            engine.score(scores, keys);
            softmax.weigh(scores, batch * TILE_ROWS, job.score_scale);
            softmax.follow_reference(sums);
            pack_weights(weights, scores);
            engine.add_values(sums, weights, keys + Tiles<OCTETS>::BYTES, batch);
        }
        softmax.finish();
        store_results<OCTETS>(job, head, first_query, softmax, sums);
    }
}

template <int OCTETS, typename Engine>
cudaError_t launch_attend(const Launch *launch, const StepShape &shape, const SpanJob &job) {
    int longest = shape.longest_span;
    unsigned threads = MIN(ROUND_UP(CEIL_DIV(longest, WARP_QUERIES) * 32, Engine::UNIT_THREADS), Engine::THREADS_MAX);
    size_t shared_bytes = (size_t)MIN(CEIL_DIV(longest, TILE_ROWS), Engine::STAGES) * 2 * Tiles<OCTETS>::BYTES +
                          threads / 128 * Engine::SHARED_QUERY_BYTES;
    double head_work = 2.0 * shape.row_count * longest * 8 * OCTETS;
    int most = (int)MIN(MAX(LAUNCH_WORK_MAX / head_work, 1), job.query_heads);
    cudaError_t status = cudaSuccess;
    for (int first = 0; !status && first < job.query_heads; first += most) {
        dim3 blocks(CEIL_DIV(longest, threads / 32 * WARP_QUERIES), MIN(most, job.query_heads - first),
                    shape.span_count);
        status = launch_kernel<attend_kernel<OCTETS, Engine>>(launch, {blocks, threads, shared_bytes}, job, first);
    }
    return status;
}

template <int OCTETS>
cudaError_t launch_octets(const Launch *launch, const StepShape &shape, const SpanJob &job, const Inputs &inputs) {
    int warp_heads = std::gcd(job.kv_heads, 8);
    dim3 blocks(ROUND_UP(shape.longest_span, TILE_ROWS) / (8 * PREPARE_WARPS),
                (job.query_heads + 2 * job.kv_heads) / warp_heads, shape.span_count);
    cudaError_t status =
        launch_kernel<prepare_kernel<OCTETS>>(launch, {blocks, 32 * PREPARE_WARPS}, job, inputs, warp_heads);
    if (status) return status;
    return launch->hopper ? launch_attend<OCTETS, HopperEngine<OCTETS>>(launch, shape, job)
                          : launch_attend<OCTETS, PortableEngine<OCTETS>>(launch, shape, job);
}

} // namespace

size_t span_attention_scratch_bytes(const Workload *workload, const Attention *attention) {
    size_t tiles = (size_t)(workload->max_rows / TILE_ROWS + workload->max_spans) *
                   (attention->query_heads + 2 * attention->kv_heads);
    return tiles * TILE_ROWS / 8 * octets_of(attention->head_size) * MATRIX_BYTES;
}

cudaError_t span_attention_launch(const Launch *launch, const DeviceStep *step, const Attention *attention,
                                  void *scratch) {
    SpanJob job = {step->rows,
                   step->spans,
                   (char *)scratch,
                   attention->query_heads,
                   attention->kv_heads,
                   attention->head_size,
                   attention->scale * (float)M_LOG2E,
                   attention->sees_ahead,
                   *attention->output};
    Inputs inputs = inputs_of(attention);
    switch (octets_of(job.head_size)) {
    case 4: return launch_octets<4>(launch, step->shape, job, inputs);
    case 8: return launch_octets<8>(launch, step->shape, job, inputs);
    case 10: return launch_octets<10>(launch, step->shape, job, inputs);
    default: return launch_octets<16>(launch, step->shape, job, inputs);
    }
}
