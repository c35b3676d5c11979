// A block's share of a matmul on Hopper, and the warps that bring its inputs and weights into shared memory.
//
// A feeder's code is the same for all its lanes, one of which starts the copies. It then needs few instructions, which
// matters because it takes turns with up to four busy warps.
#pragma once

#include "backend/cuda/matmul/gemm_plan.h"
#include "backend/cuda/matmul/matmul.cuh"

constexpr int WEIGHT_FEEDERS = 2, INPUT_STAGE_BYTES = GEMM_TILE_ROWS_MAX * OPERAND_LINE_BYTES;

// Of a strip. More would only queue up in front of the loads that other warps are waiting for.
constexpr int CHUNKS_IN_FLIGHT = 2;

// An item's records from `begin` to `end`. There may be none, since a matrix's last slice may be short.
struct Piece {
    int band, first_row, rows;
    int begin, end;
    bool resumes, hands_on; // a chain, from the block before or to the next
};

struct Strip {
    int part, first_tile;
    int tiles; // that exist; may be negative
};

struct Schedule {
    Matmul matmul;
    GemmPlan plan;

    // Returns false after the block's last piece.
    __device__ __forceinline__ bool find_piece(int index, Piece &piece) const {
        int block = blockIdx.x;
        int length = plan.item_records, item = index * plan.block_count + block, begin = 0, end = length;
        if (index >= plan.whole_rounds) {
            int first_cut = plan.whole_rounds * plan.block_count;
            unsigned records = max(plan.item_count - first_cut, 0) * length;
            int from = records * block / plan.block_count, to = records * (block + 1) / plan.block_count;
            item = CEIL_DIV((unsigned)to, (unsigned)length) - 1 - (index - plan.whole_rounds);
            begin = max(from - item * length, 0), end = min(to - item * length, length);
            item += first_cut;
        }
        if (begin >= end || item >= plan.item_count) return false;
        unsigned columns = plan.bands * plan.item_slices;
        unsigned first_tile = item / (columns * plan.group_tiles) * plan.group_tiles,
                 place = item - first_tile * columns;
        unsigned tiles = min(plan.group_tiles, plan.row_tiles - (int)first_tile);
        unsigned column = place / tiles, slice = column / plan.bands;
        int first_row = (first_tile + place - column * tiles) * plan.tile_rows, origin = slice * length;
        piece = {(int)(column - slice * plan.bands),
                 first_row,
                 min(plan.tile_rows, matmul.row_count - first_row),
                 min(origin + begin, matmul.records),
                 min(origin + end, matmul.records),
                 begin > 0,
                 end < length};
        return true;
    }

    __device__ __forceinline__ Strip find_strip(int band, int index) const {
        int part = 0, tile = band * plan.band_tiles + index * STRIP_TILES;
        if (pass_count(&matmul) > 1)
            part = index % 2, tile = tile / (2 * STRIP_TILES) * STRIP_TILES;
        else
            while (part + 1 < matmul.part_count && tile >= tile_count(&matmul.parts[part].matrix))
                tile -= STRIP_TILES * strip_count(&matmul.parts[part++].matrix);
        int tiles = min(tile_count(&matmul.parts[part].matrix) - tile, plan.band_tiles - index * STRIP_TILES);
        return {part, tile, min(tiles, STRIP_TILES)};
    }
};

// Of shared memory. All strips share a ring of inputs, and each has a ring of weights.
struct Layout {
    const GemmPlan &plan;
    uint32_t start;

    __device__ __forceinline__ Ring inputs() const {
        return {start, plan.input_stages};
    }

    __device__ __forceinline__ Ring weights(int strip) const {
        int before = GEMM_INPUT_STAGES_MAX + strip * GEMM_WEIGHT_STAGES_MAX;
        return {start + before * Ring::BARRIER_BYTES, plan.weight_stages};
    }

