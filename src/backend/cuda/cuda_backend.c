#include "backend/cuda/cuda_backend.h"

#include "backend/cuda/deltanet/delta_rule.h"
#include "backend/cuda/driver.h"
#include "backend/cuda/encoding.h"
#include "backend/cuda/mamba/mamba.h"
#include "backend/cuda/moe/expert_load.h"
#include "backend/cuda/weights/weights.h"

#include <stdio.h>
#include <string.h>

enum {
    ARITHMETIC_VERSION = 2, // raise it whenever a kernel's bits or a slab's layout change
    HOPPER_ROWS = 2048,
    PORTABLE_ROWS = 1024,
};

static Matrix *matrix_create(GpuBackend *backend, const Tensor *tensor, Error *error) {
    Int8 *int8 = &((Lowering *)backend)->int8;
    if (int8_takes(int8, tensor)) return int8_add_matrix(int8, tensor, error);
    if (((Lowering *)backend)->fp8.is_on && fp8_scaling(tensor))
        return fp8_add_matrix(&backend->uploader, tensor, error);
    return weights_add_matrix(&backend->uploader, tensor, error);
}

static Vector *vector_create(GpuBackend *backend, const float *values, size_t count, Error *error) {
    return weights_add_vector(&backend->uploader, values, count, error);
}

static Rows *rows_create(GpuBackend *backend, RowsRole role, int width, Error *error) {
    return lowering_add_rows((Lowering *)backend, role, width, error);
}

static Experts *experts_create(GpuBackend *backend, const ExpertWeights *weights, Error *error) {
    Int8 *int8 = &((Lowering *)backend)->int8;
    if (int8_takes_experts(int8, weights)) return int8_add_experts(int8, weights, error);
    return experts_load(&backend->uploader, &backend->experts, weights, error);
}

static SlabSizes size_slabs(const Workload *workload, KvType kv_type) {
    size_t drafter_page = attention_page_bytes(workload, kv_type, ATTENTION_DRAFTER);
    size_t ring = (size_t)workload->drafter.ring_width * RING_POSITIONS * sizeof(float);
    size_t state = workload->mamba.heads ? workload->state_bytes[STATE_RECURRENT] : delta_rule_state_bytes(workload);
    size_t journal = workload->mamba.heads ? mamba_journal_bytes(workload) : delta_rule_journal_bytes(workload);
    return (SlabSizes){.bytes = {[SLAB_PAGE] = attention_page_bytes(workload, kv_type, ATTENTION_GLOBAL) + drafter_page,
                                 [SLAB_WINDOW] = attention_page_bytes(workload, kv_type, ATTENTION_WINDOW),
                                 [SLAB_STATE] = state + ring,
                                 [SLAB_JOURNAL] = journal},
                       .drafter_bytes = {[SLAB_PAGE] = drafter_page, [SLAB_STATE] = ring}};
}

static bool prepare(GpuBackend *backend, SlabSizes *sizes, Error *error) {
    *sizes = size_slabs(&backend->workload, backend->kv_type);
    slab_sizes_add_side_state(sizes, &backend->workload);
    ((Lowering *)backend)->slabs = *sizes;
    return lowering_build((Lowering *)backend, error);
}

static GpuMemory rows_memory(const Rows *rows, int row_count) {
    return cuda_memory(rows->data, (size_t)row_count * (size_t)rows->width * sizeof(float));
}

static void destroy(GpuBackend *backend) {
    cpu_helper_destroy(((Lowering *)backend)->int8.helper);
}

static const GpuKernels kernels = {
    .matrix_create = matrix_create,
    .vector_create = vector_create,
    .rows_create = rows_create,
    .experts_create = experts_create,
    .prepare = prepare,
    .encoding = {.ops = encode_ops, .resample = encode_resample, .rows_memory = rows_memory},
    .destroy = destroy,
};

// GeForce chips sum f16 products in f32 at a quarter of their int8 rate.
static bool has_slow_f16(int generation) {
    return generation == 86 || generation == 89 || generation / 10 == 12;
}

static void describe(Backend *backend, const CudaDevice *device, const BackendOptions *options) {
    KvType kv_type = options->kv_type;
    const char *set = device->launch.hopper ? "hopper" : "portable";
    const char *arithmetic = options->is_int8 ? "int8" : options->is_fp8 ? "fp8" : "";
    bool is_lossy = kv_type != KV_F16;
    backend->preferred_rows = device->launch.hopper ? HOPPER_ROWS : PORTABLE_ROWS;
    backend->has_int8 = true;
    backend->has_fp8 = device->launch.hopper;
    backend->prefers_int8 = has_slow_f16(device->generation);
    snprintf(backend->description, sizeof backend->description, "%s (cuda:%d), %s kernels%s%s", device->gpu.name,
             device->index, set, *arithmetic ? ", " : "", arithmetic);
    snprintf(backend->arithmetic_id, sizeof backend->arithmetic_id, "cuda-%d-sm%d-%s%s%s%s%s", ARITHMETIC_VERSION,
             device->generation, set, *arithmetic ? "-" : "", arithmetic, is_lossy ? "-" : "",
             is_lossy ? kv_type_name(kv_type) : "");
}

static bool check_arithmetic(const Backend *backend, const BackendOptions *options, Error *error) {
    if (!options->is_fp8 || (backend->has_fp8 && !options->is_int8)) return true;
    return FAIL(error, STATUS_UNSUPPORTED, "FP8 needs Hopper's own kernels, and does not go with int8");
}

Backend *cuda_backend_open(int device_index, const BackendOptions *options, Error *error) {
    const char *set = options->kernels ? options->kernels : "auto";
    bool portable = strcmp(set, "portable") == 0;
    if (!portable && strcmp(set, "auto") != 0)
        return FAIL_NULL(error, STATUS_INVALID, "on a GPU, --kernels is auto or portable, not \"%s\"", set);
    CudaDevice *device = cuda_device_open(device_index, portable, error);
    GpuBackend *backend =
        device ? gpu_backend_create(sizeof(Lowering), &device->gpu, device_index, &kernels, options, error) : NULL;
    if (!backend) return NULL;
    ((Lowering *)backend)->launch = &device->launch;
    backend->experts.overread_bytes = EXPERT_OVERREAD_BYTES;
    // GeForce chips unpack a grid as fast as their memory delivers it.
    backend->uploader.widens_grids = options->may_widen && !has_slow_f16(device->generation);
    describe(&backend->base, device, options);
    Int8 *int8 = &((Lowering *)backend)->int8;
    ((Lowering *)backend)->fp8.is_on = options->is_fp8;
    if (check_arithmetic(&backend->base, options, error) && int8_open(int8, backend, &device->launch, options, error) &&
        (!int8->options.helper.is_on || cuda_device_sleep_in_waits(device, error)))
        return &backend->base;
    backend->base.table->destroy(&backend->base);
    return NULL;
}
