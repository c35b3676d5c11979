// The engine's decisions, on a made-up clock.
#include "engine/schedule/edits.h"
#include "engine/schedule/row_budget.h"
#include "engine/speculative/draft_stream.h"
#include "support/testing.h"

#include <math.h>

static double take_step(RowBudget *row_budget, RowClaim *claims, int count, double decode_seconds, double row_seconds) {
    for (int i = 0; i < count; i++) claims[i].ready = claims[i].remaining;
    row_budget_divide(row_budget, claims, count);
    double seconds = decode_seconds;
    int rows = 0;
    for (int i = 0; i < count; i++) {
        rows += claims[i].granted;
        if (claims[i].is_decoding) continue;
        seconds += row_seconds * claims[i].granted;
        claims[i].remaining -= claims[i].granted;
    }
    assert_true(rows > 0 && rows <= MAX(row_budget->chunk_rows, count));
    row_budget_observe(row_budget, claims, count, seconds);
    return seconds;
}

TEST(a_long_prefill_leaves_streams_a_third_of_their_speed) {
    const double machines[][2] = {{0.007, 0.0001}, {0.02, 0.003}, {0.3, 0.05}, {0.0005, 0.0002}};
    for (size_t i = 0; i < COUNT_OF(machines); i++) {
        RowBudget row_budget = {.chunk_rows = 2048};
        RowClaim claims[] = {{true, 1, 1, 0}, {false, 50000, 0, 0}};
        double seconds = 0;
        int steps = 0;
        for (; claims[1].remaining; steps++) {
            seconds += take_step(&row_budget, claims, 2, machines[i][0], machines[i][1]);
            assert_int_equal(claims[0].granted, 1);
        }
        assert_true(seconds / steps < 3 * machines[i][0]);
        assert_true(seconds < 2 * 50000 * machines[i][1]); // and the prefill gets the rest
    }
}

TEST(a_chunk_smaller_than_the_streams_holds_nobody_up) {
    RowBudget row_budget = {.chunk_rows = 2};
    RowClaim claims[] = {{true, 1, 1, 0}, {true, 1, 1, 0}, {true, 1, 1, 0}, {false, 5, 0, 0}};
    for (int step = 0; step < 6; step++) {
        take_step(&row_budget, claims, COUNT_OF(claims), 0.01, 0.001);
        assert_int_equal(claims[2].granted, 1);
    }
    assert_int_equal(claims[3].remaining, 0);
}

TEST(a_short_prompt_goes_first_and_a_long_one_does_not_starve) {
    RowBudget row_budget = {.chunk_rows = 512};
    RowClaim claims[] = {{false, 100000, 0, 0}, {false, 300, 0, 0}, {false, 5000, 0, 0}};
    take_step(&row_budget, claims, 3, 0.01, 0.001);
    assert_int_equal(claims[1].remaining, 0);
    assert_int_equal(claims[0].granted, 128);
    assert_int_equal(claims[2].granted, 0); // the step that ends the short one is not filled up
    take_step(&row_budget, claims, 3, 0.01, 0.001);
    assert_int_equal(claims[0].granted + claims[2].granted, 512);
}

typedef struct {
    bool is_device, pass_per_token;
    double row_cost, draft_cost, chance;
} Machine;

static int count_kept(Random *random, int width, double chance) {
    int kept = 0;
    while (kept < width && random_below(random, 10000) < chance * 10000) kept++;
    return kept;
}

// Tokens of each stream for each step's worth of time, over one reply.
static double speedup_among(Machine machine, int streams, int tokens) {
    Random random = {1};
    DraftCosts costs = draft_costs_guess(machine.is_device);
    static DraftStream each[64];
    memset(each, 0, sizeof each);
    double time = 0;
    int made = 0;
    while (made < tokens * streams) {
        DraftChoice choices[COUNT_OF(each)];
        for (int i = 0; i < streams; i++) choices[i] = draft_stream_offer(&each[i], NULL, 0, true, COPY_DRAFTS_MAX);
        draft_policy_choose(&costs, (DraftLimits){7, machine.pass_per_token, MAX(23, 3 * streams), true}, choices,
                            streams);
        DraftRound round = {.streams = streams};
        for (int i = 0; i < streams; i++) {
            int kept = count_kept(&random, choices[i].width, machine.chance);
            draft_stream_observe(&each[i], choices[i], kept, 0);
            round.drafts += choices[i].width;
            round.draft_passes =
                MAX(round.draft_passes, machine.pass_per_token ? choices[i].width : choices[i].width > 0);
            made += 1 + kept;
        }
        round.seconds = (1 + machine.row_cost * round.drafts) * (1 + 0.02 * random_signed(&random));
        round.draft_seconds = round.draft_passes * machine.draft_cost;
        draft_costs_observe(&costs, round);
        time += round.seconds + round.draft_seconds;
    }
    return made / time / streams;
}

