// Reads the conversation of a Messages request.
#include "server/api/anthropic/anthropic.h"
#include "server/api/common/attachments.h"
#include "server/api/common/thinking_fields.h"
#include "server/api/common/transcript.h"

typedef struct {
    Transcript transcript;
    const Fields *fields;
    Buffer waiting;     // Tool items with "defer_loading", which the model sees only once a result refers to them
    size_t last_user;   // the index of that role's last message
    const Json *update; // the last message with an effort
    bool skips_text;    // of a message that has been cleared
} MessagesReader;

static void read_content(MessagesReader *reader, const Json *content);

// False if the request has no such tool.
static bool offer_tool(MessagesReader *reader, Str name) {
    const Tool named = {.name = name};
    const Tool *tool =
        transcript_has_tool(&reader->transcript, name)
            ? &named
            : tool_named(BUFFER_ITEMS(&reader->waiting, Tool), BUFFER_COUNT(&reader->waiting, Tool), name);
    if (tool) transcript_defer_tool(&reader->transcript, tool);
    return tool != NULL;
}

static void read_reference(MessagesReader *reader, const Json *block) {
    Str name = field_required_string(reader->fields, block, "tool_name");
    if (!offer_tool(reader, name)) transcript_add_text(&reader->transcript, name);
}

static Str describe_tool(ApiCall *call, const Json *entry) {
    Str description = field_string(&call->fields, entry, "description");
    const Json *examples = field_optional(&call->fields, entry, "input_examples", JSON_ARRAY);
    if (json_count(examples) == 0) return description;
    Buffer text = {0};
    buffer_printf(&text, "%.*s\n\nExamples of its input: ", STR_ARGS(description));
    json_put_value(&(JsonWriter){.out = &text}, NULL, examples);
    return api_keep(call, &text);
}

// False for a built-in one.
static bool read_tool(MessagesReader *reader, const Json *entry, Tool *tool) {
    const Fields *fields = reader->fields;
    Str type = field_string(fields, entry, "type");
    if (type.data && !str_is(type, "custom")) {
        api_leave_out(reader->transcript.call, "a built-in tool", type);
        return false;
    }
    *tool = (Tool){.name = field_required_string(fields, entry, "name"),
                   .description = describe_tool(reader->transcript.call, entry),
                   .parameters = field_required(fields, entry, "input_schema", JSON_OBJECT),
                   .strict = field_bool(fields, entry, "strict", false)};
    return fields_ok(fields);
}

static void read_tool_change(MessagesReader *reader, const Json *block, bool adds) {
    const Fields *fields = reader->fields;
    ApiCall *call = reader->transcript.call;
    const Json *target = field_required(fields, block, "tool", JSON_OBJECT);
    Str type = field_required_string(fields, target, "type");
    Tool tool;
    if (adds && str_is(type, "tool_definition")) {
        if (read_tool(reader, field_required(fields, target, "definition", JSON_OBJECT), &tool))
            transcript_define_tool(&reader->transcript, &tool);
    } else if (str_starts_with(type, STR("mcp_"))) {
        api_leave_out(call, "a change of tools", type);
    } else if (!str_is(type, "tool_reference")) {
        field_fail(fields, target, "type", "cannot be '%.40s' here", type.data);
    } else if (!adds) {
        transcript_remove_tool(&reader->transcript, field_required_string(fields, target, "name"));
    } else if (!offer_tool(reader, field_required_string(fields, target, "name"))) {
        warnings_add(&call->warnings, "a tool_addition was left out: '%.128s' is not among the tools",
                     field_required_string(fields, target, "name").data);
    }
}

static void read_attachment(MessagesReader *reader, const Json *block, Str type) {
    Transcript *transcript = &reader->transcript;
    transcript_add_text(transcript, attachment_read_part(transcript->call, block, type, transcript->message.role));
}

static void read_document(MessagesReader *reader, const Json *block) {
    const Json *source = field_required(reader->fields, block, "source", JSON_OBJECT), *type = json_get(source, "type");
    transcript_add_text(&reader->transcript, field_string(reader->fields, block, "title"));
    transcript_add_text(&reader->transcript, field_string(reader->fields, block, "context"));
    if (json_is_text(type, "text"))
        transcript_add_text(&reader->transcript, field_required_string(reader->fields, source, "data"));
    else if (json_is_text(type, "content"))
        read_content(reader, json_get(source, "content"));
    else
        read_attachment(reader, block, STR("document"));
}

static void read_search_result(MessagesReader *reader, const Json *block) {
    transcript_add_text(&reader->transcript, field_string(reader->fields, block, "title"));
    transcript_add_text(&reader->transcript, field_string(reader->fields, block, "source"));
    read_content(reader, json_get(block, "content"));
}

