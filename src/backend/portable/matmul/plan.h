// Choosing a matmul's kernel and grid. Of a plan, only the slices bear on the bits.
#pragma once

#include "backend/portable/kernels/matmul/arguments.h"
#include "backend/portable/matmul/matmul.h"

typedef struct {
    Kernel kernel;
    uint32_t group_rows, group_panels; // of a workgroup; the panels are of each matrix
} MatmulPlan;

// Of a workgroup that norms a row by kernels/matmul/norm.h.
uint32_t norm_threads(uint32_t width);

// Sets `slices` and `slice_records`, to at most `wanted` slices.
void matmul_cut(MatmulArguments *arguments, uint32_t wanted);

// The slices wanted for this kind and shape.
uint32_t matmul_slices(MatmulMethod method, const MatmulArguments *arguments);

MatmulPlan matmul_plan(const PortableDevice *device, MatmulMethod method, uint32_t format,
                       const MatmulArguments *arguments);

// The choices that matmul_plan makes, for benchmarks to make otherwise.
typedef struct {
    bool apart;                 // the slices run side by side
    uint32_t panels, row_tiles; // of a subgroup
    uint32_t subgroups;         // of a workgroup, if not apart
} DirectShape;

MatmulPlan matmul_plan_direct(uint32_t format, const MatmulArguments *arguments, DirectShape shape);

void launch_planned(GpuCommands *commands, const MatmulPlan *plan, MatmulArguments arguments);
