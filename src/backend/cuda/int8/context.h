// What the int8 arithmetic keeps in a back end.
#pragma once

#include "backend/cpu/helper.h"
#include "backend/cuda/int8/job.h"
#include "backend/gpu/gpu_backend.h"

// The most that any op needs, in bytes.
typedef struct {
    size_t operands, mixture; // on the device
    // For the CPU's share. The first two are pinned, and all are 0 if it has none.
    size_t inputs, results, hidden, host_operands;
} Int8Needs;

typedef struct {
    GpuBackend *backend;
    const Launch *launch;
    BackendOptions options; // its helper is on only if the CPU can read the same panels
    int panel_outputs;
    const uint32_t *grids[CODEBOOK_COUNT]; // on the device, once a matrix needs them
    struct SpareRows *spare_rows;

    Int8Needs needs;
    uint8_t *operands, *mixture;
    float *inputs, *results, *hidden;
    struct Misses *misses; // pinned
    CpuHelper *helper;     // NULL unless it has work
} Int8;

// Rows that go into a matmul: norm(rows), or activation(rows) * factors.
typedef struct {
    const Rows *rows;
    Norm norm;
    bool activates;
    Activation activation;
    const Rows *factors; // may be NULL
    int first_factor;
} Int8Input;

// What an op does in this arithmetic, beyond what the op itself says.
typedef struct Int8Call {
    MailTask task;
    Int8 *int8;
    const Op *op;
    const struct Int8Call *next; // in its program; may be NULL
    // Of a matmul. With no parts, the input only becomes `operand`.
    Int8Input input;
    Projection projection; // without its norm
    const Rows *operand;
    bool spills;
    SpillUse use; // if it spills and is not the head
    // Of a MoE block: the shared expert's results, if ops of their own have found them.
    const Rows *shared;
} Int8Call;

static inline bool int8_cpu_helps(const Int8 *int8, int row_count) {
    return int8->options.helper.is_on && row_count <= MAIL_ROWS_MAX;
}
