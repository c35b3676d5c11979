// The vector layer for AVX2. scalar.h says what each operation means.
#pragma once

#include "backend/cpu/weights/packing.h"

#include <immintrin.h>

#define SET_TITLE "AVX2"

enum { LANES = 8, TILE_ROWS = 4, BUNDLE_ROWS = 4, ATTEND_STRIPS = 1, SIGNED_DOTS = false };

typedef float Vec __attribute__((vector_size(32)));
typedef uint32_t Ints __attribute__((vector_size(32)));

ALWAYS_INLINE Vec vec_all(float value) {
    return _mm256_set1_ps(value);
}

ALWAYS_INLINE Ints ints_all(uint32_t value) {
    return (Ints)_mm256_set1_epi32((int)value);
}

ALWAYS_INLINE Vec vec_fma(Vec a, Vec b, Vec addend) {
    return _mm256_fmadd_ps(a, b, addend);
}

ALWAYS_INLINE Vec vec_max(Vec a, Vec b) {
    return _mm256_max_ps(a, b);
}

ALWAYS_INLINE Vec vec_min(Vec a, Vec b) {
    return _mm256_min_ps(a, b);
}

ALWAYS_INLINE Ints ints_max(Ints a, Ints b) {
    return (Ints)_mm256_max_epu32((__m256i)a, (__m256i)b);
}

ALWAYS_INLINE bool vec_any_at_least(Vec a, Vec b) {
    return _mm256_movemask_ps(_mm256_cmp_ps(a, b, _CMP_GE_OQ)) != 0;
}

ALWAYS_INLINE Vec vec_from_signed(Ints ints) {
    return _mm256_cvtepi32_ps((__m256i)ints);
}

#ifdef __clang__
#define SHUFFLE(v, ...) __builtin_shufflevector(v, v, __VA_ARGS__)
#else // GCC has that builtin only from version 12
#define SHUFFLE(v, ...) __builtin_shuffle(v, (Ints){__VA_ARGS__})
#endif
#define SWAP_FOURS(v) SHUFFLE(v, 4, 5, 6, 7, 0, 1, 2, 3)
#define SWAP_TWOS(v) SHUFFLE(v, 2, 3, 0, 1, 6, 7, 4, 5)
#define SWAP_ONES(v) SHUFFLE(v, 1, 0, 3, 2, 5, 4, 7, 6)

ALWAYS_INLINE float vec_sum(Vec vec) {
    vec += SWAP_FOURS(vec);
    vec += SWAP_TWOS(vec);
    return (vec + SWAP_ONES(vec))[0];
}

ALWAYS_INLINE float vec_greatest(Vec vec) {
    vec = vec_max(vec, SWAP_FOURS(vec));
    vec = vec_max(vec, SWAP_TWOS(vec));
    return vec_max(vec, SWAP_ONES(vec))[0];
}

ALWAYS_INLINE uint32_t ints_sum(Ints ints) {
    ints += SWAP_FOURS(ints);
    ints += SWAP_TWOS(ints);
    return (ints + SWAP_ONES(ints))[0];
}

ALWAYS_INLINE uint32_t ints_greatest(Ints ints) {
    ints = ints_max(ints, SWAP_FOURS(ints));
    ints = ints_max(ints, SWAP_TWOS(ints));
    return ints_max(ints, SWAP_ONES(ints))[0];
}

ALWAYS_INLINE Vec vec_load_partners(const float *values, int index) {
    Vec vec = _mm256_loadu_ps(values + index);
    return SWAP_ONES(vec);
}

ALWAYS_INLINE Vec vec_load_f16(const uint16_t *halves) {
    return _mm256_cvtph_ps(_mm_loadu_si128((const void *)halves));
}

ALWAYS_INLINE Vec vec_load_bf16(const uint16_t *halves) {
    return (Vec)((Ints)_mm256_cvtepu16_epi32(_mm_loadu_si128((const void *)halves)) << 16);
}

