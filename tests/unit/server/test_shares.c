#include "pool/shares.h"
#include "support/random.h"
#include "support/testing.h"

#include <math.h>

#define assert_share(demands, index, expected)                                                                         \
    assert_float_equal(share_of(demands, COUNT_OF(demands), index), expected, 1e-6)

TEST(models_that_fit_together_divide_the_whole) {
    const ShareDemand lone[] = {{0.01, 0.1, false, PURPOSE_CHAT}};
    assert_share(lone, 0, 1);
    const ShareDemand demands[] = {
        {0.01, 0.1, true, PURPOSE_CHAT}, {0.2, 0.3, false, PURPOSE_CHAT}, {INFINITY, 1, false, PURPOSE_CHAT}};
    assert_share(demands, 0, 0.25);
    assert_share(demands, 1, 0.75);
}

TEST(otherwise_each_takes_what_it_wants) {
    const ShareDemand demands[] = {
        {0.1, 0.4, false, PURPOSE_CHAT}, {0.1, 0.5, false, PURPOSE_CHAT}, {0.3, 1, false, PURPOSE_CHAT}};
    for (size_t i = 0; i < COUNT_OF(demands); i++) assert_share(demands, i, demands[i].wanted);
}

TEST(a_pinned_model_leaves_room_for_a_guest_that_can_fit) {
    const ShareDemand demands[] = {
        {0.3, 1, true, PURPOSE_CHAT}, {0.3, 1, false, PURPOSE_CHAT}, {0.8, 1, false, PURPOSE_CHAT}};
    assert_share(demands, 0, 0.5);
    assert_share(demands, 1, 0.5);
}

TEST(a_chat_model_leaves_room_for_an_embedding_model_and_a_reranker_if_it_can) {
    const ShareDemand demands[] = {{0.3, 1, false, PURPOSE_CHAT},
                                   {0.01, 0.02, false, PURPOSE_EMBEDDING},
                                   {0.03, 0.05, false, PURPOSE_EMBEDDING},
                                   {0.04, 0.5, false, PURPOSE_RERANKING},
                                   {0.9, 1, false, PURPOSE_CHAT}};
    assert_share(demands, 0, 1 - 0.05 - ENCODER_SHARE);
    assert_share(demands, 1, 0.02);
    assert_share(demands, 3, ENCODER_SHARE);
    assert_share(demands, 4, 1);
    const ShareDemand no_chat[] = {{0.04, 0.5, false, PURPOSE_RERANKING}};
    assert_share(no_chat, 0, 1);
}

TEST(an_encoder_gets_room_on_a_gpu_unless_a_chat_model_needs_it) {
    static const struct {
        double chat_least, chat_wanted, gpu_least, expected;
    } cases[] = {{0.5, 1, 0.06, 0.06}, {0.5, 1, 0.1, 0.02}, {0.5, 0.6, 0.3, 0.3},
                 {0.88, 1, 0.1, 0.02}, {0.995, 1, 0.1, 0},  {0.5, 1, INFINITY, 0.02}};
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        ShareDemand demands[] = {{cases[i].chat_least, cases[i].chat_wanted, false, PURPOSE_CHAT},
                                 {0.01, 0.02, false, PURPOSE_EMBEDDING}};
        const ShareDemand on_gpus[] = {demands[0], {cases[i].gpu_least, cases[i].gpu_least, false, PURPOSE_EMBEDDING}};
        assert_int_equal(shares_prefer_gpus(demands, on_gpus, COUNT_OF(demands), 0), cases[i].expected > 0);
        if (cases[i].expected == 0) continue;
        assert_share(demands, 0, 1 - cases[i].expected);
        assert_share(demands, 1, cases[i].expected);
    }
}

TEST(the_pinned_and_any_one_other_never_exceed_the_whole) {
    Random random = {1};
    for (int trial = 0; trial < 2000; trial++) {
        ShareDemand demands[5];
        double pinned_least = 0, pinned_shares = 0;
        for (size_t i = 0; i < COUNT_OF(demands); i++) {
            double least = (1 + random_below(&random, 32)) / 100.0, extra = random_below(&random, 100) / 100.0;
            demands[i] =
                (ShareDemand){least, fmin(least + extra * extra * extra, 1), i < (size_t)(trial % 4), PURPOSE_CHAT};
            pinned_least += demands[i].is_pinned ? least : 0;
        }
        for (size_t i = 0; i < COUNT_OF(demands); i++) {
            double share = share_of(demands, COUNT_OF(demands), i);
            assert_true(pinned_shares + share <= 1 + 1e-9);
            if (demands[i].is_pinned || pinned_least + demands[i].least <= 1)
                assert_true(share >= demands[i].least - 1e-9);
            pinned_shares += demands[i].is_pinned ? share : 0;
        }
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(models_that_fit_together_divide_the_whole),
        cmocka_unit_test(otherwise_each_takes_what_it_wants),
        cmocka_unit_test(a_pinned_model_leaves_room_for_a_guest_that_can_fit),
        cmocka_unit_test(a_chat_model_leaves_room_for_an_embedding_model_and_a_reranker_if_it_can),
        cmocka_unit_test(an_encoder_gets_room_on_a_gpu_unless_a_chat_model_needs_it),
        cmocka_unit_test(the_pinned_and_any_one_other_never_exceed_the_whole),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
