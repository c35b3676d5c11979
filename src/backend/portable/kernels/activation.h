// The activation functions.
#ifndef PORTABLE_ACTIVATION_H
#define PORTABLE_ACTIVATION_H

// GELU's tanh form is x * sigmoid(2u), and SiLU is x * sigmoid(x).
float silu_or_gelu(float x, bool is_gelu) {
    float inner = is_gelu ? x * fma(x * x, 0.0713548163f, 1.5957691216f) : x;
    return x / (1.0f + exp2(min(inner * -1.4426950409f, 120.0f)));
}

// The normal distribution's tail is formula 26.2.17 of Abramowitz and Stegun, which is within 1e-7.
float gelu_by_erf(float x) {
    float t = 1.0f / fma(0.2316419f, abs(x), 1.0f);
    float series = fma(fma(fma(fma(0.530702715f, t, -0.726576014f), t, 0.710706871f), t, -0.142248368f), t, 0.127414796f);
    float tail = series * t * exp2(x * x * -0.7213475204f);
    return x * (x > 0.0f ? 1.0f - tail : tail);
}

#endif
