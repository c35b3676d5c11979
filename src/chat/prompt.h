// What a generation continues: tokens, and how to read the reply to them.
#pragma once

#include "chat/chat_model.h"

// `{0}` is empty, and reads its reply as plain text.
typedef struct {
    Buffer tokens; // int32_t items
    ReasoningStart reasoning;
    CallFormat calls;
    const Tool *tools; // the conversation's, borrowed
    size_t tool_count;
} Prompt;

// Appends the conversation's text to `out`.
bool prompt_render(const ChatModel *model, const Conversation *conversation, MarkedText *out, Error *error);

// These fill an empty prompt, which must be freed even if they fail.

// Control tokens come only from the template's own text.
bool prompt_from_conversation(const ChatModel *model, const Conversation *conversation, Prompt *prompt, Error *error);

// The caller is its own template: control tokens are recognised. Adds BOS if the model wants one and it is missing.
bool prompt_from_text(const ChatModel *model, Str text, Prompt *prompt, Error *error);

void prompt_free(Prompt *prompt);
