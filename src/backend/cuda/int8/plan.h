// Divides each op between the two arithmetics, from the program alone, and allocates what the int8 kernels need.
#pragma once

#include "backend/cuda/int8/weights.h"

// An op is computed by one piece or by several in turn.
typedef struct Piece {
    const Op *op;
    const Int8Call *call; // NULL if the op is all for the other kernels
    struct Piece *next;
} Piece;

// Gives each op of each program its first piece. It may make further rows, so they get their memory afterwards.
bool int8_plan(Int8 *int8, const Piece *pieces[PROGRAM_COUNT], Error *error);
