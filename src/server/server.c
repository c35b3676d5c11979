#include "server/server.h"

#include "base/clock.h"
#include "base/log.h"
#include "server/dispatcher.h"

#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>

enum {
    TICK_MILLISECONDS = 500,
    STOPPING_TICK_MILLISECONDS = 5,
    UNHEALTHY_SECONDS = 3, // for which /health gives the cause before the server ends
};

static const int STOP_SIGNALS[] = {SIGINT, SIGTERM};

struct Server {
    uv_loop_t loop;
    pthread_t thread;
    bool thread_runs;
    char url[320];

    // The owner's one order: a model to serve, or NULL to stop.
    uv_async_t ordered;
    const ChatModel *_Atomic order;

    // The socket thread's, while it runs.
    HttpListener listener;
    Dispatcher dispatcher;
    uv_async_t wake;
    uv_timer_t tick;
    uv_signal_t signals[COUNT_OF(STOP_SIGNALS)];
    double unhealthy_since; // 0 while healthy
    Error failure;
};

static void close_handle(uv_handle_t *handle, void *context) {
    (void)context;
    if (!uv_is_closing(handle)) uv_close(handle, NULL);
}

static void on_stopping_tick(uv_timer_t *timer) {
    Server *server = timer->loop->data;
    http_expire(&server->listener);
    if (!server->dispatcher.calls && server->listener.connection_count == 0) uv_walk(&server->loop, close_handle, NULL);
}

static void begin_stopping(Server *server) {
    if (server->dispatcher.is_stopping) return;
    // A second signal then ends the process at once.
    for (size_t i = 0; i < COUNT_OF(STOP_SIGNALS); i++) uv_signal_stop(&server->signals[i]);
    http_close(&server->listener);
    dispatcher_stop(&server->dispatcher);
    uv_timer_start(&server->tick, on_stopping_tick, 0, STOPPING_TICK_MILLISECONDS);
}

static void watch_engine(Server *server) {
    if (server->unhealthy_since == 0 && !engine_healthy(server->dispatcher.model->engine, &server->failure))
        server->unhealthy_since = clock_seconds();
    if (server->unhealthy_since != 0 && clock_seconds() - server->unhealthy_since > UNHEALTHY_SECONDS)
        begin_stopping(server);
}

static void on_tick(uv_timer_t *timer) {
    Server *server = timer->loop->data;
    http_expire(&server->listener);
    dispatcher_pump(&server->dispatcher);
    if (server->dispatcher.model) watch_engine(server);
}

static void on_wake(uv_async_t *wake) {
    dispatcher_pump(&((Server *)wake->loop->data)->dispatcher);
}

static void on_signal(uv_signal_t *handle, int number) {
    log_info("stopping on %s", number == SIGINT ? "SIGINT" : "SIGTERM");
    begin_stopping(handle->loop->data);
}

static void on_order(uv_async_t *ordered) {
    Server *server = ordered->loop->data;
    const ChatModel *model = server->order;
    if (!model) {
        begin_stopping(server);
        return;
    }
    // Until now a signal ended the process, since a download or a load has nothing to finish.
    for (size_t i = 0; i < COUNT_OF(STOP_SIGNALS); i++)
        uv_signal_start(&server->signals[i], on_signal, STOP_SIGNALS[i]);
    server->dispatcher.model = model;
    log_info("%s is ready at %s/v1", model->name, server->url);
}

static void *run_loop(void *context) {
    uv_run(&((Server *)context)->loop, UV_RUN_DEFAULT);
    return NULL;
}

static bool start_thread(Server *server, Error *error) {
    int status = uv_async_init(&server->loop, &server->ordered, on_order);
    if (status == 0) status = uv_async_init(&server->loop, &server->wake, on_wake);
    for (size_t i = 0; status == 0 && i < COUNT_OF(STOP_SIGNALS); i++)
        status = uv_signal_init(&server->loop, &server->signals[i]);
    if (status == 0) status = uv_timer_init(&server->loop, &server->tick);
    if (status == 0) status = uv_timer_start(&server->tick, on_tick, TICK_MILLISECONDS, TICK_MILLISECONDS);
    if (status == 0) status = uv_translate_sys_error(pthread_create(&server->thread, NULL, run_loop, server));
    server->thread_runs = status == 0;
    return status == 0 || FAIL(error, STATUS_IO, "cannot start the socket thread: %s", uv_strerror(status));
}

Server *server_start(const ServerOptions *options, Error *error) {
    Server *server = calloc(1, sizeof *server);
    int status = server ? uv_loop_init(&server->loop) : UV_ENOMEM;
    if (status != 0) {
        free(server);
        return FAIL_NULL(error, STATUS_IO, "cannot start the server: %s", uv_strerror(status));
    }
    signal(SIGPIPE, SIG_IGN);
    server->loop.data = server;
    server->dispatcher = (Dispatcher){.loop = &server->loop, .access = options->access, .wake = &server->wake};
    server->listener.on_request = dispatcher_take;
    server->listener.context = &server->dispatcher;
    server->listener.idle_seconds = options->idle_seconds;
    if (!http_listen(&server->listener, &server->loop, options->host, options->port, error) ||
        !start_thread(server, error)) {
        server_destroy(server);
        return NULL;
    }
    bool is_ipv6 = strchr(options->host, ':') != NULL;
    snprintf(server->url, sizeof server->url, "http://%s%s%s:%d", is_ipv6 ? "[" : "", options->host, is_ipv6 ? "]" : "",
             http_port(&server->listener));
    log_info("listening on %s", server->url);
    return server;
}

int server_port(const Server *server) {
    return http_port(&server->listener);
}

static void order_and_join(Server *server, const ChatModel *model) {
    server->order = model;
    uv_async_send(&server->ordered);
    pthread_join(server->thread, NULL);
    server->thread_runs = false;
}

bool server_serve(Server *server, const ChatModel *model, Error *error) {
    order_and_join(server, model);
    if (server->unhealthy_since == 0) return true;
    *error = server->failure;
    return false;
}

void server_destroy(Server *server) {
    if (server->thread_runs) order_and_join(server, NULL);
    uv_walk(&server->loop, close_handle, NULL);
    uv_run(&server->loop, UV_RUN_DEFAULT);
    uv_loop_close(&server->loop);
    free(server);
}
