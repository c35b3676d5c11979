#include "engine/encode/batcher.h"

#include "base/os/thread.h"
#include "engine/encode/encoder_setup.h"

#include <stdlib.h>
#include <sys/queue.h>

typedef struct Request {
    const EncoderInput *next, *end;
    const atomic_bool *is_cancelled;
    bool is_queued;
    int running; // of its inputs
    Error failure;
    pthread_cond_t has_ended;
    TAILQ_ENTRY(Request) in_queue;
} Request;

struct Batcher {
    LoadedEncoder loaded;
    int step_rows; // a longer input has a step to itself
    Thread thread;

    pthread_mutex_t lock; // guards what follows, and the requests
    pthread_cond_t has_work;
    TAILQ_HEAD(, Request) queue; // whose turn it is, first
    bool is_stopping;
    Error loss; // of the device
};

typedef struct {
    EncoderInput inputs[ENCODER_INPUTS_MAX];
    Request *owners[ENCODER_INPUTS_MAX];
    int count, rows;
} PackedStep;

static bool has_ended(const Request *request) {
    return !request->is_queued && request->running == 0;
}

static void pack_step(Batcher *batcher, PackedStep *step) {
    step->count = step->rows = 0;
    for (Request *request; step->count < ENCODER_INPUTS_MAX && (request = TAILQ_FIRST(&batcher->queue));) {
        if (*request->is_cancelled) error_set(&request->failure, STATUS_BUSY, "the request was cancelled");
        bool goes_on = request->failure.status == STATUS_OK;
        if (goes_on && step->count && step->rows + request->next->count > batcher->step_rows) return;
        if (goes_on) {
            step->rows += request->next->count;
            step->owners[step->count] = request;
            step->inputs[step->count++] = *request->next++;
            request->running++;
        }
        TAILQ_REMOVE(&batcher->queue, request, in_queue);
        request->is_queued = goes_on && request->next < request->end;
        if (request->is_queued) TAILQ_INSERT_TAIL(&batcher->queue, request, in_queue);
        if (has_ended(request)) pthread_cond_signal(&request->has_ended);
    }
}

static void *batcher_main(void *context) {
    Batcher *batcher = context;
    pthread_mutex_lock(&batcher->lock);
    while (!batcher->is_stopping) {
        PackedStep step;
        pack_step(batcher, &step);
        if (step.count == 0) {
            pthread_cond_wait(&batcher->has_work, &batcher->lock);
            continue;
        }
        pthread_mutex_unlock(&batcher->lock);
        Error error;
        bool ok = encoder_run(batcher->loaded.encoder, step.inputs, step.count, &error);
        pthread_mutex_lock(&batcher->lock);
        if (!ok && error.status == STATUS_DEVICE_LOST) batcher->loss = error;
        for (int i = 0; i < step.count; i++) {
            Request *request = step.owners[i];
            if (!ok) request->failure = error;
            request->running--;
            if (has_ended(request)) pthread_cond_signal(&request->has_ended);
        }
    }
    pthread_mutex_unlock(&batcher->lock);
    return NULL;
}

static void batcher_free(Batcher *batcher) {
    encoder_setup_unload(&batcher->loaded);
    pthread_cond_destroy(&batcher->has_work);
    pthread_mutex_destroy(&batcher->lock);
    free(batcher);
}

Batcher *batcher_start(const Checkpoint *checkpoint, const EngineOptions *options, EngineInfo *info, Error *error) {
    Batcher *batcher = calloc(1, sizeof *batcher);
    if (!batcher) return FAIL_NULL(error, STATUS_NO_MEMORY, "out of memory");
    pthread_mutex_init(&batcher->lock, NULL);
    pthread_cond_init(&batcher->has_work, NULL);
    TAILQ_INIT(&batcher->queue);
    if (encoder_setup_load(&batcher->loaded, checkpoint, options, info, error)) {
        batcher->step_rows = info->prefill_chunk;
        int cause = thread_start(&batcher->thread, "encoder", batcher_main, batcher);
        if (cause == 0) return batcher;
        error_set(error, STATUS_NO_MEMORY, "cannot start the encoder's thread: %s", strerror(cause));
    }
    batcher_free(batcher);
    return NULL;
}

void batcher_stop(Batcher *batcher) {
    if (!batcher) return;
    pthread_mutex_lock(&batcher->lock);
    batcher->is_stopping = true;
    pthread_cond_signal(&batcher->has_work);
    pthread_mutex_unlock(&batcher->lock);
    thread_join(&batcher->thread);
    batcher_free(batcher);
}

bool batcher_encode(Batcher *batcher, const EncoderInput *inputs, size_t count, const atomic_bool *is_cancelled,
                    Error *error) {
    if (count == 0) return true;
    Request request = {.next = inputs, .end = inputs + count, .is_cancelled = is_cancelled, .is_queued = true};
    pthread_cond_init(&request.has_ended, NULL);
    pthread_mutex_lock(&batcher->lock);
    TAILQ_INSERT_TAIL(&batcher->queue, &request, in_queue);
    pthread_cond_signal(&batcher->has_work);
    while (!has_ended(&request)) pthread_cond_wait(&request.has_ended, &batcher->lock);
    pthread_mutex_unlock(&batcher->lock);
    pthread_cond_destroy(&request.has_ended);
    *error = request.failure;
    return error->status == STATUS_OK;
}

bool batcher_healthy(Batcher *batcher, Error *error) {
    pthread_mutex_lock(&batcher->lock);
    *error = batcher->loss;
    pthread_mutex_unlock(&batcher->lock);
    return error->status == STATUS_OK;
}