static double speedup(Machine machine, int tokens) {
    return speedup_among(machine, 1, tokens);
}

TEST(the_draft_width_follows_gain_and_cost) {
    assert_true(speedup((Machine){true, false, 0.01, 0.17, 0.85}, 1000) > 3.3);
    assert_true(speedup((Machine){true, true, 0.01, 0.08, 0.8}, 1000) > 2.2);
    assert_true(speedup((Machine){false, true, 0.1, 0.1, 0.8}, 1000) > 1.6);
    // Drafts that are never right, or that cost as much as they gain, are given up.
    assert_true(speedup((Machine){true, true, 0.01, 0.08, 0}, 1000) > 0.97);
    assert_true(speedup((Machine){true, false, 0.01, 0.17, 0}, 1000) > 0.97);
    assert_true(speedup((Machine){false, true, 0.2, 0.45, 0}, 1000) > 0.97);
    assert_true(speedup((Machine){false, true, 0.8, 0.5, 0.8}, 1000) > 0.95);
}

TEST(many_streams_draft_where_it_pays) {
    assert_true(speedup_among((Machine){true, false, 0.003, 0.3, 0.76}, 64, 300) > 1.4);
    assert_true(speedup_among((Machine){true, false, 0.014, 0.3, 0.76}, 64, 300) > 0.95);
}

// Over the best rate that any fixed size gives, for streams whose drafts are right three times in four.
static double share_of_best_size(int streams, int rounds) {
    static const struct {
        int rows;
        double seconds;
    } steps[] = {{8, 5.6}, {16, 7}, {32, 11.5}, {64, 13}, {128, 17.5}, {256, 27.6}}; // each as long as its largest
    const double chance = 0.75, draft_seconds = 1;
    Random random = {1};
    DraftCosts costs = draft_costs_guess(true);
    double tokens = 0, time = 0, best = 0;
    for (int i = -(int)COUNT_OF(steps); i < rounds; i++) {
        DraftChoice choices[64];
        for (int s = 0; s < streams; s++) choices[s] = (DraftChoice){.model_chance = chance, .model_limit = 7};
        draft_policy_choose(&costs, (DraftLimits){.model_width = 7, .rows = 256 - streams}, choices, streams);
        DraftRound round = {.streams = streams};
        double made = 0;
        for (int s = 0; s < streams; s++) {
            int width = i < 0 ? MIN(MAX((steps[-1 - i].rows + s) / streams - 1, 0), 7) : choices[s].width;
            round.drafts += width;
            made += (1 - pow(chance, width + 1)) / (1 - chance);
        }
        size_t size = 0;
        while (steps[size].rows < streams + round.drafts) size++;
        round.seconds = steps[size].seconds * (1 + 0.01 * random_signed(&random));
        round.draft_passes = round.drafts > 0;
        round.draft_seconds = round.draft_passes * draft_seconds;
        if (i < 0) {
            best = fmax(best, made / (round.seconds + round.draft_seconds));
            continue;
        }
        draft_costs_observe(&costs, round);
        tokens += made;
        time += round.seconds + round.draft_seconds;
    }
    return tokens / time / best;
}

TEST(rounds_take_the_best_size_where_costs_rise_in_steps) {
    for (int streams = 1; streams <= 64; streams += 1 + streams / 4) {
        assert_true(share_of_best_size(streams, 100) > 0.9);
        assert_true(share_of_best_size(streams, 1000) > 0.95);
    }
}

// A prefill between two rounds leaves the one without drafts nothing to be compared with.
TEST(drafts_go_on_after_a_measurement_that_was_interrupted) {
    DraftCosts costs = draft_costs_guess(true);
    DraftChoice choice;
    int drafted = 0;
    for (int i = 0; i < 100; i++) {
        choice = (DraftChoice){.model_chance = 0.9, .model_limit = 7};
        draft_policy_choose(&costs, (DraftLimits){.model_width = 7, .rows = 7}, &choice, 1);
        draft_costs_observe(&costs, (DraftRound){.streams = 1, .drafts = choice.width, .seconds = 1});
        if (i < 50) draft_costs_observe(&costs, (DraftRound){0});
        drafted += i >= 50 && choice.width;
    }
    assert_true(drafted > 35);
}

TEST(drafts_that_once_seemed_too_dear_are_tried_again) {
    DraftCosts costs = draft_costs_guess(true);
    costs.by_streams[0].rise[0] = costs.by_streams[0].rise[1] = costs.by_streams[0].draft_pass = 1;
    int rounds = 0;
    for (DraftChoice choice = {.model_chance = 0.76, .model_limit = 7}; !choice.width && rounds < 1000; rounds++) {
        draft_costs_observe(&costs, (DraftRound){.streams = 1, .seconds = 1});
        draft_policy_choose(&costs, (DraftLimits){.model_width = 7, .rows = 7}, &choice, 1);
    }
    assert_in_range(rounds, 20, 300);
}

