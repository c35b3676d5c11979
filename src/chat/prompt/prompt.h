// What a generation continues: tokens, and how to read the reply to them.
#pragma once

#include "base/allowance.h"
#include "chat/chat_model.h"
#include "chat/pictures/pictures.h"
#include "chat/prompt/pin.h"
#include "chat/prompt/prompt_map.h"

// What it takes to prepare for the turn after a reply.
typedef struct {
    const TurnForm *form; // NULL if it is not known where the reply's turn begins
    Key history;          // names the messages that it answers
    Str opener;           // with all that the turn has so far, if it is continued
    size_t opener_position;
    size_t stretch_begin;    // the message with which the reply's stretch begins, or their count
    size_t stretch_position; // of that turn's first token; 0 if it is not known
    bool may_be_rewritten;   // the next prompt may show it in another form, so the prompt's tokens are still needed
    bool loses_reasoning;    // the client returned its last turn without any
} ReplyPlace;

// What is known of the conversation's earlier turns, to explain a miss. The indexes are of its messages as shown.
typedef struct {
    bool has_turn;
    bool has_known_turn; // one of its newest was in an earlier request, or is a reply from here
    bool follows_reply;  // its last is a reply from here
    size_t first_turn, last_turn;
    size_t dropped_turn; // the first of the stretch before the newest, if that has lost its reasoning; else SIZE_MAX
    Key last_key;        // as from known_turn_key
} Acquaintance;

// `{0}` is empty, and reads its reply as plain text. It borrows all that its conversation points to.
typedef struct {
    Buffer tokens;                // int32_t items
    Buffer images;                // JobImage items
    int system_end, reply_opener; // as in JobRequest
    Branch branch;                // likewise
    Key scope;                    // likewise
    StoreEpoch epoch;             // likewise
    Allowance *allowance;         // for preparing the turn after its reply; may be NULL
    bool lacks_notes;             // some notes could not be read, so nothing is to be remembered from this prompt
    ReasoningStart reasoning;
    Str begun; // as in ReplyParserOptions
    ThoughtFormat thoughts;
    CallFormat calls;
    const TemplateTraits *traits; // NULL for plain text
    const Tool *tools;            // those that were sent, whichever the tokens show
    size_t tool_count;

    Buffer map; // PromptPart items, by the positions of tokens
    Acquaintance acquaintance;
    Pin pin;
    ReplyPlace reply;
    Arena arena;
} Prompt;

// Appends the text that the model would read, with MEDIA_MARKER for each image.
bool prompt_spell(const ChatModel *model, const Conversation *conversation, Buffer *out, Error *error);

// These fill an empty prompt, which must be freed even if they fail. They remember nothing, and may read the disk.

// Control tokens come only from the template's own text, and from replies that are replayed.
bool prompt_from_conversation(const ChatModel *model, const Conversation *conversation, Prompt *prompt, Error *error);

// The caller is its own template: control tokens are recognised. Adds BOS if the model wants one and it is missing.
bool prompt_from_text(const ChatModel *model, Str text, Prompt *prompt, Error *error);

// The same, for a text with the marks of pictures.
bool prompt_from_marked_text(const ChatModel *model, Str text, const Pictures *pictures, Prompt *prompt, Error *error);

// Makes its conversation known, once the request has been accepted.
void prompt_remember(const ChatModel *model, const Prompt *prompt);

// Whether the reply to a conversation's prompt is meant to think, which decides its default sampling.
static inline bool prompt_thinks(const Prompt *prompt, const Conversation *conversation) {
    return conversation->thinking != THINKING_OFF && prompt->reasoning != REASONING_NONE;
}

void prompt_free(Prompt *prompt);
