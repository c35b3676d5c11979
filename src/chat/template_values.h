// A conversation as the JSON values that templates expect, which are those of transformers' apply_chat_template.
// Check `arena->failed` before using a result.
#pragma once

#include "chat/chat_template.h"

Json template_string(Arena *arena, Str text);
Json template_messages(Arena *arena, const Conversation *conversation, const TemplateTraits *traits);
Json template_tools(Arena *arena, const Conversation *conversation); // null if there are none
