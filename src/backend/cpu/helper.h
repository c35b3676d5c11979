// The CPU as a GPU's helper: it multiplies the panels that lie in RAM, with the bits that the GPU would give.
#pragma once

#include "backend/cpu/weights/panels.h"
#include "backend/operations.h"

typedef struct CpuHelper CpuHelper;

// output = matrix * input, or activation(matrix * input) * (up * input, or 1). Only the first `outputs` are found, in
// whole panels.
typedef struct {
    struct {
        const PanelShape *shape; // NULL for no `up`
        const uint8_t *panels;
    } matrix, up;
    bool activates;
    Activation activation;
    int outputs, row_count;
    const float *input;
    const int *input_rows; // NULL for the first `row_count`
    float *output;
    ptrdiff_t input_stride, output_stride;
} HelperMatmul;

// The panels of `kernels`, which is as in BackendOptions, have this many outputs. Returns 0 with an error.
int cpu_helper_panel_outputs(const char *kernels, Error *error);

// For one call, whose matmuls have so many rows together.
size_t cpu_helper_operand_bytes(int matmuls, int rows, int columns);

// A call has at most EXPERTS_MAX matmuls.
CpuHelper *cpu_helper_create(const char *kernels, int threads, size_t operand_bytes, Error *error);
void cpu_helper_destroy(CpuHelper *helper); // takes NULL too
size_t cpu_helper_bytes(const CpuHelper *helper);

// The calling thread is one of the helper's.
void cpu_helper_multiply(CpuHelper *helper, const HelperMatmul *matmuls, int count);
