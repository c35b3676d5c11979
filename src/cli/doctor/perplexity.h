// Whether the model's files were read as its makers meant. A model that is misread still runs, and passes every check
// of exactness, but it predicts plain text far worse than any trained one does.
#pragma once

#include "chat/chat_model.h"
#include "cli/doctor/report.h"

// Fails only if the model cannot be run. The verdicts go to the report.
bool perplexity_check(Report *report, const ChatModel *model, Error *error);
