// The activation functions.
#pragma once

#include "backend/cuda/warp.cuh"
#include "backend/operations.h"

// SiLU and GELU are both x times a logistic, as (1 + tanh(u)) / 2 is that of 2u.
__device__ __forceinline__ float activation_logit(Activation activation, float x) {
    constexpr float LINEAR = 1.5957691216F, CUBIC = LINEAR * 0.044715F;
    return activation == ACTIVATION_GELU_TANH ? x * fmaf(CUBIC * x, x, LINEAR) : x;
}

__device__ __forceinline__ float activate(Activation activation, float x) {
    if (activation == ACTIVATION_RELU_SQUARED) return fmaxf(x, 0) * x;
    return x * logistic(activation_logit(activation, x));
}

// The normal distribution's tail is formula 26.2.17 of Abramowitz and Stegun, which is within 1e-7.
__device__ __forceinline__ float gelu_by_erf(float x) {
    float t = __fdividef(1, fmaf(0.2316419F, fabsf(x), 1));
    float series =
        fmaf(fmaf(fmaf(fmaf(0.530702715F, t, -0.726576014F), t, 0.710706871F), t, -0.142248368F), t, 0.127414796F);
    float tail = series * t * __expf(-0.5F * x * x);
    return x * (x > 0 ? 1 - tail : tail);
}
