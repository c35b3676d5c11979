// The indexer's op, which chooses the blocks that each row attends to.
#pragma once

#include "backend/cpu/context.h"

Needs cpu_index_needs(const Cpu *cpu);
void cpu_index(CpuPass *pass, const Indexer *indexer);
