#include "server/api/common/transcript.h"

#include "base/utf8.h"
#include "chat/picture_marks.h"

#include <sodium.h>

// A seal is this prefix followed by the reasoning in base64. Together they are valid base64, as clients expect.
#define SEAL_PREFIX "aGVhcnRoIDE6" // "hearth 1:"

static void end_message(Transcript *self) {
    if (!self->is_open) return;
    Message *message = &self->message;
    message->text = api_keep(self->call, &self->text);
    if (self->has_reasoning) message->reasoning = api_keep(self->call, &self->reasoning);
    message->call_count = BUFFER_COUNT(&self->calls, ToolCall);
    if (message->call_count || self->calls.failed)
        message->calls = (const void *)api_keep(self->call, &self->calls).data;
    buffer_append(&self->messages, message, sizeof *message);
    self->is_open = self->has_reasoning = false;
}

void transcript_begin(Transcript *self, Role role, size_t source_index) {
    end_message(self);
    self->message = (Message){.role = role, .source_index = source_index};
    self->is_open = true;
}

static void append_paragraph(Buffer *out, Str text) {
    bool touches_picture = picture_mark_ends(buffer_str(out)) || picture_mark_begins(text); // as templates join parts
    if (out->size && text.size && out->data[out->size - 1] != '\n' && text.data[0] != '\n' && !touches_picture)
        buffer_append_text(out, "\n\n");
    buffer_append_str(out, text);
}

void transcript_add_text(Transcript *self, Str text) {
    // An assistant's blocks are pieces of one reply's text.
    (self->message.role == ROLE_ASSISTANT ? buffer_append_str : append_paragraph)(&self->text, text);
}

void transcript_add_call(Transcript *self, ToolCall call) {
    buffer_append(&self->calls, &call, sizeof call);
}

void transcript_drop_if_empty(Transcript *self) {
    if (self->text.size || self->text.failed) return;
    buffer_free(&self->text);
    self->is_open = false;
}

bool is_reasoning_seal(Str seal) {
    return str_starts_with(seal, STR(SEAL_PREFIX));
}

static bool unseal(Str seal, Buffer *out) {
    if (!is_reasoning_seal(seal)) return false;
    Str encoded = str_slice(seal, strlen(SEAL_PREFIX), seal.size);
    size_t size = 0;
    char *decoded = buffer_extend(out, encoded.size);
    if (!decoded || sodium_base642bin((uint8_t *)decoded, encoded.size, encoded.data, encoded.size, NULL, &size, NULL,
                                      sodium_base64_VARIANT_ORIGINAL) != 0)
        return false;
    buffer_truncate(out, size);
    return utf8_valid(buffer_str(out));
}

void put_reasoning_seal(JsonWriter *json, const char *key, Str reasoning) {
    Buffer seal = {0};
    buffer_append_text(&seal, SEAL_PREFIX);
    size_t size = sodium_base64_encoded_len(reasoning.size, sodium_base64_VARIANT_ORIGINAL); // with a NUL
    char *encoded = buffer_extend(&seal, size);
    if (encoded)
        sodium_bin2base64(encoded, size, (const uint8_t *)reasoning.data, reasoning.size,
                          sodium_base64_VARIANT_ORIGINAL);
    json_put_text(json, key, buffer_str(&seal).data);
    json->out->failed |= seal.failed;
    buffer_free(&seal);
}

void append_reasoning(Buffer *reasoning, Str text, Str seal) {
    Buffer restored = {0};
    if (text.size == 0 && unseal(seal, &restored)) text = buffer_str(&restored);
    append_paragraph(reasoning, text);
    reasoning->failed |= restored.failed;
    buffer_free(&restored);
}

void transcript_add_reasoning(Transcript *self, Str text, Str seal) {
    append_reasoning(&self->reasoning, text, seal);
    self->has_reasoning = self->reasoning.size || self->reasoning.failed;
}

