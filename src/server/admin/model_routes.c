// GET /v1/models, and the routes under /admin.
#include "pool/download.h"
#include "server/admin/model_status.h"
#include "server/admin/routes.h"
#include "server/api/common/timestamp.h"
#include "server/api/common/url.h"
#include "server/dispatch/call.h"
#include "server/dispatch/steps.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

static void put_anthropic_members(JsonWriter *json, const ModelPool *pool, const PoolModel *model) {
    json_put_text(json, "type", "model");
    json_put_text(json, "display_name", model->id);
    put_timestamp(json, "created_at", model->added_at);
    json_put_text(json, "lifecycle", "active");
    if (model->path) json_put_integer(json, "max_input_tokens", model_context(pool, model));
}

// In the shape of OpenRouter's listing, which llama-server's router and many clients follow.
static void put_modalities(JsonWriter *json, const PoolModel *model) {
    json_begin_object(json, "architecture");
    json_put_raw(json, "input_modalities", model_sees(model) ? STR("[\"text\",\"image\"]") : STR("[\"text\"]"));
    json_put_raw(json, "output_modalities", STR("[\"text\"]"));
    json_end_object(json);
}

static void put_listing(ApiCall *call, const ModelPool *pool, const PoolModel *model) {
    JsonWriter *json = &call->json;
    json_put_text(json, "id", model->id);
    json_put_text(json, "object", "model");
    json_put_integer(json, "created", model->added_at);
    json_put_text(json, "owned_by", "hearth");
    put_aliases(json, model);
    if (model->path) json_put_text(json, "purpose", purpose_name(model->info.purpose));
    if (model->path) json_put_integer(json, "max_model_len", model_context(pool, model));
    if (model->path && model->info.purpose == PURPOSE_CHAT) put_modalities(json, model);
    if (http_header(call->http, "anthropic-version")) put_anthropic_members(json, pool, model);
}

static void list_models(Call *own) {
    const ModelPool *pool = own->dispatcher->pool;
    ApiCall *call = &own->api;
    JsonWriter *json = api_begin_answer(call);
    json_put_text(json, "object", "list");
    json_begin_array(json, "data");
    for (size_t i = 0; i < pool->model_count; i++) {
        if (!pool_is_offered(pool->models[i])) continue;
        json_begin_object(json, NULL);
        put_listing(call, pool, pool->models[i]);
        json_end_object(json);
    }
    json_end_array(json);
    api_end_answer(call);
}

void handle_models(ApiCall *call) {
    call_await_library(call_of(call), list_models);
}

static void show_model(Call *call) {
    const ModelPool *pool = call->dispatcher->pool;
    ApiCall *api = &call->api;
    Error cause;
    const PoolModel *model = pool_choose(pool, url_decoded(api, url_path_rest(api)), &cause);
    if (!model) {
        step_refuse_name(call, &cause);
        return;
    }
    api_begin_answer(api);
    put_listing(api, pool, model);
    api_end_answer(api);
}

void handle_model(ApiCall *api) {
    step_find_name(call_of(api), url_decoded(api, url_path_rest(api)), show_model);
}

static void answer_with_model(Call *call) {
    pool_release(call->dispatcher->pool, &call->claim);
    put_model_status(api_begin_answer(&call->api), call->dispatcher->pool, call->model);
    api_end_answer(&call->api);
}

static void give_order(Call *call) {
    ApiCall *api = &call->api;
    Str rest = url_path_rest(api);
    bool loads = str_ends_with(rest, STR("/load"));
    if (!loads && !str_ends_with(rest, STR("/unload"))) {
        api_error_set(&api->error, 404, "there is no route %.200s; it must end in /load or /unload", api->http->path);
        return;
    }
    Str name = url_decoded(api, str_slice(rest, 0, rest.size - strlen(loads ? "/load" : "/unload")));
    Error cause;
    PoolModel *model = pool_find(call->dispatcher->pool, name, &cause);
    if (model)
        (loads ? call_await_model : call_await_unload)(call, model, answer_with_model);
    else
        step_refuse_name(call, &cause);
}

void handle_model_order(ApiCall *api) {
    call_await_library(call_of(api), give_order);
}

void handle_pull(ApiCall *api) {
    Call *call = call_of(api);
    Str name = json_string_or(json_get(api->body, "model"), STR(""));
    Error cause;
    call->model = pool_pull(call->dispatcher->pool, name, &cause);
    if (call->model)
        answer_with_model(call);
    else
        api_error_from(&api->error, &cause);
}

static void exchange_settings(Call *call) {
    ApiCall *api = &call->api;
    const Configuration *configuration = &call->dispatcher->pool->configuration;
    Error cause;
    const Json *defaults = json_parse(&api->arena, buffer_str(&api->scratch), &cause);
    if (!defaults ||
        !configuration->exchange_settings(configuration->context, api->body, defaults, api_begin_answer(api), &cause))
        api_error_from(&api->error, &cause);
    api_end_answer(api);
    call->dispatcher->pool->rules_are_stale = true;
}

static void apply_settings(Call *call) {
    pool_tick(call->dispatcher->pool);
}

static void put_default(JsonWriter *json, const char *key, double value) {
    char text[32];
    snprintf(text, sizeof text, value == floor(value) ? "%.0f" : "%g", value);
    json_put_text(json, key, text);
}

static void put_defaults(JsonWriter *json, const ModelPool *pool, const PoolModel *model) {
    const ModelSampling *of_files = &model->info.sampling;
    Sampling sampling = profile_sampling(&(Profile){.sampling = model->own_sampling},
                                         (Sampling){.temperature = of_files->temperature,
                                                    .top_k = of_files->top_k,
                                                    .top_p = of_files->top_p,
                                                    .min_p = of_files->min_p,
                                                    .repeat_penalty = of_files->repeat_penalty});
    put_default(json, "context", model_context(pool, model));
    put_default(json, "idle-unload", pool_idle_limit(pool, model->host));
    put_default(json, "temperature", sampling.temperature);
    put_default(json, "top-k", sampling.top_k);
    put_default(json, "top-p", sampling.top_p);
    put_default(json, "min-p", sampling.min_p);
    put_default(json, "repeat-penalty", sampling.repeat_penalty);
    if (!model->host->chat) return;
    const EngineInfo *engine = engine_info(model->host->chat->engine);
    put_default(json, "parallel", engine->parallel);
    put_default(json, "prefill-chunk", engine->prefill_chunk);
}

void handle_settings(ApiCall *api) {
    // The worker may not read the pool, so it gets this copy.
    const ModelPool *pool = call_of(api)->dispatcher->pool;
    JsonWriter json = {.out = &api->scratch};
    json_begin_object(&json, NULL);
    for (size_t i = 0; i < pool->model_count; i++) {
        if (!pool_is_offered(pool->models[i])) continue;
        json_begin_object(&json, pool->models[i]->id);
        put_defaults(&json, pool, pool->models[i]);
        json_end_object(&json);
    }
    json_end_object(&json);
    call_use_worker(call_of(api), exchange_settings, apply_settings);
}
