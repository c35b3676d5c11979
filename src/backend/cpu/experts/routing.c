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

static void route_row(const Cpu *cpu, const Moe *moe, float *scores, Route *route) {
    int count = moe->experts->count;
    route->shared_weight = moe->experts->has_shared_gate ? (float)(1 / (1 + elementary_exp(-scores[count]))) : 1;
    choose(scores, count, moe->chosen, route->experts);
    float top = scores[route->experts[0]];
    double shares[CHOSEN_EXPERTS_MAX], total = 0;
    for (int i = 0; i < moe->chosen; i++) total += shares[i] = elementary_exp(scores[route->experts[i]] - top);
    if (!moe->renormalizes) {
        for (int i = count; i % STRIP; i++) scores[i] = -INFINITY;
        total = cpu->kernels->sum_of_exps(scores, count, top, 1);
    }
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
