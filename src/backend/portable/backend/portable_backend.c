#include "backend/portable/backend/portable_backend.h"

#include "backend/portable/backend/compile_ahead.h"
#include "backend/portable/backend/encoding.h"
#include "backend/portable/backend/loading.h"
#include "backend/portable/backend/lowering.h"
#include "base/log.h"

#include <inttypes.h>
#include <stdio.h>

enum {
    OWN_ARITHMETIC_VERSION = 1, // raise it whenever the bits of a row op or a sample change, or a slab's layout
    // Each of these only rises, so the sum changes with any of them.
    ARITHMETIC_VERSION = OWN_ARITHMETIC_VERSION + MATMUL_ARITHMETIC_VERSION + ATTENTION_ARITHMETIC_VERSION +
                         DELTA_ARITHMETIC_VERSION + MOE_ARITHMETIC_VERSION,
};

// A back end that was only probed has compiled nothing worth keeping.
static void save_pipelines(GpuBackend *backend) {
    PortableDevice *device = (PortableDevice *)backend->gpu.device;
    Error error;
    if (backend->workload.max_rows && !device->table->save_pipelines(device, &error))
        log_warning("the GPU's kernels will be compiled again at the next start: %s", error.message);
}

static bool prepare(GpuBackend *backend, SlabSizes *sizes, Error *error) {
    if (!portable_prepare(backend, sizes, error)) return false;
    if (!((Portable *)backend)->compiles_ahead) return true;
    portable_compile_ahead((Portable *)backend);
    save_pipelines(backend);
    return true;
}

static void destroy(GpuBackend *backend) {
    disk_experts_close(&((Portable *)backend)->disk);
    save_pipelines(backend);
}

static const GpuKernels kernel_table = {
    .matrix_create = portable_matrix_create,
    .vector_create = portable_vector_create,
    .rows_create = portable_rows_create,
    .experts_create = portable_experts_create,
    .prepare = prepare,
    .destroy = destroy,
    .encoding = {.ops = portable_encode_ops, .resample = portable_encode_resample, .rows_memory = portable_rows_memory},
};

static const char *set_of(const PortableDevice *device, const char *kernels) {
    if (kernels && strcmp(kernels, "auto") != 0) return kernels;
    return device->traits.has_tensor_ops ? "tensor" : device->traits.tile_m ? "matrix" : "fma";
}

static bool choose_method(PortableDevice *device, const char *set, bool probes, MatmulMethod *method, Error *error) {
    if (!device->traits.tile_m && strcmp(set, "fma") != 0)
        return FAIL(error, STATUS_UNSUPPORTED, "%s has no matrix unit that --kernels %s could use", device->gpu.name,
                    set);
    *method = device->traits.tile_m ? MATMUL_STAGED : MATMUL_FMA;
    return !probes || strcmp(set, "staged") == 0 || matmul_choose_method(device, method, error);
}

// A driver's compiler decides bits, such as those of an exponential, so its version counts as much as the chip.
static uint64_t digest_device(const PortableDevice *device, MatmulMethod method) {
    const DeviceTraits *traits = &device->traits;
    char text[sizeof device->gpu.name + sizeof device->gpu.driver + 64];
    snprintf(text, sizeof text, "%s\n%s\n%u %u %u %u", device->gpu.name, device->gpu.driver, traits->subgroup_size,
             traits->tile_m, traits->tile_n, traits->tile_k);
    uint64_t digest = method;
    for (const char *at = text; *at; at++) digest = mix64(digest + (uint8_t)*at);
    return digest;
}

// A slow device takes fewer rows a step, so that a prefill holds up other streams for less long.
static int preferred_rows(const GpuDevice *device, MatmulMethod method) {
    if (device->is_software) return 256;
    return device->shares_host_memory || method == MATMUL_FMA ? 1024 : 2048;
}

static void describe(Portable *portable, const PortableDevice *device, const char *kind, int index, const char *set) {
    Backend *backend = &portable->backend.base;
    KvType kv_type = portable->backend.kv_type;
    backend->preferred_rows = preferred_rows(&device->gpu, portable->method);
    snprintf(backend->description, sizeof backend->description, "%s (%s:%d), %s kernels", device->gpu.name, kind, index,
             set);
    snprintf(backend->arithmetic_id, sizeof backend->arithmetic_id, "%s-%d-%s-%016" PRIx64 "%s%s", kind,
             ARITHMETIC_VERSION, set, digest_device(device, portable->method), kv_type == KV_F16 ? "" : "-",
             kv_type == KV_F16 ? "" : kv_type_name(kv_type));
}

Backend *portable_backend_open(PortableDevice *device, const char *kind, int index, const BackendOptions *options,
                               Error *error) {
    MatmulMethod method;
    const char *set = set_of(device, options->kernels);
    if (!choose_method(device, set, !options->only_describes, &method, error)) {
        device->gpu.table->close(&device->gpu);
        return NULL;
    }
    Portable *portable =
        (Portable *)gpu_backend_create(sizeof *portable, &device->gpu, index, &kernel_table, options, error);
    if (!portable) return NULL;
    portable->method = method;
    // A software device does most of its compiling at a launch in any case.
    portable->compiles_ahead = !options->compiles_lazily && !device->gpu.is_software;
    describe(portable, device, kind, index, set);
    return &portable->backend.base;
}
