// The vector layer for AVX-512 with VNNI. scalar.h says what each operation means.
#pragma once

#include "backend/cpu/weights/packing.h"

#include <immintrin.h>

#define SET_TITLE "AVX-512 VNNI"

// A bundle has the rows of an AMX tile, so that those load straight from the operand.
enum { LANES = 16, TILE_ROWS = 8, BUNDLE_ROWS = 16, ATTEND_STRIPS = 4, SIGNED_DOTS = false };

typedef float Vec __attribute__((vector_size(64)));
typedef uint32_t Ints __attribute__((vector_size(64)));

ALWAYS_INLINE Vec vec_all(float value) {
    return _mm512_set1_ps(value);
}

ALWAYS_INLINE Ints ints_all(uint32_t value) {
    return (Ints)_mm512_set1_epi32((int)value);
}

ALWAYS_INLINE Vec vec_fma(Vec a, Vec b, Vec addend) {
    return _mm512_fmadd_ps(a, b, addend);
}

ALWAYS_INLINE Vec vec_max(Vec a, Vec b) {
    return _mm512_max_ps(a, b);
}

ALWAYS_INLINE Vec vec_min(Vec a, Vec b) {
    return _mm512_min_ps(a, b);
}

ALWAYS_INLINE Ints ints_max(Ints a, Ints b) {
    return (Ints)_mm512_max_epu32((__m512i)a, (__m512i)b);
}

ALWAYS_INLINE bool vec_any_at_least(Vec a, Vec b) {
    return _mm512_cmp_ps_mask(a, b, _CMP_GE_OQ) != 0;
}

ALWAYS_INLINE Vec vec_from_signed(Ints ints) {
    return _mm512_cvtepi32_ps((__m512i)ints);
}

ALWAYS_INLINE float vec_sum(Vec vec) {
    __m256 eight = _mm512_castps512_ps256(vec) + (__m256)_mm512_extractf64x4_pd((__m512d)vec, 1);
    __m128 four = _mm256_castps256_ps128(eight) + _mm256_extractf128_ps(eight, 1);
    __m128 two = four + _mm_movehl_ps(four, four);
    return two[0] + two[1];
}

ALWAYS_INLINE float vec_greatest(Vec vec) {
    return _mm512_reduce_max_ps(vec);
}

ALWAYS_INLINE uint32_t ints_sum(Ints ints) {
    return (uint32_t)_mm512_reduce_add_epi32((__m512i)ints);
}

ALWAYS_INLINE uint32_t ints_greatest(Ints ints) {
    return _mm512_reduce_max_epu32((__m512i)ints);
}

ALWAYS_INLINE Vec vec_load_partners(const float *values, int index) {
    return _mm512_permute_ps(_mm512_loadu_ps(values + index), _MM_SHUFFLE(2, 3, 0, 1));
}

ALWAYS_INLINE Vec vec_load_f16(const uint16_t *halves) {
    return _mm512_cvtph_ps(_mm256_loadu_si256((const void *)halves));
}

ALWAYS_INLINE Vec vec_load_bf16(const uint16_t *halves) {
    return (Vec)((Ints)_mm512_cvtepu16_epi32(_mm256_loadu_si256((const void *)halves)) << 16);
}

ALWAYS_INLINE void vec_store_f16(uint16_t *halves, Vec vec) {
    _mm256_storeu_si256((void *)halves, _mm512_cvtps_ph(vec, _MM_FROUND_TO_NEAREST_INT));
}

ALWAYS_INLINE void ints_store_bytes(uint8_t *bytes, Ints ints) {
    _mm_storeu_si128((void *)bytes, _mm512_cvtepi32_epi8((__m512i)ints));
}

ALWAYS_INLINE Ints ints_load_bytes(const uint8_t *bytes) {
    return (Ints)_mm512_cvtepu8_epi32(_mm_loadu_si128((const void *)bytes));
}

