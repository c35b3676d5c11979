// GET /health and /v1/models.
#include "server/routes.h"

void handle_health(ApiCall *call) {
    Error cause;
    if (!engine_healthy(call->model->engine, &cause)) {
        api_error_set(&call->error, 503, "the engine has failed: %s", cause.message);
        return;
    }
    json_put_text(api_begin_answer(call), "status", "ok");
    api_end_answer(call);
}

static void put_model_members(JsonWriter *json, const ChatModel *model) {
    json_put_text(json, "id", model->name);
    json_put_text(json, "object", "model");
    json_put_integer(json, "created", model->load_time);
    json_put_text(json, "owned_by", "hearth");
    json_put_integer(json, "max_model_len", engine_info(model->engine)->context);
}

void handle_models(ApiCall *call) {
    JsonWriter *json = api_begin_answer(call);
    json_put_text(json, "object", "list");
    json_begin_array(json, "data");
    json_begin_object(json, NULL);
    put_model_members(json, call->model);
    json_end_object(json);
    json_end_array(json);
    api_end_answer(call);
}

void handle_model(ApiCall *call) {
    put_model_members(api_begin_answer(call), call->model);
    api_end_answer(call);
}
