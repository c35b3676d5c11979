#include "engine/placement/memory_plan.h"

#include "base/os/host.h"

#include <math.h>

#define RUNTIME_BYTES (16 * MIB)
#define DEVICE_RUNTIME_BYTES (512 * MIB) // the driver's, on the host, for each GPU
#define DEVICE_MARGIN (512 * MIB)

enum {
    REQUESTS_SHARE = 16, // of the limit
    REQUESTS_SHARE_WITH_GPU = 64,
    // Of the host memory that is left beside a model:
    INDEX_SHARE = 100,
    STAGING_SHARE = 16,
    REPLY_LOG_SHARE = 64,
    STAGED_PAGES_MAX = 64,

    SPARE_SHARE = 6, // of the slabs' room
    SHARE_SEARCH_STEPS = 24,
};

static size_t subtract(size_t from, size_t amount) {
    return from - MIN(from, amount);
}

static size_t clamp(size_t value, size_t lowest, size_t highest) {
    return MIN(MAX(value, lowest), highest);
}

static size_t host_limit(MemoryLimits limits) {
    return limits.host_bytes ? limits.host_bytes : host_memory_bytes() / 10 * 7;
}

MemoryLimits plan_settle_limits(MemoryLimits limits, const DeviceFacts *first) {
    limits.covers_gpu |= first->shares_host_memory;
    if (!limits.host_bytes && first->shares_host_memory) limits.host_bytes = MAX(first->available_at_start, 1);
    limits.host_bytes = host_limit(limits);
    return limits;
}

ProcessPlan plan_process(MemoryLimits limits, bool on_device) {
    ProcessPlan plan = {.limit = host_limit(limits), .runtime = RUNTIME_BYTES + (on_device ? DEVICE_RUNTIME_BYTES : 0)};
    // Where the limit covers the GPU too, most of it is weights, and all that requests are given is taken from the
    // context.
    size_t most = limits.covers_gpu ? clamp(plan.limit / REQUESTS_SHARE_WITH_GPU, 384 * MIB, 2 * GIB) : 2 * GIB;
    plan.requests = clamp(plan.limit / REQUESTS_SHARE, 12 * MIB, most);
    plan.models = subtract(plan.limit, plan.runtime + plan.requests);
    return plan;
}

size_t plan_device_limit(MemoryLimits limits, const DeviceFacts *device) {
    size_t limit = limits.device_bytes ? limits.device_bytes : subtract(device->available_at_start, DEVICE_MARGIN);
    return device->shares_host_memory ? MIN(limit, plan_process(plan_settle_limits(limits, device), true).models)
                                      : limit;
}

static size_t shared(size_t bytes, MemoryLimits limits) {
    return limits.share > 0 ? (size_t)((double)bytes * limits.share) : bytes;
}

size_t plan_host_share(MemoryLimits limits) {
    return shared(plan_process(limits, false).models, limits);
}

// What a model has in one memory: the host's or a GPU's. A GPU that shares the host's memory counts in both.
typedef struct {
    const DeviceFacts *device; // NULL for the host
    size_t limit;              // for this model
    size_t weights, rest;
    double slab_share;
} Domain;

static Domain domain_of(const ModelSizes *sizes, const DeviceFacts *device, size_t limit) {
    Domain domain = {.device = device, .limit = limit};
    for (const PartSizes *part = sizes->parts; part < sizes->parts + sizes->part_count; part++) {
        if (device ? strcmp(part->device.name, device->name) != 0 : device_has_own_memory(&part->device)) continue;
        domain.weights += part->weights + part->drafter + part->scorer + part->tower + part->expert_cache;
        domain.rest += part->scratch;
        domain.slab_share = fmin(domain.slab_share + part_slab_share(sizes, part), 1);
    }
    return domain;
}

static size_t room_of(const Domain *domain) {
    return subtract(domain->limit, domain->weights + domain->rest);
}

