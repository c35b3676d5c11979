#include "chat/prompt.h"

static const ChatTemplate *template_for(const ChatModel *model, const Conversation *conversation) {
    return conversation->tool_count && model->tool_template ? model->tool_template : model->chat_template;
}

bool prompt_render(const ChatModel *model, const Conversation *conversation, MarkedText *out, Error *error) {
    if (model->chat_template) return chat_template_render(template_for(model, conversation), conversation, out, error);
    *error = model->template_error;
    return false;
}

bool prompt_from_conversation(const ChatModel *model, const Conversation *conversation, Prompt *prompt, Error *error) {
    MarkedText text = {0};
    bool built =
        prompt_render(model, conversation, &text, error) &&
        tokenizer_encode(model->tokenizer, buffer_str(&text.text), BUFFER_ITEMS(&text.literal_ranges, TextRange),
                         BUFFER_COUNT(&text.literal_ranges, TextRange), &prompt->tokens, error);
    if (built) {
        prompt->reasoning = chat_template_reasoning_start(template_for(model, conversation), &text);
        prompt->calls =
            conversation->tool_count ? chat_template_traits(template_for(model, conversation))->calls : CALLS_NONE;
        prompt->tools = conversation->tools;
        prompt->tool_count = conversation->tool_count;
    }
    marked_text_free(&text);
    return built;
}

bool prompt_from_text(const ChatModel *model, Str text, Prompt *prompt, Error *error) {
    const TokenizerSettings *settings = tokenizer_settings(model->tokenizer);
    if (settings->adds_bos && settings->bos >= 0 &&
        !str_starts_with(text, tokenizer_bytes(model->tokenizer, settings->bos)))
        buffer_append(&prompt->tokens, &settings->bos, sizeof settings->bos);
    if (!tokenizer_encode(model->tokenizer, text, NULL, 0, &prompt->tokens, error)) return false;
    return !prompt->tokens.failed || FAIL_NO_MEMORY(error);
}

void prompt_free(Prompt *prompt) {
    buffer_free(&prompt->tokens);
    *prompt = (Prompt){0};
}
