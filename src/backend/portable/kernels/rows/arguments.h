#include "backend/portable/kernels/arguments.h"

// scale * norm(rows). An address of 0 stands for zeros, or for no norm.
SHARED_STRUCT(RowTerm) {
    Address rows, weight;
    float epsilon, scale;
};

SHARED_STRUCT(RowArguments) {
    RowTerm first, second;
    Address results;
    Address step_rows, spans;
    Address kernels, base; // of a mix, from its side on
    Address ring_offset;   // in a state
    uint32_t width, run;   // a workgroup takes a run of a row's columns
    uint32_t results_stride, kernels_stride;
    uint32_t side;
    uint32_t distance; // from a row's position back to the one that it recalls
};
