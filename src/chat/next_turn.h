#pragma once

#include "chat/prompt.h"
#include "chat/reply.h"

// Logs a reply that has ended, for replay. If its client will return it without the reasoning, the engine computes that
// form of it when it is idle, for which the prompt must still have its tokens. Never waits for the disk.
void next_turn_prepare(const ChatModel *model, const Prompt *prompt, const Reply *reply);
