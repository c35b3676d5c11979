#include "base/log.h"
#include "base/os/file.h"
#include "base/utf8.h"
#include "chat/pictures/document.h"
#include "cli/options/model_choice.h"
#include "cli/terminal/fetch.h"
#include "cli/terminal/line_editor.h"
#include "cli/terminal/reply_display.h"
#include "cli/verbs/verb.h"
#include "engine/load/preflight.h"
#include "image/image.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { PIPED_INPUT_MAX = 64 << 20, ATTACHED_BYTES_MAX = 256 << 20, EXIT_INTERRUPTED = 130 };

#define CHAT_HELP                                                                                                      \
    "Ctrl-C stops a reply, /image FILE attaches an image or a PDF to the next message, /clear forgets the "            \
    "conversation, and /exit or Ctrl-D leaves. A line that ends with \\ goes on in the next."

typedef struct {
    const char *system;
    TextList images;
    int64_t seed; // -1 for a fresh one each time
    bool no_thinking, shows_stats;
} RunFlags;

static const Flag run_flags[] = {
    {"system", "TEXT", FLAG_TEXT, offsetof(RunFlags, system), .help = "a system message"},
    {"image", "FILE", FLAG_TEXT_LIST, offsetof(RunFlags, images),
     .help = "an image or a PDF for the first message; may be repeated"},
    {"seed", "N", FLAG_LONG, offsetof(RunFlags, seed), .help = "makes sampled replies repeatable"},
    {"no-thinking", NULL, FLAG_SWITCH, offsetof(RunFlags, no_thinking), .help = "answer without reasoning first"},
    {"stats", NULL, FLAG_SWITCH, offsetof(RunFlags, shows_stats), .help = "show token counts and speeds"},
};

typedef struct {
    const RunFlags *flags;
    const Profile *profile;
    ChatModel *model;
    Buffer messages; // Message items
    Arena texts;     // and the attached files
    Pictures pictures;
    Buffer attached;      // the text that stands for the next message's files
    bool was_interrupted; // the last reply
} Chat;

static bool add_message(Chat *chat, Role role, Str text, Str reasoning, Error *error) {
    Buffer mended = {0};
    if (role == ROLE_USER) buffer_append_str(&mended, buffer_str(&chat->attached));
    utf8_append_mended(&mended, text);
    Message message = {.role = role,
                       .text = arena_str(&chat->texts, buffer_str(&mended)),
                       .reasoning = reasoning.size ? arena_str(&chat->texts, reasoning) : (Str){0},
                       .source_index = BUFFER_COUNT(&chat->messages, Message)};
    buffer_append(&chat->messages, &message, sizeof message);
    bool failed = mended.failed || chat->texts.failed || chat->messages.failed;
    buffer_free(&mended);
    return !failed || FAIL_NO_MEMORY(error);
}

static bool is_attachment(Str bytes) {
    return image_media_type(bytes) || pdf_is_one(bytes);
}

static bool attach(Chat *chat, Str bytes, Error *error) {
    Str kept = arena_str(&chat->texts, bytes);
    PictureFile file = {kept, kept, .is_base64 = false};
    if (!file.data.data) return FAIL_NO_MEMORY(error);
    if (!pdf_is_one(bytes))
        return pictures_add_image(&chat->pictures, chat->model, (Key){0}, file, &chat->attached, error);
    Warnings warnings = {0};
    bool ok = document_append(&chat->pictures, chat->model, (Key){0}, file, &warnings, &chat->attached, error);
    for (size_t i = 0; i < warnings.count; i++) fprintf(stderr, "[%s]\n", warnings_at(&warnings, i));
    warnings_free(&warnings);
    return ok;
}

static bool attach_file(Chat *chat, const char *path, Error *error) {
    Buffer file = {0};
    bool ok = file_read_all(path, ATTACHED_BYTES_MAX, &file, error);
    if (ok && !(ok = attach(chat, buffer_str(&file), error))) error_prefix(error, "%s", path);
    buffer_free(&file);
    return ok;
}

// A terminal quotes the path of a file that is dropped on it, or escapes its spaces, and no shell undoes that here.
static bool attach_typed(Chat *chat, Str typed, Error *error) {
    typed = str_trim(typed);
    bool is_quoted = typed.size > 1 && strchr("'\"", typed.data[0]) && typed.data[typed.size - 1] == typed.data[0];
    Buffer path = {0};
    const char *home = getenv("HOME");
    size_t begin = is_quoted || (home && str_starts_with(typed, STR("~/")));
    if (begin && !is_quoted) buffer_append_text(&path, home);
    for (size_t i = begin; i < typed.size - is_quoted; i++) {
        i += !is_quoted && typed.data[i] == '\\' && i + 1 < typed.size;
        buffer_append_char(&path, typed.data[i]);
    }
    bool ok = path.size ? attach_file(chat, path.data, error) : FAIL(error, STATUS_INVALID, "/image needs a file");
    buffer_free(&path);
    return ok;
}

