#include "pool/sizing.h"

#include <math.h>

enum { WANTED_SNAPSHOTS = 8 }; // beside a whole context

static ShareDemand demand_of(const ModelPool *pool, const PoolModel *model, bool may_move) {
    if (!pool_is_offered(model) || model->host != model) return (ShareDemand){.least = INFINITY};
    const EngineOptions *options = &model->rules.engine;
    bool has_disk = pool_model_has_disk(pool, model);
    ModelSizes sizes = model->estimate;
    if (!may_move) sizes.encoder.on_cpu = (PartSizes){0};
    double least = plan_least_share(&sizes, has_disk, pool->limits, plan_least_context(options->context, &model->info));
    sizes.spare_states = WANTED_SNAPSHOTS;
    bool is_asked = options->context && model->info.purpose == PURPOSE_CHAT;
    int context = is_asked ? options->context : model->info.context;
    if (sizes.encoder.rows) context = sizes.encoder.context = sizes.encoder.rows; // it wants a whole step
    double wanted = plan_least_share(&sizes, has_disk, pool->limits, context);
    return (ShareDemand){
        .least = least, .wanted = fmin(wanted, 1), .is_pinned = model->rules.is_pinned, .purpose = model->info.purpose};
}

// A model that is in use stays its own host, whatever its settings have become.
static PoolModel *host_of(const ModelPool *pool, PoolModel *model) {
    if (!pool_is_offered(model) || !pool_is_at_rest(model)) return model;
    for (size_t i = 0; i < pool->model_count && pool->models[i] != model; i++) {
        PoolModel *other = pool->models[i];
        if (other->host == other && pool_is_offered(other) && strcmp(other->path, model->path) == 0 &&
            key_equal(other->rules.load_key, model->rules.load_key))
            return other;
    }
    return model;
}

void pool_weigh(const ModelPool *pool, PoolModel *model) {
    if (model->is_of_library && !model->rules.has_own_pin) model->rules.is_pinned = false;
    PoolModel *host = model->host = host_of(pool, model);
    model->demand = demand_of(pool, model, true);
    model->demand_on_gpu = model->estimate.encoder.on_cpu.weights ? demand_of(pool, model, false) : model->demand;
    if (host != model && model->rules.is_pinned) host->demand.is_pinned = host->rules.is_pinned = true;
    // Its own profiles may have to look elsewhere now. They come after it, so this ends.
    for (size_t i = 0; i < pool->model_count; i++)
        if (pool->models[i] != model && pool->models[i]->host == model) pool_weigh(pool, pool->models[i]);
}

MemoryLimits pool_limits_for(const ModelPool *pool, const PoolModel *model) {
    ShareDemand demands[POOL_MODELS_MAX], on_gpus[POOL_MODELS_MAX];
    size_t index = 0;
    double unpinned = 1, untaken = 1;
    for (size_t i = 0; i < pool->model_count; i++) {
        const PoolModel *other = pool->models[i];
        demands[i] = other->demand;
        on_gpus[i] = other->demand_on_gpu;
        if (other != model) untaken -= other->share;
        // A model that was asked for by name leaves no room for those that merely lie on the disk.
        if (other->is_of_library && !model->is_of_library && other->share == 0 && !other->rules.is_pinned)
            demands[i].least = INFINITY;
        // A small encoder there gets its room all the same, as clients use one beside their chat model.
        if (other->is_of_library && other->info.purpose != PURPOSE_CHAT && other->share == 0 &&
            !other->rules.is_pinned && other != model)
            demands[i].least = other->demand.least <= ENCODER_SHARE ? other->demand.least : INFINITY;
        if (other == model)
            index = i;
        else if (other->rules.is_pinned && !other->is_leaving)
            unpinned -= other->share;
    }
    double share = share_of(demands, pool->model_count, index);
    if (shares_prefer_gpus(demands, on_gpus, pool->model_count, index)) {
        double preferred = share_of(demands, pool->model_count, index);
        // An encoder pushes nothing out for the sake of a GPU.
        share = model->info.purpose == PURPOSE_CHAT ? preferred : fmax(share, fmin(preferred, untaken));
    }
    MemoryLimits limits = pool->limits;
    limits.share = fmax(fmin(share, unpinned), SHARE_TOLERANCE);
    return limits;
}

bool pool_has_room_for(const ModelPool *pool, const PoolModel *model) {
    double taken = model->demand.least;
    for (size_t i = 0; i < pool->model_count; i++) {
        const ShareDemand *other = &pool->models[i]->demand;
        if (pool->models[i] != model && other->is_pinned && other->least <= 1) taken += other->least;
    }
    return taken <= 1;
}