// The usual width of a long copy's rounds, where each draft past the first few costs this much.
static int width_of_copies(double wide_row_cost, double chance) {
    Random random = {1};
    DraftCosts costs = draft_costs_guess(true);
    Acceptance acceptance = {0};
    int rounds[COPY_DRAFTS_MAX + 1] = {0}, usual = 0;
    for (int i = 0; i < 300; i++) {
        DraftChoice choice = {.repeat_chance = acceptance_chance(&acceptance, SOURCE_COPY),
                              .repeat_limit = COPY_DRAFTS_MAX,
                              .may_widen = true};
        draft_policy_choose(&costs, (DraftLimits){.rows = COPY_DRAFTS_MAX, .redoes_rows = true}, &choice, 1);
        int wide = MAX(choice.width - TENTATIVE_ROWS_MAX, 0);
        double seconds = 1 + 0.01 * (choice.width - wide) + wide_row_cost * wide;
        draft_costs_observe(&costs, (DraftRound){.streams = 1, .drafts = choice.width, .seconds = seconds});
        acceptance_observe(&acceptance, SOURCE_COPY, choice.width, count_kept(&random, choice.width, chance));
        if (++rounds[choice.width] > rounds[usual]) usual = choice.width;
    }
    return usual;
}

TEST(a_copy_widens_while_it_holds_and_rows_are_cheap) {
    assert_int_equal(width_of_copies(0.01, 0.998), COPY_DRAFTS_MAX);
    assert_int_equal(width_of_copies(0.01, 0.85), TENTATIVE_ROWS_MAX);
    assert_int_equal(width_of_copies(0.2, 0.998), TENTATIVE_ROWS_MAX);
}

// The first token of the repeat, which must be of this source, or -1.
static int32_t look_up(Repeats *repeats, const int32_t *tokens, int count, DraftSource source) {
    Repeat repeat;
    repeats_find(repeats, tokens, count, &repeat);
    if (repeat.count) assert_int_equal(repeat.source, source);
    return repeat.count ? repeat.tokens[0] : -1;
}

TEST(lookup_prefers_the_longer_repeat) {
    const int32_t tokens[] = {1, 2, 3, 4, 5, 6, 7, 8, 50, 6, 7, 8, 60, 1, 2, 3, 4, 5, 6, 7, 8};
    Repeats repeats;
    assert_true(repeats_create(&repeats, 0, NULL, (Key){0}));
    assert_int_equal(look_up(&repeats, tokens, 9, SOURCE_COUNT), -1);
    assert_int_equal(look_up(&repeats, tokens, 12, SOURCE_SHORT_REPEAT), 50);
    assert_int_equal(look_up(&repeats, tokens, COUNT_OF(tokens), SOURCE_LONG_REPEAT), 50);
    repeats_free(&repeats);
}

// The text is 0 to 99, and then 40 to 47 once more. The reply copies it, with another token in place of 60 to 69.
TEST(a_copy_keeps_to_its_source_and_resumes_after_a_change) {
    int32_t tokens[200];
    int count = 0;
    for (int i = 0; i < 108; i++) tokens[count++] = i < 100 ? i : i - 60;
    tokens[count++] = 1000;
    Repeats repeats;
    assert_true(repeats_create(&repeats, 0, NULL, (Key){0}));
    for (int i = 0; i < 20; i++) tokens[count++] = i;
    assert_int_equal(look_up(&repeats, tokens, count, SOURCE_LONG_REPEAT), 20);
    for (int i = 20; i < 48; i++) tokens[count++] = i;
    assert_int_equal(look_up(&repeats, tokens, count, SOURCE_COPY), 48);
    for (int i = 48; i <= 60; i++) tokens[count++] = i < 60 ? i : 2000;
    assert_int_equal(look_up(&repeats, tokens, count, SOURCE_COUNT), -1);
    tokens[count++] = 70;
    assert_int_equal(look_up(&repeats, tokens, count, SOURCE_RESUMED_COPY), 71);
    repeats_free(&repeats);
}

