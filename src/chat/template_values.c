#include "chat/template_values.h"

#include "base/buffer.h"

enum { MEMBERS_MAX = 7 };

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

static Json result_value(Arena *arena, const Message *turn, const Message *result) {
    Str name = result->name;
    for (size_t i = 0; i < turn->call_count; i++)
        if (str_equal(turn->calls[i].id, result->call_id)) name = turn->calls[i].name;
    Members members = {0};
    if (name.size) add(&members, "name", template_string(arena, name));
    add(&members, "response", template_string(arena, result->text));
    return object_of(arena, &members);
}

// A turn's results follow it, with at most system messages among them.
static size_t results_end(const Conversation *conversation, size_t turn) {
    const Message *messages = conversation->messages;
    size_t end = turn + 1;
    while (end < conversation->message_count && (messages[end].role == ROLE_TOOL || messages[end].role == ROLE_SYSTEM))
        end++;
    return end;
}

static Json results_value(Arena *arena, const Message *turn, const Message *end) {
    Json *values = ARENA_NEW(arena, Json, (size_t)(end - turn));
    size_t count = 0;
    for (const Message *message = turn + 1; values && message < end; message++)
        if (message->role == ROLE_TOOL) values[count++] = result_value(arena, turn, message);
    return array_of(values, count);
}

static Json message_value(Arena *arena, const Message *message, Json results) {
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
    if (results.count) add(&members, "tool_responses", results);
    return object_of(arena, &members);
}

static Json joined_system_value(Arena *arena, const Message *messages, size_t count) {
    Buffer text = {0};
    for (size_t i = 0; i < count; i++) {
        if (i) buffer_append_text(&text, "\n\n");
        buffer_append_str(&text, messages[i].text);
    }
    arena->failed |= text.failed;
    Json value = message_value(arena, &(Message){.role = ROLE_SYSTEM, .text = buffer_str(&text)}, array_of(NULL, 0));
    buffer_free(&text);
    return value;
}

Json template_messages(Arena *arena, const Conversation *conversation, const TemplateTraits *traits) {
    bool takes_late_system = traits->takes_late_system;
    const Message *messages = conversation->messages;
    Json *values = ARENA_NEW(arena, Json, conversation->message_count);
    if (!values) return array_of(NULL, 0);

    size_t joined = 0, count = 0;
    while (!takes_late_system && joined < conversation->message_count && messages[joined].role == ROLE_SYSTEM) joined++;
    if (joined) values[count++] = joined_system_value(arena, messages, joined);
    for (size_t i = joined, embedded_end = 0; i < conversation->message_count; i++) {
        Message message = messages[i];
        if (message.role == ROLE_SYSTEM && !takes_late_system) message.role = ROLE_USER;
        Json results = array_of(NULL, 0);
        if (traits->embeds_results && message.call_count) {
            embedded_end = results_end(conversation, i);
            results = results_value(arena, &messages[i], &messages[embedded_end]);
        } else if (traits->embeds_results && message.role == ROLE_TOOL) {
            if (i < embedded_end) continue;
            message.role = ROLE_USER; // it answers no call, so the template would drop it
        }
        values[count++] = message_value(arena, &message, results);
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
