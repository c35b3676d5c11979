// Small arithmetic helpers. The macros evaluate their arguments more than once.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define COUNT_OF(array) (sizeof(array) / sizeof((array)[0]))
#ifndef MIN
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#endif
#define CEIL_DIV(value, unit) (((value) + (unit) - 1) / (unit))
#define ROUND_UP(value, unit) (CEIL_DIV(value, unit) * (unit))

#define KIB ((size_t)1 << 10)
#define MIB ((size_t)1 << 20)
#define GIB ((size_t)1 << 30)

// Marks a header's function as callable from GPU kernels too.
#ifdef __CUDACC__
#define PORTABLE_INLINE static inline __host__ __device__
#else
#define PORTABLE_INLINE static inline
#endif

// A bijection in which every input bit affects every output bit (the SplitMix64 finaliser).
PORTABLE_INLINE uint64_t mix64(uint64_t x) {
    x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9U;
    x = (x ^ (x >> 27)) * 0x94d049bb133111ebU;
    return x ^ (x >> 31);
}