static void forget_conversation(Chat *chat) {
    pictures_free(&chat->pictures);
    buffer_free(&chat->attached);
    buffer_free(&chat->messages);
    arena_free(&chat->texts);
}

static bool start_conversation(Chat *chat, Error *error) {
    forget_conversation(chat);
    return !chat->flags->system || add_message(chat, ROLE_SYSTEM, str_from(chat->flags->system), (Str){0}, error);
}

static void print_stats(const JobResult *job) {
    int computed = job->prompt_tokens - job->cached_tokens;
    fprintf(stderr, "[prompt: %d tokens, %d cached, %.1f a second; reply: %d tokens, %.1f a second]\n",
            job->prompt_tokens, job->cached_tokens, job->prefill_seconds > 0 ? computed / job->prefill_seconds : 0,
            job->reply_tokens, job->decode_seconds > 0 ? (job->reply_tokens - 1) / job->decode_seconds : 0);
    if (job->dropped_tokens) fprintf(stderr, "[sparse prefill left out %d tokens]\n", job->dropped_tokens);
}

static bool keep_reply(Chat *chat, const Reply *reply, Error *error) {
    if (reply->finish == FINISH_FAILED) {
        *error = reply->job.error;
        return false;
    }
    chat->was_interrupted = reply->finish == FINISH_CANCELLED;
    if (reply->finish == FINISH_LENGTH && reply->job.reply_tokens != chat->profile->max_tokens)
        fputs("[the context is full]\n", stderr);
    if (chat->flags->shows_stats) print_stats(&reply->job);
    return add_message(chat, ROLE_ASSISTANT, buffer_str(&reply->text), buffer_str(&reply->reasoning), error);
}

// A turn that fails leaves the conversation as it was.
static bool take_turn(Chat *chat, Str text, Error *error) {
    size_t size_before = chat->messages.size;
    if (!add_message(chat, ROLE_USER, text, (Str){0}, error)) return false;
    buffer_free(&chat->attached);
    Conversation conversation = {.messages = BUFFER_ITEMS(&chat->messages, Message),
                                 .message_count = BUFFER_COUNT(&chat->messages, Message),
                                 .pictures = &chat->pictures,
                                 .thinking = chat->flags->no_thinking ? THINKING_OFF : chat->profile->thinking};
    Prompt prompt = {0};
    bool is_built = profile_complete(chat->profile, &chat->texts, &conversation, error) &&
                    prompt_from_conversation(chat->model, &conversation, &prompt, error);
    GenerationOptions options = profile_options(chat->profile, chat->model);
    uint64_t seed = chat->flags->seed == -1 ? options.sampling.seed : (uint64_t)chat->flags->seed;
    if (!prompt_thinks(&prompt, &conversation))
        options.sampling = profile_sampling(chat->profile, chat->model->sampling_without_thinking);
    options.sampling.seed = seed;
    Generation *generation = is_built ? reply_display(chat->model, &prompt, options, error) : NULL;
    bool ok = generation && keep_reply(chat, generation_reply(generation), error);
    generation_destroy(generation);
    prompt_free(&prompt);
    if (!ok) buffer_truncate(&chat->messages, size_before);
    return ok;
}

static bool obey(Chat *chat, Str line, Error *error) {
    if (str_is(line, "/clear")) return start_conversation(chat, error);
    if (str_is(line, "/image") || str_starts_with(line, STR("/image ")))
        return attach_typed(chat, str_slice(line, strlen("/image"), line.size), error);
    return take_turn(chat, line, error);
}

static void converse(Chat *chat) {
    fprintf(stderr, "%s\n%s\n", engine_info(chat->model->engine)->backend_description, CHAT_HELP);
    Buffer typed = {0};
    for (;; buffer_free(&typed)) {
        fputc('\n', stderr);
        if (!line_editor_read(&typed)) break;
        Str text = str_trim(buffer_str(&typed));
        if (str_is(text, "/exit") || str_is(text, "/quit") || str_is(text, "/bye")) break;
        Error error;
        if (str_is(text, "/help"))
            fputs(CHAT_HELP "\n", stderr);
        else if (text.size && !obey(chat, text, &error))
            verb_fail(&error);
    }
    buffer_free(&typed);
    fputc('\n', stderr);
}

