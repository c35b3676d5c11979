#include "engine/placement/placement_search.h"

#include <math.h>

#define CPU_STAGING_BYTES (16 * MIB)

enum {
    USEFUL_CONTEXT = 32768,
    CONTEXT_SHARE = 4,      // a useful context takes no more than this share of the first device
    SPARE_STATES = 4,       // for snapshots and other requests, beside a useful context
    STEADY_BITS = 5,        // that are kept of a GPU's free memory, so that small changes in it move no layer
    CACHED_LAYERS = 4,      // whose experts a GPU's cache must hold for prefill to run at full speed
    DISK_CACHED_LAYERS = 2, // the least on a GPU that reads them from disk
    CACHED_EXPERTS = 2,     // the least on the CPU
};

typedef struct {
    const PlaceProblem *problem;
    Devices devices;
    int gpu_count;  // the devices before a last CPU. Tests put CPUs in their place
    bool has_cpu;   // after those
    int cpu_layers; // that the options leave to it
    bool is_fixed;  // the options say how many layers the GPUs have
    int context;
    Pace pace;
    Placement placement;
} Search;

static int layer_count(const Search *search) {
    return search->problem->info->layers;
}

static int last_cut(const Search *search) {
    return search->problem->info->last_cut;
}

static ModelSizes estimate(const Search *search) {
    const PlaceProblem *problem = search->problem;
    ModelLimits limits = problem->steps[search->pace];
    limits.placement = search->placement;
    ModelSizes sizes = sizes_estimate(problem->info, &search->devices, &limits);
    sizes.spare_states = problem->context ? 0 : SPARE_STATES;
    sizes.gpu_count = 0;
    for (int i = 0; i < problem->devices.count; i++) sizes.gpu_count += problem->devices.items[i].is_device;
    return sizes;
}

static size_t room_on(const Search *search, const DeviceFacts *device) {
    MemoryLimits limits = search->problem->limits;
    if (!device->is_device) return plan_process(limits, false).models;
    return MIN(plan_device_limit(limits, device), device->available_at_start);
}

static size_t steady_room_on(const Search *search, int part) {
    DeviceFacts device = search->devices.items[part];
    device.available_at_start -= device.held_back;
    size_t room = room_on(search, &device), unit = 1;
    if (room == search->problem->limits.device_bytes) return room;
    while (room / unit >> STEADY_BITS) unit *= 2;
    return room / unit * unit;
}

// A part on the CPU always passes here. All such parts share the host's memory, so host_fits judges them together.
static bool part_fits(const Search *search, int part, size_t room) {
    ModelSizes sizes = estimate(search);
    const PartSizes *own = &sizes.parts[part];
    double slabs = part_slab_share(&sizes, own) * (double)sizes_of_sequence(&sizes, search->context);
    return !own->device.is_device || part_fixed_bytes(own) + (size_t)ceil(slabs) <= room;
}

static bool host_fits(Search *search) {
    ModelSizes sizes = estimate(search);
    return plan_host_fits(&sizes, search->problem->has_disk, search->problem->limits, search->context);
}

// Gives each GPU in turn as many layers as it has room for. Returns how many are left.
static int fill_gpus(Search *search) {
    int *first_layers = search->placement.first_layers, end = layer_count(search);
    memset(first_layers, 0, sizeof search->placement.first_layers);
    for (int part = 0; part < search->gpu_count; part++) {
        int lowest = search->cpu_layers;
        for (int highest = end; lowest < highest;) {
            first_layers[part] = (lowest + highest) / 2;
            if (part_fits(search, part, steady_room_on(search, part)))
                highest = first_layers[part];
            else
                lowest = first_layers[part] + 1;
        }
        end = first_layers[part] = lowest <= last_cut(search) ? lowest : end;
    }
    return end;
}

static bool has_proportions(const Search *search) {
    return search->devices.items[0].proportion != NO_PROPORTION;
}

static void divide_in_proportion(Search *search) {
    int whole = 0;
    for (int i = 0; i < search->devices.count; i++) whole += search->devices.items[i].proportion;
    for (int i = 0, rest = whole; i < search->devices.count; i++) {
        rest -= search->devices.items[i].proportion;
        search->placement.first_layers[i] = MIN((layer_count(search) * rest + whole / 2) / whole, last_cut(search));
    }
}

// Whether the GPUs have room for all the layers that are not the CPU's anyway.
static bool gpus_hold(Search *search) {
    if (!has_proportions(search))
        return fill_gpus(search) == search->cpu_layers && search->placement.first_layers[0] <= last_cut(search);
    for (int part = 0; part < search->gpu_count; part++)
        if (!part_fits(search, part, steady_room_on(search, part))) return false;
    return true;
}

