// Invariants:
// 1. The thread holds `lock` whenever it serves, and gives it up only to sleep. So once close has had the lock, every
//    request is answered and the thread touches nothing.
#include "backend/gpu/mail_server.h"

#include "base/os/clock.h"
#include "base/os/thread.h"

#include <sched.h>
#include <stdatomic.h>
#include <string.h>

#define PROBE_BYTES (8 * MIB)
#define KEPT_OF_TIMINGS 0.98 // at each new one

enum {
    PROBE_COPIES = 4,
    PROBE_TRIALS = 8, // of which the best counts, since one is over in a millisecond and easily disturbed
    SPINS_PER_YIELD = 1 << 14,
    // Each side keeps some work: the CPU so that its rate stays known, and the link so that a cache of experts can
    // change.
    SHARE_LEAST = WHOLE_SHARE / 16,
};

typedef struct MailThread {
    Thread thread;
    pthread_mutex_t lock;
    pthread_cond_t opened;
    atomic_bool is_open;
    bool stops, has_fixed_shares;
    Mailbox *mailbox;
    double link_rate;
    struct Timing {
        double bytes, seconds;
    } timings[MAIL_KINDS][MAIL_ROWS_MAX + 1];
} MailThread;

static void follow_rates(MailThread *server, struct MailRequest request, size_t bytes, double seconds) {
    struct Timing *timing = &server->timings[request.task->kind][request.row_count];
    timing->bytes = timing->bytes * KEPT_OF_TIMINGS + (double)bytes;
    timing->seconds = timing->seconds * KEPT_OF_TIMINGS + seconds;
    int share = (int)(WHOLE_SHARE * timing->bytes / (timing->bytes + timing->seconds * server->link_rate));
    __atomic_store_n(&server->mailbox->shares[request.task->kind][request.row_count],
                     MIN(MAX(share, SHARE_LEAST), WHOLE_SHARE - SHARE_LEAST), __ATOMIC_RELAXED);
}

static bool answer(MailThread *server) {
    Mailbox *mailbox = server->mailbox;
    uint32_t serial = __atomic_load_n(&mailbox->posted, __ATOMIC_ACQUIRE);
    if (serial == mailbox->answered) return false;
    struct MailRequest request = mailbox->request;
    double start = clock_seconds();
    size_t bytes = request.task->run(request.task, request.row_count, request.share);
    __atomic_store_n(&mailbox->answered, serial, __ATOMIC_RELEASE);
    if (bytes && !server->has_fixed_shares) follow_rates(server, request, bytes, clock_seconds() - start);
    return true;
}

static void *serve(void *context) {
    MailThread *server = context;
    pthread_mutex_lock(&server->lock);
    while (!server->stops) {
        for (unsigned spins = 1; atomic_load(&server->is_open); spins = answer(server) ? 1 : spins + 1)
            if (spins % SPINS_PER_YIELD == 0) sched_yield();
        pthread_cond_wait(&server->opened, &server->lock);
    }
    pthread_mutex_unlock(&server->lock);
    return NULL;
}

static bool time_link(Gpu *gpu, double *rate, Error *error) {
    GpuMemory host = {0}, device = {0};
    bool ok = gpu_allocate(gpu, GPU_MEMORY_HOST, PROBE_BYTES, "timing the link", &host, error) &&
              gpu_allocate(gpu, GPU_MEMORY_DEVICE, PROBE_BYTES, "timing the link", &device, error);
    for (int trial = 0; ok && trial < PROBE_TRIALS; trial++) {
        double start = clock_seconds();
        for (int i = 0; ok && i < PROBE_COPIES; i++) ok = gpu_copy(gpu, GPU_QUEUE_COMPUTE, device, host, error);
        ok = gpu_wait(gpu, GPU_QUEUE_COMPUTE, error) && ok;
        double measured = PROBE_COPIES * (double)PROBE_BYTES / (clock_seconds() - start);
        *rate = MAX(*rate, measured);
    }
    gpu_release(gpu, &host);
    gpu_release(gpu, &device);
    return ok;
}

bool mail_server_start(MailServer *server, Gpu *gpu, int fixed_share, Error *error) {
    MailThread *thread = ARENA_NEW(&gpu->arena, MailThread, 1);
    if (!thread) return FAIL_NO_MEMORY(error);
    *thread = (MailThread){
        .lock = PTHREAD_MUTEX_INITIALIZER, .opened = PTHREAD_COND_INITIALIZER, .has_fixed_shares = fixed_share != 0};
    if (!gpu_keep(gpu, GPU_MEMORY_HOST, sizeof(Mailbox), "the mailbox", NULL, &server->mailbox, error) ||
        !gpu_keep(gpu, GPU_MEMORY_DEVICE, sizeof(Exchange), "the mailbox", NULL, &server->exchange, error) ||
        (!fixed_share && !time_link(gpu, &thread->link_rate, error)))
        return false;
    thread->mailbox = memset(server->mailbox.host, 0, sizeof(Mailbox));
    for (int kind = 0; kind < MAIL_KINDS; kind++)
        for (int rows = 0; rows <= MAIL_ROWS_MAX; rows++)
            thread->mailbox->shares[kind][rows] = fixed_share ? fixed_share : WHOLE_SHARE / 2;
    int code = thread_start(&thread->thread, "mail", serve, thread);
    if (code) return FAIL(error, STATUS_NO_MEMORY, "cannot start a thread: %s", strerror(code));
    server->thread = thread;
    return true;
}

void mail_server_open(MailServer *server) {
    MailThread *thread = server->thread;
    if (!thread) return;
    pthread_mutex_lock(&thread->lock);
    atomic_store(&thread->is_open, true);
    pthread_mutex_unlock(&thread->lock);
    pthread_cond_signal(&thread->opened);
}

// A step that failed may have left a request that no kernel waits for.
void mail_server_close(MailServer *server) {
    MailThread *thread = server->thread;
    if (!thread) return;
    atomic_store(&thread->is_open, false);
    pthread_mutex_lock(&thread->lock);
    thread->mailbox->answered = thread->mailbox->posted;
    pthread_mutex_unlock(&thread->lock);
}

void mail_server_stop(MailServer *server) {
    MailThread *thread = server->thread;
    if (!thread) return;
    pthread_mutex_lock(&thread->lock);
    thread->stops = true;
    pthread_mutex_unlock(&thread->lock);
    pthread_cond_signal(&thread->opened);
    thread_join(&thread->thread);
    server->thread = NULL;
}
