#include "engine/speculative/draft_stream.h"

void draft_stream_begin(DraftStream *stream, const Acceptance recent[SOURCE_COUNT]) {
    stream->has_begun = true;
    for (int i = 0; i < SOURCE_COUNT; i++) stream->acceptance[i] = acceptance_inherit(&recent[i], (DraftSource)i);
}

DraftChoice draft_stream_offer(DraftStream *stream, const int32_t *tokens, int count, bool has_drafter, int limit) {
    Repeat *repeat = &stream->repeat;
    if (stream->repeats.slots) repeats_find(&stream->repeats, tokens, count, repeat);
    return (DraftChoice){
        .repeat_chance = repeat->count ? acceptance_chance(&stream->acceptance[repeat->source], repeat->source) : 0,
        .model_chance = has_drafter ? acceptance_chance(&stream->acceptance[SOURCE_MODEL], SOURCE_MODEL) : 0,
        .repeat_limit = MIN(repeat->count, limit),
        .model_limit = MIN(TENTATIVE_ROWS_MAX, limit),
        .may_widen = repeat->count && repeat->source == SOURCE_COPY,
    };
}

void draft_stream_observe(DraftStream *stream, DraftChoice choice, int kept, int32_t first_token) {
    Repeat *repeat = &stream->repeat;
    bool used_model = choice.width && choice.uses_model, used_repeat = choice.width && !choice.uses_model;
    if (used_model)
        acceptance_observe(&stream->acceptance[SOURCE_MODEL], SOURCE_MODEL, choice.width, kept);
    else
        acceptance_rest(&stream->acceptance[SOURCE_MODEL]);
    // A repeat that was not drafted from can still be judged by its first token.
    if (repeat->count)
        acceptance_observe(&stream->acceptance[repeat->source], repeat->source, used_repeat ? choice.width : 1,
                           used_repeat ? kept : repeat->tokens[0] == first_token);
    repeat->count = 0;
}