// The most that the slabs may take over all parts, as far as this memory goes.
static size_t slab_limit(const Domain *domain) {
    if (domain->slab_share > 0) return (size_t)((double)room_of(domain) / domain->slab_share);
    return domain->weights + domain->rest <= domain->limit ? SIZE_MAX : 0;
}

static size_t staging_bytes(const ModelSizes *sizes, size_t host_left) {
    size_t snapshot = sizes->state_bytes + sizes->page_bytes + sizes->window_bytes;
    return clamp(host_left / STAGING_SHARE, snapshot, snapshot + STAGED_PAGES_MAX * sizes->page_bytes);
}

// Begins the plan with what is on the host, but for the caches.
static Domain divide_host(const ModelSizes *sizes, bool has_disk, MemoryLimits limits, MemoryPlan *plan) {
    *plan = (MemoryPlan){.sizes = *sizes,
                         .process =
                             plan_process(plan_settle_limits(limits, &sizes->parts[0].device), sizes->gpu_count > 0)};
    Domain host = domain_of(sizes, NULL, shared(plan->process.models, limits));
    host.weights += sizes->for_devices;
    host.rest += sizes->images;
    host.rest += (size_t)MAX(sizes->gpu_count - 1, 0) * DEVICE_RUNTIME_BYTES;
    size_t left = room_of(&host);
    plan->cache_index = clamp(left / INDEX_SHARE, MIB, 128 * MIB);
    plan->staging = has_disk ? staging_bytes(sizes, left) : 0;
    plan->reply_log = clamp(left / REPLY_LOG_SHARE, MIB, 64 * MIB);
    if (sizes->encoder.rows) plan->cache_index = plan->staging = plan->reply_log = 0;
    host.rest += sizes->tokenizer + plan->cache_index + plan->staging + plan->reply_log;
    return host;
}

// An encoder takes the rows that it has use for, as far as they fit, and leaves the rest of its share alone.
static void give_rows(MemoryPlan *plan) {
    ModelSizes *sizes = &plan->sizes;
    sizes->encoder.rows = MIN(sizes->encoder.rows, plan->longest_context);
    sizes->scratch = sizes->parts[0].scratch += CEIL_DIV((size_t)sizes->encoder.rows, PAGE_TOKENS) * sizes->page_bytes;
    plan->longest_context = MIN(sizes->encoder.context, plan->longest_context);
    plan->slabs = plan->ram_cache = 0;
}

// Returns the memory that sets the limit on the slabs.
static Domain divide(const ModelSizes *sizes, bool has_disk, MemoryLimits limits, MemoryPlan *plan) {
    Domain host = divide_host(sizes, has_disk, limits, plan), tightest = host;
    for (const PartSizes *part = sizes->parts; part < sizes->parts + sizes->part_count; part++) {
        size_t limit = part->device.is_device ? plan_device_limit(limits, &part->device) : plan->process.limit;
        plan->part_limits[part - sizes->parts] = limit;
        if (!part->device.is_device) continue;
        Domain domain = domain_of(sizes, &part->device, MIN(shared(limit, limits), part->device.available));
        if (part->device.shares_host_memory && domain.limit >= host.limit) continue;
        if (slab_limit(&domain) <= slab_limit(&tightest)) tightest = domain;
    }
    plan->slabs = slab_limit(&tightest);
    if (device_has_own_memory(&sizes->parts[0].device))
        plan->ram_cache = subtract(room_of(&host), (size_t)ceil((double)plan->slabs * host.slab_share));
    plan->longest_context = sizes_longest_context(sizes, plan->slabs);
    if (sizes->encoder.rows) give_rows(plan);
    return tightest;
}

size_t plan_part_slabs(const MemoryPlan *plan, int part) {
    return (size_t)((double)plan->slabs * part_slab_share(&plan->sizes, &plan->sizes.parts[part]));
}

bool plan_can_spare(const ModelSizes *sizes, bool has_disk, MemoryLimits limits, int context, size_t bytes) {
    MemoryPlan plan;
    divide(sizes, has_disk, limits, &plan);
    return bytes <= plan.slabs / SPARE_SHARE && sizes_longest_context(sizes, plan.slabs - bytes) >= context;
}

