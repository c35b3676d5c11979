#include "cache/ladder.h"

#include "backend/step.h"

static int widest_gap(int upper, int tip) {
    return MAX(LADDER_GAP_MIN, (tip - upper) / 2);
}

bool ladder_spans(int lower, int upper, int tip) {
    return upper - lower <= widest_gap(upper, tip);
}

int ladder_next_rung(int position, int top, int tip) {
    while (!ladder_spans(position, top, tip)) top = ROUND_UP(top - widest_gap(top, tip), LADDER_ALIGNMENT);
    return top;
}

int ladder_next_reply_rung(int last_snapshot) {
    return (last_snapshot + LADDER_GAP_MIN - TENTATIVE_ROWS_MAX) / LADDER_ALIGNMENT * LADDER_ALIGNMENT;
}
