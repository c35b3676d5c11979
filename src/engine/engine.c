// The engine's thread moves jobs from the queue into the scheduler, runs its steps, and finishes the jobs that have
// ended. Other threads only add jobs to the queue and mark them as cancelled.
//
// Invariants:
// 1. A job is either in `queue` or in the scheduler's list, until the engine's thread takes it out to finish it.
//    `queue_length` counts the former.
// 2. Only the engine's thread changes the scheduler's list, and only with the lock. So that thread reads the list
//    without the lock, and other threads read it with the lock.
// 3. A job in the scheduler's list that is a background job is the only one there.
// 4. No step runs while the lock is held, so submitting and cancelling never wait for one.
// 5. `is_woken` is cleared before the thread looks for work and is tested before it sleeps, so no wake-up is lost.
#include "engine/engine.h"

#include "base/os/clock.h"
#include "base/os/thread.h"
#include "base/os/wake_lock.h"
#include "cache/relief.h"
#include "cache/upkeep.h"
#include "engine/encode/batcher.h"
#include "engine/load/load.h"

#include <math.h>
#include <pthread.h>
#include <stdlib.h>
#include <uv.h>

#define SLEEP_SECONDS_MAX 3600.0
#define USAGE_PERIOD_SECONDS 1.0   // counting walks the whole tree
#define LOADING_POLL_SECONDS 0.005 // one lease's move can be finished while another's is waited for

struct Engine {
    EngineInfo info;
    Batcher *batcher; // of an encoder, which has no use for what follows
    Thread thread;
    Relief relief;
    WakeLock wake_lock;

    pthread_mutex_t lock; // guards what follows, and changes to the scheduler's list of jobs
    uv_cond_t has_work;   // whose timeouts do not follow the wall clock
    Scheduler scheduler;
    Job *queue; // oldest first
    int queue_length;
    JobId last_id;
    bool is_woken, is_stopping;
    Error failure; // set once the device is lost
    CacheUsage usage;
    ExpertTraffic expert_traffic;
    double usage_time;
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
    Scheduler *scheduler = &engine->scheduler;
    for (int i = 0; i < scheduler->job_count; i++) {
        Job *job = scheduler->jobs[i];
        end_if_unwanted(engine, job);
        if (!job_is_over(job)) continue;
        for (scheduler->job_count--; i < scheduler->job_count; i++) scheduler->jobs[i] = scheduler->jobs[i + 1];
        return job;
    }
    for (Job **link = &engine->queue; *link; link = &(*link)->next) {
        end_if_unwanted(engine, *link);
        if ((*link)->has_ended) return dequeue(engine, link);
    }
    return NULL;
}

static int count_waiting_background_jobs(const Engine *engine) {
    int count = 0;
    for (const Job *job = engine->queue; job; job = job->next) count += job->is_background;
    return count;
}

// A background job runs alone, and goes back to the queue for a request. Returns it then, still with its lease.
static Job *start_jobs(Engine *engine) {
    Scheduler *scheduler = &engine->scheduler;
    bool has_request = engine->queue_length > count_waiting_background_jobs(engine);
    if (has_request && scheduler->job_count && scheduler->jobs[0]->is_background) {
        Job *yielding = scheduler->jobs[--scheduler->job_count];
        yielding->next = engine->queue;
        engine->queue = yielding;
        engine->queue_length++;
        return yielding;
    }
    for (Job **link = &engine->queue; *link && scheduler->job_count < engine->info.parallel;) {
        if ((*link)->is_background && (has_request || scheduler->job_count))
            link = &(*link)->next;
        else
            scheduler->jobs[scheduler->job_count++] = dequeue(engine, link);
    }
    return NULL;
}

// Reads only the prompts, since the engine's thread may be writing a reply.
static bool prompt_continues(const Job *newer, const Job *job) {
    int count = job->result.prompt_tokens;
    return newer->result.prompt_tokens >= count &&
           memcmp(job_keys(newer), job_keys(job), (size_t)count * sizeof *job->tokens) == 0;
}

