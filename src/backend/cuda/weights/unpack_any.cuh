// Reading a tile a quarter at a time, with the choice of packing inside the loop. What the caller does with the
// fragments is then compiled once, however many packings there are.
#pragma once

#include "backend/cuda/weights/unpack.cuh"

constexpr int RECORDS_AHEAD = 3; // that L2 is asked for

__device__ __forceinline__ void prefetch_line(const uint8_t *line) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(line));
}

template <int BYTES> __device__ __forceinline__ void prefetch_run(const uint8_t *run, unsigned lane) {
#pragma unroll
    for (int offset = 0; offset < BYTES; offset += 32 * 128)
        if (offset + lane * 128 < BYTES) prefetch_line(run + offset + lane * 128);
}

template <typename Weights> constexpr int PACKING_OF = -1;
template <int INDEX> constexpr int PACKING_OF<Quarter<INDEX>> = INDEX;

template <typename Weights, int PLACE = 0>
__device__ __forceinline__ void unpack_place(const uint8_t *unit, unsigned place, unsigned lane,
                                             uint32_t (&fragments)[4][4]) {
    if constexpr (PLACE + 1 < Weights::UNIT_QUARTERS)
        if (place != PLACE) return unpack_place<Weights, PLACE + 1>(unit, place, lane, fragments);
    Weights weights;
    weights.load(unit, PLACE, lane);
    weights.expand(PLACE, fragments);
}

// A quarter of a run of units in shared memory, whose packing is not in the set LEFT_OUT.
template <uint64_t LEFT_OUT>
__device__ __forceinline__ void unpack_any(int packing, const uint8_t *run, unsigned quarter,
                                           uint32_t (&fragments)[4][4]) {
    unsigned lane = fresh_lane();
    with_packing(packing, [&](auto empty) {
        using Weights = decltype(empty);
        constexpr int QUARTERS = Weights::UNIT_QUARTERS;
        const uint8_t *unit = QUARTERS == 4 ? run : run + quarter / QUARTERS * Weights::UNIT_BYTES;
        if constexpr (LEFT_OUT >> PACKING_OF<Weights> & 1)
            __builtin_unreachable();
        else
            unpack_place<Weights>(unit, quarter % QUARTERS, lane, fragments);
    });
}

// Of the packings from FIRST on.
template <int FIRST = 0> struct TileReader {
    const uint8_t *unit;
    int packing;
    unsigned quarters_left; // starts at a whole number of records
    uint32_t held[16] = {}; // the next Quarter, on its way from L2

    // The caller has asked L2 for the first RECORDS_AHEAD records.
    __device__ __forceinline__ void start() {
        __builtin_assume(__isGlobal(unit));
        unsigned lane = fresh_lane();
        with_packing<FIRST>(packing, [&](auto weights) {
            static_assert(sizeof weights.codes + 4 * weights.HEADER_WORDS <= sizeof held);
            weights.load(unit, 0, lane);
            copy_words<decltype(weights)>(held, &weights);
        });
    }

    // It loads one quarter past the last.
    __device__ __forceinline__ void read(uint32_t (&fragments)[4][4]) {
        unsigned lane = fresh_lane();
        with_packing<FIRST>(packing, [&](auto empty) { expand<decltype(empty)>(lane, fragments); });
        quarters_left--;
    }

  private:
    template <typename Weights> __device__ __forceinline__ static void copy_words(void *to, const void *from) {
#pragma unroll
        for (int i = 0; i < sizeof(Weights::codes) / 4 + Weights::HEADER_WORDS; i++)
            ((uint32_t *)to)[i] = ((const uint32_t *)from)[i];
    }

    template <typename Weights, int PLACE = 0>
    __device__ __forceinline__ void expand(unsigned lane, uint32_t (&fragments)[4][4]) {
        constexpr bool ENDS_UNIT = PLACE + 1 == Weights::UNIT_QUARTERS;
        if constexpr (!ENDS_UNIT)
            if (-quarters_left % Weights::UNIT_QUARTERS != PLACE) return expand<Weights, PLACE + 1>(lane, fragments);
        Weights weights;
        copy_words<Weights>(&weights, held);
        weights.expand(PLACE, fragments);
        __builtin_assume(__isGlobal(unit));
        if constexpr (ENDS_UNIT) {
            if (quarters_left > 4 * RECORDS_AHEAD)
                prefetch_run<Weights::UNIT_BYTES>(unit + RECORDS_AHEAD * Weights::RECORD_BYTES, lane);
            unit += Weights::UNIT_BYTES;
            weights.load(unit, 0, lane);
        } else {
            weights.codes.load(unit, PLACE + 1, lane);
        }
        copy_words<Weights>(held, &weights);
    }
};
