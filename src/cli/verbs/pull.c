#include "base/log.h"
#include "cli/options/model_choice.h"
#include "cli/terminal/fetch.h"
#include "cli/verbs/verb.h"
#include "engine/load/preflight.h"

#include <stdio.h>

// A model that does not fit now may be meant for other flags, or for another machine that shares the cache.
static bool is_worth_having(void *options, const Checkpoint *preview, Error *error) {
    if (drafter_stands_alone(preview)) return true;
    if (!preflight_is_supported(preview, error)) return false;
    Error misfit;
    if (!preflight_fits(preview, options, &misfit))
        log_warning("downloading it, though it would not load here: %s", misfit.message);
    return true;
}

int pull_main(int argc, char **argv) {
    static const Flag own_flags[] = {{"force", NULL, FLAG_SWITCH, 0, .help = "also download what Hearth cannot run"}};
    bool is_forced = false;
    const char *settings_path = NULL;
    const FlagGroup groups[] = {FLAG_GROUP("Flags", own_flags, &is_forced), serve_flags_file_group(&settings_path)};
    const Command command = {
        .verb = "pull",
        .operands = "MODEL",
        .description = "Downloads owner/name[:quant], or a model of the settings file, into the Hugging Face cache, or "
                       "brings the copy there up to date, and prints its path. Its headers are checked first. An "
                       "interrupted download resumes where it stopped.",
        .groups = groups,
        .group_count = COUNT_OF(groups),
    };
    VerbArguments arguments;
    int status;
    if (!verb_parse(&command, argc, argv, &arguments, &status)) return status;

    ModelChoice choice;
    Error error;
    const char *path = NULL;
    if (model_choice_read(&choice, settings_path, &arguments, &error)) {
        HubOptions options = {.check = preflight_check(&choice.flags.model.engine), .check_for_update = true};
        options.check.accepts = is_forced ? NULL : is_worth_having;
        path = fetch_model(&choice.arena, choice.unlocated, options, &error);
    }
    if (path) puts(path);
    model_choice_free(&choice);
    return path ? 0 : verb_fail(&error);
}
