#include "server/dispatch/call.h"

#include "base/os/clock.h"
#include "pool/library/scan.h"
#include "server/dispatch/call_memory.h"
#include "server/dispatch/call_reply.h"

#include <assert.h>
#include <stdlib.h>

bool call_is_unwanted(const Call *call) {
    return call->hung_up || call->dispatcher->is_cancelling;
}

void call_cancel(Call *call) {
    if (call->stage == CALL_WITH_WORKER)
        call->working.is_cancelled = true;
    else if (call->stage == CALL_GENERATING)
        call_cancel_choices(call);
    else
        uv_async_send(call->dispatcher->wake);
}

static void on_hang_up(void *context) {
    Call *call = context;
    call->hung_up = true;
    call_cancel(call);
}

Call *call_create(Dispatcher *dispatcher, HttpExchange *exchange, const ApiRoute *route, RouteKind kind, Key caller) {
    Call *call = malloc(sizeof *call);
    if (!call) return NULL;
    *call = (Call){.api = {.route = route, .caller = caller},
                   .dispatcher = dispatcher,
                   .exchange = exchange,
                   .kind = kind,
                   .id = ++dispatcher->last_id,
                   .arrived_at = clock_seconds(),
                   .charge = {.total = &dispatcher->charged}};
    uint64_t microseconds = (uint64_t)((call->arrived_at - dispatcher->started_at) * 1e6);
    call->private_id = dispatcher->last_private_id = MAX(microseconds, dispatcher->last_private_id + 1);
    call_begin_work(call);
    dispatcher->call_count++;
    TAILQ_INSERT_TAIL(&dispatcher->calls, call, in_list);
    exchange->on_hang_up = on_hang_up;
    exchange->context = call;
    return call;
}

static void free_call(Call *call) {
    TAILQ_REMOVE(&call->dispatcher->calls, call, in_list);
    call->dispatcher->call_count--;
    call_drop_work(call);
    buffer_free(&call->body);
    buffer_free(&call->files);
    free(call);
}

static void pump_reply(Call *call) {
    if (call_pump_reply(call))
        free_call(call);
    else if (call->stage == CALL_GENERATING)
        call_charge_reply(call);
}

void call_take_step(Call *call, CallStep *step) {
    ApiCall *api = &call->api;
    call->stage = CALL_ACTING;
    if (step && call_is_unwanted(call)) api_error_set(&api->error, 503, "the server is stopping");
    if (step && !api->error.status) step(call);
    if (call->stage != CALL_ACTING) return;
    if (!api->generation) {
        call_answer(call);
        free_call(call);
        return;
    }
    call->stage = CALL_GENERATING;
    if (call_is_unwanted(call)) call_cancel_choices(call);
    call_begin_reply(call);
    pump_reply(call);
}

static void run_on_worker(void *context) {
    Call *call = context;
    call->on_worker(call);
}

void call_use_worker(Call *call, CallStep *work, CallStep *then) {
    call->on_worker = work;
    call->next_step = then;
    call->worker = (CallWorker){.run = run_on_worker, .context = call, .wake = call->dispatcher->wake};
    if (worker_start(&call->worker))
        call->stage = CALL_WITH_WORKER;
    else
        api_error_set(&call->api.error, 503, "the system gives no thread for the request");
}

// Work that was cancelled or refused memory may have made anything of that, so its answer or its error is discarded.
static void after_worker(Call *call) {
    if (call->api.generation || !(call->working.refused || call->working.is_cancelled)) {
        call_take_step(call, call->next_step);
        return;
    }
    call->api.error = (ApiError){0};
    call_take_step(call, call_await_more_memory); // a cancelled call skips this step, and is answered
}

const char *call_explain_unserved(const Call *call, const PoolModel *model, const Error *cause) {
    bool may_have_path = model->is_of_library && cause->status != STATUS_NO_MEMORY && cause->status != STATUS_BUSY;
    return may_have_path && !scope_is_owners(call->api.caller)
               ? "the model's files cannot be used; the server's owner can see why"
               : cause->message;
}

void call_await_model(Call *call, PoolModel *model, CallStep *then) {
    pool_claim(call->dispatcher->pool, model, &call->claim);
    if (call->claim.state == CLAIM_REFUSED) {
        Error shown;
        error_set(&shown, call->claim.refusal.status, "%s", call_explain_unserved(call, model, &call->claim.refusal));
        api_error_from(&call->api.error, &shown);
        return;
    }
    call->model = model;
    if (call->claim.state == CLAIM_GRANTED) {
        then(call);
        return;
    }
    call->stage = CALL_AWAITING_MODEL;
    call->next_step = then;
}

void call_await_pool(Call *call, bool (*is_over)(Call *call), CallStep *then) {
    if (is_over(call)) {
        then(call);
        return;
    }
    call->stage = CALL_AWAITING_POOL;
    call->is_over = is_over;
    call->next_step = then;
}

static bool has_scanned(Call *call) {
    return call->dispatcher->pool->scan.ended >= call->awaited;
}

void call_await_library(Call *call, CallStep *then) {
    call->awaited = pool_scan_library(call->dispatcher->pool);
    call_await_pool(call, has_scanned, then);
}

static bool has_unloaded(Call *call) {
    const PoolModel *host = call->model->host;
    return !host->is_leaving || host->tally.unloads >= call->awaited;
}

void call_await_unload(Call *call, PoolModel *model, CallStep *then) {
    call->model = model;
    call->awaited = model->host->tally.unloads + 1;
    pool_unload(call->dispatcher->pool, model);
    call_await_pool(call, has_unloaded, then);
}

static bool has_waited_enough(Call *call) {
    if (call_is_unwanted(call)) return true;
    if (call->stage == CALL_AWAITING_POOL) return call->is_over(call);
    if (call->claim.state == CLAIM_REFUSED)
        api_error_set(&call->api.error, call->claim.refusal.status == STATUS_NO_MEMORY ? 503 : 500,
                      "cannot load %s: %s", call->model->id,
                      call_explain_unserved(call, call->model, &call->claim.refusal));
    return call->claim.state != CLAIM_WAITING;
}

void call_poll(Call *call) {
    assert(call->stage != CALL_ACTING && call->stage != CALL_AWAITING_MEMORY);
    if (call->stage == CALL_GENERATING) {
        assert(call->api.generation && call->claim.state == CLAIM_GRANTED);
        pump_reply(call);
    } else if (call->stage == CALL_WITH_WORKER) {
        if (worker_finish(&call->worker)) after_worker(call);
    } else if (has_waited_enough(call)) {
        call_take_step(call, call->next_step);
    }
}
