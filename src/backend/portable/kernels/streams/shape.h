// What the kernels on residual streams begin with.
#include "backend/portable/kernels/operand.h"
#include "backend/portable/kernels/spans.h"
#include "backend/portable/kernels/streams/arguments.h"

struct Shared {
    vec4 sums[SUBGROUPS];
};
