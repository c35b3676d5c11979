#include "model/blocks/rope.h"

#include <math.h>

#define STILL_DIVISOR 1e30F // how GGUF says that a pair does not turn

// Rounded to f32 at each step, as in training: at deep positions an ulp of a frequency is a visible angle.
static float plain_frequency(const RopeConfig *rope, int pair) {
    float exponent = (float)(2 * pair) / (float)rope->dimensions;
    return 1 / (float)pow(rope->base, exponent);
}

// The share of a pair's frequency that is slowed by the factor.
static double llama3_share(const RopeConfig *rope, double frequency) {
    double turns = rope->original_context * frequency / (2 * M_PI);
    return (rope->high_frequency_factor - turns) / (rope->high_frequency_factor - rope->low_frequency_factor);
}

// The pair that makes this many turns over the original context.
static double pair_with_turns(const RopeConfig *rope, double turns) {
    return rope->dimensions * log(rope->original_context / (turns * 2 * M_PI)) / (2 * log(rope->base));
}

static double yarn_share(const RopeConfig *rope, int pair) {
    double low = pair_with_turns(rope, rope->beta_fast), high = pair_with_turns(rope, rope->beta_slow);
    low = fmax(rope->truncate ? floor(low) : low, 0);
    high = fmin(rope->truncate ? ceil(high) : high, rope->dimensions - 1);
    return (pair - low) / (high == low ? 0.001 : high - low);
}

static float scaled_frequency(const RopeConfig *rope, int pair) {
    float frequency = plain_frequency(rope, pair);
    double share = 1;
    switch (rope->scaling) {
    case ROPE_PLAIN: return frequency;
    case ROPE_LINEAR: break;
    case ROPE_LLAMA3: share = llama3_share(rope, frequency); break;
    case ROPE_YARN: share = yarn_share(rope, pair); break;
    }
    share = fmin(fmax(share, 0), 1);
    return (float)(frequency / rope->factor * share + frequency * (1 - share));
}

static float magnitude(const RopeConfig *rope) {
    if (rope->scaling != ROPE_YARN) return 1;
    return (float)(rope->magnitude != 0 ? rope->magnitude : 0.1 * log(fmax(rope->factor, 1)) + 1);
}

// `divisors` may be NULL.
static Rope create_rope(Loader *loader, const RopeConfig *rope, const float *divisors) {
    int pair_count = rope->dimensions / 2;
    float frequencies[HEAD_SIZE_MAX / 2];
    for (int i = 0; i < pair_count; i++) {
        float divisor = divisors ? divisors[i] : 1;
        bool is_still = i >= pair_count - rope->still_pairs || divisor >= STILL_DIVISOR;
        frequencies[i] = is_still ? 0 : scaled_frequency(rope, i) / divisor;
    }
    return (Rope){loader_vector(loader, frequencies, pair_count), pair_count, rope->adjacent_pairs, magnitude(rope),
                  loader->sees ? rope->axes : ROPE_ONE_AXIS};
}

// GGUF may store a divisor for each frequency as a tensor. That is how it gives Llama 3's scaling, and the pairs that
// Gemma does not rotate.
Rope load_rope(Loader *loader) {
    const RopeConfig *rope = &loader->config->rope;
    float divisors[HEAD_SIZE_MAX / 2];
    TensorName name = {"rope_freqs.weight", NULL};
    loader_enter_trunk(loader);
    bool divided = loader->is_gguf && (rope->needs_divisors || loader_find(loader, name)) &&
                   loader_read_floats(loader, name, rope->dimensions / 2, loader->backend ? divisors : NULL);
    return create_rope(loader, rope, divided && loader->backend ? divisors : NULL);
}

Rope load_window_rope(Loader *loader) {
    return create_rope(loader, &loader->config->window.rope, NULL);
}
