// The delta rule op.
#pragma once

#include "backend/cpu/context.h"

void cpu_delta_rule(CpuPass *pass, const DeltaRule *rule);
Needs cpu_delta_needs(const Cpu *cpu, const DeltaRule *rule);
