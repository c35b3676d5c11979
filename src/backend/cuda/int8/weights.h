// Loading integer weights as the CPU's panels. Float weights keep the GPU's own layout and arithmetic.
#pragma once

#include "backend/cuda/int8/context.h"
#include "backend/cuda/moe/experts.h"

enum { PACKING_PANELS = -1 }; // marks a Matrix that begins an Int8Matrix, and Experts that begin Int8Experts

typedef struct {
    Matrix matrix; // only its shape counts
    Panels panels;
    PanelShape shape;
    GpuMemory home; // of the spilled tiles
} Int8Matrix;

// An expert is the tiles of each part in turn.
typedef struct {
    Experts experts;
    Int8Matrix parts[EXPERT_PARTS]; // of the first expert; an up that is absent has no outputs
    size_t offsets[EXPERT_PARTS];
} Int8Experts;

// These give NULL for weights of the other kind, and for none.
static inline const Int8Matrix *int8_matrix(const Matrix *matrix) {
    return matrix && matrix->packing == PACKING_PANELS ? (const Int8Matrix *)matrix : NULL;
}

static inline const Int8Experts *int8_experts(const Experts *experts) {
    return int8_matrix(&experts->parts[EXPERT_GATE]) ? (const Int8Experts *)experts : NULL;
}

bool int8_open(Int8 *int8, GpuBackend *backend, const Launch *launch, const BackendOptions *options, Error *error);

bool int8_takes(const Int8 *int8, const Tensor *tensor);
bool int8_takes_experts(const Int8 *int8, const ExpertWeights *weights);

Matrix *int8_add_matrix(Int8 *int8, const Tensor *tensor, Error *error);
Experts *int8_add_experts(Int8 *int8, const ExpertWeights *weights, Error *error);
