// replay_copies VOCABULARY CONVERSATIONS WIDTH EARLIER ROW_COST WIDE_ROW_COST, for tools/bench_copies.py.
//
// CONVERSATIONS is a JSON array of conversations, each an array of texts that are read and replied in turn. This runs
// lookup and the policy over the replies as if a model had written them, and prints the tokens, the rounds, and the
// time in steps without drafts. EARLIER is 1 to draft from earlier replies too. The costs are shares of such a step,
// for each of the first 15 drafts and for each further one.
#include "engine/speculative/draft_stream.h"
#include "text/tokenizer.h"

#include <stdio.h>
#include <stdlib.h>

typedef struct {
    int width;
    double row_cost, wide_row_cost;
    EarlierReplies *earlier;
    DraftCosts costs;
    Acceptance recent[SOURCE_COUNT];
    long tokens, rounds;
    double time;
} Replay;

static double step_time(const Replay *replay, int rows) {
    int wide = MAX(rows - 1 - TENTATIVE_ROWS_MAX, 0);
    return 1 + replay->row_cost * (rows - 1 - wide) + replay->wide_row_cost * wide;
}

// The reply's first token comes with its prefill.
static bool replay_reply(Replay *replay, const int32_t *tokens, int first, int end, Error *error) {
    DraftStream stream = {0};
    draft_stream_begin(&stream, replay->recent);
    if (!repeats_create(&stream.repeats, first, replay->earlier, (Key){0})) return FAIL_NO_MEMORY(error);
    for (int count = first + 1, redone = 0; count < end; replay->rounds++) {
        int limit = redone ? MIN(replay->width, TENTATIVE_ROWS_MAX) : replay->width, kept = 0;
        DraftChoice choice = draft_stream_offer(&stream, tokens, count, false, limit);
        draft_policy_choose(&replay->costs, (DraftLimits){.rows = COPY_DRAFTS_MAX - redone, .redoes_rows = true},
                            &choice, 1);
        while (kept < choice.width && count + kept + 1 < end && stream.repeat.tokens[kept] == tokens[count + kept])
            kept++;
        DraftRound round = {
            .streams = !redone, .drafts = choice.width, .seconds = step_time(replay, redone + 1 + choice.width)};
        draft_costs_observe(&replay->costs, round);
        draft_stream_observe(&stream, choice, kept, tokens[count]);
        redone = choice.width > TENTATIVE_ROWS_MAX && kept < choice.width ? 1 + kept : 0;
        count += 1 + kept;
        replay->tokens += 1 + kept;
        replay->time += round.seconds + (count == end && redone ? step_time(replay, redone) : 0);
    }
    memcpy(replay->recent, stream.acceptance, sizeof replay->recent);
    repeats_free(&stream.repeats);
    if (replay->earlier) earlier_replies_add(replay->earlier, (Key){0}, 0, tokens + first, end - first);
    return true;
}

static bool replay_conversation(Replay *replay, const Tokenizer *tokenizer, const Json *texts, Error *error) {
    Buffer tokens = {0};
    bool ok = true;
    for (size_t i = 0; ok && i < json_count(texts); i++) {
        int first = (int)BUFFER_COUNT(&tokens, int32_t);
        ok = tokenizer_encode(tokenizer, json_string_or(json_at(texts, i), STR("")), NULL, 0, &tokens, error) &&
             (i % 2 == 0 ||
              replay_reply(replay, BUFFER_ITEMS(&tokens, int32_t), first, (int)BUFFER_COUNT(&tokens, int32_t), error));
    }
    buffer_free(&tokens);
    return ok;
}

int main(int argc, char **argv) {
    static EarlierReplies earlier;
    if (argc != 7)
        return fputs("usage: replay_copies VOCABULARY CONVERSATIONS WIDTH EARLIER ROW_COST WIDE_ROW_COST\n", stderr), 2;
    Replay replay = {.width = (int)strtol(argv[3], NULL, 10),
                     .row_cost = strtod(argv[5], NULL),
                     .wide_row_cost = strtod(argv[6], NULL),
                     .earlier = argv[4][0] == '1' ? &earlier : NULL,
                     .costs = draft_costs_guess(true)};
    Error error;
    Arena arena = {0};
    Checkpoint *checkpoint = checkpoint_open(argv[1], &error);
    Tokenizer *tokenizer = checkpoint ? tokenizer_load(checkpoint, &error) : NULL;
    const Json *conversations = tokenizer ? json_parse_file(&arena, argv[2], GIB, &error) : NULL;
    bool ok = conversations != NULL;
    for (size_t i = 0; ok && i < json_count(conversations); i++)
        ok = replay_conversation(&replay, tokenizer, json_at(conversations, i), &error);
    if (ok)
        printf("%ld %ld %.1f\n", replay.tokens, replay.rounds, replay.time);
    else
        fprintf(stderr, "%s\n", error.message);
    arena_free(&arena);
    tokenizer_destroy(tokenizer);
    checkpoint_close(checkpoint);
    return !ok;
}
