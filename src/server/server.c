#include "server/server.h"

#include "base/log.h"
#include "base/os/clock.h"
#include "base/os/thread.h"
#include "server/dispatch/dispatcher.h"
#include "server/router.h"

#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>

enum {
    TICK_MILLISECONDS = 500,
    STOPPING_TICK_MILLISECONDS = 5,
    UNHEALTHY_SECONDS = 3, // for which /health gives the cause before the server ends
};

static const int STOP_SIGNALS[] = {SIGINT, SIGTERM};

// A terminal that closes often sends SIGHUP twice. libuv would remove its handler as the loop ends, and the second
// signal would then kill the process while it writes the cache, so this handler stays until the process ends.
static atomic_bool is_hung_up;

static void note_hang_up(int number) {
    (void)number;
    is_hung_up = true;
}

static void watch_hang_up(void) {
    struct sigaction action;
    if (sigaction(SIGHUP, NULL, &action) != 0 || action.sa_handler == SIG_IGN) return; // as nohup has it
    sigaction(SIGHUP, &(struct sigaction){.sa_handler = note_hang_up, .sa_flags = SA_RESTART}, NULL);
}

struct Server {
    uv_loop_t loop;
    Thread thread;
    bool thread_runs;
    char url[320];
    double drain_seconds;

    // The thread that started the server sends one order: the models to serve, or NULL to stop.
    uv_async_t ordered;
    ModelPool *_Atomic order;

    // These belong to the socket thread while it runs.
    HttpListener listener;
    Dispatcher dispatcher;
    uv_async_t wake;
    uv_timer_t tick;
    uv_signal_t signals[COUNT_OF(STOP_SIGNALS)];
    double unhealthy_since; // 0 while healthy
    bool is_stopping;
    double cancel_time; // of a drain
    Error failure;
};

static void close_handle(uv_handle_t *handle, void *context) {
    (void)context;
    if (!uv_is_closing(handle)) uv_close(handle, NULL);
}

static void cancel_requests(Server *server) {
    // Another signal then ends the process at once.
    for (size_t i = 0; i < COUNT_OF(STOP_SIGNALS); i++) uv_signal_stop(&server->signals[i]);
    dispatcher_cancel(&server->dispatcher);
}

static void on_stopping_tick(uv_timer_t *timer) {
    Server *server = timer->loop->data;
    Dispatcher *dispatcher = &server->dispatcher;
    http_expire(&server->listener);
    dispatcher_pump(dispatcher);
    if (!dispatcher->is_cancelling && clock_seconds() >= server->cancel_time) cancel_requests(server);
    if (TAILQ_EMPTY(&dispatcher->calls) && server->listener.connection_count == 0 &&
        !(dispatcher->pool && pool_is_busy(dispatcher->pool)))
        uv_walk(&server->loop, close_handle, NULL);
}

static void begin_stopping(Server *server, double drain_seconds) {
    server->cancel_time = clock_seconds() + drain_seconds;
    if (server->is_stopping) return;
    server->is_stopping = true;
    http_close(&server->listener);
    if (server->dispatcher.pool) pool_stop(server->dispatcher.pool);
    uv_timer_start(&server->tick, on_stopping_tick, 0, STOPPING_TICK_MILLISECONDS);
}

static void watch_engines(Server *server) {
    if (server->unhealthy_since == 0 && !pool_is_healthy(server->dispatcher.pool, &server->failure))
        server->unhealthy_since = clock_seconds();
    if (server->unhealthy_since != 0 && clock_seconds() - server->unhealthy_since > UNHEALTHY_SECONDS)
        begin_stopping(server, 0);
}

static void on_tick(uv_timer_t *timer) {
    Server *server = timer->loop->data;
    http_expire(&server->listener);
    dispatcher_pump(&server->dispatcher);
    if (!server->dispatcher.is_ready) return;
    pool_tick(server->dispatcher.pool);
    watch_engines(server);
    if (!is_hung_up) return;
    log_info("stopping on SIGHUP");
    begin_stopping(server, 0);
}

static void on_signal(uv_signal_t *handle, int number) {
    Server *server = handle->loop->data;
    bool drains = number == SIGTERM && !server->is_stopping;
    if (drains && !TAILQ_EMPTY(&server->dispatcher.calls))
        log_info("stopping on SIGTERM once the requests have ended; another signal cancels them");
    else
        log_info("stopping on %s", number == SIGINT ? "SIGINT" : "SIGTERM");
    begin_stopping(server, drains ? server->drain_seconds : 0);
}