TEST(earlier_replies_serve_their_own_scope_until_they_give_way) {
    static EarlierReplies earlier;
    static int32_t reply[EARLIER_TOKENS / 8 + 1], other[COUNT_OF(reply)];
    for (size_t i = 0; i < COUNT_OF(reply); i++) reply[i] = (int32_t)i;
    // The two scopes hash alike, so that only the comparison of their keys keeps them apart.
    Key scope = {0}, stranger = {0};
    stranger.bytes[sizeof stranger.bytes - 1] = 1;
    Repeats own, strangers;
    assert_true(repeats_create(&own, 0, &earlier, scope) && repeats_create(&strangers, 0, &earlier, stranger));
    earlier_replies_add(&earlier, scope, 0, reply, 20);
    assert_int_equal(look_up(&strangers, reply, 10, SOURCE_COUNT), -1);
    Repeat repeat;
    repeats_find(&own, reply, 10, &repeat);
    assert_int_equal(repeat.count, 10);
    assert_memory_equal(repeat.tokens, reply + 10, 10 * sizeof *reply);
    for (int i = 0; i < 7; i++) earlier_replies_add(&earlier, scope, 0, other, COUNT_OF(other));
    assert_int_equal(look_up(&own, reply, 11, SOURCE_LONG_REPEAT), 11);
    earlier_replies_add(&earlier, scope, 0, other, COUNT_OF(other));
    assert_int_equal(look_up(&own, reply, 12, SOURCE_COUNT), -1);
    repeats_free(&own);
    repeats_free(&strangers);
}

static void assert_edit(const Edits *edits, int32_t token, float penalty, float bias) {
    LogitEdit found = {token, 1, 0};
    for (size_t i = 0; i < BUFFER_COUNT(&edits->edits, LogitEdit); i++)
        if (BUFFER_ITEMS(&edits->edits, LogitEdit)[i].token == token) found = BUFFER_ITEMS(&edits->edits, LogitEdit)[i];
    assert_true(found.penalty == penalty && found.bias == bias);
}

TEST(penalties_follow_the_window_and_the_reply) {
    const int32_t tokens[] = {1, 2, 3, 4, 4, 5};
    Sampling sampling = {.repeat_penalty = 2,
                         .repeat_window = 2,
                         .presence_penalty = 1,
                         .frequency_penalty = 0.25F,
                         .biases = &(LogitBias){4, 8},
                         .bias_count = 1};
    Edits edits;
    assert_true(edits_begin(&edits, &sampling, tokens, 3));
    assert_edit(&edits, 1, 1, 0);
    assert_edit(&edits, 2, 2, 0);
    for (int count = 4; count <= 6; count++) assert_true(edits_add_reply_token(&edits, tokens, count));
    assert_edit(&edits, 3, 1, 0);
    assert_edit(&edits, 4, 2, 6.5F);
    assert_edit(&edits, 5, 2, -1.25F);
    edits_free(&edits);
}

TEST(foreseen_penalties_are_those_that_the_drafts_bring) {
    enum { PROMPT = 6, END = 30 };
    Random random = {1};
    for (int window = -1; window < 12; window++) {
        int32_t tokens[END];
        for (int i = 0; i < END; i++) tokens[i] = random_below(&random, 12);
        Sampling sampling = {
            .repeat_penalty = 2, .repeat_window = window, .presence_penalty = 1, .frequency_penalty = 0.25F};
        Edits now, later;
        assert_true(edits_begin(&now, &sampling, tokens, PROMPT) && edits_begin(&later, &sampling, tokens, PROMPT));
        LogitEdit list[END];
        int length = (int)BUFFER_COUNT(&now.edits, LogitEdit);
        for (int i = 0; i < length; i++) list[i] = BUFFER_ITEMS(&now.edits, LogitEdit)[i];
        for (int count = PROMPT; count < END; count++) {
            length = edits_foresee(&now, tokens, PROMPT, count - PROMPT, list, length);
            assert_true(edits_add_reply_token(&later, tokens, count + 1));
            assert_int_equal(length * sizeof *list, later.edits.size);
            assert_memory_equal(list, later.edits.data, later.edits.size);
        }
        edits_free(&now);
        edits_free(&later);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_long_prefill_leaves_streams_a_third_of_their_speed),
        cmocka_unit_test(a_chunk_smaller_than_the_streams_holds_nobody_up),
        cmocka_unit_test(a_short_prompt_goes_first_and_a_long_one_does_not_starve),
        cmocka_unit_test(the_draft_width_follows_gain_and_cost),
        cmocka_unit_test(many_streams_draft_where_it_pays),
        cmocka_unit_test(rounds_take_the_best_size_where_costs_rise_in_steps),
        cmocka_unit_test(drafts_go_on_after_a_measurement_that_was_interrupted),
        cmocka_unit_test(drafts_that_once_seemed_too_dear_are_tried_again),
        cmocka_unit_test(a_copy_widens_while_it_holds_and_rows_are_cheap),
        cmocka_unit_test(lookup_prefers_the_longer_repeat),
        cmocka_unit_test(a_copy_keeps_to_its_source_and_resumes_after_a_change),
        cmocka_unit_test(earlier_replies_serve_their_own_scope_until_they_give_way),
        cmocka_unit_test(penalties_follow_the_window_and_the_reply),
        cmocka_unit_test(foreseen_penalties_are_those_that_the_drafts_bring),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
