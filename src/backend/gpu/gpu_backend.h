// The host layer that all GPU back ends share. It implements backend.h over a driver (device.h) and a GpuKernels table.
// So a back end supplies only its driver, its repacking of weights, its slabs' layouts and the encoding of its ops.
#pragma once

#include "backend/backend.h"
#include "backend/gpu/expert_stream.h"
#include "backend/gpu/mail_server.h"
#include "backend/gpu/runner.h"
#include "backend/gpu/slabs.h"
#include "backend/gpu/spill.h"
#include "backend/gpu/upload.h"

typedef struct GpuBackend GpuBackend;

typedef struct {
    // As in backend.h. They keep their descriptions in `gpu.arena`, and their weights through `uploader`.
    Matrix *(*matrix_create)(GpuBackend *backend, const Tensor *tensor, Error *error);
    Vector *(*vector_create)(GpuBackend *backend, const float *values, size_t count, Error *error);
    Rows *(*rows_create)(GpuBackend *backend, RowsRole role, int width, Error *error);
    Experts *(*experts_create)(GpuBackend *backend, const ExpertWeights *weights, Error *error);

    // Checks that the kernels support the ops of `workload`, allocates the rows and the scratch by gpu_backend_scratch,
    // and fills in the slabs' sizes. The runner's `logits` are there already.
    bool (*prepare)(GpuBackend *backend, SlabSizes *sizes, Error *error);

    GpuEncoding encoding;                 // its context is the GpuBackend
    void (*destroy)(GpuBackend *backend); // frees what is neither in the arena nor kept memory; may be NULL
} GpuKernels;

// A back end's own type begins with this one.
struct GpuBackend {
    Backend base;
    const GpuKernels *kernels;
    KvType kv_type;
    Workload workload; // once it is being prepared
    Gpu gpu;
    Uploader uploader;
    Slabs slabs;
    ExpertStream experts;
    Spill spill;
    MailServer mail; // the back end may start it
    Runner runner;
    size_t scratch_bytes; // that the kernels' side has allocated
    size_t host_bytes;    // and those that it has in RAM
};

// Returns a zeroed back end of `size` bytes. It takes over the device, and closes it on failure too. Models whose
// devices have the same index run one step at a time. The caller fills in the description, arithmetic id and preferred
// rows.
GpuBackend *gpu_backend_create(size_t size, GpuDevice *device, int device_index, const GpuKernels *kernels,
                               const BackendOptions *options, Error *error);

// Zeroed device memory for rows and kernels' scratch, which lives as long as the back end.
bool gpu_backend_scratch(GpuBackend *backend, size_t size, GpuMemory *memory, Error *error);
