// Matrices and vectors on the device, in the layout of packing.h.
#pragma once

#include "backend/cuda/launch.h"
#include "backend/gpu/upload.h"
#include "formats/tensor.h"

enum { MATRIX_COLUMNS_MAX = 131072, MATRIX_OUTPUTS_MAX = 1 << 24 };

Matrix *weights_add_matrix(Uploader *uploader, const Tensor *tensor, Error *error);
Vector *weights_add_vector(Uploader *uploader, const float *values, size_t count, Error *error);

// Fills in all of a matrix but its addresses, or refuses the tensor.
bool weights_describe(const Tensor *tensor, Matrix *matrix, Error *error);

// Gives a described matrix its wide packing, if it has one and the uploader asks for that.
void weights_choose_width(const Uploader *uploader, Matrix *matrix);

// Reads and packs some tiles of a tensor that weights_describe has accepted.
bool weights_repack(const Tensor *tensor, const Matrix *matrix, int first_tile, int tile_count, uint8_t *tiles,
                    float *output_scales, Error *error);
