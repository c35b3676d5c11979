#include "engine/speculative/draft_policy.h"

#include <math.h>
#include <stdlib.h>

#define PRIOR_ROUNDS 2.0
#define ROUND_DECAY 0.96
#define REST_DECAY 0.995
#define INHERITED_ROUNDS 4.0
#define COST_GAIN 0.25 // how far one measurement moves an estimate
#define ROW_COST_MIN 0.004
#define STREAMS_COST_MIN 0.06 // of a draft for each of many streams
// For each round that does not measure a cost, so that what seemed too dear while the machine was busy is tried again.
#define IDLE_COST_DECAY 0.99
#define WIDE_COST_DECAY 0.999

enum { UNMEASURED_ROUNDS_MAX = 96 };

// A copy fails so seldom that it takes many more tokens to tell how often.
static const struct {
    double prior, memory;
} sources[SOURCE_COUNT] = {
    [SOURCE_SHORT_REPEAT] = {0.4, 1}, [SOURCE_RESUMED_COPY] = {0.6, 1}, [SOURCE_LONG_REPEAT] = {0.8, 1},
    [SOURCE_COPY] = {0.98, 16},       [SOURCE_MODEL] = {0.75, 1},
};

double acceptance_chance(const Acceptance *acceptance, DraftSource source) {
    double weight = PRIOR_ROUNDS * sources[source].memory;
    return (acceptance->kept + sources[source].prior * weight) / (acceptance->tried + weight);
}

void acceptance_observe(Acceptance *acceptance, DraftSource source, int drafted, int kept) {
    int tried = MIN(kept + 1, drafted);
    double decay = pow(ROUND_DECAY, tried / sources[source].memory);
    *acceptance = (Acceptance){acceptance->kept * decay + kept, acceptance->tried * decay + tried};
}

void acceptance_rest(Acceptance *acceptance) {
    *acceptance = (Acceptance){acceptance->kept * REST_DECAY, acceptance->tried * REST_DECAY};
}

Acceptance acceptance_inherit(const Acceptance *acceptance, DraftSource source) {
    double inherited = INHERITED_ROUNDS * sources[source].memory;
    double scale = inherited / fmax(acceptance->tried, inherited);
    return (Acceptance){acceptance->kept * scale, acceptance->tried * scale};
}

static int stream_class(int streams) {
    int index = 0;
    while (index + 1 < STREAM_CLASSES && streams >= 2 << index) index++;
    return index;
}

static int wide_width(int index) {
    return ((TENTATIVE_ROWS_MAX + 1) << (index + 1)) - 1;
}

// The guesses err on the low side, since a cost is only ever measured if drafts are tried. The more streams a step has,
// the smaller a share of it is one row.
DraftCosts draft_costs_guess(bool is_device) {
    DraftCosts costs = {0};
    for (int i = 0; i < STREAM_CLASSES; i++) {
        StreamCosts *each = &costs.by_streams[i];
        each->row = fmin(is_device ? 0.02 : 0.15 / (1 + i / 2.0), (is_device ? 0.2 : 0.5) / (1 << i));
        for (int w = 0; w < WIDE_WIDTHS; w++) each->wide_row[w] = each->row / 2;
        each->draft_pass = is_device ? 0.1 : 0.25;
    }
    return costs;
}

// One slow step, when another process had the cores, must not turn drafts off for good.
static void move_estimate(double *estimate, double measured, double gain) {
    *estimate += gain * (fmin(fmax(measured, 0), 2 * *estimate + 0.05) - *estimate);
}

// Two steps in a row take base * (1 + row * drafts) each, with nearly the same base. Among many streams, a difference
// of a few rows is mostly noise.
static void measure_row(StreamCosts *costs, DraftRound last, DraftRound round) {
    double more = round.drafts - last.drafts, per_row = (round.seconds - last.seconds) / more;
    double base = round.seconds - per_row * round.drafts;
    move_estimate(&costs->row, base > 0 ? per_row / base : 1, COST_GAIN * fmin(fabs(more) / round.streams, 1));
    costs->row = fmin(fmax(costs->row, fmin(ROW_COST_MIN, STREAMS_COST_MIN / round.streams)), 1.0 / round.streams);
    costs->measurements = MIN(costs->measurements + 1, UNMEASURED_ROUNDS_MAX);
}

static void measure_wide_row(StreamCosts *costs, DraftRound last, DraftRound round) {
    double base = last.seconds / (1 + costs->row * last.drafts);
    double more = round.seconds / base - 1 - costs->row * (round.drafts - round.wide_drafts);
    move_estimate(&costs->wide_row[round.widest > wide_width(0)], more / round.wide_drafts, COST_GAIN);
}

