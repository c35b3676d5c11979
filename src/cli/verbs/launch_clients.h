// How each coding agent is pointed at a server without a change to the user's own configuration.
#pragma once

#include "base/arena.h"
#include "base/buffer.h"

#define LAUNCH_KEY_VARIABLE "HEARTH_API_KEY" // the client reads the key from here, so that no argument or file has it

typedef struct {
    const char *name;
    const char *value; // NULL removes the variable
} LaunchVariable;

typedef struct {
    const char *url; // without /v1
    const char *model, *api_key;
    int context;
    bool sees; // the model reads images
    bool pins_prefix;
    char *const *own_arguments; // the user's, which end with NULL

    Arena arena;
    Buffer arguments; // const char * items, which go before the user's own
    Buffer variables; // LaunchVariable items
} ClientLaunch;

typedef struct {
    const char *name;                                    // of its program
    const char *package;                                 // on npm
    bool (*prepare)(ClientLaunch *launch, Error *error); // adds arguments and variables, and may write a private file
    int least_context; // below it, its instructions, its tools and its reserve for compacting leave little room
} LaunchClient;

enum { LAUNCH_CLIENT_COUNT = 5 };
extern const LaunchClient LAUNCH_CLIENTS[LAUNCH_CLIENT_COUNT];
