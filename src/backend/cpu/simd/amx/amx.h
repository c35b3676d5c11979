// The AVX-512 kernels, with AMX for the matmuls of many rows.
#pragma once

#include "backend/cpu/simd/kernels.h"

// Only for a process that host_permit_amx has succeeded in.
const Kernels *amx_kernels(void);
