// What Mamba-2's kernels begin with.
#include "backend/portable/kernels/mamba/arguments.h"
#include "backend/portable/kernels/spans.h"

CONSTANT(0, HEADS, 64u);
CONSTANT(1, HEAD_SIZE, 64u);
CONSTANT(2, GROUPS, 8u);
CONSTANT(3, CELLS, 128u);

DERIVED uint WIDTH = HEADS * HEAD_SIZE;
DERIVED uint CHANNELS = WIDTH + 2u * GROUPS * CELLS;
DERIVED uint INPUT_BYTES = 4u * (WIDTH + CHANNELS + HEADS);
DERIVED uint MIXED_BYTES = 4u * (CHANNELS + 4u * HEADS);

Address mixed_row(Address mixed, uint span_index, int step_row) {
    return mixed + Address(uint(step_row + int((span_index + 1u) * MAMBA_UNFOLDED_MAX))) * Address(MIXED_BYTES);
}
