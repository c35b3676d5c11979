#include "chat/next_turn.h"

static Str drawn_tokens(const Reply *reply) {
    Str tokens = buffer_str(&reply->tokens);
    if (reply->job.end == JOB_STOP_TOKEN && tokens.size) tokens.size -= sizeof(int32_t);
    return tokens;
}

static bool ends_inside(Str text, Str open_tag, Str close_tag, bool is_open) {
    for (size_t found; (found = str_find(text, is_open ? close_tag : open_tag)) != STR_NOT_FOUND; is_open = !is_open)
        text = str_slice(text, found + (is_open ? close_tag : open_tag).size, text.size);
    return is_open;
}

// A thought that was cut is closed, as the template would close it. False for a call that was cut.
static bool mend_cut(const ChatModel *model, const Prompt *prompt, const Reply *reply, Buffer *tokens) {
    Buffer text = {0};
    for (size_t i = 0; i < BUFFER_COUNT(tokens, int32_t); i++)
        buffer_append_str(&text, tokenizer_bytes(model->tokenizer, BUFFER_ITEMS(tokens, int32_t)[i]));
    bool has_answer = reply->text.size || reply_call_count(reply);
    bool is_in_thought = prompt->reasoning != REASONING_NONE && !has_answer &&
                         ends_inside(buffer_str(&text), STR(THOUGHT_OPEN_TAG), STR(THOUGHT_CLOSE_TAG),
                                     prompt->reasoning == REASONING_OPEN);
    bool is_in_call = prompt->calls != CALLS_NONE && !is_in_thought &&
                      ends_inside(buffer_str(&text), STR(CALL_OPEN_TAG), STR(CALL_CLOSE_TAG), false);
    Error ignored;
    bool is_whole = !text.failed && !is_in_call &&
                    (!is_in_thought ||
                     tokenizer_encode(model->tokenizer, STR("\n" THOUGHT_CLOSE_TAG "\n\n"), NULL, 0, tokens, &ignored));
    buffer_free(&text);
    return is_whole;
}

static void log_reply(const ChatModel *model, const Prompt *prompt, const Reply *reply, const Message *turn) {
    Buffer tokens = {0};
    buffer_append_str(&tokens, drawn_tokens(reply));
    bool was_cut = reply->finish == FINISH_LENGTH || reply->finish == FINISH_CANCELLED;
    Conversation sent = prompt->pin.shown;
    sent.tools = prompt->tools;
    sent.tool_count = prompt->tool_count;
    if ((!was_cut || mend_cut(model, prompt, reply, &tokens)) && !tokens.failed)
        reply_log_put(&model->reply_log, prompt->reply.history, turn, &sent,
                      (LoggedReply){prompt->reply.opener, buffer_str(&tokens)});
    buffer_free(&tokens);
}

static void ignore_end(void *context, const JobResult *result) {
    (void)context;
    (void)result;
}

static void prefill_without_reasoning(const ChatModel *model, const Prompt *prompt, Message turn) {
    turn.reasoning = (Str){0};
    TurnRenderer renderer = {.form = prompt->reply.form, .conversation = &prompt->pin.shown};
    MarkedText text = {0};
    Buffer tokens = {0};
    Error ignored;
    buffer_append(&tokens, prompt->tokens.data, prompt->reply.opener_position * sizeof(int32_t));
    if (turn_render(&renderer, &turn, &text) && !marked_text_failed(&text) &&
        tokenizer_encode_cut(model->tokenizer, &text, NULL, 0, &tokens, &ignored))
        engine_submit(model->engine,
                      &(JobRequest){.prompt = BUFFER_ITEMS(&tokens, int32_t),
                                    .prompt_count = BUFFER_COUNT(&tokens, int32_t),
                                    .system_end = prompt->system_end,
                                    .reply_opener = (int)prompt->reply.opener_position,
                                    .sampling.repeat_penalty = 1,
                                    .is_background = true,
                                    .listener.on_end = ignore_end},
                      &ignored);
    buffer_free(&tokens);
    marked_text_free(&text);
    turn_renderer_free(&renderer);
}

void next_turn_prepare(const ChatModel *model, const Prompt *prompt, const Reply *reply) {
    // The tokens of a reply that met a stop go on past what the client was given.
    if (!prompt->reply.form || reply->finish == FINISH_FAILED || reply->stop_index >= 0 || !reply->tokens.size) return;
    Buffer calls = {0};
    for (size_t i = 0; i < reply_call_count(reply); i++) {
        const ReplyCall *call = reply_call(reply, i);
        buffer_append(&calls, &(ToolCall){str_from(call->id), buffer_str(&call->name), buffer_str(&call->arguments)},
                      sizeof(ToolCall));
    }
    const Message turn = {.role = ROLE_ASSISTANT,
                          .text = buffer_str(&reply->text),
                          .reasoning = buffer_str(&reply->reasoning),
                          .calls = BUFFER_ITEMS(&calls, ToolCall),
                          .call_count = BUFFER_COUNT(&calls, ToolCall)};
    if (!calls.failed && prompt->reply.form->is_separable[turn_kind(&turn)]) {
        log_reply(model, prompt, reply, &turn);
        if (prompt->reply.loses_reasoning && prompt->tokens.size && turn.reasoning.size &&
            (turn.text.size || turn.call_count) && reply->finish != FINISH_CANCELLED)
            prefill_without_reasoning(model, prompt, turn);
    }
    buffer_free(&calls);
}
