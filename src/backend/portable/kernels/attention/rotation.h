// RoPE's pairs and angles. Include this after arguments.h and spans.h.

struct Pairing {
    uint pair, partner; // the latter is a dimension
    bool is_second;
};

Pairing pairing_of(uint dimension, uint pair_count, bool adjacent) {
    Pairing pairing;
    pairing.is_second = adjacent ? dimension % 2u == 1u : dimension >= pair_count;
    pairing.pair = adjacent ? dimension / 2u : pairing.is_second ? dimension - pair_count : dimension;
    pairing.partner = adjacent ? dimension ^ 1u : pairing.is_second ? pairing.pair : pairing.pair + pair_count;
    return pairing;
}

float rotated_position(Row row, uint flags, uint pair, uint pair_count) {
    uint axis = (flags & ATTENTION_INTERLEAVED_AXES) != 0u ? pair % 3u : 0u;
    if ((flags & ATTENTION_HALVED_AXES) != 0u) axis = pair < pair_count / 2u ? 1u : 2u;
    return float(int(row.position) + row.rotation_offset + (axis == 1u ? row.down : axis == 2u ? row.across : 0));
}

// For angles from 0 to 2^24. A device's own sine is good only near zero, so whole revolutions come off in integers,
// through 2^64 / (2 pi), and Taylor series cover the eighth that is left on either side of an axis.
vec2 cosine_and_sine(float angle) {
    uint bits = bits_from_float(angle), shift = min(150u - min(bits >> 23 & 255u, 150u), 63u);
    uint phase = uint(uint64_t((bits & 0x7fffffu) | 0x800000u) * (0x28be60db9391054aul >> shift) >> 32);
    uint quadrant = (phase + 0x20000000u) >> 30;
    float x = float(int(phase - (quadrant << 30))) * 1.46291807927e-9f, s = x * x;
    float sine = x * fma(s, fma(s, fma(s, fma(s, 1.0f / 362880.0f, -1.0f / 5040.0f), 1.0f / 120.0f), -1.0f / 6.0f), 1.0f);
    float cosine = fma(s, fma(s, fma(s, fma(s, 1.0f / 40320.0f, -1.0f / 720.0f), 1.0f / 24.0f), -0.5f), 1.0f);
    vec2 result = (quadrant & 1u) != 0u ? vec2(-sine, cosine) : vec2(cosine, sine);
    return (quadrant & 2u) != 0u ? -result : result;
}
