#include "base/suggest.h"

enum { WORD_SIZE_MAX = 128 };

// Insertions, deletions, changes and swaps of neighbours.
static size_t edit_distance(Str a, Str b) {
    uint8_t table[WORD_SIZE_MAX + 1][WORD_SIZE_MAX + 1] = {0};
    for (size_t i = 0; i <= a.size; i++) {
        for (size_t j = 0; j <= b.size; j++) {
            if (i == 0 || j == 0) {
                table[i][j] = (uint8_t)(i + j);
                continue;
            }
            size_t best = table[i - 1][j - 1] + (a.data[i - 1] != b.data[j - 1]);
            best = MIN(best, MIN(table[i - 1][j], table[i][j - 1]) + 1U);
            if (i > 1 && j > 1 && a.data[i - 1] == b.data[j - 2] && a.data[i - 2] == b.data[j - 1])
                best = MIN(best, table[i - 2][j - 2] + 1U);
            table[i][j] = (uint8_t)best;
        }
    }
    return table[a.size][b.size];
}

void suggestion_offer(Suggestion *suggestion, const char *name) {
    Str typed = suggestion->typed, candidate = str_from(name);
    if (typed.size > WORD_SIZE_MAX || candidate.size > WORD_SIZE_MAX) return;
    size_t distance = edit_distance(typed, candidate), part_at = str_find(candidate, typed);
    if (typed.size >= 3 && part_at != STR_NOT_FOUND) distance = MIN(distance, part_at == 0 ? 1U : 2U);
    if (distance > (typed.size + 2) / 3) return;
    if (suggestion->best && suggestion->distance <= distance) return;
    suggestion->best = name;
    suggestion->distance = distance;
}
