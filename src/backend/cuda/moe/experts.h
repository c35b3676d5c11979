// One layer's experts on the device.
#pragma once

#include "backend/cuda/launch.h"
#include "backend/cuda/weights/packing.h"

enum { EXPERT_GATE, EXPERT_UP, EXPERT_DOWN, EXPERT_PARTS };

enum {
    MOE_WIDTH_MAX = 8192,
    SEGMENT_COLUMNS = 64,
    EXPERT_OVERREAD_BYTES = 16 << 10, // kernels load this far past an expert, and do not use what they find
};

// A router's weights for a tile of outputs and a segment of columns. Each is the sum of two bf16, which have 16 bits of
// precision between them and f32's range. Of each step of 16 columns, lane 4g + t holds columns 4t to 4t + 3 of outputs
// 2g and 2g + 1, as the tensor cores' A operand.
typedef struct {
    uint16_t halves[SEGMENT_COLUMNS / STEP_COLUMNS][2][32][8]; // [step][the larger, the rest][lane]
} RouterBlock;

// An expert is one run of bytes: the tiles and the output scales of each part in turn.
struct Experts {
    EXPERTS_SHAPE;
    uint8_t *home; // [count][expert_bytes], on the device, or in pinned host memory if they stream
    size_t expert_bytes;
    Matrix parts[EXPERT_PARTS]; // of the first expert at home; an up that is absent has no outputs
    const RouterBlock *router;  // [segment][tile]; the shared gate follows the experts
    int router_stride;          // its outputs, in whole tiles
    bool has_shared_gate;
    const struct StreamedLayer *streamed; // NULL if they stay on the device
};
