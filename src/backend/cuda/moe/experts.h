// One layer's experts on the device.
#pragma once

#include "backend/cuda/launch.h"
#include "backend/cuda/weights/packing.h"

enum { EXPERT_GATE, EXPERT_UP, EXPERT_DOWN, EXPERT_PARTS };

enum {
    MOE_WIDTH_MAX = 8192,
    ROUTER_COUNT_UNIT = 16,
    EXPERT_OVERREAD_BYTES = 16 << 10, // kernels load this far past an expert, and do not use what they find
};

// An expert is one run of bytes: the tiles and the output scales of each part in turn.
struct Experts {
    EXPERTS_SHAPE;
    uint8_t *home; // [count][expert_bytes], on the device, or in pinned host memory if they stream
    size_t expert_bytes;
    Matrix parts[EXPERT_PARTS]; // of the first expert at home; an up that is absent has no outputs
    const float *router;        // [width / 4, in whole segments][router_stride][4]; the shared gate follows the experts
    int router_stride;
    bool has_shared_gate;
    const struct StreamedLayer *streamed; // NULL if they stay on the device
};
