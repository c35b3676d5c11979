#include "engine/plan.h"

#include "base/host.h"

#define RUNTIME_BYTES (24 * MIB)
#define DEVICE_RUNTIME_BYTES (512 * MIB) // the driver's, on the host
#define DEVICE_MARGIN (512 * MIB)

// Of the host memory that is left for the cache, the parts that go to its index and to its disk queue.
enum { INDEX_SHARE = 100, STAGING_SHARE = 16, STAGED_PAGES_MAX = 64 };

static size_t subtract(size_t from, size_t amount) {
    return from - MIN(from, amount);
}

static size_t staging_bytes(const MemoryPlan *plan, size_t host_left) {
    size_t snapshot = plan->state_bytes + plan->page_bytes;
    return MAX(snapshot, MIN(snapshot + STAGED_PAGES_MAX * plan->page_bytes, host_left / STAGING_SHARE));
}

bool plan_memory(const Backend *backend, bool has_state, bool has_disk, MemoryLimits limits, int context,
                 MemoryPlan *plan, Error *error) {
    BackendMemory used = backend->table->memory(backend);
    *plan = (MemoryPlan){
        .on_device = backend->is_device,
        .weights = used.weights,
        .scratch = used.scratch,
        .page_bytes = backend->table->slab_bytes(backend, SLAB_PAGE),
        .state_bytes = has_state ? backend->table->slab_bytes(backend, SLAB_STATE) : 0,
        .runtime = RUNTIME_BYTES + (backend->is_device ? DEVICE_RUNTIME_BYTES : 0),
        .host_limit = limits.host_bytes ? limits.host_bytes : host_memory_bytes() / 10 * 7,
    };
    size_t model = plan->weights + plan->scratch;
    size_t left = subtract(plan->host_limit, plan->runtime + (plan->on_device ? 0 : model));
    plan->cache_index = MIN(MAX(left / INDEX_SHARE, MIB), 128 * MIB);
    plan->staging = has_disk ? staging_bytes(plan, left) : 0;
    left = subtract(left, plan->cache_index + plan->staging);
    if (plan->on_device) {
        plan->ram_cache = left;
        plan->slabs = limits.device_bytes ? MIN(subtract(limits.device_bytes, model), used.available)
                                          : subtract(used.available, DEVICE_MARGIN);
    } else {
        plan->slabs = left;
    }

    // Resuming needs the snapshot and its copy at once, each with the page that it lies in.
    size_t resuming = 2 * plan->state_bytes + plan->page_bytes;
    size_t pages = subtract(plan->slabs, resuming) / plan->page_bytes;
    plan->longest_context = (int)MIN(pages * PAGE_TOKENS, INT32_MAX);
    if (context <= plan->longest_context) return true;
    size_t needed = resuming + CEIL_DIV((size_t)context, PAGE_TOKENS) * plan->page_bytes;
    return FAIL(error, STATUS_NO_MEMORY,
                "a context of %d tokens needs %zu MiB, but %zu MiB are left beside the model's %zu MiB, enough for %d "
                "tokens. Raise %s, or lower --context.",
                context, CEIL_DIV(needed, MIB), plan->slabs / MIB, model / MIB, plan->longest_context,
                plan->on_device ? "--device-memory" : "--memory");
}