// Sets the largest cache, of at least the one there is, with which `fits` holds.
static void grow_cache(Search *search, bool (*fits)(Search *search)) {
    size_t *cache = &search->placement.expert_cache_bytes;
    size_t enough = *cache, too_much = search->problem->info->experts.bytes + enough + 1;
    while (too_much - enough > 64 * KIB) {
        *cache = enough + (too_much - enough) / 2;
        *(fits(search) ? &enough : &too_much) = *cache;
    }
    *cache = enough;
    fits(search);
}

// The experts that the CPU computes stay on the disk if RAM has no room for them.
static void stream_from_disk(Search *search) {
    const ModelInfo *info = search->problem->info;
    Placement *placement = &search->placement;
    if (info->experts.are_converted || placement->streamed_layers || host_fits(search)) return;
    size_t least_cache = CPU_STAGING_BYTES + CACHED_EXPERTS * info->experts.largest_bytes, bytes = 0;
    int layer = 0;
    for (; layer < info->layers && !search->devices.items[placement_moe_part(placement, layer)].is_device; layer++)
        bytes += info->each_layer[layer].expert_bytes;
    if (bytes <= least_cache) return;
    placement->streamed_layers = layer;
    placement->expert_cache_bytes = least_cache;
    if (!search->devices.items[0].is_device) search->pace = PACE_DISK;
    grow_cache(search, host_fits);
}

// A GPU that shares the host's memory may have room for a placement that the two together have not.
static bool shared_memory_holds(const Search *search) {
    if (!search->devices.items[0].shares_host_memory) return true;
    Search trial = *search;
    stream_from_disk(&trial);
    return host_fits(&trial);
}

// Each of these keeps its placement in the search only if it succeeds.

static bool try_first_device(Search *search) {
    return !has_proportions(search) && !search->cpu_layers &&
           part_fits(search, 0, room_on(search, search->devices.items)) && shared_memory_holds(search);
}

// The longer the context that each GPU leaves room for, the more evenly they are filled.
static bool try_gpus(Search *search) {
    Search trial = *search;
    for (trial.context = search->problem->context ? search->context : search->problem->info->context;
         !gpus_hold(&trial) || !shared_memory_holds(&trial); trial.context = MAX(trial.context / 2, search->context))
        if (trial.context == search->context) return false;
    search->placement = trial.placement;
    return true;
}

// All layers stream through one large cache, but for those that RAM has no room for. Streaming from RAM saves
// nothing on a GPU that shares it.
static bool try_streaming(Search *search, bool needs_full_speed) {
    const ModelInfo *info = search->problem->info;
    if (search->pace != PACE_GPU || search->devices.items[0].shares_host_memory) return false;
    Search trial = *search;
    Placement *placement = &trial.placement;
    for (placement->streamed_layers = info->layers; !host_fits(&trial);)
        if (--placement->streamed_layers == 0) return false;
    size_t layer_bytes = info->experts.bytes / (size_t)info->experts.layers;
    placement->expert_cache_bytes = needs_full_speed ? MIN(CACHED_LAYERS, info->layers / 2) * layer_bytes : 0;
    if (!gpus_hold(&trial)) return false;
    grow_cache(&trial, gpus_hold);
    *search = trial;
    return true;
}

static bool gpus_and_host_hold(Search *search) {
    return gpus_hold(search) && host_fits(search);
}

// The GPU needs all of a layer's experts at once. The least cache has room for that even if repacking pads them.
static bool try_streaming_from_disk(Search *search) {
    const ModelInfo *info = search->problem->info;
    if (search->pace != PACE_GPU || search->gpu_count != 1 || !device_streams_from_disk(search->devices.items) ||
        info->experts.are_converted)
        return false;
    Search trial = *search;
    size_t layer_bytes = 0;
    for (int i = 0; i < info->layers; i++) layer_bytes = MAX(layer_bytes, info->each_layer[i].expert_bytes);
    trial.placement.streamed_layers = info->layers;
    trial.placement.expert_cache_bytes = CPU_STAGING_BYTES + DISK_CACHED_LAYERS * layer_bytes;
    if (!gpus_and_host_hold(&trial)) return false;
    grow_cache(&trial, gpus_and_host_hold);
    *search = trial;
    return true;
}

static bool try_cpu_experts(Search *search) {
    Search trial = *search;
    do {
        if (++trial.placement.offloaded_layers > layer_count(search)) return false;
    } while (!gpus_hold(&trial) || !shared_memory_holds(&trial));
    *search = trial;
    return true;
}

