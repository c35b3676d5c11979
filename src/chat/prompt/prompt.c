#include "chat/prompt/prompt.h"

#include "chat/pictures/placeholders.h"
#include "chat/prompt/known_turns.h"
#include "chat/replay/history.h"

enum {
    OPENER_TOKENS_MAX = 16, // the most of the reply's opener that a retry computes again
    RECOGNISED_TURNS = 8,   // a conversation is recognised by any of this many of its newest turns
    TIGHT_SHARE = 16,       // of the context: less room than this may be too little for a reply
};

typedef struct {
    const ChatModel *model;
    Prompt *prompt;
    const TurnForm *form;
    const Key *history;
    Rendering rendering;
    bool spells; // the text is wanted, and so images stay markers
} Builder;

static PinNotebooks pin_notebooks(const ChatModel *model) {
    return (PinNotebooks){model->notebook, model->memo};
}

static const TurnForm *form_for(const ChatModel *model, const Conversation *conversation) {
    return conversation->tool_count && model->tool_template ? &model->tool_turn_form : &model->turn_form;
}

static OldReasoning choose_old_reasoning(const Builder *self, const Conversation *conversation) {
    const Json *argument = json_get(conversation->template_arguments, "preserve_thinking");
    if (json_is(argument, JSON_BOOL)) return argument->boolean ? OLD_REASONING_KEEP : OLD_REASONING_DROP;
    if (conversation->old_reasoning != OLD_REASONING_AUTO) return conversation->old_reasoning;
    if (self->model->prompts.old_reasoning != OLD_REASONING_AUTO) return self->model->prompts.old_reasoning;
    return self->form->keeps_reasoning ? OLD_REASONING_KEEP : OLD_REASONING_AUTO;
}

// A turn with nothing that the template would show is simply begun anew.
static void settle_continued_turn(Builder *self, Conversation *conversation) {
    if (!conversation->continues) return;
    const Message *last = &conversation->messages[conversation->message_count - 1];
    conversation->omits_reply_opener = conversation->continues = false;
    if (last->call_count) {
        warnings_add(conversation->warnings, "the last message has tool calls without results, so it is not continued: "
                                             "the reply is a new turn");
        return;
    }
    bool shows_reasoning = chat_template_traits(form_for(self->model, conversation)->chat_template)->reasons;
    self->prompt->begun = last->text.size || !shows_reasoning ? last->text : last->reasoning;
    conversation->continues = self->prompt->begun.size > 0;
    if (!conversation->continues) conversation->message_count--;
}

// A conversation that opens with calls keeps the message when the user speaks later, so that its prompt only grows.
static bool lacks_user(const TurnForm *form, const Conversation *conversation) {
    size_t begin = history_begin(conversation), first_user = begin, count = conversation->message_count;
    while (first_user < count && conversation->messages[first_user].role != ROLE_USER) first_user++;
    if (first_user == count) return form->needs_user || form->needs_user_first;
    return first_user > begin &&
           (form->needs_user_first || (form->needs_user && conversation->messages[begin].call_count));
}

static void supply_user(Arena *arena, Conversation *conversation) {
    size_t begin = history_begin(conversation);
    Message *messages = ARENA_NEW(arena, Message, conversation->message_count + 1);
    if (!messages) return;
    for (size_t i = 0; i < conversation->message_count; i++) messages[i + (i >= begin)] = conversation->messages[i];
    messages[begin] = (Message){.role = ROLE_USER, .text = STR(""), .source_index = SOURCE_ELSEWHERE};
    conversation->messages = messages;
    conversation->message_count++;
}

static bool render(Builder *self, Conversation sent, bool pins, Error *error) {
    const ChatModel *model = self->model;
    Prompt *prompt = self->prompt;
    Conversation *shown = &prompt->pin.shown;
    prompt->scope = sent.scope;
    settle_continued_turn(self, &sent);
    self->history = history_keys(&prompt->arena, &sent);
    if (!self->history || !pin_resolve(&prompt->pin, pin_notebooks(model), pins, &sent, self->history, &prompt->arena))
        return FAIL_NO_MEMORY(error);
    self->form = form_for(model, shown);
    shown->old_reasoning = choose_old_reasoning(self, &sent);
    if (lacks_user(self->form, shown)) supply_user(&prompt->arena, shown);
    if (shown->messages != sent.messages) self->history = history_keys(&prompt->arena, shown);
    if (prompt->arena.failed) return FAIL_NO_MEMORY(error);
    const ReplyLog *log = model->prompts.replays ? &model->reply_log : NULL;
    return rendering_make(&self->rendering, self->form, log, shown, self->history, error);
}

