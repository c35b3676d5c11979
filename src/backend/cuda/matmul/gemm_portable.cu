// Matmuls for many rows on any GPU, with mma.sync.
//
// A block stays on its multiprocessor and works through items. An item is a tile of rows times up to four strips of
// 64 outputs, over one slice of the columns. Each of 16 warps takes one tile of weights from L2 straight to its
// registers, and multiplies them by the inputs, which all warps copy into shared memory.
#include "backend/cuda/matmul/tile_store.cuh"
#include "backend/cuda/weights/unpack_any.cuh"

namespace {

constexpr int ITEM_STRIPS = 4, THREADS = STRIP_TILES * ITEM_STRIPS * 32;
constexpr int ROWS = 64, GROUPS = ROWS / 8, STAGES = 4, STAGE_BYTES = ROWS * OPERAND_LINE_BYTES;
static_assert(STAGE_BYTES == THREADS * 16, "a thread copies one piece of each stage");

// The strips are cut into bands, of which the first `wide_bands` have one strip more.
struct Schedule {
    int row_tiles, bands, band_strips, wide_bands;
    int item_count;
};

struct Item {
    int slice, row_tile;
    int first_strip, strip_count;
    int first_record, records;
};

// Takes as many bands as fit in the fewest rounds, so that the last round is as full as the others.
Schedule schedule_items(const Launch &launch, const Matmul &matmul) {
    int strips = 0;
    for (int i = 0; i < output_part_count(&matmul); i++) strips += strip_count(&matmul.parts[i].matrix);
    int row_tiles = CEIL_DIV(matmul.row_count, ROWS), band_items = row_tiles * matmul.slice_count;
    int rounds = CEIL_DIV(CEIL_DIV(strips, ITEM_STRIPS) * band_items, launch.multiprocessors);
    int bands = MIN(strips, rounds * launch.multiprocessors / band_items);
    return {row_tiles, bands, strips / bands, strips % bands, bands * band_items};
}

// A slice comes after the one before it, so waiting for that one cannot deadlock while every block is running.
__device__ __forceinline__ Item item_at(const Matmul &matmul, const Schedule &schedule, int index) {
    int band = index / schedule.row_tiles % schedule.bands, slice = index / schedule.row_tiles / schedule.bands;
    int first_record = slice * matmul.slice_records;
    return {slice,
            index % schedule.row_tiles,
            band * schedule.band_strips + min(band, schedule.wide_bands),
            schedule.band_strips + (band < schedule.wide_bands),
            first_record,
            min(matmul.slice_records, matmul.records - first_record)};
}

// The item's lines of inputs for its first quarter. Those of the next are quarter_stride() on.
__device__ __forceinline__ const uint8_t *item_inputs(const Matmul &matmul, const Item &item) {
    size_t line = (size_t)item.first_record * 4 * matmul.input.capacity + item.row_tile * ROWS;
    return (const uint8_t *)matmul.input.data + line * OPERAND_LINE_BYTES;
}

__device__ __forceinline__ size_t quarter_stride(const Matmul &matmul) {
    return (size_t)matmul.input.capacity * OPERAND_LINE_BYTES;
}

struct Engine {
    uint32_t slots;
    const uint8_t *next;
    size_t stride;
    unsigned fetched, count;
    int rows; // of the step, from the item's first on

    // Warps get here from the code of different packings, which __syncthreads() does not allow.
    __device__ __forceinline__ static void meet() {
        asm volatile("barrier.sync 0;" ::: "memory");
    }

    __device__ __forceinline__ void fetch() {
        if (fetched < count) start_copy(slots + fetched % STAGES * STAGE_BYTES + threadIdx.x * 16, next);
        asm volatile("cp.async.commit_group;" ::: "memory");
        fetched++, next += stride;
    }

    __device__ __forceinline__ void begin(const Matmul &matmul, const Item &item) {
        meet();
        next = item_inputs(matmul, item) + threadIdx.x * 16, stride = quarter_stride(matmul);
        fetched = 0, count = 4 * item.records, rows = matmul.row_count - item.row_tile * ROWS;
        for (int stage = 0; stage < STAGES - 1; stage++) fetch();
    }

    __device__ __forceinline__ void skip() {
        asm volatile("cp.async.wait_group %0;" ::"n"(STAGES - 2) : "memory");
        meet();
        fetch();
    }

