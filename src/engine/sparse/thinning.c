#include "engine/sparse/thinning.h"

#include <stdlib.h>

bool thinning_create(Thinning *thinning, const Buffer *gaps, const int32_t *tokens, int token_count, int token_limit) {
    const Gap *gap = BUFFER_ITEMS(gaps, Gap);
    size_t gap_count = BUFFER_COUNT(gaps, Gap), limit = (size_t)token_limit;
    *thinning = (Thinning){0};
    if (gap_count == 0) return !gaps->failed;
    for (size_t i = 0; i < gap_count; i++) limit -= (size_t)(gap[i].end - gap[i].begin);
    int32_t *arrays = gaps->failed ? NULL : malloc(3 * limit * sizeof *arrays);
    if (!arrays) return false;
    *thinning =
        (Thinning){.first_gap = gap->begin, .keys = arrays, .positions = arrays + limit, .tokens = arrays + 2 * limit};
    for (int kept = 0; kept < (int)limit; kept++) {
        int skipped = gap_count && gap->begin == kept + thinning->dropped ? gap->end - gap->begin : 0;
        if (skipped) {
            thinning->dropped += skipped;
            thinning->after_gaps = kept + 1;
            gap++;
            gap_count--;
        }
        int position = thinning->positions[kept] = kept + thinning->dropped;
        if (position >= token_count) continue;
        thinning->tokens[kept] = tokens[position];
        thinning->keys[thinning->count++] = tokens[position] | skipped / SPARSE_CHUNK << GAP_SHIFT;
    }
    return true;
}

void thinning_free(Thinning *thinning) {
    free(thinning->keys);
    *thinning = (Thinning){0};
}

void thinning_extend(Thinning *thinning, const int32_t *tokens, int token_count) {
    for (; thinning->dropped && thinning->count + thinning->dropped < token_count; thinning->count++)
        thinning->keys[thinning->count] = thinning->tokens[thinning->count] =
            tokens[thinning->count + thinning->dropped];
}

void thinning_place(const Thinning *thinning, const int32_t *tokens, Span *span) {
    int first = span->first_position;
    // A span past the last gap takes its tokens from the whole sequence, since only that has the step's drafts.
    span->tokens = first < thinning->after_gaps ? thinning->tokens + first : tokens + first + thinning->dropped;
    for (int i = 0, kept = first - 1; i < (int)COUNT_OF(span->previous_tokens) && kept >= 0; i++, kept--)
        span->previous_tokens[i] =
            kept < thinning->after_gaps ? thinning->tokens[kept] : tokens[kept + thinning->dropped];
    span->rotations = thinning->dropped ? thinning->positions + first : NULL;
}
