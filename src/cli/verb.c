#include "cli/verb.h"

#include "cli/terminal.h"

#include <stdlib.h>

int verb_fail(const Error *error) {
    fputs("hearth: ", stderr);
    terminal_write(stderr, str_from(error->message));
    fputc('\n', stderr);
    return EXIT_FAILURE;
}

bool verb_parse(const Command *command, int argc, char **argv, Arguments *arguments, int *status) {
    Error error;
    *status = EXIT_SUCCESS;
    if (!flags_parse(command, argc, argv, arguments, &error)) {
        verb_fail(&error);
        fprintf(stderr, "See `hearth %s --help`.\n", command->verb);
        *status = EXIT_USAGE;
        return false;
    }
    if (!arguments->wants_help) return true;
    Buffer help = {0};
    flags_append_help(command, &help);
    fputs(buffer_str(&help).data, stdout);
    buffer_free(&help);
    return false;
}
