// Loading FP8 matrices as the lines of job.h.
#pragma once

#include "backend/cuda/fp8/job.h"
#include "backend/cuda/weights/packing.h"
#include "backend/gpu/upload.h"

enum { PACKING_FP8_LINES = -2 }; // marks a Matrix that begins an Fp8Matrix

typedef struct {
    Matrix matrix; // only its shape counts
    Fp8Weights weights;
} Fp8Matrix;

// NULL for a matrix of another kind, and for none.
static inline const Fp8Weights *fp8_weights(const Matrix *matrix) {
    return matrix && matrix->packing == PACKING_FP8_LINES ? &((const Fp8Matrix *)matrix)->weights : NULL;
}

// For a tensor that fp8_scaling finds fit.
Matrix *fp8_add_matrix(Uploader *uploader, const Tensor *tensor, Error *error);
