#include "server/admin/model_status.h"

#include "base/os/clock.h"
#include "engine/placement/placement_text.h"
#include "pool/download.h"

static void put_placement(JsonWriter *json, const MemoryPlan *plan) {
    const ModelSizes *sizes = &plan->sizes;
    const Placement *placement = &sizes->placement;
    Buffer text = {0};
    place_describe(&text, sizes);
    json_put_text(json, "placement", buffer_str(&text).data);
    buffer_free(&text);
    json_put_integer(json, "cpu_expert_layers", placement->offloaded_layers);
    json_put_integer(json, "streamed_expert_layers", placement->streamed_layers);
    put_size(json, "spilled", sizes->spilled);
    json_begin_array(json, "parts");
    for (int i = 0; i < sizes->part_count; i++) {
        const PartSizes *part = &sizes->parts[i];
        json_begin_object(json, NULL);
        json_put_text(json, "device", part->device.name);
        json_put_integer(json, "first_layer", placement->first_layers[i]);
        json_put_integer(json, "layers",
                         (i ? placement->first_layers[i - 1] : sizes->layers) - placement->first_layers[i]);
        put_size(json, "limit", plan->part_limits[i]);
        put_size(json, "weights", part->weights);
        put_size(json, "drafter", part->drafter);
        put_size(json, "scorer", part->scorer);
        put_size(json, "tower", part->tower);
        put_size(json, "expert_cache", part->expert_cache);
        put_size(json, "scratch", part->scratch);
        put_size(json, "cache", plan_part_slabs(plan, i));
        json_end_object(json);
    }
    json_end_array(json);
}

const char *purpose_name(ModelPurpose purpose) {
    static const char *const names[] = {
        [PURPOSE_CHAT] = "chat", [PURPOSE_EMBEDDING] = "embedding", [PURPOSE_RERANKING] = "reranking"};
    return names[purpose];
}

void put_plan(JsonWriter *json, const MemoryPlan *plan) {
    json_begin_object(json, "plan");
    json_put_bool(json, "estimated", plan->sizes.is_estimate);
    json_put_bool(json, "on_device", plan->sizes.on_device);
    put_size(json, "weights", plan->sizes.weights);
    put_size(json, "drafter", plan->sizes.drafter);
    put_size(json, "scorer", plan->sizes.parts->scorer);
    put_size(json, "tower", plan->sizes.parts->tower);
    put_size(json, "images", plan->sizes.images);
    put_size(json, "expert_cache", plan->sizes.expert_cache);
    put_size(json, "scratch", plan->sizes.scratch);
    put_size(json, "for_devices", plan->sizes.for_devices);
    put_size(json, "tokenizer", plan->sizes.tokenizer);
    put_size(json, "cache", plan->slabs);
    put_size(json, "cache_index", plan->cache_index);
    put_size(json, "disk_queue", plan->staging);
    put_size(json, "ram_cache", plan->ram_cache);
    put_size(json, "reply_log", plan->reply_log);
    put_size(json, "token_bytes", plan->sizes.page_bytes / PAGE_TOKENS);
    json_put_integer(json, "longest_context", plan->longest_context);
    put_placement(json, plan);
    json_end_object(json);
}

static MemoryPlan plan_of(const ModelPool *pool, const PoolModel *model) {
    if (model->chat) return engine_info(model->chat->engine)->plan;
    MemoryPlan plan;
    Error ignored;
    plan_memory(&model->estimate, pool_model_has_disk(pool, model), pool_limits_for(pool, model), 0, &plan, &ignored);
    return plan;
}

bool model_sees(const PoolModel *model) {
    model = model->host;
    return model->chat ? chat_model_sees(model->chat) : model->estimate.images > 0;
}

int model_context(const ModelPool *pool, const PoolModel *model) {
    model = model->host;
    if (model->chat) return engine_info(model->chat->engine)->context;
    int asked = model->rules.engine.context, fitting = plan_of(pool, model).longest_context;
    return asked && model->info.purpose == PURPOSE_CHAT ? asked : MIN(model->info.context, fitting);
}

