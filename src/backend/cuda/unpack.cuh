// Turning the records of packing.h into f16 fragments for the tensor cores. Every kernel gets its weights here.
#pragma once

#include "backend/cuda/packing.h"

#include <cuda_fp16.h>

__device__ __forceinline__ __half2 as_halves(uint32_t bits) {
    return *(__half2 *)&bits;
}

__device__ __forceinline__ uint32_t as_bits(__half2 halves) {
    return *(uint32_t *)&halves;
}

// The bits of `chosen` under the mask, and those of `other` elsewhere. The compiler would spend two instructions.
__device__ __forceinline__ uint32_t select_bits(uint32_t mask, uint32_t chosen, uint32_t other) {
    uint32_t result;
    asm("lop3.b32 %0, %1, %2, %3, 0xe4;" : "=r"(result) : "r"(chosen), "r"(other), "r"(mask));
    return result;
}

template <int COUNT> __device__ __forceinline__ void load_words(uint32_t *words, const uint8_t *from) {
    if constexpr (COUNT == 1) {
        words[0] = *(const uint32_t *)from;
    } else if constexpr (COUNT == 2) {
        uint2 two = *(const uint2 *)from;
        words[0] = two.x, words[1] = two.y;
    } else if constexpr (COUNT == 4) {
        uint4 four = *(const uint4 *)from;
        words[0] = four.x, words[1] = four.y, words[2] = four.z, words[3] = four.w;
    }
}

