// The one form of a conversation, which every API's request is read into. It borrows all that it points to, and all
// its text is valid UTF-8.
#pragma once

#include "base/json/json.h"
#include "base/warnings.h"
#include "cache/tree/key.h"
#include "text/pattern.h"

typedef enum { ROLE_SYSTEM, ROLE_USER, ROLE_ASSISTANT, ROLE_TOOL } Role;

typedef struct {
    Str id, name;
    Str arguments; // as sent: normally the text of a JSON object
} ToolCall;

typedef struct {
    Role role;
    Str text;
    Str reasoning; // of an assistant; `data` is NULL if none was sent
    const ToolCall *calls;
    size_t call_count;
    Str call_id;         // of the call that a tool message answers
    Str name;            // of the speaker or the tool; often empty
    size_t source_index; // in the request's own list, for errors and logs
} Message;

#define SOURCE_ELSEWHERE SIZE_MAX // a source_index outside that list: a top-level system prompt, or a stored turn

// Templates show no call ids, so the model tells results apart by their order. This puts the results that follow a
// turn in the order of its calls. False without memory.
bool messages_sort_results(Message *messages, size_t count);

// Names each result after the call of the turn that it answers, if there is one. False without memory.
bool results_take_names(Arena *scratch, const Message *turn, Message *results, size_t count);

typedef struct {
    Str name, description;
    const Json *parameters; // a JSON Schema; may be NULL
    // What the template sees: {"type": "function", "function": {...}}. NULL builds that from the members above.
    const Json *definition;
    bool strict;   // its calls are held to the schema
    Pattern input; // that its string argument "input" is held to
} Tool;

static inline bool tool_is_held(const Tool *tool) {
    return tool->strict || tool->input.syntax != PATTERN_NONE;
}

const Tool *tool_named(const Tool *tools, size_t count, Str name); // or NULL

typedef enum { THINKING_DEFAULT, THINKING_ON, THINKING_OFF } Thinking;

typedef enum {
    EFFORT_DEFAULT,
    EFFORT_MINIMAL,
    EFFORT_LOW,
    EFFORT_MEDIUM,
    EFFORT_HIGH,
    EFFORT_XHIGH,
    EFFORT_MAX,
    EFFORT_COUNT,
} Effort;

extern const char *const EFFORT_NAMES[EFFORT_COUNT]; // as APIs and templates spell them; NULL for the default

// Whether reasoning from before the user's last message is read. old_reasoning.c has the rule for AUTO.
typedef enum { OLD_REASONING_AUTO, OLD_REASONING_KEEP, OLD_REASONING_DROP } OldReasoning;

typedef enum { PINNING_DEFAULT, PINNING_ON, PINNING_OFF } Pinning; // see pin.h

typedef struct {
    const Message *messages;
    size_t message_count;
    const Tool *tools;
    size_t tool_count;
    const Tool *deferred_tools; // may be called too, but a message describes them instead of the template's list
    size_t deferred_tool_count;
    const Tool *removed_tools; // of both kinds: a message says that they may no longer be called
    size_t removed_tool_count;
    Thinking thinking;
    Effort effort;                  // the template gets the nearest level that it accepts
    const Json *template_arguments; // NULL, or an object of variables, which win over `thinking` and `effort`
    OldReasoning old_reasoning;     // the template sees it as `preserve_thinking`
    Pinning pinning;
    bool continues;                  // the last message is the assistant's, and the reply goes on from its end
    bool omits_reply_opener;         // render the history alone
    Warnings *warnings;              // takes what is left out of the prompt; may be NULL
    const struct Pictures *pictures; // that the marks in its messages stand for; may be NULL
    Key scope;                       // whose it is; see cache/tree/key.h
} Conversation;

// Stands in a message's text for an attachment that the model cannot read, so that an agent can go on.
#define ATTACHMENT_NOTE "[An attachment was left out here: this model reads only text.]"