void put_model_memory(JsonWriter *json, const ModelPool *pool, const PoolModel *model) {
    if (model->path) {
        MemoryPlan plan = plan_of(pool, model);
        put_plan(json, &plan);
    } else {
        json_put_null(json, "plan");
    }
    if (!model->chat) {
        json_put_null(json, "cache");
        return;
    }
    CacheUsage usage = engine_cache_usage(model->chat->engine);
    json_begin_object(json, "cache");
    put_size(json, "used", usage.slab_bytes);
    put_size(json, "held", usage.held_bytes);
    put_size(json, "ram", usage.ram_bytes);
    put_size(json, "disk_queue", usage.staging_bytes);
    put_size(json, "pages", usage.pages);
    put_size(json, "snapshots", usage.snapshots);
    json_end_object(json);
}

static void put_progress(JsonWriter *json, ModelPool *pool, const PoolModel *model) {
    DownloadProgress progress = {.total_bytes = model->info.weight_bytes};
    if (model->state == MODEL_DOWNLOADING) {
        progress = pool_download_progress(pool);
    } else if (model->state == MODEL_LOADING) {
        size_t loaded = model->loaded_bytes;
        progress.done_bytes = MIN(loaded, progress.total_bytes);
    } else {
        json_put_null(json, "progress");
        return;
    }
    json_begin_object(json, "progress");
    json_put_text(json, "file", progress.file[0] ? progress.file : NULL);
    put_size(json, "done_bytes", progress.done_bytes);
    put_size(json, "total_bytes", progress.total_bytes);
    json_end_object(json);
}

static void put_engine(JsonWriter *json, const PoolModel *model) {
    if (!model->chat) {
        static const char *const keys[] = {"backend", "context", "parallel", "idle_seconds"};
        for (size_t i = 0; i < COUNT_OF(keys); i++) json_put_null(json, keys[i]);
        return;
    }
    const EngineInfo *info = engine_info(model->chat->engine);
    json_put_text(json, "backend", info->backend_description);
    json_put_integer(json, "context", info->context);
    json_put_integer(json, "parallel", info->parallel);
    json_put_number(json, "idle_seconds", model->users ? 0 : clock_seconds() - model->last_used);
}

void put_aliases(JsonWriter *json, const PoolModel *model) {
    json_begin_array(json, "aliases");
    for (size_t i = 0; i < model->rules.alias_count; i++) json_put_text(json, NULL, model->rules.aliases[i]);
    json_end_array(json);
}

void put_model_identity(JsonWriter *json, ModelPool *pool, const PoolModel *model) {
    static const char *const states[] = {[MODEL_DOWNLOADING] = "downloading",
                                         [MODEL_UNLOADED] = "unloaded",
                                         [MODEL_LOADING] = "loading",
                                         [MODEL_LOADED] = "loaded",
                                         [MODEL_UNLOADING] = "unloading"};
    json_put_text(json, "id", model->id);
    put_aliases(json, model);
    const PoolModel *host = model->host;
    json_put_text(json, "profile_of", host == model ? NULL : host->id);
    json_put_text(json, "purpose", host->path ? purpose_name(host->info.purpose) : NULL);
    json_put_text(json, "state", states[host->chat && host->is_leaving ? MODEL_UNLOADING : host->state]);
    json_put_bool(json, "loaded", host->chat != NULL);
    json_put_bool(json, "pinned", host->rules.is_pinned);
    json_put_bool(json, "default", model == pool_default(pool));
}

void put_model_status(JsonWriter *json, ModelPool *pool, const PoolModel *model) {
    put_model_identity(json, pool, model);
    model = model->host;
    json_put_text(json, "error", model->failure.status == STATUS_OK ? NULL : model->failure.message);
    put_progress(json, pool, model);
    json_put_integer(json, "requests", model->users + model->waiters);
    json_put_text(json, "family", model->info.family);
    json_put_text(json, "published_drafter",
                  (model->chat ? &engine_info(model->chat->engine)->model : &model->info)->published_drafter);
    if (model->path)
        put_size(json, "parameters", model->info.parameters);
    else
        json_put_null(json, "parameters");
    put_engine(json, model);
    put_model_memory(json, pool, model);
}
