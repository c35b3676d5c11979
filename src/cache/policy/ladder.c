#include "cache/policy/ladder.h"

#include "base/common.h"

enum { REPLY_STEP_ROWS_MAX = 128 }; // that one step with drafts can advance a reply by

int ladder_reach(int upper, int tip) {
    return upper - MAX(LADDER_GAP_MIN, (tip - upper) / 2);
}

bool ladder_spans(int lower, int upper, int tip) {
    return lower >= ladder_reach(upper, tip);
}

int ladder_rung_below(int upper, int tip) {
    return ROUND_UP(ladder_reach(upper, tip), LADDER_ALIGNMENT);
}

int ladder_next_rung(int position, int top, int tip) {
    while (!ladder_spans(position, top, tip)) top = ladder_rung_below(top, tip);
    return top;
}

int ladder_next_reply_rung(int last_snapshot) {
    return (last_snapshot + LADDER_GAP_MIN - REPLY_STEP_ROWS_MAX) / LADDER_ALIGNMENT * LADDER_ALIGNMENT;
}
