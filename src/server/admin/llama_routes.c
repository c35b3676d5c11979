// GET /props and /slots, in llama-server's shapes.
#include "chat/pictures/placeholders.h"
#include "server/admin/routes.h"
#include "server/api/common/url.h"
#include "server/api/llama/llama.h"
#include "server/dispatch/steps.h"

static void put_props(Call *call) {
    const ChatModel *model = call->claim.model->chat;
    const EngineInfo *info = engine_info(model->engine);
    GenerationOptions defaults = profile_options(pool_profile(call->model), model);
    defaults.max_tokens = profile_cap_tokens(pool_profile(call->model), defaults.max_tokens);
    defaults.sampling.seed = UINT64_MAX; // written as -1, which asks for a fresh one
    ApiError refusal = {0};
    bool is_owner = access_check_owner(&call->dispatcher->access, call->api.caller, &refusal);
    JsonWriter *json = api_begin_answer(&call->api);
    json_begin_object(json, "default_generation_settings");
    json_put_integer(json, "n_ctx", info->context);
    llama_put_settings(json, "params", &defaults);
    json_end_object(json);
    json_put_integer(json, "total_slots", info->parallel);
    json_put_text(json, "model_alias", call->model->id);
    json_put_text(json, "model_path", is_owner ? call->claim.model->path : call->model->id);
    json_put_string(json, "chat_template", tokenizer_settings(model->tokenizer)->chat_template);
    json_begin_object(json, "modalities");
    json_put_bool(json, "vision", chat_model_sees(model));
    json_put_bool(json, "audio", false);
    json_end_object(json);
    json_put_text(json, "media_marker", MEDIA_MARKER);
    json_put_text(json, "build_info", call->dispatcher->version);
    json_put_bool(json, "is_sleeping", false);
    api_end_answer(&call->api);
}

// A request has no place of its own here, so the first slots are the busy ones.
static void put_slots(Call *call) {
    size_t busy = 0;
    for (const Call *other = TAILQ_FIRST(&call->dispatcher->calls); other; other = TAILQ_NEXT(other, in_list))
        if (other->stage == CALL_GENERATING && other->claim.model == call->claim.model)
            busy += other->api.choice_count - other->ended_count;
    const EngineInfo *info = engine_info(call->claim.model->chat->engine);
    JsonWriter json = {.out = &call->api.out};
    json_begin_array(&json, NULL);
    for (int slot = 0; slot < info->parallel; slot++) {
        json_begin_object(&json, NULL);
        json_put_integer(&json, "id", slot);
        json_put_integer(&json, "n_ctx", info->context);
        json_put_bool(&json, "is_processing", (size_t)slot < busy);
        json_end_object(&json);
    }
    json_end_array(&json);
}

static void use_queried_model(ApiCall *api, CallStep *then) {
    Str name = url_parameter(api, "model");
    step_claim_model(call_of(api), name.data ? name : STR(""), then);
}

void handle_props(ApiCall *api) {
    use_queried_model(api, put_props);
}

void handle_slots(ApiCall *api) {
    use_queried_model(api, put_slots);
}
