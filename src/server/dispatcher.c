#include "server/dispatcher.h"

#include "base/clock.h"
#include "server/explanation.h"
#include "server/routes.h"

#include <stdlib.h>

#define CALL_ARENA_BYTES_MAX (256 * MIB)
enum { KEEP_ALIVE_SECONDS = 2 };

typedef struct Call {
    ApiCall api; // a worker's while `is_with_worker`
    Dispatcher *dispatcher;
    struct Call *next, *previous;
    HttpExchange *exchange;
    const Route *route;
    uv_work_t work;
    bool is_with_worker, hung_up;
    double last_sent;
} Call;

static void respond_with_error(HttpExchange *exchange, const Route *route, const ApiError *error) {
    Buffer body = {0};
    JsonWriter json = {.out = &body};
    json_begin_object(&json, NULL);
    route->write_error(&json, error);
    json_end_object(&json);
    if (error->status == 429 || error->status == 503)
        buffer_append_text(&exchange->response_headers, "Retry-After: 1\r\n");
    http_respond(exchange, error->status, "application/json", body.failed ? STR("{}") : buffer_str(&body));
    buffer_free(&body);
}

static void free_call(Call *call) {
    *(call->previous ? &call->previous->next : &call->dispatcher->calls) = call->next;
    if (call->next) call->next->previous = call->previous;
    generation_destroy(call->api.generation);
    prompt_free(&call->api.prompt);
    buffer_free(&call->api.out);
    buffer_free(&call->api.scratch);
    arena_free(&call->api.arena);
    free(call);
}

static void answer(Call *call) {
    ApiCall *api = &call->api;
    if (api->out.failed || api->scratch.failed) api_error_set(&api->error, 503, "out of memory");
    if (api->error.status) {
        if (!call->hung_up) explain_failure(api->model, call->exchange, &api->error);
        respond_with_error(call->exchange, call->route, &api->error);
    } else {
        http_respond(call->exchange, 200, "application/json", buffer_str(&api->out));
    }
    free_call(call);
}

static void flush_stream(Call *call) {
    ApiCall *api = &call->api;
    if (api->out.failed || api->scratch.failed) {
        api_error_set(&api->error, 503, "out of memory");
        generation_cancel(api->generation);
        buffer_free(&api->out);
    }
    if (api->out.size == 0) return;
    http_send(call->exchange, buffer_str(&api->out));
    buffer_truncate(&api->out, 0);
    call->last_sent = clock_seconds();
}

static void end_generation(Call *call) {
    ApiCall *api = &call->api;
    const Reply *reply = generation_reply(api->generation);
    explain_end(api);
    if (reply->finish == FINISH_FAILED) api_error_from(&api->error, &reply->job.error);
    if (reply->finish == FINISH_CANCELLED) api_error_set(&api->error, 503, "the server is stopping");
    if (!api->streams) {
        if (!api->error.status) api->writer->whole(api, reply);
        answer(call);
        return;
    }
    if (api->error.status) {
        if (!call->hung_up) explain_failure(api->model, call->exchange, &api->error);
        api->writer->fail(api);
    } else {
        api->writer->end(api, reply);
    }
    flush_stream(call);
    http_end_stream(call->exchange);
    free_call(call);
}

static void pump(Call *call) {
    ApiCall *api = &call->api;
    for (GenerationEvent event; generation_poll(api->generation, &event);) {
        if (event.kind == GENERATION_END) {
            end_generation(call);
            return;
        }
        if (event.kind == GENERATION_START) explain_start(api);
        api->writer->on_event(api, &event);
    }
    if (!api->streams) return;
    if (api->out.size == 0 && clock_seconds() - call->last_sent >= KEEP_ALIVE_SECONDS) api->writer->keep_alive(api);
    flush_stream(call);
}

void dispatcher_pump(Dispatcher *dispatcher) {
    for (Call *call = dispatcher->calls, *next; call; call = next) {
        next = call->next;
        if (!call->is_with_worker) pump(call);
    }
}

