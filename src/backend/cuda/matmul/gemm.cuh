// Matmuls for many rows, which are bound by the tensor cores: all that Hopper's kernel and the portable one share.
//
// A block stays on its multiprocessor and works through items. An item is a tile of rows times up to four strips of
// 64 outputs, over one slice of the columns. Each of 16 warps takes one tile of weights from L2 straight to its
// registers, and an engine multiplies them by the inputs, which it streams through shared memory.
#pragma once

#include "backend/cuda/matmul/matmul.cuh"
#include "backend/cuda/weights/unpack_any.cuh"

constexpr int STRIP_TILES = 4, ITEM_STRIPS = 4, ITEM_WARPS = STRIP_TILES * ITEM_STRIPS;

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

__host__ __device__ __forceinline__ int strip_count(const Matrix &matrix) {
    return CEIL_DIV(tile_count(&matrix), STRIP_TILES);
}

// Takes as many bands as fit in the fewest rounds, so that the last round is as full as the others.
inline Schedule schedule_items(const Launch &launch, const Matmul &matmul, int tile_rows) {
    int strips = 0;
    for (int i = 0; i < output_part_count(&matmul); i++) strips += strip_count(matmul.parts[i].matrix);
    int row_tiles = CEIL_DIV(matmul.row_count, tile_rows), band_items = row_tiles * matmul.slice_count;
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
template <int ROWS> __device__ __forceinline__ const uint8_t *item_inputs(const Matmul &matmul, const Item &item) {
    size_t line = (size_t)item.first_record * 4 * matmul.input.capacity + item.row_tile * ROWS;
    return (const uint8_t *)matmul.input.data + line * OPERAND_LINE_BYTES;
}

__device__ __forceinline__ size_t quarter_stride(const Matmul &matmul) {
    return (size_t)matmul.input.capacity * OPERAND_LINE_BYTES;
}

// A loop for one packing alone, over the fewest quarters that repeat.
template <typename Weights, typename Engine, int GROUPS>
__device__ __forceinline__ void multiply_packing(Engine &engine, const uint8_t *run, int records,
                                                 float (&sums)[GROUPS][4]) {
    constexpr int BYTES = Weights::RECORD_BYTES, DEPTH = GROUPS <= 8 && BYTES < 8192 ? 2 : 1;
    constexpr bool FITS_TWICE = GROUPS <= 8 || BYTES < 8192; // in registers, beside the sums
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
            auto load_next = [&] { loaded[q % DEPTH].load(run, q + DEPTH, lane); };
            if constexpr (FITS_TWICE) {
                engine.multiply(fragments, sums, load_next);
            } else {
                engine.multiply(fragments, sums, [] {});
                load_next();
            }
        }
        run += BYTES / RUNS;
    } while (--left > 0);
}

template <typename Engine, int GROUPS>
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
        engine.multiply(fragments, sums, [] {});
    } while (reader.quarters_left > 0);
}

__device__ __forceinline__ void add_pair(float *to, float2 values) {
#if __CUDA_ARCH__ >= 900
    asm volatile("red.global.add.v2.f32 [%0], {%1, %2};" ::"l"(to), "f"(values.x), "f"(values.y) : "memory");
#else
    asm volatile("red.global.add.f32 [%0], %1;\nred.global.add.f32 [%0 + 4], %2;" ::"l"(to), "f"(values.x),
                 "f"(values.y)
                 : "memory");
#endif
}

template <int GROUPS>
__device__ __forceinline__ void add_tile(const Matmul &matmul, const Item &item, int tile, int first_row, int output,
                                         float2 scales, const float (&sums)[GROUPS][4]) {
    const MatmulPart &part = matmul.parts[0];
    int *next_slice = matmul.next_slices + item.row_tile * tile_count(&part.matrix) + tile;
    for (int now = 0; now != item.slice;)
        asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(now) : "l"(next_slice) : "memory");
    float *to = part.output + (size_t)first_row * part.matrix.outputs + output;
    bool sets = matmul.replaces && item.slice == 0;
#pragma unroll
    for (int i = 0; i < 2 * GROUPS; i++) {
        int row = i / 2 * 8 + i % 2;
        if (first_row + row >= matmul.row_count) continue;
        float2 values = pair_values(sums[i / 2], i % 2, scales);
        if (sets)
            __stcg((float2 *)(to + row * part.matrix.outputs),
                   float2{add_to_residual(0, values.x), add_to_residual(0, values.y)});
        else
            add_pair(to + row * part.matrix.outputs, values);
    }
    if (matmul.slice_count == 1) return;
    __syncwarp();
    if (threadIdx.x % 32 != 0) return;
    if (item.slice + 1 == matmul.slice_count)
        *(volatile int *)next_slice = 0;
    else
        asm volatile("st.release.gpu.global.s32 [%0], %1;" ::"l"(next_slice), "r"(item.slice + 1) : "memory");
}

