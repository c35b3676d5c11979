#include "engine/speculative/draft_costs.h"

#include <math.h>
#include <stdlib.h>

#define FIRST_DOUBT (0.15 * 0.15)
#define FORGETTING 0.001 // in a round, of what is known of a stretch
#define OPTIMISM 2       // of a trial, in standard deviations
#define PASS_GAIN 0.25   // how far one measurement moves that estimate
// Toward the guess, in each round that does not measure a cost, so that what seemed too dear while the machine was busy
// is tried again.
#define IDLE_DECAY 0.004

enum { FEW_ROWS = 16, UNMEASURED_ROUNDS_MAX = 96 };

static const int edges[ROW_STRETCHES + 1] = {1, 2, 4, 8, 9, FEW_ROWS, FEW_ROWS + 1, 24, 32, 48, 64, 96, 128, 192, 256};

static int stream_class(int streams) {
    int index = 0;
    while (index + 1 < STREAM_CLASSES && streams >= 2 << index) index++;
    return index;
}

// The share of the stretch that lies between the two row counts; negative if they fall.
static double share_between(int stretch, int from, int to) {
    int low = edges[stretch], high = edges[stretch + 1];
    return (double)(MIN(MAX(to, low), high) - MIN(MAX(from, low), high)) / (high - low);
}

static double rise_between(const StreamCosts *costs, int from, int to) {
    double rise = 0;
    for (int i = 0; i < ROW_STRETCHES && edges[i] < MAX(from, to); i++)
        rise += costs->rise[i] * share_between(i, from, to);
    return rise;
}

// Returns the variance of that rise, and gives its covariance with each stretch's.
static double doubt_between(const StreamCosts *costs, int from, int to, double with_each[ROW_STRETCHES]) {
    double doubt = 0, shares[ROW_STRETCHES];
    for (int i = 0; i < ROW_STRETCHES; i++) shares[i] = share_between(i, from, to);
    for (int i = 0; i < ROW_STRETCHES; i++) {
        with_each[i] = 0;
        for (int j = 0; j < ROW_STRETCHES; j++) with_each[i] += costs->doubt[i][j] * shares[j];
        doubt += shares[i] * with_each[i];
    }
    return fmax(doubt, 0);
}

// Otherwise the difference between two steps is mostly noise.
static bool are_far_apart(int rows, int other_rows) {
    return 4 * abs(rows - other_rows) >= MAX(rows, other_rows);
}

// The guesses err on the low side, since a cost is only ever measured if drafts are tried.
DraftCosts draft_costs_guess(bool is_device) {
    StreamCosts guess = {.draft_pass = is_device ? 0.1 : 0.25};
    for (int i = 0; i < ROW_STRETCHES; i++) {
        double rows = edges[i + 1] - edges[i], growth = log((double)edges[i + 1] / edges[i]);
        guess.rise[i] = is_device ? fmin(0.01 * rows, 0.2 * growth) : fmin(0.12 * rows, 0.4 * growth);
        guess.doubt[i][i] = FIRST_DOUBT;
    }
    DraftCosts costs = {.noise = pow(is_device ? 0.02 : 0.06, 2), .guess = guess};
    for (int i = 0; i < STREAM_CLASSES; i++) costs.by_streams[i] = guess;
    return costs;
}

// A Kalman filter: the surprise is shared among the stretches by their doubt. A great one is believed only in part,
// since another process may have had the cores.
static void measure_rise(StreamCosts *costs, int from, int to, double rise, double noise) {
    double surprise = rise - rise_between(costs, from, to), with_each[ROW_STRETCHES];
    double doubt = doubt_between(costs, from, to, with_each) + noise + surprise * surprise / 8;
    for (int i = 0; i < ROW_STRETCHES; i++) {
        double gain = with_each[i] / doubt;
        costs->rise[i] += gain * surprise;
        for (int j = 0; j < ROW_STRETCHES; j++) costs->doubt[i][j] -= gain * with_each[j];
    }
}

static void measure_pass(StreamCosts *costs, DraftRound round) {
    double plain_seconds = round.seconds / exp(rise_between(costs, round.streams, round.streams + round.drafts));
    double measured = round.draft_seconds / round.draft_passes / plain_seconds;
    costs->draft_pass += PASS_GAIN * (fmin(measured, 2 * costs->draft_pass + 0.05) - costs->draft_pass);
}

static void decay(double *estimate, double guess) {
    *estimate -= IDLE_DECAY * fmax(*estimate - guess, 0);
}

static void forget(StreamCosts *costs, const StreamCosts *guess, DraftRound round) {
    for (int i = 0; i < ROW_STRETCHES; i++) {
        for (int j = 0; j < ROW_STRETCHES; j++)
            costs->doubt[i][j] += FORGETTING * (guess->doubt[i][j] - costs->doubt[i][j]);
        if (edges[i + 1] > round.streams + round.drafts) decay(&costs->rise[i], guess->rise[i]);
    }
    if (!round.draft_passes) decay(&costs->draft_pass, guess->draft_pass);
}

static bool is_trial_due(const DraftCosts *costs, int streams) {
    return costs->unmeasured_rounds >=
           MIN(2 + 4 * costs->by_streams[stream_class(streams)].trials, UNMEASURED_ROUNDS_MAX);
}

void draft_costs_observe(DraftCosts *costs, DraftRound round) {
    DraftRound last = costs->last;
    costs->last = round;
    if (!round.streams || round.seconds <= 0) return;
    StreamCosts *own = &costs->by_streams[stream_class(round.streams)];
    int from = last.streams + last.drafts, to = round.streams + round.drafts;
    bool is_like_last = round.streams == last.streams && last.seconds > 0;
    bool was_trial = is_like_last && is_trial_due(costs, round.streams);
    bool is_telling = is_like_last && are_far_apart(from, to);
    costs->unmeasured_rounds =
        was_trial || (is_telling && own->trials > 1) || !round.drafts ? 0 : costs->unmeasured_rounds + 1;
    own->trials += was_trial;
    forget(own, &costs->guess, round);
    if (is_like_last && to != from) measure_rise(own, from, to, log(round.seconds / last.seconds), costs->noise);
    if (round.draft_passes) measure_pass(own, round);
}

double draft_costs_of_step(const DraftCosts *costs, int streams, int drafts) {
    const StreamCosts *own = &costs->by_streams[stream_class(streams)];
    int rows = streams + drafts, last_rows = costs->last.streams + costs->last.drafts;
    double rise = fmax(rise_between(own, streams, rows), 0);
    if (costs->last.streams != streams || !is_trial_due(costs, streams)) return exp(rise);
    if (!own->trials) return drafts ? INFINITY : 1;
    if (!are_far_apart(rows, last_rows)) return INFINITY;
    double with_each[ROW_STRETCHES];
    return exp(rise - OPTIMISM * sqrt(doubt_between(own, last_rows, rows, with_each)));
}

double draft_costs_of_pass(const DraftCosts *costs, int streams) {
    return costs->by_streams[stream_class(streams)].draft_pass;
}

bool draft_costs_is_usual_size(int rows) {
    for (int i = 0; rows > FEW_ROWS + 1 && i <= ROW_STRETCHES; i++)
        if (rows == edges[i]) return true;
    return rows <= FEW_ROWS;
}
