// The formats of float weights and of scales.
#pragma once

#include "base/half.h"

typedef enum {
    FLOAT_F32,
    FLOAT_F16,
    FLOAT_BF16,
    FLOAT_E8M0, // 2^(byte - 127)
    FLOAT_E4M3, // a sign, 4 bits of exponent with a bias of 7, and 3 of fraction. The NaN reads as 480
} FloatFormat;

static inline size_t float_format_size(FloatFormat format) {
    return format == FLOAT_F32 ? 4 : format >= FLOAT_E8M0 ? 1 : 2;
}

static inline float float_from_e4m3(uint8_t byte) {
    return float_from_f16((uint16_t)((byte & 0x80) << 8 | (byte & 0x7f) << 7)) * 256;
}

static inline float float_format_read(FloatFormat format, const void *floats, ptrdiff_t index) {
    const uint8_t *bytes = (const uint8_t *)floats;
    const uint16_t *halves = (const uint16_t *)floats;
    switch (format) {
    case FLOAT_F16: return float_from_f16(halves[index]);
    case FLOAT_BF16: return float_from_bf16(halves[index]);
    case FLOAT_E8M0: return float_from_bf16((uint16_t)(bytes[index] ? bytes[index] << 7 : 0x40));
    case FLOAT_E4M3: return float_from_e4m3(bytes[index]);
    default: return ((const float *)floats)[index];
    }
}
