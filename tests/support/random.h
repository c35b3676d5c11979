// A seeded generator for property tests.
#pragma once

#include "base/common.h"

typedef struct {
    uint64_t counter;
} Random;

static inline uint64_t random_bits(Random *random) {
    return mix64(random->counter += 0x9e3779b97f4a7c15U);
}

static inline int random_below(Random *random, int bound) {
    return (int)(random_bits(random) % (uint64_t)bound);
}

static inline float random_signed(Random *random) { // in [-1, 1)
    return (float)(random_bits(random) >> 40) * 0x1p-23F - 1;
}