static void read_call(MessagesReader *reader, const Json *block) {
    const Json *input = json_get(block, "input");
    ToolCall call = {.id = field_required_string(reader->fields, block, "id"),
                     .name = field_required_string(reader->fields, block, "name")};
    if (input)
        call.arguments = input->type == JSON_STRING ? input->string : api_json_text(reader->transcript.call, input);
    transcript_add_call(&reader->transcript, call);
}

// What only Anthropic's own servers can have made, or read.
static bool is_hosted(Str type) {
    return str_is(type, "redacted_thinking") || str_is(type, "mcp_tool_listing") ||
           str_ends_with(type, STR("_tool_use")) || str_ends_with(type, STR("_tool_result"));
}

static void read_block(MessagesReader *reader, const Json *block) {
    const Fields *fields = reader->fields;
    Transcript *transcript = &reader->transcript;
    if (!field_expect(fields, block, JSON_OBJECT)) return;
    Str type = field_required_string(fields, block, "type");
    bool is_assistant = transcript->message.role == ROLE_ASSISTANT;
    if (json_bool_or(json_get(json_get(block, "citations"), "enabled"), false))
        warnings_add(&transcript->call->warnings, "'citations' was ignored: this model makes none");
    if (str_is(type, "text"))
        transcript_add_text(transcript, reader->skips_text ? STR("") : field_required_string(fields, block, "text"));
    else if (str_is(type, "thinking") && is_assistant)
        transcript_add_reasoning(transcript, field_string(fields, block, "thinking"),
                                 field_string(fields, block, "signature"));
    else if (str_is(type, "tool_use") && is_assistant)
        read_call(reader, block);
    else if (str_is(type, "tool_reference"))
        read_reference(reader, block);
    else if (str_is(type, "tool_addition") || str_is(type, "tool_removal"))
        read_tool_change(reader, block, str_is(type, "tool_addition"));
    else if (str_is(type, "document"))
        read_document(reader, block);
    else if (str_is(type, "search_result"))
        read_search_result(reader, block);
    else if (str_is(type, "image") || str_is(type, "container_upload") || str_is(type, "browser_state"))
        read_attachment(reader, block, type);
    else if (is_hosted(type))
        api_leave_out(transcript->call, "a block", type);
    else if (!str_is(type, "fallback")) // a mark that no model reads
        field_fail(fields, block, "type", "cannot be '%.40s' here", type.data);
}

static void read_content(MessagesReader *reader, const Json *content) {
    if (json_is(content, JSON_STRING))
        transcript_add_text(&reader->transcript, content->string);
    else if (content && content->type != JSON_ARRAY)
        field_fail(reader->fields, content, NULL, "must be a string or an array of blocks");
    for (size_t i = 0; i < json_count(content) && fields_ok(reader->fields); i++)
        read_block(reader, &content->items[i]);
}

static bool is_result(const Json *block) {
    return json_is_text(json_get(block, "type"), "tool_result");
}

static void read_result(MessagesReader *reader, const Json *block, size_t index) {
    Transcript *transcript = &reader->transcript;
    transcript_begin(transcript, ROLE_TOOL, index);
    transcript->message.call_id = field_required_string(reader->fields, block, "tool_use_id");
    if (field_bool(reader->fields, block, "is_error", false) || json_is_text(json_get(block, "status"), "failed"))
        transcript_add_text(transcript, STR("Error:\n"));
    read_content(reader, json_get(block, "content"));
}

// Each result becomes a message, and whatever else the user sent follows them.
static void read_user_blocks(MessagesReader *reader, const Json *blocks, size_t index) {
    size_t result_count = 0;
    for (size_t i = 0; i < blocks->count && fields_ok(reader->fields); i++) {
        if (!is_result(&blocks->items[i])) continue;
        read_result(reader, &blocks->items[i], index);
        result_count++;
    }
    if (result_count && result_count == blocks->count) return;
    transcript_begin(&reader->transcript, ROLE_USER, index);
    for (size_t i = 0; i < blocks->count && fields_ok(reader->fields); i++)
        if (!is_result(&blocks->items[i])) read_block(reader, &blocks->items[i]);
}

static void read_system_message(MessagesReader *reader, const Json *entry, size_t index) {
    static const char *const clearings[] = {"never", "next_user_message"};
    const Json *content = json_get(entry, "content");
    if (json_get(field_optional(reader->fields, entry, "output_config", JSON_OBJECT), "effort")) reader->update = entry;
    bool is_cleared =
        field_choice(reader->fields, entry, "clear_at", clearings, COUNT_OF(clearings), 0) && index < reader->last_user;
    if (!content || (is_cleared && content->type == JSON_STRING)) return;
    transcript_begin(&reader->transcript, ROLE_SYSTEM, index);
    reader->skips_text = is_cleared;
    read_content(reader, content);
    reader->skips_text = false;
    // An empty message is left out, because a template might render it as an empty turn of the user.
    transcript_drop_if_empty(&reader->transcript);
}

