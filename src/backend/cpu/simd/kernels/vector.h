// The vector layer of the instruction set that is being compiled, and what is built on it alike for every set.
#pragma once

#include "backend/cpu/simd/kernels.h"

#include <math.h>
#include <string.h>

#define QUOTED(text) #text
#define STRING_OF(macro) QUOTED(macro)
#define JOINED(a, b) a##_##b
#define JOIN(a, b) JOINED(a, b)

// A loop whose bound is a constant once its function is inlined. Unrolling it lets arrays live in registers.
#ifndef UNROLLED
#define UNROLLED _Pragma("GCC unroll 16")
#endif

#include STRING_OF(INSTRUCTION_SET.h)

// Gives a function that other files call its own symbol in each set.
#define KERNEL(name) JOIN(name, INSTRUCTION_SET)

enum { STRIP_VECTORS = STRIP / LANES, PANEL_VECTORS = 2, PANEL = PANEL_VECTORS * LANES };

// Adding it rounds to an integer, and leaves that in the low bits.
#define ROUNDER 0x1.8p23F

ALWAYS_INLINE Vec vec_load(const float *values) {
    Vec vec;
    memcpy(&vec, values, sizeof vec);
    return vec;
}

ALWAYS_INLINE void vec_store(float *values, Vec vec) {
    memcpy(values, &vec, sizeof vec);
}

ALWAYS_INLINE Ints ints_load(const void *words) {
    Ints ints;
    memcpy(&ints, words, sizeof ints);
    return ints;
}

ALWAYS_INLINE Ints ints_load_all(const void *word) {
    uint32_t value;
    memcpy(&value, word, sizeof value);
    return ints_all(value);
}

ALWAYS_INLINE Ints vec_bits(Vec vec) {
    return ints_load(&vec);
}

ALWAYS_INLINE Vec vec_from_bits(Ints bits) {
    Vec vec;
    memcpy(&vec, &bits, sizeof vec);
    return vec;
}

// As integers, magnitudes keep their order, and infinity and NaN come last.
ALWAYS_INLINE Ints vec_magnitude_bits(Vec vec) {
    return vec_bits(vec) & 0x7fffffffU;
}

ALWAYS_INLINE Vec vec_load_floats(FloatFormat format, const void *floats, ptrdiff_t index) {
    if (format == FLOAT_F32) return vec_load((const float *)floats + index);
    const uint16_t *halves = (const uint16_t *)floats + index;
    return format == FLOAT_F16 ? vec_load_f16(halves) : vec_load_bf16(halves);
}

ALWAYS_INLINE float vec_first(Vec vec) {
    float value;
    memcpy(&value, &vec, sizeof value);
    return value;
}

// An exponential is a long chain of dependent steps, and a core looks too few instructions ahead to overlap many of
// them. So loops take this many abreast.
enum { ABREAST = 4 };

#define EACH_ABREAST(i) UNROLLED for (ptrdiff_t i = 0; i < count; i++)

// Exactly 1 at 0, and exactly 0 from -88 down. It stops growing at 88. `count` is a constant up to ABREAST.
ALWAYS_INLINE void vec_exps(Vec *x, int count) {
    static const float series[] = {1.F / 120, 1.F / 24, 1.F / 6, 1.F / 2, 1, 1};
    Vec rounded[ABREAST], sums[ABREAST];
    EACH_ABREAST(i) x[i] = vec_min(vec_all(88), vec_max(vec_all(-88), x[i]));
    EACH_ABREAST(i) rounded[i] = vec_fma(x[i], vec_all((float)M_LOG2E), vec_all(ROUNDER));
    EACH_ABREAST(i) x[i] = vec_fma(rounded[i] - ROUNDER, vec_all(-0x1.62e43p-1F), x[i]); // log(2), in two parts
    EACH_ABREAST(i) x[i] = vec_fma(rounded[i] - ROUNDER, vec_all(0x1.05c61p-29F), x[i]);
    EACH_ABREAST(i) sums[i] = vec_all(1.F / 720);
    UNROLLED for (size_t term = 0; term < COUNT_OF(series); term++) {
        EACH_ABREAST(i) sums[i] = vec_fma(sums[i], x[i], vec_all(series[term]));
    }
    EACH_ABREAST(i) x[i] = sums[i] * vec_from_bits((vec_bits(rounded[i]) + 127) << 23);
}

ALWAYS_INLINE Vec vec_exp(Vec x) {
    vec_exps(&x, 1);
    return x;
}

ALWAYS_INLINE Vec vec_times_sigmoid(Vec value, Vec gate) {
    return value / (vec_exp(-gate) + 1.F);
}

