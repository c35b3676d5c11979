// Reads the conversation of a Chat Completions request.
#include "server/api/common/attachments.h"
#include "server/api/common/thinking_fields.h"
#include "server/api/common/transcript.h"
#include "server/api/openai/openai.h"

// Mistral's clients send a list of text parts as the thought.
static void read_thought(const Fields *fields, const Json *part, Buffer *reasoning) {
    const Json *thought = json_get(part, "thinking") ? json_get(part, "thinking") : json_get(part, "text");
    if (json_is(thought, JSON_ARRAY)) {
        for (size_t i = 0; i < thought->count; i++)
            buffer_append_str(reasoning, field_required_string(fields, &thought->items[i], "text"));
    } else {
        Str text = thought && field_expect(fields, thought, JSON_STRING) ? thought->string : STR("");
        append_reasoning(reasoning, text, field_string(fields, part, "signature"));
    }
}

static void read_part(ApiCall *call, const Json *part, Role role, Buffer *text, Buffer *reasoning) {
    static const char *const types[] = {"text",      "input_text",        "output_text", "refusal", "thinking",
                                        "reasoning", "redacted_thinking", "image_url",   "image",   "input_image",
                                        "video_url", "audio_url",         "input_audio", "file"};
    enum { REFUSAL = 3, REDACTED = 6 };
    const Fields *fields = &call->fields;
    if (!field_expect(fields, part, JSON_OBJECT)) return;
    int type = field_choice(fields, part, "type", types, COUNT_OF(types), 0);
    if (type <= REFUSAL)
        buffer_append_str(text, field_required_string(fields, part, type == REFUSAL ? "refusal" : "text"));
    else if (type > REDACTED)
        buffer_append_str(text, attachment_read_part(call, part, str_from(types[type]), role));
    else if (role != ROLE_ASSISTANT)
        field_fail(fields, part, "type", "can be '%s' only in a message of the assistant", types[type]);
    else if (type == REDACTED)
        api_leave_out(call, "a part", str_from(types[type]));
    else
        read_thought(fields, part, reasoning);
}

// Parts join with nothing between them, as templates that take parts join them.
static void read_content(ApiCall *call, const Json *content, Message *message) {
    if (content->type == JSON_STRING) {
        message->text = content->string;
        return;
    }
    if (content->type != JSON_ARRAY) {
        field_fail(&call->fields, content, NULL, "must be a string or an array of parts");
        return;
    }
    Buffer text = {0}, reasoning = {0};
    for (size_t i = 0; i < content->count && fields_ok(&call->fields); i++)
        read_part(call, &content->items[i], message->role, &text, &reasoning);
    message->text = api_keep(call, &text);
    if (reasoning.size || reasoning.failed) message->reasoning = api_keep(call, &reasoning);
    buffer_free(&reasoning);
}

// Gateways return it in several members at once, so the first that has any counts.
static Str read_reasoning(ApiCall *call, const Json *entry, Str of_parts) {
    const Fields *fields = &call->fields;
    Str usual = field_string(fields, entry, "reasoning_content");
    const Str texts[] = {usual, json_string_or(json_get(entry, "reasoning"), (Str){0}),
                         json_string_or(json_get(entry, "thinking"), (Str){0}), of_parts};
    for (size_t i = 0; i < COUNT_OF(texts); i++)
        if (texts[i].size) return texts[i];
    const Json *list = field_optional(fields, entry, "thinking_blocks", JSON_ARRAY);  // LiteLLM's
    if (!list) list = field_optional(fields, entry, "reasoning_details", JSON_ARRAY); // OpenRouter's
    if (!list) return usual.data ? usual : texts[1];
    Buffer reasoning = {0};
    for (size_t i = 0; i < list->count; i++) read_thought(fields, &list->items[i], &reasoning);
    return api_keep(call, &reasoning);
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
        read_content(call, content, message);
    else if (message->role == ROLE_SYSTEM || message->role == ROLE_USER)
        field_fail(fields, entry, "content", "is required");

    if (message->role == ROLE_TOOL) message->call_id = field_string(fields, entry, "tool_call_id");
    if (message->role != ROLE_ASSISTANT) return;
    if (!content) message->text = field_string(fields, entry, "refusal");
    if (json_get(entry, "audio")) api_leave_out_attachment(call, STR("audio"));
    field_refuse(fields, json_get(entry, "function_call"), NULL);
    message->reasoning = read_reasoning(call, entry, message->reasoning);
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

// Clients move this member to their newest tool or message, so keeping it would change the prompt's opening.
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

// The assistant's last message is continued unless the request says how its prompt is to end.
static void read_ending(ApiCall *call, Conversation *conversation) {
    const Fields *fields = &call->fields;
    if (!fields_ok(fields)) return;
    size_t last = conversation->message_count - 1;
    const Json *opens = field_optional(fields, call->body, "add_generation_prompt", JSON_BOOL);
    const Json *asked = field_optional(fields, call->body, "continue_final_message", JSON_BOOL);
    const Json *prefix = field_optional(fields, json_at(json_get(call->body, "messages"), last), "prefix", JSON_BOOL);
    if (!asked || (prefix && prefix->boolean)) asked = prefix;
    bool ends_with_turn = conversation->messages[last].role == ROLE_ASSISTANT;
    conversation->omits_reply_opener = opens && !opens->boolean;
    conversation->continues = ends_with_turn && (asked ? asked->boolean : !opens);
    if (!asked || !asked->boolean) return;
    if (!ends_with_turn) field_fail(fields, asked, NULL, "needs the last message to be the assistant's");
    if (conversation->messages[last].call_count) field_fail(fields, asked, NULL, "cannot continue tool calls");
    if (opens && opens->boolean) field_fail(fields, asked, NULL, "cannot be true when 'add_generation_prompt' is");
}

void openai_read_conversation(ApiCall *call, Conversation *conversation) {
    read_messages(call, conversation);
    read_tools(call, conversation);
    read_ending(call, conversation);
    read_thinking(call, NULL, conversation);
}
