// Reads the conversation of a Responses request.
#include "server/openai.h"
#include "server/responses.h"

typedef struct {
    ResponsesReader base;
    ResponseFinder finder;
    const Fields *fields;
    size_t source_index;
    bool has_spoken;     // something but instructions has been read
    BlockKind last_kind; // of the assistant's items
} Reader;

static void read_part(Reader *reader, const Json *part) {
    static const char *const types[] = {"input_text",  "output_text", "text",       "refusal",
                                        "input_image", "input_file",  "input_audio"};
    enum { REFUSAL = 3 };
    const Fields *fields = reader->fields;
    if (!field_expect(fields, part, JSON_OBJECT)) return;
    int type = field_choice(fields, part, "type", types, COUNT_OF(types), 0);
    Str text = STR(ATTACHMENT_NOTE);
    if (type <= REFUSAL) text = field_required_string(fields, part, type == REFUSAL ? "refusal" : "text");
    transcript_add_text(&reader->base.transcript, text);
}

static void read_content(Reader *reader, const Json *item, const char *key) {
    const Json *content = json_get(item, key);
    if (json_is(content, JSON_STRING))
        transcript_add_text(&reader->base.transcript, content->string);
    else if (!json_is(content, JSON_ARRAY))
        field_fail(reader->fields, item, key, "must be a string or an array of parts");
    for (size_t i = 0; i < json_count(content) && fields_ok(reader->fields); i++) read_part(reader, &content->items[i]);
}

static void begin_message(Reader *reader, Role role) {
    transcript_begin(&reader->base.transcript, role, reader->source_index);
    reader->has_spoken |= role != ROLE_SYSTEM;
}

static bool may_think_again(const ApiCall *call) {
    const ChatTemplate *chat_template = call->model->chat_template;
    return chat_template && thoughts_recur(chat_template_traits(chat_template)->thoughts);
}

// The items of one reply make one message: reasoning, then text and calls, and more reasoning among them if the model
// writes that. Two texts in a row are two replies.
static void join_reply(Reader *reader, BlockKind kind) {
    const Transcript *transcript = &reader->base.transcript;
    bool has_text = transcript->text.size > 0, has_calls = transcript->calls.size > 0;
    bool is_late = kind == BLOCK_REASONING
                       ? (has_text || has_calls) && !may_think_again(transcript->call)
                       : kind == BLOCK_TEXT && reader->last_kind == BLOCK_TEXT && has_text && !has_calls;
    reader->last_kind = kind;
    if (!transcript->is_open || transcript->message.role != ROLE_ASSISTANT || is_late)
        begin_message(reader, ROLE_ASSISTANT);
}

static void read_message(Reader *reader, const Json *item) {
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

static void read_reasoning(Reader *reader, const Json *item) {
    const Fields *fields = reader->fields;
    const Json *parts = field_optional(fields, item, "content", JSON_ARRAY);
    Buffer text = {0};
    for (size_t i = 0; i < json_count(parts); i++)
        buffer_append_str(&text, field_string(fields, &parts->items[i], "text"));
    join_reply(reader, BLOCK_REASONING);
    transcript_add_reasoning(&reader->base.transcript, api_keep(reader->finder.call, &text),
                             field_string(fields, item, "encrypted_content"));
}

static void add_call(Reader *reader, const Json *item, Str name, Str arguments) {
    const Buffer *routes = &reader->base.routes;
    Str flat_name = responses_flat_name(BUFFER_ITEMS(routes, ToolRoute), BUFFER_COUNT(routes, ToolRoute),
                                        field_string(reader->fields, item, "namespace"), name);
    join_reply(reader, BLOCK_CALL);
    transcript_add_call(&reader->base.transcript,
                        (ToolCall){field_string(reader->fields, item, "call_id"), flat_name, arguments});
}

static void read_function_call(Reader *reader, const Json *item) {
    add_call(reader, item, field_required_string(reader->fields, item, "name"),
             openai_read_arguments(reader->finder.call, item));
}

static void read_custom_call(Reader *reader, const Json *item) {
    Buffer arguments = {0};
    JsonWriter json = {.out = &arguments};
    json_begin_object(&json, NULL);
    json_put_string(&json, "input", field_required_string(reader->fields, item, "input"));
    json_end_object(&json);
    add_call(reader, item, field_required_string(reader->fields, item, "name"),
             api_keep(reader->finder.call, &arguments));
}

static void read_search_call(Reader *reader, const Json *item) {
    add_call(reader, item, STR("tool_search"), openai_read_arguments(reader->finder.call, item));
}

static void begin_result(Reader *reader, const Json *item) {
    begin_message(reader, ROLE_TOOL);
    reader->base.transcript.message.call_id = field_string(reader->fields, item, "call_id");
}

static void read_result(Reader *reader, const Json *item) {
    begin_result(reader, item);
    read_content(reader, item, "output");
}

static void read_item_tools(Reader *reader, const Json *item) {
    reader->base.defers = reader->has_spoken;
    responses_read_tools(&reader->base, field_required(reader->fields, item, "tools", JSON_ARRAY));
}

static void read_search_result(Reader *reader, const Json *item) {
    begin_result(reader, item);
    read_item_tools(reader, item);
}

static void read_additional_tools(Reader *reader, const Json *item) {
    if (reader->has_spoken) begin_message(reader, ROLE_SYSTEM);
    read_item_tools(reader, item);
}

static void read_item(Reader *reader, const Json *item);

static void read_reference(Reader *reader, const Json *item) {
    const Json *found = responses_find_item(&reader->finder, field_required_string(reader->fields, item, "id"));
    if (found) read_item(reader, found);
}

static void read_item(Reader *reader, const Json *item) {
    static const struct {
        const char *type;
        void (*read)(Reader *reader, const Json *item); // NULL for the record of what OpenAI's servers did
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
}

static void read_items(Reader *reader, const Json *input, bool is_stored) {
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

static void read_earlier_responses(Reader *reader, Str id) {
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
    Reader reader = {.base.transcript.call = call, .finder.call = call, .fields = fields};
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
    if (!reader.has_spoken) field_fail(fields, call->body, "input", "must have at least one message of the user");
    if (json_count(tools) && conversation->tool_count == 0)
        field_fail(fields, tools, NULL, "has only built-in tools, which Hearth lacks");

    ResponseState *state = call->state;
    state->route_count = BUFFER_COUNT(&reader.base.routes, ToolRoute);
    state->routes = (const void *)api_keep(call, &reader.base.routes).data;
    openai_read_effort(call, field_optional(fields, call->body, "reasoning", JSON_OBJECT), "effort", conversation);
    conversation->template_arguments = field_optional(fields, call->body, "chat_template_kwargs", JSON_OBJECT);
}
