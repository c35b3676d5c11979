#include "engine/speculative/draft_policy.h"

#include <math.h>

#define PRIOR_ROUNDS 2.0
#define ROUND_DECAY 0.96
#define REST_DECAY 0.995
#define INHERITED_ROUNDS 4.0
#define GAIN_MIN 0.01 // of a draft, even if its row seems to cost nothing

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

static int wide_width(int index) {
    return ((TENTATIVE_ROWS_MAX + 1) << (index + 1)) - 1;
}

typedef struct {
    const DraftCosts *costs;
    DraftLimits limits;
    DraftChoice *choices;
    int streams;
} Round;

// What a round is expected to yield, and to take.
typedef struct {
    double tokens, time;
    int drafts;
} Outlook;

static bool is_better(Outlook outlook, Outlook other) {
    return outlook.tokens / outlook.time > other.tokens / other.time;
}

static double chance_of(const DraftChoice *choice) {
    return choice->uses_model ? choice->model_chance : choice->repeat_chance;
}

// The stream whose next draft is the likeliest to be kept, or NULL if none has one that is worth a row.
static DraftChoice *likeliest(const Round *round, int model_width) {
    DraftChoice *best = NULL;
    for (DraftChoice *choice = round->choices; choice < round->choices + round->streams; choice++) {
        int limit =
            choice->uses_model ? MIN(choice->model_limit, model_width) : MIN(choice->repeat_limit, TENTATIVE_ROWS_MAX);
        if (choice->width < limit && choice->next_gain > (best ? best->next_gain : GAIN_MIN)) best = choice;
    }
    return best;
}

// Adds drafts one at a time, likeliest first, up to `most`, and returns the best outlook on the way. `model_width` is
// what the drafter is run for.
static Outlook fill(const Round *round, int model_width, int most) {
    int streams = round->streams, passes = round->limits.pass_per_token ? model_width : model_width > 0;
    double drafting = passes * draft_costs_of_pass(round->costs, streams);
    for (DraftChoice *choice = round->choices; choice < round->choices + streams; choice++) {
        choice->width = 0;
        choice->uses_model = model_width > 0 && choice->model_chance > choice->repeat_chance;
        choice->next_gain = chance_of(choice);
    }
    Outlook outlook = {streams, draft_costs_of_step(round->costs, streams, 0) + drafting, 0}, best = outlook;
    for (DraftChoice *next = likeliest(round, model_width); next && outlook.drafts < most;) {
        outlook.tokens += next->next_gain;
        outlook.drafts++;
        next->width++;
        next->next_gain *= chance_of(next);
        next = likeliest(round, model_width);
        if (next && outlook.drafts < most && !draft_costs_is_usual_size(streams + outlook.drafts)) continue;
        outlook.time = draft_costs_of_step(round->costs, streams, outlook.drafts) + drafting;
        if (is_better(outlook, best)) best = outlook;
    }
    return best;
}

// Of a copy that has all its tentative rows.
static Outlook widened(const Round *round, Outlook outlook, double chance, int width) {
    int added = width - TENTATIVE_ROWS_MAX;
    double reach = 1, redone = 0;
    for (int kept = 0; kept < width; kept++) {
        redone += reach * (1 - chance) * (kept + 1);
        reach *= chance;
        if (kept >= TENTATIVE_ROWS_MAX) outlook.tokens += reach;
    }
    double more = draft_costs_of_step(round->costs, round->streams, outlook.drafts + added) -
                  draft_costs_of_step(round->costs, round->streams, outlook.drafts);
    outlook.drafts += added;
    outlook.time += fmax(more, 0) * (1 + (round->limits.redoes_rows ? redone / added : 0));
    return outlook;
}

static void widen(const Round *round, Outlook outlook) {
    for (DraftChoice *choice = round->choices; choice < round->choices + round->streams; choice++) {
        if (!choice->may_widen || choice->uses_model || choice->width < TENTATIVE_ROWS_MAX) continue;
        const Outlook narrow = outlook;
        for (int index = 0; index < WIDE_WIDTHS && wide_width(index) <= choice->repeat_limit; index++) {
            Outlook wide = widened(round, narrow, choice->repeat_chance, wide_width(index));
            if (wide.drafts > round->limits.rows || !is_better(wide, outlook)) continue;
            outlook = wide;
            choice->width = wide_width(index);
        }
    }
}

void draft_policy_choose(const DraftCosts *costs, DraftLimits limits, DraftChoice *choices, int streams) {
    const Round round = {costs, limits, choices, streams};
    int best_width = 0;
    Outlook best = fill(&round, 0, limits.rows);
    for (int width = limits.pass_per_token ? 1 : MAX(limits.model_width, 1); width <= limits.model_width; width++) {
        Outlook outlook = fill(&round, width, limits.rows);
        if (!is_better(outlook, best) && width > best_width + 1) break; // one more may reach a size that pays
        if (!is_better(outlook, best)) continue;
        best = outlook;
        best_width = width;
    }
    widen(&round, fill(&round, best_width, best.drafts));
}
