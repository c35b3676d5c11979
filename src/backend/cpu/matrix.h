// Repacking a stored tensor into panels, and reading rows back from them.
#pragma once

#include "backend/cpu/packing.h"
#include "backend/cpu/pool.h"
#include "backend/cpu/region.h"
#include "formats/tensor.h"

Matrix *matrix_repack(const Tensor *tensor, int panel_outputs, Region *region, Pool *pool, Error *error);

void matrix_read_row(const Matrix *matrix, int row, float *values);