ALWAYS_INLINE Ints ints_load_halves(const uint8_t *halves) {
    return (Ints)_mm512_cvtepu16_epi32(_mm256_loadu_si256((const void *)halves));
}

ALWAYS_INLINE Vec vec_load_quarters(const uint8_t *bytes) {
    __m256i halves = _mm256_slli_epi16(_mm256_cvtepi8_epi16(_mm_loadu_si128((const void *)bytes)), 7);
    return _mm512_cvtph_ps(halves & _mm256_set1_epi16((short)0xbf80));
}

ALWAYS_INLINE Ints ints_look_up(const uint32_t *table, Ints indexes) {
    return (Ints)_mm512_i32gather_epi32((__m512i)indexes, table, 4);
}

#define HAS_PAIRS_LOOK_UP // only this layer has permutes wide enough to beat a gather

// Looks up both halves of each lane in a table of 256 or 512 entries. A permute covers 64 of them, and the higher bits
// of an index choose between the permutes.
ALWAYS_INLINE Ints pairs_look_up(const uint16_t *table, int size, Ints indexes) {
    enum { PART = 64 };
    __m512i found[FOLDED_ENTRIES_MAX / PART];
    UNROLLED for (ptrdiff_t part = 0; part < size / PART; part++) {
        const uint16_t *entries = table + part * PART;
        found[part] = _mm512_permutex2var_epi16(_mm512_loadu_si512(entries), (__m512i)indexes,
                                                _mm512_loadu_si512(entries + PART / 2));
    }
    UNROLLED for (int apart = 1; apart < size / PART; apart *= 2) {
        __mmask32 higher = _mm512_test_epi16_mask((__m512i)indexes, _mm512_set1_epi16((short)(apart * PART)));
        UNROLLED for (int part = 0; part < size / PART; part += 2 * apart) found[part] =
            _mm512_mask_blend_epi16(higher, found[part], found[part + apart]);
    }
    return (Ints)found[0];
}

ALWAYS_INLINE Ints bytes_look_up(const uint8_t table[16], Ints bytes) {
    return (Ints)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(_mm_loadu_si128((const void *)table)), (__m512i)bytes);
}

ALWAYS_INLINE Ints pairs_load(const uint8_t *bytes) {
    return (Ints)_mm512_cvtepi8_epi16(_mm256_loadu_si256((const void *)bytes));
}

// With the VNNI intrinsics, GCC copies a sum to another register and back at each use.
ALWAYS_INLINE Ints pairs_dot(Ints total, Ints a, Ints b) {
    __asm__("vpdpwssd %2, %1, %0" : "+v"(total) : "v"(a), "v"(b));
    return total;
}

// Half a unit of narrow codes stays within 16 bits, and such a dot is scaled and added in one operation and not three.
ALWAYS_INLINE bool dots_are_short(WeightLayout layout) {
    return layout.subscale_bits && layout.code_bits <= 4;
}

ALWAYS_INLINE int dot_capacity(WeightLayout layout) {
    return dots_are_short(layout) ? UNIT_STEPS / 2 : UNIT_STEPS;
}

ALWAYS_INLINE Ints dot_step(Ints dot, Ints codes, Ints activations) {
    __asm__ volatile("vpdpbusd %2, %1, %0" : "+v"(dot) : "v"(codes), "v"(activations));
    return dot;
}

ALWAYS_INLINE Ints dot_widen(Ints total, Ints dot) {
    return total + dot;
}

ALWAYS_INLINE Ints dot_factor(Ints pairs, int half) {
    return (Ints)_mm512_srai_epi32((__m512i)(half ? pairs : pairs << 16), 16);
}

ALWAYS_INLINE Ints dot_widen_scaled(WeightLayout layout, Ints total, Ints dot, Ints factor) {
    return dots_are_short(layout) ? pairs_dot(total, dot, factor & 0xffff) : total + dot * factor;
}
