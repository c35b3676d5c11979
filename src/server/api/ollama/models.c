// Ollama's routes that list, describe, download and delete models.
#include "base/os/clock.h"
#include "pool/download.h"
#include "server/admin/model_status.h"
#include "server/admin/routes.h"
#include "server/api/common/timestamp.h"
#include "server/api/ollama/ollama.h"
#include "server/dispatch/call.h"
#include "server/dispatch/call_reply.h"
#include "server/dispatch/steps.h"

#include <sodium.h>
#include <stdio.h>

// Clients choose their features by this number, so it is that of the release of Ollama whose API this follows.
#define API_VERSION "0.12.11"
#define PROGRESS_SECONDS 0.25

void handle_ollama_version(ApiCall *api) {
    JsonWriter *json = api_begin_answer(api);
    json_put_text(json, "version", API_VERSION);
    json_put_text(json, "hearth", call_of(api)->dispatcher->version);
    api_end_answer(api);
}

static void put_details(JsonWriter *json, const PoolModel *model) {
    const ModelInfo *info = &model->info;
    WeightType most = 0;
    for (WeightType type = 0; type < WEIGHT_TYPE_COUNT; type++)
        if (info->type_bytes[type] > info->type_bytes[most]) most = type;
    char size[32];
    double millions = (double)info->parameters / 1e6;
    snprintf(size, sizeof size, millions < 1000 ? "%.0fM" : "%.1fB", millions < 1000 ? millions : millions / 1000);
    json_begin_object(json, "details");
    json_put_text(json, "parent_model", "");
    json_put_text(json, "format", model->files.is_gguf ? "gguf" : "safetensors");
    json_put_text(json, "family", model->files.architecture);
    json_begin_array(json, "families");
    json_put_text(json, NULL, model->files.architecture);
    json_end_array(json);
    json_put_text(json, "parameter_size", size);
    json_put_text(json, "quantization_level", weight_type_name(most));
    json_end_object(json);
}

// Clients only tell models apart by it, so it is not a digest of the weights, which would have to be read.
static void put_digest(JsonWriter *json, const PoolModel *model) {
    const int64_t numbers[] = {(int64_t)model->files.bytes, model->files.modified_at};
    const Key halves[] = {key_of((Str[]){str_from(model->id), {(const char *)numbers, sizeof numbers}}, 2),
                          key_of((Str[]){str_from(model->id)}, 1)};
    char text[2 * sizeof halves + 1];
    json_put_text(json, "digest", sodium_bin2hex(text, sizeof text, (const unsigned char *)halves, sizeof halves));
}

static void put_listed(JsonWriter *json, const PoolModel *model) {
    json_put_text(json, "name", model->id);
    json_put_text(json, "model", model->id);
    put_timestamp(json, "modified_at", model->files.modified_at);
    put_size(json, "size", model->files.bytes);
    put_digest(json, model);
    put_details(json, model);
}

static void put_running(JsonWriter *json, const Call *call, const PoolModel *model) {
    const ModelPool *pool = call->dispatcher->pool;
    const PoolModel *host = model->host;
    const ModelSizes *sizes = &engine_info(host->chat->engine)->plan.sizes;
    double weights = 0, on_devices = 0, limit = pool_idle_limit(pool, host);
    for (const PartSizes *part = sizes->parts; part < sizes->parts + sizes->part_count; part++) {
        weights += (double)part->weights;
        on_devices += part->device.is_device ? (double)part->weights : 0;
    }
    put_size(json, "size_vram", (uint64_t)((double)model->files.bytes * (on_devices / MAX(weights, 1))));
    json_put_integer(json, "context_length", model_context(pool, model));
    // It would tell another caller when the model was last used.
    double idle = host->users || !scope_is_owners(call->api.caller) ? 0 : clock_seconds() - host->last_used;
    put_timestamp(json, "expires_at", time(NULL) + (int64_t)(limit > 0 ? limit - idle : OLLAMA_FOR_EVER_SECONDS));
}

static void list_models(Call *call, bool only_running) {
    const ModelPool *pool = call->dispatcher->pool;
    JsonWriter *json = api_begin_answer(&call->api);
    json_begin_array(json, "models");
    for (size_t i = 0; i < pool->model_count; i++) {
        const PoolModel *model = pool->models[i];
        if (!pool_is_offered(model) || (only_running && !model->host->chat)) continue;
        json_begin_object(json, NULL);
        put_listed(json, model);
        if (only_running) put_running(json, call, model);
        json_end_object(json);
    }
    json_end_array(json);
    api_end_answer(&call->api);
}

static void list_all(Call *call) {
    list_models(call, false);
}

void handle_ollama_tags(ApiCall *api) {
    call_await_library(call_of(api), list_all);
}

void handle_ollama_ps(ApiCall *api) {
    list_models(call_of(api), true);
}

static void put_architecture_count(JsonWriter *json, const PoolModel *model, const char *name, int count) {
    char key[96];
    snprintf(key, sizeof key, "%s.%s", model->files.architecture, name);
    json_put_integer(json, key, count);
}

