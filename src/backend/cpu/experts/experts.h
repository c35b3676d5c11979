// One layer's experts, and the routing of rows to them.
#pragma once

#include "backend/cpu/context.h"

typedef struct {
    const Matrix *gate, *up, *down; // `up` may be NULL
} Expert;

struct Experts {
    EXPERTS_SHAPE;
    bool has_shared_gate;
    const Matrix *router; // the shared expert's gate is its last output
    Expert *each;         // if they stream, only one, with their shapes and no weights

    // Of those that stream.
    const StoredLayer *stored;
    const Moe *next; // that streams in the same forward pass, or NULL
};

Experts *cpu_experts_create(Cpu *cpu, const ExpertWeights *weights, Error *error);

// routing.c
typedef struct {
    int experts[CHOSEN_EXPERTS_MAX]; // from the highest score down
    float weights[CHOSEN_EXPERTS_MAX];
    float shared_weight;
} Route;

Needs cpu_routing_needs(const Cpu *cpu, const Moe *moe);

// Fills `routes` for each row of the step, and counts in `chosen_by` the rows that chose each of EXPERTS_MAX experts.
void cpu_route(CpuPass *pass, const Rows *residual, const Moe *moe, Rows *scores, Route *routes, int *chosen_by);

// Lists the experts that any of the routes choose, by their total weight. Returns how many.
int cpu_rank_experts(const Route *routes, int row_count, const Moe *moe, int *ids);