// Moves the map, and the places of the reply and of its stretch, from offsets in the text to positions of tokens. On
// the way each picture's mark becomes the model's own text for it, and then its tokens.
static bool encode(Builder *self, Error *error) {
    Prompt *prompt = self->prompt;
    Rendering *rendering = &self->rendering;
    Buffer places = {0}; // size_t pointers
    for (size_t i = 0; i < BUFFER_COUNT(&prompt->map, PromptPart); i++)
        places_add(&places, &BUFFER_ITEMS(&prompt->map, PromptPart)[i].begin);
    places_add(&places, &prompt->reply.stretch_position);
    places_add(&places, &prompt->reply.opener_position);
    size_t own_places = places.size;
    for (size_t i = 0; i < BUFFER_COUNT(&rendering->turns, PlacedTurn); i++)
        places_add(&places, &BUFFER_ITEMS(&rendering->turns, PlacedTurn)[i].text.end);

    Placeholders placeholders = {
        .model = self->model, .pictures = prompt->pin.shown.pictures, .as_markers = self->spells};
    bool ok = (!prompt->map.failed || FAIL_NO_MEMORY(error)) &&
              placeholders_write(&placeholders, &rendering->text, &places, error);
    buffer_truncate(&places, own_places);
    placeholders_add_places(&placeholders, &places);
    ok = ok && (!places.failed || FAIL_NO_MEMORY(error)) &&
         rendering_encode(rendering, self->model->tokenizer, self->model->memo, prompt->scope,
                          BUFFER_ITEMS(&places, size_t *), BUFFER_COUNT(&places, size_t *), &prompt->tokens, error) &&
         placeholders_repeat(&placeholders, &prompt->tokens, &places, &prompt->images, error);
    placeholders_free(&placeholders);
    buffer_free(&places);
    return ok;
}

static void note_positions(Prompt *prompt) {
    size_t count = BUFFER_COUNT(&prompt->tokens, int32_t), earliest_opener = count - MIN(count, OPENER_TOKENS_MAX);
    bool has_opening = false;
    for (size_t i = 0; i < BUFFER_COUNT(&prompt->map, PromptPart); i++) {
        const PromptPart *part = &BUFFER_ITEMS(&prompt->map, PromptPart)[i];
        has_opening |= part->kind == PART_TOOL || part->kind == PART_SYSTEM;
        if (part->kind == PART_MESSAGE && has_opening && !prompt->system_end) prompt->system_end = (int)part->begin;
    }
    // An opener may be empty, and a retry has to compute a token.
    if (prompt->reply.form)
        prompt->reply_opener = (int)MIN(MAX(prompt->reply.opener_position, earliest_opener), MAX(count, 1) - 1);
}

static void recognise_turns(Builder *self) {
    const Conversation *shown = &self->prompt->pin.shown;
    const Stretch *earlier = &self->rendering.earlier;
    Acquaintance *known = &self->prompt->acquaintance;
    known->dropped_turn = earlier->is_over && !earlier->keeps_reasoning ? earlier->begin : SIZE_MAX;
    for (size_t i = shown->message_count - shown->continues, count = 0; i-- > 0;) {
        if (shown->messages[i].role != ROLE_ASSISTANT) continue;
        known->first_turn = i;
        if (known->has_known_turn || ++count > RECOGNISED_TURNS) continue;
        Key key = known_turn_key(shown, i, &shown->messages[i]);
        const PlacedTurn *placed = rendering_find_turn(&self->rendering, i);
        TurnOrigin origin = placed && placed->tokens.data ? TURN_REPLIED : known_turn_find(self->model->notebook, key);
        known->has_known_turn = origin != TURN_UNKNOWN;
        if (known->has_turn) continue;
        known->has_turn = true;
        known->follows_reply = origin == TURN_REPLIED;
        known->last_turn = i;
        known->last_key = key;
    }
}