static void cancel_if_superseded(Job *job, const Job *newer) {
    if (job_is_upkeep(job)) job->cancelled = true; // the cache asks for the rest when it is idle again
    if (!key_equal(job->scope, newer->scope)) return;
    bool is_replaced = newer->branch.replaced && newer->branch.replaced == job->branch.label;
    if (job->is_background && (is_replaced || prompt_continues(newer, job))) job->cancelled = true;
}

static void cancel_oldest_background_jobs(Engine *engine) {
    int excess = count_waiting_background_jobs(engine) - ENGINE_BACKGROUND_MAX;
    for (Job *job = engine->queue; job && excess > 0; job = job->next) {
        job->cancelled |= job->is_background;
        excess -= job->is_background;
    }
}

static void wake(void *context) {
    Engine *engine = context;
    pthread_mutex_lock(&engine->lock);
    engine->is_woken = true;
    uv_cond_signal(&engine->has_work);
    pthread_mutex_unlock(&engine->lock);
}

static void sleep_until(Engine *engine, double time) {
    double seconds = fmin(time - clock_seconds(), SLEEP_SECONDS_MAX);
    pthread_mutex_lock(&engine->lock);
    if (!engine->is_woken && seconds > 0)
        uv_cond_timedwait(&engine->has_work, &engine->lock, (uint64_t)(seconds * 1e9));
    pthread_mutex_unlock(&engine->lock);
}

static void publish_usage(Engine *engine) {
    double now = clock_seconds();
    if (engine->scheduler.job_count && now - engine->usage_time < USAGE_PERIOD_SECONDS) return;
    CacheUsage usage = cache_usage(engine->scheduler.cache);
    const Backend *backend = engine->scheduler.backend;
    ExpertTraffic traffic =
        backend->table->expert_traffic ? backend->table->expert_traffic(backend) : (ExpertTraffic){0};
    pthread_mutex_lock(&engine->lock);
    engine->usage = usage;
    engine->expert_traffic = traffic;
    engine->usage_time = now;
    pthread_mutex_unlock(&engine->lock);
}

// Called with no job running.
static void do_upkeep(Engine *engine) {
    Scheduler *scheduler = &engine->scheduler;
    Buffer tokens = {0};
    LeaseRequest request;
    Job *job = upkeep_step(scheduler->cache, &tokens, &request) ? job_create_upkeep(&request, &engine->info) : NULL;
    buffer_free(&tokens);
    if (!job) return;
    pthread_mutex_lock(&engine->lock);
    job->id = ++engine->last_id;
    job->cancelled = engine->queue != NULL;
    scheduler->jobs[scheduler->job_count++] = job;
    pthread_mutex_unlock(&engine->lock);
}

static double upkeep_time(const Scheduler *scheduler) {
    return scheduler->job_count || scheduler->failure.status != STATUS_OK ? INFINITY
                                                                          : upkeep_due_time(scheduler->cache);
}

static void *engine_main(void *argument) {
    Engine *engine = argument;
    Scheduler *scheduler = &engine->scheduler;
    cache_advance(scheduler->cache, clock_seconds());
    upkeep_put_off(scheduler->cache);
    for (;;) {
        pthread_mutex_lock(&engine->lock);
        engine->is_woken = false;
        engine->failure = scheduler->failure;
        Job *ended = take_ended_job(engine);
        Job *yielding = ended ? NULL : start_jobs(engine);
        bool is_stopping = engine->is_stopping;
        pthread_mutex_unlock(&engine->lock);

        double now = clock_seconds();
        cache_advance(scheduler->cache, now);
        if (!ended) relief_step(&engine->relief, scheduler->cache, now);
        wake_lock_set(&engine->wake_lock, scheduler->job_count && !scheduler->jobs[0]->is_background);
        if (!ended) publish_usage(engine);
        if (ended) {
            scheduler_release(scheduler, ended, LEASE_KEEP);
            if (!job_is_upkeep(ended)) upkeep_put_off(scheduler->cache);
            speculation_keep_reply(&scheduler->speculation, scheduler->cache, ended);
            job_finish(ended);
        } else if (yielding) {
            scheduler_release(scheduler, yielding, LEASE_KEEP);
        } else if (is_stopping && scheduler->job_count == 0) { // a reply that ended on drafts has a step to go
            cache_flush(scheduler->cache);
            return NULL;
        } else if (now >= upkeep_time(scheduler)) {
            do_upkeep(engine);
        } else if (scheduler_tick(scheduler) == TICK_WAITING) {
            double poll_time = scheduler->job_count ? clock_seconds() + LOADING_POLL_SECONDS : upkeep_time(scheduler);
            sleep_until(engine, fmin(fmin(cache_due_time(scheduler->cache), engine->relief.due_time), poll_time));
        }
    }
}

