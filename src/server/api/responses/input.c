// Reads the conversation of a Responses request.
#include "server/api/responses/input.h"
#include "server/api/common/attachments.h"
#include "server/api/common/thinking_fields.h"
#include "server/api/openai/openai.h"
#include "server/api/responses/store.h"
#include "server/api/responses/tools.h"

typedef struct {
    ResponsesReader base;
    ResponseFinder finder;
    const Fields *fields;
    size_t source_index;
    bool has_spoken;     // something but instructions has been read
    BlockKind last_kind; // of the assistant's items
    const Json *update;  // the last item that changes the effort
} InputReader;

// Codex puts what one agent tells another here, as the model wrote it. Only OpenAI's servers encrypt that, as a Fernet
// token.
static Str read_encrypted_part(InputReader *reader, const Json *part) {
    Str text = field_required_string(reader->fields, part, "encrypted_content");
    bool is_encrypted = str_starts_with(text, STR("gAAAAA")) && str_find(text, STR(" ")) == STR_NOT_FOUND;
    if (!is_encrypted) return text;
    api_leave_out(reader->finder.call, "a part", STR("encrypted_content"));
    return STR("[Encrypted text was left out here.]");
}

static void read_part(InputReader *reader, const Json *part) {
    static const char *const types[] = {
        "input_text",     "output_text", "text",       "refusal",     "encrypted_content",    "thinking",
        "reasoning_text", "input_image", "input_file", "input_audio", "input_video_reference"};
    enum { REFUSAL = 3, ENCRYPTED, THINKING, REASONING };
    const Fields *fields = reader->fields;
    Transcript *transcript = &reader->base.transcript;
    if (!field_expect(fields, part, JSON_OBJECT)) return;
    int type = field_choice(fields, part, "type", types, COUNT_OF(types), 0);
    if (type <= REFUSAL)
        transcript_add_text(transcript, field_required_string(fields, part, type == REFUSAL ? "refusal" : "text"));
    else if (type == ENCRYPTED)
        transcript_add_text(transcript, read_encrypted_part(reader, part));
    else if (type > REASONING)
        transcript_add_text(
            transcript, attachment_read_part(transcript->call, part, str_from(types[type]), transcript->message.role));
    else if (transcript->message.role == ROLE_ASSISTANT)
        transcript_add_reasoning(transcript, field_string(fields, part, type == THINKING ? "thinking" : "text"),
                                 field_string(fields, part, "signature"));
    else
        field_fail(fields, part, "type", "can be '%s' only in a message of the assistant", types[type]);
}

static void read_content(InputReader *reader, const Json *item, const char *key) {
    const Json *content = json_get(item, key);
    if (json_is(content, JSON_STRING))
        transcript_add_text(&reader->base.transcript, content->string);
    else if (!json_is(content, JSON_ARRAY))
        field_fail(reader->fields, item, key, "must be a string or an array of parts");
    for (size_t i = 0; i < json_count(content) && fields_ok(reader->fields); i++) read_part(reader, &content->items[i]);
}

static void begin_message(InputReader *reader, Role role) {
    transcript_begin(&reader->base.transcript, role, reader->source_index);
    reader->has_spoken |= role != ROLE_SYSTEM;
}

static bool may_think_again(const ApiCall *call) {
    const ChatTemplate *chat_template = call->model->chat_template;
    return chat_template && thoughts_recur(chat_template_traits(chat_template)->thoughts);
}

// The items of one reply make one message: reasoning, then text and calls, and more reasoning among them if the model
// writes that. Two texts in a row are two replies.
static void join_reply(InputReader *reader, BlockKind kind) {
    const Transcript *transcript = &reader->base.transcript;
    bool has_text = transcript->text.size > 0, has_calls = transcript->calls.size > 0;
    bool is_late = kind == BLOCK_REASONING
                       ? (has_text || has_calls) && !may_think_again(transcript->call)
                       : kind == BLOCK_TEXT && reader->last_kind == BLOCK_TEXT && has_text && !has_calls;
    reader->last_kind = kind;
    if (!transcript->is_open || transcript->message.role != ROLE_ASSISTANT || is_late)
        begin_message(reader, ROLE_ASSISTANT);
}