void draft_costs_observe(DraftCosts *costs, DraftRound round) {
    StreamCosts *own = &costs->by_streams[stream_class(round.streams)];
    bool is_like_last = round.streams && round.streams == costs->last.streams;
    if (round.wide_drafts) {
        if (is_like_last)
            measure_wide_row(own, costs->last, round);
        else
            costs->unmeasured_rounds++;
        return;
    }
    if (is_like_last && abs(round.drafts - costs->last.drafts) >= CEIL_DIV(round.streams, 4)) {
        measure_row(own, costs->last, round);
        costs->unmeasured_rounds = 0;
    } else if (round.streams && round.drafts) {
        costs->unmeasured_rounds++;
    } else if (round.streams) {
        own->row *= IDLE_COST_DECAY;
        own->draft_pass *= IDLE_COST_DECAY;
        costs->unmeasured_rounds = 0; // the next round with drafts is measured against this one
    }
    for (int w = 0; round.streams && w < WIDE_WIDTHS; w++) own->wide_row[w] *= WIDE_COST_DECAY;
    if (round.streams && round.draft_passes)
        move_estimate(&own->draft_pass,
                      round.draft_seconds / round.draft_passes / (round.seconds / (1 + own->row * round.drafts)),
                      COST_GAIN);
    costs->last = round;
}

// What a round is expected to yield, and to take.
typedef struct {
    double tokens, time;
    int rows;
} Outlook;

static double chance_of(const DraftChoice *choice) {
    return choice->uses_model ? choice->model_chance : choice->repeat_chance;
}

// Adds drafts one at a time, likeliest first, while each raises the rate. `model_width` is what the drafter is run for.
static Outlook fill(const StreamCosts *costs, DraftLimits limits, int model_width, DraftChoice *choices, int streams) {
    Outlook outlook = {streams, 1 + costs->draft_pass * (limits.pass_per_token ? model_width : model_width > 0), 0};
    for (DraftChoice *choice = choices; choice < choices + streams; choice++) {
        choice->width = 0;
        choice->uses_model = model_width > 0 && choice->model_chance > choice->repeat_chance;
        choice->next_gain = chance_of(choice);
    }
    for (; outlook.rows < limits.rows; outlook.rows++) {
        DraftChoice *best = NULL;
        double best_gain = outlook.tokens / outlook.time * costs->row;
        for (DraftChoice *choice = choices; choice < choices + streams; choice++) {
            int limit = choice->uses_model ? MIN(choice->model_limit, model_width)
                                           : MIN(choice->repeat_limit, TENTATIVE_ROWS_MAX);
            if (choice->width >= limit || choice->next_gain <= best_gain) continue;
            best = choice;
            best_gain = choice->next_gain;
        }
        if (!best) break;
        best->width++;
        best->next_gain *= chance_of(best);
        outlook.tokens += best_gain;
        outlook.time += costs->row;
    }
    return outlook;
}

// Of a copy that has all its tentative rows.
static Outlook widened(const StreamCosts *costs, DraftLimits limits, Outlook outlook, double chance, int index) {
    int width = wide_width(index);
    double reach = 1, redone = 0;
    for (int kept = 0; kept < width; kept++) {
        redone += reach * (1 - chance) * (kept + 1);
        reach *= chance;
        if (kept >= TENTATIVE_ROWS_MAX) outlook.tokens += reach;
    }
    outlook.rows += width - TENTATIVE_ROWS_MAX;
    outlook.time += costs->wide_row[index] * (width - TENTATIVE_ROWS_MAX + (limits.redoes_rows ? redone : 0));
    return outlook;
}

static void widen(const StreamCosts *costs, DraftLimits limits, Outlook outlook, DraftChoice *choices, int streams) {
    for (DraftChoice *choice = choices; choice < choices + streams; choice++) {
        if (!choice->may_widen || choice->uses_model || choice->width < TENTATIVE_ROWS_MAX) continue;
        const Outlook narrow = outlook;
        for (int index = 0; index < WIDE_WIDTHS && wide_width(index) <= choice->repeat_limit; index++) {
            Outlook wide = widened(costs, limits, narrow, choice->repeat_chance, index);
            if (wide.rows > limits.rows || wide.tokens / wide.time <= outlook.tokens / outlook.time) continue;
            outlook = wide;
            choice->width = wide_width(index);
        }
    }
}

void draft_policy_choose(const DraftCosts *costs, DraftLimits limits, DraftChoice *choices, int streams) {
    const StreamCosts *own = &costs->by_streams[stream_class(streams)];
    // The cost of a row cannot be measured while every round has the same width. So now and then a round runs without
    // drafts, and more often at first.
    if (costs->unmeasured_rounds >= MIN(2 + 2 * own->measurements, UNMEASURED_ROUNDS_MAX)) limits.rows = 0;
    int best_width = 0;
    Outlook best = fill(own, limits, 0, choices, streams);
    for (int width = limits.pass_per_token ? 1 : MAX(limits.model_width, 1); width <= limits.model_width; width++) {
        Outlook outlook = fill(own, limits, width, choices, streams);
        if (outlook.tokens / outlook.time <= best.tokens / best.time) break;
        best = outlook;
        best_width = width;
    }
    widen(own, limits, fill(own, limits, best_width, choices, streams), choices, streams);
}
