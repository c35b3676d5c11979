#include "base/json/json.h"
#include "base/log.h"
#include "cli/options/serve_flags.h"
#include "cli/verbs/launch_clients.h"
#include "cli/verbs/remote.h"
#include "cli/verbs/verb.h"

#include <errno.h>
#include <stdlib.h>
#include <unistd.h>

typedef struct {
    const char *url, *model, *api_key;
    bool pins_prefix;
} LaunchFlags;

static const Flag launch_flags[] = {
    {"url", "URL", FLAG_TEXT, offsetof(LaunchFlags, url), .help = "the server (default: " REMOTE_DEFAULT_URL ")"},
    {"model", "NAME", FLAG_TEXT, offsetof(LaunchFlags, model),
     .help = "an id or alias (default: the one with the alias *, or else the first)"},
    {"api-key", "KEY", FLAG_TEXT, offsetof(LaunchFlags, api_key),
     .help = "if the server needs one (default: $" LAUNCH_KEY_VARIABLE ", or the settings file's)"},
    {"pin-prefix", NULL, FLAG_SWITCH, offsetof(LaunchFlags, pins_prefix),
     .help = "when the agent's system prompt or tools change, keep the old ones and tell the model in a note"},
};

static const LaunchClient *find_client(const char *name, Error *error) {
    for (size_t i = 0; i < LAUNCH_CLIENT_COUNT; i++)
        if (strcmp(LAUNCH_CLIENTS[i].name, name) == 0) return &LAUNCH_CLIENTS[i];
    return FAIL_NULL(error, STATUS_INVALID, "unknown client \"%s\"; choose claude, codex, opencode, pi or qwen", name);
}

// By its id, or else by an alias.
static const Json *model_named(const Json *models, const char *name) {
    const Json *aliased = NULL;
    for (size_t i = 0; i < json_count(models); i++) {
        const Json *model = json_at(models, i), *aliases = json_get(model, "aliases");
        if (json_is_text(json_get(model, "id"), name)) return model;
        for (size_t j = 0; !aliased && j < json_count(aliases); j++)
            if (json_is_text(json_at(aliases, j), name)) aliased = model;
    }
    return aliased;
}

static bool ask_server(ClientLaunch *launch, const LaunchFlags *flags, Error *error) {
    launch->url = remote_base_url(&launch->arena, flags->url, error);
    if (!launch->url) return false;
    const Json *listing = remote_list_models(&launch->arena, launch->url, launch->api_key, error);
    if (!listing) {
        error_prefix(error, "`hearth serve` must be ready at %s", launch->url);
        return false;
    }
    const Json *models = json_get(listing, "data"), *model = model_named(models, flags->model ? flags->model : "*");
    if (!model && !flags->model) model = json_at(models, 0);
    launch->model = json_string_or(json_get(model, "id"), (Str){0}).data;
    if (!launch->model)
        return FAIL(error, STATUS_NOT_FOUND, "%s lists no model %s", launch->url,
                    flags->model ? flags->model : "at all");
    const Json *inputs = json_get(json_get(model, "architecture"), "input_modalities");
    for (size_t i = 0; i < json_count(inputs); i++) launch->sees |= json_is_text(json_at(inputs, i), "image");
    int64_t context = json_integer_or(json_get(model, "max_model_len"), 0);
    launch->context = (int)MIN(context, INT32_MAX);
    return context > 0 || FAIL(error, STATUS_INVALID, "%s does not give the context of %s", launch->url, launch->model);
}

// Returns only if it fails.
static void become_client(ClientLaunch *launch, const LaunchClient *client, char **own_arguments, Error *error) {
    if (launch->context < client->least_context)
        log_warning("%s has a context of %d tokens, and %s needs %d to work well. Raise the server's --context or "
                    "--memory, or give it --kv-type q8.",
                    launch->model, launch->context, client->name, client->least_context);
    buffer_append(&launch->arguments, (const void *)&client->name, sizeof client->name);
    launch->own_arguments = own_arguments;
    if (!client->prepare(launch, error)) return;
    do buffer_append(&launch->arguments, (const void *)own_arguments, sizeof *own_arguments);
    while (*own_arguments++);

    bool is_ready = !launch->arena.failed && !launch->arguments.failed && !launch->variables.failed;
    for (size_t i = 0; is_ready && i < BUFFER_COUNT(&launch->variables, LaunchVariable); i++) {
        const LaunchVariable *variable = &BUFFER_ITEMS(&launch->variables, LaunchVariable)[i];
        is_ready = (variable->value ? setenv(variable->name, variable->value, 1) : unsetenv(variable->name)) == 0;
    }
    if (is_ready && setenv(LAUNCH_KEY_VARIABLE, launch->api_key, 1) == 0)
        execvp(client->name, BUFFER_ITEMS(&launch->arguments, char *));
    if (!is_ready)
        error_set(error, STATUS_NO_MEMORY, "out of memory");
    else if (errno == ENOENT)
        error_set(error, STATUS_NOT_FOUND, "%s is not on the PATH; `npm install -g %s` installs it", client->name,
                  client->package);
    else
        error_set(error, STATUS_IO, "cannot start %s: %s", client->name, strerror(errno));
}

int launch_main(int argc, char **argv) {
    LaunchFlags flags = {.api_key = getenv(LAUNCH_KEY_VARIABLE)};
    const char *settings_path = NULL;
    const FlagGroup groups[] = {FLAG_GROUP("Flags", launch_flags, &flags), serve_flags_file_group(&settings_path)};
    const Command command = {.verb = "launch",
                             .operands = "CLIENT",
                             .description =
                                 "Starts a coding agent against a running server, leaving its configuration as it is. "
                                 "CLIENT is claude, codex, opencode, pi or qwen. Arguments after -- go to the client.",
                             .groups = groups,
                             .group_count = COUNT_OF(groups)};
    int own_count = 0, status;
    while (own_count < argc && strcmp(argv[own_count], "--") != 0) own_count++;
    VerbArguments arguments;
    if (!verb_parse(&command, own_count, argv, &arguments, &status)) return status;

    Error error;
    const LaunchClient *client = find_client(arguments.operands.items[0], &error);
    if (!client) {
        verb_fail(&error);
        return EXIT_USAGE;
    }
    ClientLaunch launch = {.pins_prefix = flags.pins_prefix};
    bool is_set = remote_read_settings(&launch.arena, settings_path, &flags.url, &flags.api_key, &error);
    // Clients refuse to start without a key. The copy outlives changes to the environment.
    launch.api_key = arena_printf(&launch.arena, "%s", flags.api_key && flags.api_key[0] ? flags.api_key : "none");
    if (is_set && ask_server(&launch, &flags, &error))
        become_client(&launch, client, argv + MIN(own_count + 1, argc), &error);
    buffer_free(&launch.arguments);
    buffer_free(&launch.variables);
    arena_free(&launch.arena);
    return verb_fail(&error);
}
