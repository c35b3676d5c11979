#include "backend/cpu/pool.h"

#include "base/clock.h"
#include "base/common.h"

#include <limits.h>
#include <pthread.h>
#include <stdalign.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

// Longer than the usual gap between two runs, and far shorter than a time slice.
#define SPIN_SECONDS 300e-6
enum { SPINS_PER_CLOCK_READ = 32, CACHE_LINE = 64 };

// A count that threads can wait on.
typedef struct {
    alignas(CACHE_LINE) atomic_int value;
    atomic_int sleepers;
    pthread_mutex_t mutex;
    pthread_cond_t changed;
} Counter;

typedef struct {
    Pool *pool;
    int index;
    pthread_t thread;
} Worker;

struct Pool {
    Counter unclaimed; // items; negative tells the workers to leave
    Counter unfinished;
    atomic_int longest_claim;
    // A thread reads these three only while it holds a claim, which keeps the run from ending.
    PoolWork *work;
    void *context;
    int item_count;

    int thread_count, started_count;
    Worker *workers;
};

static void relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("isb");
#endif
}

static bool counter_is(Counter *counter, bool zero) {
    return (atomic_load(&counter->value) == 0) == zero;
}

static bool counter_spin(Counter *counter, bool until_zero) {
    double deadline = 0;
    for (int spins = 1; !counter_is(counter, until_zero); spins++) {
        relax();
        if (spins % SPINS_PER_CLOCK_READ) continue;
        double now = clock_seconds();
        if (spins == SPINS_PER_CLOCK_READ) deadline = now + SPIN_SECONDS;
        if (now > deadline) return false;
    }
    return true;
}

// May return early.
static void counter_wait(Counter *counter, bool until_zero) {
    if (counter_spin(counter, until_zero)) return;
    pthread_mutex_lock(&counter->mutex);
    atomic_fetch_add(&counter->sleepers, 1);
    if (!counter_is(counter, until_zero)) pthread_cond_wait(&counter->changed, &counter->mutex);
    atomic_fetch_sub(&counter->sleepers, 1);
    pthread_mutex_unlock(&counter->mutex);
}

static void counter_wake(Counter *counter) {
    if (!atomic_load(&counter->sleepers)) return;
    // Whoever has counted itself is asleep by the time that the mutex is free.
    pthread_mutex_lock(&counter->mutex);
    pthread_mutex_unlock(&counter->mutex);
    pthread_cond_broadcast(&counter->changed);
}

static void work_while_unclaimed(Pool *pool, int thread) {
    int left = atomic_load(&pool->unclaimed.value);
    while (left > 0) {
        int longest = atomic_load_explicit(&pool->longest_claim, memory_order_relaxed);
        int claim = MIN(CEIL_DIV(left, 2 * pool->thread_count), longest);
        if (!atomic_compare_exchange_weak(&pool->unclaimed.value, &left, left - claim)) continue;
        int begin = pool->item_count - left;
        pool->work(pool->context, thread, begin, begin + claim);
        if (atomic_fetch_sub(&pool->unfinished.value, claim) == claim) counter_wake(&pool->unfinished);
        left = atomic_load(&pool->unclaimed.value);
    }
}

static void *worker_main(void *argument) {
    const Worker *worker = argument;
    Pool *pool = worker->pool;
    while (atomic_load(&pool->unclaimed.value) >= 0) {
        work_while_unclaimed(pool, worker->index);
        counter_wait(&pool->unclaimed, false);
    }
    return NULL;
}

static void run(Pool *pool, int item_count, int longest_claim, PoolWork *work, void *context) {
    if (item_count == 0) return;
    if (item_count == 1 || pool->thread_count == 1) {
        work(context, 0, 0, item_count);
        return;
    }
    pool->work = work;
    pool->context = context;
    pool->item_count = item_count;
    atomic_store_explicit(&pool->longest_claim, longest_claim, memory_order_relaxed);
    atomic_store_explicit(&pool->unfinished.value, item_count, memory_order_relaxed);
    atomic_store(&pool->unclaimed.value, item_count);
    counter_wake(&pool->unclaimed);
    work_while_unclaimed(pool, 0);
    while (!counter_is(&pool->unfinished, true)) counter_wait(&pool->unfinished, true);
}

void pool_run(Pool *pool, int item_count, PoolWork *work, void *context) {
    run(pool, item_count, INT_MAX, work, context);
}

void pool_run_singly(Pool *pool, int item_count, PoolWork *work, void *context) {
    run(pool, item_count, 1, work, context);
}

Pool *pool_create(int thread_count, Error *error) {
    Pool *pool = aligned_alloc(alignof(Pool), sizeof *pool);
    Worker *workers = calloc((size_t)thread_count, sizeof *workers);
    if (!pool || !workers) {
        free(pool);
        free(workers);
        return FAIL_NULL(error, STATUS_NO_MEMORY, "out of memory");
    }
    *pool = (Pool){
        .unclaimed = {.mutex = PTHREAD_MUTEX_INITIALIZER, .changed = PTHREAD_COND_INITIALIZER},
        .unfinished = {.mutex = PTHREAD_MUTEX_INITIALIZER, .changed = PTHREAD_COND_INITIALIZER},
        .longest_claim = 1,
        .thread_count = thread_count,
        .workers = workers,
    };
    for (; pool->started_count < thread_count - 1; pool->started_count++) {
        Worker *worker = &workers[pool->started_count];
        *worker = (Worker){.pool = pool, .index = pool->started_count + 1};
        int code = pthread_create(&worker->thread, NULL, worker_main, worker);
        if (code) {
            pool_destroy(pool);
            return FAIL_NULL(error, STATUS_NO_MEMORY, "cannot start %d threads: %s", thread_count, strerror(code));
        }
    }
    return pool;
}

void pool_destroy(Pool *pool) {
    if (!pool) return;
    atomic_store(&pool->unclaimed.value, -1);
    counter_wake(&pool->unclaimed);
    for (int i = 0; i < pool->started_count; i++) pthread_join(pool->workers[i].thread, NULL);
    free(pool->workers);
    free(pool);
}
