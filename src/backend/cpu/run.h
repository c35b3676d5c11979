// Runs a step's ops in order.
#pragma once

#include "backend/cpu/context.h"

bool cpu_run_program(Cpu *cpu, const Step *step, Error *error);
