// Takes each request from its arrival to the end of its response. Everything here is for the socket thread.
#pragma once

#include "chat/chat_model.h"
#include "server/access.h"

typedef struct {
    uv_loop_t *loop;
    AccessRules access;
    const ChatModel *model; // NULL while it loads
    uv_async_t *wake;       // sent by the engine's thread; its callback must call dispatcher_pump
    struct Call *calls;     // unanswered
    bool is_stopping;
} Dispatcher;

void dispatcher_take(void *context, HttpExchange *exchange); // an HttpListener's on_request
void dispatcher_pump(Dispatcher *dispatcher);                // sends new events, and keeps silent streams alive
void dispatcher_stop(Dispatcher *dispatcher);                // cancels every call; `calls` empties soon after