static void read_message(MessagesReader *reader, const Json *entry, size_t index) {
    static const char *const roles[] = {[ROLE_SYSTEM] = "system", [ROLE_USER] = "user", [ROLE_ASSISTANT] = "assistant"};
    const Fields *fields = reader->fields;
    if (!field_expect(fields, entry, JSON_OBJECT) || !field_required(fields, entry, "role", JSON_STRING)) return;
    Role role = (Role)field_choice(fields, entry, "role", roles, COUNT_OF(roles), ROLE_USER);
    const Json *content = json_get(entry, "content");
    if (!content && role != ROLE_SYSTEM) field_fail(fields, entry, "content", "is required");
    if (role == ROLE_SYSTEM) {
        read_system_message(reader, entry, index);
    } else if (role == ROLE_USER && json_is(content, JSON_ARRAY)) {
        read_user_blocks(reader, content, index);
    } else if (content) {
        transcript_begin(&reader->transcript, role, index);
        read_content(reader, content);
    }
}

// Claude Code opens its system prompt with a line for billing, which differs between requests of one conversation.
static void add_system_text(Transcript *transcript, Str text) {
    if (str_starts_with(text, STR("x-anthropic-billing-header:"))) {
        size_t line_end = str_find(text, STR("\n"));
        text = str_slice(text, line_end == STR_NOT_FOUND ? text.size : line_end + 1, text.size);
    }
    if (text.size == 0) return;
    if (!transcript->is_open) transcript_begin(transcript, ROLE_SYSTEM, SOURCE_ELSEWHERE);
    transcript_add_text(transcript, text);
}

static void read_system(MessagesReader *reader, const Json *system) {
    if (json_is(system, JSON_STRING))
        add_system_text(&reader->transcript, system->string);
    else if (system && system->type != JSON_ARRAY)
        field_fail(reader->fields, system, NULL, "must be a string or an array of text blocks");
    for (size_t i = 0; i < json_count(system) && fields_ok(reader->fields); i++)
        if (field_expect(reader->fields, &system->items[i], JSON_OBJECT))
            add_system_text(&reader->transcript, field_required_string(reader->fields, &system->items[i], "text"));
}

static bool asks_server_to_search(const Json *tools) {
    for (size_t i = 0; i < json_count(tools); i++)
        if (str_starts_with(json_string_or(json_get(&tools->items[i], "type"), STR("")), STR("tool_search_tool")))
            return true;
    return false;
}

static void read_tools(MessagesReader *reader, const Json *tools) {
    const Fields *fields = reader->fields;
    if (json_count(tools) > TOOLS_MAX) field_fail(fields, tools, NULL, "may have at most %d items", TOOLS_MAX);
    bool defers = !asks_server_to_search(tools); // nothing here would find a deferred tool
    for (size_t i = 0; i < json_count(tools) && fields_ok(fields); i++) {
        const Json *entry = &tools->items[i];
        if (!field_expect(fields, entry, JSON_OBJECT)) return;
        Tool tool;
        if (!read_tool(reader, entry, &tool)) continue;
        if (field_bool(fields, entry, "defer_loading", false) && defers)
            buffer_append(&reader->waiting, &tool, sizeof tool);
        else
            transcript_list_tool(&reader->transcript, &tool);
    }
    if (json_count(tools) && reader->transcript.tools.size == 0 && reader->waiting.size == 0)
        field_fail(fields, tools, NULL, "has only built-in tools, which Hearth lacks");
}

void anthropic_read_conversation(ApiCall *call, Conversation *conversation) {
    const Fields *fields = &call->fields;
    MessagesReader reader = {.transcript = {.call = call}, .fields = fields};
    const Json *messages = field_required(fields, call->body, "messages", JSON_ARRAY);
    if (messages && messages->count == 0) field_fail(fields, messages, NULL, "must have at least one message");
    read_tools(&reader, field_optional(fields, call->body, "tools", JSON_ARRAY));
    read_system(&reader, json_get(call->body, "system"));
    for (size_t i = 0; i < json_count(messages); i++)
        if (json_is_text(json_get(json_at(messages, i), "role"), "user")) reader.last_user = i;
    for (size_t i = 0; messages && i < messages->count && fields_ok(fields); i++)
        read_message(&reader, &messages->items[i], i);
    if (reader.waiting.failed) api_error_set(&call->error, 503, "out of memory");
    buffer_free(&reader.waiting);
    transcript_finish(&reader.transcript, conversation);
    conversation->continues = fields_ok(fields) && conversation->message_count &&
                              conversation->messages[conversation->message_count - 1].role == ROLE_ASSISTANT;
    read_thinking(call, reader.update, conversation);
}
