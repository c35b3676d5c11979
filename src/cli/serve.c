#include "base/file.h"
#include "base/log.h"
#include "base/user_folder.h"
#include "cli/cache_flags.h"
#include "cli/fetch.h"
#include "cli/model_flags.h"
#include "cli/quantity.h"
#include "cli/verb.h"
#include "server/server.h"

typedef struct {
    const char *host;
    int port;
    float idle_seconds;
    TextList hosts, origins;
} ServerFlags;

#define FIELD(name) offsetof(ServerFlags, name)

static const Flag server_flags[] = {
    {"host", "ADDRESS", FLAG_TEXT, FIELD(host),
     .help = "where to listen; anyone who can reach it can use the model (default: 127.0.0.1)"},
    {"port", "N", FLAG_COUNT, FIELD(port), 0, 65535, "0 picks a free one (default: 8080)"},
    {"allow-host", "NAME", FLAG_TEXT_LIST, FIELD(hosts),
     .help = "another name by which clients reach the server, or *"},
    {"allow-origin", "URL", FLAG_TEXT_LIST, FIELD(origins),
     .help = "a site whose pages may call the server, such as http://localhost:3000, or *"},
    {"idle-timeout", "SECONDS", FLAG_NUMBER, FIELD(idle_seconds), 0.1, 86400,
     "how long a connection may idle, or take to send a request (default: 120)"},
};

static void log_model(const ChatModel *model) {
    const EngineInfo *info = engine_info(model->engine);
    log_info("%s, %s of weights, context %d, %d requests at once; %s", info->model.family,
             quantity_format_size(info->plan.sizes.weights).text, info->context, info->parallel,
             info->backend_description);
}

static ChatModel *load_model(const char *name, const ModelFlags *flags, Error *error) {
    const ChatModelOptions options = {.engine = flags->engine,
                                      .prompts = flags->prompts,
                                      .name = file_exists(name) ? NULL : name,
                                      .template_path = flags->chat_template_path};
    Arena arena = {0};
    const char *path = fetch_model(&arena, name, false, error);
    ChatModel *model = path ? chat_model_load(path, &options, error) : NULL;
    arena_free(&arena);
    if (!model) return NULL;
    model->sampling = model_flags_sampling(flags, &engine_info(model->engine)->model.sampling);
    log_model(model);
    return model;
}

static void open_log_file(void) {
    Arena arena = {0};
    Error error;
    const char *folder = user_folder(&arena, USER_STATE, &error);
    if (!folder || !log_to_file(folder, "server", &error)) log_warning("there is no log file: %s", error.message);
    arena_free(&arena);
}

int serve_main(int argc, char **argv) {
    ServerFlags flags = {.host = "127.0.0.1", .port = 8080, .idle_seconds = 120};
    ModelFlags model_flags = model_flags_default();
    CacheFlags cache_flags = cache_flags_default();
    const FlagGroup groups[] = {FLAG_GROUP("Server", server_flags, &flags), model_flags_engine_group(&model_flags),
                                cache_flags_group(&cache_flags), model_flags_prompt_group(&model_flags),
                                model_flags_sampling_group(&model_flags)};
    const Command command = {.verb = "serve",
                             .operands = "MODEL",
                             .description = "Serves a model over HTTP, with OpenAI's and Anthropic's APIs. " MODEL_HELP,
                             .groups = groups,
                             .group_count = COUNT_OF(groups)};
    Arguments arguments;
    int status;
    if (!verb_parse(&command, argc, argv, &arguments, &status)) return status;

    const ServerOptions options = {
        .host = flags.host,
        .port = flags.port,
        .idle_seconds = flags.idle_seconds,
        .access = {flags.hosts.items, flags.hosts.count, flags.origins.items, flags.origins.count}};
    Error error;
    open_log_file();
    Server *server = server_start(&options, &error);
    if (!server) return verb_fail(&error);
    bool has_store =
        model_flags.engine.no_cache || cache_flags_open_store(&cache_flags, &model_flags.engine.store, &error);
    ChatModel *model = has_store ? load_model(arguments.operands.items[0], &model_flags, &error) : NULL;
    bool served = model && server_serve(server, model, &error);
    server_destroy(server);
    chat_model_destroy(model);
    store_close(model_flags.engine.store);
    return served ? 0 : verb_fail(&error);
}
