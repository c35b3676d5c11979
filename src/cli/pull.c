#include "cli/fetch.h"
#include "cli/verb.h"

#include <stdio.h>

int pull_main(int argc, char **argv) {
    static const Command command = {
        .verb = "pull",
        .operands = "MODEL",
        .description = "Downloads owner/name[:quant] into the Hugging Face cache, or brings the copy there up to date, "
                       "and prints its path. An interrupted download resumes where it stopped.",
    };
    Arguments arguments;
    int status;
    if (!verb_parse(&command, argc, argv, &arguments, &status)) return status;

    Arena arena = {0};
    Error error;
    const char *path = fetch_model(&arena, arguments.operands.items[0], true, &error);
    if (path) puts(path);
    arena_free(&arena);
    return path ? 0 : verb_fail(&error);
}
