#include "engine/engine.h"

#include "engine/scheduler.h"

#include <pthread.h>
#include <stdlib.h>

enum { DEFAULT_PARALLEL = 8, THREAD_STACK_BYTES = 8 << 20 };

struct Engine {
    EngineInfo info;
    Backend *backend;
    Model *model;
    pthread_t thread;

    pthread_mutex_t lock; // guards what follows, and changes to the scheduler's list of jobs
    pthread_cond_t has_work;
    Scheduler scheduler;
    Job *queue; // oldest first
    int queue_length;
    JobId last_id;
    bool is_stopping;
    Error failure; // set once the device is lost
};

static void end_if_unwanted(const Engine *engine, Job *job) {
    if (job->has_ended) return;
    if (engine->failure.status != STATUS_OK)
        job_fail(job, &engine->failure);
    else if (job->cancelled || engine->is_stopping)
        job_end(job, JOB_CANCELLED);
}

static Job *dequeue(Engine *engine, Job **link) {
    Job *job = *link;
    *link = job->next;
    engine->queue_length--;
    return job;
}

static Job *take_ended_job(Engine *engine) {
    for (int i = 0; i < engine->scheduler.job_count; i++) {
        end_if_unwanted(engine, engine->scheduler.jobs[i]);
        if (engine->scheduler.jobs[i]->has_ended) return scheduler_remove(&engine->scheduler, i);
    }
    for (Job **link = &engine->queue; *link; link = &(*link)->next) {
        end_if_unwanted(engine, *link);
        if ((*link)->has_ended) return dequeue(engine, link);
    }
    return NULL;
}

static void *engine_main(void *argument) {
    Engine *engine = argument;
    Scheduler *scheduler = &engine->scheduler;
    pthread_mutex_lock(&engine->lock);
    for (;;) {
        Job *ended = take_ended_job(engine);
        while (!ended && engine->queue && scheduler->job_count < engine->info.parallel)
            scheduler_admit(scheduler, dequeue(engine, &engine->queue));
        if (!ended && scheduler->job_count == 0) {
            if (engine->is_stopping) break;
            pthread_cond_wait(&engine->has_work, &engine->lock);
            continue;
        }
        pthread_mutex_unlock(&engine->lock);
        Error error;
        if (ended) job_finish(ended);
        bool lost = !ended && !scheduler_step(scheduler, &error);
        pthread_mutex_lock(&engine->lock);
        if (lost) engine->failure = error;
    }
    pthread_mutex_unlock(&engine->lock);
    return NULL;
}

static bool choose_limits(Engine *engine, const EngineOptions *options, Error *error) {
    EngineInfo *info = &engine->info;
    info->context = options->context ? options->context : info->model.context;
    info->parallel = options->parallel ? options->parallel : DEFAULT_PARALLEL;
    info->prefill_chunk = options->prefill_chunk ? options->prefill_chunk : engine->backend->preferred_rows;
    if (info->context < 2 || info->context > info->model.context)
        return FAIL(error, STATUS_INVALID, "--context must be from 2 to this model's %d", info->model.context);
    if (info->parallel < 1 || info->parallel > ENGINE_PARALLEL_MAX)
        return FAIL(error, STATUS_INVALID, "--parallel must be from 1 to %d", ENGINE_PARALLEL_MAX);
    if (info->prefill_chunk < 1 || info->prefill_chunk > ENGINE_CHUNK_MAX)
        return FAIL(error, STATUS_INVALID, "--prefill-chunk must be from 1 to %d", ENGINE_CHUNK_MAX);
    return true;
}

static bool load(Engine *engine, const Checkpoint *checkpoint, const EngineOptions *options, Error *error) {
    EngineInfo *info = &engine->info;
    if (!model_describe(checkpoint, &info->model, error)) return false;
    Backend *backend = engine->backend = backend_open(&options->backend, error);
    if (!backend || !choose_limits(engine, options, error)) return false;
    ModelLimits limits = {info->prefill_chunk, info->parallel, info->parallel, info->context};
    engine->model = model_load(checkpoint, backend, &limits, error);
    if (!engine->model) return false;
    info->backend_description = backend->description;
    info->arithmetic_id = backend->arithmetic_id;
    info->memory = backend->table->memory(backend);
    engine->scheduler =
        (Scheduler){.backend = backend, .has_state = info->model.delta_layers > 0, .planner.max_rows = limits.max_rows};
    return true;
}

static bool start_thread(Engine *engine, Error *error) {
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, THREAD_STACK_BYTES);
    int cause = pthread_create(&engine->thread, &attributes, engine_main, engine);
    pthread_attr_destroy(&attributes);
    return cause == 0 || FAIL(error, STATUS_NO_MEMORY, "cannot start the engine's thread: %s", strerror(cause));
}

static void engine_free(Engine *engine) {
    if (engine->backend) engine->backend->table->destroy(engine->backend);
    model_destroy(engine->model);
    pthread_cond_destroy(&engine->has_work);
    pthread_mutex_destroy(&engine->lock);
    free(engine);
}

Engine *engine_start(const Checkpoint *checkpoint, const EngineOptions *options, Error *error) {
    Engine *engine = calloc(1, sizeof *engine);
    if (!engine) return FAIL_NULL(error, STATUS_NO_MEMORY, "out of memory");
    pthread_mutex_init(&engine->lock, NULL);
    pthread_cond_init(&engine->has_work, NULL);
    if (load(engine, checkpoint, options, error) && start_thread(engine, error)) return engine;
    engine_free(engine);
    return NULL;
}

void engine_stop(Engine *engine) {
    if (!engine) return;
    pthread_mutex_lock(&engine->lock);
    engine->is_stopping = true;
    pthread_cond_signal(&engine->has_work);
    pthread_mutex_unlock(&engine->lock);
    pthread_join(engine->thread, NULL);
    engine_free(engine);
}

const EngineInfo *engine_info(const Engine *engine) {
    return &engine->info;
}

JobId engine_submit(Engine *engine, const JobRequest *request, Error *error) {
    Job *job = job_create(request, &engine->info, error);
    if (!job) return 0;
    JobId id = 0;
    pthread_mutex_lock(&engine->lock);
    if (engine->queue_length < ENGINE_QUEUE_MAX) {
        Job **end = &engine->queue;
        while (*end) end = &(*end)->next;
        *end = job;
        engine->queue_length++;
        id = job->id = ++engine->last_id;
        pthread_cond_signal(&engine->has_work);
    }
    pthread_mutex_unlock(&engine->lock);
    if (id) return id;
    job_free(job);
    error_set(error, STATUS_BUSY, "%d requests are waiting already", ENGINE_QUEUE_MAX);
    return 0;
}

void engine_cancel(Engine *engine, JobId id) {
    pthread_mutex_lock(&engine->lock);
    for (int i = 0; i < engine->scheduler.job_count; i++)
        if (engine->scheduler.jobs[i]->id == id) engine->scheduler.jobs[i]->cancelled = true;
    for (Job *job = engine->queue; job; job = job->next)
        if (job->id == id) job->cancelled = true;
    pthread_mutex_unlock(&engine->lock);
}

bool engine_healthy(Engine *engine, Error *error) {
    pthread_mutex_lock(&engine->lock);
    *error = engine->failure;
    pthread_mutex_unlock(&engine->lock);
    return error->status == STATUS_OK;
}
