// An op is computed by one piece or by several in turn, since its matrices may differ in their arithmetic.
#pragma once

#include "backend/operations.h"

// With neither call, the piece is for the f16 kernels.
typedef struct Piece {
    const Op *op;
    const struct Int8Call *call;
    const struct Fp8Call *fp8;
    struct Piece *next;
} Piece;
