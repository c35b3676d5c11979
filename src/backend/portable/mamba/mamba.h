// Mamba-2, as operations.h describes it. It runs token by token in f32, and every sum has one order, so a row has the
// same bits however its sequence is cut into steps. All kernel sets use the same kernels.
#pragma once

#include "backend/portable/driver.h"
#include "backend/portable/span_tables.h"
#include "backend/program/mamba_shape.h"

typedef struct {
    uint32_t layer; // among the recurrent layers, whose parts of a state and of a journal lie side by side
    MambaShape shape;
    Address convolution, convolution_bias, decay_rate, step_bias, skip, norm_weight;
    float epsilon;
    Address input;  // f32 rows, which are left as they are
    Address output; // an operand, whose padding is left as it is
} MambaLayer;

size_t mamba_layer_journal_bytes(MambaShape shape);

// The scratch has mamba_mixed_bytes, and may hold anything.
void launch_mamba(GpuCommands *commands, const SpanTables *step, const MambaLayer *layer, Address scratch);