    __device__ __forceinline__ uint32_t stored_gates(int worker) const {
        return weights(GEMM_STRIPS_MAX).barriers + worker * sizeof(int);
    }

    __device__ __forceinline__ uint32_t input_slot(int stage) const {
        return start + GEMM_HEADER_BYTES + stage * INPUT_STAGE_BYTES;
    }

    __device__ __forceinline__ uint32_t weight_slot(int worker, int stage) const {
        return input_slot(plan.input_stages) + (stage * plan.strips * STRIP_TILES + worker) * plan.slot_bytes;
    }
};

static_assert((GEMM_INPUT_STAGES_MAX + GEMM_STRIPS_MAX * GEMM_WEIGHT_STAGES_MAX) * Ring::BARRIER_BYTES +
                  GEMM_WORKERS_MAX * sizeof(int) <=
              GEMM_HEADER_BYTES);

// add_shares leaves the rows' scales to the next matmul, whose blocks work out a few each while they multiply.
__device__ __forceinline__ void finish_row_scales(const Matmul &matmul) {
#pragma unroll 1
    for (int row = blockIdx.x; row < matmul.row_count; row += gridDim.x) {
        float *scale = matmul.staging.row_scales + row;
        if (__ldcg(scale) != PENDING_ROW_SCALE) continue;
        float finished = staged_row_scale(matmul.staging, row, threadIdx.x % 32);
        if (threadIdx.x % 32 == 0) *(volatile float *)scale = finished;
    }
}

// They follow a piece's inputs, as a stage of their own.
__device__ __forceinline__ void feed_row_scales(const Matmul &matmul, const Piece &piece, Layout layout, Ring &ring) {
    int lane = threadIdx.x % 32;
    const volatile float *from = matmul.staging.row_scales + piece.first_row;
    float scales[GEMM_TILE_ROWS_MAX / 32];
    for (bool pending = true; __any_sync(~0U, pending);) {
        pending = false;
#pragma unroll
        for (int i = 0; i < COUNT_OF(scales); i++) scales[i] = from[min(32 * i + lane, piece.rows - 1)];
        for (float scale : scales) pending |= scale == PENDING_ROW_SCALE;
    }
    ring.await_room();
#pragma unroll
    for (int i = 0; i < COUNT_OF(scales); i++)
        ((float *)__cvta_shared_to_generic(layout.input_slot(ring.stage)))[32 * i + lane] = scales[i];
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    __syncwarp();
    if (is_elected()) ring.full().arrive();
    ring.advance();
}

template <int ROWS> __device__ __forceinline__ void feed_inputs(const Schedule &schedule, Layout layout) {
    constexpr int QUARTERS = gemm_stage_quarters(ROWS);
    const Matmul &matmul = schedule.matmul;
    size_t stride = (size_t)matmul.input.capacity * OPERAND_LINE_BYTES;
    Ring ring = layout.inputs();
    Piece piece;
#pragma unroll 1
    for (int index = 0; schedule.find_piece(index, piece); index++) {
        auto from =
            (const uint8_t *)matmul.input.data + 4 * piece.begin * stride + piece.first_row * OPERAND_LINE_BYTES;
        int bytes = piece.rows * OPERAND_LINE_BYTES;
        wait_for_earlier_kernels();
#pragma unroll 1
        for (int left = 4 / QUARTERS * (piece.end - piece.begin); left > 0; left--, from += QUARTERS * stride) {
            ring.await_room();
            if (is_elected()) {
                ring.full().arrive_expecting(QUARTERS * bytes);
#pragma unroll
                for (int q = 0; q < QUARTERS; q++)
                    ring.full().start_expected_copy(layout.input_slot(ring.stage) + q * ROWS * OPERAND_LINE_BYTES,
                                                    from + q * stride, bytes);
            }
            ring.advance();
        }
        if (matmul.kind != MATMUL_ADD && !piece.hands_on) feed_row_scales(matmul, piece, layout, ring);
    }
}

