#include "pool/catalog.h"

#include "base/log.h"
#include "base/suggest.h"
#include "base/utf8.h"
#include "engine/load/preflight.h"
#include "model/encoders/encoder.h"
#include "pool/sizing.h"

#include <math.h>
#include <stdlib.h>

enum { LISTED_NAMES_MAX = 5 };

ModelPool *model_pool_create(const Configuration *configuration, const EngineOptions *options, Error *error) {
    Devices devices;
    if (!devices_probe(&options->backend, false, &devices, error)) return NULL;
    DeviceFacts device = devices.items[0];
    ModelPool *pool = malloc(sizeof *pool);
    if (!pool) return FAIL_NULL(error, STATUS_NO_MEMORY, "out of memory");
    *pool = (ModelPool){.configuration = *configuration, .device = device, .store = options->store};
    pool->limits = plan_settle_limits(options->memory, &device);
    TAILQ_INIT(&pool->claims);
    pthread_mutex_init(&pool->download.lock, NULL);
    return pool;
}

void pool_remove_model(ModelPool *pool, size_t index) {
    PoolModel *model = pool->models[index];
    for (pool->model_count--; index < pool->model_count; index++) pool->models[index] = pool->models[index + 1];
    chat_model_destroy(model->chat);
    arena_free(&model->rules_arena);
    free(model->path);
    free(model);
}

void model_pool_destroy(ModelPool *pool) {
    if (!pool) return;
    while (pool->model_count) pool_remove_model(pool, pool->model_count - 1);
    buffer_free(&pool->scan.known);
    pthread_mutex_destroy(&pool->download.lock);
    free(pool);
}

static void settle_profile(PoolModel *model) {
    model->profile = model->rules.profile ? *model->rules.profile : PROFILE_NEUTRAL;
    profile_fall_back(&model->profile, &model->own_sampling);
}

void pool_set_sampling(PoolModel *model, const SamplingChoices *sampling) {
    model->own_sampling = sampling ? *sampling : PROFILE_NEUTRAL.sampling;
    settle_profile(model);
}

static bool read_rules(const ModelPool *pool, PoolModel *model, Error *error) {
    Arena arena = {0};
    ModelRules rules;
    bool ok = pool->configuration.read_rules(pool->configuration.context, model->id, &arena, &rules, error);
    arena_free(ok ? &model->rules_arena : &arena);
    if (!ok) return false;
    model->rules_arena = arena;
    model->rules = rules;
    settle_profile(model);
    pool_weigh(pool, model);
    return true;
}

void pool_read_rules(ModelPool *pool) {
    Error error;
    for (size_t i = 0; i < pool->model_count; i++)
        if (!read_rules(pool, pool->models[i], &error)) log_warning("%s", error.message);
}

PoolModel *pool_find_id(const ModelPool *pool, Str id) {
    for (size_t i = 0; i < pool->model_count; i++)
        if (str_is(id, pool->models[i]->id)) return pool->models[i];
    return NULL;
}

// `name` need not be UTF-8, as a file's need not, but an id is.
PoolModel *pool_add_model(ModelPool *pool, Str name, Error *error) {
    if (pool->model_count == POOL_MODELS_MAX)
        return FAIL_NULL(error, STATUS_TOO_LARGE, "a server has at most %d models", POOL_MODELS_MAX);
    Buffer id = {0};
    utf8_append_mended(&id, name);
    PoolModel *model = id.failed ? NULL : calloc(1, sizeof *model);
    Str kept = str_slice(buffer_str(&id), 0, MIN(id.size, MODEL_ID_SIZE - 1));
    if (model) memcpy(model->id, kept.data, utf8_complete_size(kept));
    buffer_free(&id);
    if (!model) return FAIL_NULL(error, STATUS_NO_MEMORY, "out of memory");
    model->added_at = time(NULL);
    model->state = MODEL_UNLOADED;
    model->own_sampling = PROFILE_NEUTRAL.sampling;
    model->keep_alive = NAN;
    if (pool_find_id(pool, str_from(model->id)))
        error_set(error, STATUS_INVALID, "two models are called %s; name them in the settings file", model->id);
    else if (read_rules(pool, model, error))
        return pool->models[pool->model_count++] = model;
    free(model);
    return NULL;
}

bool pool_estimate(const ModelPool *pool, const char *path, const EngineOptions *options, ModelInfo *info,
                   ModelSizes *sizes, ModelFiles *files, Error *error) {
    Checkpoint *checkpoint = checkpoint_open(path, error);
    if (!checkpoint) return false;
    bool ok = preflight_estimate(checkpoint, options, pool->store && !options->no_cache, info, sizes, NULL, error);
    *files = model_files_describe(checkpoint);
    checkpoint_close(checkpoint);
    return ok;
}

bool pool_set_files(ModelPool *pool, PoolModel *model, const char *path, const ModelInfo *info, const ModelSizes *sizes,
                    const ModelFiles *files) {
    free(model->path);
    model->path = strdup(path);
    model->info = *info;
    model->estimate = *sizes;
    model->files = *files;
    pool_weigh(pool, model);
    return model->path || FAIL_NO_MEMORY(&model->failure);
}

bool pool_add(ModelPool *pool, const char *id, const char *path, Error *error) {
    PoolModel *model = pool_add_model(pool, str_from(id), error);
    if (!model) return false;
    model->path = strdup(path);
    if ((model->path || FAIL_NO_MEMORY(error)) &&
        pool_estimate(pool, path, &model->rules.engine, &model->info, &model->estimate, &model->files, error)) {
        pool_weigh(pool, model);
        return true;
    }
    pool_remove_model(pool, pool->model_count - 1);
    return false;
}