bool plan_host_fits(const ModelSizes *sizes, bool has_disk, MemoryLimits limits, int context) {
    MemoryPlan plan;
    Domain host = divide_host(sizes, has_disk, limits, &plan);
    return sizes_of_sequence(sizes, context) <= slab_limit(&host);
}

static bool refuse(const MemoryPlan *plan, Domain domain, MemoryLimits limits, int context, Error *error) {
    const ModelSizes *sizes = &plan->sizes;
    size_t own = plan->process.runtime + plan->process.requests;
    if (domain.slab_share == 0 && !domain.device)
        return FAIL(error, STATUS_NO_MEMORY,
                    "the model needs %zu MiB on the host, but a limit of %zu MiB leaves it %zu MiB beside %zu MiB for "
                    "the driver and requests. Raise --memory.",
                    CEIL_DIV(domain.weights + domain.rest, MIB), plan->process.limit / MIB, domain.limit / MIB,
                    own / MIB);
    if (!domain.device) {
        domain.rest += own;
        domain.limit += plan->process.limit - plan->process.models;
    }
    size_t cache = (size_t)(domain.slab_share * (double)sizes_of_sequence(sizes, context));
    const char *place = domain.device ? domain.device->name : "the host";
    return FAIL(error, STATUS_NO_MEMORY,
                "the model needs at least %zu MiB%s%s (weights %zu, a context of %d tokens %zu, the rest %zu), but may "
                "use %zu MiB%s, enough for %d tokens. Raise %s%s%s.",
                CEIL_DIV(domain.weights + cache + domain.rest, MIB), sizes->gpu_count ? " on " : "",
                sizes->gpu_count ? place : "", CEIL_DIV(domain.weights, MIB), context, CEIL_DIV(cache, MIB),
                CEIL_DIV(domain.rest, MIB), domain.limit / MIB,
                limits.share > 0 && limits.share < 1 ? " beside other models" : "", plan->longest_context,
                domain.device ? "--device-memory" : "--memory", plan->longest_context ? ", or lower --context" : "",
                domain.device ? ", or leave more to the CPU with --device auto or --gpu-layers" : "");
}

bool plan_memory(const ModelSizes *sizes, bool has_disk, MemoryLimits limits, int context, MemoryPlan *plan,
                 Error *error) {
    Domain tightest = divide(sizes, has_disk, limits, plan);
    if (sizes->encoder.on_cpu.weights && plan->longest_context < sizes->encoder.context) {
        ModelSizes moved = sizes_with_encoder_on_cpu(sizes);
        MemoryPlan on_cpu;
        Domain host = divide(&moved, has_disk, limits, &on_cpu);
        if (on_cpu.longest_context > plan->longest_context) *plan = on_cpu, tightest = host;
    }
    return context <= plan->longest_context || refuse(plan, tightest, limits, context, error);
}

bool plan_may_fit(const ModelSizes *estimate, bool has_disk, MemoryLimits limits, int context, Error *error) {
    ModelSizes least = *estimate;
    for (int i = 0; i < least.part_count; i++) least.parts[i].scratch = 0;
    MemoryPlan plan;
    // The whole estimate gives the more useful numbers.
    return plan_memory(&least, has_disk, limits, context, &plan, error) ||
           plan_memory(estimate, has_disk, limits, context, &plan, error);
}

double plan_least_share(const ModelSizes *sizes, bool has_disk, MemoryLimits limits, int context) {
    MemoryPlan plan;
    Error ignored;
    limits = plan_settle_limits(limits, &sizes->parts[0].device); // so that the machine is asked once
    limits.share = 1;
    if (!plan_memory(sizes, has_disk, limits, context, &plan, &ignored)) return INFINITY;
    double too_small = 0, enough = 1;
    for (int i = 0; i < SHARE_SEARCH_STEPS; i++) {
        limits.share = (too_small + enough) / 2;
        *(plan_memory(sizes, has_disk, limits, context, &plan, &ignored) ? &enough : &too_small) = limits.share;
    }
    return enough;
}
