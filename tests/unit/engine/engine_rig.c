#include "engine_rig.h"

#include "rig.h"
#include "support/testing.h"

atomic_int allocations_until_failure, steps_until_failure, steps_until_not_finite, live_slabs;
atomic_bool transfers_lose_device;
void (*on_step)(const Step *step);

static bool is_due(atomic_int *countdown) {
    int left = *countdown;
    while (left > 0 && !atomic_compare_exchange_weak(countdown, &left, left - 1)) continue;
    return left == 1;
}

// NOLINTBEGIN(bugprone-reserved-identifier): the linker's names
void *__real_malloc(size_t size), *__real_calloc(size_t count, size_t size), *__real_realloc(void *old, size_t size);
void *__wrap_malloc(size_t size), *__wrap_calloc(size_t count, size_t size), *__wrap_realloc(void *old, size_t size);
Backend *__real_backend_open(const BackendOptions *options, Error *error);
Backend *__wrap_backend_open(const BackendOptions *options, Error *error);

void *__wrap_malloc(size_t size) {
    return is_due(&allocations_until_failure) ? NULL : __real_malloc(size);
}

void *__wrap_calloc(size_t count, size_t size) {
    return is_due(&allocations_until_failure) ? NULL : __real_calloc(count, size);
}

void *__wrap_realloc(void *old, size_t size) {
    return is_due(&allocations_until_failure) ? NULL : __real_realloc(old, size);
}

static const BackendTable *real;

static _Thread_local const Step *submitted;

static bool watched_submit(Backend *backend, const Step *step, Error *error) {
    if (on_step) on_step(step);
    submitted = step;
    return real->submit(backend, step, error);
}

static bool watched_wait(Backend *backend, Error *error) {
    const Step *step = submitted;
    if (real->wait && !real->wait(backend, error)) return false;
    if (step->sample_count && step->program == PROGRAM_MAIN && is_due(&steps_until_not_finite))
        step->sampled[0].chosen.token = SAMPLED_NOT_FINITE;
    return !is_due(&steps_until_failure) || FAIL(error, STATUS_COMPUTE, "planted failure");
}

static Slab *watched_slab_create(Backend *backend, SlabKind kind, Error *error) {
    if (is_due(&allocations_until_failure)) return FAIL_NULL(error, STATUS_NO_MEMORY, "planted failure");
    Slab *slab = real->slab_create(backend, kind, error);
    live_slabs += slab != NULL;
    return slab;
}

static void watched_slab_destroy(Backend *backend, Slab *slab) {
    live_slabs--;
    real->slab_destroy(backend, slab);
}

static void *watched_host_create(Backend *backend, size_t size, Error *error) {
    if (is_due(&allocations_until_failure)) return FAIL_NULL(error, STATUS_NO_MEMORY, "planted failure");
    return real->host_create(backend, size, error);
}

static bool watched_transfers_wait(Backend *backend, Error *error) {
    return real->transfers_wait(backend, error) &&
           (!transfers_lose_device || FAIL(error, STATUS_DEVICE_LOST, "planted loss"));
}

static _Thread_local bool is_main_thread;

__attribute__((constructor)) static void mark_main_thread(void) {
    is_main_thread = true;
}

// A tower's back end, which its own thread opens, is not watched.
Backend *__wrap_backend_open(const BackendOptions *options, Error *error) {
    static BackendTable watched;
    Backend *backend = __real_backend_open(options, error);
    if (!backend || !is_main_thread) return backend;
    if (real != backend->table) {
        real = backend->table;
        watched = *real;
        watched.submit = watched_submit;
        watched.wait = watched_wait;
        watched.slab_create = watched_slab_create;
        watched.slab_destroy = watched_slab_destroy;
        watched.transfers_wait = watched_transfers_wait;
        watched.host_create = watched_host_create;
    }
    backend->table = &watched;
    return backend;
}
// NOLINTEND(bugprone-reserved-identifier)

Engine *rig_engine(const char *model, EngineOptions options) {
    Error error;
    int threads = options.backend.threads;
    options.backend = rig_test_options();
    options.backend.threads = threads ? threads : 1;
    if (options.backend.is_int8) options.place.arithmetic = ARITHMETIC_INT8;
    options.backend.is_int8 = false; // a scorer and a tower share these options
    options.place.cpu_experts = rig_test_has_cpu_experts() ? LAYERS_MAX : 0;
    options.name = "test";
    Checkpoint *checkpoint = checkpoint_open(model, &error);
    assert_ok(checkpoint, error);
    Engine *engine = engine_start(checkpoint, &options, &error);
    checkpoint_close(checkpoint);
    assert_ok(engine, error);
    return engine;
}

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t ended = PTHREAD_COND_INITIALIZER;

static const uint32_t *allowed_tokens(void *context, __attribute__((unused)) int32_t sampled) {
    Run *run = context;
    if (!run->is_masked || run->count % 3 == 2) return NULL;
    Random random = {run->count ? (uint64_t)run->tokens[run->count - 1].token : 0};
    for (size_t i = 0; i < COUNT_OF(run->mask); i++) {
        uint64_t bits = random_bits(&random);
        run->mask[i] = (uint32_t)(bits | bits >> 32); // allows three tokens in four
    }
    return run->mask;
}

static bool on_token(void *context, const Sampled *sampled) {
    Run *run = context;
    run->tokens[run->count++] =
        (ScoredToken){sampled->chosen.token, run->request.wants_logprobs ? sampled->chosen.logprob : 0};
    if (run->count == run->cancel_after) engine_cancel(run->engine, run->id);
    return run->count < REPLY_MAX && run->count != run->stop_after;
}

static void on_end(void *context, const JobResult *result) {
    Run *run = context;
    pthread_mutex_lock(&lock);
    run->result = *result;
    run->has_ended = true;
    pthread_cond_broadcast(&ended);
    pthread_mutex_unlock(&lock);
}

bool run_submit(Engine *engine, Run *run, Error *error) {
    run->engine = engine;
    run->count = 0;
    run->has_ended = false;
    run->request.listener =
        (JobListener){.context = run, .allowed_tokens = allowed_tokens, .on_token = on_token, .on_end = on_end};
    run->id = engine_submit(engine, &run->request, error);
    return run->id != 0;
}

void run_wait(Run *run) {
    pthread_mutex_lock(&lock);
    while (!run->has_ended) pthread_cond_wait(&ended, &lock);
    pthread_mutex_unlock(&lock);
}

void run_alone(Engine *engine, Run *run) {
    Error error;
    assert_ok(run_submit(engine, run, &error), error);
    run_wait(run);
}
