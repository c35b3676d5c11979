// Conversions between f32 and the two 16-bit float formats, with the same bits as the hardware's.
#pragma once

#include "base/common.h"

#include <string.h>

PORTABLE_INLINE float float_from_bits(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

PORTABLE_INLINE uint32_t float_bits(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

PORTABLE_INLINE float float_from_bf16(uint16_t bits) {
    return float_from_bits((uint32_t)bits << 16);
}

PORTABLE_INLINE float float_from_f16(uint16_t bits) {
    uint32_t sign = (uint32_t)(bits & 0x8000) << 16, magnitude = bits & 0x7fff;
    if (magnitude >= 0x7c00) return float_from_bits(sign | 0x7f800000 | magnitude << 13);
    if (magnitude < 0x400) return float_from_bits(sign | float_bits((float)magnitude * 0x1p-24F));
    return float_from_bits(sign | ((magnitude << 13) + (112U << 23)));
}

// Rounds to nearest, ties to even.
PORTABLE_INLINE uint16_t f16_from_float(float value) {
    uint32_t sign = float_bits(value) >> 16 & 0x8000, magnitude = float_bits(value) & 0x7fffffff;
    if (magnitude > 0x7f800000) return (uint16_t)(sign | 0x7e00 | (magnitude >> 13 & 0x3ff));
    if (magnitude >= 0x477ff000) return (uint16_t)(sign | 0x7c00);
    // Adding 0.5 leaves a subnormal's rounded multiple of 2^-24 in the low bits.
    if (magnitude < 0x38800000) return (uint16_t)(sign | (float_bits(float_from_bits(magnitude) + 0.5F) & 0x7ff));
    return (uint16_t)(sign | (magnitude - (112U << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13);
}