static bool start_thread(Engine *engine, Error *error) {
    int cause = thread_start(&engine->thread, "engine", engine_main, engine);
    return cause == 0 || FAIL(error, STATUS_NO_MEMORY, "cannot start the engine's thread: %s", strerror(cause));
}

static void engine_free(Engine *engine) {
    batcher_stop(engine->batcher);
    unload_engine(&engine->scheduler);
    uv_cond_destroy(&engine->has_work);
    pthread_mutex_destroy(&engine->lock);
    free(engine);
}

Engine *engine_start(const Checkpoint *checkpoint, const EngineOptions *options, Error *error) {
    Engine *engine = calloc(1, sizeof *engine);
    if (!engine) return FAIL_NULL(error, STATUS_NO_MEMORY, "out of memory");
    pthread_mutex_init(&engine->lock, NULL);
    uv_cond_init(&engine->has_work);
    if (encoder_purpose(checkpoint) != PURPOSE_CHAT) {
        engine->batcher = batcher_start(checkpoint, options, &engine->info, error);
        if (engine->batcher) return engine;
    } else if (load_engine(&engine->scheduler, &engine->info, checkpoint, options, wake, engine, error) &&
               start_thread(engine, error)) {
        return engine;
    }
    engine_free(engine);
    return NULL;
}

void engine_stop(Engine *engine) {
    if (!engine) return;
    pthread_mutex_lock(&engine->lock);
    engine->is_stopping = true;
    pthread_mutex_unlock(&engine->lock);
    wake(engine);
    if (!engine->batcher) thread_join(&engine->thread);
    engine_free(engine);
}

const EngineInfo *engine_info(const Engine *engine) {
    return &engine->info;
}

Batcher *engine_batcher(const Engine *engine) {
    return engine->batcher;
}

JobId engine_submit(Engine *engine, const JobRequest *request, Error *error) {
    Job *job = job_create(request, &engine->info, error);
    if (!job) return 0;
    JobId id = 0;
    pthread_mutex_lock(&engine->lock);
    if (engine->queue_length < ENGINE_QUEUE_MAX) {
        Job **end = &engine->queue;
        for (; *end; end = &(*end)->next) cancel_if_superseded(*end, job);
        if (engine->scheduler.job_count) cancel_if_superseded(engine->scheduler.jobs[0], job);
        *end = job;
        engine->queue_length++;
        cancel_oldest_background_jobs(engine);
        id = job->id = ++engine->last_id;
    }
    pthread_mutex_unlock(&engine->lock);
    if (id) {
        wake(engine);
        return id;
    }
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
    wake(engine);
}

CacheUsage engine_cache_usage(Engine *engine) {
    pthread_mutex_lock(&engine->lock);
    CacheUsage usage = engine->usage;
    pthread_mutex_unlock(&engine->lock);
    return usage;
}

ExpertTraffic engine_expert_traffic(Engine *engine) {
    pthread_mutex_lock(&engine->lock);
    ExpertTraffic traffic = engine->expert_traffic;
    pthread_mutex_unlock(&engine->lock);
    return traffic;
}

bool engine_healthy(Engine *engine, Error *error) {
    if (engine->batcher) return batcher_healthy(engine->batcher, error);
    pthread_mutex_lock(&engine->lock);
    *error = engine->failure;
    pthread_mutex_unlock(&engine->lock);
    return error->status == STATUS_OK;
}