static void read_message(InputReader *reader, const Json *item) {
    static const char *const role_names[] = {"system", "developer", "user", "assistant"};
    static const Role roles[] = {ROLE_SYSTEM, ROLE_SYSTEM, ROLE_USER, ROLE_ASSISTANT};
    if (!field_required(reader->fields, item, "role", JSON_STRING)) return;
    Role role = roles[field_choice(reader->fields, item, "role", role_names, COUNT_OF(role_names), 0)];
    if (role == ROLE_ASSISTANT)
        join_reply(reader, BLOCK_TEXT);
    else
        begin_message(reader, role);
    read_content(reader, item, "content");
}

static void read_agent_message(InputReader *reader, const Json *item) {
    begin_message(reader, ROLE_USER);
    read_content(reader, item, "content");
}

// A session that OpenAI has compacted sends this with every request, so a refusal would end it for good.
static void read_compaction(InputReader *reader, const Json *item) {
    api_leave_out(reader->finder.call, "an item", field_string(reader->fields, item, "type"));
    begin_message(reader, ROLE_USER);
    transcript_add_text(&reader->base.transcript,
                        STR("[The earlier part of this conversation was left out here: its summary is encrypted.]"));
}

static void read_time_reminder(InputReader *reader, const Json *item) {
    Buffer text = {0};
    buffer_printf(&text, "The time is now %.*s.",
                  STR_ARGS(field_required_string(reader->fields, item, "current_time")));
    begin_message(reader, ROLE_SYSTEM);
    transcript_add_text(&reader->base.transcript, api_keep(reader->finder.call, &text));
}

static void read_configuration_update(InputReader *reader, const Json *item) {
    static const UnsupportedField unsupported[] = {{"text", NULL}, {"tools", "{}"}};
    fields_refuse(reader->fields, item, unsupported, COUNT_OF(unsupported));
    if (json_get(field_optional(reader->fields, item, "reasoning", JSON_OBJECT), "effort")) reader->update = item;
}

// Clients return any of its three forms. The summary comes last, since another server's is not the whole thought.
static void read_reasoning(InputReader *reader, const Json *item) {
    const Fields *fields = reader->fields;
    const Json *parts = field_optional(fields, item, "content", JSON_ARRAY);
    Buffer text = {0};
    for (size_t i = 0; i < json_count(parts); i++)
        buffer_append_str(&text, field_string(fields, &parts->items[i], "text"));
    Str seal = field_string(fields, item, "encrypted_content");
    const Json *summary = field_optional(fields, item, "summary", JSON_ARRAY);
    bool has_only_summary = text.size == 0 && !is_reasoning_seal(seal);
    for (size_t i = 0; has_only_summary && i < json_count(summary); i++)
        append_reasoning(&text, field_string(fields, &summary->items[i], "text"), STR(""));
    join_reply(reader, BLOCK_REASONING);
    transcript_add_reasoning(&reader->base.transcript, api_keep(reader->finder.call, &text), seal);
}

static void add_call(InputReader *reader, const Json *item, Str name, Str arguments) {
    const Buffer *routes = &reader->base.routes;
    Str flat_name = responses_flat_name(BUFFER_ITEMS(routes, ToolRoute), BUFFER_COUNT(routes, ToolRoute),
                                        field_string(reader->fields, item, "namespace"), name);
    join_reply(reader, BLOCK_CALL);
    transcript_add_call(&reader->base.transcript,
                        (ToolCall){field_string(reader->fields, item, "call_id"), flat_name, arguments});
}

static void read_function_call(InputReader *reader, const Json *item) {
    add_call(reader, item, field_required_string(reader->fields, item, "name"),
             openai_read_arguments(reader->finder.call, item));
}

