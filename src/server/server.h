// The HTTP server. Its sockets live on a thread of their own, which never waits for compute.
#pragma once

#include "chat/chat_model.h"
#include "server/access.h"

typedef struct Server Server;

typedef struct {
    const char *host;
    int port; // 0 picks a free one
    double idle_seconds;
    AccessRules access; // its lists must outlive the server
} ServerOptions;

// Binds, logs the URL, and answers 503 until server_serve.
Server *server_start(const ServerOptions *options, Error *error);
int server_port(const Server *server);

// Serves until SIGINT or SIGTERM, or fails once the engine has lost its device. By then no request uses the model.
bool server_serve(Server *server, const ChatModel *model, Error *error);

void server_destroy(Server *server);