// The weights of a strip's tiles, from a piece's first record on.
struct StripWeights {
    const uint8_t *next;
    int tiles, tile_bytes, record_bytes;

    __device__ __forceinline__ void begin(const Schedule &schedule, const Piece &piece, int index) {
        Strip strip = schedule.find_strip(piece.band, index);
        const Matrix &matrix = schedule.matmul.parts[strip.part].matrix;
        next = matrix.tiles + strip.first_tile * matrix.tile_bytes + piece.begin * matrix.record_bytes;
        tiles = max(strip.tiles, 0), tile_bytes = matrix.tile_bytes, record_bytes = matrix.record_bytes;
    }
};

// A warp that has no tile multiplies whatever its slot holds, and stores nothing.
__device__ __forceinline__ void feed_chunk(StripWeights &weights, Layout layout, int strip, Ring &ring, int bytes) {
    ring.await_room();
    ring.back(CHUNKS_IN_FLIGHT).await_data();
    if (is_elected()) {
        ring.full().arrive_expecting(weights.tiles * bytes);
#pragma unroll
        for (int i = 0; i < STRIP_TILES; i++) {
            uint32_t to = layout.weight_slot(strip * STRIP_TILES + i, ring.stage);
            const uint8_t *from = weights.next + (unsigned)(i * weights.tile_bytes);
            if (i >= weights.tiles) break;
            if (layout.plan.row_tiles == 1)
                ring.full().start_expected_copy<true>(to, from, bytes);
            else
                ring.full().start_expected_copy(to, from, bytes);
        }
    }
    ring.advance();
    weights.next += bytes;
}

// It returns when the last of them have arrived.
__device__ __forceinline__ void feed_weights(const Schedule &schedule, Layout layout, int feeder) {
    constexpr int SERVED = GEMM_STRIPS_MAX / WEIGHT_FEEDERS;
    if (feeder >= schedule.plan.strips) return;
    Ring rings[SERVED] = {layout.weights(feeder), layout.weights(feeder + WEIGHT_FEEDERS)};
    Piece piece;
#pragma unroll 1
    for (int index = 0; schedule.find_piece(index, piece); index++) {
        StripWeights weights[SERVED];
        int step = 4;
#pragma unroll
        for (int i = 0; i < SERVED; i++) {
            weights[i].begin(schedule, piece, feeder + i * WEIGHT_FEEDERS);
            step = min(step, gemm_chunk_quarters(weights[i].record_bytes));
        }
#pragma unroll 1
        for (int quarter = 4 * piece.begin; quarter < 4 * piece.end; quarter += step) {
#pragma unroll
            for (int i = 0; i < SERVED; i++) {
                int strip = feeder + i * WEIGHT_FEEDERS, quarters = gemm_chunk_quarters(weights[i].record_bytes);
                if (strip < schedule.plan.strips && (quarter & (quarters - 1)) == 0)
                    feed_chunk(weights[i], layout, strip, rings[i], weights[i].record_bytes / 4 * quarters);
            }
        }
    }
    rings[0].back(1).await_data();
}

// Memory would idle from this kernel's last read to the next one's first, so L2 is asked for the next weights then.
__device__ __forceinline__ void prefetch_weights(const Schedule &next, int feeder) {
    int lane = threadIdx.x % 32, strip = lane / STRIP_TILES * WEIGHT_FEEDERS + feeder, tile = lane % STRIP_TILES;
    if (blockIdx.x >= next.plan.block_count || strip >= next.plan.strips) return;
    Piece piece;
#pragma unroll 1
    for (int index = 0, left = next.plan.early_records; left > 0 && next.find_piece(index, piece); index++) {
        StripWeights weights;
        weights.begin(next, piece, strip);
        int records = min(left, piece.end - piece.begin);
        if (piece.first_row == 0 && records > 0 && tile < weights.tiles)
            prefetch_to_l2(weights.next + (size_t)tile * weights.tile_bytes, records * weights.record_bytes);
        left -= records;
    }
}
