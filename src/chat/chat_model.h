// A model that is ready to talk: tokenizer, template and running engine. An encoder has only the first and the last.
#pragma once

#include "chat/replay/reply_log.h"
#include "chat/template/chat_template.h"
#include "chat/template/turn_form.h"
#include "engine/engine.h"
#include "text/grammar.h"

typedef struct {
    bool replays; // a turn keeps the tokens that it was first given
    OldReasoning old_reasoning;
    bool pins_prefix; // a conversation keeps the opening that it began with
    bool logs_text;   // the log may quote prompts
} PromptOptions;

typedef struct {
    EngineOptions engine;
    PromptOptions prompts;
    const char *name;          // NULL for the last part of the path
    const char *template_path; // a Jinja file, or text for stand_in_given, in place of the model's own; may be NULL
    bool may_be_encoder;
} ChatModelOptions;

// Safe to use from several threads.
typedef struct {
    char name[256];
    int64_t load_time; // in seconds since 1970
    Tokenizer *tokenizer;
    ChatTemplate *chat_template; // NULL if the model has none that works: it then only continues plain text
    Error template_error;        // why
    ChatTemplate *tool_template; // for conversations with tools; NULL unless the model has one apart
    Engine *engine;
    Notebook *notebook;
    PromptOptions prompts;
    TurnForm turn_form, tool_turn_form; // of the two templates
    ReplyLog reply_log;
    Notebook *memo; // only in memory: tokens of known texts, and the openings of conversations that are not pinned
    struct LazyVocabulary *grammar_vocabulary;
    Sampling sampling;                  // the model's own defaults, which a Profile may replace
    Sampling sampling_without_thinking; // likewise; only its temperature and top_p may differ
} ChatModel;

// `path` is as for checkpoint_open. Can take long.
ChatModel *chat_model_load(const char *path, const ChatModelOptions *options, Error *error);
void chat_model_destroy(ChatModel *model); // stops the engine; takes NULL

static inline bool chat_model_sees(const ChatModel *model) {
    return engine_info(model->engine)->vision.kind != TOWER_NONE;
}

// Built at the first call, as most uses of a model never need it.
const GrammarVocabulary *chat_model_grammar_vocabulary(const ChatModel *model, Error *error);
