// A call is one request, from its arrival to the end of its response. It moves by steps, which run on the socket thread
// in CALL_ACTING. Each step ends the call or leaves it in a stage that waits, from which dispatcher_pump takes it on:
//
//                     +--> AWAITING_MEMORY --(its estimate fits the budget)--+
//                     +--> WITH_WORKER ------(the worker has ended)----------+
//   arrives --> ACTING --> AWAITING_MODEL ---(the claim is settled)----------+--> ACTING, with the next step
//                     +--> AWAITING_POOL ----(an unload, scan or pull ends)--+
//                     +--> GENERATING -------(the reply has been sent)--> freed
//                     +--(it has an answer or an error, which is sent)--> freed
//
// A request for a reply goes: AWAITING_MEMORY, WITH_WORKER (parse the body), AWAITING_MODEL (unless it is loaded),
// WITH_WORKER (build the prompt), GENERATING. A worker that is refused memory sends it back to AWAITING_MEMORY.
//
// Invariants:
// 1. No call is in ACTING between two callbacks of the loop.
// 2. In WITH_WORKER the call's `api` belongs to the worker, and the socket thread reads only its `caller` and `route`.
// 3. A call in AWAITING_MEMORY is charged nothing and has no model, so calls never wait for each other in a circle.
// 4. `awaiting_memory` counts the calls in that stage, and `call_count` those in `calls`.
// 5. A call is in GENERATING only with a generation for each choice, and it keeps its model loaded until it is freed.
// 6. A hang-up or a stop frees nothing. It cancels the wait, and the call then ends by the same path as any other.
#pragma once

#include "pool/pool.h"
#include "server/api/common/api.h"
#include "server/dispatch/access.h"
#include "server/dispatch/content_coding.h"
#include "server/dispatch/ledger.h"
#include "server/dispatch/recent.h"
#include "server/dispatch/worker.h"

typedef enum {
    ROUTE_OF_MODEL, // the model that its body names is loaded first, as for the next two
    ROUTE_OF_EMBEDDER,
    ROUTE_OF_RERANKER,
    ROUTE_OF_STORE, // needs no model, but may wait for the disk
    ROUTE_OF_SERVER,
    ROUTE_OF_OWNER, // manages the server, or shows what every scope does
    ROUTE_PUBLIC,   // needs no API key
} RouteKind;

static inline bool route_has_model(RouteKind kind) {
    return kind == ROUTE_OF_MODEL || kind == ROUTE_OF_EMBEDDER || kind == ROUTE_OF_RERANKER;
}

typedef enum {
    CALL_ACTING, // one of its steps is running on the socket thread
    CALL_AWAITING_MEMORY,
    CALL_WITH_WORKER,
    CALL_AWAITING_MODEL,
    CALL_AWAITING_POOL,
    CALL_GENERATING,
} CallStage;

typedef struct Call Call;

// Writes the answer, sets the error, starts a generation, or hands the call on with one of the functions of call.h.
typedef void CallStep(Call *call);

struct Call {
    ApiCall api; // first, for call_of
    struct Dispatcher *dispatcher;
    TAILQ_ENTRY(Call) in_list;
    HttpExchange *exchange;
    RouteKind kind;
    uint64_t id, private_id; // as in ReplyRecord
    double arrived_at, last_sent;
    bool hung_up;

    CallStage stage;
    CallStep *on_worker, *next_step; // the second may be NULL
    CallWorker worker;
    PoolModel *model; // NULL until it is known
    bool has_keep_alive;
    double keep_alive; // for its model, as in PoolModel
    Claim claim;
    void (*with_model)(ApiCall *api); // the handler that runs once the model is loaded; NULL if it needs none
    bool (*is_over)(Call *call);      // the wait, in CALL_AWAITING_POOL
    uint64_t awaited;                 // a count of unloads or of scans, for `is_over`
    bool sends_lines;                 // its response has begun, with no generation

    // Its memory:
    ContentCoding coding;
    Buffer body;       // as it arrived; the call's images point into it, and may be read until the call is freed
    Buffer plain_body; // the same, decompressed, if it has a coding
    Buffer files;      // as json_find_files lists them, in the one of these two that is JSON
    size_t text_bytes, file_bytes; // of that one: all but its files, and those
    size_t estimate;               // of its memory, with which it is admitted
    bool has_passed; // it was admitted before an older call that waits, so it may not take more than its estimate
    Charge charge;
    Allowance working, masking; // for its workers, and for its grammar on the engine's thread
    _Atomic size_t reply_bytes; // the part of its charge that is not its grammar's, while it generates
    size_t growth;              // by how much its charge has grown since it began to generate

    // Of its generations:
    bool has_started;
    size_t ended_count, last_ended; // of its choices
    int peak_batch, own_peak_batch; // as in ReplyRecord
};

typedef struct Dispatcher {
    uv_loop_t *loop;
    AccessRules access;
    PeerFinder peers;
    const char *version;
    bool uses_vllm_names;
    HttpListener *listener;
    uv_async_t *wake;    // sent by the engines and the pool; its callback must call dispatcher_pump
    ModelPool *pool;     // NULL until the models are known
    Notebook *responses; // the stored ones, of all models; NULL as long as `pool` is
    bool is_ready;       // those that load at start are loaded
    bool is_cancelling;
    double started_at;

    TAILQ_HEAD(, Call) calls; // unanswered, oldest first
    int call_count;
    uint64_t last_id, last_private_id;
    RequestBudget budget;
    _Atomic size_t charged; // the total of all charges, which count against the budget for work
    Charge unread;          // the answers that clients have not read, past their own part of the budget
    int awaiting_memory;    // how many calls are in that stage

    RecentReplies recent;
    uint64_t client_errors, server_errors; // responses of 4xx and 5xx
} Dispatcher;

static inline Call *call_of(ApiCall *api) {
    return (Call *)api;
}
