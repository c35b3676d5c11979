#include "engine/plan.h"

#include "base/host.h"

#include <math.h>

#define RUNTIME_BYTES (16 * MIB)
#define DEVICE_RUNTIME_BYTES (512 * MIB) // the driver's, on the host
#define DEVICE_MARGIN (512 * MIB)
#define HUGE_PAGE_SLACK (4 * MIB) // the CPU's weights and its rows each end inside a huge page
// Kernels' work space that does not grow with the model, for estimates.
#define CPU_KERNEL_BYTES (10 * MIB)
#define DEVICE_KERNEL_BYTES (256 * MIB)

enum {
    REQUESTS_SHARE = 16, // of the limit
    // Of the host memory that is left beside a model:
    INDEX_SHARE = 100,
    STAGING_SHARE = 16,
    REPLY_LOG_SHARE = 64,
    STAGED_PAGES_MAX = 64,

    TOKENIZER_BYTES_PER_TOKEN = 192,
    SHARE_SEARCH_STEPS = 24,
    // For estimates:
    REPACKING_SHARE = 33,       // repacked weights are at most 3% larger
    ROW_FLOATS_PER_HIDDEN = 24, // all the activations of one row
};

static size_t subtract(size_t from, size_t amount) {
    return from - MIN(from, amount);
}

static size_t clamp(size_t value, size_t lowest, size_t highest) {
    return MIN(MAX(value, lowest), highest);
}

ProcessPlan plan_process(MemoryLimits limits, bool on_device) {
    ProcessPlan plan = {.limit = limits.host_bytes ? limits.host_bytes : host_memory_bytes() / 10 * 7,
                        .runtime = RUNTIME_BYTES + (on_device ? DEVICE_RUNTIME_BYTES : 0)};
    plan.requests = clamp(plan.limit / REQUESTS_SHARE, 12 * MIB, 2 * GIB);
    plan.models = subtract(plan.limit, plan.runtime + plan.requests);
    return plan;
}

DeviceFacts plan_device_facts(const Backend *backend) {
    return (DeviceFacts){backend->is_device, backend->table->memory(backend).available, backend->preferred_rows};
}

bool plan_probe_device(const BackendOptions *options, DeviceFacts *facts, Error *error) {
    Backend *backend = backend_open(options, error);
    if (!backend) return false;
    *facts = plan_device_facts(backend);
    backend->table->destroy(backend);
    return true;
}

size_t plan_device_limit(MemoryLimits limits, size_t available) {
    return limits.device_bytes ? limits.device_bytes : subtract(available, DEVICE_MARGIN);
}

// A drafter's own host tables count with its weights, unless those are on a device.
static size_t drafter_bytes(const ModelInfo *info, bool on_device) {
    return info->drafter.weight_bytes + (on_device ? 0 : info->drafter.host_bytes);
}

static size_t host_table_bytes(const ModelInfo *info, bool on_device) {
    return MIB + (size_t)info->vocabulary * TOKENIZER_BYTES_PER_TOKEN + (on_device ? info->drafter.host_bytes : 0);
}

ModelSizes plan_estimate(const ModelInfo *info, DeviceFacts device, int max_rows, int max_draws) {
    size_t floats = (size_t)max_rows * (size_t)info->hidden_size * ROW_FLOATS_PER_HIDDEN +
                    (size_t)max_draws * (size_t)info->vocabulary;
    return (ModelSizes){
        .is_estimate = true,
        .on_device = device.is_device,
        .weights = info->weight_bytes,
        .drafter = drafter_bytes(info, device.is_device),
        .scratch = floats * sizeof(float) + info->weight_bytes / REPACKING_SHARE +
                   (device.is_device ? DEVICE_KERNEL_BYTES : CPU_KERNEL_BYTES + HUGE_PAGE_SLACK),
        .page_bytes = (info->kv_bytes_per_token + info->drafter.kv_bytes_per_token) * PAGE_TOKENS,
        .state_bytes = info->state_bytes,
        .tokenizer = host_table_bytes(info, device.is_device),
        .device_available = device.available,
    };
}

ModelSizes plan_measure(const ModelInfo *info, const Backend *backend) {
    BackendMemory used = backend->table->memory(backend);
    return (ModelSizes){
        .on_device = backend->is_device,
        .weights = used.weights - MIN(used.weights, info->drafter.weight_bytes),
        .drafter = drafter_bytes(info, backend->is_device),
        .scratch = used.scratch + (backend->is_device ? 0 : HUGE_PAGE_SLACK),
        .page_bytes = backend->table->slab_bytes(backend, SLAB_PAGE),
        .state_bytes = info->delta_layers ? backend->table->slab_bytes(backend, SLAB_STATE) : 0,
        .tokenizer = host_table_bytes(info, backend->is_device),
        .device_available = used.available + used.weights + used.scratch,
    };
}

static size_t model_bytes(const ModelSizes *sizes) {
    return sizes->weights + sizes->drafter + sizes->scratch;
}

// Resuming needs the snapshot and its copy at once, each with the page that it lies in.
static size_t resuming_bytes(const ModelSizes *sizes) {
    return 2 * sizes->state_bytes + sizes->page_bytes;
}