static void watch_first_loads(Server *server) {
    ModelPool *pool = server->dispatcher.pool;
    server->dispatcher.is_ready = pool_has_started(pool, &server->failure);
    if (server->failure.status != STATUS_OK) begin_stopping(server, 0);
    if (!server->dispatcher.is_ready) return;
    // Signals are caught only from now on. During a download or a load there is nothing to save, so they end the
    // process.
    for (size_t i = 0; i < COUNT_OF(STOP_SIGNALS); i++)
        uv_signal_start(&server->signals[i], on_signal, STOP_SIGNALS[i]);
    watch_hang_up();
    if (pool->model_count == 1)
        log_info("%s is ready at %s/v1", pool->models[0]->id, server->url);
    else
        log_info("%zu of %zu models are ready at %s/v1", pool_available_count(pool), pool->model_count, server->url);
}

static void on_wake(uv_async_t *wake) {
    Server *server = wake->loop->data;
    if (!server->dispatcher.is_ready && !server->is_stopping) watch_first_loads(server);
    dispatcher_pump(&server->dispatcher);
}

static RequestBudget budget_of(const ModelPool *pool) {
    return request_budget(plan_process(pool->limits, pool->device.is_device).requests);
}

static void on_order(uv_async_t *ordered) {
    Server *server = ordered->loop->data;
    ModelPool *pool = server->order;
    if (!pool) {
        begin_stopping(server, 0);
        return;
    }
    RequestBudget budget = budget_of(pool);
    server->listener.held_bytes_max = budget.bodies;
    server->listener.unsent_bytes_max = budget.unsent;
    server->listener.on_relief = &server->wake;
    server->dispatcher.budget = budget;
    server->dispatcher.pool = pool;
    pool_start(pool, &server->wake);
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
    if (status == 0) status = uv_translate_sys_error(thread_start(&server->thread, "sockets", run_loop, server));
    server->thread_runs = status == 0;
    return status == 0 || FAIL(error, STATUS_IO, "cannot start the socket thread: %s", uv_strerror(status));
}

static bool check_exposure(const Server *server, const ServerOptions *options, Error *error) {
    if (options->access.key_count || options->access.waives_api_key || access_is_loopback(&server->listener))
        return true;
    return FAIL(error, STATUS_INVALID,
                "anyone who can reach %s could use and manage this server. Give it a key (--api-key-file, "
                "$HEARTH_API_KEY or --api-key), or allow that with --no-api-key.",
                options->host);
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
    server->dispatcher = (Dispatcher){.loop = &server->loop,
                                      .access = options->access,
                                      .peers = peer_finder_open(),
                                      .version = options->version,
                                      .uses_vllm_names = options->uses_vllm_names,
                                      .listener = &server->listener,
                                      .unread = {.total = &server->dispatcher.charged},
                                      .wake = &server->wake,
                                      .started_at = clock_seconds()};
    TAILQ_INIT(&server->dispatcher.calls);
    server->drain_seconds = options->drain_seconds;
    server->listener.on_request = router_take;
    server->listener.name_peer = router_name_peer;
    server->listener.takes_body = router_takes_body;
    server->listener.context = &server->dispatcher;
    server->listener.idle_seconds = options->idle_seconds;
    if (!http_listen(&server->listener, &server->loop, options->host, options->port, error) ||
        !check_exposure(server, options, error) || !start_thread(server, error)) {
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

static void order_and_join(Server *server, ModelPool *pool) {
    server->order = pool;
    uv_async_send(&server->ordered);
    thread_join(&server->thread);
    server->thread_runs = false;
}

bool server_serve(Server *server, ModelPool *pool, Error *error) {
    server->dispatcher.responses = notebook_create(pool->store, budget_of(pool).stored, error);
    if (!server->dispatcher.responses) return false;
    order_and_join(server, pool);
    if (server->failure.status == STATUS_OK) return true;
    *error = server->failure;
    return false;
}

void server_destroy(Server *server) {
    if (server->thread_runs) order_and_join(server, NULL);
    uv_walk(&server->loop, close_handle, NULL);
    uv_run(&server->loop, UV_RUN_DEFAULT);
    uv_loop_close(&server->loop);
    peer_finder_close(&server->dispatcher.peers);
    recent_free(&server->dispatcher.recent);
    notebook_destroy(server->dispatcher.responses);
    free(server);
}