ALWAYS_INLINE void vec_store_f16(uint16_t *halves, Vec vec) {
    _mm_storeu_si128((void *)halves, _mm256_cvtps_ph(vec, _MM_FROUND_TO_NEAREST_INT));
}

ALWAYS_INLINE void ints_store_bytes(uint8_t *bytes, Ints ints) {
    __m128i halves = _mm_packs_epi32(_mm256_castsi256_si128((__m256i)ints), _mm256_extracti128_si256((__m256i)ints, 1));
    _mm_storeu_si64(bytes, _mm_packs_epi16(halves, halves));
}

ALWAYS_INLINE Ints ints_load_bytes(const uint8_t *bytes) {
    return (Ints)_mm256_cvtepu8_epi32(_mm_loadu_si64(bytes));
}

ALWAYS_INLINE Ints ints_load_halves(const uint8_t *halves) {
    return (Ints)_mm256_cvtepu16_epi32(_mm_loadu_si128((const void *)halves));
}

ALWAYS_INLINE Vec vec_load_quarters(const uint8_t *bytes) {
    __m128i halves = _mm_slli_epi16(_mm_cvtepi8_epi16(_mm_loadu_si64(bytes)), 7);
    return _mm256_cvtph_ps(halves & _mm_set1_epi16((short)0xbf80));
}

ALWAYS_INLINE Ints ints_look_up(const uint32_t *table, Ints indexes) {
    return (Ints)_mm256_i32gather_epi32((const int *)table, (__m256i)indexes, 4);
}

ALWAYS_INLINE Ints bytes_look_up(const uint8_t table[16], Ints bytes) {
    return (Ints)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(_mm_loadu_si128((const void *)table)), (__m256i)bytes);
}

ALWAYS_INLINE Ints pairs_load(const uint8_t *bytes) {
    return (Ints)_mm256_cvtepi8_epi16(_mm_loadu_si128((const void *)bytes));
}

ALWAYS_INLINE Ints pairs_dot(Ints total, Ints a, Ints b) {
    return total + (Ints)_mm256_madd_epi16((__m256i)a, (__m256i)b);
}

// A dot is a pair of 16-bit sums, each of which takes two matmuls a step. One step of 8-bit codes fits only because
// their operand bounds the sum of neighbouring activations.
ALWAYS_INLINE int dot_capacity(WeightLayout layout) {
    return (bounds_neighbours(layout) ? 256 : 128) >> layout.code_bits;
}

// Keeps a sum in its place in the program. Compilers otherwise put off the additions, and spill the matmuls.
ALWAYS_INLINE Ints pinned(Ints sum) {
    __asm__ volatile("" : "+x"(sum));
    return sum;
}

ALWAYS_INLINE Ints dot_step(Ints dot, Ints codes, Ints activations) {
    return pinned((Ints)_mm256_add_epi16((__m256i)dot, _mm256_maddubs_epi16((__m256i)codes, (__m256i)activations)));
}

ALWAYS_INLINE Ints dot_widen_scaled(__attribute__((unused)) WeightLayout layout, Ints total, Ints dot, Ints factor) {
    return pinned(pairs_dot(total, dot, factor));
}

ALWAYS_INLINE Ints dot_widen(Ints total, Ints dot) {
    return pinned(pairs_dot(total, dot, ints_all(0x00010001)));
}

ALWAYS_INLINE Ints dot_factor(Ints pairs, int half) {
    static const Ints both_from[2] = {
        {0x01000100, 0x05040504, 0x09080908, 0x0d0c0d0c, 0x01000100, 0x05040504, 0x09080908, 0x0d0c0d0c},
        {0x03020302, 0x07060706, 0x0b0a0b0a, 0x0f0e0f0e, 0x03020302, 0x07060706, 0x0b0a0b0a, 0x0f0e0f0e},
    };
    return (Ints)_mm256_shuffle_epi8((__m256i)pairs, (__m256i)both_from[half]);
}
