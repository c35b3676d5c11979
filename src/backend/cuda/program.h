// A forward pass recorded as a list, with the buffers that it needs, and launching that list for a step.
#pragma once

#include "backend/backend.h"
#include "backend/cuda/device.h"
#include "backend/cuda/product.h"

typedef struct {
    Device *device;
    Workload workload;
    struct RowsLink *rows;
    struct Instruction *instructions;
    const Rows *residual;
    Staging staging; // the buffers; each product brings its own norm
    int token_count; // in the embedding table
    int vocabulary;
    float *logits; // [draw][vocabulary]
    int *turns;
    void *attention_scratch, *delta_scratch, *draw_scratch;
    size_t bytes; // on the device
} Program;

// The rows get their memory from program_record.
Rows *program_add_rows(Program *program, RowsRole role, int width, Error *error);

bool program_record(Program *program, const Workload *workload, Error *error);

// Only launches kernels, so the stream may be capturing.
cudaError_t program_launch(const Program *program, const DeviceStep *step);
