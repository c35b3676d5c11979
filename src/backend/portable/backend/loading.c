#include "backend/portable/backend/loading.h"

#include <stdlib.h>

typedef struct {
    const Tensor *tensor;
    float *output_scales; // gathered on the host, and sent after the panels
} MatrixSource;

static bool repack_panels(const void *context, int first, int count, uint8_t *panels, Error *error) {
    const MatrixSource *source = context;
    return portable_repack(source->tensor, (uint32_t)first, (uint32_t)count, panels,
                           source->output_scales + (size_t)first * PANEL_OUTPUTS, error);
}

static bool upload_matrix(Uploader *uploader, const Tensor *tensor, PortableMatrix *matrix, Error *error) {
    GpuMemory memory;
    if (!upload_allocate(uploader, portable_matrix_bytes(matrix), "weights", &memory, error)) return false;
    matrix->address = memory.address;
    size_t scales_offset = portable_scales_offset(matrix);
    GpuMemory scales = gpu_memory_slice(memory, scales_offset, memory.size - scales_offset);
    MatrixSource source = {tensor, malloc(scales.size)};
    if (!source.output_scales) return FAIL_NO_MEMORY(error);
    Upload upload = {memory, portable_panel_bytes(matrix), (int)portable_panels(matrix), repack_panels, &source};
    bool ok = upload_pieces(uploader, &upload, error) && upload_bytes(uploader, scales, source.output_scales, error);
    free(source.output_scales);
    return ok;
}

Matrix *portable_matrix_create(GpuBackend *backend, const Tensor *tensor, Error *error) {
    Matrix *matrix = ARENA_NEW(&backend->gpu.arena, Matrix, 1);
    if (!matrix) return FAIL_NULL(error, STATUS_NO_MEMORY, "out of memory");
    if (!portable_describe(tensor, &matrix->packed, error)) return NULL;
    matrix->outputs = (int)matrix->packed.outputs;
    matrix->columns = (int)matrix->packed.columns;
    return upload_matrix(&backend->uploader, tensor, &matrix->packed, error) ? matrix : NULL;
}

Vector *portable_vector_create(GpuBackend *backend, const float *values, size_t count, Error *error) {
    Vector *vector = ARENA_NEW(&backend->gpu.arena, Vector, 1);
    if (!vector) return FAIL_NULL(error, STATUS_NO_MEMORY, "out of memory");
    GpuMemory memory;
    if (!upload_constants(&backend->uploader, values, count * sizeof *values, &memory, error)) return NULL;
    *vector = (Vector){.count = count, .values = memory.address};
    return vector;
}

// One kernel serves all of a layer's experts, so their matrices of each kind must be alike.
static bool describe_alike(const Tensor *tensors, int count, PortableMatrix *matrix, Error *error) {
    if (!portable_describe(tensors, matrix, error)) return false;
    for (int i = 1; i < count; i++) {
        PortableMatrix other;
        if (!portable_describe(&tensors[i], &other, error)) return false;
        if (other.format != matrix->format || other.outputs != matrix->outputs || other.columns != matrix->columns)
            return FAIL(error, STATUS_UNSUPPORTED, "%s is not stored as %s is, though they are experts of one layer",
                        tensors[i].name, tensors->name);
    }
    return true;
}

static bool describe_experts(const ExpertWeights *weights, PortableMoe *moe, Error *error) {
    if (weights->count < 1 || weights->count > EXPERTS_MAX)
        return FAIL(error, STATUS_UNSUPPORTED, "the GPU kernels take 1 to %d experts in a layer, not %d", EXPERTS_MAX,
                    weights->count);
    moe->count = (uint32_t)weights->count;
    if (!describe_alike(weights->gate, weights->count, &moe->gate, error) ||
        (weights->up && !describe_alike(weights->up, weights->count, &moe->up, error)) ||
        !describe_alike(weights->down, weights->count, &moe->down, error))
        return false;
    if (!weights->up) moe->up = (PortableMatrix){.format = moe->gate.format, .columns = moe->gate.columns};
    if ((weights->up && moe->up.outputs != moe->gate.outputs) || moe->up.columns != moe->gate.columns ||
        moe->down.outputs != moe->gate.columns || moe->down.columns != moe->gate.outputs)
        return FAIL(error, STATUS_INVALID, "the shapes of %s, its up and %s do not make an expert", weights->gate->name,
                    weights->down->name);
    return portable_moe_lay_out(moe, error);
}

typedef struct {
    const ExpertWeights *weights;
    const PortableMoe *moe;
} ExpertSource;

static bool repack_whole(const Tensor *tensor, const PortableMatrix *matrix, uint8_t *expert, Error *error) {
    uint8_t *panels = expert + matrix->address;
    return portable_repack(tensor, 0, portable_panels(matrix), panels,
                           (float *)(void *)(panels + portable_scales_offset(matrix)), error);
}

static bool repack_experts(const void *context, int first, int count, uint8_t *bytes, Error *error) {
    const ExpertWeights *weights = ((const ExpertSource *)context)->weights;
    const PortableMoe *moe = ((const ExpertSource *)context)->moe;
    for (int i = first; i < first + count; i++, bytes += moe->expert_bytes)
        if (!repack_whole(&weights->gate[i], &moe->gate, bytes, error) ||
            (weights->up && !repack_whole(&weights->up[i], &moe->up, bytes, error)) ||
            !repack_whole(&weights->down[i], &moe->down, bytes, error))
            return false;
    return true;
}

static bool upload_experts(GpuBackend *backend, const ExpertWeights *weights, Experts *experts, Error *error) {
    size_t expert_bytes = experts->moe.expert_bytes;
    GpuMemory home;
    if (weights->streams) {
        experts->streamed = expert_stream_add_layer(&backend->experts, weights->count, expert_bytes, error);
        if (!experts->streamed) return false;
        home = experts->streamed->home;
    } else if (!upload_allocate(&backend->uploader, (size_t)weights->count * expert_bytes, "experts", &home, error)) {
        return false;
    }
    experts->moe.home = home.address;
    ExpertSource source = {weights, &experts->moe};
    return upload_pieces(&backend->uploader, &(Upload){home, expert_bytes, weights->count, repack_experts, &source},
                         error);
}

Experts *portable_experts_create(GpuBackend *backend, const ExpertWeights *weights, Error *error) {
    Experts *experts = ARENA_NEW(&backend->gpu.arena, Experts, 1);
    if (!experts) return FAIL_NULL(error, STATUS_NO_MEMORY, "out of memory");
    *experts = (Experts){.count = weights->count, .has_shared_gate = weights->has_shared_gate};
    if (!describe_experts(weights, &experts->moe, error)) return NULL;
    experts->width = (int)experts->moe.gate.columns;
    size_t router_bytes = (size_t)(weights->count + weights->has_shared_gate) * (size_t)experts->width * sizeof(float);
    GpuMemory router;
    if (!upload_constants(&backend->uploader, weights->router, router_bytes, &router, error)) return NULL;
    experts->moe.router = router.address;
    if (!weights->streams || !backend->base.shares_host_memory)
        return upload_experts(backend, weights, experts, error) ? experts : NULL;
    experts->stored = disk_experts_add(&((Portable *)backend)->disk, weights, &experts->moe, error);
    return experts->stored ? experts : NULL;
}