static bool try_moving_experts(Search *search) {
    const PlaceOptions *options = &search->problem->options;
    if (!search->problem->info->experts.layers || options->cpu_experts) return false;
    bool may_use_cpu = search->has_cpu && options->experts != EXPERTS_STREAM;
    return (options->experts != EXPERTS_CPU &&
            (try_streaming(search, may_use_cpu) || try_streaming_from_disk(search))) ||
           (may_use_cpu && try_cpu_experts(search));
}

static bool first_gpu_holds(Search *search) {
    return part_fits(search, 0, room_on(search, search->devices.items));
}

// Sets the least share of the matrices that must stay in RAM, up to `most`.
static bool spill_enough(Search *search, int most) {
    int *share = &search->placement.spilled_share, too_little = -1, enough = *share = most;
    if (!first_gpu_holds(search)) return false;
    while (enough - too_little > 1) {
        *share = (too_little + enough) / 2;
        *(first_gpu_holds(search) ? &enough : &too_little) = *share;
    }
    *share = enough;
    return first_gpu_holds(search) && host_fits(search);
}

// Experts leave the GPU before any other matrix does, since a step reads few of them.
static bool try_spilling_at(Search *search, Pace pace, int cached_layers) {
    const ModelInfo *info = search->problem->info;
    Search trial = *search;
    Placement *placement = &trial.placement;
    trial.pace = pace;
    placement->is_int8 = placement->spills_tables = true;
    placement->cpu_helps =
        search->has_cpu && (search->problem->options.experts != EXPERTS_STREAM || !info->experts.layers);
    if (info->experts.layers) {
        for (placement->streamed_layers = info->layers; !host_fits(&trial);)
            if (--placement->streamed_layers == 0) return false;
        placement->expert_cache_bytes = (size_t)cached_layers * (info->experts.bytes / (size_t)info->experts.layers);
    }
    if (!spill_enough(&trial, search->has_cpu ? WHOLE_SHARE : 0)) return false;
    if (info->experts.layers) grow_cache(&trial, first_gpu_holds);
    // Where it is enough to move the tables, no weights cross the link in a large step.
    if (!placement->spilled_share && !placement->streamed_layers && pace == PACE_LINK) trial.pace = PACE_GPU;
    *search = trial;
    return true;
}

// Every layer stays on the one GPU, with its KV, and what the GPU has no room for is multiplied from RAM. So no share
// changes a bit. Smaller steps take less scratch, and are the last thing to be given up.
static bool try_spilling(Search *search) {
    const PlaceProblem *problem = search->problem;
    const PlaceOptions *options = &problem->options;
    const DeviceFacts *gpu = search->devices.items;
    bool moves_experts = problem->info->experts.layers && (options->cpu_experts || options->experts == EXPERTS_CPU);
    if (search->gpu_count != 1 || !gpu->has_int8 || gpu->shares_host_memory || search->is_fixed || moves_experts ||
        options->arithmetic == ARITHMETIC_F16 || options->arithmetic == ARITHMETIC_FP8 ||
        !(problem->info->spillable_bytes + problem->info->table_bytes))
        return false;
    int cached_layers = MIN(CACHED_LAYERS, problem->info->layers / 2);
    return try_spilling_at(search, PACE_LINK, cached_layers) || try_spilling_at(search, PACE_GPU, cached_layers) ||
           try_spilling_at(search, PACE_GPU, 0) || try_spilling_at(search, PACE_CPU, 0);
}

static bool try_cpu_layers(Search *search) {
    const PlaceOptions *options = &search->problem->options;
    Search trial = *search;
    trial.pace = PACE_CPU;
    if (search->problem->info->experts.layers && !options->cpu_experts && options->experts != EXPERTS_STREAM)
        trial.placement.offloaded_layers = layer_count(search);
    fill_gpus(&trial);
    if (trial.placement.first_layers[0] > last_cut(search)) return false;
    *search = trial;
    return true;
}

// Puts on the GPUs more layers than they have room for, so that the plan's refusal can say how much is missing.
static void overfill_gpus(Search *search) {
    if (has_proportions(search)) return;
    int *first_layers = search->placement.first_layers;
    fill_gpus(search);
    for (int part = 0; part < search->gpu_count; part++) first_layers[part] = MIN(first_layers[part], last_cut(search));
    first_layers[search->gpu_count - 1] = search->cpu_layers;
}