static void put_capabilities(JsonWriter *json, const PoolModel *model) {
    json_begin_array(json, "capabilities");
    if (model->info.purpose == PURPOSE_EMBEDDING) json_put_text(json, NULL, "embedding");
    if (model->info.purpose == PURPOSE_CHAT) {
        json_put_text(json, NULL, "completion");
        json_put_text(json, NULL, "tools");
        if (model_sees(model)) json_put_text(json, NULL, "vision");
        if (model->files.reasons) json_put_text(json, NULL, "thinking");
        if (model->files.fills_middle) json_put_text(json, NULL, "insert");
    }
    json_end_array(json);
}

// Clients size their prompts by the context that they find here, so it is the one that is served.
static void put_description(JsonWriter *json, const ModelPool *pool, const PoolModel *model) {
    int context = model_context(pool, model);
    char parameters[32];
    snprintf(parameters, sizeof parameters, "num_ctx %d", context);
    json_put_text(json, "modelfile", "");
    json_put_text(json, "parameters", parameters);
    // Continue sends a suffix only to a model whose Go template has this field.
    json_put_text(json, "template", model->files.fills_middle ? "{{ .Prompt }}{{ .Suffix }}" : "{{ .Prompt }}");
    put_timestamp(json, "modified_at", model->files.modified_at);
    put_details(json, model);
    json_begin_object(json, "model_info");
    json_put_text(json, "general.architecture", model->files.architecture);
    json_put_text(json, "general.basename", model->id);
    put_size(json, "general.parameter_count", model->info.parameters);
    put_architecture_count(json, model, "context_length", context);
    put_architecture_count(json, model, "embedding_length", model->info.hidden_size);
    put_architecture_count(json, model, "block_count", model->info.layers);
    json_end_object(json);
    put_capabilities(json, model);
}

static void show_model(Call *call) {
    Error cause;
    const PoolModel *model = pool_choose(call->dispatcher->pool, ollama_model_name(&call->api), &cause);
    if (!model) {
        step_refuse_name(call, &cause);
    } else if (!pool_is_offered(model)) {
        api_error_set(&call->api.error, 404, "%s is not served: %s", model->id,
                      model->state == MODEL_DOWNLOADING ? "it is being downloaded"
                                                        : call_explain_unserved(call, model, &model->failure));
    } else {
        put_description(api_begin_answer(&call->api), call->dispatcher->pool, model);
        api_end_answer(&call->api);
    }
}

void handle_ollama_show(ApiCall *api) {
    step_find_name(call_of(api), ollama_model_name(api), show_model);
}

// The call's `state` is the id. It keeps no pointer, since a model whose download has failed may be freed.
static const PoolModel *pulled_model(const Call *call) {
    return pool_find_id(call->dispatcher->pool, str_from(call->api.state));
}

static bool report_pull(Call *call) {
    ApiCall *api = &call->api;
    const PoolModel *model = pulled_model(call);
    if (!model || model->state != MODEL_DOWNLOADING) return true;
    if (!api->streams || (call->sends_lines && clock_seconds() - call->last_sent < PROGRESS_SECONDS)) return false;
    DownloadProgress progress = pool_download_progress(call->dispatcher->pool);
    char status[sizeof progress.file + 16];
    snprintf(status, sizeof status, "pulling %s", progress.file[0] ? progress.file : "manifest");
    JsonWriter *json = api_begin_answer(api);
    json_put_text(json, "status", status);
    if (progress.file[0]) {
        json_put_text(json, "digest", progress.file); // clients keep a bar for each
        put_size(json, "total", progress.total_bytes);
        put_size(json, "completed", progress.done_bytes);
    }
    ollama_end_line(api);
    call_send_lines(call);
    return false;
}

static void end_pull(Call *call) {
    const PoolModel *model = pulled_model(call);
    if (model && pool_is_offered(model)) {
        json_put_text(api_begin_answer(&call->api), "status", "success");
        ollama_end_line(&call->api);
    } else if (model) {
        api_error_from(&call->api.error, &model->failure);
    } else {
        api_error_set(&call->api.error, 500, "the download has failed; the log says why");
    }
}

static void begin_pull(Call *call) {
    ApiCall *api = &call->api;
    Str name = ollama_model_name(api);
    const PoolModel *model = pool_lookup(call->dispatcher->pool, name);
    Error cause;
    if (!model || !pool_is_offered(model)) model = pool_pull(call->dispatcher->pool, name, &cause);
    if (!model && cause.status == STATUS_INVALID)
        api_error_set(&api->error, 400,
                      "Hearth downloads from Hugging Face, and not from Ollama's registry: 'model' must be like "
                      "hf.co/owner/name[:quant]");
    if (!model) api_error_from(&api->error, &cause);
    if (!model || !(api->state = API_NEW(api, char, MODEL_ID_SIZE))) return;
    memcpy(api->state, model->id, MODEL_ID_SIZE);
    call_await_pool(call, report_pull, end_pull);
}

void handle_ollama_pull(ApiCall *api) {
    api->streams = field_bool(&api->fields, api->body, "stream", true);
    if (api->streams) api->content_type = OLLAMA_LINES;
    if (!api->error.status) call_await_library(call_of(api), begin_pull);
}

void handle_ollama_delete(ApiCall *api) {
    library_delete_named(api, ollama_model_name(api));
}
