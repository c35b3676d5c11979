#include "chat/template_values.h"

#include "base/buffer.h"

enum { MEMBERS_MAX = 6 };

typedef struct {
    Str keys[MEMBERS_MAX];
    Json values[MEMBERS_MAX];
    size_t count;
} Members;

static void add(Members *members, const char *key, Json value) {
    members->keys[members->count] = str_from(key);
    members->values[members->count++] = value;
}

static Json object_of(Arena *arena, const Members *members) {
    return (Json){.type = JSON_OBJECT,
                  .count = members->count,
                  .items = arena_copy(arena, members->values, members->count * sizeof(Json)),
                  .keys = arena_copy(arena, members->keys, members->count * sizeof(Str))};
}

static Json array_of(const Json *items, size_t count) {
    return (Json){.type = JSON_ARRAY, .count = count, .items = items};
}

static Json constant(const char *text) {
    return (Json){.type = JSON_STRING, .string = str_from(text)};
}

Json template_string(Arena *arena, Str text) {
    return (Json){.type = JSON_STRING, .string = arena_str(arena, text)};
}

// Templates iterate over arguments, so text that is no JSON object becomes the one argument "arguments".
static Json arguments_value(Arena *arena, Str arguments) {
    Error ignored;
    const Json *parsed = json_parse(arena, arguments, &ignored);
    if (json_is(parsed, JSON_OBJECT)) return *parsed;
    Members members = {0};
    if (str_trim(arguments).size) add(&members, "arguments", template_string(arena, arguments));
    return object_of(arena, &members);
}

static Json call_value(Arena *arena, const ToolCall *call) {
    Members function = {0}, entry = {0};
    add(&function, "name", template_string(arena, call->name));
    add(&function, "arguments", arguments_value(arena, call->arguments));
    if (call->id.size) add(&entry, "id", template_string(arena, call->id));
    add(&entry, "type", constant("function"));
    add(&entry, "function", object_of(arena, &function));
    return object_of(arena, &entry);
}

static Json message_value(Arena *arena, const Message *message) {
    static const char *const role_names[] = {"system", "user", "assistant", "tool"};
    Members members = {0};
    add(&members, "role", constant(role_names[message->role]));
    add(&members, "content", template_string(arena, message->text));
    if (message->reasoning.data) add(&members, "reasoning_content", template_string(arena, message->reasoning));
    if (message->name.size) add(&members, "name", template_string(arena, message->name));
    if (message->call_id.size) add(&members, "tool_call_id", template_string(arena, message->call_id));
    if (message->call_count) {
        Json *calls = ARENA_NEW(arena, Json, message->call_count);
        for (size_t i = 0; calls && i < message->call_count; i++) calls[i] = call_value(arena, &message->calls[i]);
        add(&members, "tool_calls", array_of(calls, message->call_count));
    }
    return object_of(arena, &members);
}

static Json joined_system_value(Arena *arena, const Message *messages, size_t count) {
    Buffer text = {0};
    for (size_t i = 0; i < count; i++) {
        if (i) buffer_append_text(&text, "\n\n");
        buffer_append_str(&text, messages[i].text);
    }
    arena->failed |= text.failed;
    Json value = message_value(arena, &(Message){.role = ROLE_SYSTEM, .text = buffer_str(&text)});
    buffer_free(&text);
    return value;
}

Json template_messages(Arena *arena, const Conversation *conversation, bool takes_late_system) {
    const Message *messages = conversation->messages;
    Json *values = ARENA_NEW(arena, Json, conversation->message_count);
    if (!values) return array_of(NULL, 0);

    size_t joined = 0, count = 0;
    while (!takes_late_system && joined < conversation->message_count && messages[joined].role == ROLE_SYSTEM) joined++;
    if (joined) values[count++] = joined_system_value(arena, messages, joined);
    for (size_t i = joined; i < conversation->message_count; i++) {
        Message message = messages[i];
        if (message.role == ROLE_SYSTEM && !takes_late_system) message.role = ROLE_USER;
        values[count++] = message_value(arena, &message);
    }
    return array_of(values, count);
}

static Json tool_value(Arena *arena, const Tool *tool) {
    if (tool->definition) return *tool->definition;
    Members function = {0}, entry = {0};
    add(&function, "name", template_string(arena, tool->name));
    add(&function, "description", template_string(arena, tool->description));
    if (tool->parameters) add(&function, "parameters", *tool->parameters);
    add(&entry, "type", constant("function"));
    add(&entry, "function", object_of(arena, &function));
    return object_of(arena, &entry);
}

Json template_tools(Arena *arena, const Conversation *conversation) {
    if (conversation->tool_count == 0) return (Json){.type = JSON_NULL};
    Json *values = ARENA_NEW(arena, Json, conversation->tool_count);
    for (size_t i = 0; values && i < conversation->tool_count; i++)
        values[i] = tool_value(arena, &conversation->tools[i]);
    return array_of(values, conversation->tool_count);
}