static void cancel(Call *call) {
    if (call->is_with_worker)
        uv_cancel((uv_req_t *)&call->work); // one that has begun is cancelled when it comes back
    else if (call->api.generation)
        generation_cancel(call->api.generation);
}

static void on_hang_up(void *context) {
    Call *call = context;
    call->hung_up = true;
    cancel(call);
}

void dispatcher_stop(Dispatcher *dispatcher) {
    dispatcher->is_stopping = true;
    for (Call *call = dispatcher->calls; call; call = call->next) cancel(call);
}

static bool parse_body(ApiCall *api) {
    Error cause;
    api->body = api->fields.root = json_parse(&api->arena, buffer_str(&api->http->body), &cause);
    if (api->arena.failed) return API_FAIL(&api->error, 413, "the body has too many JSON values");
    if (!api->body) return API_FAIL(&api->error, 400, "cannot read the body: %s", cause.message);
    return api->body->type == JSON_OBJECT ||
           API_FAIL(&api->error, 400, "the body must be a JSON object, not %s", json_type_name(api->body->type));
}

static void run_on_worker(uv_work_t *work) {
    Call *call = work->data;
    if (parse_body(&call->api)) call->route->handle(&call->api);
}

static void after_handler(Call *call) {
    ApiCall *api = &call->api;
    if (!api->generation) {
        answer(call);
        return;
    }
    if (call->hung_up || call->dispatcher->is_stopping) cancel(call);
    if (api->streams) {
        http_begin_stream(call->exchange, "text/event-stream; charset=utf-8");
        call->last_sent = clock_seconds();
        if (api->writer->begin) api->writer->begin(api);
    }
    pump(call);
}

static void after_worker(uv_work_t *work, int status) {
    Call *call = work->data;
    call->is_with_worker = false;
    if (status == UV_ECANCELED) api_error_set(&call->api.error, 503, "the server is stopping");
    after_handler(call);
}

static void wake_loop(void *async) {
    uv_async_send(async);
}

static Call *create_call(Dispatcher *dispatcher, HttpExchange *exchange, const Route *route) {
    Call *call = malloc(sizeof *call);
    if (!call) return NULL;
    *call = (Call){.api = {.model = dispatcher->model,
                           .http = exchange,
                           .arena = {.limit = CALL_ARENA_BYTES_MAX},
                           .fields = {.error = &call->api.error},
                           .options = generation_defaults(dispatcher->model)},
                   .dispatcher = dispatcher,
                   .next = dispatcher->calls,
                   .exchange = exchange,
                   .route = route,
                   .work = {.data = call}};
    call->api.options.wake = wake_loop;
    call->api.options.wake_context = dispatcher->wake;
    if (call->next) call->next->previous = call;
    dispatcher->calls = call;
    exchange->on_hang_up = on_hang_up;
    exchange->context = call;
    return call;
}

void dispatcher_take(void *context, HttpExchange *exchange) {
    Dispatcher *dispatcher = context;
    ApiError error = {0};
    access_check(&dispatcher->access, exchange, &error);
    if (exchange->refusal_status) api_error_set(&error, exchange->refusal_status, "%s", exchange->refusal);
    if (!error.status && strcmp(exchange->method, "OPTIONS") == 0) {
        access_answer_preflight(exchange);
        return;
    }

    const Route *route = route_find(exchange, &error);
    if (error.status) explain_failure(NULL, exchange, &error);
    if (!dispatcher->model) api_error_set(&error, 503, "the model is loading");
    Call *call = error.status ? NULL : create_call(dispatcher, exchange, route);
    if (!call) {
        api_error_set(&error, 503, "out of memory");
        respond_with_error(exchange, route, &error);
    } else if (strcmp(route->method, "POST") == 0) {
        call->is_with_worker = true;
        uv_queue_work(dispatcher->loop, &call->work, run_on_worker, after_worker);
    } else {
        route->handle(&call->api);
        after_handler(call);
    }
}
