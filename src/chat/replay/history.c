#include "chat/replay/history.h"

#include "chat/picture_marks.h"
#include "chat/replay/note_fields.h"

size_t history_begin(const Conversation *conversation) {
    size_t begin = 0;
    while (begin < conversation->message_count && conversation->messages[begin].role == ROLE_SYSTEM) begin++;
    return begin;
}

Key history_extend(Key history, const Message *message) {
    char role = (char)message->role;
    Str text = str_trim(message->text);
    // A picture counts by its digest, since its mark differs after a restart.
    for (size_t mark; (mark = picture_mark_find(text)) != STR_NOT_FOUND;) {
        Key digest = picture_mark_digest(str_slice(text, mark, text.size));
        history = key_of((Str[]){BYTES_OF(history), str_slice(text, 0, mark), BYTES_OF(digest)}, 3);
        text = str_slice(text, mark + PICTURE_MARK_BYTES, text.size);
    }
    const Str parts[] = {BYTES_OF(history), BYTES_OF(role), text, message->call_count ? message->calls[0].id : STR("")};
    return key_of(parts, COUNT_OF(parts));
}

const Key *history_keys(Arena *arena, const Conversation *conversation) {
    Key *keys = ARENA_NEW(arena, Key, conversation->message_count + 1);
    size_t begin = history_begin(conversation);
    for (size_t i = 0; keys && i <= begin; i++) keys[i] = conversation->scope;
    for (size_t i = begin; keys && i < conversation->message_count; i++)
        keys[i + 1] = history_extend(keys[i], &conversation->messages[i]);
    return keys;
}