static void add_tool(Transcript *self, Buffer *list, const Tool *tool) {
    if (BUFFER_COUNT(&self->tools, Tool) + BUFFER_COUNT(&self->deferred_tools, Tool) < TOOLS_MAX)
        buffer_append(list, tool, sizeof *tool);
    else
        api_error_set(&self->call->error, 400, "a request may have at most %d tools", TOOLS_MAX);
}

void transcript_list_tool(Transcript *self, const Tool *tool) {
    add_tool(self, &self->tools, tool);
}

static Tool *find_tool(const Buffer *tools, Str name) {
    return (Tool *)tool_named(BUFFER_ITEMS(tools, Tool), BUFFER_COUNT(tools, Tool), name);
}

static Tool *known_tool(const Transcript *self, Str name) {
    Tool *listed = find_tool(&self->tools, name);
    return listed ? listed : find_tool(&self->deferred_tools, name);
}

bool transcript_has_tool(const Transcript *self, Str name) {
    return known_tool(self, name) != NULL;
}

static void announce_tool(Transcript *self, const Tool *tool, bool describes) {
    append_paragraph(&self->text, STR("This tool can now be called:\n"));
    JsonWriter json = {.out = &self->text};
    json_begin_object(&json, NULL);
    json_put_string(&json, "name", tool->name);
    if (describes) json_put_string(&json, "description", tool->description);
    if (describes && tool->parameters) json_put_value(&json, "parameters", tool->parameters);
    json_end_object(&json);

    Tool *removed = find_tool(&self->removed_tools, tool->name);
    if (!removed) return;
    size_t last = BUFFER_COUNT(&self->removed_tools, Tool) - 1;
    *removed = BUFFER_ITEMS(&self->removed_tools, Tool)[last];
    buffer_truncate(&self->removed_tools, last * sizeof(Tool));
}

void transcript_defer_tool(Transcript *self, const Tool *tool) {
    bool is_new = !transcript_has_tool(self, tool->name); // or else it has been described before
    announce_tool(self, tool, is_new);
    if (is_new) add_tool(self, &self->deferred_tools, tool);
}

void transcript_define_tool(Transcript *self, const Tool *tool) {
    announce_tool(self, tool, true);
    Tool *known = known_tool(self, tool->name);
    if (known)
        *known = *tool;
    else
        add_tool(self, &self->deferred_tools, tool);
}

void transcript_remove_tool(Transcript *self, Str name) {
    const Tool *tool = known_tool(self, name);
    if (!tool || find_tool(&self->removed_tools, name)) return;
    buffer_append(&self->removed_tools, tool, sizeof *tool);
    append_paragraph(&self->text, STR("This tool can no longer be called: "));
    json_append_quoted(&self->text, name);
}

void transcript_finish(Transcript *self, Conversation *conversation) {
    end_message(self);
    // A template explains how to call tools only if it has some to list.
    if (self->tools.size == 0 && !self->tools.failed) {
        self->tools = self->deferred_tools;
        self->deferred_tools = (Buffer){0};
    }
    conversation->message_count = BUFFER_COUNT(&self->messages, Message);
    conversation->tool_count = BUFFER_COUNT(&self->tools, Tool);
    conversation->deferred_tool_count = BUFFER_COUNT(&self->deferred_tools, Tool);
    self->messages.failed |=
        !messages_sort_results(BUFFER_ITEMS(&self->messages, Message), conversation->message_count);
    conversation->messages = (const void *)api_keep(self->call, &self->messages).data;
    conversation->removed_tool_count = BUFFER_COUNT(&self->removed_tools, Tool);
    conversation->removed_tools = (const void *)api_keep(self->call, &self->removed_tools).data;
    conversation->tools = (const void *)api_keep(self->call, &self->tools).data;
    conversation->deferred_tools = (const void *)api_keep(self->call, &self->deferred_tools).data;
}