bool pool_add_unavailable(ModelPool *pool, const char *id, const Error *cause, Error *error) {
    PoolModel *model = pool_add_model(pool, str_from(id), error);
    if (model) model->failure = *cause;
    return model != NULL;
}

void pool_withdraw(ModelPool *pool, PoolModel *model, const Error *cause) {
    free(model->path);
    model->path = NULL;
    model->failure = *cause;
    pool_weigh(pool, model);
}

size_t pool_available_count(const ModelPool *pool) {
    size_t count = 0;
    for (size_t i = 0; i < pool->model_count; i++)
        count += pool_is_offered(pool->models[i]) && pool->models[i]->host->failure.status == STATUS_OK;
    return count;
}

bool pool_engine_options(const ModelPool *pool, const char *id, Arena *arena, EngineOptions *options, Error *error) {
    ModelRules rules;
    if (!pool->configuration.read_rules(pool->configuration.context, id, arena, &rules, error)) return false;
    *options = rules.engine;
    options->memory = pool->limits;
    return true;
}

static PoolModel *find_alias(const ModelPool *pool, Str alias) {
    for (size_t i = 0; i < pool->model_count; i++) {
        const ModelRules *rules = &pool->models[i]->rules;
        for (size_t j = 0; !pool->models[i]->is_gone && j < rules->alias_count; j++)
            if (str_is(alias, rules->aliases[j])) return pool->models[i];
    }
    return NULL;
}

static void explain_unknown(const ModelPool *pool, Str name, Error *error) {
    Suggestion suggestion = {.typed = name};
    Buffer names = {0};
    for (size_t i = 0, listed = 0; i < pool->model_count; i++) {
        const PoolModel *model = pool->models[i];
        if (model->is_gone) continue;
        suggestion_offer(&suggestion, model->id);
        for (size_t j = 0; j < model->rules.alias_count; j++) suggestion_offer(&suggestion, model->rules.aliases[j]);
        if (listed <= LISTED_NAMES_MAX)
            buffer_printf(&names, "%s%s", listed ? ", " : "", listed < LISTED_NAMES_MAX ? model->id : "...");
        listed++;
    }
    Str shown = str_slice(name, 0, MIN(name.size, 128));
    if (names.size == 0)
        error_set(error, STATUS_NOT_FOUND, "this server has no model yet; `hearth pull` downloads one");
    else if (name.size == 0)
        error_set(error, STATUS_INVALID, "'model' must name one of %s", buffer_str(&names).data);
    else if (suggestion.best)
        error_set(error, STATUS_NOT_FOUND, "there is no model '%.*s'; did you mean '%s'?", STR_ARGS(shown),
                  suggestion.best);
    else
        error_set(error, STATUS_NOT_FOUND, "there is no model '%.*s', only %s", STR_ARGS(shown),
                  buffer_str(&names).data);
    buffer_free(&names);
}

PoolModel *pool_lookup(const ModelPool *pool, Str name) {
    NameSearch search = {.typed = name};
    for (size_t i = 0; i < pool->model_count; i++) {
        const PoolModel *model = pool->models[i];
        if (model->is_gone) continue;
        name_search_offer(&search, model->id, model);
        if (model->library_name[0]) name_search_offer(&search, model->library_name, model);
    }
    PoolModel *aliased = search.fit == NAME_EQUAL ? NULL : find_alias(pool, name);
    return aliased ? aliased : (PoolModel *)search.best;
}

PoolModel *pool_find(const ModelPool *pool, Str name, Error *error) {
    PoolModel *model = pool_lookup(pool, name);
    if (!model) explain_unknown(pool, name, error);
    return model;
}

PoolModel *pool_default(const ModelPool *pool) {
    PoolModel *model = find_alias(pool, STR("*"));
    return model && (model->path || !pool->lone) ? model : pool->lone;
}

PoolModel *pool_choose(const ModelPool *pool, Str name, Error *error) {
    PoolModel *model = pool_lookup(pool, name);
    if (!model) model = pool_default(pool);
    if (!model) explain_unknown(pool, name, error);
    return model;
}

// A model without files has no purpose yet, and its claim is refused with the cause.
PoolModel *pool_default_for(const ModelPool *pool, ModelPurpose purpose) {
    PoolModel *usual = pool_default(pool), *only = NULL;
    if (usual && (!usual->path || usual->info.purpose == purpose)) return usual;
    size_t alike = 0, unlike = 0;
    for (size_t i = 0; i < pool->model_count; i++) {
        PoolModel *model = pool->models[i];
        if (model->is_of_library || model->is_gone) continue;
        bool may_suit = !model->path || model->info.purpose == purpose;
        ++*(may_suit ? &alike : &unlike);
        if (may_suit && model->path) only = model;
    }
    return alike == 1 && unlike ? only : NULL;
}

PoolModel *pool_choose_for(const ModelPool *pool, Str name, ModelPurpose purpose, Error *error) {
    PoolModel *model = pool_lookup(pool, name);
    if (!model) model = pool_default_for(pool, purpose);
    if (!model) model = pool_choose(pool, name, error);
    return model && (!model->path || encoder_check_purpose(model->id, model->info.purpose, purpose, error)) ? model
                                                                                                            : NULL;
}
