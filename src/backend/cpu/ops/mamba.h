// The Mamba-2 op.
#pragma once

#include "backend/cpu/context.h"

void cpu_mamba(CpuPass *pass, const Mamba *mamba);
Needs cpu_mamba_needs(const Cpu *cpu, const Mamba *mamba);
