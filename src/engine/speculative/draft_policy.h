// Chooses how many tokens to draft, and from where, by measured gain and cost. It knows neither jobs nor back ends.
#pragma once

#include "backend/step.h"
#include "engine/speculative/draft_costs.h"

// A round of more than TENTATIVE_ROWS_MAX drafts is wide. Only a copy has such rounds, of one of a few widths, so that
// their steps have shapes that a GPU can replay.
enum { WIDE_WIDTHS = 2, COPY_DRAFTS_MAX = ((TENTATIVE_ROWS_MAX + 1) << WIDE_WIDTHS) - 1 };

typedef enum {
    SOURCE_SHORT_REPEAT,
    SOURCE_RESUMED_COPY, // a short repeat near the place where a long one broke off
    SOURCE_LONG_REPEAT,
    SOURCE_COPY, // a repeat that has held for dozens of tokens
    SOURCE_MODEL,
    SOURCE_COUNT,
} DraftSource;

// How often a source's draft was kept when all before it were. Old rounds count less. `{0}` knows nothing.
typedef struct {
    double kept, tried;
} Acceptance;

double acceptance_chance(const Acceptance *acceptance, DraftSource source);
void acceptance_observe(Acceptance *acceptance, DraftSource source, int drafted, int kept);
void acceptance_rest(Acceptance *acceptance); // for a round without it, so that a source that failed is tried again
Acceptance acceptance_inherit(const Acceptance *acceptance,
                              DraftSource source); // for a new job, which soon outweighs it

typedef struct {
    double repeat_chance, model_chance; // 0 where there is no such source
    int repeat_limit, model_limit;
    bool may_widen;
    // The result:
    int width;
    bool uses_model;
    double next_gain; // the chance that one more draft would be kept
} DraftChoice;

typedef struct {
    int model_width;
    bool pass_per_token; // the drafter runs once for each token, rather than once for them all
    int rows;            // that all the drafts together may take
    bool redoes_rows;    // a wide round that fails has to compute the rows that it kept again
} DraftLimits;

// Maximises the tokens a second that all the streams can expect.
void draft_policy_choose(const DraftCosts *costs, DraftLimits limits, DraftChoice *choices, int streams);
