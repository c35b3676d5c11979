// Divides each op between the two arithmetics, from the program alone, and allocates what the int8 kernels need.
#pragma once

#include "backend/cuda/int8/weights.h"
#include "backend/cuda/piece.h"

// Gives each op of each program its first piece. It may make further rows, so they get their memory afterwards.
bool int8_plan(Int8 *int8, Piece *pieces[PROGRAM_COUNT], Error *error);
