// log(1 + exp(x)). A device's logarithm is poor near 1, where the series takes over.
float softplus(float x) {
    float e = exp(-abs(x));
    return max(x, 0.0f) + (e < 0.03f ? e * fma(e, fma(e, fma(e, -0.25f, 1.0f / 3.0f), -0.5f), 1.0f) : log(1.0f + e));
}
