// What an adapter works with. An adapter reads its API's request into the chat library's forms and writes the events
// that come back in its API's shapes; sockets, threads, hang-ups and timers are the dispatcher's.
#pragma once

#include "base/json/writer.h"
#include "chat/pictures/pictures.h"
#include "chat/profile.h"
#include "server/api/common/fields.h"
#include "server/http/http.h"

typedef struct ApiCall ApiCall;

#define PIN_PREFIX_HEADER "Hearth-Pin-Prefix" // "on" or "off": --pin-prefix for one request

enum { TOOLS_MAX = 2048, CHOICES_MAX = 128 }; // of one request

enum { COPIES_OF_REPEATED_TEXT = 3 }; // escaped in the answer, and on its way to the socket

// One of a call's replies. Most calls have one; `n` and a list of prompts ask for more, which are made side by side.
typedef struct {
    Generation *generation;
    Buffer sampled; // the adapter's: Sampled items whose log-probabilities are still to be sent
    // The dispatcher's:
    int done_tokens; // of its prompt
    double started_at, first_token_at;
    bool has_ended;
} ApiChoice;

// How a reply is written. All of these run on the socket thread, and append to the call's `out`. They are about the
// call's current choice, but `begin` and `whole` are called once for all.
typedef struct {
    // For a stream:
    void (*begin)(ApiCall *call);      // may be NULL
    void (*keep_alive)(ApiCall *call); // after a silence; must be a real event, as some clients ignore comments
    void (*end_choice)(ApiCall *call, const Reply *reply); // unless it is the last to end; NULL if there is only one
    void (*end)(ApiCall *call, const Reply *reply);
    void (*fail)(ApiCall *call); // instead of `end`, with the call's error
    // Otherwise:
    void (*whole)(ApiCall *call, const Reply *reply);
    // For both, and may be NULL: asked after a reply that went well, again and again until it says that `end` or
    // `whole` may follow.
    bool (*is_ready)(ApiCall *call, const Reply *reply);
    // For both: every event but the end. It may write only to a stream.
    void (*on_event)(ApiCall *call, const GenerationEvent *event);
} ReplyWriter;

// One thread at a time has it: a worker while the route's handler runs, then the socket thread.
struct ApiCall {
    const ChatModel *model; // the one that the body names; NULL for the server's own routes
    const char *model_id;   // as replies give it: that of the profile, which may not be the model's own
    const Profile *profile; // in the arena
    const HttpExchange *http;
    const struct ApiRoute *route;
    Key caller;        // the scope of whoever sent it
    Key scope;         // that, divided by its cache_salt: all that it reads from a cache or leaves there is in this
    StoreEpoch epoch;  // in which it began: it leaves nothing behind if the cache is cleared after that
    Arena arena;       // lasts until the response has ended
    const Json *body;  // an object; NULL unless the method is POST
    size_t file_bytes; // of the images and PDFs in it
    Pictures pictures; // those that the model is shown
    Fields fields;     // reads the body, and fails into `error`
    ApiError error;
    Warnings warnings; // go into the reply and the log
    Buffer out;
    JsonWriter json;          // writes to `out`
    const char *content_type; // of an answer that is neither JSON nor events

    Notebook *responses; // the stored ones, of all models
    bool has_disk;       // its model may keep what it stores on the disk
    Promise *promise;    // of a response that is being stored; it is ended with the call

    void *state;    // the adapter's own, in the arena
    Buffer scratch; // the adapter's too; freed with the call
    Buffer scored;  // likewise, for log-probabilities that are written several times

    // Set these before api_generate.
    Prompt prompt;
    Prompt *later_prompts; // of a list, in the arena
    size_t later_prompt_count;
    size_t choices_per_prompt; // starts as 1
    GenerationOptions options; // starts as the profile's defaults
    size_t repeated_bytes;     // of prompts' texts, that the answer will hold
    bool streams;

    const ReplyWriter *writer;
    ApiChoice *choices; // prompt by prompt
    size_t choice_count;
    size_t choice;          // the current one
    Generation *generation; // its generation; NULL until all have started
    uint64_t log_number;    // ties its lines in the log together
    size_t logged_warnings;
};

typedef struct ApiRoute {
    const char *method;
    const char *path; // a last '*' matches the rest
    // Writes an answer, or calls api_generate, or sets the call's error. It runs on a worker thread if it has a
    // model, and otherwise on the socket thread, where it must be quick.
    void (*handle)(ApiCall *call);
    void (*write_error)(JsonWriter *json, const ApiError *error); // the members of the API's error object
} ApiRoute;

// Zeroed items in the call's arena. Without memory, NULL, and the call has failed.
#define API_NEW(call, type, count) ((type *)api_allocate(call, count, sizeof(type)))
void *api_allocate(ApiCall *call, size_t count, size_t item_size);

// Text in the call's arena; empty if the call fails for want of memory.
Str api_keep(ApiCall *call, Buffer *text); // frees the buffer
Str api_json_text(ApiCall *call, const Json *value);

// Divides the call's scope by a cache_salt, which may be NULL or a JSON null.
void api_salt_scope(ApiCall *call, const Json *salt);

// Warns that an attachment is left out, and gives the note that stands in for it.
Str api_leave_out_attachment(ApiCall *call, Str type);
void api_leave_out(ApiCall *call, const char *what, Str type); // what only OpenAI's or Anthropic's servers run or read

// Adds what every API sends alike. api_build_prompt does so itself. False if the call has failed.
bool api_finish_conversation(ApiCall *call, Conversation *conversation);

// These two do nothing, and return false, if the call has already failed.
bool api_build_prompt(ApiCall *call, const Conversation *conversation);
bool api_generate(ApiCall *call, const ReplyWriter *writer); // any refusal comes before a stream's headers

uint64_t api_choice_seed(const ApiCall *call, size_t choice);

void api_drop_replies(ApiCall *call); // ends the generations, and frees them and the prompts

static inline Prompt *api_prompt(ApiCall *call, size_t index) {
    return index ? &call->later_prompts[index - 1] : &call->prompt;
}

static inline ApiChoice *api_choice(const ApiCall *call) {
    return &call->choices[call->choice];
}

// The first choice of the current one's prompt. It computes the prompt for the others, and alone has its scores.
static inline const ApiChoice *api_leading_choice(const ApiCall *call) {
    return api_choice(call) - call->choice % call->choices_per_prompt;
}

// Makes a choice the current one, and returns its reply.
static inline const Reply *api_select(ApiCall *call, size_t choice) {
    call->choice = choice;
    call->generation = call->choices[choice].generation;
    return generation_reply(call->generation);
}

// The JSON object that is the whole response.
JsonWriter *api_begin_answer(ApiCall *call);
void api_end_answer(ApiCall *call);

// A server-sent event whose data is a JSON object. `name` may be NULL.
JsonWriter *api_begin_event(ApiCall *call, const char *name);
void api_end_event(ApiCall *call);
