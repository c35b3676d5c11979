// What the two kernels for few rows share: giving blocks their tiles, and bringing a tile's record into a slot in
// shared memory.
#pragma once

#include "backend/cuda/barrier.cuh"
#include "backend/cuda/int8/tensor.cuh"
#include "backend/cuda/int8/work.cuh"

constexpr int SHARED_BYTES_MAX = (99 << 10) - 256; // a GeForce has no more, and a kernel may have a little of its own
constexpr int OPERAND_BYTES = 2 * HALF_BYTES;      // of a row's record

// By a whole warp. Slots start at whole lines.
template <bool IS_SHUFFLED> struct SlotFiller {
    using Slot = SlotReader<IS_SHUFFLED>;
    static constexpr int BATCH = 9, COPY_BYTES = 32 * 16; // a record of Q4_K is one batch of copies
    unsigned piece;                                       // where a lane starts in a panel's record
    unsigned to, step;                                    // and in the first slot, where its copies are this far apart
    ptrdiff_t shift;

    __device__ __forceinline__ SlotFiller(const Work &work, const uint8_t *slot)
        : piece(threadIdx.x % 32 * 16), to(shared_offset(Slot(work.part.panels, slot, 0).at(piece))),
          step(COPY_BYTES * INT8_TILE >> work.part.panels.panel_shift), shift(work.shift + piece) {
    }

    // The most that any of the parts needs.
    static int slot_bytes(const Int8Matmul &matmul) {
        size_t lines = 0;
        for (const Int8Part *part = matmul.parts; part < matmul.parts + matmul.part_count; part++)
            lines = MAX(lines, CEIL_DIV(part->panels.record_bytes, sizeof(uint32_t) << part->panels.panel_shift));
        return (int)lines * Slot::LINE_BYTES;
    }

    __device__ __forceinline__ void start_panel(unsigned at, const uint8_t *from, int left) const {
#pragma unroll 1
        do {
#pragma unroll
            for (int i = 0; i < BATCH * COPY_BYTES; i += COPY_BYTES, at += step) start_copy_if(left > i, at, from + i);
            from += BATCH * COPY_BYTES, left -= BATCH * COPY_BYTES;
        } while (left > 0);
    }

    // The slot is `place` bytes after the first.
    __device__ __forceinline__ void start(const Panels &panels, int tile, int record, unsigned place = 0) const {
        unsigned start = record * panels.record_bytes;
        int left = min(panels.record_bytes, panels.panel_bytes - start) - piece;
        const uint8_t *from = panel_of(panels, tile * INT8_TILE) + start + shift;
#pragma unroll 1
        for (unsigned panel = 0; panel < INT8_TILE >> panels.panel_shift; panel++, from += panels.panel_bytes)
            start_panel((to ^ panel * Slot::HALF_LINE_BYTES) + place, from, left);
    }
};

// A block's tiles, without those that the CPU takes.
struct TileRun {
    int first, count;

    __device__ __forceinline__ explicit TileRun(const Work &work)
        : first(max(work.first_tile, work.host_tiles)),
          count(min(work.first_tile + work.part.block_tiles, int8_tiles(&work.part.panels)) - first) {
    }
};

// Gives each block as few tiles as let all blocks run at once.
inline unsigned deal_tiles(Int8Matmul &matmul, int rows, unsigned capacity) {
    Int8Part *parts = matmul.parts, *end = parts + matmul.part_count;
    int all = 0, most = 1;
    for (Int8Part *part = parts; part < end; part++) {
        part->row_blocks = divisor_of(part->is_routed ? 1 : CEIL_DIV(matmul.row_count, rows));
        all += int8_tiles(&part->panels) * (part->is_routed ? matmul.routes.used_max : part->row_blocks.value);
        most = MAX(most, int8_tiles(&part->panels));
    }
    for (int tiles = CEIL_DIV(all, capacity);; tiles++) {
        for (Int8Part *part = parts; part < end; part++)
            part->block_tiles = CEIL_DIV(int8_tiles(&part->panels), CEIL_DIV(int8_tiles(&part->panels), tiles));
        unsigned blocks = deal_blocks(matmul);
        if (blocks <= capacity || tiles >= most) return blocks;
    }
}
