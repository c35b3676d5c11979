// The scan's use of Hopper: a warpgroup's matmuls, which give the bits of those in Cells, and a pair of blocks that
// write to each other's shared memory.
#pragma once

#include "backend/cuda/barrier.cuh"
#include "backend/cuda/deltanet/chunk.cuh"

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
constexpr bool COMPILES_HOPPER = true;
#else
constexpr bool COMPILES_HOPPER = false;
#endif

// Starts at a line and a column of the tile, which is aligned to its swizzle.
__device__ __forceinline__ uint64_t tile_descriptor(const KeyTile &tile, int line, int column) {
    constexpr uint64_t SWIZZLED = 1ULL << 62, LINE_GROUPS = (uint64_t)(8 * KeyTile::LINE_BYTES / 16) << 32;
    constexpr uint32_t PANELS = KeyTile::PANEL_BYTES / 16 << 16;
    return SWIZZLED | LINE_GROUPS |
           (PANELS + (shared_offset(&tile) / 16 & 0x3fff) + KeyTile::offset(line, column) / 16);
}

// Keeps the compiler from moving their uses across the start or the end of a matmul.
template <int TILES> __device__ __forceinline__ void pin(float (&tiles)[TILES][4]) {
#pragma unroll
    for (int i = 0; i < 4 * TILES; i++) asm volatile("" : "+f"(tiles[i / 4][i % 4])::"memory");
}

// clang-format off
#define TILE(i) "+f"(sums[i][0]), "+f"(sums[i][1]), "+f"(sums[i][2]), "+f"(sums[i][3])
#define TILES_4(i) TILE(i), TILE(i + 1), TILE(i + 2), TILE(i + 3)
#define TEN(d) "%" #d "0, %" #d "1, %" #d "2, %" #d "3, %" #d "4, %" #d "5, %" #d "6, %" #d "7, %" #d "8, %" #d "9, "
#define OPERANDS "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "l"(right)

// With 32 of the tile's lines, over 16 columns.
__device__ __forceinline__ void start_step(float (&sums)[4][4], const uint32_t (&left)[4], uint64_t right) {
    asm volatile("wgmma.mma_async.sync.aligned.m64n32k16.f32.f16.f16 {" TEN() "%10, %11, %12, %13, %14, %15}, "
                 "{%16, %17, %18, %19}, %20, 1, 1, 1, 0;" : TILES_4(0) : OPERANDS);
}

// With all of its columns, over 16 lines.
__device__ __forceinline__ void start_step(float (&sums)[16][4], const uint32_t (&left)[4], uint64_t right) {
    asm volatile("wgmma.mma_async.sync.aligned.m64n128k16.f32.f16.f16 {" TEN() TEN(1) TEN(2) TEN(3) TEN(4) TEN(5)
                 "%60, %61, %62, %63}, {%64, %65, %66, %67}, %68, 1, 1, 1, 1;"
                 : TILES_4(0), TILES_4(4), TILES_4(8), TILES_4(12) : OPERANDS);
}

#undef TILE
#undef TILES_4
#undef TEN
#undef OPERANDS
// clang-format on

// The three steps of Halves::multiply.
template <int TILES>
__device__ __forceinline__ void start_product(float (&sums)[TILES][4], Halves left, const KeyTile &tile, int column) {
#pragma unroll
    for (int i = 0; i < 4; i++) asm volatile("" : "+r"(left.high[i]), "+r"(left.low[i]));
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
    start_step(sums, left.low, tile_descriptor(tile, 0, column));
    start_step(sums, left.high, tile_descriptor(tile, KeyTile::LOW, column));
    start_step(sums, left.high, tile_descriptor(tile, 0, column));
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int TILES> __device__ __forceinline__ void finish_products(float (&sums)[TILES][4]) {
    asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
    pin(sums);
}

// Cells::recall. Where registers are SCARCE, only two products are under way at a time.
template <bool SCARCE>
__device__ __forceinline__ void start_recall(Cells &cells, const KeyTile &tile, Recalled &recalled) {
    pin(recalled.tiles);
    finish_products(cells.tiles); // none is under way, but without this ptxas waits after every product
#pragma unroll
    for (int step = 0; step < HEAD / 16; step++) {
        start_product(recalled.tiles, Halves::of(cells.tiles + 2 * step), tile, 16 * step);
        if (SCARCE) asm volatile("wgmma.wait_group.sync.aligned 1;" ::: "memory");
    }
}

// By each thread that has stored to a tile, before the barrier.
__device__ __forceinline__ void show_to_matmuls() {
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

__device__ __forceinline__ void meet_other_block() {
    asm volatile("barrier.cluster.arrive;\nbarrier.cluster.wait;" ::: "memory");
}

__device__ __forceinline__ uint32_t in_block(uint32_t address, int block) {
    asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(block));
    return address;
}

__device__ __forceinline__ void expect_bytes(Barrier barrier, int bytes) {
    asm volatile("mbarrier.expect_tx.shared.b64 [%0], %1;" ::"r"(barrier.address), "r"(bytes) : "memory");
}

// The bytes count at that block's barrier.
__device__ __forceinline__ void send_pair(int block, const float2 &to, float2 pair, Barrier barrier) {
    asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v2.f32 [%0], {%1, %2}, [%3];" ::"r"(
                     in_block(shared_offset(&to), block)),
                 "f"(pair.x), "f"(pair.y), "r"(in_block(barrier.address, block))
                 : "memory");
}

// Each of the two blocks fetches one half for both, and expects the whole.
template <typename T> __device__ __forceinline__ void fetch_for_both(T &to, const T &from, Barrier barrier) {
    constexpr int HALF = sizeof(T) / 2;
    static_assert(HALF % 16 == 0);
    expect_bytes(barrier, sizeof(T));
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster "
                 "[%0], [%1], %2, [%3], %4;" ::"r"(shared_offset(&to) + blockIdx.x * HALF),
                 "l"((const char *)&from + blockIdx.x * HALF), "n"(HALF), "r"(barrier.address), "h"((uint16_t)3)
                 : "memory");
}
