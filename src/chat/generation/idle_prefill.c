// The prompt's tokens are kept up to the first turn that changes, so that neither the reply log nor the rest of the
// conversation is read again.
#include "chat/generation/idle_prefill.h"

#include "chat/picture_marks.h"

static void ignore_end(void *context, const JobResult *result) {
    (void)context;
    (void)result;
}

// The images among the kept tokens are only named: they are in the cache, and their files go with the request. For that
// reason a text with images of its own is left to the next request.
static void submit(const ChatModel *model, const Prompt *prompt, size_t kept_tokens, const MarkedText *text,
                   Branch branch) {
    if (picture_mark_find(buffer_str(&text->text)) != STR_NOT_FOUND) return;
    const JobImage *images = BUFFER_ITEMS(&prompt->images, JobImage);
    size_t image_count = BUFFER_COUNT(&prompt->images, JobImage);
    while (image_count && (size_t)images[image_count - 1].first_token >= kept_tokens) image_count--;
    Buffer tokens = {0};
    Error ignored;
    branch.label = branch_guess_label(prompt->branch.label);
    branch.provisional_from = (int)kept_tokens;
    buffer_append(&tokens, prompt->tokens.data, kept_tokens * sizeof(int32_t));
    if (text->text.size && !marked_text_failed(text) &&
        tokenizer_encode_cut(model->tokenizer, text, NULL, 0, &tokens, &ignored) && !tokens.failed)
        engine_submit(model->engine,
                      &(JobRequest){.prompt = BUFFER_ITEMS(&tokens, int32_t),
                                    .prompt_count = BUFFER_COUNT(&tokens, int32_t),
                                    .images = images,
                                    .image_count = image_count,
                                    .scope = prompt->scope,
                                    .epoch = prompt->epoch,
                                    .system_end = prompt->system_end,
                                    .reply_opener = (int)kept_tokens,
                                    .branch = branch,
                                    .sampling.repeat_penalty = 1,
                                    .is_background = true,
                                    .listener.on_end = ignore_end},
                      &ignored);
    buffer_free(&tokens);
}

// Makes a conversation of the answer's stretch alone, between two messages of the user. The second is the end marker.
static bool frame_stretch(Arena *arena, const Prompt *prompt, const Message *answer, Conversation *framed) {
    const Conversation *shown = &prompt->pin.shown;
    size_t begin = prompt->reply.stretch_begin, count = shown->message_count - shown->continues - begin;
    Message *messages = ARENA_NEW(arena, Message, count + 3);
    if (!messages) return false;
    messages[0] = (Message){.role = ROLE_USER, .text = STR("question")};
    memcpy(messages + 1, shown->messages + begin, count * sizeof *messages);
    messages[count + 1] = *answer;
    messages[count + 2] = (Message){.role = ROLE_USER, .text = str_from(prompt->reply.form->end_marker)};
    *framed = *shown;
    framed->messages = messages;
    framed->message_count = count + 3;
    framed->continues = false;
    framed->omits_reply_opener = false;
    framed->warnings = NULL;
    return true;
}

// Appends the stretch's text, from the first turn's header up to the token that ends the last.
static void render_stretch(const TurnForm *form, const Conversation *framed, MarkedText *out) {
    Conversation question = *framed;
    question.message_count = 1;
    Rendering opened = {0}, whole = {0};
    Error ignored;
    size_t marker = rendering_make(&opened, form, NULL, &question, NULL, &ignored) &&
                            rendering_make(&whole, form, NULL, framed, NULL, &ignored)
                        ? str_find(buffer_str(&whole.text.text), str_from(form->end_marker))
                        : STR_NOT_FOUND;
    if (marker != STR_NOT_FOUND) {
        TextRange gap = marked_text_gap(&whole.text, marker), stop;
        size_t end = turn_find_stop(form, &whole.text, gap, &stop) ? stop.begin : gap.begin;
        if (opened.opener < end) marked_text_append(out, &whole.text, (TextRange){opened.opener, end});
    }
    rendering_free(&opened);
    rendering_free(&whole);
}

// The user speaks after an answer, unless this client has just let the stretch go on after one. A wrong guess costs a
// second copy of the stretch, in memory and, after a pause, on disk.
static bool expects_user(const Prompt *prompt, const Message *turn) {
    const Acquaintance *known = &prompt->acquaintance;
    bool follows_answer = known->has_turn && known->last_turn >= prompt->reply.stretch_begin &&
                          !prompt->pin.shown.messages[known->last_turn].call_count;
    return !turn->call_count && !follows_answer;
}

void idle_prefill_start(const ChatModel *model, const Prompt *prompt, const Message *turn, bool is_changed) {
    const TurnForm *form = prompt->reply.form;
    TurnRenderer renderer = {.form = form, .conversation = &prompt->pin.shown};
    Arena arena = {0};
    Conversation framed;
    MarkedText whole = {0}, text = {0};
    bool follows_results = turn_goes_on(form, prompt->reply.opener);
    if (expects_user(prompt, turn) && frame_stretch(&arena, prompt, turn, &framed) &&
        !stretch_find(&framed, 0, opener_thought(form, turn_opener(&renderer, false))).keeps_reasoning) {
        if (prompt->reply.stretch_position) render_stretch(form, &framed, &text);
        // Until the user speaks, the prompt may yet be sent again, but nothing will go on from the reply.
        Branch branch = {.replaced = prompt->branch.label,
                         .replaced_from = (int)BUFFER_COUNT(&prompt->tokens, int32_t)};
        submit(model, prompt, prompt->reply.stretch_position, &text, branch);
    } else if (is_changed && kept_turn_render(&renderer, turn, follows_results, &whole) &&
               !marked_text_failed(&whole)) {
        turn_append(form, &text, &whole, (TextRange){0, whole.text.size}, follows_results);
        submit(model, prompt, prompt->reply.opener_position, &text, (Branch){0});
    }
    marked_text_free(&whole);
    marked_text_free(&text);
    arena_free(&arena);
    turn_renderer_free(&renderer);
}
