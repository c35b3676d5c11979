// Bringing weights to the device: threads read and repack them, a small pinned buffer at a time.
#pragma once

#include "backend/cuda/device.h"
#include "formats/tensor.h"

enum { UPLOAD_THREADS_MAX = 32, MATRIX_COLUMNS_MAX = 131072, MATRIX_OUTPUTS_MAX = 1 << 24 };

typedef struct {
    Device *device;
    int thread_count;
    size_t bytes; // on the device
    struct Uploader {
        uint8_t *buffer; // pinned
        size_t capacity;
        cudaStream_t stream;
    } uploaders[UPLOAD_THREADS_MAX];
} Weights;

Matrix *weights_add_matrix(Weights *weights, const Tensor *tensor, Error *error);
Vector *weights_add_vector(Weights *weights, const float *values, size_t count, Error *error);

// Frees the host buffers. The next matrix would make new ones.
void weights_release_uploaders(Weights *weights);
