// Chooses and weighs each row's experts.
#include "backend/cpu/experts/experts.h"

#include "backend/cpu/ops/elementary.h"
#include "backend/cpu/ops/matmul.h"

#include <math.h>

typedef struct {
    const Moe *moe;
    const Rows *scores;
    Route *routes;
} Routing;

Needs cpu_routing_needs(const Cpu *cpu, const Moe *moe) {
    return cpu_matmul_needs(cpu, &moe->experts->router, 1);
}

// An insertion sort in which an expert moves ahead only of strictly lower scores. So ties go to the lower id, and the
// chosen are distinct experts even if some scores are NaN.
static void choose(const float *scores, int count, int chosen, int *best) {
    for (int expert = 0; expert < count; expert++) {
        int rank = MIN(expert, chosen);
        for (; rank > 0 && scores[expert] > scores[best[rank - 1]]; rank--)
            if (rank < chosen) best[rank] = best[rank - 1];
        if (rank < chosen) best[rank] = expert;
    }
}

static double sigmoid(float x) {
    return 1 / (1 + elementary_exp(-x));
}

// These two choose the experts and give each its share. They return what the shares are divided by.
static double share_by_softmax(const Cpu *cpu, const Moe *moe, float *scores, int *experts, double *shares) {
    int count = moe->experts->count;
    choose(scores, count, moe->chosen, experts);
    float top = scores[experts[0]];
    double total = 0;
    for (int i = 0; i < moe->chosen; i++) total += shares[i] = elementary_exp(scores[experts[i]] - top);
    if (moe->renormalizes) return total;
    for (int i = count; i % STRIP; i++) scores[i] = -INFINITY;
    return cpu->kernels->sum_of_exps(scores, count, top, 1);
}

static double share_by_sigmoid(const Moe *moe, const float *scores, int *experts, double *shares) {
    float biased[EXPERTS_MAX];
    for (int i = 0; i < moe->experts->count; i++) biased[i] = (float)sigmoid(scores[i]) + moe->choice_bias->values[i];
    choose(biased, moe->experts->count, moe->chosen, experts);
    double total = 0;
    for (int i = 0; i < moe->chosen; i++) total += shares[i] = sigmoid(scores[experts[i]]);
    return moe->renormalizes ? total : 1;
}

static void route_row(const Cpu *cpu, const Moe *moe, float *scores, Route *route) {
    route->shared_weight = moe->experts->has_shared_gate ? (float)sigmoid(scores[moe->experts->count]) : 1;
    double shares[CHOSEN_EXPERTS_MAX];
    double total = moe->choice_bias ? share_by_sigmoid(moe, scores, route->experts, shares)
                                    : share_by_softmax(cpu, moe, scores, route->experts, shares);
    for (int i = 0; i < moe->chosen; i++) {
        float scale = moe->expert_scales ? moe->expert_scales->values[route->experts[i]] : 1;
        route->weights[i] = (float)(shares[i] / total) * scale;
    }
}

static void route_rows(void *context, __attribute__((unused)) int thread, int begin, int end) {
    const RowWork *work = context;
    const Routing *routing = work->operation;
    for (int row = begin; row < end; row++)
        route_row(work->pass->cpu, routing->moe, row_at(routing->scores, row), &routing->routes[row]);
}

void cpu_route(CpuPass *pass, const Rows *residual, const Moe *moe, Rows *scores, Route *routes, int *chosen_by) {
    Projection scoring = {moe->router_norm, 1, .parts = {{.matrix = moe->experts->router, .output = scores}}};
    cpu_project(pass, residual, &scoring);
    for_each_row(pass, route_rows, &(Routing){moe, scores, routes});
    memset(chosen_by, 0, EXPERTS_MAX * sizeof *chosen_by);
    for (int row = 0; row < pass->step->row_count; row++)
        for (int i = 0; i < moe->chosen; i++) chosen_by[routes[row].experts[i]]++;
}

int cpu_rank_experts(const Route *routes, int row_count, const Moe *moe, int *ids) {
    float totals[EXPERTS_MAX] = {0};
    int count = 0;
    for (int row = 0; row < row_count; row++)
        for (int i = 0; i < moe->chosen; i++) totals[routes[row].experts[i]] += fabsf(routes[row].weights[i]);
    for (int expert = 0; expert < moe->experts->count; expert++) count += totals[expert] > 0;
    if (count) choose(totals, moe->experts->count, count, ids);
    return count;
}
