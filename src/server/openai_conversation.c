// Reads the conversation of a Chat Completions request.
#include "server/openai.h"

static Str read_part(const Fields *fields, const Json *part) {
    static const char *const types[] = {"text", "refusal", "image_url", "video_url", "input_audio", "file"};
    enum { TEXT_TYPES = 2 }; // the first ones, whose text is in the member of the same name
    if (!field_expect(fields, part, JSON_OBJECT)) return STR("");
    int type = field_choice(fields, part, "type", types, COUNT_OF(types), 0);
    return type < TEXT_TYPES ? field_required_string(fields, part, types[type]) : STR(ATTACHMENT_NOTE);
}

// Parts join with nothing between them, as templates that take parts join them.
static Str read_content(ApiCall *call, const Json *content) {
    if (content->type == JSON_STRING) return content->string;
    if (content->type != JSON_ARRAY) {
        field_fail(&call->fields, content, NULL, "must be a string or an array of parts");
        return STR("");
    }
    size_t size = 0;
    for (size_t i = 0; i < content->count; i++) size += read_part(&call->fields, &content->items[i]).size;
    char *text = API_NEW(call, char, size + 1);
    if (!text) return STR("");
    for (size_t i = 0, offset = 0; i < content->count; i++) {
        Str part = read_part(&call->fields, &content->items[i]);
        memcpy(text + offset, part.data, part.size);
        offset += part.size;
    }
    return (Str){text, size};
}

Str openai_read_arguments(ApiCall *call, const Json *function) {
    const Json *arguments = json_get(function, "arguments");
    if (json_is(arguments, JSON_OBJECT)) return api_json_text(call, arguments);
    return field_string(&call->fields, function, "arguments");
}

static void read_calls(ApiCall *call, const Json *entry, Message *message) {
    const Fields *fields = &call->fields;
    const Json *list = field_optional(fields, entry, "tool_calls", JSON_ARRAY);
    if (!list) return;
    ToolCall *calls = API_NEW(call, ToolCall, list->count);
    for (size_t i = 0; i < list->count && fields_ok(fields); i++) {
        if (!field_expect(fields, &list->items[i], JSON_OBJECT)) break;
        const Json *function = field_required(fields, &list->items[i], "function", JSON_OBJECT);
        calls[i].id = field_string(fields, &list->items[i], "id");
        calls[i].name = field_required_string(fields, function, "name");
        calls[i].arguments = openai_read_arguments(call, function);
    }
    message->calls = calls;
    message->call_count = list->count;
}

static void read_message(ApiCall *call, const Json *entry, Message *message) {
    static const char *const role_names[] = {"system", "developer", "user", "assistant", "tool"};
    static const Role roles[] = {ROLE_SYSTEM, ROLE_SYSTEM, ROLE_USER, ROLE_ASSISTANT, ROLE_TOOL};
    const Fields *fields = &call->fields;
    if (!field_expect(fields, entry, JSON_OBJECT) || !field_required(fields, entry, "role", JSON_STRING)) return;
    message->role = roles[field_choice(fields, entry, "role", role_names, COUNT_OF(role_names), 0)];
    message->name = field_string(fields, entry, "name");

    const Json *content = json_get(entry, "content");
    if (content)
        message->text = read_content(call, content);
    else if (message->role == ROLE_SYSTEM || message->role == ROLE_USER)
        field_fail(fields, entry, "content", "is required");

    if (message->role == ROLE_TOOL) message->call_id = field_string(fields, entry, "tool_call_id");
    if (message->role != ROLE_ASSISTANT) return;
    message->reasoning = field_string(fields, entry, "reasoning_content");
    if (!message->reasoning.data) message->reasoning = json_string_or(json_get(entry, "reasoning"), (Str){0});
    read_calls(call, entry, message);
}

