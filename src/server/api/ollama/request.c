// Puts a request into the shape of Chat Completions. The new values borrow the old ones' text.
#include "server/api/common/attachments.h"
#include "server/api/ollama/ollama.h"

enum { OPTIONS_MAX = 64, MEMBERS_MAX = 16 }; // the second is the most that an object gets here, but for the options

// Without memory the call has failed, and the container stays empty.
static Json container(ApiCall *call, JsonType type, size_t room) {
    Json *items = API_NEW(call, Json, room + 1);
    Str *keys = API_NEW(call, Str, type == JSON_OBJECT ? room + 1 : 1);
    return (Json){.type = type, .items = keys ? items : NULL, .keys = keys};
}

static void append(Json *array, Json item) {
    if (array->items) ((Json *)array->items)[array->count++] = item;
}

// The first value that a key is given holds. `value` may be NULL.
static void set(Json *object, const char *key, const Json *value) {
    if (!value || !object->items || json_member(object, str_from(key))) return;
    ((Str *)object->keys)[object->count] = str_from(key);
    append(object, *value);
}

#define TEXT(literal) (&(Json){.type = JSON_STRING, .string = STR(literal)})

static Json pair(ApiCall *call, const char *key, const Json *value, const char *other_key, const Json *other) {
    Json object = container(call, JSON_OBJECT, 2);
    set(&object, key, value);
    set(&object, other_key, other);
    return object;
}

// An image is bare base64, whose own bytes tell its format. Ollama puts a message's images before its text.
static Json content_of(ApiCall *call, const Json *owner, const char *text_key) {
    const Json *text = field_optional(&call->fields, owner, text_key, JSON_STRING);
    const Json *images = field_optional(&call->fields, owner, "images", JSON_ARRAY);
    if (!json_count(images)) return text ? *text : *TEXT("");
    const Json *role = json_get(owner, "role");
    Role sender = json_is_text(role, "system")      ? ROLE_SYSTEM
                  : json_is_text(role, "assistant") ? ROLE_ASSISTANT
                                                    : ROLE_USER;
    Buffer content = {0};
    for (size_t i = 0; i < images->count && field_expect(&call->fields, &images->items[i], JSON_STRING); i++)
        buffer_append_str(&content, attachment_read_image(call, &images->items[i], STR("image_url"), sender));
    buffer_append_str(&content, json_string_or(text, STR("")));
    return (Json){.type = JSON_STRING, .string = api_keep(call, &content)};
}

static Json message_of(ApiCall *call, const Json *entry) {
    static const char *const kept[] = {"role", "thinking", "tool_calls", "tool_call_id"};
    if (entry->type != JSON_OBJECT) return *entry;
    Json message = container(call, JSON_OBJECT, COUNT_OF(kept) + 2), content = content_of(call, entry, "content");
    for (size_t i = 0; i < COUNT_OF(kept); i++) set(&message, kept[i], json_get(entry, kept[i]));
    set(&message, "content", &content);
    set(&message, "name", field_optional(&call->fields, entry, "tool_name", JSON_STRING));
    return message;
}

static Json chat_messages(ApiCall *call) {
    const Json *list = field_required(&call->fields, call->body, "messages", JSON_ARRAY);
    Json messages = container(call, JSON_ARRAY, json_count(list));
    for (size_t i = 0; i < json_count(list) && fields_ok(&call->fields); i++)
        append(&messages, message_of(call, &list->items[i]));
    return messages;
}

static Json generate_messages(ApiCall *call) {
    Json messages = container(call, JSON_ARRAY, 2), content = content_of(call, call->body, "prompt");
    if (field_string(&call->fields, call->body, "system").size)
        append(&messages, pair(call, "role", TEXT("system"), "content", json_get(call->body, "system")));
    append(&messages, pair(call, "role", TEXT("user"), "content", &content));
    if (field_string(&call->fields, call->body, "template").size)
        field_fail(&call->fields, call->body, "template", "is not supported: send the whole prompt with 'raw'");
    if (json_count(json_get(call->body, "context")))
        field_fail(&call->fields, call->body, "context", "is not supported: send the earlier turns to /api/chat");
    return messages;
}

static void set_format(ApiCall *call, Json *body) {
    const Json *format = json_get(call->body, "format");
    if (!format || json_is_text(format, "")) return;
    bool is_schema = format->type == JSON_OBJECT;
    if (!is_schema && !json_is_text(format, "json"))
        field_fail(&call->fields, format, NULL, "must be 'json' or a schema");
    Json wanted = pair(call, "type", TEXT("json_object"), "schema", is_schema ? format : NULL);
    set(body, "response_format", &wanted);
}

// Those that say how to load a model, such as num_gpu, are the server's settings here, and so are read by nothing.
static void set_options(ApiCall *call, Json *body, const Json *options) {
    const Fields *fields = &call->fields;
    if (field_integer(fields, options, "num_predict", -2, INT64_MAX, -1) > 0)
        set(body, "max_tokens", json_get(options, "num_predict"));
    int context = engine_info(call->model->engine)->context;
    if (field_integer(fields, options, "num_ctx", -1, INT64_MAX, 0) > context)
        warnings_add(&call->warnings, "'num_ctx' was ignored: this model is loaded with a context of %d", context);
    for (size_t i = 0; i < json_count(options); i++) set(body, options->keys[i].data, &options->items[i]);
}

bool ollama_translate(ApiCall *call, bool is_chat) {
    static const char *const kept[] = {"think", "tools", "logprobs", "top_logprobs", "chat_template_kwargs"};
    const Json *options = field_optional(&call->fields, call->body, "options", JSON_OBJECT);
    if (json_count(options) > OPTIONS_MAX)
        field_fail(&call->fields, options, NULL, "may have at most %d members", OPTIONS_MAX);
    Json *body = API_NEW(call, Json, 1);
    if (!body || call->error.status) return false;
    *body = container(call, JSON_OBJECT, OPTIONS_MAX + MEMBERS_MAX);
    Json messages = is_chat ? chat_messages(call) : generate_messages(call);
    set(body, "messages", &messages);
    for (size_t i = 0; i < COUNT_OF(kept); i++) set(body, kept[i], json_get(call->body, kept[i]));
    set_format(call, body);
    set_options(call, body, options);
    if (call->error.status) return false;
    call->body = call->fields.root = body;
    return true;
}
