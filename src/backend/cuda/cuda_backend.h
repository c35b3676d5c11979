// The CUDA back end.
#pragma once

#include "backend/backend.h"

// Fails with STATUS_NOT_FOUND where there is no driver, or no such GPU that the kernels can use.
Backend *cuda_backend_open(int device_index, const BackendOptions *options, Error *error);

// As bandwidth_measure, on a back end that cuda_backend_open gave.
bool cuda_backend_bandwidth(Backend *backend, double *bandwidth, Error *error);