static bool read_piped(Buffer *piped, Error *error) {
    char chunk[16 * KIB];
    for (size_t size; (size = fread(chunk, 1, sizeof chunk, stdin));) {
        buffer_append(piped, chunk, size);
        if (piped->failed) return FAIL_NO_MEMORY(error);
        if (piped->size > PIPED_INPUT_MAX)
            return FAIL(error, STATUS_TOO_LARGE, "the input is larger than %d MiB", PIPED_INPUT_MAX >> 20);
    }
    return !ferror(stdin) || FAIL(error, STATUS_IO, "standard input: %s", strerror(errno));
}

// The message of a run that answers once: the words given, and then what is piped in. If that is an image or a PDF, it
// stays in `piped`. Both are left empty for a chat.
static bool read_single_message(const TextList *operands, Buffer *message, Buffer *piped, Error *error) {
    for (size_t i = 1; i < operands->count; i++) buffer_printf(message, "%s%s", i > 1 ? " " : "", operands->items[i]);
    if (isatty(STDIN_FILENO)) return true;
    if (!read_piped(piped, error)) return false;
    if (is_attachment(buffer_str(piped))) return true;
    if (message->size && piped->size) buffer_append_text(message, "\n\n");
    buffer_append_str(message, buffer_str(piped));
    buffer_free(piped);
    if (message->failed) return FAIL_NO_MEMORY(error);
    return str_trim(buffer_str(message)).size ||
           FAIL(error, STATUS_INVALID, "no PROMPT was given, and the input is empty");
}

static bool load_model(Chat *chat, ModelChoice *choice, Error *error) {
    const ModelFlags *flags = &choice->flags.model;
    const char *path =
        fetch_model(&choice->arena, choice->source, (HubOptions){.check = preflight_check(&flags->engine)}, error);
    ChatModelOptions options = {
        .engine = flags->engine, .prompts = flags->prompts, .template_path = flags->chat_template_path};
    log_set_level(LOG_ERROR);
    chat->model = path ? chat_model_load(path, &options, error) : NULL;
    if (!chat->model) return false;
    MissedGpu miss = devices_missed_gpu();
    if (miss.has_driver) fprintf(stderr, "[using the CPU: %s]\n", miss.cause.message);
    chat->profile = &flags->profile;
    if (!chat->model->chat_template) *error = chat->model->template_error;
    return chat->model->chat_template != NULL;
}

int run_main(int argc, char **argv) {
    RunFlags flags = {.seed = -1};
    ModelFlags model_flags = model_flags_default();
    const char *settings_path = NULL;
    FlagGroup groups[] = {FLAG_GROUP("Chat", run_flags, &flags), serve_flags_file_group(&settings_path),
                          model_flags_engine_group(&model_flags), model_flags_sampling_group(&model_flags),
                          model_flags_reply_group(&model_flags)};
    Command command = {"run", "MODEL [PROMPT...]",
                       "Chats with a model in the terminal. " CHAT_HELP
                       "\n\nWith a PROMPT, piped input or both, it answers once. Only the answer goes to standard "
                       "output.\n\n" MODEL_HELP,
                       groups, COUNT_OF(groups)};
    VerbArguments arguments;
    int status;
    if (!verb_parse(&command, argc, argv, &arguments, &status)) return status;

    Chat chat = {.flags = &flags};
    Buffer message = {0}, piped = {0};
    Error error;
    ModelChoice choice;
    bool ok = model_choice_read(&choice, settings_path, &arguments, &error) &&
              read_single_message(&arguments.operands, &message, &piped, &error) &&
              load_model(&chat, &choice, &error) && start_conversation(&chat, &error);
    for (size_t i = 0; ok && i < flags.images.count; i++) ok = attach_file(&chat, flags.images.items[i], &error);
    ok = ok && (!piped.size || attach(&chat, buffer_str(&piped), &error));
    if (ok && (message.size || piped.size)) {
        ok = take_turn(&chat, buffer_str(&message), &error);
        status = chat.was_interrupted ? EXIT_INTERRUPTED : 0;
    } else if (ok) {
        converse(&chat);
    }
    buffer_free(&message);
    buffer_free(&piped);
    forget_conversation(&chat);
    chat_model_destroy(chat.model);
    model_choice_free(&choice);
    return ok ? status : verb_fail(&error);
}