    __device__ __forceinline__ void multiply(uint32_t (&fragments)[4][4], float (&sums)[GROUPS][4]) {
        skip();
        uint32_t lines = slots + fetched % STAGES * STAGE_BYTES;
        uint32_t offset = input_fragment_offset(threadIdx.x % 8, threadIdx.x % 32);
#pragma unroll
        for (int first = 0; first < GROUPS; first += 2) {
            if (first > 0 && first * 8 >= rows) break; // so that a step pays for its rows 16 at a time
#pragma unroll
            for (int i = 0; i < 4; i++)
                multiply_two_steps(sums[first + i % 2], fragments + i / 2 * 2,
                                   lines + (offset ^ i / 2 * 64) + (first + i % 2) * 8 * OPERAND_LINE_BYTES);
        }
    }
};

// A loop for one packing alone, over the fewest quarters that repeat.
template <typename Weights>
__device__ __forceinline__ void multiply_packing(Engine &engine, const uint8_t *run, int records,
                                                 float (&sums)[GROUPS][4]) {
    constexpr int BYTES = Weights::RECORD_BYTES, DEPTH = BYTES < 8192 ? 2 : 1;
    constexpr int QUARTERS = MAX(DEPTH, Weights::UNIT_QUARTERS), RUNS = 4 / QUARTERS;
    unsigned lane = fresh_lane();
    Weights loaded[DEPTH];
#pragma unroll
    for (int q = 0; q < DEPTH; q++) loaded[q].load(run, q, lane);
    int left = records * RUNS;
#pragma unroll 1
    do {
        if (left > RECORDS_AHEAD * RUNS) prefetch_run<BYTES / RUNS>(run + RECORDS_AHEAD * BYTES, lane);
#pragma unroll
        for (int q = 0; q < QUARTERS; q++) {
            uint32_t fragments[4][4];
            loaded[q % DEPTH].expand(q, fragments);
            loaded[q % DEPTH].load(run, q + DEPTH, lane);
            engine.multiply(fragments, sums);
        }
        run += BYTES / RUNS;
    } while (--left > 0);
}

__device__ __forceinline__ void multiply_tile(Engine &engine, const Matrix &matrix, int tile, const Item &item,
                                              unsigned lane, float (&sums)[GROUPS][4]) {
    const uint8_t *record = matrix.tiles + tile * matrix.tile_bytes + item.first_record * matrix.record_bytes;
    __builtin_assume(__isGlobal(record));
#pragma unroll 1
    for (int offset = lane * 128; offset < min(item.records, RECORDS_AHEAD) * matrix.record_bytes; offset += 32 * 128)
        prefetch_line(record + offset);
    if (matrix.packing < MOST_USED_PACKINGS)
        return with_packing<0, MOST_USED_PACKINGS>(
            matrix.packing, [&](auto empty) { multiply_packing<decltype(empty)>(engine, record, item.records, sums); });
    TileReader<MOST_USED_PACKINGS> reader = {record, matrix.packing, 4U * item.records};
    reader.start();
#pragma unroll 1
    do {
        uint32_t fragments[4][4];
        reader.read(fragments);
        engine.multiply(fragments, sums);
    } while (reader.quarters_left > 0);
}

// A slice adds to the output once the one before it has.
__device__ __forceinline__ void store_tile(const Matmul &matmul, const Item &item, int part, int tile,
                                           float (&sums)[GROUPS][4]) {
    const Matrix &matrix = matmul.parts[part].matrix;
    int lane = fresh_lane(), first_row = item.row_tile * ROWS;
    int *next_slice = matmul.next_slices + item.row_tile * tile_count(&matrix) + tile;
    TilePlace place = {part, tile, item.slice, first_row, min(ROWS, matmul.row_count - first_row), false};
    float2 scales = output_scale_pair(matrix, tile, lane);
    if (item.slice > 0) await_value(next_slice, item.slice);
    TileStore<GROUPS>{matmul, place, sums, scales, matmul.staging.row_scales + first_row, lane}.run();
    __syncwarp();
    if (matmul.slice_count == 1 || lane != 0) return;
    if (item.slice + 1 == matmul.slice_count)
        *(volatile int *)next_slice = 0;
    else
        release_value(next_slice, item.slice + 1);
}

__device__ __forceinline__ void work_through_items(Engine &engine, const Matmul &matmul, const Schedule &schedule,
                                                   int warp) {
    int passes = pass_count(&matmul);
#pragma unroll 1
    for (int index = blockIdx.x; index < schedule.item_count; index += gridDim.x) {
        Item item = item_at(matmul, schedule, index);
        bool idle = warp / STRIP_TILES >= item.strip_count;
        int strip = item.first_strip + warp / STRIP_TILES, part_index = 0;
        while (!idle && strip >= strip_count(&matmul.parts[part_index].matrix))
            strip -= strip_count(&matmul.parts[part_index++].matrix);
        int tile = strip * STRIP_TILES + warp % STRIP_TILES;
#pragma unroll 1
        for (int pass = 0; pass < passes; pass++) {
            engine.begin(matmul, item);
            if (idle) {
#pragma unroll 1
                for (int quarter = 0; quarter < 4 * item.records; quarter++) engine.skip();
                continue;
            }
            const MatmulPart &part = matmul.parts[part_index + pass];
            int tiles = tile_count(&part.matrix);
            float sums[GROUPS][4] = {};
            multiply_tile(engine, part.matrix, min(tile, tiles - 1), item, fresh_lane(), sums);
            if (tile < tiles) store_tile(matmul, item, part_index + pass, tile, sums);
        }
    }
}

__global__ void __launch_bounds__(THREADS, 1)
    portable_kernel(const __grid_constant__ Matmul matmul, const __grid_constant__ Schedule schedule) {
    __shared__ __align__(128) uint8_t slots[STAGES * STAGE_BYTES];
    let_next_kernel_start();
    wait_for_earlier_kernels();
    Engine engine = {shared_offset(slots)};
    work_through_items(engine, matmul, schedule, warp_index());
}

} // namespace

LAUNCHER matmul_gemm_portable(const Launch *launch, const Matmul *matmul) {
    Schedule schedule = schedule_items(*launch, *matmul);
    Grid grid = {(unsigned)MIN(schedule.item_count, launch->multiprocessors), THREADS};
    return launch_kernel<portable_kernel>(launch, grid, *matmul, schedule);
}