static void read_messages(ApiCall *call, Conversation *conversation) {
    const Fields *fields = &call->fields;
    const Json *list = field_required(fields, call->body, "messages", JSON_ARRAY);
    if (!list) return;
    if (list->count == 0) field_fail(fields, list, NULL, "must have at least one message");
    Message *messages = API_NEW(call, Message, list->count);
    for (size_t i = 0; i < list->count && fields_ok(fields); i++) {
        messages[i].source_index = i;
        read_message(call, &list->items[i], &messages[i]);
    }
    if (fields_ok(fields) && !messages_sort_results(messages, list->count))
        api_error_set(&call->error, 503, "out of memory");
    conversation->messages = messages;
    conversation->message_count = list->count;
}

// Clients move this mark to their newest tool or message, which would change the prompt's opening.
static const Json *without_cache_control(ApiCall *call, const Json *object) {
    if (!json_member(object, STR("cache_control"))) return object;
    Json *copy = API_NEW(call, Json, 1), *items = API_NEW(call, Json, object->count);
    Str *keys = API_NEW(call, Str, object->count);
    if (!copy || !items || !keys) return object;
    *copy = (Json){.type = JSON_OBJECT, .items = items, .keys = keys};
    for (size_t i = 0; i < object->count; i++) {
        if (str_is(object->keys[i], "cache_control")) continue;
        keys[copy->count] = object->keys[i];
        items[copy->count++] = object->items[i];
    }
    return copy;
}

static void read_tool(ApiCall *call, const Json *entry, Tool *tool) {
    static const UnsupportedField other_types[] = {{"type", "\"function\""}};
    const Fields *fields = &call->fields;
    if (!field_expect(fields, entry, JSON_OBJECT)) return;
    fields_refuse(fields, entry, other_types, COUNT_OF(other_types));
    const Json *function = field_required(fields, entry, "function", JSON_OBJECT);
    tool->strict = field_bool(fields, function, "strict", false);
    tool->name = field_required_string(fields, function, "name");
    tool->description = field_string(fields, function, "description");
    tool->parameters = field_optional(fields, function, "parameters", JSON_OBJECT);
    tool->definition = without_cache_control(call, entry);
}

static void read_tools(ApiCall *call, Conversation *conversation) {
    const Json *list = field_optional(&call->fields, call->body, "tools", JSON_ARRAY);
    if (!list) return;
    if (list->count > TOOLS_MAX) field_fail(&call->fields, list, NULL, "may have at most %d items", TOOLS_MAX);
    Tool *tools = API_NEW(call, Tool, list->count);
    for (size_t i = 0; i < list->count && fields_ok(&call->fields); i++) read_tool(call, &list->items[i], &tools[i]);
    conversation->tools = tools;
    conversation->tool_count = list->count;
}

void openai_read_effort(ApiCall *call, const Json *owner, const char *key, Conversation *conversation) {
    if (!json_get(owner, key)) return;
    const char *names[EFFORT_COUNT];
    for (int i = 0; i < EFFORT_COUNT; i++) names[i] = i == EFFORT_DEFAULT ? "none" : EFFORT_NAMES[i];
    conversation->effort = (Effort)field_choice(&call->fields, owner, key, names, EFFORT_COUNT, EFFORT_DEFAULT);
    conversation->thinking = conversation->effort == EFFORT_DEFAULT ? THINKING_OFF : THINKING_ON;
}

void openai_read_conversation(ApiCall *call, Conversation *conversation) {
    static const UnsupportedField unsupported[] = {
        {"functions", "[]"}, {"continue_final_message", "false"}, {"chat_template", NULL}};
    const Fields *fields = &call->fields;
    read_messages(call, conversation);
    read_tools(call, conversation);
    openai_read_effort(call, call->body, "reasoning_effort", conversation);
    conversation->template_arguments = field_optional(fields, call->body, "chat_template_kwargs", JSON_OBJECT);
    conversation->omits_reply_opener = !field_bool(fields, call->body, "add_generation_prompt", true);
    fields_refuse(fields, call->body, unsupported, COUNT_OF(unsupported));
}
