// Samples from logits that a model's head cannot be made to give. tests/unit/model checks the sample's whole
// definition.
#include "backend/cuda/sample/sample.h"
#include "backend/noise.h"
#include "kernel_rig.h"

#include <math.h>
#include <stdlib.h>

enum { POSITION = 41, LARGE = 300001 };

static Launch launch;
static float logits[LARGE];

static Sampled sample_from(int vocabulary, Sample sample) {
    DeviceStep step = device_step(&(DeviceSpan){.row_count = 1, .first_position = POSITION - 1, .sample_count = 1}, 1);
    step.samples = device_copy(&sample, sizeof sample);
    step.sampled = device_filled(sizeof(Sampled), 0);
    void *scratch = device_filled(sample_scratch_bytes(&(Workload){.max_samples = 1}, vocabulary), 0);
    CUDA_OK(sample_launch(&launch, &step, device_copy(logits, vocabulary * sizeof *logits), vocabulary, scratch));
    Sampled sampled;
    CUDA_OK(cudaMemcpy(&sampled, step.sampled, sizeof sampled, cudaMemcpyDeviceToHost));
    device_free_all();
    return sampled;
}

static int luckiest_of_first(int count, uint64_t seed) {
    uint64_t key = noise_key(seed, POSITION);
    int best = 0;
    for (int token = 1; token < count; token++)
        if (noise_uniform(key, token) > noise_uniform(key, best)) best = token;
    return best;
}

TEST(equal_logits_keep_the_lowest_ids) {
    for (int token = 0; token < LARGE; token++) logits[token] = token % 2 ? 0.0F : -0.0F;
    assert_int_equal(sample_from(LARGE, (Sample){.top_p = 1}).chosen.token, 0);
    for (uint64_t seed = 0; seed < 8; seed++) {
        Sample sample = {.temperature = 1, .top_k = 40, .top_p = 1, .seed = seed};
        assert_int_equal(sample_from(LARGE, sample).chosen.token, luckiest_of_first(40, seed));
        sample.top_p = 0.49F;
        assert_int_equal(sample_from(LARGE, sample).chosen.token, luckiest_of_first(20, seed));
        sample.top_k = 0;
        sample.top_p = 999.5F / LARGE;
        assert_int_equal(sample_from(LARGE, sample).chosen.token, luckiest_of_first(1000, seed));
        sample.top_p = 0;
        assert_int_equal(sample_from(LARGE, sample).chosen.token, 0);
    }
}

// The noise decides, and only a token just inside or just outside the cut tells whether that is in its place.
TEST(top_k_cuts_at_its_own_token) {
    enum { STRIDE = 7919 }; // has no factor in common with the vocabulary
    for (int64_t place = 0; place < LARGE; place++) logits[place * STRIDE % LARGE] = 1e-7F * (float)(2000 - place);
    for (uint64_t seed = 0; seed < 12; seed++) {
        uint64_t key = noise_key(seed, POSITION);
        int64_t luckiest = 0;
        for (int64_t place = 1; place < 3 << (seed + 4); place++)
            if (noise_uniform(key, place * STRIDE % LARGE) > noise_uniform(key, luckiest * STRIDE % LARGE))
                luckiest = place;
        Sample sample = {.temperature = 1e6F, .top_k = (int)luckiest + 1, .top_p = 1, .seed = seed};
        assert_int_equal(sample_from(LARGE, sample).chosen.token, luckiest * STRIDE % LARGE);
        if (--sample.top_k) assert_int_not_equal(sample_from(LARGE, sample).chosen.token, luckiest * STRIDE % LARGE);
    }
}

// 0.3F is a little over 0.3, so six tokens of twenty fall short of it.
TEST(top_p_is_not_rounded_at_a_whole_number_of_tokens) {
    memset(logits, 0, sizeof logits);
    uint64_t seed = 0;
    while (luckiest_of_first(7, seed) != 6 || luckiest_of_first(6, seed) != 5) seed++;
    Sample sample = {.temperature = 1, .top_k = 20, .top_p = 0.3F, .seed = seed};
    assert_int_equal(sample_from(LARGE, sample).chosen.token, 6);
    sample.top_p = 0.25F;
    assert_int_equal(sample_from(LARGE, sample).chosen.token, luckiest_of_first(5, seed));
}

TEST(a_logit_that_is_not_finite_is_reported) {
    const float bad[] = {NAN, INFINITY, -INFINITY};
    for (size_t i = 0; i < COUNT_OF(bad); i++) {
        memset(logits, 0, sizeof logits);
        logits[i * (LARGE - 1) / 2] = bad[i];
        Sample sample = {.temperature = (float)i, .top_p = 0.9F, .wants_logprobs = true, .top_count = 3};
        assert_int_equal(sample_from(LARGE, sample).chosen.token, SAMPLED_NOT_FINITE);
    }
}

TEST(extreme_settings_take_the_best_token) {
    Random random = {3};
    for (int token = 0; token < LARGE; token++) logits[token] = -20 + 10 * random_signed(&random);
    logits[LARGE - 1] = -9;
    const Sample samples[] = {{.temperature = 1e-38F, .top_p = 1},
                              {.temperature = 1e-12F, .top_p = 0.9F},
                              {.temperature = 2, .top_p = 1e-9F},
                              {.temperature = 2, .top_p = 1, .min_p = 1},
                              {.temperature = 2, .top_p = 1, .top_k = 1}};
    for (size_t i = 0; i < COUNT_OF(samples); i++)
        assert_int_equal(sample_from(LARGE, samples[i]).chosen.token, LARGE - 1);
}

TEST(a_vocabulary_may_be_smaller_than_a_warp) {
    for (int token = 0; token < 4; token++) logits[token] = logf((float)(token + 1));
    Sampled sampled = sample_from(4, (Sample){.top_p = 1, .wants_logprobs = true, .top_count = TOP_TOKENS_MAX});
    assert_int_equal(sampled.chosen.token, 3);
    for (int i = 0; i < 4; i++) {
        assert_int_equal(sampled.top[i].token, 3 - i);
        assert_true(fabs(sampled.top[i].logprob - log((4 - i) / 10.0)) < 1e-5);
    }
}

int main(void) {
    launch = kernel_launch_open(false);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(equal_logits_keep_the_lowest_ids),
        cmocka_unit_test(top_k_cuts_at_its_own_token),
        cmocka_unit_test(top_p_is_not_rounded_at_a_whole_number_of_tokens),
        cmocka_unit_test(a_logit_that_is_not_finite_is_reported),
        cmocka_unit_test(extreme_settings_take_the_best_token),
        cmocka_unit_test(a_vocabulary_may_be_smaller_than_a_warp),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