static void place_reply(Builder *self) {
    Prompt *prompt = self->prompt;
    const Conversation *shown = &prompt->pin.shown;
    const Rendering *rendering = &self->rendering;
    size_t last_turn = prompt->acquaintance.last_turn;
    if (rendering->opener == STR_NOT_FOUND) return;
    const PlacedTurn *first = rendering_find_turn(rendering, rendering->stretch.begin);
    const PlacedTurn *last = rendering_find_turn(rendering, last_turn);
    Str text = buffer_str(&rendering->text.text);
    prompt->reply =
        (ReplyPlace){.form = self->form,
                     .history = self->history[shown->message_count],
                     .opener = arena_str(&prompt->arena, str_slice(text, rendering->opener, text.size)),
                     .opener_position = rendering->opener,
                     .stretch_begin = rendering->stretch.begin,
                     .stretch_position = first ? first->text.begin : 0,
                     .may_be_rewritten = chat_template_traits(self->form->chat_template)->reasons,
                     .loses_reasoning = prompt->acquaintance.has_turn && !shown->messages[last_turn].reasoning.size &&
                                        !(last && last->tokens.data)};
    if (rendering->stretch.begin == shown->message_count) prompt->reply.stretch_position = rendering->opener;
}

// A history's key leaves out the system prompt and the tools, so their length is added to tell openings apart.
static uint32_t label_for(Key history, int system_end) {
    uint32_t label;
    memcpy(&label, history.bytes, sizeof label);
    return label + (uint32_t)system_end;
}

// A dropped turn has no place of its own in the rendering, but it does in the map.
static size_t position_of(const Prompt *prompt, size_t message) {
    for (size_t i = BUFFER_COUNT(&prompt->map, PromptPart); i-- > 0;) {
        const PromptPart *part = &BUFFER_ITEMS(&prompt->map, PromptPart)[i];
        if (part->kind >= PART_MESSAGE && part->message == message) return part->begin;
    }
    return 0;
}

static void name_branch(Builder *self) {
    Prompt *prompt = self->prompt;
    const Conversation *shown = &prompt->pin.shown;
    const Stretch *stretch = &self->rendering.stretch, *earlier = &self->rendering.earlier;
    prompt->branch.label = label_for(self->history[shown->message_count - shown->continues], prompt->system_end);
    if (prompt->reply.may_be_rewritten && prompt->reasoning != REASONING_NONE &&
        shown->old_reasoning != OLD_REASONING_KEEP)
        prompt->branch.provisional_from = (int)prompt->reply.stretch_position;
    if (stretch->begin < shown->message_count) {
        // The stretch goes on, so a guess that the user would speak after its last turn was wrong.
        if (!prompt->reply.may_be_rewritten || !prompt->acquaintance.has_turn) return;
        uint32_t last = label_for(self->history[prompt->acquaintance.last_turn], prompt->system_end);
        prompt->branch.replaced = branch_guess_label(last);
        prompt->branch.replaced_from = (int)prompt->reply.stretch_position;
        return;
    }
    if (prompt->acquaintance.dropped_turn == SIZE_MAX) return;
    size_t position = position_of(prompt, earlier->begin);
    if (!position) return;
    prompt->branch.replaced = label_for(self->history[earlier->end - 1], prompt->system_end);
    prompt->branch.replaced_from = (int)position;
}

static ReasoningStart reasoning_start(const Builder *self) {
    const Conversation *shown = &self->prompt->pin.shown;
    if (!shown->continues) return chat_template_reasoning_start(self->form->chat_template, &self->rendering.text);
    return shown->messages[shown->message_count - 1].text.size ? REASONING_NONE : REASONING_OPEN;
}

static bool build(Builder *self, const Conversation *conversation, bool pins, Error *error) {
    if (!render(self, *conversation, pins, error)) return false;
    Prompt *prompt = self->prompt;
    prompt_map_build(&prompt->map, self->form, &prompt->pin.shown, &self->rendering);
    recognise_turns(self);
    place_reply(self);
    if (!encode(self, error)) return false;
    note_positions(prompt);
    prompt->reasoning = reasoning_start(self);
    name_branch(self);
    const TemplateTraits *traits = chat_template_traits(self->form->chat_template);
    prompt->traits = traits;
    prompt->thoughts = traits->thoughts;
    prompt->calls = prompt->pin.shown.tool_count ? traits->calls : CALLS_NONE;
    prompt->tools = conversation->tools;
    prompt->tool_count = conversation->tool_count;
    return !prompt->arena.failed || FAIL_NO_MEMORY(error);
}

static int64_t room_after(const ChatModel *model, const Prompt *prompt) {
    return engine_info(model->engine)->context - (int64_t)BUFFER_COUNT(&prompt->tokens, int32_t);
}