static Search begin_search(const PlaceProblem *problem, int first_device, int context) {
    Search search = {.problem = problem, .context = context};
    Devices *devices = &search.devices;
    for (int i = first_device; i < problem->devices.count; i++)
        devices->items[devices->count++] = problem->devices.items[i];
    search.has_cpu = devices->count > 1 && !devices->items[devices->count - 1].is_device;
    search.gpu_count = devices->count - search.has_cpu;
    search.is_fixed = has_proportions(&search) || problem->options.gpu_layers;
    if (has_proportions(&search)) divide_in_proportion(&search);
    search.pace = devices->items[0].is_device ? PACE_GPU : PACE_CPU;
    Arithmetic arithmetic = problem->options.arithmetic;
    search.placement.is_int8 =
        devices->items[0].has_int8 &&
        (arithmetic == ARITHMETIC_AUTO ? devices->items[0].prefers_int8 : arithmetic == ARITHMETIC_INT8);
    search.placement.is_fp8 = devices->items[0].has_fp8 && arithmetic == ARITHMETIC_FP8;
    if (!search.has_cpu) return search;

    int layers = layer_count(&search), gpu_layers = problem->options.gpu_layers;
    search.cpu_layers = gpu_layers ? MIN(layers - MIN(gpu_layers, layers), last_cut(&search))
                                   : search.placement.first_layers[search.gpu_count - 1];
    if (search.cpu_layers) search.pace = PACE_CPU;
    search.placement.offload_part = search.gpu_count;
    if (problem->info->experts.layers) search.placement.offloaded_layers = MIN(problem->options.cpu_experts, layers);
    return search;
}

static Search search_for(const PlaceProblem *problem, int context) {
    for (int first_device = 0;; first_device++) {
        Search search = begin_search(problem, first_device, context);
        if (!try_first_device(&search) && !try_gpus(&search) && !try_spilling(&search) &&
            !try_moving_experts(&search)) {
            // Where the GPU may use all the memory that it shares, a layer takes as much of it on the CPU.
            bool cpu_saves_nothing = search.devices.items[0].shares_host_memory && !problem->limits.device_bytes;
            if (!search.has_cpu || search.is_fixed || cpu_saves_nothing)
                overfill_gpus(&search);
            else if (!try_cpu_layers(&search))
                continue; // the first GPU has no room for the head and a layer
        }
        stream_from_disk(&search);
        return search;
    }
}

static void drop_idle_devices(Search *search) {
    Placement *placement = &search->placement;
    Devices *devices = &search->devices;
    int kept = 1;
    for (int part = 1; part < devices->count; part++) {
        bool offloads_experts = placement->offloaded_layers && part == placement->offload_part;
        if (placement->first_layers[part] == placement->first_layers[kept - 1] && !offloads_experts) continue;
        if (offloads_experts) placement->offload_part = kept;
        placement->first_layers[kept] = placement->first_layers[part];
        devices->items[kept++] = devices->items[part];
    }
    for (devices->count = kept; kept < PARTS_MAX; kept++) placement->first_layers[kept] = 0;
}

static int useful_context(const PlaceProblem *problem, int least) {
    Search search = begin_search(problem, 0, 0);
    ModelSizes sizes = estimate(&search);
    int context = MIN(problem->info->context, USEFUL_CONTEXT);
    size_t room = steady_room_on(&search, 0) / CONTEXT_SHARE + sizes_of_sequence(&sizes, 0);
    while (context / 2 >= least && sizes_of_sequence(&sizes, context) > room) context /= 2;
    return context;
}

static PlacedModel place_longest(const PlaceProblem *problem) {
    PlaceProblem alone = *problem;
    alone.limits.share = 0;
    alone.limits = plan_settle_limits(alone.limits, problem->devices.items); // so that the machine is asked once
    int least = plan_least_context(problem->context, problem->info);
    for (int context = problem->context ? least : useful_context(&alone, least);; context = MAX(context / 2, least)) {
        Search search = search_for(&alone, context);
        drop_idle_devices(&search);
        PlacedModel found = {.sizes = estimate(&search), .pace = search.pace};
        found.sizes.spare_states = 0;
        MemoryPlan plan;
        Error ignored;
        bool fits = plan_memory(&found.sizes, alone.has_disk, alone.limits, context, &plan, &ignored);
        found.longest_context = fits ? plan.longest_context : 0;
        if (fits || context == least) return found;
    }
}

// int8 takes more scratch, so a model that it was not asked for does without it rather than be refused. That is
// decided here, so that a placement which is repeated with an earlier start's memory has that start's arithmetic too.
PlacedModel place_model(const PlaceProblem *problem) {
    PlacedModel found = place_longest(problem);
    if (found.longest_context || !found.sizes.placement.is_int8 || problem->options.arithmetic != ARITHMETIC_AUTO)
        return found;
    PlaceProblem in_f16 = *problem;
    in_f16.options.arithmetic = ARITHMETIC_F16;
    return place_longest(&in_f16);
}
