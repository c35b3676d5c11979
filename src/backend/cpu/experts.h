// One layer's experts, and the routing of rows to them.
#pragma once

#include "backend/cpu/context.h"

typedef struct {
    const Matrix *gate, *up, *down;
} Expert;

struct Experts {
    int count;
    bool has_shared_gate;
    const Matrix *router; // the shared expert's gate is its last output
    Expert *each;
};

Experts *cpu_experts_create(Cpu *cpu, const ExpertWeights *weights, Error *error);

// routing.c
typedef struct {
    int experts[CHOSEN_EXPERTS_MAX]; // from the highest score down
    float weights[CHOSEN_EXPERTS_MAX];
    float shared_weight;
} Route;

Needs cpu_routing_needs(const Cpu *cpu, const Mixture *mixture);

// Fills `routes` for each row of the step, and counts in `chosen_by` the rows that chose each of EXPERTS_MAX experts.
void cpu_route(Pass *pass, const Rows *residual, const Mixture *mixture, Rows *scores, Route *routes, int *chosen_by);