// A pin is given up if the template refuses its note, as where roles must alternate, or if it takes most of the room
// that is left: a client drops its tools so that a request for a summary fits.
static bool build_best(Builder *self, const Conversation *conversation, Error *error) {
    const ChatModel *model = self->model;
    if (!model->chat_template) {
        *error = model->template_error;
        return false;
    }
    bool pins =
        conversation->pinning == PINNING_DEFAULT ? model->prompts.pins_prefix : conversation->pinning == PINNING_ON;
    bool built = build(self, conversation, pins, error);
    int64_t room = built ? room_after(model, self->prompt) : 0;
    if (!self->prompt->pin.is_pinned || room > engine_info(model->engine)->context / TIGHT_SHARE) return built;

    Prompt unpinned = {0};
    Builder other = {.model = model, .prompt = &unpinned, .spells = self->spells};
    bool is_other_built = build(&other, conversation, false, error);
    if (room > 0 && (!is_other_built || room_after(model, &unpinned) <= 2 * room)) {
        rendering_free(&other.rendering);
        prompt_free(&unpinned);
        return true;
    }
    rendering_free(&self->rendering);
    prompt_free(self->prompt);
    self->rendering = other.rendering;
    *self->prompt = unpinned;
    self->prompt->pin.pins = true; // the conversation is pinned anew, to the opening that was sent
    return is_other_built;
}

bool prompt_from_conversation(const ChatModel *model, const Conversation *conversation, Prompt *prompt, Error *error) {
    Builder builder = {.model = model, .prompt = prompt};
    uint64_t unread = notebook_unread_count();
    bool built = build_best(&builder, conversation, error);
    prompt->lacks_notes = notebook_unread_count() != unread;
    if (prompt->lacks_notes)
        warnings_add(conversation->warnings, "the disk could not be read, so earlier replies and a pinned opening are "
                                             "rendered from this request alone, and may miss the cache");
    rendering_free(&builder.rendering);
    return built;
}

bool prompt_spell(const ChatModel *model, const Conversation *conversation, Buffer *out, Error *error) {
    Prompt prompt = {0};
    Builder builder = {.model = model, .prompt = &prompt, .spells = true};
    bool built = build_best(&builder, conversation, error);
    if (built) rendering_spell(&builder.rendering, model->tokenizer, out);
    rendering_free(&builder.rendering);
    prompt_free(&prompt);
    return built && (!out->failed || FAIL_NO_MEMORY(error));
}

bool prompt_from_text(const ChatModel *model, Str text, Prompt *prompt, Error *error) {
    const TokenizerSettings *settings = tokenizer_settings(model->tokenizer);
    if (settings->adds_bos && settings->bos >= 0 &&
        !str_starts_with(text, tokenizer_bytes(model->tokenizer, settings->bos)))
        buffer_append(&prompt->tokens, &settings->bos, sizeof settings->bos);
    if (!tokenizer_encode(model->tokenizer, text, NULL, 0, &prompt->tokens, error)) return false;
    return !prompt->tokens.failed || FAIL_NO_MEMORY(error);
}

bool prompt_from_marked_text(const ChatModel *model, Str text, const Pictures *pictures, Prompt *prompt, Error *error) {
    MarkedText marked = {0};
    buffer_append_str(&marked.text, text);
    Buffer places = {0};
    Placeholders placeholders = {.model = model, .pictures = pictures};
    bool ok = placeholders_write(&placeholders, &marked, &places, error) &&
              prompt_from_text(model, buffer_str(&marked.text), prompt, error) &&
              placeholders_repeat(&placeholders, &prompt->tokens, &places, &prompt->images, error);
    placeholders_free(&placeholders);
    marked_text_free(&marked);
    return ok;
}

void prompt_remember(const ChatModel *model, const Prompt *prompt) {
    if (prompt->lacks_notes || notebook_was_cleared(model->notebook, prompt->epoch)) return;
    pin_remember(&prompt->pin, pin_notebooks(model));
    if (prompt->acquaintance.has_turn && !prompt->acquaintance.follows_reply)
        known_turn_put(model->notebook, prompt->acquaintance.last_key, TURN_SENT);
}

void prompt_free(Prompt *prompt) {
    buffer_free(&prompt->tokens);
    buffer_free(&prompt->images);
    buffer_free(&prompt->map);
    arena_free(&prompt->arena);
    *prompt = (Prompt){0};
}