static void read_custom_call(InputReader *reader, const Json *item) {
    Buffer arguments = {0};
    JsonWriter json = {.out = &arguments};
    json_begin_object(&json, NULL);
    json_put_string(&json, "input", field_required_string(reader->fields, item, "input"));
    json_end_object(&json);
    add_call(reader, item, field_required_string(reader->fields, item, "name"),
             api_keep(reader->finder.call, &arguments));
}

static void read_search_call(InputReader *reader, const Json *item) {
    add_call(reader, item, STR("tool_search"), openai_read_arguments(reader->finder.call, item));
}

static void begin_result(InputReader *reader, const Json *item) {
    begin_message(reader, ROLE_TOOL);
    reader->base.transcript.message.call_id = field_string(reader->fields, item, "call_id");
}

static void read_result(InputReader *reader, const Json *item) {
    begin_result(reader, item);
    read_content(reader, item, "output");
}

// The client ran these for one of OpenAI's models, in a session that now goes on here.
static void read_built_in_call(InputReader *reader, const Json *item) {
    Str type = field_string(reader->fields, item, "type");
    const Json *arguments =
        field_required(reader->fields, item, str_is(type, "apply_patch_call") ? "operation" : "action", JSON_OBJECT);
    if (arguments)
        add_call(reader, item, str_slice(type, 0, type.size - strlen("_call")),
                 api_json_text(reader->finder.call, arguments));
}

static void read_built_in_result(InputReader *reader, const Json *item) {
    const Json *output = json_get(item, "output") ? json_get(item, "output") : json_get(item, "status");
    Transcript *transcript = &reader->base.transcript;
    begin_result(reader, item);
    if (!transcript->message.call_id.data) transcript->message.call_id = field_string(reader->fields, item, "id");
    if (output)
        transcript_add_text(transcript,
                            output->type == JSON_STRING ? output->string : api_json_text(transcript->call, output));
}

static void read_item_tools(InputReader *reader, const Json *item) {
    reader->base.defers = reader->has_spoken;
    responses_read_tools(&reader->base, field_required(reader->fields, item, "tools", JSON_ARRAY));
}

static void read_search_result(InputReader *reader, const Json *item) {
    begin_result(reader, item);
    read_item_tools(reader, item);
}

static void read_additional_tools(InputReader *reader, const Json *item) {
    if (reader->has_spoken) begin_message(reader, ROLE_SYSTEM);
    read_item_tools(reader, item);
}

static void read_item(InputReader *reader, const Json *item);

static void read_reference(InputReader *reader, const Json *item) {
    const Json *found = responses_find_item(&reader->finder, field_required_string(reader->fields, item, "id"));
    if (found) read_item(reader, found);
}

static void read_item(InputReader *reader, const Json *item) {
    static const struct {
        const char *type;
        void (*read)(InputReader *reader, const Json *item); // NULL for the record of what OpenAI's servers did
    } kinds[] = {{"message", read_message},
                 {"reasoning", read_reasoning},
                 {"function_call", read_function_call},
                 {"function_call_output", read_result},
                 {"custom_tool_call", read_custom_call},
                 {"custom_tool_call_output", read_result},
                 {"tool_search_call", read_search_call},
                 {"tool_search_output", read_search_result},
                 {"additional_tools", read_additional_tools},
                 {"item_reference", read_reference},
                 {"agent_message", read_agent_message},
                 {"compaction", read_compaction},
                 {"compaction_summary", read_compaction},
                 {"context_compaction", read_compaction},
                 {"configuration_update", read_configuration_update},
                 {"current_time_reminder", read_time_reminder},
                 {"local_shell_call", read_built_in_call},
                 {"local_shell_call_output", read_built_in_result},
                 {"shell_call", read_built_in_call},
                 {"shell_call_output", read_built_in_result},
                 {"apply_patch_call", read_built_in_call},
                 {"apply_patch_call_output", read_built_in_result},
                 {"mcp_list_tools", NULL},
                 {"mcp_call", NULL},
                 {"clock_call", NULL},
                 {"clock_call_output", NULL},
                 {"reasoning_deadline", NULL},
                 {"web_search_call", NULL},
                 {"file_search_call", NULL},
                 {"image_generation_call", NULL},
                 {"code_interpreter_call", NULL}};
    if (!field_expect(reader->fields, item, JSON_OBJECT)) return;
    Str type = field_string(reader->fields, item, "type");
    if (!type.data) type = json_get(item, "id") && !json_get(item, "role") ? STR("item_reference") : STR("message");
    size_t kind = 0;
    while (kind < COUNT_OF(kinds) && !str_is(type, kinds[kind].type)) kind++;
    if (kind == COUNT_OF(kinds))
        field_fail(reader->fields, item, "type", "is '%.40s', which is not supported", type.data);
    else if (kinds[kind].read)
        kinds[kind].read(reader, item);
    else
        api_leave_out(reader->finder.call, "an item", type);
}

