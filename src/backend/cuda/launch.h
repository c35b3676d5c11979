// What the host's C and the kernels' launchers share: the layouts of vectors and activations, and where to launch.
#pragma once

#include "backend/gpu/device_step.h"
#include "backend/operations.h"

#include <cuda_runtime_api.h>

#ifdef __cplusplus
#define LAUNCHER extern "C" cudaError_t
#else
#define LAUNCHER cudaError_t
#endif

struct Vector {
    VECTOR_SHAPE;
    float *values; // on the device
};

// ROWS_RESIDUAL and ROWS_PROJECTED are f32 [row][width].
// ROWS_OPERAND is f16, scaled and tiled for the tensor cores: write it only through operand.cuh.
struct Rows {
    ROWS_SHAPE;
    void *data;     // on the device, aligned to 256 bytes
    int capacity;   // rows: at least the workload's max_rows
    bool is_summed; // a RowSum writes these rows, so they are staged as row_sum.h says
};

typedef struct {
    cudaStream_t stream;   // may be capturing: launch kernels and nothing else
    int multiprocessors;   // must not affect any bits
    int shared_bytes_max;  // of a block; 99 KiB with the portable kernels
    bool hopper;           // sm_90a instructions may be used
    bool dependent_launch; // a kernel may start before the one before it ends
    bool is_shared;        // other processes' kernels run beside these, so a block may wait only for earlier ones
} Launch;