// Rows past the step's last are computed from whatever the buffers hold. Only plain outputs have no room for them.
template <int GROUPS>
__device__ __forceinline__ void store_tile(const Matmul &matmul, const MatmulPart &part, const Item &item, int pass,
                                           int tile, int lane, const float (&sums)[GROUPS][4]) {
    int first_row = item.row_tile * GROUPS * 8 + lane % 4 * 2, output = tile * TILE_OUTPUTS + lane / 4 * 2;
    float2 scales = __ldg((const float2 *)(part.matrix.output_scales + output));
    if (matmul.kind == MATMUL_ADD) return add_tile(matmul, item, tile, first_row, output, scales, sums);

    const float *row_scales = matmul.staging.row_scales + first_row;
    __builtin_assume(__isGlobal(row_scales));
    constexpr int BATCH = 8; // loads in flight before the stores that they may alias
    float2 bias = bias_pair(part, output);
    uint32_t *gated[2];
    for (int odd = 0; odd < 2; odd++) gated[odd] = (uint32_t *)operand_address(matmul.gated, first_row + odd, output);
#pragma unroll
    for (int first = 0; first < 2 * GROUPS; first += BATCH) {
        float row_scale[BATCH];
        uint32_t gates[BATCH];
        auto row_of = [&](int i) { return (first + i) / 2 * 8 + i % 2; };
        auto values_of = [&](int i) { return pair_values(sums[(first + i) / 2], i % 2, scales); };
        auto gated_of = [&](int i) { return gated[i % 2] + (first + i) / 2 * 8 * OPERAND_LINE_BYTES / 4; };
#pragma unroll
        for (int i = 0; i < BATCH; i++) row_scale[i] = row_scales[row_of(i)];
        if (matmul.kind == MATMUL_PLAIN) {
#pragma unroll
            for (int i = 0; i < BATCH; i++)
                if (first_row + row_of(i) < matmul.row_count)
                    store_plain(part, first_row + row_of(i), output, values_of(i), row_scale[i], bias);
        } else if (matmul.kind == MATMUL_GELU) {
#pragma unroll
            for (int i = 0; i < BATCH; i++)
                __stcg(gated_of(i), gelu_pair(matmul.activation, values_of(i), row_scale[i], bias));
        } else if (pass == 0) {
#pragma unroll
            for (int i = 0; i < BATCH; i++)
                __stcg(gated_of(i), gate_pair(matmul.activation, values_of(i), row_scale[i]));
        } else {
#pragma unroll
            for (int i = 0; i < BATCH; i++) gates[i] = __ldcg(gated_of(i));
#pragma unroll
            for (int i = 0; i < BATCH; i++) __stcg(gated_of(i), gated_pair(gates[i], values_of(i), row_scale[i]));
        }
    }
    if (!matmul.factors) return;
#pragma unroll 4
    for (int i = 0; i < 2 * GROUPS; i++) {
        int row = first_row + i / 2 * 8 + i % 2;
        uint32_t *gate = (uint32_t *)operand_address(matmul.gated, row, output);
        __stcg(gate, gated_pair(__ldcg(gate), factor_pair(matmul, row, output), 1));
    }
}

// The engine has begin(matmul, item), and for each quarter either skip() or multiply(fragments, sums, meanwhile).
template <int ROWS, typename Engine>
__device__ __forceinline__ void work_through_items(Engine &engine, const Matmul &matmul, const Schedule &schedule,
                                                   int warp) {
    int passes = pass_count(&matmul);
#pragma unroll 1
    for (int index = blockIdx.x; index < schedule.item_count; index += gridDim.x) {
        Item item = item_at(matmul, schedule, index);
        bool idle = warp / STRIP_TILES >= item.strip_count;
        int strip = item.first_strip + warp / STRIP_TILES, part_index = 0;
        while (!idle && strip >= strip_count(matmul.parts[part_index].matrix))
            strip -= strip_count(matmul.parts[part_index++].matrix);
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
            float sums[ROWS / 8][4] = {};
            multiply_tile(engine, part.matrix, min(tile, tiles - 1), item, fresh_lane(), sums);
            if (tile < tiles) store_tile(matmul, part, item, pass, tile, fresh_lane(), sums);
        }
    }
}