static size_t staging_bytes(const ModelSizes *sizes, size_t host_left) {
    size_t snapshot = sizes->state_bytes + sizes->page_bytes;
    return clamp(host_left / STAGING_SHARE, snapshot, snapshot + STAGED_PAGES_MAX * sizes->page_bytes);
}

static size_t shared(size_t bytes, MemoryLimits limits) {
    return limits.share > 0 ? (size_t)((double)bytes * limits.share) : bytes;
}

static size_t host_fixed_bytes(const MemoryPlan *plan) {
    return plan->sizes.tokenizer + plan->cache_index + plan->staging + plan->reply_log;
}

static MemoryPlan divide(const ModelSizes *sizes, bool has_disk, MemoryLimits limits) {
    MemoryPlan plan = {.sizes = *sizes, .process = plan_process(limits, sizes->on_device)};
    size_t left = subtract(shared(plan.process.models, limits), sizes->on_device ? 0 : model_bytes(sizes));
    plan.cache_index = clamp(left / INDEX_SHARE, MIB, 128 * MIB);
    plan.staging = has_disk ? staging_bytes(sizes, left) : 0;
    plan.reply_log = clamp(left / REPLY_LOG_SHARE, MIB, 64 * MIB);
    left = subtract(left, host_fixed_bytes(&plan));
    if (sizes->on_device) {
        size_t device = shared(plan_device_limit(limits, sizes->device_available), limits);
        plan.ram_cache = left;
        plan.slabs = subtract(MIN(device, sizes->device_available), model_bytes(sizes));
    } else {
        plan.slabs = left;
    }
    size_t pages = subtract(plan.slabs, resuming_bytes(sizes)) / sizes->page_bytes;
    plan.longest_context = (int)MIN(pages * PAGE_TOKENS, INT32_MAX);
    return plan;
}

static bool check_host_beside_device(const MemoryPlan *plan, MemoryLimits limits, Error *error) {
    size_t own = plan->process.runtime + plan->process.requests, needed = host_fixed_bytes(plan);
    size_t given = shared(plan->process.models, limits);
    if (needed <= given) return true;
    return FAIL(error, STATUS_NO_MEMORY,
                "the model needs %zu MiB on the host, but a limit of %zu MiB leaves it %zu MiB beside %zu MiB for the "
                "driver and requests. Raise --memory.",
                CEIL_DIV(needed, MIB), plan->process.limit / MIB, given / MIB, own / MIB);
}

bool plan_memory(const ModelSizes *sizes, bool has_disk, MemoryLimits limits, int context, MemoryPlan *plan,
                 Error *error) {
    *plan = divide(sizes, has_disk, limits);
    if (context <= plan->longest_context) return !sizes->on_device || check_host_beside_device(plan, limits, error);
    size_t cache = resuming_bytes(sizes) + CEIL_DIV((size_t)context, PAGE_TOKENS) * sizes->page_bytes;
    size_t limit = plan->process.limit, rest = sizes->scratch;
    if (sizes->on_device) {
        limit = MIN(shared(plan_device_limit(limits, sizes->device_available), limits), sizes->device_available);
    } else {
        rest += host_fixed_bytes(plan) + plan->process.runtime + plan->process.requests;
        limit -= plan->process.models - shared(plan->process.models, limits);
    }
    size_t weights = sizes->weights + sizes->drafter;
    return FAIL(error, STATUS_NO_MEMORY,
                "the model needs at least %zu MiB (weights %zu, a context of %d tokens %zu, the rest %zu), but may use "
                "%zu MiB%s, enough for %d tokens. Raise %s%s.",
                CEIL_DIV(weights + cache + rest, MIB), CEIL_DIV(weights, MIB), context, CEIL_DIV(cache, MIB),
                CEIL_DIV(rest, MIB), limit / MIB, limits.share > 0 && limits.share < 1 ? " beside other models" : "",
                plan->longest_context, sizes->on_device ? "--device-memory" : "--memory",
                plan->longest_context ? ", or lower --context" : "");
}

bool plan_may_fit(const ModelSizes *estimate, bool has_disk, MemoryLimits limits, int context, Error *error) {
    ModelSizes least = *estimate;
    least.scratch = 0;
    MemoryPlan plan;
    // The whole estimate gives the more useful numbers.
    return plan_memory(&least, has_disk, limits, context, &plan, error) ||
           plan_memory(estimate, has_disk, limits, context, &plan, error);
}

double plan_least_share(const ModelSizes *sizes, bool has_disk, MemoryLimits limits, int context) {
    MemoryPlan plan;
    Error ignored;
    limits.host_bytes = plan_process(limits, sizes->on_device).limit; // so that the machine is asked once
    limits.share = 1;
    if (!plan_memory(sizes, has_disk, limits, context, &plan, &ignored)) return INFINITY;
    double too_small = 0, enough = 1;
    for (int i = 0; i < SHARE_SEARCH_STEPS; i++) {
        limits.share = (too_small + enough) / 2;
        *(plan_memory(sizes, has_disk, limits, context, &plan, &ignored) ? &enough : &too_small) = limits.share;
    }
    return enough;
}