static void read_items(InputReader *reader, const Json *input, bool is_stored) {
    reader->source_index = is_stored ? SOURCE_ELSEWHERE : 0;
    if (json_is(input, JSON_STRING)) {
        begin_message(reader, ROLE_USER);
        transcript_add_text(&reader->base.transcript, input->string);
    } else if (input && input->type != JSON_ARRAY) {
        field_fail(reader->fields, input, NULL, "must be a string or an array of items");
    }
    for (size_t i = 0; i < json_count(input) && fields_ok(reader->fields); i++) {
        if (!is_stored) reader->source_index = i;
        read_item(reader, &input->items[i]);
    }
}

static void read_earlier_responses(InputReader *reader, Str id) {
    Buffer newest_first = {0}; // Json items
    for (const Json *record; id.data && (record = responses_find(&reader->finder, id));) {
        buffer_append(&newest_first, record, sizeof *record);
        id = json_string_or(json_get(record, "previous_response_id"), (Str){0});
    }
    if (newest_first.failed) api_error_set(reader->fields->error, 503, "out of memory");
    for (size_t i = BUFFER_COUNT(&newest_first, Json); i-- > 0 && fields_ok(reader->fields);) {
        read_items(reader, json_get(&BUFFER_ITEMS(&newest_first, Json)[i], "input"), true);
        read_items(reader, json_get(&BUFFER_ITEMS(&newest_first, Json)[i], "output"), true);
    }
    buffer_free(&newest_first);
}

void responses_read_conversation(ApiCall *call, Conversation *conversation) {
    const Fields *fields = &call->fields;
    InputReader reader = {.base.transcript.call = call, .finder.call = call, .fields = fields};
    const Json *tools = field_optional(fields, call->body, "tools", JSON_ARRAY);
    responses_read_tools(&reader.base, tools);
    Str instructions = field_string(fields, call->body, "instructions");
    if (instructions.size) {
        transcript_begin(&reader.base.transcript, ROLE_SYSTEM, SOURCE_ELSEWHERE);
        transcript_add_text(&reader.base.transcript, instructions);
    }
    read_earlier_responses(&reader, field_string(fields, call->body, "previous_response_id"));
    read_items(&reader, json_get(call->body, "input"), false);
    transcript_finish(&reader.base.transcript, conversation);
    if (!conversation->message_count) field_fail(fields, call->body, "input", "must have at least one message");
    if (json_count(tools) && conversation->tool_count == 0)
        field_fail(fields, tools, NULL, "has only built-in tools, which Hearth lacks");

    ResponseState *state = call->state;
    state->route_count = BUFFER_COUNT(&reader.base.routes, ToolRoute);
    state->routes = (const void *)api_keep(call, &reader.base.routes).data;
    read_thinking(call, reader.update, conversation);
}
