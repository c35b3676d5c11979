// The vector layer for NEON with the dot-matmul extension. scalar.h says what each operation means.
#pragma once

#include "backend/cpu/weights/packing.h"

#include <arm_neon.h>
#include <string.h>

#define SET_TITLE "NEON dot-product"

enum { LANES = 4, TILE_ROWS = 4, BUNDLE_ROWS = 4, ATTEND_STRIPS = 1, SIGNED_DOTS = true };

typedef float32x4_t Vec;
typedef uint32x4_t Ints;

ALWAYS_INLINE Vec vec_all(float value) {
    return vdupq_n_f32(value);
}

ALWAYS_INLINE Ints ints_all(uint32_t value) {
    return vdupq_n_u32(value);
}

ALWAYS_INLINE Vec vec_fma(Vec a, Vec b, Vec addend) {
    return vfmaq_f32(addend, a, b);
}

// The maximum and minimum instructions treat NaN and the sign of zero in another way.
ALWAYS_INLINE Vec vec_max(Vec a, Vec b) {
    return vbslq_f32(vcgtq_f32(a, b), a, b);
}

ALWAYS_INLINE Vec vec_min(Vec a, Vec b) {
    return vbslq_f32(vcltq_f32(a, b), a, b);
}

ALWAYS_INLINE Ints ints_max(Ints a, Ints b) {
    return vmaxq_u32(a, b);
}

ALWAYS_INLINE bool vec_any_at_least(Vec a, Vec b) {
    return vmaxvq_u32(vcgeq_f32(a, b)) != 0;
}

ALWAYS_INLINE Vec vec_from_signed(Ints ints) {
    return vcvtq_f32_s32((int32x4_t)ints);
}

ALWAYS_INLINE float vec_sum(Vec vec) {
    return vpadds_f32(vget_low_f32(vec) + vget_high_f32(vec));
}

ALWAYS_INLINE float vec_greatest(Vec vec) {
    return vmaxvq_f32(vec);
}

ALWAYS_INLINE uint32_t ints_sum(Ints ints) {
    return vaddvq_u32(ints);
}

ALWAYS_INLINE uint32_t ints_greatest(Ints ints) {
    return vmaxvq_u32(ints);
}

ALWAYS_INLINE Vec vec_load_partners(const float *values, int index) {
    return vrev64q_f32(vld1q_f32(values + index));
}

ALWAYS_INLINE Vec vec_load_f16(const uint16_t *halves) {
    return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(halves)));
}

ALWAYS_INLINE Vec vec_load_bf16(const uint16_t *halves) {
    return (Vec)vshll_n_u16(vld1_u16(halves), 16);
}

ALWAYS_INLINE void vec_store_f16(uint16_t *halves, Vec vec) {
    vst1_u16(halves, vreinterpret_u16_f16(vcvt_f16_f32(vec)));
}

ALWAYS_INLINE void ints_store_bytes(uint8_t *bytes, Ints ints) {
    uint16x4_t halves = vmovn_u32(ints);
    uint8x8_t twice = vmovn_u16(vcombine_u16(halves, halves));
    memcpy(bytes, &twice, LANES);
}

ALWAYS_INLINE uint8x8_t load_four_bytes(const uint8_t *bytes) {
    uint32_t four;
    memcpy(&four, bytes, sizeof four);
    return vcreate_u8(four);
}

ALWAYS_INLINE Ints ints_load_bytes(const uint8_t *bytes) {
    return vmovl_u16(vget_low_u16(vmovl_u8(load_four_bytes(bytes))));
}

ALWAYS_INLINE Ints ints_load_halves(const uint8_t *halves) {
    return vmovl_u16((uint16x4_t)vld1_u8(halves));
}

ALWAYS_INLINE Vec vec_load_quarters(const uint8_t *bytes) {
    uint16x4_t halves = (uint16x4_t)vget_low_s16(vshll_n_s8((int8x8_t)load_four_bytes(bytes), 7));
    return vcvt_f32_f16(vreinterpret_f16_u16(halves & 0xbf80));
}

ALWAYS_INLINE Ints ints_look_up(const uint32_t *table, Ints indexes) {
    return (Ints){table[indexes[0]], table[indexes[1]], table[indexes[2]], table[indexes[3]]};
}

ALWAYS_INLINE Ints bytes_look_up(const uint8_t table[16], Ints bytes) {
    return (Ints)vqtbl1q_u8(vld1q_u8(table), (uint8x16_t)bytes);
}

ALWAYS_INLINE Ints pairs_load(const uint8_t *bytes) {
    return (Ints)vmovl_s8((int8x8_t)vld1_u8(bytes));
}

ALWAYS_INLINE Ints pairs_dot(Ints total, Ints a, Ints b) {
    int32x4_t low = vmull_s16(vget_low_s16((int16x8_t)a), vget_low_s16((int16x8_t)b));
    return total + (Ints)vpaddq_s32(low, vmull_high_s16((int16x8_t)a, (int16x8_t)b));
}

ALWAYS_INLINE int dot_capacity(__attribute__((unused)) WeightLayout layout) {
    return UNIT_STEPS;
}

ALWAYS_INLINE Ints dot_step(Ints dot, Ints codes, Ints activations) {
    return (Ints)vdotq_s32((int32x4_t)dot, (int8x16_t)codes, (int8x16_t)activations);
}

ALWAYS_INLINE Ints dot_widen(Ints total, Ints dot) {
    return total + dot;
}

ALWAYS_INLINE Ints dot_factor(Ints pairs, int half) {
    return (Ints)vshrq_n_s32((int32x4_t)(half ? pairs : pairs << 16), 16);
}

ALWAYS_INLINE Ints dot_widen_scaled(__attribute__((unused)) WeightLayout layout, Ints total, Ints dot, Ints factor) {
    return vmlaq_u32(total, dot, factor);
}
