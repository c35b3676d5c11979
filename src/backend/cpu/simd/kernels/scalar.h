// The vector layer with one lane. It defines what each operation means; the other sets give the same bits.
#pragma once

#include "backend/cpu/weights/packing.h"
#include "base/half.h"

#include <math.h>

#define SET_TITLE "scalar"
#define SPECIALISES 0 // whether each layout gets its own matmuls; here they would take longest to compile

enum {
    LANES = 1,
    TILE_ROWS = 2,      // that a matmul multiplies at once
    BUNDLE_ROWS = 2,    // that lie together in an operand of integers; a multiple of TILE_ROWS
    ATTEND_STRIPS = 1,  // that attention multiplies at once
    SIGNED_DOTS = false // whether dot_step reads the weights' codes as signed
};

// Both take C's arithmetic operators, lane by lane.
typedef float Vec;
typedef uint32_t Ints;

ALWAYS_INLINE Vec vec_all(float value) {
    return value;
}

ALWAYS_INLINE Ints ints_all(uint32_t value) {
    return value;
}

ALWAYS_INLINE Vec vec_fma(Vec a, Vec b, Vec addend) {
    return fmaf(a, b, addend);
}

// These two give `b` if either is NaN.
ALWAYS_INLINE Vec vec_max(Vec a, Vec b) {
    return a > b ? a : b;
}

ALWAYS_INLINE Vec vec_min(Vec a, Vec b) {
    return a < b ? a : b;
}

ALWAYS_INLINE Ints ints_max(Ints a, Ints b) {
    return a > b ? a : b;
}

ALWAYS_INLINE bool vec_any_at_least(Vec a, Vec b) {
    return a >= b;
}

ALWAYS_INLINE Vec vec_from_signed(Ints ints) {
    return (float)(int32_t)ints;
}

// Adds the upper half of the lanes to the lower, until one is left.
ALWAYS_INLINE float vec_sum(Vec vec) {
    return vec;
}

ALWAYS_INLINE float vec_greatest(Vec vec) {
    return vec;
}

ALWAYS_INLINE uint32_t ints_sum(Ints ints) {
    return ints;
}

ALWAYS_INLINE uint32_t ints_greatest(Ints ints) {
    return ints;
}

// Lane i gets values[(index + i) ^ 1].
ALWAYS_INLINE Vec vec_load_partners(const float *values, int index) {
    return values[index ^ 1];
}

ALWAYS_INLINE Vec vec_load_f16(const uint16_t *halves) {
    return float_from_f16(*halves);
}

ALWAYS_INLINE Vec vec_load_bf16(const uint16_t *halves) {
    return float_from_bf16(*halves);
}

ALWAYS_INLINE void vec_store_f16(uint16_t *halves, Vec vec) {
    *halves = f16_from_float(vec);
}

// Of lanes between -127 and 127.
ALWAYS_INLINE void ints_store_bytes(uint8_t *bytes, Ints ints) {
    *bytes = (uint8_t)ints;
}

// Each lane gets one unsigned byte, or half.
ALWAYS_INLINE Ints ints_load_bytes(const uint8_t *bytes) {
    return *bytes;
}

ALWAYS_INLINE Ints ints_load_halves(const uint8_t *halves) {
    return halves[0] | (uint32_t)halves[1] << 8;
}

// E4M3 codes, divided by 256: they are the top bits of such f16.
ALWAYS_INLINE Vec vec_load_quarters(const uint8_t *bytes) {
    return float_from_f16((uint16_t)((int8_t)*bytes * 128 & 0xbf80));
}

ALWAYS_INLINE Ints ints_look_up(const uint32_t *table, Ints indexes) {
    return table[indexes];
}

// Each byte, which is under 16, becomes the table's.
ALWAYS_INLINE Ints bytes_look_up(const uint8_t table[16], Ints bytes) {
    Ints found = 0;
    for (int shift = 0; shift < 32; shift += 8) found |= (uint32_t)table[bytes >> shift & 15] << shift;
    return found;
}

// Widens two signed bytes a lane to a pair of signed 16-bit halves.
ALWAYS_INLINE Ints pairs_load(const uint8_t *bytes) {
    return (uint16_t)(int8_t)bytes[0] | (uint32_t)(int8_t)bytes[1] << 16;
}

ALWAYS_INLINE Ints pairs_dot(Ints total, Ints a, Ints b) {
    return total + (uint32_t)((int16_t)a * (int16_t)b + (int16_t)(a >> 16) * (int16_t)(b >> 16));
}

// A dot is a sum in the set's own form. It starts at zero, takes at most this many steps, and is then widened.
ALWAYS_INLINE int dot_capacity(__attribute__((unused)) WeightLayout layout) {
    return UNIT_STEPS;
}

// Adds the matmuls of a lane's four codes and four signed activations.
ALWAYS_INLINE Ints dot_step(Ints dot, Ints codes, Ints activations) {
#pragma GCC unroll 4
    for (int shift = 0; shift < 32; shift += 8)
        dot += (codes >> shift & 0xff) * (uint32_t)(int8_t)(activations >> shift);
    return dot;
}

ALWAYS_INLINE Ints dot_widen(Ints total, Ints dot) {
    return total + dot;
}

// One half of each pair, in the form that dot_widen_scaled takes.
ALWAYS_INLINE Ints dot_factor(Ints pairs, int half) {
    return (uint32_t)(int16_t)(pairs >> 16 * half);
}

ALWAYS_INLINE Ints dot_widen_scaled(__attribute__((unused)) WeightLayout layout, Ints total, Ints dot, Ints factor) {
    return total + dot * factor;
}
