// Reading a tile of any packing a quarter at a time, with the choice of packing inside the loop. What the caller does
// with the fragments is then compiled once, however many packings there are.
#pragma once

#include "backend/cuda/unpack.cuh"

#include <string.h>

struct TileReader {
    static constexpr int HEADER_PLACE = 8, HELD_WORDS = 18, RECORDS_AHEAD = 3;
    const uint8_t *unit;
    int packing, record_bytes, quarters;
    unsigned lane;
    int quarter = 0;
    uint32_t held[HELD_WORDS] = {}; // the next Quarter, on its way from L2

    // Codes and header have the same places for every packing. Otherwise the compiler would have to move words
    // between registers, and wait for them to arrive first.
    template <typename Weights> __device__ __forceinline__ void hold(const Weights &weights, bool with_header) {
        static_assert(Weights::HEADER_WORDS == 0 || sizeof weights.codes <= HEADER_PLACE * sizeof *held);
        static_assert(sizeof weights.codes <= sizeof held && HEADER_PLACE + Weights::HEADER_WORDS <= HELD_WORDS);
        memcpy(held, &weights.codes, sizeof weights.codes);
        if (with_header) memcpy(held + HEADER_PLACE, weights.header, Weights::HEADER_WORDS * sizeof *held);
    }

    // The caller has asked L2 for the first RECORDS_AHEAD records.
    __device__ __forceinline__ void start() {
        __builtin_assume(__isGlobal(unit));
        with_packing(packing, [&](auto weights) {
            weights.load(unit, 0, lane);
            hold(weights, true);
        });
    }

    template <typename Weights, int PLACE = 0> __device__ __forceinline__ void expand(uint32_t (&fragments)[4][4]) {
        constexpr bool ENDS_UNIT = PLACE + 1 == Weights::UNIT_QUARTERS;
        if constexpr (!ENDS_UNIT)
            if (quarter % Weights::UNIT_QUARTERS != PLACE) return expand<Weights, PLACE + 1>(fragments);
        Weights weights, following = {};
        memcpy(&weights.codes, held, sizeof weights.codes);
        memcpy(weights.header, held + HEADER_PLACE, sizeof weights.header);
        weights.expand(PLACE, fragments);
        __builtin_assume(__isGlobal(unit));
        following.load(unit, PLACE + 1, lane);
        hold(following, ENDS_UNIT);
        if constexpr (ENDS_UNIT) unit += Weights::UNIT_BYTES;
    }

    // It loads one quarter past the last.
    __device__ __forceinline__ void read(uint32_t (&fragments)[4][4]) {
        if (quarter % 4 == 0 && quarter + 4 * RECORDS_AHEAD < quarters) {
#pragma unroll 1
            for (int offset = lane * 128; offset < record_bytes; offset += 32 * 128)
                asm volatile("prefetch.global.L2 [%0];" ::"l"(unit + RECORDS_AHEAD * record_bytes + offset));
        }
        with_packing(packing, [&](auto empty) { expand<decltype(empty)>(fragments); });
        quarter++;
    }
};
