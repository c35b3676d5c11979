// What a round's drafts cost, as measured. Costs are shares of the time of a step without drafts, which holds over
// depths far better than seconds would.
//
// A step's time does not rise evenly with its rows: it jumps where other kernels or tiles take over, and is nearly flat
// in between. So it is learnt as a curve, from the ratio of each step's time to that of the step before it.
#pragma once

#include "base/common.h"

enum {
    STREAM_CLASSES = 7, // 1 stream, 2 to 3, 4 to 7, and so on
    ROW_STRETCHES = 14,
};

typedef struct {
    double rise[ROW_STRETCHES];                 // of the logarithm of a step's time, over each stretch of row counts
    double doubt[ROW_STRETCHES][ROW_STRETCHES]; // their covariance
    double draft_pass;                          // of running the drafter once for all the streams
    uint64_t trials;
} StreamCosts;

// A step with only decode rows and drafts, and the drafter's passes before it. Any other step has 0 streams.
typedef struct {
    int streams, drafts, draft_passes;
    double seconds, draft_seconds;
} DraftRound;

typedef struct {
    double noise; // the variance of the logarithm of two equal steps' ratio
    StreamCosts guess, by_streams[STREAM_CLASSES];
    uint64_t unmeasured_rounds;
    DraftRound last;
} DraftCosts;

DraftCosts draft_costs_guess(bool is_device);
void draft_costs_observe(DraftCosts *costs, DraftRound round);

// Nothing is measured while every round has the same size. So now and then, and more often at first, a round is a
// trial: the last round's size then costs INFINITY, and any other as little as its doubt allows. The first trial has no
// drafts.
double draft_costs_of_step(const DraftCosts *costs, int streams, int drafts);
double draft_costs_of_pass(const DraftCosts *costs, int streams);

// Whether a step should have this many rows, if it could have more. Few sizes are soon measured, and a GPU replays
// them.
bool draft_costs_is_usual_size(int rows);
