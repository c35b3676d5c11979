#include "chat/prompt/old_reasoning.h"

#include "chat/picture_marks.h"

// A stretch that is longer than this keeps its reasoning, since dropping it would make the user wait while the whole
// stretch is computed again. So does one with an image, which would be encoded again too.
#define DROPPED_STRETCH_BYTES_MAX (16 * KIB)

static size_t text_size(const Message *message) {
    size_t size = str_trim(message->text).size + str_trim(message->reasoning).size;
    for (size_t i = 0; i < message->call_count; i++)
        size += message->calls[i].name.size + message->calls[i].arguments.size;
    return size;
}

// Qwen's templates also take results that a client has wrapped itself.
static bool is_result(const Message *message) {
    return message->role == ROLE_TOOL ||
           (message->role == ROLE_USER && str_starts_with(str_trim(message->text), STR("<tool_response>")));
}

// Moves past the messages that follow a turn. What arrives with results is a reminder, and the loop goes on.
static bool pass_to_next_turn(const Conversation *conversation, size_t *index) {
    bool has_result = false, has_user = false;
    for (; *index < conversation->message_count && conversation->messages[*index].role != ROLE_ASSISTANT; ++*index) {
        const Message *message = &conversation->messages[*index];
        has_result |= is_result(message);
        has_user |= message->role == ROLE_USER && !is_result(message);
    }
    return has_user && (!has_result || conversation->old_reasoning == OLD_REASONING_DROP);
}

static bool keeps_reasoning(const Conversation *conversation, Stretch stretch, OpenerThought opener) {
    if (!stretch.is_over || conversation->old_reasoning == OLD_REASONING_KEEP) return true;
    size_t size = 0;
    bool has_reasoning = false, lacks_reasoning = false, has_picture = false;
    for (size_t i = stretch.begin; i < stretch.end; i++) {
        const Message *message = &conversation->messages[i];
        size += text_size(message);
        has_picture |= picture_mark_find(message->text) != STR_NOT_FOUND;
        has_reasoning |= str_trim(message->reasoning).size > 0;
        lacks_reasoning |= message->role == ROLE_ASSISTANT && !message->reasoning.data;
    }
    if (conversation->old_reasoning == OLD_REASONING_DROP) return !has_reasoning && opener == OPENER_BARE;
    // Where the template makes the model think, a turn without reasoning has lost it at the client. Empty thoughts in
    // its place would teach the model not to think.
    bool is_empty = !has_reasoning && !(lacks_reasoning && opener == OPENER_OPEN_THOUGHT);
    return is_empty || has_picture || size > DROPPED_STRETCH_BYTES_MAX;
}

Stretch stretch_find(const Conversation *conversation, size_t from, OpenerThought opener) {
    pass_to_next_turn(conversation, &from);
    Stretch stretch = {.begin = from, .end = from};
    while (from < conversation->message_count && !stretch.is_over) {
        stretch.end = ++from;
        stretch.is_over = pass_to_next_turn(conversation, &from);
    }
    stretch.keeps_reasoning = keeps_reasoning(conversation, stretch, opener);
    return stretch;
}
