// Mamba-2's arguments, for both C and the kernels. backend/program/mamba_shape.h gives the layouts. A layer's state is
// f32 { matrices [value][cell], history [MAMBA_HISTORY][channel], oldest first }.
#ifndef PORTABLE_MAMBA_ARGUMENTS_H
#define PORTABLE_MAMBA_ARGUMENTS_H

#include "backend/portable/kernels/arguments.h"

#define MAMBA_HISTORY 3u
#define MAMBA_RING 32u
#define MAMBA_UNFOLDED_MAX 15u
#define MAMBA_THREADS 128u
#define MAMBA_MIX_ROWS 8u // that a thread of the convolution takes
#define MAMBA_VALUES 32u  // of a workgroup of the scan, in one or two heads

SHARED_STRUCT(MambaArguments) {
    Address step_rows, spans;
    Address convolution, convolution_bias, decay_rate, step_bias, skip, norm_weight;
    Address rows, mixed;
    Address results; // an operand
    uint32_t state_offset, journal_offset;
    float epsilon;
    uint32_t unused;
};

#endif