// A lane's share of 16 outputs by 64 columns. `quarter` and `step` must be known at compile time.
template <int BITS, int GROUP, Scaling SCALING> struct Quarter {
    static constexpr int UNIT_QUARTERS = packing_unit_columns({BITS, GROUP, SCALING}) / QUARTER_COLUMNS;
    static constexpr int HEADER_WORDS = packing_header_words({BITS, GROUP, SCALING});
    static constexpr int HEADER_BYTES = packing_header_bytes({BITS, GROUP, SCALING});
    static constexpr int QUARTER_BYTES = packing_quarter_bytes({BITS, GROUP, SCALING});
    static constexpr int UNIT_BYTES = packing_unit_bytes({BITS, GROUP, SCALING});
    static constexpr int RECORD_BYTES = packing_record_bytes({BITS, GROUP, SCALING});
    static constexpr int ODD_FACTOR = packing_odd_factor({BITS, GROUP, SCALING});

    uint32_t header[MAX(HEADER_WORDS, 1)];
    uint32_t codes[BITS];

    // Quarters from 4 on are in the next record.
    __device__ __forceinline__ void load(const uint8_t *record, int quarter, unsigned lane) {
        constexpr int TOGETHER = MIN(HEADER_WORDS, 8), EXTRA = BITS % 4;
        const uint8_t *unit = record + quarter / UNIT_QUARTERS * UNIT_BYTES;
#pragma unroll
        for (int i = 0; i < TOGETHER; i += 2) // in pairs, so that those of other quarters are left out
            load_words<2>(header + i, unit + lane / 4 * TOGETHER * 4 + i * 4);
        load_words<HEADER_WORDS - TOGETHER>(header + TOGETHER, unit + 8 * TOGETHER * 4 + lane / 4 * 4);
        const uint8_t *planes = unit + HEADER_BYTES + quarter % UNIT_QUARTERS * QUARTER_BYTES;
#pragma unroll
        for (int plane = 0; plane < BITS / 4; plane++)
            load_words<4>(codes + 4 * plane, planes + plane * 512 + lane * 16);
        load_words<EXTRA>(codes + 4, planes + 512 + lane * EXTRA * 4);
    }

    // An A fragment for each 16 columns. The whole warp calls it.
    __device__ __forceinline__ void expand(int quarter, uint32_t (&fragments)[4][4]) const {
#pragma unroll
        for (int step = 0; step < 4; step++) expand(quarter, step, fragments[step]);
    }

    // Columns 16 * step and on, as the four registers of an A fragment.
    __device__ __forceinline__ void expand(int quarter, int step, uint32_t (&fragment)[4]) const {
        if constexpr (SCALING == SCALING_NONE) {
#pragma unroll
            for (int i = 0; i < 4; i++) fragment[i] = codes[4 * step + i];
        } else {
            __half2 scale, offset;
            factors((quarter % UNIT_QUARTERS * QUARTER_COLUMNS + step * 16) / GROUP, scale, offset);
            isolate_codes(step, fragment);
#pragma unroll
            for (int i = 0; i < 4; i += 2) {
                fragment[i] = as_bits(__hfma2(as_halves(fragment[i]), __low2half2(scale), __low2half2(offset)));
                fragment[i + 1] =
                    as_bits(__hfma2(as_halves(fragment[i + 1]), __high2half2(scale), __high2half2(offset)));
            }
        }
    }

  private:
    __device__ __forceinline__ void isolate_codes(int step, uint32_t (&fragment)[4]) const {
        if constexpr (BITS == 8) {
#pragma unroll
            for (int i = 0; i < 4; i++) fragment[i] = __byte_perm(codes[2 * step + i % 2], 0, i < 2 ? 0x4240 : 0x4341);
        } else {
            constexpr uint32_t EVEN = ((1 << BITS) - 1) * 0x10001, ODD = EVEN * ODD_FACTOR;
            uint32_t even = codes[step], odd = even;
            if constexpr (BITS > 4) {
                uint32_t word = codes[4 + step * (BITS - 4) / 4];
                uint32_t extra = __funnelshift_r(word, word, step * (BITS - 4) * 2 % 8);
                even = select_bits(0x0f0f0f0f, even, extra);
                odd = select_bits(0xf0f0f0f0, odd, extra);
            }
            fragment[0] = even & EVEN, fragment[1] = odd & ODD;
            fragment[2] = even >> 8 & EVEN, fragment[3] = odd >> 8 & ODD;
        }
    }

    // Of the even output in the low halves, and of the odd one in the high halves.
    __device__ __forceinline__ void factors(int group, __half2 &scale, __half2 &offset) const {
        if constexpr (SCALING == SCALING_AFFINE) {
            scale = as_halves(header[2 * group]), offset = as_halves(header[2 * group + 1]);
        } else if constexpr (SCALING == SCALING_NESTED_AFFINE) {
            uint32_t subscale = header[group], suboffset = header[group] >> 6;
            if (group >= 6) {
                const uint32_t *pieces = header + 3 * (group - 6);
                subscale = select_bits(0x00f000f0, pieces[0] << 4, pieces[2] << 8);
                suboffset = select_bits(0x00f000f0, pieces[1] << 4, pieces[2] << 6);
            }
            __half2 above_64 = as_halves(select_bits(0x03f003f0, subscale, 0x54005400)), unit = as_halves(header[6]);
            scale = __hfma2(above_64, unit, __hmul2_rn(unit, as_halves(0xd400d400))); // -64
            offset = __hmul2_rn(as_halves(suboffset & 0x03f003f0), as_halves(header[7]));
        } else {
            if constexpr (SCALING == SCALING_CENTRED) {
                scale = as_halves(header[group]);
            } else {
                __half2 above_1152 = as_halves(__byte_perm(header[group / 2], 0x64, group % 2 ? 0x4341 : 0x4240));
                scale = __hmul2_rn(__hsub2_rn(above_1152, as_halves(0x64806480)), as_halves(header[8]));
            }
            constexpr uint32_t MIDDLE = 1 << (BITS - 1);
            offset = __hmul2_rn(scale, as_halves(0x80008000 | MIDDLE | MIDDLE * ODD_FACTOR << 16));
        }
    }
};

// Calls `body` with an empty Quarter of the packing's type.
template <typename Body> __device__ __forceinline__ void with_packing(int packing, Body body) {
    switch (packing) {
#define CASE(index, bits, group, scaling)                                                                              \
    case index: body(Quarter<bits, group, scaling>()); break;
        PACKINGS(CASE)
#undef CASE
    default: __builtin_unreachable();
    }
}