ALWAYS_INLINE Vec vec_silu(Vec x) {
    return vec_times_sigmoid(x, x);
}

// GELU's (1 + tanh(u)) / 2 is sigmoid(2u).
ALWAYS_INLINE Vec vec_activate(Activation activation, Vec x) {
    if (activation == ACTIVATION_SILU) return vec_silu(x);
    if (activation == ACTIVATION_RELU_SQUARED) return vec_max(x, vec_all(0)) * x;
    const float slope = (float)(M_2_SQRTPI * M_SQRT2);
    return vec_times_sigmoid(x, x * vec_fma(x * x, vec_all(slope * 0.044715F), vec_all(slope)));
}

// x * (1 + erf(x / sqrt(2))) / 2 is max(x, 0) - |x| * erfc(|x| / sqrt(2)) / 2. The series for erfc is formula 7.1.26 of
// Abramowitz and Stegun, whose error is below 1.5e-7.
ALWAYS_INLINE Vec vec_gelu(Vec x) {
    Vec size = vec_from_bits(vec_magnitude_bits(x));
    Vec t = 1.F / vec_fma(size, vec_all((float)(0.3275911 * M_SQRT1_2)), vec_all(1));
    Vec sum = vec_fma(t, vec_all(1.061405429F), vec_all(-1.453152027F));
    sum = vec_fma(sum, t, vec_all(1.421413741F));
    sum = vec_fma(sum, t, vec_all(-0.284496736F));
    sum = vec_fma(sum, t, vec_all(0.254829592F));
    return vec_fma(size * -0.5F, sum * t * vec_exp(x * x * -0.5F), vec_max(x, vec_all(0)));
}

ALWAYS_INLINE Vec vec_tanh(Vec x) {
    Vec grown = vec_exp(x + x);
    return (grown - 1.F) / (grown + 1.F);
}

// STRIP running sums: element i of an array goes to part i % STRIP, whatever the vector width.
typedef struct {
    Vec parts[STRIP_VECTORS];
} StripSum;

ALWAYS_INLINE float strip_total(StripSum sum) {
    UNROLLED for (int half = STRIP_VECTORS / 2; half > 0; half /= 2) {
        UNROLLED for (int v = 0; v < half; v++) sum.parts[v] += sum.parts[v + half];
    }
    return vec_sum(sum.parts[0]);
}

ALWAYS_INLINE float sum_of_products(const float *a, const float *b, int count) {
    StripSum sum = {0};
    for (int i = 0; i < count; i += STRIP) {
        UNROLLED for (ptrdiff_t v = 0; v < STRIP_VECTORS; v++) {
            sum.parts[v] = vec_fma(vec_load(a + i + v * LANES), vec_load(b + i + v * LANES), sum.parts[v]);
        }
    }
    return strip_total(sum);
}

ALWAYS_INLINE float sum_of_squares(const float *values, int count) {
    return sum_of_products(values, values, count);
}

// Asks for memory that will be needed soon. The address need not be valid. It goes to the L2 cache, which can wait for
// more lines at once than the L1.
ALWAYS_INLINE void fetch(uintptr_t address, ptrdiff_t bytes) {
    UNROLLED for (ptrdiff_t i = 0; i < bytes; i += CACHE_LINE) __builtin_prefetch((const void *)(address + i), 0, 2);
}

// The same, where `bytes` is no constant.
ALWAYS_INLINE void fetch_any(uintptr_t address, uintptr_t bytes) {
    _Pragma("GCC unroll 1") for (uintptr_t i = 0; i < bytes; i += CACHE_LINE) fetch(address + i, CACHE_LINE);
}

// The same, into the L1 cache, for what is in the L2 already.
ALWAYS_INLINE void fetch_near(uintptr_t address, ptrdiff_t bytes) {
    UNROLLED for (ptrdiff_t i = 0; i < bytes; i += CACHE_LINE) __builtin_prefetch((const void *)(address + i), 0, 3);
}

// Asks for one of `shares` even shares of those bytes.
ALWAYS_INLINE void fetch_share(uintptr_t address, ptrdiff_t bytes, int share, int shares) {
    ptrdiff_t lines = CEIL_DIV(bytes, CACHE_LINE), first = lines * share / shares, end = lines * (share + 1) / shares;
    fetch(address + first * CACHE_LINE, (end - first) * CACHE_LINE);
}

// Memory that a kernel asks for, bit by bit, while it works on something else.
typedef struct {
    uintptr_t address, stride;
} Lookahead;

// Asks for `bytes`, and moves on by the stride.
ALWAYS_INLINE void look_ahead(Lookahead *ahead, ptrdiff_t bytes) {
    fetch(ahead->address, bytes);
    ahead->address += ahead->stride;
}
